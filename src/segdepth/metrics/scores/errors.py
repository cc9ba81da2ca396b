"""The usual errors of depth."""

import numpy as np
import torch

from segdepth.core.bounds import LEAST_DEPTH
from segdepth.metrics.depth_pixels import DepthPixels
from segdepth.metrics.rows import Array, Pool, Rows, ratio
from segdepth.metrics.score import Counts, Formula, Score, per_pixel


def _count_logs(pixels: DepthPixels, counts: Counts) -> None:
    gap = pixels.depth.double().clamp(min=LEAST_DEPTH).div_(pixels.exact_truth.clamp(min=LEAST_DEPTH)).log_()
    counts.add("logs", torch.stack([gap.sum(), gap @ gap]))


def _rmse(rows: Rows, pool: Pool) -> Array:
    return np.sqrt(per_pixel("squared")(rows, pool))


def _rmse_per_image(rows: Rows, pool: Pool) -> Array:
    return pool.mean(np.sqrt(ratio(rows["squared"], rows["pixels"])))


def _rmse_log(rows: Rows, pool: Pool) -> Array:
    return np.sqrt(per_pixel("logs", 1)(rows, pool))


def _silog(rows: Rows, pool: Pool) -> Array:
    variance = per_pixel("logs", 1)(rows, pool) - per_pixel("logs", 0)(rows, pool) ** 2
    return 100 * np.sqrt(variance.clip(min=0))


SCORES: tuple[Score[DepthPixels], ...] = (
    Score("rmse", "lower", formula=Formula("squared", _rmse)),
    Score("rmse_per_image", "lower", formula=Formula("squared", _rmse_per_image)),
    Score("abs_rel", "lower", formula=per_pixel("relative")),
    Score("rmse_log", "lower", _count_logs, formula=Formula("logs", _rmse_log)),
    Score("silog", "lower", _count_logs, formula=Formula("logs", _silog)),
    *(Score(f"delta{power}", "higher", formula=per_pixel("within", power - 1)) for power in (1, 2, 3)),
)
