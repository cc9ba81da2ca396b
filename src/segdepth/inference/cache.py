"""The maps of frozen encoders, kept on disk."""

import logging
import os
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from segdepth.core.errors import SegdepthError
from segdepth.core.progress import Stopped, stop_requested
from segdepth.models.encoder import Encoder
from segdepth.storage.files import PARTIAL_PREFIX, atomic, read_json, write_json
from segdepth.storage.fingerprint import json_digest, tensors_digest

log = logging.getLogger(__name__)

FORMAT = 1
CACHE_VARIABLE = "SEGDEPTH_CACHE"
_ABOUT = "about.json"
_SPARE_BYTES = 2**28


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "segdepth"
    return Path(os.environ.get(CACHE_VARIABLE) or default).expanduser() / "features"


class FeatureCache:
    """One file for each image. Its path is a digest of the weights, the precision and the very pixels that the
    encoder was given, so no entry can go stale.

    Args:
        images: How many are going to be asked for. Before the first is written, there must be room for the rest.
        dtype: On disk. With float32, the answers are those of the encoder itself.
        required: Without room, raise; otherwise warn and go on without storing.
    """

    def __init__(self, images: int, dtype: torch.dtype = torch.float32, required: bool = False) -> None:
        self.images, self.dtype, self.required = images, dtype, required
        self._shelves: dict[tuple[Encoder, str], TensorCache] = {}

    @property
    def has_grown(self) -> bool:
        return any(shelf.has_grown for shelf in self._shelves.values())

    def features(self, encoder: Encoder, pixels: Tensor) -> list[Tensor]:
        """What `encoder` gives for float (B, 3, h, w): float32 maps (B, C, h', w'), rounded to `dtype`."""
        shelf = self._shelf(encoder, pixels.device.type)
        maps = [self._one(shelf, encoder, image) for image in pixels]
        return [torch.stack(level).to(pixels.device).float().permute(0, 3, 1, 2) for level in zip(*maps, strict=True)]

    def _shelf(self, encoder: Encoder, device: str) -> "TensorCache":
        arithmetic = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32
        precision = f"computed in {arithmetic}, stored as {self.dtype}".replace("torch.", "")
        if (encoder, precision) not in self._shelves:
            key = [FORMAT, encoder.digest(), precision]
            name = encoder.origin.name if encoder.origin else encoder.backbone.config.model_type
            self._shelves[encoder, precision] = TensorCache(key, f"{name}, {precision}", self.images, self.required)
        return self._shelves[encoder, precision]

    def _one(self, shelf: "TensorCache", encoder: Encoder, pixels: Tensor) -> list[Tensor]:
        """Maps (h', w', C) on the host: that order is the one that the layers after them work in."""
        digest, levels = tensors_digest({"pixels": pixels}), [str(level) for level in range(len(encoder.channels))]
        if (stored := shelf.load(digest)).keys() >= set(levels):
            return [stored[level] for level in levels]
        largest = torch.finfo(self.dtype).max
        maps = [level[0].permute(1, 2, 0).float().clamp(-largest, largest) for level in encoder(pixels[None])]
        maps = [level.to(self.dtype).cpu().contiguous() for level in maps]
        shelf.store(digest, dict(zip(levels, maps, strict=True)))
        return maps


class TensorCache:
    """One folder of the cache, with a file of tensors for each digest.

    Args:
        key: JSON with all else that the tensors depend on.
        about: For `segdepth cache list`.
        images, required: As for `FeatureCache`.

    Attributes:
        has_grown: Whether this process has stored anything.
    """

    def __init__(self, key: Sequence[object], about: str, images: int, required: bool) -> None:
        self._path, self._about = cache_root() / json_digest(key, 16), about
        self._left, self._required = images, required
        self.has_grown, self._writable = False, True

    def load(self, digest: str) -> dict[str, Tensor]:
        """On the host; empty if the file is absent or damaged."""
        self._left -= 1
        with suppress(OSError, SafetensorError):
            return load_file(self._file(digest))
        return {}

    def store(self, digest: str, tensors: dict[str, Tensor]) -> None:
        """What `load` has just failed to find."""
        if not self._writable:
            return
        content = save(tensors)
        try:
            if not self.has_grown:
                self._open(len(content) * max(1, self._left + 1))
            # Another process may take the temporary file for a leftover. The entry is then computed once more.
            with suppress(FileNotFoundError), atomic(self._file(digest)) as temporary:
                temporary.write_bytes(content)
            self.has_grown = True
        except OSError as error:
            problem = (
                f"The feature cache in {cache_root()} cannot be written: {error.strerror or error}. "
                f"Run `segdepth cache clear`, or set {CACHE_VARIABLE} to a folder on another disk."
            )
            if self._required:
                raise SegdepthError(problem) from error
            log.warning("%s Going on without it.", problem)
            self._writable = False

    def _file(self, digest: str) -> Path:
        return self._path / f"{digest[:32]}.safetensors"

    def _open(self, needed: int) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        free = shutil.disk_usage(self._path.parent).free
        if free < needed + _SPARE_BYTES:
            raise OSError(f"it needs {(needed + _SPARE_BYTES) / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free")
        if needed > 1e9:
            log.info("Caching up to %.1f GB of features in %s", needed / 1e9, self._path)
        for leftover in self._path.glob(f"{PARTIAL_PREFIX}*"):
            with suppress(OSError):
                leftover.unlink()
        with suppress(FileNotFoundError):
            write_json(self._path / _ABOUT, {"format": FORMAT, "about": self._about})


def stop_filling(has_grown: bool) -> None:
    """Heeds a request to stop, but only in a run that got further: one that is requeued must come to an end."""
    if has_grown and stop_requested():
        raise Stopped("Caching was stopped, and what is cached stays.")


@dataclass(frozen=True)
class CacheInfo:
    """What the cache holds for one encoder."""

    key: str
    about: str
    images: int
    size: int  # bytes


def list_cache() -> list[CacheInfo]:
    stocks = []
    for path in sorted(cache_root().glob("*")):
        if path.is_dir() and re.fullmatch("[0-9a-f]{16}", path.name):
            sizes = [file.stat().st_size for file in path.glob("[0-9a-f]*.safetensors")]
            about = ""
            with suppress(SegdepthError):
                about = str(read_json(path / _ABOUT).get("about", ""))
            stocks.append(CacheInfo(path.name, about, len(sizes), sum(sizes)))
    return stocks


def clear_cache(keys: list[str]) -> list[CacheInfo]:
    """Removes what has these keys, or all without any, and returns it."""
    stocks = {stock.key: stock for stock in list_cache()}
    for key in keys:
        if key not in stocks:
            raise SegdepthError(f"The cache has nothing with the key {key!r}. `segdepth cache list` shows the keys.")
    chosen = [stock for key, stock in stocks.items() if key in keys or not keys]
    for stock in chosen:
        shutil.rmtree(cache_root() / stock.key)
    return chosen
