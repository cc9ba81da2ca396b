"""Joining several models into one deep ensemble."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from segdepth.core.calibration import Calibration
from segdepth.core.config import differences
from segdepth.core.domain import Domain, class_mismatch
from segdepth.core.errors import SegdepthError, argument
from segdepth.models.encoder import Encoder
from segdepth.models.model import Model, SeenFrames
from segdepth.models.network import Network

log = logging.getLogger(__name__)


def join(models: Sequence[Model], samples: int | None = None) -> Model:
    """Return one uncalibrated model with all their members, which has seen the frames that any of them has."""
    first = replace(models[0], calibration=None, detector=None)
    if len(models) == 1:
        return first
    domain = joint_domain(models)
    if other := next((model for model in models if _input_settings(model) != _input_settings(first)), None):
        changes = "; ".join(differences(_input_settings(first), _input_settings(other)))
        raise SegdepthError(
            f"{first.name} and {other.name} take an image in different ways ({changes}), and a model folder holds "
            f"only one. Give them the same with {argument('size')}, {argument('flips')} or {argument('scales')}, or "
            "join models with the same [input]."
        )
    draws = {model.samples for model in models if model.is_stochastic}
    if len(draws) > 1 and samples is None:
        raise SegdepthError(
            f"These models draw {sorted(draws)} samples, and a model folder holds one. Pass {argument('samples')}."
        )
    share_frozen_encoders(models)
    name, members = " + ".join(model.name for model in models), sum((model.members for model in models), ())
    frames, recipe = _joint_frames([model.frames for model in models]), [dict(model.recipe) for model in models]
    return replace(
        first,
        name=name,
        members=members,
        domain=domain,
        samples=max(draws or [first.samples]),
        frames=frames,
        recipe={"joined": recipe},
        source="",
    )


def _input_settings(model: Model) -> dict[str, object]:
    return model.preprocess.model_dump() | model.augmentation.model_dump()


def _joint_frames(records: Sequence[SeenFrames]) -> SeenFrames:
    parts: dict[str, dict[str, str]] = {"train": {}, "validation": {}, "calibration": {}}
    for number, record in enumerate(records):
        for part, joint in parts.items():
            for id, digest in getattr(record, part).items():
                # Two datasets may give one id to different frames, and neither may be forgotten.
                joint[id if joint.get(id, digest) == digest else f"{id} (model {number})"] = digest
    return SeenFrames(**parts, inherited=tuple(sorted({digest for record in records for digest in record.inherited})))


def joint_domain(models: Sequence[Model]) -> Domain:
    """Return the domain that the models share, and refuse models that predict different things."""
    first = models[0]
    domain = first.domain
    for model in models[1:]:
        if (len(model.domain.classes), model.domain.has_depth) != (len(domain.classes), domain.has_depth):
            raise SegdepthError(
                f"{first.name} predicts {domain.tasks}, but {model.name} predicts {model.domain.tasks}. "
                "The members of an ensemble must predict the same."
            )
        if model.depth_kind != first.depth_kind:
            raise SegdepthError(
                f"{first.name} predicts {first.depth_kind} depth, but {model.name} predicts {model.depth_kind} depth. "
                "The members of an ensemble must predict the same."
            )
        if mismatch := class_mismatch(domain, first.name, model.domain, model.name):
            raise SegdepthError(f"{mismatch}. The members of an ensemble must have the same classes in one order.")
        if domain.depth_range and (other := model.domain.depth_range):
            domain = replace(
                domain, depth_range=(min(domain.depth_range[0], other[0]), max(domain.depth_range[1], other[1]))
            )
    return domain


def joint_calibration(models: Sequence[Model]) -> Calibration | None:
    """Return a single model's calibration. An ensemble of several has none until it is calibrated as a whole."""
    if len(models) == 1:
        return models[0].calibration
    if calibrated := [model.name for model in models if model.calibration]:
        log.warning("The calibration of %s is dropped: it was not fitted for this ensemble.", ", ".join(calibrated))
    return None


def share_frozen_encoders(models: Sequence[Model]) -> None:
    """Give members with equal frozen encoders the same one, which then runs once for all of them."""
    networks = (member for model in models for member in model.members if isinstance(member, Network))
    members = [network for network in networks if network.encoder.frozen]
    digests = {encoder: encoder.digest() for encoder in {member.encoder for member in members}}
    kept: dict[str, Encoder] = {}
    for member in members:
        member.encoder = kept.setdefault(digests[member.encoder], member.encoder)


def warn_of_identical_members(models: Sequence[Model]) -> None:
    members = [member for model in models for member in model.members]
    distinct = len({member.digest() for member in members}) if len(members) > 1 else 1
    if distinct < len(members):
        log.warning(
            "Only %d of the %d members differ. Identical members never disagree, so the epistemic uncertainty "
            "is too low. Train each with its own seed.",
            distinct,
            len(members),
        )
