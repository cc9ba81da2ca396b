"""Camera files of ROS, OpenCV and Open3D, and plain matrices. Callers add the file's name to each error."""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import yaml

from segdepth.core.distortion import STRONG, displacement
from segdepth.core.errors import SegdepthError, first_line

log = logging.getLogger(__name__)

Intrinsics = tuple[float, float, float | None, float | None]  # fx, fy, cx, cy
_Keys = Mapping[str, Any]  # in lower case, with letters and digits only, and without a leading "camera"
_MAX_BYTES = 2**20
_NOTICEABLE = 0.0025  # displacement, as a share of the image's diagonal
_MATRIX = ("matrix", "k", "intrinsicmatrix", "intrinsics", "intrinsic", "mtx", "camk")
_PROJECTION = ("projectionmatrix", "p")
_COEFFICIENTS = ("k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6")
_DISTORTION = re.compile(r"d|kc|coeffs|(lens|cam)?dist(ortions?)?(co.+|param.*|mat.*|vec.*)?")
_MODEL = ("distortionmodel", "disttype", "model", "type")
_FORMS = (
    "Give a camera_info file of ROS, a calibration file of OpenCV or Open3D, a 3×3 matrix, "
    "or a YAML file with the keys fx, fy, cx, cy, width and height."
)


def read_intrinsics(path: Path) -> tuple[Intrinsics, tuple[float, float] | None]:
    """Return a file's intrinsics, and the images' width and height if it has them."""
    keys = _read_keys(path)
    size = _size(keys)
    raw = _raw_intrinsics(keys)
    rectified = _rectified_intrinsics(keys)
    coefficients, model = _distortion(keys)
    declared = str(keys.get("rectified", "")).lower()
    if declared in ("true", "yes", "1"):
        intrinsics = rectified or raw
    else:
        _check_distortion(path, raw, size, coefficients, model)
        # Without distortion, the two matrices differ only for a stereo pair, whose images are used rectified.
        intrinsics = raw if declared or coefficients.any() else rectified or raw
    return _region(intrinsics, size, keys.get("roi"))


def split_matrix(matrix: Any) -> tuple[float, float, float, float]:
    """Return fx, fy, cx and cy of a 3×3 matrix, by rows or by columns, or of a 4×4 matrix that pads one."""
    values = _numbers(matrix.tolist() if hasattr(matrix, "tolist") else matrix, "The camera's matrix")
    if values.size == 16 and np.array_equal(values[12:], (0, 0, 0, 1)):
        values = values.reshape(4, 4)[:3, :3]
    if values.size != 9:
        raise SegdepthError(f"The camera's matrix has {values.size} numbers, not 3×3. {_FORMS}")
    values = values.reshape(3, 3)
    if values[2, :2].any():  # Open3D and MATLAB store it by columns
        values = values.T
    (fx, skew, cx), (below, fy, cy), last = values.tolist()
    if below or last != [0, 0, 1] or abs(skew) > 0.01 * abs(fx):
        raise SegdepthError(
            f"The camera's matrix is {values.tolist()}. Give one of the form [[fx, 0, cx], [0, fy, cy], [0, 0, 1]]."
        )
    return fx, fy, cx, cy


def _read_keys(path: Path) -> _Keys:
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
        raise SegdepthError("There is no such camera file. Check the path.")
    if path.stat().st_size > _MAX_BYTES:
        raise SegdepthError(f"It is too large for a camera file. {_FORMS}")
    try:
        if path.suffix.lower() == ".npy":
            return {"k": np.load(path, allow_pickle=False).tolist()}
        if path.suffix.lower() == ".npz":
            with np.load(path, allow_pickle=False) as arrays:
                return _normalised({name: array.tolist() for name, array in arrays.items()})
        content = _parse(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise SegdepthError(f"It is not UTF-8 text. {_FORMS}") from None
    except yaml.MarkedYAMLError as error:
        line = f" in line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise SegdepthError(f"It is not valid YAML or JSON{line}: {error.problem}. Correct it.") from error
    except Exception as error:  # the parsers raise many unrelated types
        raise SegdepthError(f"It cannot be read: {first_line(error)}. {_FORMS}") from error
    return _normalised(content) if isinstance(content, Mapping) else {"k": content}


def _parse(text: str) -> Any:
    """Parse XML, YAML, JSON or bare numbers. All values stay text, so no tag of YAML builds an object."""
    if text.lstrip().startswith("<"):
        nodes = ElementTree.fromstring(text)
        return {node.tag: (node.findtext("data") or node.text or "").strip() for node in nodes}
    text = re.sub(r"(?m)^ *(#|%YAML).*$", "", text.expandtabs(2))  # OpenCV's header is not valid YAML
    if ":" not in text:
        return text
    text = re.sub(r"(?m)^(\s*[\w.]+:)(?=[^\s:])", r"\1 ", text)  # nor is its `key:value`
    if re.search(r"[\s\[,]\*\w", text):  # aliases can expand without limit
        raise ValueError("it uses YAML aliases")
    return next(yaml.load_all(text, yaml.BaseLoader))  # `rostopic echo` prints one document for each message


def _normalised(content: Mapping[Any, Any]) -> _Keys:
    """Return the keys in one spelling. A file with just one camera may keep it in a table of its own."""
    keys = {re.sub("^camera|[^a-z0-9]", "", str(key).lower()): value for key, value in content.items()}
    tables = [_normalised(value) for value in content.values() if isinstance(value, Mapping)]
    cameras = [table for table in tables if "fx" in table or any(name in table for name in _MATRIX)]
    if len(cameras) > 1:
        raise SegdepthError(f"It holds {len(cameras)} cameras. Keep only the one that took the colour images.")
    if not cameras:
        return keys
    return {key: value for key, value in keys.items() if key not in _MATRIX} | dict(cameras[0])


def _first(keys: _Keys, *names: str) -> Any:
    return next((keys[name] for name in names if name in keys), None)


def _numbers(value: Any, name: str) -> np.ndarray:
    """Return all the numbers in nested lists, text, or a table with `data`, as float64 (N,)."""
    try:
        numbers = np.array([float(word) for word in _words(value)])
    except ValueError as error:
        raise SegdepthError(f"{name} is not made of numbers: {first_line(error)}. {_FORMS}") from None
    if not np.isfinite(numbers).all():
        raise SegdepthError(f"{name} holds {numbers[~np.isfinite(numbers)][0]}. Give finite numbers.")
    return numbers


def _words(value: Any) -> Iterator[str]:
    """Yield the tokens of a nested value, split at spaces and punctuation."""
    if isinstance(value, Mapping):
        yield from _words(value.get("data", list(value.values())))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _words(item)
    else:
        yield from re.findall(r"[^\s,;\[\]\"]+", str(value))


def _number(keys: _Keys, *names: str) -> float | None:
    """Return the number under the first of `names` that the file has, or None."""
    if (value := _first(keys, *names)) is None:
        return None
    numbers = _numbers(value, names[0])
    if len(numbers) != 1:
        raise SegdepthError(f"{names[0]} is {value!r:.40}. Give one number, with a point for decimals.")
    return float(numbers[0])


def _size(keys: _Keys) -> tuple[float, float] | None:
    """Return the image's width and height, or None if the file gives neither."""
    width, height = (
        _number(keys, "width", "imagewidth", "w", "cols"),
        _number(keys, "height", "imageheight", "h", "rows"),
    )
    if width is not None and height is not None:
        return width, height
    if width is not None or height is not None:
        raise SegdepthError("It has only one of the image's width and height. Give both.")
    pair = _numbers(_first(keys, "imagesize", "resolution", "size") or (), "The image size").tolist()
    return (pair[0], pair[1]) if len(pair) == 2 else None


def _raw_intrinsics(keys: _Keys) -> Intrinsics:
    if (fx := _number(keys, "fx")) is not None:
        fy = _number(keys, "fy")
        return fx, fx if fy is None else fy, _number(keys, "cx", "ppx", "u0"), _number(keys, "cy", "ppy", "v0")
    if (matrix := _first(keys, *_MATRIX)) is None:
        raise SegdepthError(f"It has no camera_matrix, K, intrinsic_matrix or fx. {_FORMS}")
    values = _numbers(matrix, "The camera's matrix").tolist()
    if len(values) == 4 and "intrinsics" in keys:  # Kalibr
        return values[0], values[1], values[2], values[3]
    if len(values) == 9 and not any(values):
        raise SegdepthError("Its matrix is all zeros, so the camera was never calibrated. Calibrate it.")
    return split_matrix(values)


def _rectified_intrinsics(keys: _Keys) -> Intrinsics | None:
    values = _numbers(_first(keys, *_PROJECTION) or (), "The projection matrix")
    return split_matrix(values.reshape(3, 4)[:, :3]) if values.size == 12 and values.any() else None


def _distortion(keys: _Keys) -> tuple[np.ndarray, str]:
    """Return the coefficients in OpenCV's order, and the name of their model, or "" if the file names none."""
    model = "fisheye" if _number(keys, "fisheyemodel") else str(_first(keys, *_MODEL) or "")
    given = next((value for key, value in keys.items() if _DISTORTION.fullmatch(key)), None)
    if isinstance(given, Mapping) and "k1" in given:
        keys = given
    elif given is not None:
        return _numbers(given, "The distortion"), model
    radial = _numbers(keys.get("radialdistortion", ()), "The distortion")  # as MATLAB names k1, k2 and k3
    named = dict(zip(("k1", "k2", "k3"), radial, strict=False)) | dict(keys)
    return np.array([_number(named, name) or 0 for name in _COEFFICIENTS]), model


def _check_distortion(
    path: Path, intrinsics: Intrinsics, size: tuple[float, float] | None, coefficients: np.ndarray, model: str
) -> None:
    fx, fy, cx, cy = intrinsics
    width, height = size or (2 * (cx or 0), 2 * (cy or 0))
    if min(fx, fy, width, height) <= 0:
        return  # `Camera` refuses it, with the better message
    lens = (fx, fy, width / 2 if cx is None else cx, height / 2 if cy is None else cy)
    pixels, diagonal = displacement(lens, (height, width), coefficients, model), float(np.hypot(width, height))
    if not pixels <= STRONG * diagonal:
        raise SegdepthError(
            f"Its lens distortion moves pixels by {pixels:.0f} px, and the limit is {STRONG * diagonal:.0f} px at this "
            "size. Undistort the images, with ROS's image_proc or with OpenCV. Once they are, add the key "
            "`rectified: true` to the file: its projection matrix is then used, or else its camera matrix, which "
            "must be that of the undistorted images."
        )
    if not model and len(coefficients) == 4 and coefficients.any():
        raise SegdepthError(
            "It has four distortion coefficients, which may be a fisheye's. Add the key `distortion_model: plumb_bob` "
            "for an ordinary lens, or `distortion_model: equidistant` for a fisheye."
        )
    if pixels > _NOTICEABLE * diagonal:
        _warn_of_distortion(path.parent, round(pixels))


@lru_cache  # once for a folder, since a dataset may have a file for each frame
def _warn_of_distortion(folder: Path, pixels: int) -> None:
    log.warning(
        f"The camera in {folder} has mild lens distortion, about {pixels} px near the corners. Images are used as they "
        "are. If they are already undistorted, add the key `rectified: true` to its file."
    )


def _region(
    intrinsics: Intrinsics, size: tuple[float, float] | None, roi: Any
) -> tuple[Intrinsics, tuple[float, float] | None]:
    """Apply the region of interest of a ROS message, whose other keys describe the whole sensor."""
    fx, fy, cx, cy = intrinsics
    region = _normalised(roi) if isinstance(roi, Mapping) else {}
    cropped = _size(region)
    if not cropped or not all(cropped) or cx is None or cy is None:
        return intrinsics, size
    return (fx, fy, cx - (_number(region, "xoffset") or 0), cy - (_number(region, "yoffset") or 0)), cropped
