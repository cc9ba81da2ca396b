"""A result's typical and worst examples, as the report's viewer shows them."""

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

from segdepth.core.domain import ANY_DEPTH, Domain
from segdepth.core.errors import SegdepthError
from segdepth.core.example import Example
from segdepth.core.prediction import Prediction
from segdepth.core.progress import track
from segdepth.data.dataset import Split
from segdepth.data.shifts import Shift
from segdepth.evaluation.loop import Predict
from segdepth.metrics.bootstrap import plain_scores
from segdepth.metrics.counting import class_basis, count_classes, count_depth, depth_basis, scored_window
from segdepth.metrics.estimate import Estimate
from segdepth.metrics.pixel_errors import PixelErrors
from segdepth.metrics.pixels import BackgroundWorker, ordered, quantiles
from segdepth.metrics.results import Result
from segdepth.metrics.rows import Pool
from segdepth.metrics.settings import Scoring
from segdepth.metrics.state import Basis, MetricState
from segdepth.storage.arrays import read_versioned, write_arrays
from segdepth.storage.run_dir import RunDir
from segdepth.viz.canvas import Size, fit, photo, pick, true_depth
from segdepth.viz.colours import DEPTH_COLOURS, UNCERTAINTY_COLOURS, scale_for

FORMAT = 1
EXAMPLES_FILE = "exhibits.npz"
REPORT_FILE = "report.html"  # named here, since a study reserves it before any report is written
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


_UNKNOWN = "no truth"
_DEPTH_LEVELS = 96
_CLASS_ERRORS = {"right": "#c6dbef", "wrong": "#d55e00"}
_DEPTH_ERRORS = {"too near": "#5e3c99", "right": "#c6dbef", "too far": "#d55e00"}
_DARKEST = 0.15  # of the uncertainty's colours, so that none looks like a hidden pixel


def class_layers(truth: np.ndarray, predicted: np.ndarray, wrong: np.ndarray, domain: Domain) -> list[Layer]:
    """int (H, W) labels, of which the truth's are negative where void, and bool (H, W)."""
    colours = _written(np.array(domain.colours))
    return [
        _layer("truth", truth, list(domain.classes), colours),
        _layer("prediction", predicted, list(domain.classes), colours, hides=True),
        _errors(np.where(truth < 0, -1, wrong), _CLASS_ERRORS),
    ]


def depth_layers(truth: np.ndarray, predicted: np.ndarray, wrong: np.ndarray) -> list[Layer]:
    """float (H, W) in metres, with NaN where the truth is not valid, and bool (H, W)."""
    scale = scale_for([truth, predicted], DEPTH_COLOURS, "m")
    metres = (np.geomspace if scale.logarithmic else np.linspace)(scale.low, scale.high, _DEPTH_LEVELS)
    names = [f"{value:.3g} m" for value in metres]
    names[0], names[-1] = f"≤ {names[0]}", f"≥ {names[-1]}"
    colours = _sampled(DEPTH_COLOURS, np.linspace(0, 1, _DEPTH_LEVELS))
    levels = [np.nan_to_num(scale.position(each) * (_DEPTH_LEVELS - 1), nan=-1).round() for each in (truth, predicted)]
    sides = np.where(wrong, np.where(predicted > truth, 2, 0), 1)
    return [
        _layer("truth", levels[0], names, colours, colours[::5]),
        _layer("prediction", levels[1], names, colours, colours[::5], hides=True),
        _errors(np.where(np.isnan(truth), -1, sides), _DEPTH_ERRORS),
    ]


def uncertainty_layer(reached: np.ndarray, cuts: np.ndarray, unit: str) -> Layer:
    """int (H, W), the percentile that each pixel reaches, and the float (101,) uncertainty at each percentile."""
    # The greatest value may be far out, and would leave all others in one colour.
    low, high = float(cuts[0]), float(cuts[-2])
    positions = np.clip((cuts.astype(np.float64) - low) / (high - low or 1), 0, 1)
    names = [f"{value:.3g} {unit}".strip() for value in cuts[:-1]]
    names.append(f"≥ {names[-1]}")
    colours = _sampled(UNCERTAINTY_COLOURS, _DARKEST + (1 - _DARKEST) * positions)
    bar = _sampled(UNCERTAINTY_COLOURS, np.linspace(_DARKEST, 1, 20))
    return _layer("uncertainty", reached, names, colours, bar)


def _errors(indices: np.ndarray, kinds: dict[str, str]) -> Layer:
    return _layer("error", indices, list(kinds), list(kinds.values()), hides=True)


def _layer(
    title: str, indices: np.ndarray, names: list[str], colours: list[str], bar: Sequence[str] = (), hides: bool = False
) -> Layer:
    """A negative index is unknown."""
    indices = np.where(indices < 0, len(names), indices).astype(np.int64)
    return Layer(title, pack(indices), [*names, _UNKNOWN], [*colours, ""], list(bar), hides)


def _sampled(colours: str, positions: np.ndarray) -> list[str]:
    return _written(colormaps[colours](positions, bytes=True)[:, :3])


def _written(colours: np.ndarray) -> list[str]:
    return [f"#{red:02x}{green:02x}{blue:02x}" for red, green, blue in colours.tolist()]


_BARE = Scoring(scores=("pixel_accuracy", "delta1"))
_WITH_A_UNIT = ("total", "aleatoric", "epistemic")  # entropies of the classes, and variances of the depth


@torch.inference_mode()
def class_view(estimate: Estimate, scene: Example, domain: Domain, scoring: Scoring, size: Size) -> View:
    assert scene.labels is not None and estimate.probs is not None
    basis = class_basis(estimate, scoring)
    _, verdicts = count_classes(
        estimate, scene.labels, len(domain.classes), _BARE, _tally(basis), judge=True, aside=BackgroundWorker()
    )
    assert verdicts is not None
    top = torch.cat([strip.max(0).indices.cpu() for strip in estimate.probs()])
    truth, predicted = (pick(labels, size).long().numpy() for labels in (scene.labels, top))
    maps = class_layers(truth, predicted, pick(verdicts.wrong, size).numpy(), domain)
    view = _counted("Classes", maps, verdicts, "have the right class")
    return _ranked(view, verdicts, size, "nats" if basis.measure in _WITH_A_UNIT else "")


@torch.inference_mode()
def depth_view(estimate: Estimate, scene: Example, domain: Domain, scoring: Scoring, size: Size) -> View:
    assert scene.depth is not None and estimate.depth is not None
    depth, measure, depths = estimate.depth, depth_basis(estimate, scoring).measure, domain.depth_range or ANY_DEPTH
    truth, window = torch.zeros_like(scene.depth), scored_window(scene.depth.shape, scoring, estimate.source)
    truth[window] = scene.depth[window]
    if measure is None:  # the scorer judges pixels only if they have an uncertainty
        estimate = replace(estimate, depth_uncertainty=torch.zeros_like(truth))
    _, verdicts = count_depth(estimate, truth, depths, _BARE, _tally(Basis(measure or "own")), judge=True)
    assert verdicts is not None
    small = true_depth(truth, depths, size), pick(depth, size).float().numpy(), pick(verdicts.wrong, size).numpy()
    view = _counted("Depth", depth_layers(*small), verdicts, "are within a factor of 1.25")
    if measure is None:
        return view
    return _ranked(view, verdicts, size, "m" if measure in _WITH_A_UNIT else "", root=measure in _WITH_A_UNIT)


def _tally(basis: Basis) -> MetricState:
    tally = MetricState()
    tally.basis = basis
    return tally


def _counted(title: str, maps: list[Layer], verdicts: PixelErrors, right_means: str) -> View:
    pixels = int(verdicts.valid.count_nonzero())
    return View(title, maps, pixels, pixels - int(verdicts.wrong.count_nonzero()), [], [], right_means)


def _ranked(view: View, verdicts: PixelErrors, size: Size, unit: str, root: bool = False) -> View:
    """Adds the uncertainty. With `root`, a variance is shown as a deviation."""
    if not view.pixels:
        return view
    ascending = ordered(verdicts.uncertainty, verdicts.valid)
    cuts = quantiles(ascending, STEPS)
    kept, wrong = (_at_most(cuts, group) for group in (ascending, ordered(verdicts.uncertainty, verdicts.wrong)))
    reached = torch.searchsorted(cuts, pick(verdicts.uncertainty, size).contiguous()).clamp_(max=STEPS).numpy()
    uncertainty = uncertainty_layer(reached, (cuts.sqrt() if root else cuts).numpy(), unit)
    return replace(view, layers=[*view.layers, uncertainty], kept=kept.tolist(), kept_right=(kept - wrong).tolist())


def _at_most(cuts: Tensor, ascending: Tensor) -> np.ndarray:
    return torch.searchsorted(ascending, cuts, right=True).numpy()


_BOX = (320, 480)
_RANKED_BY = {"segmentation": ("classes", "pixel_accuracy", 1), "depth": ("depth", "rmse", -1)}


def make_examples(split: Split, predict: Predict, result: Result, shift: Shift | None = None) -> list[ViewerExample]:
    """For each task a typical frame and the two worst, the most telling first.

    `predict` is the one that made the result. If it changes a scene first, `shift` does so for the picture.
    """
    exhibits = []
    for image, reasons in track(_chosen(result).items(), "Drawing typical and worst frames"):
        scene = split[split.ids.index(image)]
        estimate = predict(scene)
        if isinstance(estimate, Prediction):
            estimate = Estimate.of_prediction(estimate, f"The prediction for frame {image!r}")
        height, width = scene.image.shape[:2]
        size = fit((height, width), (min(height, _BOX[0]), min(width, _BOX[1])))
        views = [
            view(estimate, scene, split.domain, result.scoring, size)
            for task, view in (("segmentation", class_view), ("depth", depth_view))
            if task in result.rows and image in result.rows[task].ids
        ]
        jpeg = io.BytesIO()
        photo((shift(scene) if shift else scene).image, size).save(jpeg, "JPEG", quality=82)
        exhibits.append(ViewerExample(image, ", ".join(reasons), size, jpeg.getvalue(), views))
    return exhibits


def keep_examples(out: RunDir, make: Callable[[], list[ViewerExample]] | None) -> list[ViewerExample]:
    """Those that `out` holds, made first if need be. Without `make` there are none, and stored ones are removed."""
    if make is None:
        if out.has(EXAMPLES_FILE):
            out.file(EXAMPLES_FILE).unlink()
        return []
    if not out.has(EXAMPLES_FILE):
        write_examples(out.file(EXAMPLES_FILE), make())
    return stored_examples(out.path)


def _chosen(result: Result) -> dict[str, list[str]]:
    chosen: dict[str, list[str]] = {}
    for _, image, reason in sorted(_candidates(result), key=lambda candidate: candidate[0]):
        chosen.setdefault(image, []).append(reason)
    return chosen


def _candidates(result: Result) -> Iterator[tuple[int, str, str]]:
    for task, (noun, score, sign) in _RANKED_BY.items():
        if (rows := result.rows.get(task)) is not None:
            values = plain_scores(rows, Pool(None), frozenset([score]))[score]
            order = [rows.ids[i] for i in np.argsort(sign * values, kind="stable") if not np.isnan(values[i])]
            # When few exhibits fit, they are typical for one task and worst for the other.
            places = {"typical": (len(order) // 2, 0 if sign > 0 else 2), "worst": (0, 1), "second worst": (1, 3)}
            for word, (place, turn) in places.items():
                if place < len(order) and (word == "typical" or place < len(order) // 2):
                    yield turn, order[place], f"{word} {noun}"
