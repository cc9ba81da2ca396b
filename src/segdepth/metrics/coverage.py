"""Coverage and risk of a calibrated model's conformal sets, intervals and trusted-pixel masks.

Each column of a row starts with the target that the model was calibrated for, so that it is stored with the counts:
"cover" is (level, pixels covered, the sum of their set sizes or interval widths), "trust" is (risk, pixels kept, wrong
ones among them), and "alarm" is (false-alarm rate, 1 if the image is out of distribution).
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from segdepth.core.calibration import TrustThreshold, class_sets
from segdepth.core.devices import row_chunks
from segdepth.core.example import valid_depth
from segdepth.core.prediction import Prediction
from segdepth.metrics.depth import fails_delta1
from segdepth.metrics.pixels import VALUES_PER_PIXEL
from segdepth.metrics.rows import Array, Pool, Row, Rows, interval, ratio, resamples

_SIZES = {"segmentation": "set_size", "depth": "interval_width"}


def count_class_coverage(prediction: Prediction, labels: Tensor) -> Row:
    """Count an unbatched, calibrated prediction against integer labels (H, W) that are negative where void."""
    assert prediction.calibration is not None and prediction.labels is not None
    row, valid, device = _alarm(prediction), labels >= 0, labels.device
    if cover := prediction.calibration.class_sets:
        sums, top = torch.zeros(2, dtype=torch.int64, device=device), 0
        for chunk in prediction.prob_chunks():
            for rows in row_chunks(chunk.shape[1], max(len(chunk), VALUES_PER_PIXEL) * chunk.shape[2], device):
                own = slice(top + rows.start, top + rows.stop)
                sets = class_sets(chunk[:, rows].to(device), cover) & valid[own]
                covered = sets.gather(0, labels[None, own].long().clamp(min=0))
                sums += torch.stack([covered.count_nonzero(), sets.count_nonzero()])
            top += chunk.shape[1]
        row["cover"] = np.array([cover.level, *sums.tolist()])
    if (trust := prediction.calibration.class_trust) and prediction.labels_trusted is not None:
        row |= _trust(trust, prediction.labels_trusted.to(device) & valid, prediction.labels.to(device) != labels)
    return row


def count_depth_coverage(
    prediction: Prediction, truth: Tensor, depth_range: tuple[float, float], window: tuple[slice, slice]
) -> Row:
    """Count against metres (H, W) inside `window`. An interval's width counts as far as it lies in `depth_range`."""
    assert prediction.calibration is not None

    def scored(values: Tensor | None) -> Tensor:
        assert values is not None
        return values[window].to(truth.device)

    row, known = _alarm(prediction), truth[window]
    valid = valid_depth(known, depth_range)
    if cover := prediction.calibration.depth_interval:
        low, high = scored(prediction.depth_low), scored(prediction.depth_high)
        covered = ((low <= known) & (known <= high) & valid).sum(dtype=torch.float64)
        widths = high.clamp(*depth_range).sub_(low.clamp(*depth_range)).mul_(valid)
        row["cover"] = np.array([cover.level, *torch.stack([covered, widths.sum(dtype=torch.float64)]).tolist()])
    if trust := prediction.calibration.depth_trust:
        row |= _trust(trust, scored(prediction.depth_trusted) & valid, fails_delta1(scored(prediction.depth), known))
    return row


def coverage_scores(rows: Rows, task: str, with_intervals: bool) -> dict[str, Any]:
    """Return {"calibrated": ...} for a task's scores, or nothing if the model has no sets, intervals or masks."""
    if "cover" not in rows and "trust" not in rows:
        return {}
    block: dict[str, Any] = {"level": _target(rows, "cover"), "target_risk": _target(rows, "trust")}
    block |= {name: values[0] for name, values in _observed(rows, Pool.whole(len(rows.ids)), task).items()}
    if with_intervals:
        drawn = [_observed(rows, pool, task) for pool in resamples(rows)]
        block["intervals"] = {
            name: interval(np.concatenate([part[name] for part in drawn]), rows.group_count) for name in drawn[0]
        }
    return {"calibrated": block}


def alarm_scores(by_image: Mapping[str, Row], originals: Mapping[str, str] | None) -> dict[str, Any]:
    """Return {"unfamiliar": ...} for the top level, or nothing if the model has no out-of-distribution threshold."""
    alarms = {image: {"alarm": row["alarm"].copy()} for image, row in by_image.items() if "alarm" in row}
    if not alarms:
        return {}
    rows = Rows.of(alarms)
    rows = rows if originals is None else rows.grouped([originals[image] for image in rows.ids])
    flags = rows["alarm"][:, 1]
    drawn = interval(np.concatenate([pool.mean(flags) for pool in resamples(rows)]), rows.group_count)
    return {"unfamiliar": {"false_alarms": _target(rows, "alarm"), "share": flags.mean(), "interval": drawn}}


def _observed(rows: Rows, pool: Pool, task: str) -> dict[str, Array]:
    absent, pixels = np.full((len(rows.ids), 3), math.nan), pool.total(rows["pixels"])
    (_, covered, sizes), (_, kept, wrong) = (rows.columns.get(name, absent).T for name in ("cover", "trust"))
    return {
        "coverage": ratio(pool.total(covered), pixels),
        "coverage_per_image": pool.mean(ratio(covered, rows["pixels"])),
        _SIZES[task]: ratio(pool.total(sizes), pixels),
        "risk": ratio(pool.total(wrong), pool.total(kept)),
        "kept": ratio(pool.total(kept), pixels),
    }


def _target(rows: Rows, column: str) -> float | None:
    return float(rows[column][0, 0]) if column in rows else None


def _alarm(prediction: Prediction) -> Row:
    assert prediction.calibration is not None
    familiarity, flag = prediction.calibration.familiarity, prediction.unfamiliar
    return {} if familiarity is None or flag is None else {"alarm": np.array([familiarity.false_alarms, float(flag)])}


def _trust(trust: TrustThreshold, kept: Tensor, wrong: Tensor) -> Row:
    counts = torch.stack([kept.count_nonzero(), (kept & wrong).count_nonzero()])
    return {"trust": np.array([trust.risk, *counts.tolist()])}
