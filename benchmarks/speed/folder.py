"""`predict --no-overview` on a folder, beside the network alone on the same images."""

import itertools
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image

from segdepth import Predictor
from segdepth.data.images import read_image
from segdepth.data.streets import street_example
from segdepth.inference.job import Job
from segdepth.inference.predict import predict_files
from segdepth.inference.sources import name_images

SIZE = (480, 640)
NOISE = 3  # grey levels; without it a generated image would decode faster than a photograph


@contextmanager
def workloads(predictor: Predictor, images: int = 20) -> Iterator[dict[str, Callable[[], None]]]:
    """`folder` lists, reads, predicts and writes into a new folder. `network` only predicts, on decoded images."""
    with tempfile.TemporaryDirectory(prefix="segdepth-") as root:
        photos, runs = Path(root, "photos"), itertools.count()
        photos.mkdir()
        decoded = [read_image(_write_photo(photos, seed)) for seed in range(images)]

        def folder() -> None:
            out = Path(root, f"out-{next(runs)}")
            done = predict_files(predictor.engine, name_images([photos]), out, Job(extras=frozenset()))
            assert done.written == images

        def network() -> None:
            for image in decoded:
                predictor(image)

        yield {"folder": folder, "network": network}


def _write_photo(folder: Path, seed: int) -> Path:
    street = street_example(seed, SIZE).image.numpy()
    noisy = street + np.random.default_rng(seed).normal(0, NOISE, street.shape)
    path = folder / f"street-{seed}.jpg"
    Image.fromarray(noisy.round().clip(0, 255).astype(np.uint8)).save(path, quality=92)
    return path
