"""The peak memory of `select` over many images. They are tiny and the model is trivial, so that it takes minutes.

python benchmarks/select_many.py FOLDER [--images N] [--count N]
"""

import argparse
import resource
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import segdepth
from segdepth.core.sample import Sample
from segdepth.models.member import Member

SIDE = 8
PROJECTION = torch.randn(3 * SIDE**2, 384, generator=torch.Generator().manual_seed(0))


class Trivial(Member):
    """Takes the colours for logits, and has as many features as DINOv2-small."""

    classes, has_depth, device = 3, False, torch.device("cpu")

    def samples(self, inputs, draws, seed):
        yield Sample(logits=inputs.images.permute(0, 3, 1, 2) / 50)

    def pooled_features(self, inputs, level):
        return (inputs.images.flatten(1) - 127.5) @ PROJECTION

    def digest(self):
        return "trivial"


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024  # Linux counts kilobytes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="a new folder for the images and the selection")
    parser.add_argument("--images", type=int, default=100_000, metavar="N")
    parser.add_argument("--count", type=int, default=100, metavar="N")
    options = parser.parse_args()

    images, random = options.folder / "images", np.random.default_rng(0)
    images.mkdir(parents=True)
    for index in range(options.images):
        Image.fromarray(random.integers(0, 256, (SIDE, SIDE, 3), np.uint8)).save(images / f"{index}.png")
    select, predictor = segdepth.select, segdepth.Predictor(Trivial())
    before = peak_megabytes()
    selection = select(images, predictor, count=options.count, out=options.folder / "selection")
    chosen, frames = len(selection["ranking"]), selection["counts"]["frames"]
    print(f"{chosen} of {frames} chosen. Peak memory: {before} MB before, and {peak_megabytes()} MB after.")


if __name__ == "__main__":
    main()
