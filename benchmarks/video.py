"""Times `predict` on a video against the network alone, and on one ten times as long, with the peak memory of each.

python benchmarks/video.py FOLDER_OF_FRAMES [--model indoor-fast] [--frames 30] [--size HxW] [--device cpu]

Each measurement has a process of its own. CPU time sums all threads, so it holds on a machine that is shared.
"""

import argparse
import itertools
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import av

from segdepth.cli.app import reuse_freed_memory
from segdepth.cli.options import parse_size
from segdepth.core.example import Example
from segdepth.data.images import find_images, read_image
from segdepth.inference.engine import open_engine
from segdepth.inference.job import Job
from segdepth.inference.predict import predict_files
from segdepth.inference.video import read_frames


def write_video(path, files, count):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("h264", rate=30, options={"preset": "veryfast"})
        stream.height, stream.width, _ = read_image(files[0]).shape
        for file in itertools.islice(itertools.cycle(files), count):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(read_image(file).numpy())))
        container.mux(stream.encode())


def measure(options, video, whole):
    """Return the seconds on the clock and of CPU time, and the peak of resident memory in MB (on Linux)."""
    reuse_freed_memory()
    engine = open_engine([options.model], device=options.device, size=options.size)
    frames = itertools.islice(read_frames(video), 8 if whole else None)
    examples = [Example("", frame.image) for frame in frames]

    def network(examples):
        for _, prediction in engine.predict_each(iter(examples)):
            float(prediction.depth[0, 0])  # waits for a GPU

    network(examples[:8])
    clock, cpu = time.perf_counter(), time.process_time()
    if whole:
        assert predict_files(engine, {"video": video}, video.with_suffix(""), Job()).written == 1
    else:
        network(examples)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    return time.perf_counter() - clock, time.process_time() - cpu, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="indoor-fast")
    parser.add_argument("--frames", type=int, default=30)
    parser.add_argument("--size", type=parse_size)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    print("| work | frames | clock, s | CPU time, s | CPU time a frame ÷ the network's | peak memory, MB |")
    print("|---|---|---|---|---|---|")
    runs = [("network alone", options.frames), ("predict", options.frames), ("predict", 10 * options.frames)]
    with tempfile.TemporaryDirectory() as scratch:
        baseline = None
        for work, count in runs:
            video = Path(scratch) / f"{count}.mp4"
            write_video(video, find_images(options.folder), count)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                clock, cpu, peak = process.submit(measure, options, video, work == "predict").result()
            baseline = baseline or cpu / count
            print(f"| {work} | {count} | {clock:.1f} | {cpu:.1f} | {cpu / count / baseline:.2f} | {peak:.0f} |")


if __name__ == "__main__":
    main()
