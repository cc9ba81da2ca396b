"""The training loop of one member."""

import logging
import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from lightning_fabric import Fabric
from torch import Tensor, nn

from segdepth.core.devices import derive_seed, seeded
from segdepth.core.errors import SegdepthError
from segdepth.core.example import VOID
from segdepth.core.progress import Stopped, stop_requested, task
from segdepth.data.dataset import Split
from segdepth.inference.cache import FeatureCache
from segdepth.inference.predictor import Predictor, predict_batch
from segdepth.metrics.scorer import Scorer
from segdepth.models.model import Model
from segdepth.models.network import Network, predicting
from segdepth.storage.run_dir import RunDir
from segdepth.training.checkpoint import DivergedError, State, checkpoint_name
from segdepth.training.data import TrainBatch, TrainDataset
from segdepth.training.log import Record, open_log
from segdepth.training.losses import Objective
from segdepth.training.optimizer import learning_rate, make_optimizer

_SCORES = {"miou": "segmentation", "rmse": "depth", "delta1": "depth"}


def validate(network: Network, frames: Split, views: TrainDataset) -> dict[str, float | None]:
    """The network is used as its model will be. With several processes, each passes its share of the frames."""
    domain, recipe = views.domain, views.recipe
    predictor = Predictor(Model("", (network,), domain, recipe.input, recipe.samples))
    scorer = Scorer(
        classes=len(domain.classes) or None, depth_range=domain.depth_range, void=VOID, scores=list(_SCORES)
    )
    cache = FeatureCache(len(frames)) if recipe.augment.views else None
    for scene in frames:
        prediction = predict_batch(predictor, scene.image[None], cache)
        if not all(maps.isfinite().all() for maps in (prediction.entropy, prediction.depth_var) if maps is not None):
            raise DivergedError(f"The prediction for the validation frame {scene.id} is not finite.")
        given: dict[str, Any] = {}
        if domain.classes and scene.labels is not None:
            given |= {"probs": prediction.probs, "labels": scene.labels[None]}
        if domain.has_depth and scene.depth is not None:
            given |= {"depth": prediction.depth, "true_depth": scene.depth[None]}
        if given:
            scorer.update(**given, ids=[scene.id])
    scores = scorer.compute()
    return {name: (scores[task] or {}).get(name) for name, task in _SCORES.items()}


log = logging.getLogger(__name__)

_SCORE_FORMS = {"miou": "mIoU {:.3f}", "rmse": "RMSE {:.3f} m", "delta1": "δ1 {:.3f}"}


@dataclass
class Trainer:
    fabric: Fabric
    objective: Objective
    views: TrainDataset
    validation: Split
    folder: RunDir
    member: int

    def __post_init__(self) -> None:
        fabric, self.recipe = self.fabric, self.views.recipe
        if fabric.world_size > 1 and fabric.device.type == "cuda":
            nn.SyncBatchNorm.convert_sync_batchnorm(self.objective)
        network = self.objective.to(fabric.device).network.train()
        self.state = State(network, make_optimizer(network, self.recipe.optimizer), fabric.strategy.precision)
        self.checkpoint = checkpoint_name(self.member)
        if self.folder.has(self.checkpoint):
            self.state.restore(self.folder.file(self.checkpoint))
            log.info("Resuming member %d after step %d", self.member, self.state.step)
        self.module, self.optimizer = fabric.setup(self.objective, self.state.optimizer)
        self.seed = derive_seed(self.recipe.seed, self.member)
        self.epoch_steps = self.views.epoch_steps
        self.steps = self.recipe.epochs * self.epoch_steps
        self.warned = False
        if self.steps < self.recipe.heads:
            raise SegdepthError(
                f"heads = {self.recipe.heads} take turns, but there are only {self.steps} steps, so some would never "
                "be trained. Raise epochs, or lower batch_size."
            )

    def batches(self) -> Iterator[TrainBatch]:
        """This process's share of each step that is left."""
        rank, processes = self.fabric.global_rank, self.fabric.world_size
        shares = (picks[rank::processes] for picks in self.views.schedule(self.seed, self.state.step))
        return self.views.load(shares, self.fabric.device)

    def run(self) -> None:
        """Leaves the network with the weights that the recipe keeps."""
        fabric, state = self.fabric, self.state
        description = f"Member {self.member + 1} of {self.recipe.members}" if self.recipe.members > 1 else "Training"
        writes = fabric.is_global_zero
        records = open_log(self.folder, self.member, state.step, self.objective.terms, self.recipe.tensorboard)
        with records if writes else nullcontext() as record, task(description, self.steps, state.step) as advance:
            for batch in self.batches():
                advance(note=f"loss {self._advance(batch, record):.3f}")
                stops = self._stops()
                if writes and (stops or state.is_due()):
                    self._require_finite()
                    state.save(self.folder.file(self.checkpoint))
                if stops:
                    fabric.barrier()  # the first process to end takes the others with it
                    raise Stopped(f"Training was saved and stopped after step {state.step} of {self.steps}.")
        self._require_finite()
        if state.best:
            state.set_weights(state.best)
        self._require_answers()
        if scores := [form.format(state.kept[name]) for name, form in _SCORE_FORMS.items() if name in state.kept]:
            on = f"on {len(self.validation)} validation frames"
            log.info("%s keeps epoch %d: %s %s.", description, state.kept["epoch"], ", ".join(scores), on)

    def _stops(self) -> bool:
        """Alike in all processes, though the request may reach them in different steps."""
        if self.fabric.world_size == 1:
            return stop_requested()
        return bool(self._total(torch.tensor(float(stop_requested()), device=self.fabric.device)))

    def _advance(self, batch: TrainBatch, record: Record | None) -> float:
        state, recipe = self.state, self.recipe
        epoch, head = state.step // self.epoch_steps, state.step % recipe.heads
        rate = learning_rate(recipe.optimizer, state.step, self.steps)
        with seeded(derive_seed(self.seed, state.step, self.fabric.global_rank), self.fabric.device):
            losses = self._backward(batch, head)
        loss = sum(self.objective.terms[name] * value for name, value in losses.items())
        if not math.isfinite(loss):
            raise DivergedError(f"The loss of member {self.member} is {loss} at step {state.step + 1}.")
        self._update(rate)
        values: dict[str, float | None] = {"epoch": epoch + 1, "head": head, "learning_rate": rate, "loss": loss}
        values |= losses
        if self.validation and (
            state.step % (self.epoch_steps * recipe.validate_every) == 0 or state.step == self.steps
        ):
            values |= self._validate()
        if record:
            record(state.step, values)
        return loss

    def _backward(self, batch: TrainBatch, head: int) -> dict[str, float]:
        """The gradient of the global batch's mean losses, however that batch is cut up. Returns those that count."""
        fabric, terms, chunks = self.fabric, self.objective.terms, batch.chunks(self.recipe.accumulate)
        divisors = self._total(self.objective.divisors(batch)).clamp(min=1e-6)
        # DDP averages the processes' gradients, and they have to be added.
        factors = fabric.world_size * divisors.new_tensor(list(terms.values())) / divisors
        totals = divisors.new_zeros(len(terms) + 1)
        for chunk in chunks:
            with fabric.no_backward_sync(self.module, enabled=fabric.world_size > 1 and chunk is not chunks[-1]):
                sums = self._forward(chunk, head)
                fabric.backward((sums[:-1] * factors).sum())
            totals += sums.detach()
        *losses, alive = (self._total(totals) / torch.cat([divisors, divisors.new_ones(1)])).tolist()
        if self.state.network.depth_heads and not alive and not self.warned:
            self.warned = True
            log.warning(
                "Depth head %d of member %d answers 0 for every pixel at step %d: its ReLU is dead, and may never "
                "learn again. Lower optimizer.learning_rate, or set optimizer.clip.",
                *(head, self.member, self.state.step + 1),
            )
        return {name: loss for name, loss in zip(terms, losses, strict=True) if terms[name]}

    def _forward(self, chunk: TrainBatch, head: int) -> Tensor:
        try:
            return self.module(chunk, head)
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
            raise SegdepthError(
                f"BatchNorm cannot train on one crop of {list(self.recipe.crop)} pixels at a time. "
                "Raise batch_size or augment.crop, or lower accumulate."
            ) from error

    def _update(self, rate: float) -> None:
        for group in self.state.optimizer.param_groups:
            group["lr"] = rate * group["factor"]
        if clip := self.recipe.optimizer.clip:
            self.fabric.clip_gradients(self.module, self.optimizer, max_norm=clip, error_if_nonfinite=False)
        self.optimizer.step()
        # Without a gradient, not even a zero one, AdamW leaves an idle head alone: no decay and no momentum.
        self.optimizer.zero_grad(set_to_none=True)
        self.state.step += 1

    def _validate(self) -> dict[str, float | None]:
        state, fabric = self.state, self.fabric
        self._require_finite()
        frames = self.validation[fabric.global_rank :: fabric.world_size]
        scores = validate(state.network, frames, self.views)
        score = sum(scores.get(name) or 0 for name in ("miou", "delta1"))
        if is_best := self.recipe.keep == "best" and score > state.best_score:
            state.best_score, state.best = score, state.weights()
        if is_best or self.recipe.keep == "last":
            state.kept = {name: value for name, value in scores.items() if value is not None}
            state.kept["epoch"] = state.step // self.epoch_steps
        return scores

    def _require_finite(self) -> None:
        if not self.state.is_finite():
            raise DivergedError(f"A weight of member {self.member} is not finite after step {self.state.step}.")

    @torch.no_grad()
    def _require_answers(self) -> None:
        """Weights can be finite and still too large, which only a further pass shows."""
        batch = next(self.views.load([[self.views.fixed(0, 0)]], self.fabric.device))
        with predicting(self.objective), self.fabric.autocast():
            if not self.objective(batch, 0).isfinite().all():
                raise DivergedError(f"The loss of member {self.member} is not finite after its last step.")

    def _total(self, values: Tensor) -> Tensor:
        """The sum over the processes."""
        if self.fabric.world_size > 1:
            torch.distributed.all_reduce(values)
        return values
