"""Which frames of a dataset a model may be calibrated on, and which it was trained on."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

from segdepth.core.digests import tensors_digest
from segdepth.core.errors import SegdepthError
from segdepth.core.progress import track
from segdepth.core.scene import image_digest
from segdepth.data.dataset import Dataset, Split
from segdepth.models.model import Model, frame_uses

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class HeldOut:
    """
    Attributes:
        digests: Of each frame's pixels, by its id.
        content: Changes with any pixel of any frame, truth included.
    """

    frames: Split
    digests: dict[str, str]
    content: str


def held_out(model: Model, frames: Split, *, refuse: bool) -> HeldOut:
    """Each distinct frame once. Those that the model was trained on are refused, or else left out."""
    uses, content = frame_uses([model.frames]), repr((frames.domain.classes, frames.domain.depth_range))
    first: dict[str, int] = {}
    trained = []
    for index, scene in enumerate(track(frames, "Reading the frames")):
        if uses.get(digest := scene.digest()) == "training":
            trained.append(scene.id)
        elif first.setdefault(digest, index) == index:
            truths = {key: truth for key in ("labels", "depth") if (truth := getattr(scene, key)) is not None}
            content = tensors_digest(truths, [content, scene.id, digest])
    if trained and refuse:
        raise SegdepthError(
            f"{model.name} was trained on {len(trained)} of the {len(frames)} frames of the split {frames.name!r}, "
            f"such as {trained[0]!r}, so it would be calibrated too confident. Name a --split that it has not seen"
            + (", or none for its own calibration frames." if model.frames.calibration else ".")
        )
    if trained:
        log.warning("%d calibration frames were also trained on, and are left out.", len(trained))
    if repeats := len(frames) - len(trained) - len(first):
        log.warning("%d calibration frames repeat the image of another, and are left out.", repeats)
    if validated := sum(uses.get(digest) == "validation" for digest in first):
        log.warning(
            "%d calibration frames served for validation. If anything was chosen by them, the promises are too good.",
            validated,
        )
    digests = {frames.ids[index]: digest for digest, index in first.items()}
    return HeldOut(frames.subset(first.values()), digests, content[:20])


def find_recorded(dataset: Dataset, record: Mapping[str, str]) -> Split | None:
    """The frames with a record's ids and pixels, from the split that has most of them. None if none has any."""
    best, wanted = None, set(record.values())
    for name in sorted(dataset.splits, key=lambda name: name != "train") if record else ():
        if len(best or ()) == len(record):
            break
        try:
            split = dataset.split(name)
        except SegdepthError:  # an empty or incomplete split is no obstacle to finding them in another
            continue
        named = split.subset(index for index, id in enumerate(split.ids) if id in record)
        frames = enumerate(track(named.frames(), "Looking for the model's frames", len(named)))
        found = [index for index, frame in frames if image_digest(frame.image.read(frame.image.path)) in wanted]
        if len(found) > len(best or ()):
            best = named.subset(found)
    return best


def own_frames(model: Model, dataset: Dataset) -> Split:
    """The model's calibration part."""
    record, remedy = model.frames.calibration, f"Name a --split that it was not trained on: {', '.join(dataset.splits)}"
    if not record:
        raise SegdepthError(f"{model.name} has no calibration frames of its own. {remedy}.")
    frames = find_recorded(dataset, record)
    if frames is None:
        raise SegdepthError(f"{dataset.root} has none of the calibration frames of {model.name}. {remedy}.")
    if len(frames) < len(record):
        log.warning("Only %d of the %d calibration frames of %s are there.", len(frames), len(record), model.name)
    return frames
