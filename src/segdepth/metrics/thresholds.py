"""p(accurate|certain), p(uncertain|inaccurate) and PAvPU, for pixels and patches under each threshold and protocol.

An image's counts are int (protocols, units, cuts, 2). The units are pixels and, if asked for, patches. The cuts are the
rules, then the percentiles 0 to 100 if asked for, and last one that takes everything. At each cut stand the number of
certain units, and the number of those that are inaccurate.
"""

import math
import operator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from segdepth.core.devices import row_chunks
from segdepth.metrics.pixels import (
    VALUES_PER_PIXEL,
    at_most,
    compare,
    count_true,
    merged,
    ordered,
    pixel_chunks,
    quantiles,
)
from segdepth.metrics.rows import Array, Pool, Rows, ratio
from segdepth.metrics.score import PixelErrors
from segdepth.metrics.settings import PROTOCOLS, Scoring

PERCENTILES = 100
_MAD_OF_A_NORMAL = 0.6745
_PATCH_SIDE = 4
_PIXELS, _PATCHES = 0, 1  # indices into the units


def count_certain(errors: PixelErrors, scoring: Scoring, task: str) -> tuple[Tensor, Tensor]:
    """Return the counts of one image, and the float32 (protocols, cuts) thresholds behind them."""
    valid, wrong = errors.ascending
    masked = paper = _count(errors, valid, [wrong], scoring, task)
    if len(valid) < errors.valid.numel():
        invalid = ordered(errors.uncertainty, ~errors.valid)  # the others are sorted already
        paper = _count(errors.under("paper"), merged(valid, invalid), [wrong, invalid], scoring, task)
    return torch.stack([masked[0], paper[0]]), torch.stack([masked[1], paper[1]])


def count_jointly(classes: PixelErrors, class_cuts: Tensor, depth: PixelErrors, depth_cuts: Tensor) -> Tensor:
    """Count pixels as certain if both tasks are, and as accurate if both are. Cuts: (protocols, rules)."""
    counts = torch.zeros(len(PROTOCOLS), 1, class_cuts.shape[1] + 1, 2, dtype=torch.int64, device=class_cuts.device)
    both = classes.valid & depth.valid
    joint = PixelErrors(classes.uncertainty, both, (classes.wrong | depth.wrong) & both)
    for index, protocol in enumerate(PROTOCOLS):
        errors = joint.under(protocol)
        maps = (classes.uncertainty, depth.uncertainty, errors.valid, errors.wrong)
        for of_class, of_depth, valid, wrong in pixel_chunks(*maps):
            certain = [
                compare(of_class, operator.le, class_cut) & compare(of_depth, operator.le, depth_cut) & valid
                for class_cut, depth_cut in zip(class_cuts[index], depth_cuts[index], strict=True)
            ]
            found = [count_true(mask) for units in (*certain, valid) for mask in (units, units & wrong)]
            counts[index, 0] += torch.stack(found).view(-1, 2)
    return counts


def _count(
    errors: PixelErrors, ascending: Tensor, inaccurate: list[Tensor], scoring: Scoring, task: str
) -> tuple[Tensor, Tensor]:
    """Count one protocol, from the sorted uncertainties of all its pixels and of each kind of inaccurate pixel."""
    cuts = _cuts(ascending if len(ascending) else ascending.new_zeros(1), scoring, task)
    counts = [_certain(cuts, ascending, inaccurate)]
    if "patches" in scoring.wanted(task):
        valid, wrong = _patches(errors).ascending
        counts.append(_certain(cuts, valid, [wrong]))
    return torch.stack(counts), cuts


def _certain(cuts: Tensor, ascending: Tensor, inaccurate: list[Tensor]) -> Tensor:
    wrong = torch.stack([at_most(cuts, kind) for kind in inaccurate]).sum(0)
    return torch.stack([at_most(cuts, ascending), wrong], 1)


def _cuts(ascending: Tensor, scoring: Scoring, task: str) -> Tensor:
    """Return the float32 thresholds of one image, from its sorted uncertainties."""
    middle = ((len(ascending) - 1) // 2, len(ascending) // 2)
    total = torch.stack([chunk.sum(dtype=torch.float64) for (chunk,) in pixel_chunks(ascending)]).sum()
    mean = (total / len(ascending)).clamp(ascending[0].double(), ascending[-1].double())
    median = (ascending[middle[0]].double() + ascending[middle[1]].double()) / 2
    mad = (_deviation(ascending, median, middle[0]) + _deviation(ascending, median, middle[1])) / 2
    robust = [median + factor * mad / _MAD_OF_A_NORMAL for factor in scoring.factors().values()]

    cuts = [_round_down(torch.stack([mean, median, *robust]))]
    if (fixed := scoring.fixed(task)) is not None:
        cuts.append(median.new_tensor([fixed]).float())
    wanted = scoring.wanted(task)
    if "percentiles" in wanted or {"auroc", "intervals"} <= wanted:
        cuts.append(quantiles(ascending, PERCENTILES))
    return torch.cat([*cuts, ascending.new_tensor([math.inf])])


def _deviation(ascending: Tensor, centre: Tensor, rank: int) -> Tensor:
    """Return the absolute deviation from `centre` that has the given rank, without sorting the deviations.

    The values nearest to the centre are a contiguous run. As a run moves up, its extent below the centre falls and its
    extent above rises. A coarse search and then a fine one find where the two cross.
    """
    runs = len(ascending) - rank
    step = math.isqrt(runs)

    def extents(starts: Tensor) -> tuple[Tensor, Tensor]:
        return centre - ascending[starts].double(), ascending[starts + rank].double() - centre

    below, above = extents(torch.arange(0, runs, step, device=ascending.device))
    crossing = (below > above).count_nonzero() * step
    below, above = extents((crossing - torch.arange(step + 1, device=ascending.device)).clamp_(0, runs - 1))
    return torch.maximum(below, above).amin()


def _round_down(exact: Tensor) -> Tensor:
    """Round float64 thresholds down to float32, so that the same float32 values exceed them."""
    near = exact.float()
    return torch.where(near > exact, near.nextafter(near.new_tensor(-math.inf)), near)


def _patches(errors: PixelErrors) -> PixelErrors:
    """Pool pixels into patches with their mean uncertainty. A patch is wrong unless most valid pixels are right."""
    # The grid starts at the first row and column with a valid pixel, so that a void border does not move it.
    flags = errors.valid.view(torch.uint8)
    top, left = (int(flags.amax(axis).argmax()) for axis in (1, 0))
    errors = errors[slice(top, None), slice(left, None)]
    height, width = errors.valid.shape
    parts = []
    for rows in row_chunks(-(-height // _PATCH_SIDE), _PATCH_SIDE * width * VALUES_PER_PIXEL, flags.device):
        part = errors[slice(rows.start * _PATCH_SIDE, rows.stop * _PATCH_SIDE), slice(None)]
        weights = part.valid.view(torch.uint8)
        total = _patch_sums((part.uncertainty * weights.float()).double())
        valid, wrong = _patch_sums(weights), _patch_sums(part.wrong.view(torch.uint8))
        used = compare(valid, operator.gt, 0)
        parts.append(((total / valid).float(), used, compare(wrong + wrong, operator.ge, valid) & used))
    return PixelErrors(*(torch.cat(maps) for maps in zip(*parts, strict=True)))


def _patch_sums(values: Tensor) -> Tensor:
    """Sum an (H, W) map over each patch, in its own dtype. Patches at the far edges may be incomplete."""
    for axis in (0, 1):
        if missing := -values.shape[axis] % _PATCH_SIDE:
            values = F.pad(values, (0, missing) if axis else (0, 0, 0, missing))
        first, second, *others = values.unflatten(axis, (-1, _PATCH_SIDE)).unbind(axis + 1)
        values = first + second  # a CPU is slow to reduce an axis as short as this
        for other in others:
            values += other
    return values


def certainty_scores(rows: Rows, pool: Pool, protocol: str, unit: int, cuts: slice) -> dict[str, Array]:
    """Return the three scores and the certain share, each float64 (sets, cuts). Unit 0 is pixels, and 1 patches."""
    if "certain" in rows:
        counts = rows["certain"][:, PROTOCOLS.index(protocol), unit]
        counts = np.concatenate([counts[:, cuts], counts[:, -1:]], 1).astype(np.float64)
    else:
        counts = np.zeros((len(rows.ids), cuts.stop - cuts.start + 1, 2))
    if protocol == "masked":
        return _ratios(pool.total(counts))
    return {name: pool.mean(values) for name, values in _ratios(counts).items()}


def _ratios(counts: Array) -> dict[str, Array]:
    certain, wrong_certain, units, wrong = counts[:, :-1, 0], counts[:, :-1, 1], counts[:, -1:, 0], counts[:, -1:, 1]
    return {
        "p_accurate_certain": ratio(certain - wrong_certain, certain),
        "p_uncertain_inaccurate": ratio(wrong - wrong_certain, wrong),
        "pavpu": ratio(certain - wrong_certain + wrong - wrong_certain, units),
        "p_certain": ratio(certain, units),
    }


def threshold_scores(rows: Rows, scoring: Scoring, task: str) -> dict[str, Any]:
    """Return the entries of a task's scores that depend on the protocol. The rows hold the counts for both."""
    wanted, rules = scoring.wanted(task), scoring.rules(task)
    scores: dict[str, Any] = {}
    if "thresholds" in wanted:
        scores["thresholds"] = _by_rule(rows, scoring.protocol, _PIXELS, rules)
    if "percentiles" in wanted:
        scores["percentiles"] = _by_percentile(rows, scoring.protocol, _PIXELS, len(rules))
    if "patches" in wanted:
        scores["patches"] = {"thresholds": _by_rule(rows, scoring.protocol, _PATCHES, rules)}
        if "percentiles" in wanted:
            scores["patches"]["percentiles"] = _by_percentile(rows, scoring.protocol, _PATCHES, len(rules))
    return scores


def joint_scores(rows: Rows, scoring: Scoring) -> dict[str, Any]:
    """Return the "joint" block of scores.json."""
    rules = scoring.rules("joint")
    # At the last cut every pixel is certain.
    everywhere = certainty_scores(rows, Pool.whole(len(rows.ids)), scoring.protocol, _PIXELS, slice(-1, None))
    return {
        "images": len(rows.ids),
        "accuracy": everywhere["p_accurate_certain"][0, 0],
        "thresholds": _by_rule(rows, scoring.protocol, _PIXELS, rules),
    }


def _by_rule(rows: Rows, protocol: str, unit: int, rules: list[str]) -> dict[str, Any]:
    scores = certainty_scores(rows, Pool.whole(len(rows.ids)), protocol, unit, slice(0, len(rules)))
    return {rule: {name: values[0, index] for name, values in scores.items()} for index, rule in enumerate(rules)}


def _by_percentile(rows: Rows, protocol: str, unit: int, first: int) -> dict[str, Any]:
    scores = certainty_scores(rows, Pool.whole(len(rows.ids)), protocol, unit, slice(first, first + PERCENTILES + 1))
    curves = {name: values[0] for name, values in scores.items()}
    areas = {name: _area(curve) for name, curve in curves.items() if name != "p_certain"}
    return {"percentile": np.arange(PERCENTILES + 1), **curves, "areas": areas}


def _area(curve: Array) -> float:
    """Integrate a curve over [0, 1]. Where no patch is certain yet, it takes its first defined value."""
    at, defined = np.linspace(0, 1, len(curve)), ~np.isnan(curve)
    return float(np.trapezoid(np.interp(at, at[defined], curve[defined]), at)) if defined.any() else math.nan
