"""The frames that the viewer shows, as plain data and as a small file."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from segdepth.core.arrays import read_versioned, write_arrays
from segdepth.core.errors import SegdepthError

FORMAT = 1
EXAMPLES_FILE = "exhibits.npz"
STEPS = 100


@dataclass(frozen=True)
class Layer:
    """A map whose pixels are indices into `names` and `colours`.

    Attributes:
        pixels: As made by `pack`.
        colours: "#rrggbb", or "" for what is unknown, which is hatched.
        bar: The colours of a key that runs from the first name to the last. Without it, the key lists the commonest.
        hides: Whether the slider hides its pixels.
    """

    title: str
    pixels: bytes
    names: Sequence[str]
    colours: Sequence[str]
    bar: Sequence[str] = ()
    hides: bool = False


@dataclass(frozen=True)
class View:
    """One task on one frame.

    Attributes:
        layers: If there are `kept`, the last is the uncertainty. Its index is the percentile that a pixel reaches:
            hiding the least certain p % hides the indices above 100 − p.
        pixels, right: How many pixels have a truth, and how many of those are right, at the frame's full size.
        kept, kept_right: The same among the pixels up to each percentile 0 to 100. Empty without an uncertainty.
        right_means: Such as "have the right class".
    """

    title: str
    layers: Sequence[Layer]
    pixels: int
    right: int
    kept: Sequence[int]
    kept_right: Sequence[int]
    right_means: str


@dataclass(frozen=True)
class ViewerExample:
    """
    Attributes:
        reason: Why it was chosen, such as "worst depth".
        size: The height and width of the photo and of every layer.
        photo: A JPEG file.
    """

    id: str
    reason: str
    size: Sequence[int]
    photo: bytes
    views: Sequence[View]


def pack(indices: np.ndarray) -> bytes:
    """int (H, W) from 0 to 65,535. Each byte is stored as its step from the last, so smooth maps are small."""
    planes = np.stack([indices & 255, indices >> 8]).astype(np.uint8).ravel()
    return zlib.compress(np.diff(planes, prepend=np.uint8(0)).tobytes())


def write_examples(path: Path, exhibits: Sequence[ViewerExample]) -> None:
    arrays = {"format": np.array(FORMAT)}

    def store(content: bytes) -> str:
        arrays[key := f"bytes/{len(arrays)}"] = np.frombuffer(content, np.uint8)
        return key

    layout = json.dumps([asdict(exhibit) for exhibit in exhibits], default=store).encode()
    write_arrays(path, arrays | {"layout": np.frombuffer(layout, np.uint8)})


def read_examples(path: Path) -> list[ViewerExample]:
    arrays = read_versioned(path, FORMAT)

    def view(entry: dict[str, Any]) -> View:
        layers = [Layer(**each | {"pixels": arrays[each["pixels"]].tobytes()}) for each in entry.pop("layers")]
        return View(layers=layers, **entry)

    try:
        return [
            ViewerExample(**each | {"photo": arrays[each["photo"]].tobytes(), "views": list(map(view, each["views"]))})
            for each in json.loads(arrays["layout"].tobytes())
        ]
    except (KeyError, TypeError, ValueError) as error:
        raise SegdepthError(f"{path} is damaged ({error!r}). Delete it, and run the command that wrote it.") from error


def stored_examples(folder: Path) -> list[ViewerExample]:
    """Those of a result's folder, if it has any."""
    return read_examples(folder / EXAMPLES_FILE) if (folder / EXAMPLES_FILE).is_file() else []
