"""The state of one member's training, and its checkpoint file."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import torch
from lightning_fabric.plugins import Precision
from torch import Tensor
from torch.optim import Optimizer

from segdepth.core.errors import SegdepthError
from segdepth.models.network import Network
from segdepth.storage.files import atomic, check_format
from segdepth.storage.fingerprint import tensors_digest

FORMAT = 1
MIN_SECONDS = 10.0
_SAVING_SHARE = 0.02


class DivergedError(SegdepthError):
    """A loss, a weight or a prediction is no longer finite."""


def checkpoint_name(member: int) -> str:
    return f"checkpoint-{member}.pt"


@dataclass
class State:
    """What a checkpoint holds. The random state, data order, learning rate and active head follow from `step`.

    Attributes:
        step: The number of optimiser steps done.
        best: The weights that had `best_score` on the validation frames.
        kept: The epoch and the validation scores of the weights that the member would keep now.
    """

    network: Network
    optimizer: Optimizer
    precision: Precision
    step: int = 0
    best_score: float = -math.inf
    best: dict[str, Tensor] = field(default_factory=dict)
    kept: dict[str, float] = field(default_factory=dict)
    _due: float = field(default_factory=lambda: time.monotonic() + MIN_SECONDS)

    def weights(self) -> dict[str, Tensor]:
        return {name: tensor.detach().to("cpu", copy=True) for name, tensor in self.network.trained_state().items()}

    @torch.no_grad()
    def set_weights(self, weights: dict[str, Tensor]) -> None:
        for name, tensor in self.network.trained_state().items():
            tensor.copy_(weights[name])

    def is_finite(self) -> bool:
        return bool(torch.stack([tensor.isfinite().all() for tensor in self.network.trained_state().values()]).all())

    def is_due(self) -> bool:
        """Return whether to save now: every `MIN_SECONDS`, or less often if saving would take over 2 % of the time."""
        return time.monotonic() >= self._due

    def save(self, file: Path) -> None:
        began = time.monotonic()
        moments = {name: self.optimizer.state.get(tensor) for name, tensor in self.network.trained_state().items()}
        content = {
            "format": FORMAT,
            "step": self.step,
            "weights": self.weights(),
            "moments": {name: moment for name, moment in moments.items() if moment},
            "scaler": self.precision.state_dict(),
            "best_score": self.best_score,
            "best": self.best,
            "kept": self.kept,
        }
        with atomic(file) as temporary, temporary.open("wb") as stream:
            _save(content | {"digest": _digest(content)}, stream)
        self._due = time.monotonic() + max(MIN_SECONDS, (time.monotonic() - began) / _SAVING_SHARE)

    def restore(self, file: Path) -> None:
        remedy = "Delete it to train this member from its start."
        damaged = f"{file} is damaged, or is not a checkpoint. {remedy}"
        try:
            content = torch.load(file, "cpu", weights_only=True)
            found, is_intact = content["format"], content.pop("digest", None) == _digest(content)
        except Exception as error:  # a damaged pickle can raise almost anything
            raise SegdepthError(damaged) from error
        check_format(found, FORMAT, file)
        if not is_intact:
            raise SegdepthError(damaged)
        try:
            self._restore(content)
        except (KeyError, RuntimeError, TypeError, ValueError) as error:
            raise SegdepthError(f"{file} does not fit this network ({error!r}). {remedy}") from error

    def _restore(self, content: dict[str, Any]) -> None:
        self.set_weights(content["weights"])
        names = {tensor: name for name, tensor in self.network.trained_state().items()}
        order = [names[tensor] for group in self.optimizer.param_groups for tensor in group["params"]]
        moments = {index: content["moments"][name] for index, name in enumerate(order) if name in content["moments"]}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})
        if content["scaler"]:
            self.precision.load_state_dict(content["scaler"])
        self.step, self.best_score, self.best = int(content["step"]), float(content["best_score"]), content["best"]
        self.kept = dict(content["kept"])


def _digest(content: dict[str, Any]) -> str:
    """Return a checksum of the content, since torch.load would not notice a changed byte in a tensor."""
    values = dict(_leaves(content))
    tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
    return tensors_digest(tensors, {name: repr(value) for name, value in values.items() if name not in tensors})


def _leaves(content: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yield each value of a nested dict with its path of keys."""
    for key, value in content.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


def _save(content: dict[str, Any], stream: BinaryIO) -> None:
    try:
        torch.save(content, stream)
    except RuntimeError as error:
        # After a failed write or Ctrl-C, torch still tries to end its archive, and that error hides the first.
        if isinstance(first := error.__context__, OSError | KeyboardInterrupt):
            raise first from None
        raise
