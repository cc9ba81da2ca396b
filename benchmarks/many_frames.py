"""Shows that `predict`, `score` and `data check` take time in proportion to the frames, and keep no maps.

    python benchmarks/many_frames.py [--frames 300] [--size 48x64]

Each command runs on that many generated frames, on a tenth and on ten times as many, each time in a process of its own.
The exit status says whether the CPU time for each further frame stayed level, and its memory small.
"""

import argparse
import contextlib
import multiprocessing
import os
import resource
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers

from segdepth.cli.app import main as segdepth
from segdepth.data.streets import write_streets

FACTOR, DIFFERENT_FRAMES = 10, 20
TIME_TOLERANCE = 1.5
KIB_A_FRAME = 32  # room for a frame's row of counts, which intervals need, and not for its maps
TINY = ["epochs=1", "batch_size=4", "input.size=[32,64]", "augment.crop=[32,64]"]


def prepare(root: Path, size: tuple[int, int]) -> None:
    """Write a few streets and train a very small model, so that the work around the network shows."""
    write_streets(root / "streets", train=12, test=DIFFERENT_FRAMES, size=size)
    widths = {"hidden_sizes": [8] * 4, "decoder_hidden_size": 8, "depths": [1] * 4, "num_attention_heads": [1] * 4}
    transformers.logging.disable_progress_bar()
    transformers.SegformerModel(transformers.SegformerConfig(**widths)).save_pretrained(root / "encoder")
    changes = [part for change in (f"encoder={root / 'encoder'}", *TINY) for part in ("--set", change)]
    run(["train", "tiny", "--data", root / "streets", "--out", root / "model", *changes])


def repeat_frames(streets: Path, data: Path, count: int) -> None:
    for part in ("image", "labels", "depth"):
        (data / part / "test").mkdir(parents=True)
        files = sorted((streets / part / "test").iterdir())
        for index in range(count):
            os.link(files[index % len(files)], data / part / "test" / f"{index}.png")
    shutil.copy(streets / "dataset.toml", data)


def commands(root: Path, data: Path) -> dict[str, list[object]]:
    predicting = ["predict", data / "image/test", "--model", root / "model", "--arrays", "--no-overview"]
    return {
        "predict": [*predicting, "--device", "cpu", "--out", data / "predicted"],
        "score": ["score", data / "predicted", "--data", data, "--out", data / "scored"],
        "data check": ["data", "check", data, "--out", data / "checked"],
    }


def run(arguments: list[object]) -> tuple[float, float]:
    """Return the seconds of CPU that a command takes, and this process's peak memory in MiB."""
    began = time.process_time()
    with tempfile.TemporaryFile("w+") as log, contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
        try:
            segdepth(list(map(str, arguments)))
        except SystemExit as ended:
            if ended.code:
                log.seek(0)
                raise RuntimeError(log.read()) from None
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return time.process_time() - began, peak


def in_new_process(function, *arguments):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function, arguments)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--frames", type=int, default=300)
    parser.add_argument("--size", type=lambda text: tuple(map(int, text.split("x"))), default=(48, 64))
    options = parser.parse_args()
    torch.set_num_threads(1)  # waiting threads would count as CPU time

    counts, grew = (max(1, options.frames // FACTOR), options.frames, FACTOR * options.frames), False
    with tempfile.TemporaryDirectory(prefix="segdepth-") as folder:
        root = Path(folder)
        in_new_process(prepare, root, options.size)
        for count in counts:
            repeat_frames(root / "streets", root / str(count), count)
        print("CPU time and memory for {}, {} and {} frames".format(*counts))
        for name in commands(root, root):
            runs = [in_new_process(run, commands(root, root / str(count))[name]) for count in counts]
            seconds, peaks = np.array(runs).T
            each = 1000 * np.diff(seconds) / np.diff(counts)  # the differences leave out what is done only once
            kept = 1024 * (peaks[2] - peaks[1]) / (counts[2] - counts[1])
            grew |= each[1] > TIME_TOLERANCE * each[0] or kept > KIB_A_FRAME
            line = "{}: {:.1f}, {:.1f}, {:.1f} s ({:.1f}, then {:.1f} ms a frame); peak {:.0f}, {:.0f}, {:.0f} MiB"
            print(line.format(name, *seconds, *each, *peaks), f"({kept:.1f} KiB a frame)", flush=True)
    return int(grew)


if __name__ == "__main__":
    sys.exit(main())
