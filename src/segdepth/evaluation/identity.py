"""What a result rests on besides the predictions. It is stored, so that other work is not taken for the same."""

from typing import Any

import torch

from segdepth.core.digests import json_digest, tensors_digest
from segdepth.core.essence import essence
from segdepth.data.dataset import Split
from segdepth.metrics.settings import Scoring
from segdepth.metrics.summary import to_json

_DIGESTED_SCENES = 8


def claim_settings(split: Split, scoring: Scoring) -> dict[str, Any]:
    return {"data": split_identity(split), **essence(scoring)}


def split_identity(split: Split) -> dict[str, Any]:
    """As JSON."""
    domain = split.domain
    digests = {"frames": json_digest(split.ids), "content": _content(split), "classes": json_digest(domain.classes)}
    return to_json({"name": domain.name, "split": split.name, **digests, "depth_range": domain.depth_range})


def _content(split: Split) -> str:
    """Changes with the files and with how they are read, such as their unit, but not when they are moved or copied."""
    parts = (part for frame in split.frames() for part in (frame.image, frame.labels, frame.depth) if part)
    scenes = [
        tensors_digest({role: value for role, value in vars(scene).items() if isinstance(value, torch.Tensor)})
        for scene in split[:: 1 + (len(split) - 1) // _DIGESTED_SCENES]
    ]
    return json_digest([scenes, [part.path.stat().st_size for part in parts]])
