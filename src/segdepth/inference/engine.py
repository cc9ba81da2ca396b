"""The engine behind `Predictor`, which calibration, evaluation, export and studies also work with."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from pathlib import Path
from threading import RLock
from typing import Self

import torch
from torch import Tensor

from segdepth.core.batch import Batch
from segdepth.core.calibration import Calibration
from segdepth.core.devices import choose_device, full_float32
from segdepth.core.example import Example
from segdepth.core.prediction import Prediction
from segdepth.core.sample import Sample
from segdepth.data.loader import batches, read_ahead
from segdepth.inference.graph import Graph, preprocess_for
from segdepth.inference.samplers import Sampler
from segdepth.models.ensemble import joint_calibration, joint_domain, share_frozen_encoders, warn_of_identical_members
from segdepth.models.folder import open_model
from segdepth.models.member import DepthKind, FeatureSource, Inputs
from segdepth.models.model import Model
from segdepth.models.overrides import WorkingSize, with_augmentation, with_samples, with_size
from segdepth.storage.fingerprint import fingerprint, json_digest
from segdepth.storage.resources import DEFAULT_MODEL

log = logging.getLogger(__name__)

_LOCK = RLock()  # one for all engines, as torch's random state is


class Engine:
    """Runs one model, or several as a deep ensemble.

    Args:
        samples: How many passes a member with MC dropout makes. Default: what its model records.
        seed: For MC dropout.
        resample: Wraps each member's sampler in another.

    Attributes:
        domain: The classes and the depth range that all models share.
        graph: The tensor computation.
    """

    def __init__(
        self,
        models: Sequence[Model],
        samples: int | None = None,
        seed: int = 0,
        resample: Callable[[Sampler], Sampler] | None = None,
    ) -> None:
        self.models = list(models) if samples is None else with_samples(models, samples)
        self.seed = seed
        self.domain = joint_domain(self.models)
        self.graph = Graph(self.models, joint_calibration(self.models), seed, resample)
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
        changed.graph = Graph(self.models, calibration, self.seed, self.graph.resample)
        return changed

    def predict(self, batch: Batch, cache: FeatureSource | None = None) -> Prediction:
        """Return the batched prediction, on the engine's device."""
        size = batch.images.shape[1], batch.images.shape[2]
        for model in self.models:
            if preprocess_for(model, size) != model.preprocess:
                log.info("%s takes images whole up to 16 megapixels, so this one is taken in windows.", model.name)
        with self._running():
            prediction = self.graph(batch.images.to(self.device), batch.camera, cache)
        return replace(prediction, image=batch.images, domain=self.domain, camera=batch.camera)

    def predict_each(
        self, examples: Iterable[Example], cache: FeatureSource | None = None
    ) -> Iterator[tuple[Example, Prediction]]:
        """Yield each example with its unbatched prediction. A sequence, such as a split, is read ahead in threads."""
        if isinstance(examples, Sequence):
            examples = read_ahead(examples.__getitem__, range(len(examples)))
        for batch in batches(examples, self.device):
            prediction = self.predict(batch, cache)
            for index, example in enumerate(batch.examples):
                yield example, prediction[index]

    def samples(self, batch: Batch, cache: FeatureSource | None = None) -> Iterator[Sample]:
        """Yield every sample of every member, unfused."""
        stream = self.graph.samples(Inputs(batch.images.to(self.device), cache=cache, camera=batch.camera))
        while True:
            with self._running():  # not around the yield, or the caller's code would run without gradients too
                sample = next(stream, None)
            if sample is None:
                return
            yield sample

    def pooled_features(self, batch: Batch, cache: FeatureSource | None = None) -> Tensor | None:
        """Return float32 (B, C) features for out-of-distribution detection, or None if the model has none."""
        with self._running():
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
            "input": ", ".join(dict.fromkeys(model.preprocess.describe() for model in models)),
            "digest": json_digest([members, calibration, domain.classes, domain.colours, domain.depth_range], 20),
        }

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Turn gradients and TF32 off. Threads take turns if the members' modes or torch's global state must change."""
        with torch.no_grad():
            with _LOCK:  # also held for the check: during another thread's turn, every member is in evaluation mode
                if self._changes_shared_state():
                    with full_float32():
                        yield
                    return
            yield

    def _changes_shared_state(self) -> bool:
        if self.device.type == "cuda" or any(model.is_stochastic for model in self.models):
            return True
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
) -> Engine:
    """Open saved models on a device. The arguments are those of `segdepth.load`."""
    target = choose_device(device)
    models = [open_model(name) for name in names or (DEFAULT_MODEL,)]
    models = [with_augmentation(with_size(model, size), flips, scales) for model in models]
    if len(models) > 1:
        share_frozen_encoders(models)
    return Engine(models, samples, seed).to(target)
