"""Choosing a result's typical and worst frames, and keeping what the viewer shows of them."""

import io
from collections.abc import Callable, Iterator

import numpy as np

from segdepth.core.output import RunDir
from segdepth.core.prediction import Prediction
from segdepth.core.progress import track
from segdepth.data.dataset import Split
from segdepth.data.shifts import Shift
from segdepth.evaluation.loop import Predict
from segdepth.evaluation.views import class_view, depth_view
from segdepth.metrics.estimate import Estimate
from segdepth.metrics.headline import plain_scores
from segdepth.metrics.results import Result
from segdepth.metrics.rows import Pool
from segdepth.report.exhibits import EXAMPLES_FILE, ViewerExample, stored_examples, write_examples
from segdepth.report.thumbnails import fit, photo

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
