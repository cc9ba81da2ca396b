"""A checkpoint of transformers for segmentation or depth, as a model."""

import math
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from transformers import PreTrainedConfig, SegformerConfig

from segdepth.core.config import parse
from segdepth.core.devices import is_out_of_memory, is_tracing, seeded
from segdepth.core.domain import ANY_DEPTH, Domain
from segdepth.core.errors import SegdepthError, argument, first_line, setting
from segdepth.core.fusion import MAX_DENSE_VALUES
from segdepth.core.prediction import DepthKind
from segdepth.core.transforms import upsample
from segdepth.models import hub
from segdepth.models.member import Inputs
from segdepth.models.model import Model
from segdepth.models.outputs import mask_scores, normalise, pool_features, read_features
from segdepth.models.preprocess import Preprocess
from segdepth.models.processor import PROCESSORS, Margins, Processor, read_processor
from segdepth.models.segformer import has_decoder, read_segformer
from segdepth.models.wrapped import Maps, WrappedMember, Wrapping
from segdepth.storage.files import read_json
from segdepth.storage.fingerprint import fingerprint, tensors_digest

_TASKS: dict[str, Any] = {
    "semantic": transformers.MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING,
    "universal": transformers.MODEL_FOR_UNIVERSAL_SEGMENTATION_MAPPING,
    "depth": transformers.MODEL_FOR_DEPTH_ESTIMATION_MAPPING,
}
_MASK2FORMER_MASKS = (384, 384)  # the size at which transformers combines them, whatever the image's


class CheckpointMember(WrappedMember):
    """A model of transformers, between its processor's preprocessing and post-processing.

    Args:
        location: Its hub name, or the absolute path of its folder.
        files: A hash of its weights and settings as they are stored, which no release of transformers changes.
    """

    def __init__(self, model: Any, wrapping: Wrapping, processor: Processor, name: str, location: str, files: str):
        super().__init__(model, wrapping, name)
        self.processor, self.location, self._files = processor, location, files
        self._kind = model.config.model_type
        # EoMT takes one size only, so a smaller image is padded and a larger one is taken in windows.
        self._window = model.config.image_size if self._kind.startswith("eomt") else None

    def describe_input(self, preprocess: Preprocess) -> str:
        return self.processor.describe(preprocess)

    def weights_digest(self) -> str:
        return self._files

    def digest(self) -> str:
        return self._files

    def _takes_batches(self) -> bool:
        return self._kind != "zoedepth"  # it chooses between its heads by a vote of the whole batch

    def _predict(self, inputs: Inputs) -> Maps:
        processor, (height, width) = self.processor, inputs.size
        reflection = processor.reflection(height, width)
        reflected = height + reflection.top + reflection.bottom, width + reflection.left + reflection.right
        size = processor.working_size(inputs.preprocess, *reflected, inputs.scale)
        pixels = processor.resize(inputs.images, size, inputs.preprocess.resample, reflection)
        scores, features = self._in_windows(pixels, self._window) if self._window else self._scores(pixels)
        maps = {} if features is None else {"features": features}
        if self.has_depth:
            depth = reflection.crop(F.interpolate(scores, reflected, mode="bicubic"))[:, 0]
            return maps | {"depth": depth.clamp(min=0) if self.depth_kind == "metric" else depth}  # bicubic overshoots
        if type(self.module).__name__.endswith("ForSemanticSegmentation"):
            return maps | {"logits": scores}
        if self.classes * height * width <= MAX_DENSE_VALUES:  # beyond, it is not worth the memory to resize first
            scores = upsample(scores, (height, width))
        return maps | {"probs": normalise(scores)}

    def _scores(self, pixels: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return class scores or depth as (B, C, h, w), without any padding, and the pooled features."""
        zeros = self.processor.zeros(pixels.shape[2], pixels.shape[3])
        pixels = zeros.pad(self._normalise(pixels.flip(1) if self.processor.bgr else pixels))
        size = pixels.shape[2], pixels.shape[3]
        output = self._call_or_explain(pixels)
        if self.has_depth:
            scores = output["predicted_depth"][:, None].float()
        elif "logits" in output:
            scores = output["logits"].float()
        else:
            scores = mask_scores(output, {"mask2former": _MASK2FORMER_MASKS, "maskformer": None}.get(self._kind, size))
        if zeros != Margins():
            scores = zeros.crop(F.interpolate(scores, size, mode="bicubic" if self.has_depth else "bilinear"))
        features = read_features(output)
        return scores, None if features is None else pool_features(features, len(pixels), self.name)

    def _in_windows(self, pixels: Tensor, side: int) -> tuple[Tensor, Tensor]:
        """Return what `_scores` does, as the mean over evenly spaced square windows."""
        black = Margins(bottom=max(0, side - pixels.shape[2]), right=max(0, side - pixels.shape[3]))
        pixels = black.pad(pixels)
        height, width = pixels.shape[2:]
        total, counts, pooled = pixels.new_zeros(()), pixels.new_zeros(()), []
        for top, left in product(_window_starts(height, side), _window_starts(width, side)):
            scores, features = self._scores(pixels[:, :, top : top + side, left : left + side])
            around = Margins(top, height - top - side, left, width - left - side)
            total, counts = total + around.pad(scores), counts + around.pad(scores.new_ones(side, side))
            assert features is not None
            pooled.append(features)
        return black.crop(total / counts), torch.stack(pooled).mean(0)

    def _call_or_explain(self, pixels: Tensor) -> Any:
        options = {"interpolate_pos_encoding": True} if self._kind == "data2vec-vision" else {}
        try:
            return self.model(pixels, output_hidden_states=True, return_dict=True, **options)
        except Exception as error:  # each architecture fails in its own way
            if is_tracing() or (isinstance(error, RuntimeError) and is_out_of_memory(error)):
                raise
            raise SegdepthError(
                f"{self.name} fails at a working size of {pixels.shape[2]}x{pixels.shape[3]}: {first_line(error)}. "
                f"Some architectures take only squares, or multiples of their patches: change {argument('size')} or "
                f"{argument('scales')}, or leave them out. Otherwise, restore its {hub.CONFIG}."
            ) from error


def _window_starts(length: int, side: int) -> list[int]:
    count = math.ceil(length / side)
    overlap = (count * side - length) / max(1, count - 1)
    return [*(int(index * (side - overlap)) for index in range(count - 1)), length - side]


def read_checkpoint(name: str) -> Model:
    """Load a checkpoint from its folder or by its hub name."""
    folder = hub.locate(name)
    config = hub.read_config(folder)
    if isinstance(config, SegformerConfig) and has_decoder(tensors := hub.read_tensors(folder)):
        return read_segformer(folder, config, tensors, name)
    task, kind = _find_architecture(config, name)
    classes = () if task == "depth" else hub.class_names(config, name, sigmoid=task == "semantic")
    preprocess, processor, normalisation = read_processor(folder, config, name)
    outputs = {"classes": len(classes), "depth": known_depth_kind(config) if task == "depth" else None}
    wrapping = parse(Wrapping, outputs | {"normalisation": normalisation}, name)
    tensors = hub.read_tensors(folder)
    settings = {key: value for key, value in read_json(folder / hub.CONFIG).items() if key != "transformers_version"}
    files = tensors_digest(tensors, [settings, fingerprint(wrapping), fingerprint(processor)])
    with seeded(0):  # opening a model must not move the caller's random state
        model = hub.instantiate(kind, config, tensors, name, trial=False)  # the sizes it takes vary
    if config.model_type.startswith("eomt"):  # its code branches on these, which an export cannot do on a tensor
        probabilities = model.attn_mask_probs.tolist()
        del model.attn_mask_probs
        model.attn_mask_probs = probabilities
    location = name if hub.is_hub_name(name) else str(folder.resolve())
    member = CheckpointMember(model.eval(), wrapping, processor, name, location, files)
    return Model(name, (member,), Domain("", classes, (), ANY_DEPTH if task == "depth" else None), preprocess)


def known_depth_kind(config: PreTrainedConfig) -> DepthKind:
    """Return what a depth model of transformers predicts. Unless it is known to be metres, it is inverse depth."""
    usual = "metric" if config.model_type in ("glpn", "zoedepth") else "relative"
    return "metric" if getattr(config, "depth_estimation_type", usual) == "metric" else "inverse"


def _find_architecture(config: PreTrainedConfig, name: str) -> tuple[str, Any]:
    """Return the checkpoint's task and its class in transformers, or refuse it with what can be done instead."""
    named = config.architectures if isinstance(config.architectures, list) else []
    if config.model_type in PROCESSORS:
        kinds = {task: mapping[type(config)] for task, mapping in _TASKS.items() if type(config) in mapping}
        matching = [(task, kind) for task, kind in kinds.items() if not named or kind.__name__ in named]
        if len(matching) == 1:
            return matching[0]
    problem = (
        f"{name} is a {config.model_type} checkpoint{f' ({named[0]})' if named else ''}, which is none of the models "
        "for segmentation or depth that segdepth loads."
    )
    has_backbone = type(config) in transformers.MODEL_FOR_BACKBONE_MAPPING and config.model_type != "timm_backbone"
    if has_backbone or isinstance(config, SegformerConfig):
        raise SegdepthError(f"{problem} To train a model on it, use {setting('encoder', name)}. {hub.WRAP_IT_YOURSELF}")
    raise SegdepthError(f"{problem} {hub.WRAP_IT_YOURSELF}")
