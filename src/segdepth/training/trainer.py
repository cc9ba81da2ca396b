"""The training loop of one member."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from lightning_fabric import Fabric
from torch import Tensor, nn

from segdepth.core.devices import derive_seed, seeded
from segdepth.core.errors import SegdepthError
from segdepth.core.progress import Stopped, stop_requested, task
from segdepth.data.dataset import Split
from segdepth.inference.cache import FeatureCache
from segdepth.inference.engine import Engine
from segdepth.metrics.collection import MetricCollection
from segdepth.metrics.distributed import pool
from segdepth.metrics.settings import Scoring
from segdepth.models.model import Model
from segdepth.models.network import Network, predicting
from segdepth.storage.run_dir import RunDir
from segdepth.training.checkpoint import DivergedError, State, checkpoint_name
from segdepth.training.data import TrainBatch, TrainDataset
from segdepth.training.log import Record, open_log
from segdepth.training.losses import Objective, is_trainable
from segdepth.training.optimizer import learning_rate, make_optimizer

log = logging.getLogger(__name__)

_GPU_LOG_STEPS = 20  # whose rows are written together
_SCORE_TASKS = {"miou": "segmentation", "rmse": "depth", "delta1": "depth"}
_SCORE_FORMATS = {"miou": "mIoU {:.3f}", "rmse": "RMSE {:.3f} m", "delta1": "δ1 {:.3f}"}


def validate(network: Network, frames: Split, dataset: TrainDataset) -> dict[str, float | None]:
    """Score the network as its model will predict. With several processes, each passes its share of the frames."""
    domain, recipe = dataset.domain, dataset.recipe
    engine = Engine([replace(Model.of(network), preprocess=recipe.input, samples=recipe.samples)])
    metrics = MetricCollection(domain, Scoring(scores=tuple(_SCORE_TASKS)))
    cache = FeatureCache(len(frames)) if recipe.augment.views else None
    for example, prediction in engine.predict_each(frames, cache):
        if not all(maps.isfinite().all() for maps in (prediction.entropy, prediction.depth_var) if maps is not None):
            raise DivergedError(f"The prediction for the validation frame {example.id} is not finite.")
        labels = example.labels if domain.classes else None
        depth = example.depth if domain.has_depth else None
        metrics.add(example.id, prediction, labels, depth)
    scores = pool(metrics).compute(check=False).scores
    return {name: (scores[task] or {}).get(name) for name, task in _SCORE_TASKS.items()}


class Step(NamedTuple):
    """An optimiser step that has been queued on the device.

    Attributes:
        number: Counted from 1.
        losses: float32 (terms + 1,): the mean of each term, and the count of predicted depths above 0.
    """

    number: int
    head: int
    rate: float
    losses: Tensor


@dataclass
class Trainer:
    """Trains the objective's network with the dataset's recipe.

    Attributes:
        member: The network's index in its ensemble. It seeds the data order, the augmentation and dropout.
        folder: For the checkpoint and the log. Training resumes from a checkpoint there. Without, nothing is written.
        on_step: Called after each optimiser step.
    """

    fabric: Fabric
    objective: Objective
    dataset: TrainDataset
    validation: Split
    member: int = 0
    folder: RunDir | None = None
    on_step: Callable[[], None] | None = None

    def __post_init__(self) -> None:
        fabric, self.recipe = self.fabric, self.dataset.recipe
        self.seed = derive_seed(self.recipe.seed, self.member)
        self.epoch_steps = self.dataset.epoch_steps
        self.steps = self.recipe.epochs * self.epoch_steps
        self.heads = self.objective.network.architecture.heads
        if self.steps < self.heads and not self.recipe.loss.every_head:
            raise SegdepthError(
                f"heads = {self.heads} take turns, but there are only {self.steps} steps, so some would never "
                "be trained. Raise epochs, or lower batch_size."
            )
        if fabric.world_size > 1 and fabric.device.type == "cuda":
            nn.SyncBatchNorm.convert_sync_batchnorm(self.objective)
        network = self.objective.to(fabric.device).network.train()
        for part in network.children():
            part.train(is_trainable(part))  # the BatchNorm statistics of a frozen part must not move either
        optimizer = make_optimizer(network, self.recipe.optimizer, heads_take_turns=not self.recipe.loss.every_head)
        self.state = State(network, optimizer, fabric.strategy.precision)
        self.checkpoint = checkpoint_name(self.member)
        if self.folder and self.folder.has(self.checkpoint):
            self.state.restore(self.folder.file(self.checkpoint))
            log.info("Resuming member %d after step %d", self.member, self.state.step)
        self.module, self.optimizer = fabric.setup(self.objective, self.state.optimizer)
        self._term_weights = torch.tensor([*self.objective.terms.values()], dtype=torch.float32, device=fabric.device)
        self._warned_of_dead_head = False

    def batches(self) -> Iterator[TrainBatch]:
        """Yield this process's share of each step that is left."""
        rank, processes = self.fabric.global_rank, self.fabric.world_size
        shares = (views[rank::processes] for views in self.dataset.schedule(self.seed, self.state.step))
        return self.dataset.load(shares, self.fabric.device)

    def run(self) -> None:
        """Train to the last step, and leave the network with the weights that the recipe keeps."""
        state = self.state
        description = f"Member {self.member + 1} of {self.recipe.members}" if self.recipe.members > 1 else "Training"
        unlogged: list[Step] = []
        with self._open_log() as record, task(description, self.steps, state.step) as advance:
            for batch in self.batches():
                unlogged.append(self.step(batch))
                if self._logs_now():
                    for step, row in self._rows(unlogged):
                        if record:
                            record(step, row)
                        advance(note=f"loss {row['loss']:.3f}")
                    unlogged.clear()
                    self._save_if_due()
                if self.on_step:
                    self.on_step()
        self._require_finite_weights()
        if state.best:
            state.set_weights(state.best)
        self._require_finite_loss()
        if scores := [form.format(state.kept[name]) for name, form in _SCORE_FORMATS.items() if name in state.kept]:
            frames = f"{len(self.validation)} validation frames"
            log.info("%s keeps epoch %d: %s on %s.", description, state.kept["epoch"], ", ".join(scores), frames)

    def step(self, batch: TrainBatch) -> Step:
        """Take one optimiser step, without waiting for the device."""
        state = self.state
        head, rate = state.step % self.heads, learning_rate(self.recipe.optimizer, state.step, self.steps)
        with seeded(derive_seed(self.seed, state.step, self.fabric.global_rank), self.fabric.device):
            losses = self.backward(batch, head)
        self._update(rate)
        return Step(state.step, head, rate, losses)

    def backward(self, batch: TrainBatch, head: int) -> Tensor:
        """Compute the gradient of the global batch's mean loss, and return the `losses` of a `Step`."""
        fabric, chunks = self.fabric, batch.chunks(self.recipe.accumulate)
        divisors = self._all_reduce(self.objective.divisors(batch)).clamp(min=1e-6)
        # DDP averages the processes' gradients, and they have to be added.
        factors = fabric.world_size * self._term_weights / divisors
        totals = divisors.new_zeros(len(divisors) + 1)
        for chunk in chunks:
            with fabric.no_backward_sync(self.module, enabled=fabric.world_size > 1 and chunk is not chunks[-1]):
                sums = self._forward(chunk, head)
                fabric.backward((sums[:-1] * factors).sum())
            totals += sums.detach()
        return self._all_reduce(totals) / torch.cat([divisors, divisors.new_ones(1)])

    def _logs_now(self) -> bool:
        """Return whether to fetch the losses, which makes the host wait for a GPU. All processes agree on it."""
        state = self.state
        if self.fabric.device.type == "cpu" or state.step % _GPU_LOG_STEPS == 0 or self._validates_at(state.step):
            return True
        return self.fabric.world_size == 1 and (stop_requested() or state.is_due())

    def _validates_at(self, step: int) -> bool:
        return step % (self.epoch_steps * self.recipe.validate_every) == 0 or step == self.steps

    def _rows(self, steps: Sequence[Step]) -> Iterator[tuple[int, dict[str, float | None]]]:
        """Yield each step's number and its row of the log. The last one validates, if that is due."""
        weights, fetched = self.objective.terms, torch.stack([step.losses for step in steps]).tolist()
        for step, (*values, positive_depths) in zip(steps, fetched, strict=True):
            if self.state.network.depth_heads and not positive_depths:
                self._warn_of_dead_head(step)
            losses = {name: value for name, value in zip(weights, values, strict=True) if weights[name]}
            loss = sum(weights[name] * value for name, value in losses.items())
            if not math.isfinite(loss):
                raise DivergedError(f"The loss of member {self.member} is {loss} at step {step.number}.")
            epoch = (step.number - 1) // self.epoch_steps + 1
            row = {"epoch": epoch, "head": step.head, "learning_rate": step.rate, "loss": loss, **losses}
            if self.validation and self._validates_at(step.number):
                row |= self._validate()
            yield step.number, row

    def _warn_of_dead_head(self, step: Step) -> None:
        if not self._warned_of_dead_head:
            self._warned_of_dead_head = True
            log.warning(
                "Depth head %d of member %d predicts 0 for every pixel at step %d: its ReLU is dead, and may never "
                "learn again. Lower optimizer.learning_rate, or set optimizer.clip.",
                step.head,
                self.member,
                step.number,
            )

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

    def _open_log(self) -> AbstractContextManager[Record | None]:
        if not self.folder or not self.fabric.is_global_zero:
            return nullcontext()
        return open_log(self.folder, self.member, self.state.step, self.objective.terms, self.recipe.tensorboard)

    def _save_if_due(self) -> None:
        """Write a checkpoint if one is due. If a stop was requested, write one and stop."""
        if not self.folder:
            return
        fabric, state, stop = self.fabric, self.state, stop_requested()
        if fabric.world_size > 1:  # the request may reach the processes in different steps
            stop = bool(self._all_reduce(torch.tensor(float(stop), device=fabric.device)))
        if fabric.is_global_zero and (stop or state.is_due()):
            self._require_finite_weights()
            state.save(self.folder.file(self.checkpoint))
        if stop:
            fabric.barrier()  # the first process to end would kill the one that is saving
            raise Stopped(f"Training was saved and stopped after step {state.step} of {self.steps}.")

    def _validate(self) -> dict[str, float | None]:
        state, fabric = self.state, self.fabric
        self._require_finite_weights()
        frames = self.validation[fabric.global_rank :: fabric.world_size]
        scores = validate(state.network, frames, self.dataset)
        score = sum(scores.get(name) or 0 for name in ("miou", "delta1"))
        if is_best := self.recipe.keep == "best" and score > state.best_score:
            state.best_score, state.best = score, state.weights()
        if is_best or self.recipe.keep == "last":
            state.kept = {name: value for name, value in scores.items() if value is not None}
            state.kept["epoch"] = state.step // self.epoch_steps
        return scores

    def _require_finite_weights(self) -> None:
        if not self.state.is_finite():
            raise DivergedError(f"A weight of member {self.member} is not finite after step {self.state.step}.")

    @torch.no_grad()
    def _require_finite_loss(self) -> None:
        """Run one more forward pass, since the last step can leave weights that are finite but too large."""
        batch = next(self.dataset.load([[self.dataset.fixed_view(0, 0)]], self.fabric.device))
        with predicting(self.objective), self.fabric.autocast():
            if not self.objective(batch, 0).isfinite().all():
                raise DivergedError(f"The loss of member {self.member} is not finite after its last step.")

    def _all_reduce(self, values: Tensor) -> Tensor:
        """Return the sum over the processes."""
        if self.fabric.world_size > 1:
            torch.distributed.all_reduce(values)
        return values
