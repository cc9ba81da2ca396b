"""Loading a SegFormer checkpoint of transformers as one of segdepth's own networks, which can be trained further."""

import re
from pathlib import Path

from torch import Tensor
from transformers import PreTrainedConfig, SegformerConfig, SegformerModel

from segdepth.core.config import parse
from segdepth.core.domain import Domain
from segdepth.models import hub
from segdepth.models.encoder import Encoder
from segdepth.models.hub import Preprocessor, read_preprocessor
from segdepth.models.model import Model
from segdepth.models.network import Architecture, restore_network
from segdepth.models.preprocess import Preprocess

_DECODER = "decode_head."
_RENAMES = {
    r"(?:linear_c|linear_projections)\.(\d+)\.proj": r"projections.\1",
    "linear_fuse": "fuse",
    "batch_norm": "norm",
    "classifier": "output",
}

# How SegFormer's authors test their Cityscapes checkpoints, by the size in the checkpoint's name. Their preprocessor
# files would squeeze a frame of 1024 x 2048 into a square.
_CITYSCAPES_INPUTS = {
    (1024, 1024): Preprocess(mode="windows", size=(1024, 1024), overlap=0.25),
    (768, 768): Preprocess(mode="resize", size=(768, 1536)),
    (640, 1280): Preprocess(mode="resize", size=(640, 1280)),
    (512, 1024): Preprocess(mode="resize", size=(512, 1024)),
}
_CITYSCAPES_CLASSES = 19
_PROCESSOR_DEFAULT = (512, 512)


def has_decoder(tensors: dict[str, Tensor]) -> bool:
    """Return whether a SegFormer checkpoint's tensors are those of a model for segmentation."""
    return any(key.startswith(_DECODER) for key in tensors)


def read_segformer(folder: Path, config: SegformerConfig, tensors: dict[str, Tensor], name: str) -> Model:
    """Load a SegformerForSemanticSegmentation checkpoint. `name` is what the user called it."""
    classes = hub.class_names(config, name, sigmoid=True)
    config.reshape_last_stage = True
    preprocessor = read_preprocessor(folder)
    encoder = Encoder(hub.instantiate(SegformerModel, config, tensors, name), preprocessor.normalisation)
    architecture = parse(Architecture, {"classes": len(classes), "depth": False}, name)
    network = restore_network(encoder, architecture, _decoder_tensors(tensors), name)
    preprocess = _choose_preprocess(preprocessor, _published_size(config, folder, name), folder / hub.PREPROCESSOR)
    return Model(name, (network,), Domain("", classes), preprocess)


def _decoder_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the decoder's tensors under the names that our decoder has for them."""
    renamed = {}
    for name, tensor in tensors.items():
        for theirs, ours in _RENAMES.items():
            if match := re.match(re.escape(_DECODER) + theirs, name):
                key = f"class_heads.0.{match.expand(ours)}{name[match.end() :]}"
                renamed[key] = tensor.flatten(1) if ours == "fuse" else tensor
    return renamed


def _published_size(config: PreTrainedConfig, folder: Path, name: str) -> tuple[int, int] | None:
    """Return the size in a name such as segformer-b0-finetuned-cityscapes-1024-1024, for a copy of it too."""
    names = [Path(name).name]
    if config.num_labels == _CITYSCAPES_CLASSES:  # a model fine-tuned on other data inherits these, but not the size
        names += [str(config.name_or_path), str(folder.absolute())]
    match = re.search(r"cityscapes[-_](\d{3,4})[-_x](\d{3,4})", " ".join(names), re.IGNORECASE)
    return (int(match[1]), int(match[2])) if match else None


def _choose_preprocess(preprocessor: Preprocessor, published: tuple[int, int] | None, source: Path) -> Preprocess:
    """Follow the preprocessor file, unless it has a stock size and the authors' own input size is known."""
    if not preprocessor.do_resize:
        return Preprocess()
    size = preprocessor.height_and_width(source)
    if published in _CITYSCAPES_INPUTS and size in (_PROCESSOR_DEFAULT, published):
        return _CITYSCAPES_INPUTS[published]
    return parse(Preprocess, {"mode": "stretch", "size": size, "resample": preprocessor.resample}, source)
