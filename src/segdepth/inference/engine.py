"""The engine behind `Predictor`, which calibration, evaluation, export and studies also work with."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import copy
from dataclasses import fields, replace
from pathlib import Path
from threading import RLock
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from segdepth.core.batch import Batch
from segdepth.core.calibration import Calibration
from segdepth.core.devices import (
    choose_device,
    derive_seed,
    full_float32,
    image_checksums,
    is_out_of_memory,
    seeded,
    stacking,
)
from segdepth.core.errors import argument
from segdepth.core.example import Example
from segdepth.core.prediction import DepthKind, Prediction
from segdepth.core.sample import Sample, concatenate
from segdepth.data.loader import batches, read_ahead
from segdepth.inference.checks import keeps_the_answer
from segdepth.inference.cuda_graph import Replayer
from segdepth.inference.graph import Graph, preprocess_for
from segdepth.models.ensemble import joint_calibration, joint_domain, share_frozen_encoders, warn_of_identical_members
from segdepth.models.folder import open_model
from segdepth.models.member import FeatureSource, Inputs
from segdepth.models.model import Model
from segdepth.models.network import Network
from segdepth.models.overrides import WorkingSize, with_augmentation, with_samples, with_size
from segdepth.storage.fingerprint import fingerprint, json_digest
from segdepth.storage.resources import DEFAULT_MODEL

log = logging.getLogger(__name__)

T = TypeVar("T")

_LOCK = RLock()  # one for all engines, as torch's random state is


class Engine:
    """Runs one model, or several as a deep ensemble.

    Args:
        samples: How many passes a member with MC dropout makes. Default: what its model records.
        seed: For MC dropout.
        fast: On a GPU, predict in float16; on CUDA, also compile for each shape that repeats.

    Attributes:
        domain: The classes and the depth range that all models share.
        graph: The tensor computation.
        replayer: Runs it on CUDA.
    """

    def __init__(
        self,
        models: Sequence[Model],
        samples: int | None = None,
        seed: int = 0,
        fast: bool = False,
    ) -> None:
        self.models = list(models) if samples is None else with_samples(models, samples)
        self.seed, self.fast = seed, fast
        self.domain = joint_domain(self.models)
        self.graph = Graph(self.models, joint_calibration(self.models), seed)
        self.replayer = Replayer(self.graph, compiles=fast)
        self._stacks, self._is_checked = True, False
        warn_of_identical_members(self.models)

    @property
    def calibration(self) -> Calibration | None:
        """The calibration in force. An ensemble of several models has none."""
        return self.graph.calibration

    @property
    def depth_kind(self) -> DepthKind:
        """What the depth maps hold. All models of an ensemble agree on it."""
        return self.models[0].depth_kind

    @property
    def device(self) -> torch.device:
        return self.models[0].members[0].device

    def to(self, device: torch.device) -> Self:
        """Move the members to a device. Those that are there already, as a wrapped module is, are not touched."""
        for member in self.graph.members:
            if member.device != device:
                member.to(device)
        return self

    def with_calibration(self, calibration: Calibration | None) -> "Engine":
        """Return an engine for the same members under another calibration."""
        changed = copy(self)
        changed.graph = Graph(self.models, calibration, self.seed)
        changed.replayer = Replayer(changed.graph, compiles=self.fast)
        return changed

    def predict(self, batch: Batch, cache: FeatureSource | None = None) -> Prediction:
        """Return the batched prediction, on the engine's device. CUDA does without the cache, which would slow it."""
        size, device = (batch.images.shape[1], batch.images.shape[2]), self.device
        for model in self.models:
            if preprocess_for(model, size) != model.preprocess:
                log.info("%s takes images whole up to 16 megapixels, so this one is taken in windows.", model.name)
        with self._running(batch):
            if device.type == "cuda":
                prediction = _join(self._seeded(batch, lambda images: self.replayer(images, batch.camera, device)))
            else:
                prediction = self.graph(batch.images.to(device), batch.camera, cache)
        return replace(
            prediction, image=batch.images, domain=self.domain, camera=batch.camera, depth_kind=self.depth_kind
        )

    def predict_batches(
        self, examples: Iterable[Example], cache: FeatureSource | None = None
    ) -> Iterator[tuple[Batch, Prediction]]:
        """Yield the examples in batches, each with its prediction. Batches are halved when memory runs out.

        A sequence, such as a split, is read ahead in threads.
        """
        if isinstance(examples, Sequence):
            examples = read_ahead(examples.__getitem__, range(len(examples)))
        most_pixels = math.inf
        for whole in batches(examples, self.device):
            waiting = [whole]
            while waiting:
                batch = waiting.pop()
                count, pixels = len(batch.images), batch.images[..., 0].numel()
                if count > 1 and pixels > most_pixels:
                    waiting += Batch.of(batch.examples[count // 2 :]), Batch.of(batch.examples[: count // 2])
                    continue
                try:
                    prediction = self.predict(batch, cache)
                except RuntimeError as error:
                    if count == 1 or not is_out_of_memory(error):
                        raise
                    with _LOCK:
                        self.replayer.clear()
                    most_pixels = pixels // 2
                    waiting.append(batch)
                    continue
                yield batch, prediction

    def predict_each(
        self, examples: Iterable[Example], cache: FeatureSource | None = None
    ) -> Iterator[tuple[Example, Prediction]]:
        """Yield each example with its unbatched prediction, through `predict_batches`."""
        for batch, prediction in self.predict_batches(examples, cache):
            for index, example in enumerate(batch.examples):
                yield example, prediction[index]

    def samples(self, batch: Batch, cache: FeatureSource | None = None) -> Iterator[Sample]:
        """Yield every sample of every member, unfused."""

        def stream(images: Tensor) -> Iterator[Sample]:
            for stack in self.graph.samples(Inputs(images.to(self.device), cache=cache, camera=batch.camera)):
                yield from stack.split()

        if self._seeds_the_device:
            with self._running(batch):
                each = self._seeded(batch, lambda images: list(stream(images)))
            yield from map(concatenate, zip(*each, strict=True))
            return
        samples = stream(batch.images)
        while True:
            with self._running(batch):  # not around the yield, or the caller's code would run without gradients too
                sample = next(samples, None)
            if sample is None:
                return
            yield sample

    def pooled_features(self, batch: Batch, cache: FeatureSource | None = None) -> Tensor | None:
        """Return float32 (B, C) features for out-of-distribution detection, or None if the model has none."""
        with self._running(batch):
            inputs = Inputs(batch.images.to(self.device), cache=cache, camera=batch.camera)
            return self.graph.pooled_features(inputs, "last")

    def describe(self) -> dict[str, str]:
        """Return the `name`, the `method` and `input` size in words, and a `digest` of all that decides the outputs."""
        models, domain = self.models, self.domain
        methods = ", ".join(dict.fromkeys(model.method for model in models))
        calibration = self.calibration and fingerprint(self.calibration)
        members = [
            [member.digest(), model.input_fingerprint, [model.samples, self.seed] if member.is_stochastic else []]
            for model in models
            for member in model.members
        ]
        return {
            "name": " + ".join(model.name for model in models),
            "method": methods if len(models) == 1 else f"deep ensemble of {len(models)} models ({methods})",
            "input": ", ".join(dict.fromkeys(model.input_description for model in models)),
            "digest": json_digest([members, calibration, domain.classes, domain.colours, domain.depth_range], 20),
        }

    @property
    def _seeds_the_device(self) -> bool:
        return self.device.type == "cuda" and any(model.is_stochastic for model in self.models)

    def _seeded(self, batch: Batch, run: Callable[[Tensor], T]) -> list[T]:
        """Return `[run(images)]`, or with MC dropout on CUDA the result for each image under a seed of its own.

        An image's samples are a batch there, and a captured graph cannot seed itself.
        """
        if not self._seeds_the_device:
            return [run(batch.images)]
        results = []
        for image, checksum in zip(batch.images, image_checksums(batch.images), strict=True):
            with seeded(derive_seed(self.seed, checksum), self.device):
                results.append(run(image[None]))
        return results

    @contextmanager
    def _running(self, batch: Batch) -> Iterator[None]:
        """Turn gradients and TF32 off. Threads take turns if the members' modes or torch's global state must change."""
        with torch.no_grad():
            with _LOCK:  # also held for the check: during another thread's turn, every member is in evaluation mode
                if self._changes_shared_state():
                    with full_float32():
                        self._choose_routes(batch)
                        with self._half_precision() if self.fast else nullcontext(), stacking(self._stacks):
                            yield
                    return
            yield

    def _half_precision(self) -> AbstractContextManager[object]:
        return nullcontext() if self.device.type == "cpu" else torch.autocast(self.device.type, torch.float16)

    def _choose_routes(self, batch: Batch) -> None:
        """On the first call on a GPU, give up batched products or half precision if they change the answer."""
        if self._is_checked or self.device.type not in ("cuda", "mps"):
            return
        graph, images = self.graph, batch.images[:1].to(self.device)
        if self.device.type == "cuda":
            self._stacks = graph.has_only_known_code() and keeps_the_answer(graph, images, stacking(True))
        if self.fast and not keeps_the_answer(graph, images, self._half_precision()):
            log.warning("%s is ignored: in float16, this model fails or gives other answers.", argument("fast"))
            self.fast, self.replayer = False, Replayer(graph)
        self._is_checked = True

    def _changes_shared_state(self) -> bool:
        if self.device.type != "cpu" or any(model.is_stochastic for model in self.models):
            return True
        if not all(isinstance(member, Network) for member in self.graph.members):
            return True  # other code may change anything
        return any(module.training for member in self.graph.members for module in member.modules())


def open_engine(
    names: Sequence[str | Path] = (),
    *,
    device: str | torch.device = "auto",
    samples: int | None = None,
    seed: int = 0,
    size: WorkingSize | None = None,
    flips: bool | None = None,
    scales: Sequence[float] | None = None,
    fast: bool = False,
) -> Engine:
    """Open saved models on a device. The arguments are those of `segdepth.load`."""
    target = choose_device(device)
    models = [open_model(name) for name in names or (DEFAULT_MODEL,)]
    models = [with_augmentation(with_size(model, size), flips, scales) for model in models]
    if len(models) > 1:
        share_frozen_encoders(models)
    return Engine(models, samples, seed, fast=fast).to(target)


def _join(parts: Sequence[Prediction]) -> Prediction:
    """Join the graph's predictions along the batch axis."""
    first = parts[0]
    if len(parts) == 1:
        return first
    names = [field.name for field in fields(first) if isinstance(getattr(first, field.name), Tensor)]
    maps: dict[str, Any] = {name: torch.cat([getattr(part, name) for part in parts]) for name in names}
    if first._chunks:  # the probabilities are too large to be held
        maps["_chunks"] = lambda: map(torch.cat, zip(*(part.prob_chunks() for part in parts), strict=True))
        maps["_probs"] = None
    elif first.has_classes:
        maps["_probs"] = torch.cat([chunk for part in parts for chunk in part.prob_chunks()]).detach
    return replace(first, **maps)
