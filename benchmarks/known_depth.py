"""Measures how known depths, drawn from the truth, improve a model's depth, and whether intervals and trust hold.

python -m benchmarks.known_depth indoor NYUV2 HOLOLENS 7SCENES
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import segdepth
from segdepth.core.example import valid_depth
from segdepth.core.progress import track
from segdepth.data.check import open_split
from segdepth.inference.known_depth import apply_known_depth

FORMAT = 1
WILD_FACTOR = 3


def measurements(truth: Tensor, random: np.random.Generator) -> Iterator[tuple[str, Tensor]]:
    """Yield each row's name and known depths, from a true depth (H, W) that has 0 where it is unknown."""
    height, width = truth.shape
    valid = truth.flatten().nonzero()[:, 0]
    drawn = valid[random.choice(len(valid), min(200, len(valid)), replace=False)]

    def points(count: int, wild: int = 0) -> Tensor:
        known = torch.zeros_like(truth).flatten()
        known[drawn[:count]] = truth.flatten()[drawn[:count]]
        known[drawn[:wild]] *= truth.new_tensor(random.choice([WILD_FACTOR, 1 / WILD_FACTOR], wild))
        return known.view_as(truth)

    def part(rows: slice, columns: slice) -> Tensor:
        known = torch.zeros_like(truth)
        known[rows, columns] = truth[rows, columns]
        return known

    yield "none", points(0)
    yield "1 point", points(1)
    for count in (20, 200):
        yield f"{count} points", points(count)
        yield f"{count} points, a tenth wrong by {WILD_FACTOR}×", points(count, wild=count // 10)
    yield "1 scan line", part(slice(height // 2, height // 2 + 1), slice(None))
    yield "16 scan lines", part(slice(height // 32, None, max(1, height // 16)), slice(None))
    yield "dense, but for the right third", part(slice(None), slice(2 * width // 3))


def count(prediction: segdepth.Prediction, truth: Tensor, scored: Tensor) -> Tensor:
    """Return the sums over the scored pixels that `shares` takes. It does not use the library's scores."""
    ratio, trusted = prediction.depth / truth, prediction.depth_trusted
    wrong = (ratio >= 1.25) | (ratio <= 1 / 1.25)
    covered = (prediction.depth_low <= truth) & (truth <= prediction.depth_high)
    maps = [scored, (prediction.depth - truth).square(), wrong, covered, trusted, trusted & wrong]
    return (torch.stack([values.float() for values in maps]) * scored).sum((1, 2)).cpu().double()


def shares(sums: Tensor) -> dict[str, float]:
    pixels, squared, wrong, covered, trusted, trusted_wrong = sums.tolist()
    return {
        "RMSE": (squared / pixels) ** 0.5,
        "δ1": 1 - wrong / pixels,
        "covered": covered / pixels,
        "trusted": trusted / pixels,
        "wrong of those": trusted_wrong / max(trusted, 1),
    }


def measure(frames: Iterable[tuple[segdepth.Prediction, Tensor]]) -> dict[str, dict[str, float]]:
    """Return every row for predictions and their true depths, pooled over all pixels that were not given."""
    random, sums = np.random.default_rng(0), defaultdict(float)
    for prediction, truth in frames:
        for name, known in measurements(truth, random):
            sums[name] += count(apply_known_depth(prediction, known), truth, (truth > 0) & (known == 0))
    return {name: shares(values) for name, values in sums.items()}


def predicted(predictor: segdepth.Predictor, data: str, every: int) -> Iterator[tuple[segdepth.Prediction, Tensor]]:
    split = open_split(data)[::every]
    for example, prediction in track(predictor.engine.predict_each(split), split.domain.name, len(split)):
        truth = example.depth.to(predictor.device)
        yield prediction, truth.where(valid_depth(truth, split.domain.depth_range), 0)


def show(name: str, rows: dict[str, dict[str, float]]) -> None:
    print(f"\n| {name} | {' | '.join(rows['none'])} |\n{'|---' * (len(rows['none']) + 1)}|")
    for row, values in rows.items():
        print(f"| {row} | {' | '.join(f'{value:.3f}' for value in values.values())} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a calibrated model")
    parser.add_argument("datasets", nargs="+", help="datasets with depth; each one's test split is used")
    parser.add_argument("--every", type=int, default=1, help="use every Nth frame")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--out", type=Path, help="a JSON file for the tables")
    options = parser.parse_args()
    predictor, tables = segdepth.load(options.model, device=options.device), {}
    for data in options.datasets:
        tables[data] = measure(predicted(predictor, data, options.every))
        show(Path(data).name, tables[data])
    if options.out:
        content = {"format": FORMAT, "model": predictor.engine.describe(), "tables": tables}
        options.out.write_text(json.dumps(content, indent=1))


if __name__ == "__main__":
    main()
