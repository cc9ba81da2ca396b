"""The members of a model folder whose weights are kept elsewhere: a checkpoint of transformers, or a wrapped model."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from pydantic import Field

from segdepth.core.config import Settings, parse
from segdepth.core.errors import SegdepthError
from segdepth.models import hub
from segdepth.models.checkpoint import CheckpointMember, read_checkpoint
from segdepth.models.member import Member
from segdepth.models.wrapped import WrappedMember, Wrapping
from segdepth.storage.files import read_json, write_json
from segdepth.storage.run_dir import RunDir


class Reference(Settings):
    """member-N.json for such a member.

    Attributes:
        weights: A hash of them; None for a function whose weights cannot be seen.
        checkpoint: Where to look, in turn: a hub name, or paths, of which a relative one starts at the model's folder.
            Empty for a wrapped model, which only its user's code can supply.
    """

    wrapping: Wrapping
    weights: str | None
    checkpoint: tuple[Annotated[str, Field(pattern=r"^[^\x00]+$")], ...]


def write_reference(folder: RunDir, index: int, member: WrappedMember) -> None:
    places = [member.location] if isinstance(member, CheckpointMember) else []
    if places and Path(places[0]).is_absolute():
        with suppress(ValueError):  # on another drive
            places.append(Path(os.path.relpath(places[0], folder.destination.resolve())).as_posix())
    reference = Reference(wrapping=member.wrapping, weights=member.weights_digest(), checkpoint=tuple(places))
    write_json(folder.file(f"member-{index}.json"), reference.model_dump())


def read_reference(file: Path) -> Reference | None:
    """Read a member-N.json, or return None if it describes a network whose weights lie beside it."""
    content = read_json(file)
    return parse(Reference, content, file) if "wrapping" in content else None


def resolve_reference(reference: Reference, file: Path, given: Member | None) -> Member:
    """Return the member that `file` refers to: `given`, or else its checkpoint. Refuse other weights."""
    folder = file.parent
    if given is None and not reference.checkpoint:
        raise SegdepthError(
            f"{folder} holds the calibration of a wrapped model, without its code or weights. In Python, open it with "
            f"segdepth.wrap(model, calibration={json.dumps(str(folder), ensure_ascii=False)})."
        )
    candidates = (
        [given] if given is not None else (read_checkpoint(place).members[0] for place in _places(reference, file))
    )
    for member in candidates:
        if isinstance(member, WrappedMember):
            found = member.weights_digest()
            if None in (found, reference.weights) or found == reference.weights:
                return member
    other = f"the checkpoint {reference.checkpoint[0]} has changed" if given is None else "this model has others"
    raise SegdepthError(
        f"{folder} was saved for certain weights, and {other}, so its calibration would not hold. "
        "Use the same weights as then, or calibrate again."
    )


def _places(reference: Reference, file: Path) -> list[str]:
    """Return the hub name, or those of the paths that hold a checkpoint."""
    paths = dict.fromkeys(os.path.realpath(file.parent / place) for place in reference.checkpoint)
    if found := [path for path in paths if os.path.isfile(Path(path) / hub.CONFIG)]:  # noqa: PTH113 (any length)
        return found
    if hub.is_hub_name(reference.checkpoint[0]):
        return [reference.checkpoint[0]]
    raise SegdepthError(
        f"{file.parent} needs the checkpoint {reference.checkpoint[0]}, which is not there. "
        f"Put it back, or write its new path under `checkpoint` in {file}."
    )
