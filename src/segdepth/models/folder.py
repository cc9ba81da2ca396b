"""Model folders, and finding the model behind a name."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, model_validator

from segdepth.core.calibration import Calibration
from segdepth.core.digests import tensors_digest
from segdepth.core.domain import Domain
from segdepth.core.errors import SegdepthError
from segdepth.core.files import read_versioned_json, write_json
from segdepth.core.limits import MAX_SAMPLES
from segdepth.core.output import RunDir
from segdepth.core.reference import MahalanobisDetector
from segdepth.core.settings import Record, Settings, parse
from segdepth.models import hub
from segdepth.models.bundle import bundled_models
from segdepth.models.intake import Preprocess
from segdepth.models.members import read_members, write_tensors
from segdepth.models.model import Model, SeenFrames
from segdepth.models.segformer import read_segformer

FORMAT = 1
MODEL_FILE = "model.json"
REFERENCE_FILE = "reference.safetensors"
Byte = Annotated[int, Field(ge=0, le=255)]


class StoredModel(Settings):
    """model.json. The upper end of `depth_range` is null if there is none. `method` and `recipe` are a record."""

    format: int
    method: str
    members: int = Field(ge=1)
    samples: int = Field(ge=1, le=MAX_SAMPLES)
    intake: Preprocess
    calibration: Calibration | None
    dataset: str
    classes: tuple[str, ...]
    colours: tuple[tuple[Byte, Byte, Byte], ...]
    depth_range: tuple[float, float | None] | None
    recipe: Record
    frames: SeenFrames

    @model_validator(mode="after")
    def _parts_fit(self) -> "StoredModel":
        near, far = self.depth_range or (0, None)
        if not 0 <= near < (math.inf if far is None else far):
            raise ValueError(f"depth_range = {[near, far]} is not [nearest, farthest] in metres, from 0 up")
        if self.colours and len(self.colours) != len(self.classes):
            raise ValueError(f"there are {len(self.classes)} classes but {len(self.colours)} colours")
        return self

    @property
    def domain(self) -> Domain:
        depths = self.depth_range and (self.depth_range[0], self.depth_range[1] or math.inf)
        return Domain(self.dataset, self.classes, self.colours, depths)


def open_model(name: str | Path) -> Model:
    """From a model folder, a bundled model's name, or a SegFormer checkpoint's folder or hub name."""
    path = Path(name)
    if (path / MODEL_FILE).exists():
        return _read_model(path)
    if str(name) in bundled_models() and not (path / hub.CONFIG).exists():
        return _read_model(bundled_models()[str(name)])
    # runs/typo reads like a hub name, but beside an existing folder it is a mistyped path.
    if (path / hub.CONFIG).exists() or (hub.is_hub_name(str(name)) and not path.parent.is_dir()):
        return read_segformer(hub.locate(str(name)), str(name))
    if path.is_dir() and any([*path.glob("checkpoint-*.pt"), *path.glob("member-*.json")]):
        raise SegdepthError(f"{name} has no {MODEL_FILE}: its training has not ended. Run the same command again.")
    raise SegdepthError(
        f"The model {name} {'holds no ' + MODEL_FILE if path.exists() else 'does not exist'}. Name a folder from "
        f"`segdepth train`, a SegFormer checkpoint (folder or hub name), or one of: {', '.join(bundled_models())}."
    )


def finish_model(folder: RunDir, model: Model, recipe: Mapping[str, Any]) -> None:
    """Writes model.json, which makes a model of a folder whose members have been written."""
    domain, depths = model.domain, model.domain.depth_range
    stored = StoredModel(
        format=FORMAT,
        method=replace(model, recipe=recipe).method,
        members=len(model.members),
        samples=model.samples,
        intake=model.intake,
        calibration=model.calibration,
        dataset=domain.name,
        classes=domain.classes,
        colours=domain.colours,
        depth_range=depths and (depths[0], None if math.isinf(depths[1]) else depths[1]),
        recipe=dict(recipe),
        frames=model.frames,
    )
    if model.calibration and model.calibration.familiarity:
        assert model.reference is not None
        write_tensors(folder.file(REFERENCE_FILE), vars(model.reference))
    write_json(folder.file(MODEL_FILE), stored.model_dump())


def _read_model(path: Path) -> Model:
    file = path / MODEL_FILE
    stored = parse(StoredModel, read_versioned_json(file, FORMAT), file)
    members = read_members(path, stored.members)
    for index, member in enumerate(members):
        if (member.architecture.classes, member.architecture.depth) != (len(stored.classes), bool(stored.depth_range)):
            raise SegdepthError(f"{file} names other classes or tasks than member-{index}.json. Restore the folder.")
    return Model(
        *(path.resolve().name, members, stored.domain, stored.intake, stored.samples, stored.frames),
        calibration=stored.calibration,
        reference=_read_reference(path / REFERENCE_FILE, stored.calibration, members[0].encoder.channels[0]),
        recipe=stored.recipe,
    )


def _read_reference(file: Path, calibration: Calibration | None, channels: int) -> MahalanobisDetector | None:
    if calibration is None or calibration.familiarity is None:
        return None
    tensors = hub.read_weights(file)
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    fits = shapes == {"mean": (channels,), "whitening": (channels, channels)}
    if not fits or tensors_digest(tensors) != calibration.familiarity.sha256:
        raise SegdepthError(f"{file} does not belong to the {MODEL_FILE} beside it. Restore the folder.")
    return MahalanobisDetector(**tensors)
