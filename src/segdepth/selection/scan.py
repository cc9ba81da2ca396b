"""One pass over the frames that keeps each one's features and uncertainty, in files from which it resumes."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from segdepth.core.batch import Batch
from segdepth.core.example import Example
from segdepth.core.prediction import Prediction
from segdepth.core.progress import Advance, task
from segdepth.data.loader import batches
from segdepth.inference.engine import Engine
from segdepth.inference.write_queue import summarise
from segdepth.models.encoder import Encoder, create_encoder
from segdepth.models.preprocess import Preprocess
from segdepth.selection.frames import Candidate, Source
from segdepth.storage.files import atomic
from segdepth.storage.fingerprint import json_digest
from segdepth.storage.run_dir import RunDir

FORMAT = 1  # of the files under scan/, whose names depend on it
ENCODER = "facebook/dinov2-small"
PREPROCESS = Preprocess(mode="resize", size=(224, 294))
_FRAMES_PER_FILE = 32  # at most so many are measured again after a kill


@dataclass(frozen=True)
class Measure:
    """Gives frames their features and uncertainty: with a model, or else with the small DINOv2 encoder alone."""

    engine: Engine | None
    device: torch.device

    @cached_property
    def digest(self) -> str:
        return self.engine.describe()["digest"] if self.engine else ENCODER

    @torch.no_grad()
    def __call__(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the features, float16 (B, C) of length 1, and the uncertainties, float32 (B,), on the CPU."""
        features, uncertainty = None, [math.nan] * len(batch.images)
        if self.engine:
            shared = _SharedMaps()
            prediction = self.engine.predict(batch, shared)
            uncertainty = [_uncertainty(prediction[index]) for index in range(len(batch.images))]
            features = self.engine.pooled_features(batch, shared)
        if features is None:  # a wrapped model need not have any
            pixels = PREPROCESS.prepare(batch.images.to(self.device), self._encoder.multiple)
            features = self._encoder(pixels)[-1].mean((2, 3))
        return F.normalize(features, dim=1).half().cpu(), torch.tensor(uncertainty)

    @cached_property
    def _encoder(self) -> Encoder:
        return create_encoder(ENCODER, pretrained=True).freeze().to(self.device)


def _uncertainty(prediction: Prediction) -> float:
    """Return the mean entropy in nats or, for depth alone, the mean of deviation over depth. NaN if it has neither."""
    summary = summarise(prediction)
    mean = summary.get("mean_entropy", summary.get("mean_relative_depth_std"))
    return math.nan if mean is None else mean


@dataclass
class _SharedMaps:
    """A `FeatureSource` that remembers its first answer, so that the pooled features need no second pass."""

    first: tuple[Encoder, Tensor, Sequence[Tensor]] | None = None

    def features(self, encoder: Encoder, pixels: Tensor) -> Sequence[Tensor]:
        if self.first and self.first[0] is encoder and torch.equal(self.first[1], pixels):
            return self.first[2]
        maps = encoder(pixels)
        self.first = self.first or (encoder, pixels, maps)
        return maps


class _Piece(NamedTuple):
    """Consecutive frames of a source, without those that could not be read. It is stored as one file."""

    positions: Tensor  # int64 (n,)
    digests: Tensor  # uint8 (n, 10)
    features: Tensor
    uncertainty: Tensor
    end: Tensor  # int64 (): where the next piece starts


@dataclass(frozen=True)
class Scan:
    """What is kept of the N frames that could be read.

    Attributes:
        places: The number of each one's source, and its position there.
        digests: Of their pixels, as a model records the frames that it has seen.
        features: float16 (N, C), each of length 1.
        uncertainty: float32 (N,), and NaN where there is no measure of it.
        failed: How many files could not be read to their end.
    """

    places: list[tuple[int, int]]
    digests: list[str]
    features: Tensor
    uncertainty: Tensor
    failed: int


def scan(sources: Sequence[Source], measure: Measure, folder: RunDir) -> Scan:
    """Measure every frame, but for those that an earlier run into this folder has measured in the same way."""
    places, pieces, total = [], [], 0
    with task("Looking at the frames", sum(source.length or 0 for source in sources) or None) as advance:
        for number, source in enumerate(sources):
            for piece in _pieces(source, measure, folder, advance):
                places += [(number, position) for position in piece.positions.tolist()]
                pieces.append(piece)
            total += int(pieces[-1].end)
    return Scan(
        places,
        [bytes(digest).hex() for piece in pieces for digest in piece.digests.tolist()],
        torch.cat([piece.features for piece in pieces]),
        torch.cat([piece.uncertainty for piece in pieces]),
        failed=total - len(places),
    )


def _pieces(source: Source, measure: Measure, folder: RunDir, advance: Advance) -> Iterator[_Piece]:
    """Yield the stored pieces of a source, and then measure and store the rest."""
    prefix, start, is_last = (
        f"scan/{json_digest([FORMAT, _FRAMES_PER_FILE, measure.digest, source.digest], 20)}",
        0,
        False,
    )
    frames = None
    while not is_last:
        name = f"{prefix}-{start}.safetensors"
        piece = _read_piece(folder, name) if frames is None else None
        if piece is None:
            frames = frames or source.read(start)
            piece = _measure_piece(frames, start, measure, advance)
        else:
            advance(int(piece.end) - start)
        if frames or not folder.has(name):
            with atomic(folder.file(name)) as temporary:
                temporary.write_bytes(save(piece._asdict()))
        yield piece
        start, is_last = int(piece.end), int(piece.end) - start < _FRAMES_PER_FILE


def _read_piece(folder: RunDir, name: str) -> _Piece | None:
    """Return a stored piece, also from the work that this run replaces. A damaged one counts as missing."""
    for place in (folder.path, folder.destination):
        with suppress(OSError, SafetensorError, TypeError):
            return _Piece(**load((place / name).read_bytes()))
    return None


def _measure_piece(frames: Iterator[Candidate | None], start: int, measure: Measure, advance: Advance) -> _Piece:
    """Measure the next frames. Only a batch of them is in memory at a time."""
    end, positions, digests = start, [], []

    def readable() -> Iterator[Example]:
        nonlocal end
        for frame in islice(frames, _FRAMES_PER_FILE):
            if frame:
                positions.append(end)
                digests.append(list(bytes.fromhex(frame.example.digest())))
                yield frame.example
            end += 1
            advance()

    measured = [measure(batch) for batch in batches(readable(), measure.device)]
    measured = measured or [(torch.empty(0, dtype=torch.float16), torch.empty(0))]
    features, uncertainty = map(torch.cat, zip(*measured, strict=True))
    return _Piece(
        torch.tensor(positions, dtype=torch.int64),
        torch.tensor(digests, dtype=torch.uint8),
        features,
        uncertainty,
        torch.tensor(end),
    )
