"""Model folders: reading them, writing them, and finding the model behind a name."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, model_validator
from safetensors.torch import save
from torch import Tensor

from segdepth.core.calibration import Calibration
from segdepth.core.config import Record, Settings
from segdepth.core.domain import Domain
from segdepth.core.errors import SegdepthError, command
from segdepth.core.limits import MAX_SAMPLES
from segdepth.core.ood import MahalanobisDetector
from segdepth.models import hub
from segdepth.models.checkpoint import read_checkpoint
from segdepth.models.encoder import Encoder, Origin, read_encoder, restore_encoder
from segdepth.models.hub import Normalisation
from segdepth.models.member import Member
from segdepth.models.model import Model, SeenFrames
from segdepth.models.network import Architecture, Network, restore_network
from segdepth.models.preprocess import FlipsAndScales, Preprocess
from segdepth.models.references import read_reference, resolve_reference, write_reference
from segdepth.models.wrapped import WrappedMember, Wrapping
from segdepth.storage.defaults import parse_stored
from segdepth.storage.files import atomic, read_json, read_versioned_json, write_json, write_text
from segdepth.storage.fingerprint import json_digest, tensors_digest
from segdepth.storage.resources import bundled_models
from segdepth.storage.run_dir import RunDir, finish_replacement

ENCODER_VARIABLE = "SEGDEPTH_ENCODER"


class StoredEncoder(Settings):
    """`weights` is a folder inside the model's, or where unchanged weights come from."""

    weights: Annotated[str, Field(pattern=r"^encoder-[0-9a-f]+$")] | Origin
    layers: tuple[int, ...]
    normalisation: Normalisation
    frozen: bool


class StoredMember(Settings):
    encoder: StoredEncoder
    architecture: Architecture


def has_member(folder: RunDir, index: int) -> bool:
    return folder.has(f"member-{index}.json")


def write_member(folder: RunDir, index: int, network: Network) -> None:
    """Write one member. Its JSON file comes last, so a member that has one is complete."""
    encoder = network.encoder
    stored = StoredEncoder(
        weights=encoder.origin or _write_encoder(folder, encoder),
        layers=encoder.layers,
        normalisation=encoder.normalisation,
        frozen=encoder.frozen,
    )
    write_tensors(folder.file(f"member-{index}.safetensors"), network.own_state())
    member = StoredMember(encoder=stored, architecture=network.architecture)
    write_json(folder.file(f"member-{index}.json"), member.model_dump())


def write_tensors(file: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    with atomic(file) as temporary:
        # Through a Python file, a full disk is an OSError like any other.
        temporary.write_bytes(
            save({name: each.detach().cpu().contiguous() for name, each in tensors.items()}, metadata)
        )


def read_members(path: Path, count: int, given: Sequence[Member] = ()) -> tuple[Member, ...]:
    """Read a folder's members. Those whose weights it does not hold are taken from `given`, if there are any."""
    frozen: dict[str, Encoder] = {}
    members = []
    for index in range(count):
        file = path / f"member-{index}.json"
        if reference := read_reference(file):
            members.append(resolve_reference(reference, file, given[index] if given else None))
        else:
            members.append(_read_network(file, frozen))
    return tuple(members)


def _read_network(file: Path, frozen: dict[str, Encoder]) -> Network:
    """Read a network. Those with the same frozen encoder share one copy of it, which is kept in `frozen`."""
    content = read_json(file)
    member, key = parse_stored(StoredMember, content, file), json_digest(content["encoder"], 64)
    encoder = frozen.get(key) or _read_encoder(file.parent, member.encoder)
    if encoder.frozen:
        frozen[key] = encoder
    weights = file.with_suffix(".safetensors")
    return restore_network(encoder, member.architecture, hub.read_weights(weights), weights)


def first_encoder(path: Path) -> str:
    """Return the encoder of a model folder's first member, as a recipe's `encoder` names it."""
    file = path / "member-0.json"
    weights = parse_stored(StoredMember, read_json(file), file).encoder.weights
    return str(path / weights) if isinstance(weights, str) else weights.name


def _write_encoder(folder: RunDir, encoder: Encoder) -> str:
    # As save_pretrained would: under the names of the hub's files, which every later release of transformers reads.
    name = f"encoder-{encoder.digest()[:12]}"
    write_tensors(folder.file(f"{name}/model.safetensors"), encoder.state_on_disk(), {"format": "pt"})
    write_text(folder.file(f"{name}/{hub.CONFIG}"), encoder.backbone.config.to_json_string())
    return name


def _read_encoder(path: Path, stored: StoredEncoder) -> Encoder:
    if isinstance(stored.weights, str):
        return read_encoder(path / stored.weights, stored.normalisation, stored.layers).freeze(stored.frozen)
    problems = []
    # The variable's folder may be meant for another model, so the hub is still tried after it.
    for source in filter(None, (os.environ.get(ENCODER_VARIABLE), stored.weights.name)):
        try:
            return restore_encoder(stored.weights, source, stored.normalisation, stored.layers).freeze()
        except SegdepthError as error:
            problems.append(str(error))
    raise SegdepthError(
        f"The model {path.name} needs the encoder {stored.weights.name}. {' '.join(problems)} "
        f"The variable {ENCODER_VARIABLE} can name a folder with that encoder's config.json and weights."
    )


FORMAT = 2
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
    augmentation: FlipsAndScales = FlipsAndScales()
    calibration: Calibration | None
    dataset: str
    classes: tuple[str, ...]
    colours: tuple[tuple[Byte, Byte, Byte], ...]
    depth_range: tuple[float, float | None] | None
    recipe: Record
    frames: SeenFrames

    @model_validator(mode="after")
    def _check_domain(self) -> "StoredModel":
        near, far = self.depth_range or (0, None)
        if not 0 <= near < (math.inf if far is None else far):
            raise ValueError(f"depth_range = {[near, far]} is not [nearest, farthest] in metres, from 0 up")
        if self.colours and len(self.colours) != len(self.classes):
            raise ValueError(f"there are {len(self.classes)} classes but {len(self.colours)} colours")
        fitted = self.calibration or Calibration()
        for part in (fitted.class_sets, fitted.class_trust):
            if part and part.by_class and len(part.by_class) != len(self.classes):
                raise ValueError(f"there are {len(self.classes)} classes but {len(part.by_class)} thresholds by class")
        return self

    @property
    def domain(self) -> Domain:
        depths = self.depth_range and (self.depth_range[0], self.depth_range[1] or math.inf)
        return Domain(self.dataset, self.classes, self.colours, depths)


def open_model(name: str | Path, members: Sequence[Member] = ()) -> Model:
    """Open a model folder, a bundled model by name, or a transformers checkpoint's folder or hub name.

    Args:
        members: Those that a folder was saved from. It needs them if it holds only a wrapped model's calibration.
    """
    return replace(_find_model(name, members), source=str(name))


def read_wrapping(path: Path) -> tuple[StoredModel, Wrapping]:
    """Return what the folder of a wrapped model records."""
    finish_replacement(path)
    if not os.path.isfile(path / MODEL_FILE):  # noqa: PTH113 (any length)
        raise SegdepthError(f"{path} holds no {MODEL_FILE}. Name a folder from Predictor.save or calibrate(out=).")
    stored, reference = _read_stored(path), read_reference(path / "member-0.json")
    if reference is None or reference.checkpoint:
        raise SegdepthError(f"{path} was not saved from a wrapped model. Open it with segdepth.load.")
    return stored, reference.wrapping


def _find_model(name: str | Path, members: Sequence[Member]) -> Model:
    path = Path(name)
    finish_replacement(path)
    if (path / MODEL_FILE).exists():
        return _read_model(path, members)
    if str(name) in bundled_models() and not (path / hub.CONFIG).exists():
        return _read_model(bundled_models()[str(name)])
    # runs/typo reads like a hub name, but beside an existing folder it is a mistyped path.
    if (path / hub.CONFIG).exists() or (hub.is_hub_name(str(name)) and not path.parent.is_dir()):
        return read_checkpoint(str(name))
    if path.is_dir() and any([*path.glob("checkpoint-*.pt"), *path.glob("member-*.json")]):
        raise SegdepthError(f"{name} has no {MODEL_FILE}: its training has not ended. Run the same command again.")
    raise SegdepthError(
        f"The model {name} {'holds no ' + MODEL_FILE if path.exists() else 'does not exist'}. Name a folder from "
        f"{command('train')}, a checkpoint of transformers (folder or hub name), or one of: "
        f"{', '.join(bundled_models())}."
    )


def save_model(model: Model, folder: RunDir) -> None:
    """Write a model, with the weights of our own networks only. Members that an interrupted run wrote are kept."""
    if model.calibration and model.calibrated_weights not in ((), model.weights_digests()):
        raise SegdepthError(f"The weights of {model.name} have changed since it was calibrated. Calibrate it again.")
    for index, member in enumerate(model.members):
        if isinstance(member, WrappedMember):
            write_reference(folder, index, member)
        elif not isinstance(member, Network):
            raise SegdepthError(
                f"{model.name} has a member of the kind {type(member).__name__}, which cannot be stored."
            )
        elif not has_member(folder, index):
            write_member(folder, index, member)
    finish_model(folder, model, model.recipe)


def finish_model(folder: RunDir, model: Model, recipe: Mapping[str, Any]) -> None:
    """Write model.json, which completes a folder whose members have been written."""
    domain, depths = model.domain, model.domain.depth_range
    stored = StoredModel(
        format=FORMAT,
        method=replace(model, recipe=recipe).method,
        members=len(model.members),
        samples=model.samples,
        intake=model.preprocess,
        augmentation=model.augmentation,
        calibration=model.calibration,
        dataset=domain.name,
        classes=domain.classes,
        colours=domain.colours,
        depth_range=depths and (depths[0], None if math.isinf(depths[1]) else depths[1]),
        recipe=dict(recipe),
        frames=model.frames,
    )
    if model.calibration and model.calibration.familiarity:
        assert model.detector is not None
        write_tensors(folder.file(REFERENCE_FILE), vars(model.detector))
    write_json(folder.file(MODEL_FILE), stored.model_dump())


def _read_stored(path: Path) -> StoredModel:
    file = path / MODEL_FILE
    return parse_stored(StoredModel, read_versioned_json(file, FORMAT), file)


def _read_model(path: Path, given: Sequence[Member] = ()) -> Model:
    file, stored = path / MODEL_FILE, _read_stored(path)
    if given and len(given) != stored.members:
        raise SegdepthError(f"{path} was saved for {stored.members} models, not {len(given)}. Give the same ones.")
    members = read_members(path, stored.members, given)
    for index, member in enumerate(members):
        if (member.classes, member.has_depth) != (len(stored.classes), bool(stored.depth_range)):
            raise SegdepthError(f"{file} names other classes or tasks than member-{index}.json. Restore the folder.")
    return Model(
        name=path.resolve().name,
        members=members,
        domain=stored.domain,
        preprocess=stored.intake,
        samples=stored.samples,
        frames=stored.frames,
        calibration=stored.calibration,
        detector=_read_detector(path / REFERENCE_FILE, stored.calibration, members[0]),
        recipe=stored.recipe,
        augmentation=stored.augmentation,
        calibrated_weights=tuple(member.weights_digest() for member in members),
    )


def _read_detector(file: Path, calibration: Calibration | None, first: Member) -> MahalanobisDetector | None:
    if calibration is None or calibration.familiarity is None:
        return None
    tensors = hub.read_weights(file)
    channels = tensors["mean"].numel() if "mean" in tensors else 0
    if isinstance(first, Network):
        channels = first.encoder.channels[0 if calibration.familiarity.features == "first" else -1]
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    fits = shapes == {"mean": (channels,), "whitening": (channels, channels)}
    if not fits or tensors_digest(tensors) != calibration.familiarity.sha256:
        raise SegdepthError(f"{file} does not belong to the {MODEL_FILE} beside it. Restore the folder.")
    if isinstance(first, WrappedMember):
        first.feature_width = channels
    return MahalanobisDetector(**tensors)
