"""Times several models in turns on one image, each as a ratio to the first. Join an ensemble's models with commas.

python benchmarks/inference_time.py runs/single runs/mc-dropout runs/seed-0,runs/seed-1
"""

import argparse

from segdepth.cli.app import reuse_freed_memory
from segdepth.data.streets import street_example
from segdepth.evaluation.timing import time_in_turns
from segdepth.inference.engine import open_engine


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--size", type=lambda text: tuple(map(int, text.split("x"))), default=(480, 640))
    options = parser.parse_args()
    models, size = options.models, options.size
    reuse_freed_memory()

    times = time_in_turns([open_engine(names.split(",")) for names in models], [street_example(0, size)])
    print(f"{size[0]}×{size[1]}", "on {device}, {threads} threads, {runs} runs".format_map(times[0]))
    for name, time in zip(models, times, strict=True):
        print(f"{name}:", "{mean_ms:.0f} ± {std_ms:.0f} ms, {ratio:.2f} ± {ratio_std:.2f} × the first".format_map(time))


if __name__ == "__main__":
    main()
