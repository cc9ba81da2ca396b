"""A result's typical and worst examples for the report's viewer: choosing, drawing and storing them."""

import io
import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from torch import Tensor

from segdepth.core.errors import SegdepthError
from segdepth.core.example import Example
from segdepth.core.prediction import Prediction
from segdepth.core.progress import track
from segdepth.data.dataset import Split
from segdepth.evaluation.loop import Predict
from segdepth.metrics.counting import BatchCounter
from segdepth.metrics.results import Result
from segdepth.metrics.rows import Pool
from segdepth.metrics.score import PixelErrors
from segdepth.metrics.summary import plain_scores
from segdepth.storage.arrays import read_versioned, write_arrays
from segdepth.viz.canvas import Size, fit, photo, pick
from segdepth.viz.colours import DEPTH_COLOURS, UNCERTAINTY_COLOURS, scale_for

FORMAT = 1
EXAMPLES_FILE = "exhibits.npz"
REPORT_FILE = "report.html"  # named here, since a study reserves it before any report is written
_PERCENTILES, _DEPTH_LEVELS = 100, 96
_LARGEST_SIZE = (320, 480)
_CLASS_ERRORS = {"right": "#c6dbef", "wrong": "#d55e00"}
_DEPTH_ERRORS = {"too near": "#5e3c99", "right": "#c6dbef", "too far": "#d55e00"}
_DARKEST = 0.15  # of the uncertainty's colours, so that none looks like a hidden pixel
_MEASURES_WITH_UNIT = ("total", "aleatoric", "epistemic")  # entropies of the classes, and variances of the depth


@dataclass(frozen=True)
class Layer:
    """A map whose pixels are indices into `names` and `colours`.

    Attributes:
        pixels: As made by `_pack`.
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
    """One frame with its maps.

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


def write_examples(path: Path, examples: Sequence[ViewerExample]) -> None:
    """Write an .npz file with an array for each photo and map, and their description as JSON."""
    arrays = {"format": np.array(FORMAT)}

    def store(content: bytes) -> str:
        arrays[key := f"bytes/{len(arrays)}"] = np.frombuffer(content, np.uint8)
        return key

    layout = json.dumps([asdict(example) for example in examples], default=store).encode()
    write_arrays(path, arrays | {"layout": np.frombuffer(layout, np.uint8)})


def read_examples(path: Path) -> list[ViewerExample]:
    """Read the file that `write_examples` wrote."""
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
    """Return the examples in a result's folder, if it has any."""
    return read_examples(folder / EXAMPLES_FILE) if (folder / EXAMPLES_FILE).is_file() else []


def make_examples(
    split: Split, predict: Predict, result: Result, as_scored: Callable[[Example], Example] | None = None
) -> list[ViewerExample]:
    """Return each task's typical frame and its two worst, and the frame in the middle of the split.

    `predict` is the function that made the result. If it shifts an image or withholds some truth, `as_scored`
    does the same.
    """
    counter, examples = BatchCounter(split.domain, result.scoring), []
    for frame, reasons in track(_choose_frames(result).items(), "Drawing typical and worst frames"):
        example = split[split.ids.index(frame)]
        prediction = predict(example)
        example = as_scored(example) if as_scored else example
        height, width = example.image.shape[:2]
        size = fit((height, width), (min(height, _LARGEST_SIZE[0]), min(width, _LARGEST_SIZE[1])))
        views = [
            view(counter, prediction, truth, size)
            for task, view, truth in (
                ("segmentation", class_view, example.labels),
                ("depth", depth_view, example.depth),
            )
            if truth is not None and task in result.rows and frame in result.rows[task].ids
        ]
        jpeg = io.BytesIO()
        photo(example.image, size).save(jpeg, "JPEG", quality=82)
        examples.append(ViewerExample(frame, ", ".join(reasons), size, jpeg.getvalue(), views))
    return examples


@torch.inference_mode()
def class_view(counter: BatchCounter, prediction: Prediction, labels: Tensor, size: Size) -> View:
    """Return the maps of the classes at `size`, from int (H, W) true labels that are negative where void."""
    errors, measure = counter.pixel_errors("segmentation", prediction[None], labels[None])
    top = prediction.labels
    if top is None:
        top = torch.cat([chunk.max(0).indices.cpu() for chunk in prediction.prob_chunks()])
    truth, predicted, wrong = (pick(each, size).long().numpy() for each in (labels, top, errors.wrong[0]))
    names, colours = counter.domain.classes, _hex_colours(np.array(counter.domain.colours))
    layers = [
        _layer("truth", truth, names, colours),
        _layer("prediction", predicted, names, colours, hides=True),
        _error_layer(np.where(truth < 0, -1, wrong), _CLASS_ERRORS),
    ]
    view = _view("Classes", layers, errors, "have the right class")
    if measure is None:
        return view
    return _with_uncertainty(view, errors, size, "nats" if measure in _MEASURES_WITH_UNIT else "")


@torch.inference_mode()
def depth_view(counter: BatchCounter, prediction: Prediction, depth: Tensor, size: Size) -> View:
    """Return the maps of the depth at `size`, from float (H, W) true depths in metres."""
    prediction = counter.aligned(prediction[None], depth[None])
    assert prediction.depth is not None
    errors, measure = counter.pixel_errors("depth", prediction, depth[None])
    truth = np.where(pick(errors.valid[0], size).numpy(), pick(depth, size).float().numpy(), np.nan)
    predicted = pick(prediction.depth[0], size).float().numpy()
    scale = scale_for([truth, predicted], DEPTH_COLOURS, "m")
    names = [f"{metres:.3g} m" for metres in scale.steps(_DEPTH_LEVELS)]
    names[0], names[-1] = f"≤ {names[0]}", f"≥ {names[-1]}"
    colours = _sample_colours(DEPTH_COLOURS, np.linspace(0, 1, _DEPTH_LEVELS))
    levels = [np.nan_to_num(scale.position(each) * (_DEPTH_LEVELS - 1), nan=-1).round() for each in (truth, predicted)]
    sides = np.where(pick(errors.wrong[0], size).numpy(), np.where(predicted > truth, 2, 0), 1)
    layers = [
        _layer("truth", levels[0], names, colours, colours[::5]),
        _layer("prediction", levels[1], names, colours, colours[::5], hides=True),
        _error_layer(np.where(np.isnan(truth), -1, sides), _DEPTH_ERRORS),
    ]
    view = _view(
        "Depth, aligned to the truth" if counter.scoring.align else "Depth",
        layers,
        errors,
        "are within a factor of 1.25",
    )
    if measure is None:
        return view
    return _with_uncertainty(view, errors, size, "m" if measure in _MEASURES_WITH_UNIT else "")


def _choose_frames(result: Result) -> dict[str, list[str]]:
    """Return the reasons for which each frame is shown, with the most important frame first."""
    chosen: dict[str, list[str]] = {}
    for _, frame, reason in sorted(_candidates(result), key=lambda candidate: candidate[0]):
        chosen.setdefault(frame, []).append(reason)
    # Results differ in their typical and worst frames, so a comparison needs one that they all show.
    ids = sorted({frame for rows in result.rows.values() for frame in rows.ids})
    chosen.setdefault(ids[len(ids) // 2], []).append("middle of the split")
    return chosen


def _candidates(result: Result) -> Iterator[tuple[int, str, str]]:
    """Yield the priority, id and reason of each task's typical and worst frames."""
    for task, noun, score, sign in (("segmentation", "classes", "pixel_accuracy", 1), ("depth", "depth", "rmse", -1)):
        if (rows := result.rows.get(task)) is None:
            continue
        values = plain_scores(rows, Pool(None), [score])[score]
        order = [rows.ids[i] for i in np.argsort(sign * values, kind="stable") if not np.isnan(values[i])]
        middle = len(order) // 2
        if order:
            yield (0 if task == "segmentation" else 2), order[middle], f"typical {noun}"
        for priority, frame, word in zip((1, 3), order[:middle], ("worst", "second worst"), strict=False):
            yield priority, frame, f"{word} {noun}"


def _view(title: str, layers: list[Layer], errors: PixelErrors, right_means: str) -> View:
    pixels = int(errors.valid.count_nonzero())
    return View(title, layers, pixels, pixels - int(errors.wrong.count_nonzero()), [], [], right_means)


def _with_uncertainty(view: View, errors: PixelErrors, size: Size, unit: str) -> View:
    """Add the map of the uncertainty's percentiles. With the unit "m", a variance is shown as a deviation."""
    if not view.pixels:
        return view
    (cuts,) = errors.ascending[0].quantiles(_PERCENTILES)
    kept, wrong = (each.at_most(cuts[None])[0] for each in errors.ascending)
    shown = pick(errors.uncertainty[0], size).contiguous()
    percentiles = torch.searchsorted(cuts.cpu(), shown).clamp_(max=_PERCENTILES)

    values = (cuts.sqrt() if unit == "m" else cuts).cpu().numpy().astype(np.float64)
    low, high = values[0], values[-2]  # the greatest may be far out, and would leave all others in one colour
    positions = np.clip((values - low) / (high - low or 1), 0, 1)
    names = [f"{value:.3g} {unit}".strip() for value in values[:-1]]
    colours = _sample_colours(UNCERTAINTY_COLOURS, _DARKEST + (1 - _DARKEST) * positions)
    bar = _sample_colours(UNCERTAINTY_COLOURS, np.linspace(_DARKEST, 1, 20))
    layer = _layer("uncertainty", percentiles.numpy(), [*names, f"≥ {names[-1]}"], colours, bar)
    return replace(view, layers=[*view.layers, layer], kept=kept.tolist(), kept_right=(kept - wrong).tolist())


def _error_layer(indices: np.ndarray, colours: dict[str, str]) -> Layer:
    return _layer("error", indices, list(colours), list(colours.values()), hides=True)


def _layer(
    title: str,
    indices: np.ndarray,
    names: Sequence[str],
    colours: Sequence[str],
    bar: Sequence[str] = (),
    hides: bool = False,
) -> Layer:
    """Return a layer in which the negative indices stand for pixels without truth."""
    indices = np.where(indices < 0, len(names), indices).astype(np.int64)
    return Layer(title, _pack(indices), [*names, "no truth"], [*colours, ""], list(bar), hides)


def _pack(indices: np.ndarray) -> bytes:
    """Compress int (H, W) from 0 to 65,535. Each byte is stored as its step from the last, so smooth maps are small."""
    planes = np.stack([indices & 255, indices >> 8]).astype(np.uint8).ravel()
    return zlib.compress(np.diff(planes, prepend=np.uint8(0)).tobytes())


def _sample_colours(colour_map: str, positions: np.ndarray) -> list[str]:
    return _hex_colours(colormaps[colour_map](positions, bytes=True)[:, :3])


def _hex_colours(colours: np.ndarray) -> list[str]:
    return [f"#{red:02x}{green:02x}{blue:02x}" for red, green, blue in colours.tolist()]
