"""One pass over the frames before training: their digests, and the statistics that training needs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch

from segdepth.core.domain import Domain
from segdepth.core.example import VOID, Example, valid_depth
from segdepth.core.progress import task
from segdepth.data.dataset import Split
from segdepth.data.loader import read_ahead
from segdepth.models.model import SeenFrames
from segdepth.storage.fingerprint import tensors_digest
from segdepth.training.holdout import Parts
from segdepth.training.recipe import Task


@dataclass(frozen=True)
class FrameStats:
    """What training needs to know of one frame.

    Attributes:
        digest: Of the image's pixels.
        class_pixels: The number of pixels of each class.
        depth_sum: Metres, over the `depth_pixels` that are valid.
        relative_focal: That of its camera; 0 if it has none.
    """

    digest: str
    size: tuple[int, int]
    class_pixels: tuple[int, ...]
    depth_sum: float
    depth_pixels: int
    relative_focal: float

    @classmethod
    def of(cls, example: Example, domain: Domain) -> Self:
        class_pixels, depth_sum, depth_pixels = [0] * len(domain.classes), 0.0, 0
        if domain.classes and example.labels is not None:
            class_pixels = torch.bincount(example.labels.flatten() - VOID, minlength=len(class_pixels) + 1)[1:].tolist()
        if domain.depth_range and example.depth is not None:
            valid = valid_depth(example.depth, domain.depth_range)
            depth_sum, depth_pixels = float(example.depth.where(valid, 0).sum(dtype=torch.float64)), int(valid.sum())
        size = example.image.shape[0], example.image.shape[1]
        focal = example.camera.relative_focal if example.camera else 0.0
        return cls(example.digest(), size, tuple(class_pixels), depth_sum, depth_pixels, focal)

    @property
    def has_truth(self) -> bool:
        return any(self.class_pixels) or self.depth_pixels > 0


def read_frames(
    splits: Sequence[Split], domain: Domain, description: str = "Reading the frames"
) -> tuple[dict[str, FrameStats], str]:
    """Return each frame's statistics by its id, and a digest of the domain and of all images and truth in order."""
    frames: dict[str, FrameStats] = {}
    digest = repr((domain.classes, domain.depth_range))
    with task(description, sum(map(len, splits))) as advance:
        for split in splits:
            for example in read_ahead(split.__getitem__, range(len(split))):
                frames[example.id] = FrameStats.of(example, domain)
                digest = tensors_digest(example.truth(), [digest, example.id, frames[example.id].digest])
                advance()
    return frames, digest[:20]


@dataclass(frozen=True)
class DatasetStats:
    """The record of the frames in each part, and statistics of those that are trained on.

    Attributes:
        class_pixels: The number of pixels of each class.
        mean_depth: Metres; 0 without depth.
        median_size: Height and width of the frame with the median aspect ratio.
        relative_focals: Of the frames that have a camera.
    """

    frames: SeenFrames
    class_pixels: tuple[int, ...]
    mean_depth: float
    median_size: tuple[int, int]
    relative_focals: tuple[float, ...]

    @classmethod
    def of(cls, parts: Parts, frames: Mapping[str, FrameStats]) -> Self:
        record = {name: {id: frames[id].digest for id in part.ids} for name, part in parts._asdict().items()}
        train = [frames[id] for id in parts.train.ids]
        class_pixels = tuple(map(sum, zip(*(frame.class_pixels for frame in train), strict=True)))
        mean_depth = sum(frame.depth_sum for frame in train) / max(1, sum(frame.depth_pixels for frame in train))
        sizes = sorted((frame.size for frame in train), key=lambda size: size[0] / size[1])
        focals = tuple(frame.relative_focal for frame in train if frame.relative_focal)
        return cls(SeenFrames(**record), class_pixels, mean_depth, sizes[len(sizes) // 2], focals)

    @property
    def tasks(self) -> set[Task]:
        """The tasks for which some training frame has ground truth."""
        tasks: set[Task] = set()
        if any(self.class_pixels):
            tasks.add("segmentation")
        if self.mean_depth:
            tasks.add("depth")
        return tasks
