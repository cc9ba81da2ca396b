"""The disk cache for the features of frozen encoders and the predictions of teachers."""

import logging
import os
import re
import shutil
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from segdepth.core.errors import SegdepthError
from segdepth.core.progress import Stopped, stop_requested
from segdepth.models.encoder import Encoder
from segdepth.storage.files import PARTIAL_PREFIX, atomic, read_json, write_json
from segdepth.storage.fingerprint import json_digest, tensors_digest

log = logging.getLogger(__name__)

FORMAT = 1
CACHE_VARIABLE = "SEGDEPTH_CACHE"
_ABOUT_FILE = "about.json"
_SPARE_BYTES = 2**28


def cache_root() -> Path:
    """Return the folder that holds all caches."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "segdepth"
    return Path(os.environ.get(CACHE_VARIABLE) or default).expanduser() / "features"


class TensorCache:
    """One folder of the cache, with a file of tensors for each digest.

    Args:
        key: JSON with everything else that the tensors depend on.
        about: The description that `segdepth cache list` shows.
        images: How many entries will be requested. Before the first is written, there must be room for the rest.
        required: Whether to raise if the cache cannot be written, rather than warn and go on without it.

    Attributes:
        has_grown: Whether this process has stored anything.
    """

    def __init__(self, key: Sequence[object], about: str, images: int, required: bool) -> None:
        self._folder, self._about = cache_root() / json_digest(key, 16), about
        self._remaining, self._required = images, required
        self.has_grown, self._writable = False, True

    def load(self, digest: str) -> dict[str, Tensor]:
        """Return an entry's tensors on the CPU, or an empty dict if it is absent or fails its checksum."""
        self._remaining -= 1
        with suppress(OSError, SafetensorError), safe_open(self._file(digest), "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
            if (file.metadata() or {}).get("checksum") == self._checksum(digest, tensors):
                return tensors
        return {}

    def store(self, digest: str, tensors: dict[str, Tensor]) -> None:
        """Write contiguous CPU tensors to the cache."""
        if not self._writable:
            return
        file, content = self._file(digest), save(tensors, {"checksum": self._checksum(digest, tensors)})
        try:
            if not self.has_grown:
                # Replacing a damaged entry takes no more room.
                self._prepare(0 if file.exists() else len(content) * max(1, self._remaining + 1))
            # Another process may take the temporary file for a leftover. The entry is then computed once more.
            with suppress(FileNotFoundError), atomic(file) as temporary:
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
        return self._folder / f"{digest[:32]}.safetensors"

    def _checksum(self, digest: str, tensors: Mapping[str, Tensor]) -> str:
        """Return a CRC of the entry's name and content. It runs on every read, where SHA-256 would slow training."""
        crc = zlib.crc32(f"{self._folder.name} {digest}".encode())
        for name, tensor in sorted(tensors.items()):
            crc = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), crc)
            crc = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, crc)
        return f"{crc:08x}"

    def _prepare(self, needed: int) -> None:
        """Check that there is room for `needed` bytes, and remove what killed writers left in the folder."""
        self._folder.parent.mkdir(parents=True, exist_ok=True)
        free = shutil.disk_usage(self._folder.parent).free
        if free < needed + _SPARE_BYTES:
            raise OSError(f"it needs {(needed + _SPARE_BYTES) / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free")
        if needed > 1e9:
            log.info("Caching up to %.1f GB of features in %s", needed / 1e9, self._folder)
        for leftover in self._folder.glob(f"{PARTIAL_PREFIX}*"):
            with suppress(OSError):
                leftover.unlink()
        with suppress(FileNotFoundError):
            write_json(self._folder / _ABOUT_FILE, {"format": FORMAT, "about": self._about})


class FeatureCache:
    """The feature maps of frozen encoders, with one entry for each image.

    An entry's path is a digest of the weights, the precision and the encoder's input, so no entry can go stale.

    Args:
        images, required: As for `TensorCache`.
        dtype: The type on disk. With float32, the maps are exactly the encoder's.
    """

    def __init__(self, images: int, dtype: torch.dtype = torch.float32, required: bool = False) -> None:
        self.images, self.dtype, self.required = images, dtype, required
        self._caches: dict[tuple[Encoder, str], TensorCache] = {}

    @property
    def has_grown(self) -> bool:
        return any(cache.has_grown for cache in self._caches.values())

    def features(self, encoder: Encoder, pixels: Tensor) -> list[Tensor]:
        """Return the encoder's float32 maps (B, C, h', w') for float (B, 3, h, w), rounded to `dtype`."""
        maps = (self._load_or_compute if uses_feature_cache(pixels.device) else self._encode)(encoder, pixels)
        return [level.to(pixels.device).float().permute(0, 3, 1, 2) for level in maps]

    def _cache_for(self, encoder: Encoder, device: str) -> TensorCache:
        arithmetic = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32
        precision = f"computed in {arithmetic}, stored as {self.dtype}".replace("torch.", "")
        if (encoder, precision) not in self._caches:
            key = [FORMAT, encoder.digest(), precision]
            name = encoder.origin.name if encoder.origin else encoder.backbone.config.model_type
            self._caches[encoder, precision] = TensorCache(key, f"{name}, {precision}", self.images, self.required)
        return self._caches[encoder, precision]

    def _encode(self, encoder: Encoder, pixels: Tensor) -> list[Tensor]:
        """Return the maps in `dtype` as (B, h', w', C), the memory layout of the layers that follow."""
        largest = torch.finfo(self.dtype).max
        maps = (level.permute(0, 2, 3, 1).float().clamp(-largest, largest) for level in encoder(pixels))
        return [level.to(self.dtype).contiguous() for level in maps]

    def _load_or_compute(self, encoder: Encoder, pixels: Tensor) -> list[Tensor]:
        """Return what `_encode` does, on the CPU. A GPU encodes the missing images as one batch."""
        cache, levels = self._cache_for(encoder, pixels.device.type), list(map(str, range(len(encoder.channels))))
        digests = [tensors_digest({"pixels": image}) for image in pixels.cpu()]
        entries = [cache.load(digest) for digest in digests]
        missing = [index for index, entry in enumerate(entries) if not entry]
        step = 1 if pixels.is_cpu else len(pixels)
        for start in range(0, len(missing), step):
            group = missing[start : start + step]
            maps = [level.cpu() for level in self._encode(encoder, pixels[group])]
            for index, *own in zip(group, *maps, strict=True):
                entries[index] = {level: each.clone() for level, each in zip(levels, own, strict=True)}
                cache.store(digests[index], entries[index])
        with torch.autocast("cpu", enabled=False):  # in bfloat16, it refuses to stack float16
            return [torch.stack([entry[level] for entry in entries]) for level in levels]


def uses_feature_cache(device: torch.device) -> bool:
    """Return False for CUDA, where hashing an image and reading its maps would take longer than computing them."""
    return device.type != "cuda"


def stop_filling(has_grown: bool) -> None:
    """Raise `Stopped` if a stop was requested, but only once the cache has grown, so a requeued job makes progress."""
    if has_grown and stop_requested():
        raise Stopped("Caching was stopped, and what is cached stays.")


@dataclass(frozen=True)
class CacheInfo:
    """What the cache holds for one encoder or teacher."""

    key: str
    about: str
    images: int
    size: int  # bytes


def list_cache() -> list[CacheInfo]:
    """Return a summary of each folder in the cache."""
    found = []
    for folder in sorted(cache_root().glob("*")):
        if folder.is_dir() and re.fullmatch("[0-9a-f]{16}", folder.name):
            sizes = [file.stat().st_size for file in folder.glob("[0-9a-f]*.safetensors")]
            about = ""
            with suppress(SegdepthError):
                about = str(read_json(folder / _ABOUT_FILE).get("about", ""))
            found.append(CacheInfo(folder.name, about, len(sizes), sum(sizes)))
    return found


def clear_cache(keys: list[str]) -> list[CacheInfo]:
    """Delete the folders with these keys, or all if there are no keys, and return what they held."""
    found = {info.key: info for info in list_cache()}
    for key in keys:
        if key not in found:
            raise SegdepthError(f"The cache has nothing with the key {key!r}. `segdepth cache list` shows the keys.")
    chosen = [info for key, info in found.items() if key in keys or not keys]
    for info in chosen:
        shutil.rmtree(cache_root() / info.key)
    return chosen
