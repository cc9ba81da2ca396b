"""The image processors of transformers as tensor operations: their sizes, padding and normalisation."""

import logging
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch.nn.functional as F
import transformers
from pydantic import Field
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.image_transforms import get_size_with_aspect_ratio

from segdepth.core.config import Settings, parse
from segdepth.core.errors import SegdepthError, first_line
from segdepth.models import hub
from segdepth.models.hub import Normalisation, Preprocessor
from segdepth.models.preprocess import MAX_SIDE, MIN_SIDE, Preprocess, to_pixels
from segdepth.storage.files import read_json

log = logging.getLogger(__name__)

# The architectures that are loaded, each with the processor that it has unless its file names another.
PROCESSORS = {
    "beit": "Beit",
    "data2vec-vision": "Beit",
    "depth_anything": "DPT",
    "dpt": "DPT",
    "eomt": "Eomt",
    "eomt_dinov3": "Eomt",
    "glpn": "GLPN",
    "mask2former": "Mask2Former",
    "maskformer": "MaskFormer",
    "mobilenet_v2": "MobileNetV2",
    "mobilevit": "MobileViT",
    "mobilevitv2": "MobileViT",
    "upernet": "Segformer",
    "zoedepth": "ZoeDepth",
}
_ROUNDING: dict[str, Callable[[float], int]] = {"nearest": round, "down": math.floor, "up": math.ceil}
_PYRAMID_STRIDE = 32


@dataclass(frozen=True)
class Margins:
    """The rows and columns of padding around an image."""

    top: int = 0
    bottom: int = 0
    left: int = 0
    right: int = 0

    def pad(self, pixels: Tensor, mode: str = "constant") -> Tensor:
        """Pad (B, C, H, W)."""
        return pixels if self == Margins() else F.pad(pixels, (self.left, self.right, self.top, self.bottom), mode)

    def crop(self, maps: Tensor) -> Tensor:
        """Remove the padding from (..., H, W)."""
        return maps[..., self.top : maps.shape[-2] - self.bottom, self.left : maps.shape[-1] - self.right]


class Processor(Settings):
    """What a checkpoint's processor does besides the working size, which its model's `Preprocess` holds.

    Attributes:
        fit: How `resize` keeps an image's shape. `area` is as for any model. `nearest` scales by the smaller of the
            changes that would reach the size's height or its width. `edges` brings the shorter side to the size's
            shorter side, unless the longer side would then exceed the longer one.
        multiple, rounding: The sides are rounded to such multiples.
        pad_to_multiple: Zeros are added all round the normalised image, up to such a multiple.
        pad_to_size: Zeros are added below and to the right of the normalised image, up to this size.
        reflects: Whether the image is mirrored at its edges before it is resized with aligned corners, as for ZoeDepth.
        bgr: Whether the model takes blue first.
    """

    fit: Literal["area", "nearest", "edges"] = "area"
    multiple: float = Field(1, gt=0, le=1024)
    rounding: Literal["nearest", "down", "up"] = "nearest"
    pad_to_multiple: int = Field(1, ge=1, le=1024)
    pad_to_size: tuple[int, int] = (0, 0)
    reflects: bool = False
    bgr: bool = False

    def working_size(self, preprocess: Preprocess, height: int, width: int, scale: float) -> tuple[int, int]:
        """Return the size to which an image is resized."""
        size = preprocess.size
        sides: tuple[float, float] = (height, width)
        if size and preprocess.mode == "stretch":
            sides = size
        elif size and preprocess.mode == "resize" and self.fit == "edges":
            sides = get_size_with_aspect_ratio((height, width), min(size), max(size))
        elif size and preprocess.mode == "resize":
            factor = math.sqrt(math.prod(size) / (height * width))
            if self.fit == "nearest":
                factor = min(size[0] / height, size[1] / width, key=lambda each: abs(1 - each))
            sides = (factor * height, factor * width)
        least = math.ceil(MIN_SIDE / self.multiple)
        rows, columns = (max(_ROUNDING[self.rounding](scale * side / self.multiple), least) for side in sides)
        return int(rows * self.multiple), int(columns * self.multiple)

    def resize(self, images: Tensor, size: tuple[int, int], resample: int, reflection: Margins) -> Tensor:
        """Convert uint8 (B, H, W, 3) to float32 (B, 3, h, w) from 0 to 1, at `size`."""
        if reflection == Margins():
            return Preprocess.model_construct(mode="stretch", size=size, resample=resample).prepare(images, 1)
        padded = reflection.pad(to_pixels(images), "reflect")
        return F.interpolate(padded, size, mode="bicubic" if resample == 3 else "bilinear", align_corners=True)

    def reflection(self, height: int, width: int) -> Margins:
        """Return the padding of an image before it is resized."""
        if not self.reflects:
            return Margins()
        rows, columns = (min(int(math.sqrt(side / 2) * 3), side - 1) for side in (height, width))
        return Margins(rows, rows, columns, columns)

    def zeros(self, height: int, width: int) -> Margins:
        """Return the padding of an image after it is resized and normalised."""
        if self.pad_to_multiple == 1:
            return Margins(bottom=max(0, self.pad_to_size[0] - height), right=max(0, self.pad_to_size[1] - width))
        rows, columns = -height % self.pad_to_multiple, -width % self.pad_to_multiple
        return Margins(rows // 2, rows - rows // 2, columns // 2, columns - columns // 2)

    def describe(self, preprocess: Preprocess) -> str:
        """Return the working size in words."""
        if not preprocess.size or preprocess.mode != "resize" or self.fit == "area":
            return preprocess.describe()
        if self.fit == "nearest":
            return "scaled to a height of {} or a width of {} pixels, whichever is nearer".format(*preprocess.size)
        limit = "" if max(preprocess.size) == MAX_SIDE else f", with the longer one at most {max(preprocess.size)}"
        return f"scaled to a shorter side of {min(preprocess.size)} pixels{limit}"


class _ProcessorFile(Preprocessor):
    """The keys of all those processors, once transformers has filled in their defaults."""

    do_normalize: bool = False
    do_pad: bool = False
    do_flip_channel_order: bool = False
    keep_aspect_ratio: bool = False
    ensure_multiple_of: float = 1
    size_divisor: int = 1
    pad_size: dict[str, int | None] = Field(default_factory=dict)


def read_processor(folder: Path, config: PreTrainedConfig, name: str) -> tuple[Preprocess, Processor, Normalisation]:
    """Return a checkpoint's working size, the rest of its processor's geometry, and its normalisation."""
    source = folder / hub.PREPROCESSOR
    if not source.exists():
        log.warning("%s has no %s, so it is taken to expect ImageNet's mean and deviation.", name, hub.PREPROCESSOR)
        return *_without_file(config, source), Normalisation()
    kind, file = _read_file(source, PROCESSORS[config.model_type])
    settings: dict[str, object] = {"bgr": file.do_flip_channel_order}
    if kind == "GLPN" and file.do_resize:
        settings |= {"multiple": file.size_divisor, "rounding": "down"}
    elif kind in ("Mask2Former", "MaskFormer"):
        settings["pad_to_size"] = tuple(min(file.pad_size.get(side) or 0, MAX_SIDE) for side in ("height", "width"))
        if file.do_resize:
            settings |= {"multiple": file.size_divisor or 1, "rounding": "up"}
    elif kind in ("DPT", "ZoeDepth"):
        settings["multiple"] = file.ensure_multiple_of if file.do_resize else 1
        if file.do_pad:
            settings |= {"reflects": True} if kind == "ZoeDepth" else {"pad_to_multiple": file.size_divisor}

    preprocess: dict[str, object] = {"resample": file.resample}
    if file.do_resize and kind != "GLPN":
        if isinstance(file.size, dict) and (shortest := file.size.get("shortest_edge")):
            preprocess |= {"mode": "resize", "size": (shortest, file.size.get("longest_edge") or MAX_SIDE)}
            settings["fit"] = "edges"
        else:
            preprocess |= {"mode": "resize" if file.keep_aspect_ratio else "stretch"}
            preprocess["size"] = size = file.height_and_width(source)
            settings["fit"], patch = "nearest", patch_size(config) or 1
            if not file.keep_aspect_ratio and settings.get("multiple", 1) == 1 and math.gcd(*size) % patch == 0:
                settings["multiple"] = patch  # for other sizes and scales
    return parse(Preprocess, preprocess, source), parse(Processor, settings, source), file.normalisation


def patch_size(config: PreTrainedConfig) -> int | None:
    """Return the side of the patches of a vision transformer, or of the one that is a model's backbone."""
    backbone = getattr(config, "backbone_config", None)
    for each in (backbone, config):
        if isinstance(side := getattr(each, "patch_size", None), int) and not hasattr(each, "depths"):
            return side
    return None


def _read_file(source: Path, usual: str) -> tuple[str, _ProcessorFile]:
    """Return the kind of processor, and its settings. Only a class that transformers has is ever used."""
    content = {key: value for key, value in read_json(source).items() if key != "auto_map"}
    named = str(content.get("image_processor_type") or content.get("feature_extractor_type"))
    kind = re.sub("ImageProcessor.*|FeatureExtractor", "", named)
    if not (kind.isalnum() and hasattr(transformers, f"{kind}ImageProcessorPil")):
        kind = usual
    try:
        with hub.quiet():
            content = getattr(transformers, f"{kind}ImageProcessorPil").from_dict(content).to_dict()
    except Exception as error:  # each processor validates in its own way
        raise SegdepthError(f"{source} is not a valid processor: {first_line(error)}. Restore it.") from error
    return kind, parse(_ProcessorFile, {key: value for key, value in content.items() if value is not None}, source)


def _without_file(config: PreTrainedConfig, source: Path) -> tuple[Preprocess, Processor]:
    """Take images at their own size, unless the architecture is made for one size."""
    side = getattr(config, "image_size", None)
    if config.model_type in ("beit", "data2vec-vision", "dpt", "eomt", "eomt_dinov3") and isinstance(side, int):
        return parse(Preprocess, {"mode": "stretch", "size": (side, side)}, source.parent), Processor()
    return Preprocess(), parse(Processor, {"multiple": patch_size(config) or _PYRAMID_STRIDE}, source.parent)
