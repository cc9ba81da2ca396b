"""The baseline that ignores the image: each pixel's most common class and mean depth in the train split.

python benchmarks/guess_by_position.py DATASET    (its frames must all have one size and both truths)
"""

import sys
from pathlib import Path

import torch

import segdepth
from segdepth.core.example import VOID, valid_depth
from segdepth.data.layouts import open_dataset


def main():
    dataset = open_dataset(Path(sys.argv[1]))
    domain, train = dataset.domain, dataset.split("train")
    size = train[0].labels.shape
    votes, total, count = torch.zeros(1 + len(domain.classes), *size), torch.zeros(size), torch.zeros(size)
    for example in train:
        votes.scatter_add_(0, example.labels[None].long() - VOID, torch.ones(1, *size))
        valid = valid_depth(example.depth, domain.depth_range)
        total += example.depth.where(valid, 0)
        count += valid

    probs, depth = torch.nn.functional.normalize(votes[None, 1:] + 1, p=1), (total / count.clamp(min=1))[None]
    scorer = segdepth.Scorer(
        domain.classes, domain.depth_range, VOID, scores=["miou", "pixel_accuracy", "rmse"], check=False
    )
    for example in dataset.split():
        scorer.update(probs=probs, labels=example.labels[None], depth=depth, true_depth=example.depth[None])
    scores = scorer.compute()
    print("mIoU {miou:.3f}, pixel accuracy {pixel_accuracy:.3f}".format_map(scores["segmentation"]), end=", ")
    print("RMSE {rmse:.3f} m".format_map(scores["depth"]))


if __name__ == "__main__":
    main()
