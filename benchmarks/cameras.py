"""Measures whether a model's depth and its trust hold through other lenses, on other cameras and under shifts.

python -m benchmarks.cameras indoor --data NYUV2 --others HOLOLENS 7SCENES --unfamiliar CAMVID
"""

import argparse
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import segdepth
from segdepth.core.example import VOID, Example, valid_depth
from segdepth.core.transforms import Transform
from segdepth.data.check import open_split
from segdepth.data.dataset import Split
from segdepth.data.loader import read_ahead
from segdepth.data.shifts import make_shift
from segdepth.data.streets import street_example
from segdepth.inference.cache import FeatureCache
from segdepth.inference.engine import Engine

FORMAT = 1
# The shares of a frame's height and width that each centre crop keeps. All but the first leave NYUv2's border out.
CROPS = {
    "as they are": (1, 1),
    "border cut": (464 / 480, 624 / 640),
    "1.5× crop": (1 / 1.5, 1 / 1.5),
    "2× crop": (1 / 2, 1 / 2),
    "3× crop": (1 / 3, 1 / 3),
    "portrait crop": (464 / 480, 348 / 640),
    "16:9 crop": (351 / 480, 624 / 640),
}
SHIFTS = ("fog:1.5", "rain:3", "noise:5", "blur:5", "dark:5", "jpeg:5")
STREETS = 20


def measure(engine: Engine, examples: Iterable[Example], depth_range: tuple[float, float] | None) -> dict[str, float]:
    """Return shares that are pooled over all pixels with a truth. It does not use the library's scores."""
    sums: Counter[str] = Counter()
    cache = FeatureCache(1)  # each frame comes twice, with and without its camera
    for example, prediction in engine.predict_each(examples, cache):
        sums.update(frames=1, flagged=int(prediction.unfamiliar))
        if example.depth is not None and depth_range:
            truth = example.depth.to(engine.device)
            valid, ratio = valid_depth(truth, depth_range), prediction.depth / truth
            wrong = (ratio >= 1.25) | (ratio <= 1 / 1.25)
            covered = (prediction.depth_low <= truth) & (truth <= prediction.depth_high)
            counted = {"depths": valid, "far": wrong, "covered": covered, "depths_kept": prediction.depth_trusted}
            counted["depths_kept_wrong"] = prediction.depth_trusted & wrong
            sums.update({name: int((mask & valid).sum()) for name, mask in counted.items()})
            sums["squared"] += float((prediction.depth - truth)[valid].square().sum())
        if example.labels is not None:
            labels = example.labels.to(engine.device)
            kept = prediction.labels_trusted & (labels != VOID)
            sums.update(labels=int((labels != VOID).sum()), labels_kept=int(kept.sum()))
            sums["labels_kept_wrong"] += int((kept & (prediction.labels != labels)).sum())

    def share(part: str, whole: str) -> float:
        return sums[part] / sums[whole] if sums[whole] else float("nan")

    return {
        "frames": sums["frames"],
        "δ1": 1 - share("far", "depths"),
        "RMSE": share("squared", "depths") ** 0.5,
        "covered": share("covered", "depths"),
        "depths trusted": share("depths_kept", "depths"),
        "wrong of those": share("depths_kept_wrong", "depths_kept"),
        "depths trusted and wrong": share("depths_kept_wrong", "depths"),
        "labels trusted": share("labels_kept", "labels"),
        "wrong of those labels": share("labels_kept_wrong", "labels_kept"),
        "labels trusted and wrong": share("labels_kept_wrong", "labels"),
        "flagged": share("flagged", "frames"),
    }


def cropped(example: Example, shares: tuple[float, float]) -> Example:
    height, width, _ = example.image.shape
    return Transform.centre_crop((height, width), (round(height * shares[0]), round(width * shares[1])))(example)


def without_truth(example: Example) -> Example:
    return replace(example, labels=None, depth=None)


def conditions(
    frames: Split, others: Iterable[Split], unfamiliar: Iterable[Split], shift_every: int
) -> Iterator[tuple[str, Iterable[Example], tuple[float, float] | None]]:
    """Yield each row's name, its examples and their depth range."""
    examples, depths = list(read_ahead(frames.__getitem__, range(len(frames)))), frames.domain.depth_range

    def changed(change: Callable[[Example], Example], every: int = 1) -> Iterator[Example]:
        return read_ahead(change, examples[::every])

    for name, shares in CROPS.items():
        yield f"{name}, camera known", changed(lambda each, shares=shares: cropped(each, shares)), depths
        unknown = changed(lambda each, shares=shares: replace(cropped(each, shares), camera=None))
        yield f"{name}, camera unknown", unknown, depths
    for split in others:
        yield f"{split.domain.name}, camera known", split, split.domain.depth_range
        unknown = (replace(each, camera=None) for each in split)
        yield f"{split.domain.name}, camera unknown", unknown, split.domain.depth_range
    for split in unfamiliar:
        yield split.domain.name, map(without_truth, split), None
    yield "generated streets", (without_truth(street_example(seed, (256, 512))) for seed in range(STREETS)), None
    for name in SHIFTS:
        yield f"simulated {name}", changed(make_shift(name, frames, seed=0), shift_every), depths


def report(engine: Engine, rows: Iterable[tuple]) -> dict[str, dict[str, float]]:
    """Measure and print each row of `conditions`, and return them all."""
    table = {}
    for name, examples, depth_range in rows:
        row = table[name] = measure(engine, examples, depth_range)
        if len(table) == 1:
            print(f"| | {' | '.join(row)} |\n{'|---' * (len(row) + 1)}|")
        cells = ("" if value != value else f"{value:.3f}".removesuffix(".000") for value in row.values())
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a calibrated model")
    parser.add_argument("--data", required=True, help="a dataset like the model's own, with a camera")
    parser.add_argument("--split")
    parser.add_argument("--others", nargs="*", default=[], help="datasets with depth from other cameras")
    parser.add_argument("--unfamiliar", nargs="*", default=[], help="datasets whose frames should all be flagged")
    parser.add_argument("--every", type=int, default=1, help="use every Nth frame of --data and --unfamiliar")
    parser.add_argument("--shift-every", type=int, default=3, help="simulate shifts on every Nth of those")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--out", type=Path, help="a JSON file for the table")
    options = parser.parse_args()
    engine = segdepth.load(options.model, device=options.device).engine
    frames, others = open_split(options.data, options.split)[:: options.every], map(open_split, options.others)
    unfamiliar = [open_split(data)[:: options.every] for data in options.unfamiliar]
    table = report(engine, conditions(frames, others, unfamiliar, options.shift_every))
    if options.out:
        rows = {name: {key: value for key, value in row.items() if value == value} for name, row in table.items()}
        options.out.write_text(json.dumps({"format": FORMAT, "model": engine.describe(), "rows": rows}, indent=1))


if __name__ == "__main__":
    main()
