"""The files that are written for one prediction."""

import filecmp
import math
import os
import uuid
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from PIL.PngImagePlugin import PngImageFile, PngInfo
from torch import Tensor

from segdepth.core.domain import Domain
from segdepth.core.errors import SegdepthError
from segdepth.core.prediction import Prediction
from segdepth.storage.arrays import list_arrays, prediction_arrays, write_arrays
from segdepth.storage.files import PARTIAL_PREFIX, atomic, writing
from segdepth.storage.manifest import recorded_files
from segdepth.viz.overview import draw_overview

FORMAT = 1
ENDINGS = {
    "labels": ".labels.png",
    "entropy": ".entropy.png",
    "depth": ".depth.png",
    "depth_std": ".depth_std.png",
    "labels_trusted": ".labels_trusted.png",
    "depth_trusted": ".depth_trusted.png",
    "overview": ".overview.png",
    "arrays": ".npz",
    "points": ".points.ply",
    "all_points": ".all_points.ply",
    "regions": ".regions.csv",
    "video": ".overview.mp4",
    "frames": ".frames.csv",
}
# These are written whenever the prediction has them, and the other kinds on request.
MAP_KINDS = ("labels", "entropy", "depth", "depth_std", "labels_trusted", "depth_trusted")
_FORMAT_KEY = "segdepth format"
_MAX_UINT16 = 2**16 - 1
_BYTES_PER_POINT = 32


@dataclass(frozen=True)
class Output:
    """The content of one file, not yet encoded.

    Attributes:
        write: Takes the file's path. It touches no tensor, so any thread may call it.
        size: The bytes of memory that it holds until then.
        metadata: What predictions.json says of the file, besides its name.
    """

    write: Callable[[Path], None]
    size: int
    metadata: dict[str, Any] = field(default_factory=dict)


class StagedFiles:
    """One image's new files. Threads write them under temporary names, so the old ones stay until `swap_in`."""

    def __init__(self, outputs: Mapping[Path, Output], pool: Executor) -> None:
        self.size = sum(output.size for output in outputs.values())
        self._temporary = {path: path.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex}{path.suffix}") for path in outputs}
        self._writes = [pool.submit(self._write, path, output) for path, output in outputs.items()]

    def is_done(self) -> bool:
        """Return whether `wait` would return at once."""
        return all(write.done() for write in self._writes)

    def wait(self) -> None:
        """Wait until all are written, and raise the first error."""
        for write in self._writes:
            write.result()

    def equals(self, paths: Collection[Path]) -> bool:
        """Return whether some of these existing files would be replaced, and all of those by the same bytes."""
        common = self._temporary.keys() & paths
        return bool(common) and all(filecmp.cmp(path, self._temporary[path], shallow=False) for path in common)

    def swap_in(self) -> None:
        """Give the files their real names. After an interruption, it can be called again."""
        for path, temporary in self._temporary.items():
            if temporary.exists():
                temporary.replace(path)

    def discard(self) -> None:
        """Delete the files that were not swapped in."""
        wait(self._writes)
        for temporary in self._temporary.values():
            with suppress(OSError):
                temporary.unlink()

    def _write(self, path: Path, output: Output) -> None:
        with writing(path, self._temporary[path]):
            output.write(self._temporary[path])


def save_prediction(
    prediction: Prediction,
    folder: str | os.PathLike[str],
    name: str,
    *,
    arrays: bool = False,
    overview: bool = True,
    overwrite: bool = False,
) -> None:
    """Write one image's files as `segdepth predict` does. A file that segdepth did not write is never replaced."""
    folder = Path(folder)
    if prediction.image is None or prediction.domain is None or prediction.image.ndim != 3:
        raise SegdepthError("save takes a predictor's result for one image. For a batch, use prediction[i].save.")
    if not isinstance(name, str) or not name or Path(name).anchor or ".." in Path(name).parts:
        raise SegdepthError(f'name={name!r} is no name inside the folder. Give one such as "kitchen" or "day1/001".')
    paths = {kind: folder / (name + ending) for kind, ending in ENDINGS.items()}
    if not recorded_files(folder).isdisjoint(paths.values()):
        raise SegdepthError(f"`segdepth predict` has written {name!r} to {folder}. Choose another name or folder.")

    extras = [kind for kind, is_wanted in (("overview", overview), ("arrays", arrays)) if is_wanted]
    outputs = make_outputs(name, prediction, extras)
    earlier = _saved_files(paths)
    for path in (paths[kind] for kind in outputs):
        if os.path.lexists(path) and path not in earlier:
            raise SegdepthError(f"{path} was not written by segdepth, so it stays. Choose another name or folder.")
    with ThreadPoolExecutor() as pool:
        staged = StagedFiles({paths[kind]: output for kind, output in outputs.items()}, pool)
    try:
        staged.wait()
        if earlier and not staged.equals(earlier):
            if not overwrite:
                raise SegdepthError(
                    f"{folder} holds another prediction named {name!r}. Choose another name, or pass overwrite=True."
                )
            for path in earlier:  # all of them, so that a kill leaves no mix of two predictions
                path.unlink()
        staged.swap_in()
    finally:
        staged.discard()


def is_saved_map(file: Path) -> bool:
    """Return whether a file is one of the PNGs that segdepth writes for a prediction."""
    if not file.name.endswith(tuple(ENDINGS.values())) or not file.is_file():
        return False
    with suppress(OSError, SyntaxError, ValueError), PngImageFile(file) as picture:
        return _FORMAT_KEY in picture.info
    return False


def depth_unit(prediction: Prediction) -> str:
    """Return "m", or else "relative" or "inverse", as the files name the unit of a prediction's depth."""
    return "m" if prediction.depth_kind == "metric" else prediction.depth_kind


def make_outputs(name: str, prediction: Prediction, extras: Collection[str]) -> dict[str, Output]:
    """Return an unbatched prediction's maps, and its files of the kinds in `extras`. `name` is for messages."""
    image, domain = prediction.image, prediction.domain
    assert image is not None and domain is not None
    outputs = _maps(name, prediction, domain)
    if "overview" in extras:
        outputs["overview"] = _png(draw_overview(image, prediction, domain))
    if "arrays" in extras:
        arrays = prediction_arrays(prediction)
        outputs["arrays"] = Output(partial(write_arrays, arrays=arrays), sum(each.nbytes for each in arrays.values()))
    for kind, trusted in (("points", True), ("all_points", False)):
        if kind in extras:
            cloud = prediction.points(trusted=trusted)
            outputs[kind] = Output(cloud.save, _BYTES_PER_POINT * len(cloud), {"points": len(cloud)})
    if "regions" in extras:
        outputs["regions"] = Output(prediction.regions().save, size=0)
    return outputs


def _maps(name: str, prediction: Prediction, domain: Domain) -> dict[str, Output]:
    """Return the PNG of each map that the prediction has, by kind."""
    outputs = {}
    if prediction.labels is not None and prediction.entropy is not None:
        outputs["labels"] = _png(_label_image(prediction.labels, domain))
        outputs["entropy"] = _quantised_png(f"The entropy of the image {name}", prediction.entropy, "nat", 1e-4)
    if domain.depth_range and prediction.depth is not None:
        depths = {"depth": prediction.depth}
        if prediction.depth_kind == "inverse":  # its shift is arbitrary, and a PNG holds no negative value
            depths["depth"] = prediction.depth - prediction.depth.min().clamp(max=0)
        if prediction.depth_var is not None:
            depths["depth_std"] = prediction.depth_var.sqrt()
        unit = depth_unit(prediction)
        finest_step, range_end = (1e-3, domain.depth_range[1]) if unit == "m" else (1e-12, 0)
        for kind, values in depths.items():
            outputs[kind] = _quantised_png(f"The {kind} of the image {name}", values, unit, finest_step, range_end)
    for kind, mask in (("labels_trusted", prediction.labels_trusted), ("depth_trusted", prediction.depth_trusted)):
        if mask is not None:
            outputs[kind] = _png(Image.fromarray(mask.to(torch.uint8).mul_(255).cpu().numpy()))
    return outputs


def _saved_files(paths: Mapping[str, Path]) -> list[Path]:
    """Return those of an image's paths that segdepth wrote. An .npz is ours if it is versioned and beside our maps."""
    saved = [path for path in paths.values() if is_saved_map(path)]
    with suppress(SegdepthError):
        if saved and "format" in list_arrays(paths["arrays"]):
            saved.append(paths["arrays"])
    return saved


def _label_image(labels: Tensor, domain: Domain) -> Image.Image:
    """Return integer (H, W) labels as a palette image, or as 16-bit grey if there are more than 255 classes."""
    if len(domain.classes) > 255:
        return _uint16_image(labels)
    picture = Image.fromarray(labels.to(torch.uint8).cpu().numpy())
    colours = [channel for colour in domain.colours for channel in colour]
    picture.putpalette(colours + [0] * (768 - len(colours)))  # a short palette would shrink the bit depth
    return picture


def _quantised_png(what: str, values: Tensor, unit: str, finest_step: float, range_end: float = 0) -> Output:
    """Return float (H, W) values as a 16-bit PNG, in steps of a power of ten.

    The step reaches every value, so nothing is clipped, and also `range_end`, so most images have the same step.
    """
    largest = float(values.max())  # NaN if any value is
    if not math.isfinite(largest):
        raise SegdepthError(f"{what} is not finite. The model's weights may be damaged: restore them or train again.")
    largest = max(largest, finest_step, range_end if math.isfinite(range_end) else 0)
    step = max(finest_step, 10.0 ** math.ceil(math.log10(largest / _MAX_UINT16)))
    return _png(_uint16_image((values / step).round_().clamp_(0, _MAX_UINT16)), unit=unit, step=step)


def _uint16_image(values: Tensor) -> Image.Image:
    return Image.fromarray(values.to(torch.int32).cpu().numpy().astype(np.uint16))


def _png(picture: Image.Image, **metadata: str | float) -> Output:
    """Return a PNG file that has the format number and `metadata` as its text."""
    texts = PngInfo()
    for key, value in {_FORMAT_KEY: FORMAT, **metadata}.items():
        texts.add_text(key, value if isinstance(value, str) else f"{value:g}")

    def write(path: Path) -> None:
        with atomic(path) as temporary:
            picture.save(temporary, pnginfo=texts, compress_level=1)

    return Output(write, 4 * picture.width * picture.height, metadata)  # Pillow's widest pixel has four bytes
