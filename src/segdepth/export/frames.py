"""Comparing a file of lower precision with PyTorch on the user's frames, and checking its calibration there."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from torch import Tensor

from segdepth.core.batch import Batch
from segdepth.core.calibration import LEAST_DEPTH
from segdepth.core.camera import Camera, same_shape
from segdepth.core.domain import Domain
from segdepth.core.errors import SegdepthError, argument
from segdepth.core.example import Example
from segdepth.core.prediction import Prediction
from segdepth.core.progress import track
from segdepth.core.transforms import Transform
from segdepth.data.dataset import Split
from segdepth.export.check import PRIMARY, OnnxRunner
from segdepth.export.metadata import ExportOptions
from segdepth.inference.engine import Engine
from segdepth.metrics.collection import MetricCollection
from segdepth.metrics.settings import Scoring

log = logging.getLogger(__name__)

MAX_FRAMES = 64
_MAX_CHANGE = {"labels": 0.1, "depth": 0.05}  # the share of the labels, and the depth's mean relative change
_SLACK = 0.01  # by so much, a coverage or a risk may be worse than both its target and PyTorch's
_SCORES = {"segmentation": "miou", "depth": "rmse"}


def read_examples(frames: Split, size: tuple[int, int] | None, camera: Camera | None) -> list[Example]:
    """Return frames spread over the split, as a file for that size and camera takes them."""
    chosen = np.linspace(0, len(frames) - 1, min(len(frames), MAX_FRAMES)).round().astype(int).tolist()
    shape = size or (camera and (camera.height, camera.width))
    examples = []
    for example in map(frames.__getitem__, chosen):
        own = example.image.shape[0], example.image.shape[1]
        if shape and not same_shape(own, shape):
            raise SegdepthError(
                f"The file is for images of {shape[0]}x{shape[1]}, and the frame {example.id!r} has another shape, "
                f"{own[0]}x{own[1]}. Give {argument('data')} frames of the camera that the file is for."
            )
        examples.append(Transform.resize(own, size)(example) if size else example)
    return examples


def compare_on_frames(
    model: onnx.ModelProto, engine: Engine, options: ExportOptions, examples: Sequence[Example], domain: Domain
) -> dict[str, Any]:
    """Return how far the file's answers changed, and its scores beside PyTorch's. Refuse a file that lost too much.

    Args:
        model: With the output `probs`, if it predicts classes.
        domain: That of the examples.
    """
    runner = OnnxRunner(model.SerializeToString())
    domain = replace(engine.domain, depth_range=domain.depth_range)
    collections = {
        name: MetricCollection(domain, Scoring(scores=tuple(_SCORES.values()))) for name in ("pytorch", "file")
    }
    changes = []
    for example in track(examples, f"Comparing {options.precision} with PyTorch", len(examples)):
        expected = engine.predict(Batch(example.image[None], camera=options.camera))
        found = _as_prediction(runner(example.image[None]), expected, options)
        changes.append(_changes(found, expected))
        depth = example.depth if engine.depth_kind == "metric" else None
        collections["pytorch"].add(example.id, expected[0], example.labels, depth)
        collections["file"].add(example.id, found[0], example.labels, depth)
    changed = {name: float(np.mean([each[name] for each in changes])) for name in changes[0]}
    before, after = (_figures(each.compute(check=False).scores) for each in collections.values())
    if problems := list(_problems(changed, before, after)):
        raise SegdepthError(
            f"In {options.precision}, on {len(examples)} frames, {'; '.join(problems)}. {_remedy(options)}"
        )
    log.info("On %d frames, %s.", len(examples), " and ".join(_describe_change(*each) for each in changed.items()))
    for task, figures in after.items():
        pairs = [
            f"{name} {value:.4f} ({before[task][name]:.4f})"
            for name, value in figures.items()
            if value is not None and before[task][name] is not None
        ]
        log.info("%s in %s (and in PyTorch): %s", task.capitalize(), options.precision, ", ".join(pairs))
    return {"frames": len(examples), "changed": changed, "pytorch": before, "file": after}


def _as_prediction(outputs: Mapping[str, Tensor], like: Prediction, options: ExportOptions) -> Prediction:
    maps: dict[str, Any] = {name: outputs[name] for name in ("labels", *PRIMARY) if name in outputs}
    for name, values in maps.items():
        if not values.isfinite().all():
            raise SegdepthError(f"In {options.precision}, `{name}` is not finite. {_remedy(options)}")
    probs = maps.pop("probs", None)
    return replace(like, **maps, _probs=None if probs is None else probs.detach, _chunks=None)


def _changes(found: Prediction, expected: Prediction) -> dict[str, float]:
    changes = {}
    if found.labels is not None and expected.labels is not None:
        changes["labels"] = float((found.labels != expected.labels).float().mean())
    if found.depth is not None and expected.depth is not None:
        changes["depth"] = float(
            (found.depth - expected.depth).abs().mean() / expected.depth.abs().mean().clamp(min=LEAST_DEPTH)
        )
    return changes


def _describe_change(name: str, share: float) -> str:
    return f"{share:.2%} of the labels change" if name == "labels" else f"depths change by {share:.2%} on average"


def _figures(scores: Mapping[str, Any]) -> dict[str, dict[str, float | None]]:
    """Return each task's headline score, and what its calibration aimed at and reached."""
    figures = {}
    for task, headline in _SCORES.items():
        if scores[task]:
            calibrated = scores[task].get("calibrated", {})
            names = [
                name for name in ("level", "coverage_per_image", "target_risk", "risk", "kept") if name in calibrated
            ]
            figures[task] = {headline: scores[task][headline]} | {name: calibrated[name] for name in names}
    return figures


def _problems(changed: Mapping[str, float], before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[str]:
    for name, share in changed.items():
        if share > _MAX_CHANGE[name]:
            yield _describe_change(name, share)
    for task, figures in after.items():
        if figures.get("level") and figures["coverage_per_image"] is not None:
            coverage, earlier = figures["coverage_per_image"], before[task]["coverage_per_image"]
            if coverage < min(figures["level"], earlier) - _SLACK:
                yield f"the coverage of {task} falls from {earlier:.1%} to {coverage:.1%}"
        if figures.get("target_risk") and figures["risk"] is not None:
            risk, earlier = figures["risk"], before[task]["risk"] or 0
            if risk > max(figures["target_risk"], earlier) + _SLACK:
                yield f"the risk of trusted {task} rises from {earlier:.1%} to {risk:.1%}"


def _remedy(options: ExportOptions) -> str:
    finer = "float16" if options.precision == "int8" else "float32"
    return f"Nothing was written. Use {argument('precision', finer)}."
