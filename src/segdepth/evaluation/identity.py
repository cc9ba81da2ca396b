"""What a result rests on besides the predictions. It is stored, so that other work is not taken for the same."""

from typing import Any

import torch

from segdepth.data.dataset import Split
from segdepth.metrics.settings import Scoring
from segdepth.metrics.summary import to_json
from segdepth.storage.fingerprint import file_digest, fingerprint, json_digest, tensors_digest

_DIGESTED_SCENES = 8


def result_fingerprint(split: Split, scoring: Scoring) -> dict[str, Any]:
    return {"data": split_fingerprint(split), **fingerprint(scoring)}


def split_fingerprint(split: Split) -> dict[str, Any]:
    """As JSON."""
    domain = split.domain
    digests = {"frames": json_digest(split.ids), "content": _content(split), "classes": json_digest(domain.classes)}
    return to_json({"name": domain.name, "split": split.name, **digests, "depth_range": domain.depth_range})


def _content(split: Split) -> str:
    """Changes with the files and with how they are read, such as their unit, but not when they are moved or copied."""
    frames = list(split.frames())
    scenes = [
        tensors_digest({role: value for role, value in vars(scene).items() if isinstance(value, torch.Tensor)})
        for scene in split[:: 1 + (len(split) - 1) // _DIGESTED_SCENES]
    ]
    parts = (part for frame in frames for part in (frame.labels, frame.depth) if part)
    truth = dict.fromkeys(path for part in parts for path in (part.path, *part.needs))  # frames may share a file
    # Images are most of the bytes, and compressed, so their size tells a change. Truth is often stored raw.
    sizes = [frame.image.path.stat().st_size for frame in frames]
    return json_digest([scenes, sizes, [file_digest(path) for path in truth if path.is_file()]])
