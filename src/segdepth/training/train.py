"""From a recipe and a dataset to a model folder."""

import logging
import time
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from lightning_fabric import Fabric

from segdepth.calibration.calibrate import calibrated, held_out
from segdepth.core.devices import choose_device
from segdepth.core.domain import Domain
from segdepth.core.errors import SegdepthError
from segdepth.core.progress import track
from segdepth.data.check import open_split
from segdepth.data.dataset import Split
from segdepth.inference.cache import FeatureCache, stop_filling
from segdepth.models.encoder import Encoder
from segdepth.models.folder import MODEL_FILE, finish_model, has_member, read_members, write_member
from segdepth.models.model import Model
from segdepth.models.network import Network
from segdepth.models.preprocess import to_pixels
from segdepth.storage.run_dir import RunDir, open_run_dir, require_apart
from segdepth.training.checkpoint import DivergedError, checkpoint_name
from segdepth.training.data import TrainDataset
from segdepth.training.distributed import launch, make_fabric
from segdepth.training.holdout import DatasetStats, Parts, dataset_stats, divide, warn_of_few_frames, without_fold
from segdepth.training.log import require_tensorboard
from segdepth.training.losses import Objective, class_weights
from segdepth.training.model_factory import ModelFactory
from segdepth.training.recipe import Recipe, trained_domain
from segdepth.training.trainer import Trainer

log = logging.getLogger(__name__)

_RESCUE_SECONDS = 60


def train(
    recipe: Recipe,
    data: Path | Split,
    out: Path,
    *,
    split: str = "train",
    device: str = "auto",
    overwrite: bool = False,
) -> None:
    """On a dataset's `split`, or on the frames given. Resumes what `out` holds; a finished model stays."""
    target = choose_device(device)
    fabric = make_fabric(recipe, target)
    if recipe.tensorboard:
        require_tensorboard()
    require_apart(out, [recipe.init, recipe.encoder])
    frames = data if isinstance(data, Split) else open_split(data, split)
    domain, parts = trained_domain(recipe, frames.domain), divide(frames, recipe.holdout)
    start = ModelFactory(recipe, domain)
    found = dataset_stats(parts, domain)
    weights = class_weights(recipe.loss, found.class_pixels)

    settings = recipe.fingerprint() | {"the data's digest": found.digest, "the first weights' digest": start.digest()}
    with open_run_dir(out, "train", settings, overwrite=overwrite) as folder:
        if folder.has(MODEL_FILE):
            log.info("%s already holds this model.", out)
            return
        warn_of_few_frames(recipe, parts)
        run = Run(recipe.fitted_to(found.usual_size), domain, parts, start, found, weights, folder)
        launch(fabric, recipe.devices, run.train_members)
        run.finish(target)


@dataclass(frozen=True)
class Run:
    recipe: Recipe
    domain: Domain
    parts: Parts
    start: ModelFactory
    dataset_stats: DatasetStats
    class_weights: torch.Tensor
    folder: RunDir

    def train_members(self, fabric: Fabric) -> None:
        cached: set[Encoder] = set()
        for member in range(self.recipe.members):
            if has_member(self.folder, member):
                continue
            network = self.start.network(member, self.dataset_stats.mean_depth).to(fabric.device)
            views = TrainDataset(self.parts.train, self.domain, self.recipe, network.encoder.multiple)
            cache = None
            if count := self.recipe.augment.views * len(views.split):
                cache = FeatureCache(count, torch.float16, required=True)
                if network.encoder not in cached:
                    _fill(cache, network.encoder, views, fabric)
                    cached.add(network.encoder)
            views = replace(views, split=without_fold(views.split, self.recipe.folds, member))
            objective = Objective(network, self.recipe.loss, self.class_weights, cache)
            self._train(Trainer(fabric, objective, views, self.parts.validation, self.folder, member))

    def finish(self, device: torch.device) -> None:
        for index in range(self.recipe.members):  # a kill may have come between a member's last file and this
            self._remove_checkpoint(index)
        # Read back, so that the calibration is fitted to the very weights that were stored.
        model = self._model(read_members(self.folder.path, self.recipe.members))
        if self.recipe.calibrate:
            for member in model.members:
                member.to(device)
            model = self._calibrate(model)
        finish_model(self.folder, model, self.recipe.model_dump(mode="json"))

    def _train(self, training: Trainer) -> None:
        writes, folder = training.fabric.is_global_zero, self.folder
        try:
            training.run()
        except DivergedError as error:
            if not writes:
                time.sleep(_RESCUE_SECONDS)  # if the first process has diverged too, it ends the run before then
            remedy = 'Lower optimizer.learning_rate, set optimizer.clip, or choose precision = "float32".'
            raise SegdepthError(
                " ".join([str(error), *([self._rescue(training)] if writes else []), remedy])
            ) from error
        if writes:
            write_member(folder, training.member, training.state.network)
            self._remove_checkpoint(training.member)

    def _remove_checkpoint(self, member: int) -> None:
        if self.folder.has(name := checkpoint_name(member)):
            self.folder.file(name).unlink()

    def _rescue(self, training: Trainer) -> str:
        if not self.folder.has(training.checkpoint):
            return "That is before its first checkpoint."
        state, rescued = training.state, self.folder.inside("last-good")
        state.restore(self.folder.file(training.checkpoint))
        write_member(rescued, 0, state.network)
        finish_model(rescued, self._model((state.network,)), self.recipe.model_dump(mode="json"))
        return f"The checkpoint of step {state.step} is kept, and {rescued.path} holds it as a model for `init`."

    def _model(self, members: tuple[Network, ...]) -> Model:
        frames = self.dataset_stats.frames.model_copy(update={"inherited": self.start.inherited_frames()})
        return Model(self.folder.path.name, members, self.domain, self.recipe.input, self.recipe.samples, frames)

    def _calibrate(self, model: Model) -> Model:
        frames = held_out(model, self.parts.calibration, refuse=False).frames
        return calibrated(model, frames, self.parts.train, self.recipe.calibration)


@torch.no_grad()
def _fill(cache: FeatureCache, encoder: Encoder, views: TrainDataset, fabric: Fabric) -> None:
    """Training would fill the cache as it goes, but then its time left would mean nothing."""
    frames = range(fabric.global_rank, len(views.split), fabric.world_size)
    picks = [[views.fixed(frame, number)] for frame in frames for number in range(views.recipe.augment.views)]
    with fabric.autocast():
        for batch in track(views.load(picks, fabric.device), "Caching features", len(picks)):
            cache.features(encoder, to_pixels(batch.images))
            stop_filling(cache.has_grown)
