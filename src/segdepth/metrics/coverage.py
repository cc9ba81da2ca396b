"""Coverage and risk of a calibrated model's conformal sets, intervals and trusted-pixel masks.

These columns of a row start with the target that the image's calibration was fitted for, or 0 if it lacks that part:
"cover" is (level, pixels covered, the sum of their set sizes or interval widths), "trust" is (risk, pixels kept, wrong
ones among them), and "alarm" is (false-alarm rate, 1 if the image is out of distribution). For the classes, "uncovered"
(C,) has the pixels outside their set by true class, and "trust_by_class" (C, 3) has the valid pixels by predicted
class: not trusted, trusted and right, trusted and wrong.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from segdepth.core.calibration import class_sets
from segdepth.core.example import valid_depth
from segdepth.core.prediction import Prediction
from segdepth.metrics.depth import fails_delta1
from segdepth.metrics.order import select
from segdepth.metrics.pixels import VALUES_PER_PIXEL, chunks, count_true, sum_at
from segdepth.metrics.rows import Array, Pool, Row, Rows, interval, ratio, resamples
from segdepth.metrics.score import Counts

_SIZES = {"segmentation": "set_size", "depth": "interval_width"}


def count_class_coverage(prediction: Prediction, labels: Tensor, counts: Counts) -> None:
    """Count a calibrated batch against integer labels (B, H, W) that are negative where void."""
    assert prediction.calibration is not None and prediction.labels is not None
    valid, device, classes = labels >= 0, labels.device, counts.row["truth"].shape[1]
    if cover := prediction.calibration.class_sets:
        uncovered, sizes, top = counts.column("uncovered", (classes,), torch.int64), [], 0
        for chunk in prediction.prob_chunks():
            images, _, height, width = chunk.shape
            for rows in chunks(height, images * max(classes, VALUES_PER_PIXEL) * width, device):
                own = slice(None), slice(top + rows.start, top + rows.stop)
                sets, truth = class_sets(chunk[:, :, rows].to(device), cover), labels[own].long().clamp(min=0)
                missed = select(truth, valid[own] & ~sets.gather(1, truth[:, None])[:, 0])
                sum_at(uncovered, missed.values, missed.mask)
                sizes.append(count_true((sets & valid[own][:, None]).flatten(1)))
            top += height
        covered = counts.row["pixels"] - uncovered.sum(1)
        counts.add("cover", _with_target(cover.level, covered, torch.stack(sizes).sum(0)))
    if (trust := prediction.calibration.class_trust) and prediction.labels_trusted is not None:
        predicted, kept = prediction.labels.to(device), prediction.labels_trusted.to(device) & valid
        outcome = valid.view(torch.uint8) + kept.view(torch.uint8) + (kept & (predicted != labels)).view(torch.uint8)
        table = labels.new_zeros(len(labels), classes, 4, dtype=torch.int64)
        sum_at(table, outcome.int().add_(predicted.int(), alpha=4).flatten(1))
        counts.add("trust_by_class", table[..., 1:])
        counts.add("trust", _with_target(trust.risk, table[..., 2:].sum((1, 2)), table[..., 3].sum(1)))


def count_depth_coverage(
    prediction: Prediction, truth: Tensor, depth_range: tuple[float, float], window: tuple[slice, slice], counts: Counts
) -> None:
    """Count against metres (B, H, W) inside `window`. An interval's width counts as far as it lies in `depth_range`."""
    assert prediction.calibration is not None

    def scored(values: Tensor | None) -> Tensor:
        assert values is not None
        return values[(slice(None), *window)].to(truth.device).flatten(1)

    known = scored(truth)
    valid = valid_depth(known, depth_range)
    # Each lens has its own calibration, and every row needs the same columns.
    for name in ("cover", "trust"):
        counts.column(name, (3,), torch.float64)
    if (cover := prediction.calibration.depth_interval) and prediction.depth_low is not None:
        low, high = scored(prediction.depth_low), scored(prediction.depth_high)
        covered = count_true((low <= known) & (known <= high) & valid)
        widths = high.clamp(*depth_range).sub_(low.clamp(*depth_range)).mul_(valid)
        counts.add("cover", _with_target(cover.level, covered, widths.sum(1, dtype=torch.float64)))
    if (trust := prediction.calibration.depth_trust) and prediction.depth_trusted is not None:
        kept, wrong = scored(prediction.depth_trusted) & valid, fails_delta1(scored(prediction.depth), known)
        counts.add("trust", _with_target(trust.risk, count_true(kept), count_true(kept & wrong)))


def count_alarms(prediction: Prediction, counts: Counts) -> None:
    """Note which images of a batch are out of distribution, if the model can tell."""
    if prediction.calibration and prediction.calibration.familiarity and prediction.unfamiliar is not None:
        flags = prediction.unfamiliar.to(counts.device)
        counts.add("alarm", _with_target(prediction.calibration.familiarity.false_alarms, flags))


def _with_target(target: float, *amounts: Tensor) -> Tensor:
    """Return float64 (B, 1 + amounts): the target, and then each of the (B,) amounts."""
    columns = [each.double() for each in amounts]
    return torch.stack([torch.full_like(columns[0], target), *columns], 1)


def coverage_scores(rows: Rows, task: str, with_intervals: bool) -> dict[str, Any]:
    """Return {"calibrated": ...} for a task's scores, or nothing if the model has no sets, intervals or masks."""
    block: dict[str, Any] = {"level": _target(rows, "cover"), "target_risk": _target(rows, "trust")}
    if not any(block.values()):
        return {}
    whole = Pool.whole(len(rows.ids))
    block |= {name: values[0] for name, values in _observed(rows, whole, task).items()}
    per_class = {name: values[0] for name, values in _by_class(rows, whole).items()}
    if with_intervals:
        block["intervals"] = _intervals([_observed(rows, pool, task) for pool in resamples(rows)], rows.group_count)
        per_class |= {"intervals": _intervals([_by_class(rows, pool) for pool in resamples(rows)], rows.group_count)}
    if "uncovered" in rows or "trust_by_class" in rows:
        block["per_class"] = per_class
    return {"calibrated": block}


def alarm_scores(by_image: Mapping[str, Row], units: Mapping[str, str]) -> dict[str, Any]:
    """Return {"unfamiliar": ...} for the top level, or nothing if the model has no out-of-distribution threshold."""
    alarms = {image: {"alarm": row["alarm"].copy()} for image, row in by_image.items() if "alarm" in row}
    if not alarms:
        return {}
    rows = Rows.of(alarms)
    rows = rows.grouped([units[image] for image in rows.ids])
    flags = rows["alarm"][:, 1]
    drawn = interval(np.concatenate([pool.mean(flags) for pool in resamples(rows)]), rows.group_count)
    return {"unfamiliar": {"false_alarms": _target(rows, "alarm"), "share": flags.mean(), "interval": drawn}}


def _observed(rows: Rows, pool: Pool, task: str) -> dict[str, Array]:
    cover, trust = (rows.columns.get(name, np.zeros((len(rows.ids), 3))).T for name in ("cover", "trust"))
    (level, covered, sizes), (risk, kept, wrong) = cover, trust
    pixels = rows["pixels"] * (level > 0)  # an image without sets or intervals has no coverage, and nothing is kept
    return {
        "coverage": ratio(pool.total(covered), pool.total(pixels)),
        "coverage_per_image": pool.mean(ratio(covered, pixels)),
        _SIZES[task]: ratio(pool.total(sizes), pool.total(pixels)),
        "risk": ratio(pool.total(wrong), pool.total(kept)),
        "kept": ratio(pool.total(kept), pool.total(rows["pixels"]) if risk.any() else math.nan),
    }


def _by_class(rows: Rows, pool: Pool) -> dict[str, Array]:
    """Return float64 (sets, C): the coverage by true class, and the risk and the share kept by predicted class."""
    scores = {}
    if "uncovered" in rows:
        scores["coverage"] = 1 - ratio(pool.total(rows["uncovered"]), pool.total(rows["truth"]))
    if "trust_by_class" in rows:
        dropped, right, wrong = np.moveaxis(pool.total(rows["trust_by_class"]), -1, 0)
        scores |= {"risk": ratio(wrong, right + wrong), "kept": ratio(right + wrong, dropped + right + wrong)}
    return scores


def _intervals(drawn: list[dict[str, Array]], groups: int) -> dict[str, Any]:
    """Return the interval of each score, or a list of them for a score by class."""
    joined = {name: np.concatenate([part[name] for part in drawn]) for name in drawn[0]}
    return {
        name: interval(values, groups) if values.ndim == 1 else [interval(each, groups) for each in values.T]
        for name, values in joined.items()
    }


def _target(rows: Rows, column: str) -> float | None:
    return float(rows[column][:, 0].max()) or None if column in rows else None
