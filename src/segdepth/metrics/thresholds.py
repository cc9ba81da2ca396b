"""p(accurate|certain), p(uncertain|inaccurate) and PAvPU, for pixels and patches under each threshold and protocol.

An image's counts are int (protocols, units, cuts, 2). The units are pixels and, if asked for, patches. The cuts are the
rules, then the percentiles 0 to 100 if asked for, and last one that takes everything. At each cut stand the number of
certain units, and the number of those that are inaccurate.
"""

import math
import operator
from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from segdepth.metrics.order import Sorted, select
from segdepth.metrics.pixels import VALUES_PER_PIXEL, chunks, compare, constant, count_true, on_host, pixel_chunks
from segdepth.metrics.rows import Array, Pool, Rows, ratio
from segdepth.metrics.score import PixelErrors
from segdepth.metrics.settings import PROTOCOLS, Scoring

PERCENTILES = 100
_MAD_OF_A_NORMAL = 0.6745
_PATCH_SIDE = 4
_PIXELS, _PATCHES = 0, 1  # indices into the units


def count_certain(errors: PixelErrors, scoring: Scoring, task: str) -> tuple[Tensor, Tensor]:
    """Return the counts of each image of a batch, and the float32 (B, protocols, cuts) thresholds behind them."""
    valid, wrong = errors.ascending
    masked = paper = _count(errors, valid, [wrong], scoring, task)
    if not on_host(valid.count.device):
        everywhere = errors.under("paper")
        paper = _count(everywhere, everywhere.ascending[0], [everywhere.ascending[1]], scoring, task)
    elif valid.count < errors.valid.numel():
        invalid = select(errors.uncertainty, ~errors.valid).sort()  # the others are sorted already
        paper = _count(errors.under("paper"), valid.merged(invalid), [wrong, invalid], scoring, task)
    return torch.stack([masked[0], paper[0]], 1), torch.stack([masked[1], paper[1]], 1)


def count_jointly(classes: PixelErrors, class_cuts: Tensor, depth: PixelErrors, depth_cuts: Tensor) -> Tensor:
    """Count pixels as certain if both tasks are, and as accurate if both are. Cuts: (B, protocols, rules)."""
    images, _, rules = class_cuts.shape
    counts = class_cuts.new_zeros(images, len(PROTOCOLS), 1, rules + 1, 2, dtype=torch.int64)
    both = classes.valid & depth.valid
    joint = PixelErrors(classes.uncertainty, both, (classes.wrong | depth.wrong) & both)
    for index, protocol in enumerate(PROTOCOLS):
        errors = joint.under(protocol)
        maps = (classes.uncertainty, depth.uncertainty, errors.valid, errors.wrong)
        for chunk in pixel_chunks(*maps, values_per_pixel=rules):
            of_class, of_depth, valid, wrong = (each[:, None] for each in chunk)
            certain = compare(of_class, operator.le, class_cuts[:, index, :, None])
            certain &= compare(of_depth, operator.le, depth_cuts[:, index, :, None])
            units = torch.cat([certain.bitwise_and_(valid), valid], 1)
            counts[:, index, 0] += torch.stack([count_true(units), count_true(units & wrong)], 2)
    return counts


def _count(
    errors: PixelErrors, ascending: Sorted, inaccurate: list[Sorted], scoring: Scoring, task: str
) -> tuple[Tensor, Tensor]:
    """Count one protocol, from the sorted uncertainties of all its pixels and of each kind of inaccurate pixel."""
    cuts = _cuts(ascending, scoring, task)
    counts = [_certain(cuts, ascending, inaccurate)]
    if "patches" in scoring.wanted(task):
        valid, wrong = _patches(errors).ascending
        counts.append(_certain(cuts, valid, [wrong]))
    return torch.stack(counts, 1), cuts


def _certain(cuts: Tensor, ascending: Sorted, inaccurate: list[Sorted]) -> Tensor:
    wrong = reduce(torch.add, (kind.at_most(cuts) for kind in inaccurate))
    return torch.stack([ascending.at_most(cuts), wrong], 2)


def _cuts(ascending: Sorted, scoring: Scoring, task: str) -> Tensor:
    """Return the float32 (B, cuts) thresholds, from the sorted uncertainties. An image without any gets 0."""
    median, mad = ascending.median, ascending.median_deviation()
    robust = median + constant(list(scoring.factors().values()), torch.float64, mad.device) * mad / _MAD_OF_A_NORMAL
    cuts = [_round_down(torch.cat([ascending.mean(), median, robust], 1))]
    if (fixed := scoring.fixed(task)) is not None:
        cuts.append(torch.full_like(median, fixed).float())
    wanted = scoring.wanted(task)
    if "percentiles" in wanted or {"auroc", "intervals"} <= wanted:
        cuts.append(ascending.quantiles(PERCENTILES))
    return F.pad(torch.cat(cuts, 1).masked_fill_(ascending.count[:, None] == 0, 0), (0, 1), value=math.inf)


def _round_down(exact: Tensor) -> Tensor:
    """Round float64 thresholds down to float32, so that the same float32 values exceed them."""
    near = exact.float()
    return torch.where(near > exact, near.nextafter(torch.full_like(near, -math.inf)), near)


def _patches(errors: PixelErrors) -> PixelErrors:
    """Pool pixels into patches with their mean uncertainty. A patch is wrong unless most valid pixels are right."""
    # The grid starts at the first row and column with a valid pixel, so that a void border does not move it.
    flags = errors.valid.view(torch.uint8)
    top, left = (flags.amax(axis).argmax(1) for axis in (2, 1))
    parts = []
    for total, valid, wrong in (_sum_slices if on_host(flags.device) else _sum_cells)(errors, top, left):
        used = compare(valid, operator.gt, 0)
        parts.append(((total / valid).float(), used, compare(wrong + wrong, operator.ge, valid) & used))
    return PixelErrors(*(torch.cat(maps, 1) for maps in zip(*parts, strict=True)))


def _sum_cells(errors: PixelErrors, top: Tensor, left: Tensor) -> Iterator[list[Tensor]]:
    """Yield each patch's summed uncertainty, valid pixels and wrong pixels, for grids that start at `top`, `left`."""
    images, height, width = errors.valid.shape
    rows, columns = (
        (torch.arange(length, device=start.device) - start[:, None]).clamp_(min=0) // _PATCH_SIDE
        for length, start in ((height, top), (width, left))
    )
    grid = -(-height // _PATCH_SIDE), -(-width // _PATCH_SIDE)
    cells = (rows[:, :, None] * grid[1] + columns[:, None]).view(images, 1, -1)
    maps = torch.stack([errors.uncertainty * errors.valid, errors.valid.float(), errors.wrong.float()], 1).flatten(2)
    sums = maps.new_zeros(images, 3, math.prod(grid), dtype=torch.float64)
    yield list(sums.scatter_add_(2, cells.expand_as(maps), maps.double()).unflatten(2, grid).unbind(1))


def _sum_slices(errors: PixelErrors, top: Tensor, left: Tensor) -> Iterator[list[Tensor]]:
    """Do `_sum_cells` faster on the host, a few rows of patches at a time."""
    errors = errors[slice(int(top), None), slice(int(left), None)]
    _, height, width = errors.valid.shape
    for rows in chunks(-(-height // _PATCH_SIDE), _PATCH_SIDE * width * VALUES_PER_PIXEL, top.device):
        part = errors[slice(rows.start * _PATCH_SIDE, rows.stop * _PATCH_SIDE), slice(None)]
        weights = part.valid.view(torch.uint8)
        maps = (part.uncertainty * weights.float()).double(), weights, part.wrong.view(torch.uint8)
        yield [_patch_sums(each[0])[None] for each in maps]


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
