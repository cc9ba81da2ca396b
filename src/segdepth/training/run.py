"""A training run, as `train` and `distill` share it: it trains each member, calibrates, and stores the model."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from lightning_fabric import Fabric

from segdepth.calibration.calibrate import HeldOut, calibrate_model, merge_records, task_calibration
from segdepth.calibration.conformal import frames_needed_for
from segdepth.core.domain import Domain
from segdepth.core.errors import SegdepthError, argument
from segdepth.core.progress import track
from segdepth.inference.cache import FeatureCache, stop_filling, uses_feature_cache
from segdepth.models.encoder import Encoder
from segdepth.models.folder import (
    MODEL_FILE,
    finish_model,
    has_member,
    open_model,
    read_members,
    save_model,
    write_member,
)
from segdepth.models.member import Member
from segdepth.models.model import Model, SeenFrames, frame_uses
from segdepth.models.network import Network
from segdepth.models.preprocess import to_pixels
from segdepth.storage.fingerprint import json_digest
from segdepth.storage.run_dir import RunDir, check_run_dir, open_run_dir, require_apart
from segdepth.training.checkpoint import DivergedError, checkpoint_name
from segdepth.training.data import TrainDataset
from segdepth.training.distributed import exact_precision, launch, make_fabric
from segdepth.training.holdout import Parts, without_fold
from segdepth.training.log import require_tensorboard
from segdepth.training.losses import Objective
from segdepth.training.model_factory import ModelFactory
from segdepth.training.recipe import Recipe
from segdepth.training.stats import DatasetStats, FrameStats
from segdepth.training.trainer import Trainer

log = logging.getLogger(__name__)

ALWAYS_ALLOWED_BATCH = 64  # several crops of each frame are a fair way to train on a few large images
_RESCUE_SECONDS = 60


def prepare(recipe: Recipe, device: torch.device, out: Path | None) -> Fabric:
    """Return Fabric for the recipe, after the checks that need no data."""
    if out:
        require_apart(out, [recipe.init, recipe.encoder])
    elif recipe.devices > 1 or recipe.tensorboard:
        key = "tensorboard" if recipe.tensorboard else "devices"
        raise SegdepthError(f"{key} = {getattr(recipe, key)} needs a folder to write to. Pass {argument('out')}.")
    if recipe.tensorboard:
        require_tensorboard()
    return make_fabric(recipe, device)


def focal_range(recipe: Recipe, domain: Domain, stats: DatasetStats) -> tuple[float, float] | None:
    """Return the focal lengths that a run trains on, in pixels at the working size, or None if it uses no camera."""
    if recipe.augment.zoom == 1 or recipe.input.size is None or not (domain.has_depth and stats.relative_focals):
        return None
    root_area = math.sqrt(math.prod(recipe.input.size))
    return root_area * min(stats.relative_focals), root_area * max(stats.relative_focals) * recipe.augment.zoom


def camera_settings(recipe: Recipe, frames: Mapping[str, FrameStats]) -> dict[str, str]:
    """Return what the frames' cameras add to the settings of a run: nothing, if the run does not use them."""
    focals = [round(frame.relative_focal, 5) for frame in frames.values() if frame.depth_pixels]
    return {"the cameras' digest": json_digest(focals)} if recipe.augment.zoom > 1 and any(focals) else {}


def holds_model(out: Path, command: str, settings: Mapping[str, Any]) -> bool:
    """Return whether `out` has the finished model of this command and these settings, and say so if it has."""
    if not (out / MODEL_FILE).exists():
        return False
    try:
        check_run_dir(out, command, settings)
    except SegdepthError:
        return False
    log.info("%s already holds this model.", out)
    return True


@dataclass(frozen=True)
class Run:
    """Everything that is decided before the first step. It is pickled for the processes of DDP.

    Attributes:
        domain: With the tasks that are trained. The factory's is the model's, and may have one more.
        folder: For the checkpoints, the log and the model. Without, nothing is written.
    """

    recipe: Recipe
    domain: Domain
    parts: Parts
    factory: ModelFactory
    stats: DatasetStats
    class_weights: torch.Tensor
    folder: RunDir | None = field(default=None, kw_only=True)
    on_step: Callable[[], None] | None = field(default=None, kw_only=True)
    _cached_encoders: set[Encoder] = field(default_factory=set, kw_only=True)

    def execute(
        self, fabric: Fabric, out: Path | None, command: str, settings: Mapping[str, Any], overwrite: bool
    ) -> Model:
        """Train and return the model. With `out`, resume the work that has these `settings`, and store the model."""
        self._check_parts()
        if out is None:
            networks = [self._train_member(fabric, member).cpu() for member in range(self.recipe.members)]
            return self._finish(tuple(networks), fabric.device)
        with open_run_dir(out, command, settings, overwrite=overwrite) as folder:
            if folder.has(MODEL_FILE):
                log.info("%s already holds this model.", out)
            else:
                replace(self, folder=folder)._train_into(folder, fabric)
        return open_model(out)

    def initial_network(self, member: int) -> Network:
        """Return the network that a member starts from."""
        return self.factory.network(
            member, self.stats.mean_depth or 1, focal_range(self.recipe, self.domain, self.stats)
        )

    def make_trainer(self, fabric: Fabric, member: int) -> Trainer:
        """Return the trainer of one member, with the feature cache filled."""
        recipe = self.recipe
        network = self.initial_network(member).to(fabric.device)
        dataset = TrainDataset(
            self.parts.train, self.domain, recipe, network.encoder.multiple, focal_range=network.focal_range
        )
        cache = None
        if recipe.augment.views:
            cache = FeatureCache(recipe.augment.views * len(dataset.split), torch.float16, required=True)
            if network.encoder not in self._cached_encoders:
                _fill_cache(cache, network.encoder, dataset, fabric)
                self._cached_encoders.add(network.encoder)
        dataset = replace(dataset, split=without_fold(dataset.split, recipe.folds, member))
        objective = Objective(network, recipe.loss, self.class_weights, cache)
        return Trainer(fabric, objective, dataset, self.parts.validation, member, self.folder, self.on_step)

    def seen_frames(self) -> SeenFrames:
        """Return the frames that the model has seen, including those of the model that it is fine-tuned from."""
        uses = frame_uses([self.factory.parent.frames]) if self.factory.parent else {}
        inherited = sorted(digest for digest, use in uses.items() if use != "calibration")
        return self.stats.frames.model_copy(update={"inherited": tuple(inherited)})

    def _check_parts(self) -> None:
        recipe, (train, validation, calibration) = self.recipe, map(len, self.parts)
        if recipe.batch_size > (limit := max(train, ALWAYS_ALLOWED_BATCH)):
            raise SegdepthError(
                f"batch_size = {recipe.batch_size}, but there are {train} frames to train on, "
                f"so the limit is {limit}. Lower batch_size."
            )
        log.info("Frames: %d for training, %d for validation, %d for calibration.", train, validation, calibration)
        if recipe.augment.zoom > 1 and self.domain.has_depth and not self.stats.relative_focals:
            log.info(
                "The frames have no camera, so the model's metres hold for their lens only. For other lenses too, "
                "give the dataset's camera."
            )
        frames = self.seen_frames()
        inherited = set(frames.inherited)
        if seen := sum(digest in inherited for digest in frames.validation.values()):
            log.warning("The earlier model has seen %d validation frames, so the scores in the log are too good.", seen)
        usable, needed = len(set(frames.calibration.values()) - inherited), max(frames_needed_for(recipe.calibration))
        if recipe.calibrate and usable < needed:
            log.warning(
                "The targets under [calibration] need %d held-out frames, and there are %d, so not all can be met. "
                "Raise holdout.calibration, with more frames if need be, or calibrate later on another split.",
                needed,
                usable,
            )

    def _train_into(self, folder: RunDir, fabric: Fabric) -> None:
        launch(fabric, self.recipe.devices, self._store_members)
        for member in range(self.recipe.members):  # a kill may have come just after a member was stored
            _remove_checkpoint(folder, member)
        # The members are read back, so that the calibration is fitted to exactly the weights that were stored.
        model = self._finish(read_members(folder.path, self.recipe.members), fabric.device)
        finish_model(folder, model, model.recipe)

    def _store_members(self, fabric: Fabric) -> None:
        assert self.folder is not None
        for member in range(self.recipe.members):
            if not has_member(self.folder, member):
                network = self._train_member(fabric, member)
                if fabric.is_global_zero:
                    write_member(self.folder, member, network)
                    _remove_checkpoint(self.folder, member)

    def _train_member(self, fabric: Fabric, member: int) -> Network:
        with exact_precision(self.recipe.precision, fabric.device):
            trainer = self.make_trainer(fabric, member)
            try:
                trainer.run()
            except DivergedError as error:
                remedy = 'Lower optimizer.learning_rate, set optimizer.clip, or choose precision = "float32".'
                raise SegdepthError(" ".join(filter(None, [str(error), self._rescue(trainer), remedy]))) from error
        return trainer.state.network.eval()

    def _rescue(self, trainer: Trainer) -> str:
        """Store the last checkpoint of a diverged member as a model, and return a sentence that says so."""
        if not self.folder:
            return ""
        if not trainer.fabric.is_global_zero:
            time.sleep(_RESCUE_SECONDS)  # if the first process has diverged too, it ends the run before then
            return ""
        if not self.folder.has(trainer.checkpoint):
            return "That is before its first checkpoint."
        state, rescued = trainer.state, self.folder.inside("last-good")
        state.restore(self.folder.file(trainer.checkpoint))
        save_model(self._model((state.network,)), rescued)
        return f"The checkpoint of step {state.step} is kept, and {rescued.path} holds it as a model for `init`."

    def _model(self, networks: tuple[Member, ...]) -> Model:
        """Wrap trained networks as an uncalibrated `Model`, with the recipe and the frames that they have seen."""
        recipe, frames = self.recipe, self.seen_frames()
        record = recipe.model_dump(mode="json")
        return Model("model", networks, self.factory.domain, recipe.input, recipe.samples, frames, recipe=record)

    def _finish(self, networks: tuple[Member, ...], device: torch.device) -> Model:
        """Return the model, with the calibration of a kept task and the one that the recipe asks for."""
        model, parent, kept_task = self._model(networks), self.factory.parent, self.factory.kept_task
        frames = model.frames
        if parent and parent.calibration and kept_task:
            calibration = task_calibration(parent.calibration, kept_task)
            model = replace(model, calibration=calibration, detector=parent.detector)
            record = merge_records(frames.calibration, parent.frames.calibration)
            frames = frames.model_copy(update={"calibration": record})
        if self.recipe.calibrate and self.parts.calibration:
            for network in networks:
                network.to(device)
            held = HeldOut.of(model, self.parts.calibration)
            model = calibrate_model(model, held, self.parts.train, self.recipe.calibration)
        return replace(model, frames=frames)


def _remove_checkpoint(folder: RunDir, member: int) -> None:
    if folder.has(name := checkpoint_name(member)):
        folder.file(name).unlink()


@torch.no_grad()
def _fill_cache(cache: FeatureCache, encoder: Encoder, dataset: TrainDataset, fabric: Fabric) -> None:
    """Encode every fixed view before the first step, so that the time estimate of the training is right."""
    if not uses_feature_cache(fabric.device):
        return
    frames = range(fabric.global_rank, len(dataset.split), fabric.world_size)
    views = [[dataset.fixed_view(frame, number)] for frame in frames for number in range(dataset.recipe.augment.views)]
    with fabric.autocast():
        for batch in track(dataset.load(views, fabric.device), "Caching features", len(views)):
            cache.features(encoder, to_pixels(batch.images))
            stop_filling(cache.has_grown)
