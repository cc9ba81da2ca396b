"""A user's module or function as a member."""

import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn
from transformers import PreTrainedModel

from segdepth.core.calibration import FeatureLevel
from segdepth.core.config import Settings
from segdepth.core.devices import derive_seed, image_checksums, is_tracing, seeded
from segdepth.core.errors import SegdepthError
from segdepth.core.limits import MAX_CLASSES
from segdepth.core.prediction import DepthKind
from segdepth.core.sample import Sample
from segdepth.models.borrowing import dropout_layers, evaluating, layers_of, modules_of, recording, sampling_dropout
from segdepth.models.hub import Normalisation
from segdepth.models.member import Inputs, Member
from segdepth.models.outputs import CLASS_KEYS, DEPTH_KEYS, pool_features, read_features, read_maps
from segdepth.models.preprocess import to_pixels
from segdepth.storage.fingerprint import fingerprint, json_digest, tensors_digest

Maps = dict[str, Tensor]  # those of a `Sample` by name, and pooled `features` (B, C) if there are any
OutputCheck = Callable[[Mapping[str, Tensor], Tensor], None]  # takes the maps, and the pixels that they are for


class Wrapping(Settings):
    """How a model is called, and what it predicts.

    Attributes:
        classes: 0 without segmentation.
        depth: None without depth.
        normalisation: Applied to RGB from 0 to 1, if the model does not do that itself.
        multiple: The sides of its input are multiples of this.
        mc_dropout: Whether its dropout layers are sampled.
        dropout_rate: For all those layers; None keeps each one's own.
        features: The name of the submodule whose output serves out-of-distribution detection.
    """

    classes: int = Field(0, ge=0, le=MAX_CLASSES)
    depth: DepthKind | None = None
    normalisation: Normalisation | None = None
    multiple: int = Field(1, ge=1, le=1024)
    mc_dropout: bool = False
    dropout_rate: float | None = Field(None, gt=0, lt=1)
    features: str = ""


class WrappedMember(Member):
    """Runs a module or function where it is, in evaluation mode, and gives its modes and the random state back.

    Args:
        name: For messages.
        device: Of a function that has no tensors to tell it by.
        check: Is given the outputs until one has passed.
        probe_size: A height and width that the model takes.

    Attributes:
        feature_width: How many features it must give, if a stored detector depends on them.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        wrapping: Wrapping,
        name: str,
        device: torch.device | None = None,
        check: OutputCheck | None = None,
        probe_size: tuple[int, int] = (64, 64),
    ) -> None:
        super().__init__()
        self.wrapping, self.name, self._check, self._probe_size = wrapping, name, check, probe_size
        self._device = device or torch.device("cpu")
        self.module = model if isinstance(model, nn.Module) else None
        self._function = None if self.module is not None else lambda: model  # a copy of the member must not copy it
        self._instance = uuid.uuid4().hex
        self.feature_width: int | None = None
        self._feature_layer()
        if wrapping.mc_dropout and not dropout_layers(self.borrowed, wrapping.dropout_rate):
            remedy = "Give a rate, as in mc_dropout=0.1" if dropout_layers(self.borrowed, 0.1) else "Use flips=True"
            raise SegdepthError(
                f"mc_dropout= samples a module's own dropout layers, and {name} has none with a rate above 0 that "
                f"can be reached, as those inside TorchScript or ONNX cannot. {remedy}, or a list of models."
            )

    @property
    def model(self) -> Any:
        """The user's module or function."""
        return self._function() if self._function else self.module

    @property
    def borrowed(self) -> list[nn.Module]:
        """The user's modules: the model, or those that a function is known to use."""
        return modules_of(self.model)

    @property
    def classes(self) -> int:
        return self.wrapping.classes

    @property
    def has_depth(self) -> bool:
        return self.wrapping.depth is not None

    @property
    def depth_kind(self) -> DepthKind:
        return self.wrapping.depth or "metric"

    @property
    def device(self) -> torch.device:
        tensors = (
            each for module in self.borrowed for group in (module.parameters(), module.buffers()) for each in group
        )
        return next((tensor.device for tensor in tensors), self._device)

    @property
    def is_stochastic(self) -> bool:
        return self.wrapping.mc_dropout

    def samples(self, inputs: Inputs, draws: int, seed: int) -> Iterator[Sample]:
        """Yield one sample or, with MC dropout, one for each draw."""
        if not self.is_stochastic:
            maps = self._single_pass(inputs, seed)
            inputs.summary(self, lambda: maps.get("features"))  # saves `pooled_features` a second pass
            yield _as_sample(maps)
            return
        checksums = image_checksums(inputs.images)
        for draw in range(draws):
            pairs = zip(map(inputs.with_images, inputs.images.split(1)), checksums, strict=True)
            passes = [self._run(one, derive_seed(seed, checksum, draw), dropout=True) for one, checksum in pairs]
            yield _as_sample(_concatenate(passes))

    def pooled_features(self, inputs: Inputs, level: FeatureLevel) -> Tensor | None:
        """Return the mean of the features that the model offers, without dropout."""
        features = inputs.summary(self, lambda: self._single_pass(inputs, 0).get("features"))
        width = 0 if features is None else features.shape[1]
        if self.feature_width not in (None, width):
            raise SegdepthError(
                f"{self.name} was calibrated with {self.feature_width} features for an image, and now gives {width}. "
                "Wrap the model that was calibrated, or calibrate this one."
            )
        return features

    def describe_sampling(self, draws: int) -> str:
        if not self.is_stochastic:
            return ""
        rate = self.wrapping.dropout_rate
        return f"MC dropout at {f'{100 * rate:g} %' if rate else 'its own rates'}, {draws} samples"

    def weights_digest(self) -> str | None:
        """Return a hash of the tensors of its modules; None if it has none that can be seen."""
        hashes = sorted(filter(None, map(_module_digest, self.borrowed)))
        return json_digest(hashes, 64) if hashes else None

    def digest(self) -> str:
        """Return a hash that differs for other code too, as far as its answer to one image shows that.

        Without a module's weights to know it by, a model equals no other, nor itself in another `wrap`.
        """
        weights = self.weights_digest()
        identity = weights if weights and self.module is not None else [weights, self._instance]
        layers = [type(layer).__qualname__ for layer in layers_of(self.borrowed)]
        return json_digest([identity, layers, fingerprint(self.wrapping), self._probe()], 64)

    def _single_pass(self, inputs: Inputs, seed: int) -> Maps:
        if self._takes_batches() or is_tracing():
            return self._run(inputs, seed)
        return _concatenate([self._run(inputs.with_images(image), seed) for image in inputs.images.split(1)])

    def _takes_batches(self) -> bool:
        """Return False for a function on another runtime, whose model is usually fixed to one image at a time."""
        return bool(self.borrowed) or self.device.type != "cpu"

    def _run(self, inputs: Inputs, seed: int, dropout: bool = False) -> Maps:
        """Return the float32 maps of one pass, on the device of the inputs."""
        modules = self.borrowed
        with ExitStack() as stack:
            stack.enter_context(evaluating(modules))
            if dropout:
                stack.enter_context(sampling_dropout(modules, self.wrapping.dropout_rate, self.name))
            if not is_tracing():
                stack.enter_context(seeded(seed, self.device))
            maps = self._predict(inputs)
        # A copy, since the model may write its next answer into the same memory.
        return {key: values.to(inputs.images.device, torch.float32, copy=True) for key, values in maps.items()}

    def _predict(self, inputs: Inputs) -> Maps:
        if inputs.preprocess.mode == "whole" and inputs.scale == 1 and self.wrapping.multiple == 1:
            pixels = to_pixels(inputs.images)  # as they are, however small
        else:
            pixels = inputs.pixels(self.wrapping.multiple)
        maps = self._maps(pixels)
        if self._check and not is_tracing():
            self._check(maps, pixels)
            self._check = None
        unwanted = (() if self.classes else CLASS_KEYS, () if self.has_depth else DEPTH_KEYS)
        return {key: values for key, values in maps.items() if not any(key in keys for keys in unwanted)}

    def _maps(self, pixels: Tensor) -> Maps:
        """Call the model on float32 (B, 3, h, w) from 0 to 1."""
        with recording(self._feature_layer()) as recorded:
            try:
                output = self._call(self._normalise(pixels))
            except Exception as error:
                error.add_note(
                    f"segdepth gave {self.name} a float tensor of shape {tuple(pixels.shape)} on {self.device}. If it "
                    "takes only some sizes, wrap it with size=(height, width) or multiple=32, and without scales=."
                )
                raise
        maps = read_maps(output, pixels, classes=self.classes > 0, depth=self.has_depth, name=self.name)
        if self.wrapping.features and not recorded:
            raise SegdepthError(f"{self.name} does not run its layer {self.wrapping.features!r}. Name another one.")
        if (features := recorded or read_features(output)) is not None:
            maps["features"] = pool_features(recorded[-1] if recorded else features, len(pixels), self.name)
        return maps

    def _normalise(self, pixels: Tensor) -> Tensor:
        if not (normalisation := self.wrapping.normalisation):
            return pixels
        mean, std = (pixels.new_tensor(values)[:, None, None] for values in (normalisation.mean, normalisation.std))
        return (pixels - mean) / std

    def _call(self, pixels: Tensor) -> Any:
        """Give the model a copy of its own, which it may change, in the type of a module's weights."""
        weights = () if self.module is None else self.module.parameters()
        dtype = next((each.dtype for each in weights if each.is_floating_point()), torch.float32)
        pixels = pixels.to(self.device, dtype).clone(memory_format=torch.contiguous_format)
        if isinstance(self.module, PreTrainedModel) and type(self.module).forward.__module__.startswith(
            "transformers."
        ):
            return self.module(pixels, output_hidden_states=True, return_dict=True)
        return self.model(pixels)

    def _feature_layer(self) -> nn.Module | None:
        if not self.wrapping.features:
            return None
        layers = {name: layer for module in self.borrowed for name, layer in module.named_modules() if name}
        if self.wrapping.features not in layers:
            names = ", ".join([name for name in layers if "." not in name][:20]) or "none"
            raise SegdepthError(
                f"features={self.wrapping.features!r} is no layer of {self.name}, whose outermost layers are: {names}. "
                "Name one, or return a dict with the key features."
            )
        return layers[self.wrapping.features]

    @torch.no_grad()
    def _probe(self) -> list[str] | None:
        """Summarise its answer to an image of noise, coarsely enough that rounding errors rarely count."""
        generator = torch.Generator().manual_seed(0)
        pixels = torch.rand(1, 3, *self._probe_size, generator=generator, device="cpu")
        try:
            with evaluating(self.borrowed), seeded(0, self.device):
                maps = [values.float().cpu() for values in self._maps(pixels).values()]
        except Exception:  # it may take real images only; a fault is reported when it gets one
            return None
        parts = [part for values in maps for part in (values.clamp(min=0), values.clamp(max=0))]
        return [f"{(part * torch.rand(part.shape, generator=generator)).double().mean():.4g}" for part in parts]


def _module_digest(module: nn.Module) -> str | None:
    """Hash a module's tensors by their order. Their names change under torch.compile, DDP and Lightning."""
    tensors = [each for each in module.state_dict().values() if isinstance(each, Tensor)]
    numbered = {str(index): each.dequantize() if each.is_quantized else each for index, each in enumerate(tensors)}
    return tensors_digest(numbered) if numbered else None


def _concatenate(passes: list[Maps]) -> Maps:
    return passes[0] if len(passes) == 1 else {key: torch.cat([maps[key] for maps in passes]) for key in passes[0]}


def _as_sample(maps: Maps) -> Sample:
    return Sample(maps.get("logits"), maps.get("probs"), maps.get("depth"), maps.get("depth_var"))
