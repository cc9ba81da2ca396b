"""Hashes of content, and the fingerprints that decide whether stored work is still valid.

A setting at its default is left out. So a later release may add a setting, with a default that does what was done
before, and all stored work stays valid. It may never change a default, and no release's version belongs in an essence.
"""

import hashlib
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from segdepth.core.config import Settings


def json_digest(content: Any, length: int = 12) -> str:
    """A name of `length` hexadecimal digits for what JSON can hold."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:length]


def file_digest(path: Path) -> str:
    """SHA-256 of its bytes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def tensors_digest(tensors: Mapping[str, Tensor], settings: Any = None) -> str:
    """SHA-256 over names, types, shapes and values, and over `settings`, which JSON can hold."""
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for name in sorted(tensors):
        tensor = tensors[name].detach().cpu()
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def fingerprint(settings: Settings, *, without: Collection[str] = ()) -> dict[str, Any]:
    """As JSON, the values that differ from their defaults. `without` names the keys that do not shape the result."""
    return settings.model_dump(mode="json", exclude=set(without), exclude_defaults=True)
