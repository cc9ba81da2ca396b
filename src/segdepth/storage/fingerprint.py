"""Hashes of content, and the fingerprints that decide whether stored work is still valid."""

import hashlib
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from segdepth.core.config import Settings
from segdepth.storage.defaults import format_1_defaults


def json_digest(content: Any, length: int = 12) -> str:
    """Return a hash of JSON content, `length` hexadecimal digits long."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:length]


def file_digest(path: Path) -> str:
    """Return the SHA-256 of a file's bytes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def tensors_digest(tensors: Mapping[str, Tensor], settings: Any = None) -> str:
    """Return the SHA-256 of the tensors' names, types, shapes and values, and of the JSON content `settings`."""
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for name in sorted(tensors):
        tensor = tensors[name].detach().cpu()
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def fingerprint(settings: Settings, *, without: Collection[str] = ()) -> dict[str, Any]:
    """Return the values that differ from format 1's defaults, as JSON, leaving out the keys in `without`.

    So neither a changed default nor a new setting changes the fingerprint of stored work.
    """
    defaults = format_1_defaults(type(settings))
    values = settings.model_dump(mode="json", exclude=set(without))
    for key in values:
        if isinstance(nested := getattr(settings, key), Settings):
            values[key] = fingerprint(nested)
    return {key: value for key, value in values.items() if key not in defaults or value != defaults[key]}
