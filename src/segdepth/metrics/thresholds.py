"""Counts of certain and of inaccurate pixels and patches, under each threshold and protocol.

An image's counts are int (protocols, units, cuts, 2). The units are pixels and, if asked for, patches. The cuts are the
rules, then the percentiles 0 to 100 if asked for, and last one that takes everything. At each cut stand the number of
certain units, and the number of those that are inaccurate.
"""

import math
import operator

import torch
from torch import Tensor

from segdepth.metrics.pixel_errors import PixelErrors, patches
from segdepth.metrics.pixels import at_most, count_true, holds, merged, ordered, pixel_chunks, quantiles
from segdepth.metrics.settings import PROTOCOLS, Scoring

PERCENTILES = 100
_MAD_OF_A_NORMAL = 0.6745


def count_certain(verdicts: PixelErrors, scoring: Scoring, task: str) -> tuple[Tensor, Tensor]:
    """The counts of one image, and the float32 (protocols, cuts) thresholds behind them."""
    valid, wrong = verdicts.ascending
    masked = paper = _count(verdicts, valid, [wrong], scoring, task)
    if len(valid) < verdicts.valid.numel():
        invalid = ordered(verdicts.uncertainty, ~verdicts.valid)  # the others are sorted already
        paper = _count(verdicts.under("paper"), merged(valid, invalid), [wrong, invalid], scoring, task)
    return torch.stack([masked[0], paper[0]]), torch.stack([masked[1], paper[1]])


def count_jointly(classes: PixelErrors, class_cuts: Tensor, depth: PixelErrors, depth_cuts: Tensor) -> Tensor:
    """As `count_certain`, with both tasks certain for certain and both right for accurate. Cuts: (protocols, rules)."""
    counts = torch.zeros(len(PROTOCOLS), 1, class_cuts.shape[1] + 1, 2, dtype=torch.int64, device=class_cuts.device)
    both = classes.valid & depth.valid
    joint = PixelErrors(classes.uncertainty, both, (classes.wrong | depth.wrong) & both)
    for index, each in enumerate(map(joint.under, PROTOCOLS)):
        rules = list(zip(class_cuts[index], depth_cuts[index], strict=True))
        for first, second, valid, wrong in pixel_chunks(classes.uncertainty, depth.uncertainty, each.valid, each.wrong):
            certain = [holds(first, operator.le, one) & holds(second, operator.le, two) & valid for one, two in rules]
            found = [count_true(mask) for units in (*certain, valid) for mask in (units, units & wrong)]
            counts[index, 0] += torch.stack(found).view(-1, 2)
    return counts


def _count(
    verdicts: PixelErrors, ascending: Tensor, inaccurate: list[Tensor], scoring: Scoring, task: str
) -> tuple[Tensor, Tensor]:
    """`ascending` has the sorted uncertainties that count, and `inaccurate` those of each kind of inaccurate pixel."""
    cuts = _cuts(ascending if len(ascending) else ascending.new_zeros(1), scoring, task)
    counts = [_certain(cuts, ascending, inaccurate)]
    if "patches" in scoring.wanted(task):
        valid, wrong = patches(verdicts).ascending
        counts.append(_certain(cuts, valid, [wrong]))
    return torch.stack(counts), cuts


def _certain(cuts: Tensor, ascending: Tensor, inaccurate: list[Tensor]) -> Tensor:
    wrong = torch.stack([at_most(cuts, kind) for kind in inaccurate]).sum(0)
    return torch.stack([at_most(cuts, ascending), wrong], 1)


def _cuts(ascending: Tensor, scoring: Scoring, task: str) -> Tensor:
    middle = ((len(ascending) - 1) // 2, len(ascending) // 2)
    total = torch.stack([piece.sum(dtype=torch.float64) for (piece,) in pixel_chunks(ascending)]).sum()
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
    """The distance from `centre` at that rank: the values nearest to it are a run, so find the tightest run.

    As a run moves up, its reach below the centre falls and its reach above rises. A coarse look finds where they cross.
    """
    runs = len(ascending) - rank
    step = math.isqrt(runs)

    def reaches(starts: Tensor) -> tuple[Tensor, Tensor]:
        return centre - ascending[starts].double(), ascending[starts + rank].double() - centre

    below, above = reaches(torch.arange(0, runs, step, device=ascending.device))
    crossing = (below > above).count_nonzero() * step
    return torch.maximum(
        *reaches((crossing - torch.arange(step + 1, device=ascending.device)).clamp_(0, runs - 1))
    ).amin()


def _round_down(exact: Tensor) -> Tensor:
    """The float32 that exactly the same float32 values exceed as the float64 `exact`."""
    near = exact.float()
    return torch.where(near > exact, near.nextafter(near.new_tensor(-math.inf)), near)
