"""One pass over every frame before training: it finds bad files early, and what the first weights need."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from segdepth.core.digests import tensors_digest
from segdepth.core.domain import Domain
from segdepth.core.errors import SegdepthError
from segdepth.core.progress import task
from segdepth.core.scene import VOID, Example, valid_depth
from segdepth.data.dataset import Split
from segdepth.models.model import SeenFrames
from segdepth.training.holdout import Parts

_THREADS = 4


@dataclass(frozen=True)
class DatasetStats:
    """
    Attributes:
        digest: Changes with any pixel of any frame, truth included, and with the classes and the depth range.
        class_pixels: For each class, in the frames that are trained on.
        mean_depth: Metres, likewise; 0 without depth.
        usual_size: Height and width of the frame among those whose shape is the median.
    """

    frames: SeenFrames
    digest: str
    class_pixels: tuple[int, ...]
    mean_depth: float
    usual_size: tuple[int, int]


def dataset_stats(parts: Parts, domain: Domain) -> DatasetStats:
    """`domain` has the tasks that are going to be trained; each must have some truth."""
    seen: dict[str, dict[str, str]] = {name: {} for name in vars(parts)}
    class_pixels, depth_sum, depth_pixels = torch.zeros(len(domain.classes), dtype=torch.int64), 0.0, 0
    digest, sizes = repr((domain.classes, domain.depth_range)), []
    with task("Reading the frames", sum(map(len, vars(parts).values()))) as advance:
        for name, part in vars(parts).items():
            for scene in read_examples_ahead(part):
                seen[name][scene.id] = scene.digest()
                truths = {key: truth for key in ("labels", "depth") if (truth := getattr(scene, key)) is not None}
                digest = tensors_digest(truths, [digest, scene.id, seen[name][scene.id]])
                if name == "train":
                    sizes.append((scene.image.shape[0], scene.image.shape[1]))
                if name == "train" and domain.classes and scene.labels is not None:
                    class_pixels += torch.bincount(scene.labels.flatten() - VOID, minlength=len(class_pixels) + 1)[1:]
                if name == "train" and domain.depth_range and scene.depth is not None:
                    valid = valid_depth(scene.depth, domain.depth_range)
                    depth_sum += float(scene.depth.where(valid, 0).sum(dtype=torch.float64))
                    depth_pixels += int(valid.sum())
                advance()
    for truth, wanted, pixels in (
        ("label", domain.classes, class_pixels.sum()),
        ("depth", domain.has_depth, depth_pixels),
    ):
        if wanted and not pixels:
            raise SegdepthError(
                f"None of the {len(parts.train)} frames to train on has a valid {truth}. "
                "Run `segdepth data check`, or leave that task out of the recipe's tasks."
            )
    usual = sorted(sizes, key=lambda size: size[0] / size[1])[len(sizes) // 2]
    return DatasetStats(
        SeenFrames(**seen), digest[:20], tuple(class_pixels.tolist()), depth_sum / max(1, depth_pixels), usual
    )


def read_examples_ahead(split: Split) -> Iterator[Example]:
    # A few at a time, since map() would read ahead without bound.
    with ThreadPoolExecutor(_THREADS) as pool:
        for start in range(0, len(split), _THREADS):
            yield from pool.map(split.__getitem__, range(start, min(start + _THREADS, len(split))))
