"""Saved predictions, one .npz file per image, and .npz files in general. Nothing is ever unpickled."""

import math
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import Any, cast, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from segdepth.core.errors import SegdepthError, first_line
from segdepth.core.limits import MAX_PROBABILITIES
from segdepth.core.prediction import DepthKind, Prediction
from segdepth.storage.files import atomic, check_format

FORMAT = 1
INDEX_FILE = "predictions.json"  # lists what a folder of predictions holds
INDEX_FORMAT = 1
CLASS_KEYS = ("probs", "logits", "entropy_epistemic", "class_uncertainty")
DEPTH_KEYS = ("depth", "depth_var", "depth_var_epistemic", "depth_uncertainty")
_WRITTEN = ("probs", "entropy_epistemic", "depth", "depth_var", "depth_var_epistemic")
_MAX_BYTES = 8 * MAX_PROBABILITIES


def prediction_arrays(prediction: Prediction) -> dict[str, NDArray[Any]]:
    """Return the fused float32 maps of one image, without a batch axis, for `write_arrays`."""
    maps = {key: getattr(prediction, key) for key in _WRITTEN}
    arrays = {key: value.detach().float().cpu().numpy() for key, value in maps.items() if value is not None}
    if prediction.depth_kind != "metric":
        arrays["depth_kind"] = np.array(prediction.depth_kind)
    return {"format": np.array(FORMAT), **arrays}


def read_prediction(path: Path, keys: Collection[str]) -> tuple[dict[str, Tensor], DepthKind]:
    """Read those of `keys` that a saved prediction has, unchecked, and the kind of its depth."""
    arrays = read_arrays(path, ["format", "depth_kind", *keys])
    check_format(_format_number(arrays.pop("format", np.array(FORMAT))), FORMAT, path)
    if (kind := str(arrays.pop("depth_kind", "metric"))) not in get_args(DepthKind):
        raise SegdepthError(f"{path}: depth_kind is {kind!r:.40}. Give one of {', '.join(get_args(DepthKind))}.")
    return {key: to_tensor(array, f"{path}: {key}") for key, array in arrays.items()}, cast(DepthKind, kind)


def open_npy(path: Path) -> NDArray[Any]:
    """Map an .npy file into memory, read-only."""
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError, EOFError, OverflowError, TypeError, TokenError, SyntaxError) as error:
        raise SegdepthError(
            f"Cannot read {path} as an .npy file of numbers: {first_line(error)}. Write it again with numpy.save."
        ) from error
    if not 0 < array.nbytes <= _MAX_BYTES:
        raise SegdepthError(f"{path} has the shape {array.shape}. Save one frame, of at most {_MAX_BYTES >> 30} GiB.")
    return np.asarray(array)


def to_tensor(array: NDArray[Any], source: str) -> Tensor:
    """Convert a numeric array to a tensor. They may share memory, so do not write to it."""
    if array.dtype.kind not in "fiub" or array.dtype.itemsize > 8:
        raise SegdepthError(f"{source} has the type {array.dtype}. Give real numbers of at most 64 bits.")
    odd_strides = any(step < 0 or step % array.itemsize for step in array.strides)
    if odd_strides or not array.dtype.isnative or not array.flags.writeable:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """Write an .npz file atomically."""
    with atomic(path) as temporary, temporary.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays)


def list_arrays(path: Path) -> dict[str, tuple[int, int]]:
    """Return the size in bytes and the CRC of each array in an .npz file, from its index alone."""
    with _open_archive(path) as archive:
        return {entry.filename.removesuffix(".npy"): (entry.file_size, entry.CRC) for entry in archive.infolist()}


def read_versioned(path: Path, newest: int) -> dict[str, NDArray[Any]]:
    """Read one of our own .npz files, and refuse it if its `format` is missing or above `newest`."""
    arrays = read_arrays(path)
    check_format(_format_number(arrays.get("format")), newest, path)
    return arrays


def read_arrays(path: Path, keys: Collection[str] | None = None) -> dict[str, NDArray[Any]]:
    """Read every array of an .npz file, or those of `keys` that it has."""
    with _open_archive(path) as archive:
        entries = {entry.filename.removesuffix(".npy"): entry for entry in archive.infolist()}
        return {
            key: _read_entry(archive, entry, f"{path}: {key}")
            for key, entry in entries.items()
            if keys is None or key in keys
        }


def _format_number(stored: NDArray[Any] | None) -> object:
    if stored is None:
        return None
    return stored.item() if stored.size == 1 else f"{stored.size} values"


@contextmanager
def _open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except SegdepthError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, TokenError, SyntaxError) as error:
        raise SegdepthError(
            f"{path} is truncated, damaged or no .npz file ({error}). Write it again; numpy.savez makes such files."
        ) from error
    except OSError as error:
        raise SegdepthError(f"Cannot read {path}: {error.strerror or error}.") from error


def _read_entry(archive: zipfile.ZipFile, entry: zipfile.ZipInfo, source: str) -> NDArray[Any]:
    with archive.open(entry) as file:
        # NumPy allocates what the header claims before it reads any of it.
        if np.lib.format.read_magic(file) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(file)
        size = math.prod(shape) * dtype.itemsize
        if dtype.hasobject:
            raise SegdepthError(f"{source} holds Python objects, which are never unpickled. Save a numeric array.")
        if size > _MAX_BYTES:
            raise SegdepthError(
                f"{source} has the shape {shape}, which takes {size / 2**30:,.1f} GiB, and the limit is "
                f"{_MAX_BYTES // 2**30} GiB. Save it as float16, at a lower resolution or with the samples fused."
            )
        if size > entry.file_size:
            raise EOFError(f"{entry.filename} lacks data for the shape {shape}")
        file.seek(0)
        return np.lib.format.read_array(file, allow_pickle=False)
