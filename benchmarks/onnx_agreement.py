"""The largest difference between an exported file and PyTorch for each output, on frames spread over a split.

python benchmarks/onnx_agreement.py model.onnx --data nyuv2 --split train --frames 8 --sizes 427x311
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import segdepth
from segdepth.cli.options import parse_size
from segdepth.data.layouts import open_dataset
from segdepth.export.check import OnnxRunner


def resized(image, size):
    return image if size is None else torch.from_numpy(np.array(Image.fromarray(image.numpy()).resize(size[::-1])))


def compare(runner, predictor, images):
    largest, differing, values = defaultdict(float), defaultdict(int), defaultdict(int)
    for image in images:
        prediction = predictor.batch(image[None])
        for name, found in runner(image[None]).items():
            expected = getattr(prediction, name)
            if found.is_floating_point():
                largest[name] = np.maximum(largest[name], float((found - expected).abs().max()))  # keeps a NaN
            else:
                differing[name] += int((found != expected).sum())
                values[name] += found.numel()
    for name, difference in largest.items():
        print(f"  {name}: at most {difference:.1e}")
    for name, count in differing.items():
        print(f"  {name}: {count:,} of {values[name]:,} differ")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("models", nargs="*", help="those that were exported; default: the bundled model")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--split", required=True)
    parser.add_argument("--frames", type=int, default=8)
    parser.add_argument("--sizes", type=parse_size, nargs="*", default=[], metavar="HxW", help="beside their own")
    arguments = parser.parse_args()

    runner, predictor = OnnxRunner(arguments.file.read_bytes()), segdepth.load(*arguments.models, device="cpu")
    split = open_dataset(arguments.data).split(arguments.split)
    chosen = np.unique(np.linspace(0, len(split) - 1, arguments.frames).astype(int)).tolist()
    for size in [None, *arguments.sizes]:
        print(f"{len(chosen)} frames at {'their own size' if size is None else f'{size[0]}×{size[1]}'}")
        compare(runner, predictor, (resized(split[index].image, size) for index in chosen))


if __name__ == "__main__":
    main()
