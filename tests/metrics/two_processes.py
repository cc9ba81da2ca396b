"""One of the two processes of test_distributed.py: RANK FOLDER."""

import json
import sys
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from metrics.made_up import part, predictions, scorer

from segdepth import Prediction, SegdepthError
from segdepth.core.domain import Domain
from segdepth.metrics.collection import MetricCollection, ScoredBatch
from segdepth.metrics.distributed import RecentImages, pool
from segdepth.metrics.settings import Scoring

BATCH = predictions(images=5, size=(9, 14)) | {"ids": np.arange(5)}
# The batches of each process.
PLANS = {
    "five, padded": ([[0, 2], [4]], [[1, 3], [0]]),
    "five, uneven": ([[0], [2], [4]], [[1, 3]]),
    "five, all twice": ([[0, 1, 2, 3, 4]], [[4, 3], [2, 1, 0]]),
    "one, padded": ([[0]], [[0]]),
    "one, uneven": ([], [[0]]),
}


def run(batches, counting, **changes):
    for indices in batches:
        counting.update(**part(BATCH, indices) | changes)
    try:
        counting.compute()  # a first call must leave the counts as they were
        return counting.compute()
    except SegdepthError as error:
        return str(error)


def count_keeping_one_image(indices):
    """Return the pooled number of images, or the error."""
    metrics, recent = MetricCollection(Domain(""), Scoring(scores=("rmse",))), RecentImages(max_bytes=0)
    for index in indices:
        depth = torch.full((1, 2, 2), 1.0 + index)
        recent.add(metrics, ScoredBatch([str(index)], Prediction(depth=depth), None, depth, [""]), keep_at_least=1)
    try:
        return pool(metrics, recent).compute().scores["images"]
    except SegdepthError as error:
        return str(error)


def main(rank, folder):
    dist.init_process_group("gloo", (folder / "store").as_uri(), timedelta(seconds=120), world_size=2, rank=rank)
    found = {name: run(plan[rank], scorer()) for name, plan in PLANS.items()}
    found["unnamed"] = run(PLANS["five, uneven"][rank], scorer(), ids=None)
    found["alone"] = run([[0]], scorer(sync=False)) if rank else None
    found["unlike"] = run([[rank]], scorer(bins=10 + rank))
    saving = scorer(scores=["pixel_accuracy"])
    saving.update(**part(BATCH, [rank]))
    saving.save(folder / "result")
    padded = scorer()
    run(PLANS["five, uneven"][rank], padded)
    if rank == 1:
        padded.update(**part(BATCH | {"depth": BATCH["depth"] * 2}, [0]))
    found["padded with another prediction"] = padded.compute()
    found["same ids"] = run([[rank]], scorer(), ids=["first"])
    found["only the last batch kept"] = count_keeping_one_image([0, 2, 4] if rank else [1, 3, 4])
    found["early twice"] = count_keeping_one_image([0, 1 + rank])
    (folder / f"{rank}.json").write_text(json.dumps(found))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
