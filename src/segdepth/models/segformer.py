"""Finished SegFormer checkpoints of transformers, as models of ours."""

import re
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import SegformerConfig, SegformerModel

from segdepth.core.config import parse
from segdepth.core.domain import Domain
from segdepth.core.errors import SegdepthError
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


def read_segformer(folder: Path, name: str) -> Model:
    config, tensors = hub.read_config(folder), hub.read_tensors(folder)
    if not isinstance(config, SegformerConfig) or not any(key.startswith(_DECODER) for key in tensors):
        raise SegdepthError(
            f"{name} is a {config.model_type} checkpoint without SegFormer's decoder, so it predicts no maps. "
            "Train with it as a recipe's encoder, or save your model's predictions and use `segdepth score`."
        )
    names: dict[Any, str] = config.id2label or {}
    classes = tuple(str(names.get(index, index)).encode(errors="replace").decode() for index in range(len(names)))
    if len(classes) < 2:
        raise SegdepthError(f"{name} has one output with a sigmoid, and segdepth needs a score for each class.")
    config.reshape_last_stage = True
    preprocessor = read_preprocessor(folder)
    encoder = Encoder(hub.instantiate(SegformerModel, config, tensors, name), preprocessor.normalisation)
    architecture = parse(Architecture, {"classes": len(classes), "depth": False}, name)
    network = restore_network(encoder, architecture, _decoder_tensors(tensors), name)
    return Model(name, (network,), Domain("", classes), _intake(preprocessor, folder / hub.PREPROCESSOR))


def _decoder_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    renamed = {}
    for name, tensor in tensors.items():
        for theirs, ours in _RENAMES.items():
            if match := re.match(re.escape(_DECODER) + theirs, name):
                key = f"class_heads.0.{match.expand(ours)}{name[match.end() :]}"
                renamed[key] = tensor.flatten(1) if ours == "fuse" else tensor
    return renamed


def _intake(preprocessor: Preprocessor, source: Path) -> Preprocess:
    if not preprocessor.do_resize:
        return Preprocess()
    size = preprocessor.height_and_width(source)
    return parse(Preprocess, {"mode": "stretch", "size": size, "resample": preprocessor.resample}, source)
