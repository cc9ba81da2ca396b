"""The fused answer for an image or a batch."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from segdepth.core import calibration as bounds
from segdepth.core.calibration import Calibration


@dataclass(frozen=True, eq=False)
class Prediction:
    """Maps at the image's size, with a leading batch axis if they are for a batch. An absent task's are None.

    The masks, sets and intervals are None unless the model is calibrated for them, and are computed on first use.

    Attributes:
        labels: int64 (H, W), the most probable class.
        entropy: float32 (H, W), nats: the entropy of the mean probabilities.
        entropy_epistemic: float32 (H, W), nats: the part of `entropy` that comes from samples disagreeing.
        depth: float32 (H, W), metres.
        depth_var: float32 (H, W), square metres: the mean variance plus the variance of the means.
        depth_var_epistemic: float32 (H, W), square metres: the variance of the means.
        unfamiliarity: float32 (), higher the less the image resembles the training data.
        calibration: The model's: what the masks, sets and intervals promise.
    """

    labels: Tensor | None = None
    entropy: Tensor | None = None
    entropy_epistemic: Tensor | None = None
    depth: Tensor | None = None
    depth_var: Tensor | None = None
    depth_var_epistemic: Tensor | None = None
    unfamiliarity: Tensor | None = None
    calibration: Calibration | None = None
    _probs: Callable[[], Tensor] | None = field(default=None, repr=False)
    _chunks: Callable[[], Iterable[Tensor]] | None = field(default=None, repr=False)

    @cached_property
    def probs(self) -> Tensor | None:
        """float32 (C, H, W), the mean probabilities. A very large map is computed only when it is first asked for."""
        return None if self._probs is None else self._probs()

    def prob_chunks(self) -> Iterable[Tensor]:
        """`probs` from top to bottom as float32 (C, rows, W). A very large map never exists whole."""
        if self._chunks is not None:
            return self._chunks()
        return [] if self.probs is None else [self.probs]

    @property
    def entropy_aleatoric(self) -> Tensor | None:
        """float32 (H, W), nats: the samples' mean entropy."""
        return _rest(self.entropy, self.entropy_epistemic)

    @property
    def depth_var_aleatoric(self) -> Tensor | None:
        """float32 (H, W), square metres: the samples' mean variance."""
        return _rest(self.depth_var, self.depth_var_epistemic)

    @cached_property
    def labels_trusted(self) -> Tensor | None:
        """bool (H, W): the labels to keep, at the risk that the model was calibrated for."""
        trust = self.calibration.class_trust if self.calibration else None
        return None if trust is None or self.entropy is None else bounds.labels_trusted(self.entropy, trust)

    @cached_property
    def depth_trusted(self) -> Tensor | None:
        """bool (H, W): the depths to keep, likewise."""
        trust = self.calibration.depth_trust if self.calibration else None
        if trust is None or self.depth is None or self.depth_var is None:
            return None
        return bounds.depth_trusted(self.depth, self.depth_var, trust)

    @cached_property
    def class_sets(self) -> Tensor | None:
        """bool (C, H, W): the classes that cannot be ruled out, at the level that the model was calibrated for."""
        cover = self.calibration.class_sets if self.calibration else None
        return None if cover is None or self.probs is None else bounds.class_sets(self.probs, cover)

    @cached_property
    def set_size(self) -> Tensor | None:
        """int32 (H, W): how many classes each of `class_sets` holds. It needs no whole map of probabilities."""
        cover = self.calibration.class_sets if self.calibration else None
        if cover is None or self.labels is None:
            return None
        return torch.cat([bounds.set_size(strip, cover) for strip in self.prob_chunks()], -2)

    @property
    def depth_low(self) -> Tensor | None:
        """float32 (H, W), metres: the near end of the interval, at the level that the model was calibrated for."""
        return self._interval[0]

    @property
    def depth_high(self) -> Tensor | None:
        """float32 (H, W), metres: its far end."""
        return self._interval[1]

    @property
    def unfamiliar(self) -> Tensor | None:
        """bool (): whether the image is so unlike the training data that none of the promises should be relied on."""
        familiarity = self.calibration.familiarity if self.calibration else None
        return None if familiarity is None or self.unfamiliarity is None else self.unfamiliarity > familiarity.threshold

    @cached_property
    def _interval(self) -> tuple[Tensor | None, Tensor | None]:
        cover = self.calibration.depth_interval if self.calibration else None
        if cover is None or self.depth is None or self.depth_var is None:
            return None, None
        return bounds.depth_interval(self.depth, self.depth_var, cover)

    def __getitem__(self, index: int) -> "Prediction":
        """One image of a batch."""
        return self._map(lambda tensor: tensor[index])

    def cpu(self) -> "Prediction":
        """The same maps on the host."""
        return self._map(Tensor.cpu)

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Prediction":
        values = {item.name: getattr(self, item.name) for item in fields(self)}
        maps: dict[str, Any] = {name: change(value) for name, value in values.items() if isinstance(value, Tensor)}
        probs, strips = self._probs, self._chunks
        return Prediction(
            **maps,
            calibration=self.calibration,
            _probs=None if probs is None else lambda: change(probs()),
            _chunks=None if strips is None else lambda: map(change, strips()),
        )

    def __getstate__(self) -> dict[str, Any]:
        # The function behind `probs` cannot be pickled, so its result travels instead.
        probs = self.probs
        return self.__dict__ | {"probs": probs, "_probs": None if probs is None else probs.detach, "_chunks": None}


def _rest(total: Tensor | None, part: Tensor | None) -> Tensor | None:
    return None if total is None or part is None else (total - part).clamp(min=0)
