"""The network: an encoder, optionally a neck, and heads for classes, for depth, or for both."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar, cast

import torch
from pydantic import Field, PositiveFloat, model_validator
from torch import Tensor, nn

from segdepth.core.calibration import FeatureLevel
from segdepth.core.config import Settings, parse
from segdepth.core.devices import derive_seed, image_checksums, seeded, suits_fast_paths, suits_stacking
from segdepth.core.errors import SegdepthError
from segdepth.core.limits import MAX_CLASSES
from segdepth.core.sample import DepthActivation, Sample, concatenate
from segdepth.models.decoder import Decoder
from segdepth.models.encoder import Encoder, create_encoder
from segdepth.models.fast.decoder import FastDecoder, is_foldable, is_pyramid
from segdepth.models.fast.stacked import are_alike, map_modules, run_decoders, stacks
from segdepth.models.hub import building_for
from segdepth.models.member import Inputs, Member
from segdepth.models.neck import LightHead, Neck, NeckSettings, normalised
from segdepth.models.upsampler import Smoothing, Upsampler
from segdepth.storage.fingerprint import fingerprint, tensors_digest

T = TypeVar("T")

MAX_HEADS = 256
_DEPTH_HEAD_WIDTH = 64
_FIRST_RELATIVE_VARIANCE = 0.05
_DROPOUT_LAYERS = (nn.Dropout, nn.Dropout2d)


def set_dropout(network: nn.Module, rate: float) -> None:
    """Set one rate for every dropout outside a frozen encoder. Drop-path keeps its own."""
    for module in _dropout_modules(network):
        setattr(module, "p" if isinstance(module, _DROPOUT_LAYERS) else "attention_dropout", rate)


@contextmanager
def predicting(network: nn.Module, dropout: bool = False) -> Iterator[None]:
    """Switch to evaluation mode, with dropout active on request, and restore each module's mode afterwards."""
    modes = [(module, module.training) for module in network.modules()]
    active = set(_dropout_modules(network)) if dropout else set()
    # Each flag is set alone: train() would also switch on the BatchNorm and drop-path below a module.
    for module, mode in modes:
        if mode != (module in active):
            module.training = not mode
    try:
        yield
    finally:
        for module, mode in modes:
            if module.training != mode:
                module.training = mode


def _dropout_modules(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, Encoder) and module.frozen:
        return
    # transformers drops attention weights in a function, which reads this rate and the module's own flag.
    if isinstance(module, _DROPOUT_LAYERS) or isinstance(getattr(module, "attention_dropout", None), int | float):
        yield module
    for child in module.children():
        yield from _dropout_modules(child)


class Architecture(Settings):
    """The settings of everything after the encoder.

    Attributes:
        classes: 0 without segmentation.
        heads: Per task; several make a sub-ensemble.
        mc_dropout: The rate of every dropout, in training and when sampled; 0 leaves each at its usual rate.
        focal_range: For a neck that is told the camera, the focal lengths of its training, in pixels at its input.
    """

    classes: int = Field(ge=0, le=MAX_CLASSES)
    depth: bool
    heads: int = Field(1, ge=1, le=MAX_HEADS)
    mc_dropout: float = Field(0, ge=0, lt=1)
    neck: NeckSettings = NeckSettings()
    focal_range: tuple[PositiveFloat, PositiveFloat] | None = None

    @model_validator(mode="after")
    def _check_consistency(self) -> "Architecture":
        if not self.classes and not self.depth:
            raise ValueError("with classes = 0 and depth = false there is nothing to predict; ask for at least one")
        if self.focal_range and not (self.neck.width and self.focal_range[0] <= self.focal_range[1]):
            raise ValueError("focal_range needs a neck, and runs from the shortest focal length to the longest")
        return self


class Network(Member):
    """SegFormer with class heads alone, DepthFormer with depth heads alone, and SegDepthFormer with both."""

    is_capturable = True

    def __init__(self, encoder: Encoder, architecture: Architecture) -> None:
        super().__init__()
        self.encoder, self.architecture = encoder, architecture
        neck = architecture.neck
        self.activation: DepthActivation = "exp" if neck.width else "relu"
        self.neck = Neck(encoder.channels, neck, architecture.focal_range is not None) if neck.width else None
        self.upsampler = Upsampler(neck.width, neck.upsample) if neck.width and neck.upsample > 1 else None
        self.class_heads = self._heads(architecture.classes, neck.width)
        self.depth_heads = self._heads(2 if architecture.depth else 0, _DEPTH_HEAD_WIDTH)
        for head in self.depth_heads if self.neck else ():
            head.get_parameter("output.weight").data *= 0.1  # its outputs are exponents
        self.start_depth_at(1)
        if architecture.mc_dropout:
            set_dropout(self, architecture.mc_dropout)
        self.train()

    @property
    def classes(self) -> int:
        return self.architecture.classes

    @property
    def has_depth(self) -> bool:
        return self.architecture.depth

    @property
    def device(self) -> torch.device:
        return self.encoder.mean.device

    @property
    def is_stochastic(self) -> bool:
        return self.architecture.mc_dropout > 0

    @property
    def focal_range(self) -> tuple[float, float] | None:
        return self.architecture.focal_range

    @property
    def stride(self) -> float:
        """Pixels of the input for each cell of the heads' maps, along a side."""
        return self.encoder.stride / (self.upsampler.factor if self.upsampler else 1)

    def forward(
        self, pixels: Tensor, head: int = 0, features: Sequence[Tensor] | None = None, focal: Tensor | None = None
    ) -> Sample:
        """Run one head of each task. Its maps are smaller than the image, and not yet activated.

        Args:
            pixels: float (B, 3, H, W), RGB from 0 to 1.
            features: The encoder's maps for `pixels`, if they are at hand.
            focal: float32 (B,), each image's focal length in pixels, or 0 if it is unknown. Only a network with a
                `focal_range` uses it.
        """
        return next(self.decode(pixels, self.encoder(pixels) if features is None else features, [head], focal))

    def decode(
        self,
        pixels: Tensor,
        features: Sequence[Tensor],
        heads: Iterable[int],
        focal: Tensor | None = None,
        inputs: Inputs | None = None,
    ) -> Iterator[Sample]:
        """Yield a sample for each of `heads`. What they share is computed once; with `inputs`, for all members."""
        lens, log_zoom = self._lens(pixels, focal)
        run = self._head_runner(pixels, features, lens, inputs)
        for head in heads:
            outputs = [run(task[head]) if task else None for task in (self.class_heads, self.depth_heads)]
            maps: dict[str, Any] = _name_maps(outputs[0], outputs[1], log_zoom)
            yield Sample(**maps, activation=self.activation)

    def samples(self, inputs: Inputs, draws: int, seed: int) -> Iterator[Sample]:
        """Yield one sample for each head or, with MC dropout, for each draw. On CUDA they come in stacks."""
        pixels, focal = self.pixels_and_focal(inputs)
        with predicting(self, dropout=self.is_stochastic):
            if self.is_stochastic:
                yield from self._dropout_samples(inputs, draws, seed)
                return
            features, heads = self.features_for(inputs), self.architecture.heads
            if not suits_stacking(pixels):
                yield from self.decode(pixels, features, range(heads), focal, inputs)
                return
            for group in stacks(heads, pixels):
                yield self.stacked_sample(self.decode_together(pixels, features, group, focal))

    def pooled_features(self, inputs: Inputs, level: FeatureLevel) -> Tensor:
        """Return the spatial mean of the encoder's first or last map, without dropout."""
        with predicting(self.encoder):
            return inputs.summary(self.encoder, lambda: pool_features(self.features_for(inputs)))[level]

    def describe_sampling(self, draws: int) -> str:
        heads, rate = self.architecture.heads, self.architecture.mc_dropout
        parts = [f"sub-ensemble of {heads} heads"] if heads > 1 else []
        if rate:
            where = " after the frozen encoder" if self.encoder.frozen else ""
            parts.append(f"MC dropout at {100 * rate:g} %{where}, {draws} samples")
        return "; ".join(parts)

    def start_depth_at(self, metres: float) -> None:
        """Make untrained depth heads answer near this depth, so that no ReLU starts dead."""
        for head in self.depth_heads:
            bias = head.get_parameter("output.bias").data
            if self.activation == "exp":
                bias[0], bias[1] = math.log(metres), math.log(_FIRST_RELATIVE_VARIANCE)
            else:
                bias[0] = metres

    def own_state(self) -> dict[str, Tensor]:
        """Return the tensors of all but the encoder, whose names belong to transformers."""
        state = self.state_dict(keep_vars=True)
        return {name: tensor for name, tensor in state.items() if not name.startswith("encoder.")}

    def trained_state(self) -> dict[str, Tensor]:
        """Return the tensors that training changes, under names that later releases of transformers keep."""
        encoder = {} if self.encoder.frozen else self.encoder.state_on_disk()
        return self.own_state() | {f"encoder.{name}": tensor for name, tensor in encoder.items()}

    def load_own_state(self, tensors: Mapping[str, Tensor], source: object) -> None:
        """Load what `own_state` gave. Any tensor that is missing, unknown or of another shape is an error."""
        expected = self.own_state()
        for name in sorted(expected.keys() | tensors.keys()):
            if name not in tensors:
                raise SegdepthError(f"{source} lacks the tensor {name}. Restore its weights.")
            if name not in expected or expected[name].shape != tensors[name].shape:
                raise SegdepthError(
                    f"{source} has a tensor {name} of shape {list(tensors[name].shape)} that its settings "
                    "do not describe. Restore the settings and weights that were saved together."
                )
        self.load_state_dict(tensors, strict=False)

    def digest(self) -> str:
        return tensors_digest(self.own_state(), [self.encoder.digest(), fingerprint(self.architecture)])

    def pixels_and_focal(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Return the arguments of `forward` that have those names."""
        if (dtype := self.encoder.mean.dtype).itemsize < 4:
            raise SegdepthError(f"The network is in {dtype}. Keep it in float32, and predict inside torch.autocast.")
        pixels = inputs.pixels(self.encoder.multiple)
        focal = torch.zeros_like(pixels[:, 0, 0, 0])
        if inputs.camera and self.focal_range:
            focal = focal + inputs.camera.relative_focal * (pixels.shape[2] * pixels.shape[3]) ** 0.5
        return pixels, focal

    def features_for(self, inputs: Inputs) -> Sequence[Tensor]:
        """Return the encoder's maps. A frozen encoder runs once for all members that share it, or not at all."""
        encoder, cache, pixels = self.encoder, inputs.cache, inputs.pixels(self.encoder.multiple)
        if encoder.frozen:
            return inputs.shared(encoder, lambda: cache.features(encoder, pixels) if cache else encoder(pixels))
        features = encoder(pixels)
        inputs.summary(encoder, lambda: pool_features(features))  # saves `pooled_features` a second pass
        return features

    def _dropout_samples(self, inputs: Inputs, draws: int, seed: int) -> Iterator[Sample]:
        (pixels, focal), heads = self.pixels_and_focal(inputs), self.architecture.heads
        features = None if list(_dropout_modules(self.encoder)) else self.features_for(inputs)
        if suits_stacking(pixels):  # the engine has seeded the device
            for group in stacks(draws, pixels) if heads == 1 else [slice(draw, draw + 1) for draw in range(draws)]:
                count, head = group.stop - group.start, group.start % heads
                copies = pixels.repeat(count, 1, 1, 1)
                maps = [level.repeat(count, 1, 1, 1) for level in features] if features else self.encoder(copies)
                outputs = self.decode_together(copies, maps, slice(head, head + 1), focal.repeat(count))
                yield self.stacked_sample({name: each[0].unflatten(0, (count, -1)) for name, each in outputs.items()})
            return
        checksums = image_checksums(inputs.images)
        for draw in range(draws):
            samples = []
            for index, checksum in enumerate(checksums):
                one = slice(index, index + 1)
                with seeded(derive_seed(seed, checksum, draw), pixels.device):
                    own = features and [level[one] for level in features]
                    samples.append(self(pixels[one], draw % heads, own, focal[one]))
            yield concatenate(samples)

    def decode_together(
        self, pixels: Tensor, features: Sequence[Tensor], heads: slice, focal: Tensor
    ) -> dict[str, Tensor]:
        """Run `heads` as batched products, and return the maps of a `Sample` by name, each (heads, B, ...)."""
        lens, log_zoom = self._lens(pixels, focal)
        source = self.neck(normalised(features), lens) if self.neck else features
        upsample = self._upsampling(source, pixels) if isinstance(source, Tensor) else lambda maps: maps

        def run(task: nn.ModuleList) -> Tensor:
            chosen = list(task)[heads]
            if not are_alike(chosen):
                return torch.stack([upsample(head(source)) for head in chosen])
            if is_foldable(chosen[0]) and is_pyramid(features):
                return run_decoders(cast(list[Decoder], chosen), features)
            maps = map_modules(lambda head: head(source), chosen)
            return upsample(maps.transpose(0, 1).flatten(1, 2)).unflatten(1, (len(chosen), -1)).transpose(0, 1)

        outputs = [run(task) if task else None for task in (self.class_heads, self.depth_heads)]
        return _name_maps(outputs[0], outputs[1], log_zoom)

    def stacked_sample(self, maps: Mapping[str, Tensor]) -> Sample:
        """Return the sample for maps (samples, B, ...)."""
        flat: dict[str, Any] = {name: each.flatten(0, 1) for name, each in maps.items()}
        return Sample(**flat, activation=self.activation, count=len(next(iter(maps.values()))))

    def _lens(self, pixels: Tensor, focal: Tensor | None) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """Return the neck's `lens` input, and the logarithm (B,) of the zoom over the shortest trained focal length."""
        if self.focal_range is None:
            return None, None
        shortest, longest = self.focal_range
        focal = torch.zeros_like(pixels[:, 0, 0, 0], dtype=torch.float32) if focal is None else focal
        known = focal > 0
        focal = torch.where(known, focal, shortest)
        log_zoom = (focal / shortest).log()
        tangents = [side / (2 * focal) for side in pixels.shape[2:]]
        return torch.stack([*tangents, log_zoom.clamp(0, math.log(longest / shortest)), known.float()], 1), log_zoom

    def _head_runner(
        self, pixels: Tensor, features: Sequence[Tensor], lens: Tensor | None, inputs: Inputs | None
    ) -> Callable[[nn.Module], Tensor]:
        """Return a function that runs a head, and gives its maps (B, outputs, h, w)."""
        if self.neck:
            cells = self.neck(self._once(inputs, "normalised", partial(normalised, features)), lens)
            upsample = self._upsampling(cells, pixels, inputs)
            return lambda head: upsample(head(cells))
        if suits_fast_paths(features[0]) and is_pyramid(features):
            return FastDecoder(features)
        return lambda head: head(features)

    def _upsampling(self, cells: Tensor, pixels: Tensor, inputs: Inputs | None = None) -> Callable[[Tensor], Tensor]:
        upsampler = self.upsampler
        if upsampler is None:
            return lambda maps: maps
        weights, factor = upsampler(cells, pixels), upsampler.factor
        if self.training:  # smoothing has nothing to learn, and would slow every step
            return lambda maps: upsampler.mix(maps, weights)
        make = partial(Smoothing, pixels, (factor * cells.shape[1], factor * cells.shape[2]), radius=factor // 2)
        smooth = self._once(inputs, ("smoothing", factor), make)
        return lambda maps: smooth(upsampler.mix(maps, weights))

    def _once(self, inputs: Inputs | None, key: Hashable, compute: Callable[[], T]) -> T:
        """Return `compute()`, which has no weights, and so runs once for the members that share a frozen encoder."""
        return inputs.shared((self.encoder, key), compute) if inputs and self.encoder.frozen else compute()

    def _heads(self, outputs: int, light_width: int) -> nn.ModuleList:
        def head() -> nn.Module:
            if self.neck:
                return LightHead(self.architecture.neck.width, light_width, outputs)
            return Decoder(self.encoder.channels, self.encoder.decoder_width, outputs)

        return nn.ModuleList(head() for _ in range(self.architecture.heads if outputs else 0))


def _name_maps(logits: Tensor | None, depth: Tensor | None, log_zoom: Tensor | None) -> dict[str, Tensor]:
    """Return the outputs (..., B, outputs, h, w) of class and depth heads as the maps of a `Sample`."""
    maps = {} if logits is None else {"logits": logits}
    if depth is not None:
        maps["depth"], maps["depth_var"] = depth.unbind(-3)
        if log_zoom is not None:  # through a longer lens, what looks the same is farther away
            maps["depth"] = maps["depth"] + log_zoom[:, None, None]
    return maps


def pool_features(features: Sequence[Tensor]) -> dict[FeatureLevel, Tensor]:
    """Return the spatial means, float32 (B, C), of an encoder's first and last map."""
    return {"first": features[0].float().mean((2, 3)), "last": features[-1].float().mean((2, 3))}


def build(
    encoder: str = "mit-b2",
    classes: int | None = 0,
    depth: bool = True,
    heads: int = 1,
    pretrained: bool = True,
    *,
    mc_dropout: float = 0,
) -> Network:
    """Build the paper's network, with untrained heads.

    Args:
        encoder: `mit-b0` to `mit-b5`, or any transformers backbone by hub name or folder.
        classes: How many; 0 or None for depth alone.
        depth: Whether it also gives a depth and its variance.
        heads: Per task; several make a sub-ensemble.
        pretrained: Whether the encoder gets its published weights.
        mc_dropout: The rate of every dropout; above 0, a `Predictor` samples it.

    >>> network = build("mit-b0", classes=19, depth=False, pretrained=False)
    >>> sum(parameter.numel() for parameter in network.parameters())
    3719027
    """
    settings = {"classes": classes or 0, "depth": depth, "heads": heads, "mc_dropout": mc_dropout}
    architecture = parse(Architecture, settings, "segdepth.build")
    return Network(create_encoder(str(encoder), pretrained).freeze(False), architecture)


def restore_network(
    encoder: Encoder, architecture: Architecture, tensors: Mapping[str, Tensor], source: object
) -> Network:
    """Build a network in evaluation mode, with `tensors` for all but the encoder."""
    # Opening a model must not move the caller's random state.
    with building_for(tensors, source), torch.random.fork_rng(devices=[]):
        network = Network(encoder, architecture)
    network.load_own_state(tensors, source)
    return network.eval()
