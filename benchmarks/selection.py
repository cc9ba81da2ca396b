"""Active learning on cached features: the mIoU of 10 to 80 labelled frames, by the rule that chose them.

python benchmarks/selection.py DATASET --split NAME --cache DIR [--rules NAME,...] [--every N] [--score-every N]

The pool is the split train. For each seed, all rules start from the same ten random frames. After each round, a linear
head is fitted anew to the patches of frozen DINOv2-small, and scored on NAME. The features are computed once.
"""

import argparse
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from scipy import stats

from segdepth.core.example import nearest
from segdepth.data.layouts import open_dataset
from segdepth.models.encoder import create_encoder
from segdepth.models.preprocess import Preprocess
from segdepth.selection.ranking import rank
from segdepth.storage.files import atomic

PREPROCESS = Preprocess(mode="resize", size=(224, 294))
SCORED = (64, 84)  # the size at which labels are compared
ROUNDS = {20: 10, 40: 20, 50: 40, 80: 40}  # each number of frames, and the one that it is grown from
WEIGHT_DECAY, STEPS = 1e-3, 30


@dataclass(frozen=True)
class Frames:
    """Features (N, h, w, C) and labels (N, *SCORED), with -1 for void."""

    features: torch.Tensor
    labels: torch.Tensor
    classes: int


@torch.no_grad()
def cached_frames(split, cache):
    folder, encoder = cache / split.domain.name / split.name, None
    for index, id in enumerate(split.ids):
        if not (folder / f"{id}.pt").exists():
            encoder = encoder or create_encoder("facebook/dinov2-small", pretrained=True).freeze()
            example = split[index]
            maps = encoder(PREPROCESS.prepare(example.image[None], encoder.multiple))[-1][0]
            rows, columns = (nearest(old, new) for old, new in zip(example.labels.shape, SCORED, strict=True))
            with atomic(folder / f"{id}.pt") as file:
                torch.save((maps.half(), example.labels[rows][:, columns]), file)
    maps, labels = zip(*(torch.load(folder / f"{id}.pt", weights_only=True) for id in split.ids), strict=True)
    features = torch.stack(maps).permute(0, 2, 3, 1).float().contiguous()
    return Frames(features, torch.stack(labels).long(), len(split.domain.classes))


def fit_head(pool, chosen):
    """Fit a logistic regression from each patch's features to the shares of the classes in that patch."""
    features = pool.features[chosen]
    one_hot = F.one_hot(pool.labels[chosen] + 1, pool.classes + 1)[..., 1:].permute(0, 3, 1, 2).float()
    shares = F.adaptive_avg_pool2d(one_hot, features.shape[1:3]).permute(0, 2, 3, 1).flatten(0, 2)
    head = torch.nn.Linear(features.shape[-1], pool.classes)
    for parameter in head.parameters():
        torch.nn.init.zeros_(parameter)
    optimiser = torch.optim.LBFGS(head.parameters(), max_iter=STEPS, line_search_fn="strong_wolfe")

    def loss():
        optimiser.zero_grad()
        value = F.cross_entropy(head(features.flatten(0, 2)), shares) + WEIGHT_DECAY * head.weight.square().sum()
        value.backward()
        return value

    optimiser.step(loss)
    return head.requires_grad_(False)


def mean_iou(head, frames):
    logits = F.interpolate(head(frames.features).permute(0, 3, 1, 2), SCORED, mode="bilinear")
    known, count = frames.labels >= 0, frames.classes
    pairs = frames.labels[known] * count + logits.argmax(1)[known]
    confusion = torch.bincount(pairs, minlength=count**2).view(count, count)
    iou = confusion.diag() / (confusion.sum(0) + confusion.sum(1) - confusion.diag())
    return 100 * float(iou[confusion.sum(1) > 0].mean())


# Each rule takes the pooled features (N, C), the mean entropies (N,), the labelled frames and how many to add.


def at_random(features, entropy, labelled, count):
    return [index for index in torch.randperm(len(features)).tolist() if index not in labelled][:count]


def evenly(features, entropy, labelled, count):
    """Share the frames among the gaps between labelled ones, so that the longest gap is as short as it can be."""
    gaps = list(pairwise([-1, *sorted(labelled), len(features)]))
    lengths, pieces = np.array([end - start for start, end in gaps]), np.ones(len(gaps), int)
    for _ in range(count):
        pieces[(lengths / pieces).argmax()] += 1
    return [
        start + (end - start) * k // n
        for (start, end), n in zip(gaps, pieces.tolist(), strict=True)
        for k in range(1, n)
    ]


def most_uncertain(features, entropy, labelled, count):
    return [index for index in entropy.argsort(descending=True).tolist() if index not in labelled][:count]


def farthest(features, entropy, labelled, count):
    """Greedy k-centre, with each distance weighted by the frame's entropy."""
    between, chosen = torch.cdist(features, features), list(labelled)
    for _ in range(count):
        chosen.append(int((between[chosen].amin(0) * entropy).argmax()))
    return chosen[len(labelled) :]


def as_select(features, entropy, labelled, count):
    free = [index for index in range(len(features)) if index not in labelled]
    return [free[choice.index] for choice in rank(features[free], entropy[free], features[labelled], count)]


def without_entropy(rule):
    return lambda features, entropy, labelled, count: rule(features, torch.ones_like(entropy), labelled, count)


RULES = {
    "random": at_random,
    "even": evenly,
    "entropy": most_uncertain,
    "farthest": without_entropy(farthest),
    "farthest-entropy": farthest,
    "select-without-model": without_entropy(as_select),
    "select": as_select,
}


def grow(rule, pool, scored, seed):
    """Return the mIoU with 10 frames and after each round."""
    torch.manual_seed(seed)
    pooled = F.normalize(pool.features.mean((1, 2)), dim=1)
    chosen = {10: torch.randperm(len(pooled))[:10].tolist()}
    heads = {10: fit_head(pool, chosen[10])}
    for size, before in ROUNDS.items():
        entropy = torch.special.entr(heads[before](pool.features).softmax(-1)).sum(-1).mean((1, 2))
        chosen[size] = chosen[before] + rule(pooled, entropy, chosen[before], size - before)
        assert len(set(chosen[size])) == size
        heads[size] = fit_head(pool, chosen[size])
    return [mean_iou(head, scored) for head in heads.values()]


def interval(values, sign=""):
    """Format the mean over the seeds, with half the width of its 95 % t interval."""
    return f"{values.mean():{sign}.1f} ± {stats.t.ppf(0.975, len(values) - 1) * stats.sem(values):.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--split", required=True, help="the split to score on")
    parser.add_argument("--cache", type=Path, required=True, help="a folder for the features")
    parser.add_argument("--rules", default=",".join(RULES), help="random and even always run")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every N-th frame into the pool")
    parser.add_argument("--score-every", type=int, default=1, metavar="N", help="score every N-th frame")
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()

    dataset = open_dataset(options.dataset)
    pool = cached_frames(dataset.split("train")[:: options.every], options.cache)
    scored = cached_frames(dataset.split(options.split)[:: options.score_every], options.cache)
    print(f"{len(pool.labels)} frames in the pool, {len(scored.labels)} scored. mIoU in %, with 95 % intervals.")
    print("rule", 10, *ROUNDS, "20 to 80, minus even", "50, minus 80 random", sep=" | ")
    scores = {}
    for name in dict.fromkeys(["even", "random", *options.rules.split(",")]):
        scores[name] = np.array([grow(RULES[name], pool, scored, seed) for seed in range(options.seeds)])
        cells = [interval(column) for column in scores[name].T]
        cells.append(interval((scores[name] - scores["even"])[:, 1:].mean(1), "+"))
        if "random" in scores:
            cells.append(interval(scores[name][:, 3] - scores["random"][:, 4], "+"))
        print(name, *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
