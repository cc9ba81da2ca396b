"""Which frames and images a student trains on, and which it holds out."""

import logging
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from segdepth.core.domain import Domain
from segdepth.core.errors import SegdepthError
from segdepth.core.progress import track
from segdepth.core.scene import VOID, Example, valid_depth
from segdepth.data.dataset import Locate, Split
from segdepth.data.frame import ExampleFiles, MapFile
from segdepth.data.images import read_image
from segdepth.inference.naming import name_images
from segdepth.training.holdout import Parts, divide_as_before
from segdepth.training.recipe import Recipe
from segdepth.training.survey import read_examples_ahead

log = logging.getLogger(__name__)


def find_unlabelled(sources: Sequence[Path], out: Path) -> list[tuple[str, Path]]:
    """Each image with its id, as `predict` finds them. Different folders may have the same ids."""
    return [named for source in sources for named in name_images([source], out).items()]


def student_parts(
    split: Split, images: Sequence[tuple[str, Path]], domain: Domain, recipe: Recipe, uses: Mapping[str, str]
) -> tuple[Parts, int]:
    """The parts, and how many frames at the end of the training part have no truth.

    Args:
        uses: What the teacher did with each frame that it has seen, by digest.
    """
    scenes = track(read_examples_ahead(split), "Looking for the teacher's frames", len(split))
    found = {scene.id: (scene.digest(), _has_truth(scene, domain)) for scene in scenes}
    digests, labelled = zip(*(found[id] for id in split.ids), strict=True)
    parts = divide_as_before(split, recipe.holdout, [uses.get(digest) for digest in digests], labelled)
    if recipe.calibrate and not any(found[id][1] for id in parts.calibration.ids):
        raise SegdepthError(
            f"calibrate = true needs frames with truth that the teacher has not seen, and the split {split.name!r} "
            "has none. Pass --set calibrate=false, and run `segdepth calibrate` on other frames."
        )
    if seen := sum(uses.get(found[id][0]) == "training" for id in parts.validation.ids):
        log.warning("The teacher was trained on %d validation frames, so the scores in the log are too good.", seen)

    files = _new_images(split, images, {*digests, *(digest for digest, use in uses.items() if use != "training")})
    ids = sorted(parts.train.ids, key=lambda id: not found[id][1])
    train = replace(split, ids=(*ids, *files), locate=_WithImages(split.locate, files))
    return replace(parts, train=train), len(files) + sum(not found[id][1] for id in ids)


def _has_truth(scene: Example, domain: Domain) -> bool:
    if domain.classes and scene.labels is not None and (scene.labels != VOID).any():
        return True
    return bool(domain.depth_range and scene.depth is not None and valid_depth(scene.depth, domain.depth_range).any())


def _new_images(split: Split, images: Sequence[tuple[str, Path]], known: Container[str]) -> dict[str, Path]:
    """Without copies, and without the `known` digests. An id has a part of the digest, which makes it unique."""
    if not images:
        return {}
    files = {str(index): file for index, (_, file) in enumerate(images)}
    plain = Split(split.name, split.domain, tuple(files), _WithImages(split.locate, files))
    new: dict[str, tuple[str, Path]] = {}
    for scene, (id, file) in zip(
        track(read_examples_ahead(plain), "Reading the images", len(plain)), images, strict=True
    ):
        if (digest := scene.digest()) not in known:
            new.setdefault(digest, (f"unlabelled/{id} ({digest[:8]})", file))
    if len(new) < len(images):
        log.warning(
            "%d of the %d unlabelled images are left out: they are copies of others, frames of the split, "
            "or frames that the teacher held out.",
            *(len(images) - len(new), len(images)),
        )
    return dict(new.values())


@dataclass(frozen=True)
class _WithImages:
    others: Locate
    files: Mapping[str, Path]

    def __call__(self, id: str) -> ExampleFiles:
        return ExampleFiles(id, MapFile(self.files[id], read_image)) if id in self.files else self.others(id)
