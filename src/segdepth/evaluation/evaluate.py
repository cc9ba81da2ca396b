"""Evaluating a model on a split."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor

from segdepth.core.camera import Camera
from segdepth.core.devices import derive_seed
from segdepth.core.domain import ANY_DEPTH
from segdepth.core.errors import SegdepthError, argument
from segdepth.core.example import Example, valid_depth
from segdepth.core.prediction import Prediction
from segdepth.data.dataset import Split, match_classes
from segdepth.data.shifts import Shift, make_shift
from segdepth.evaluation.loop import annotate, score_split
from segdepth.evaluation.timing import time_inference
from segdepth.inference.cache import FeatureCache
from segdepth.inference.engine import Engine
from segdepth.inference.known_depth import apply_known_depth
from segdepth.metrics.alignment import require_alignment
from segdepth.metrics.results import Result
from segdepth.metrics.settings import Scoring
from segdepth.models.model import Model, frame_uses


class ModelEvaluation:
    """A model on a split. Creating one refuses data that the model cannot be scored on.

    Attributes:
        split: The split, with its labels in the order of the model's classes.
        identity: All that decides the predictions besides the data, as JSON.
    """

    def __init__(
        self,
        engine: Engine,
        split: Split,
        scoring: Scoring,
        *,
        shift: str | None,
        known_points: int,
        seed: int,
        cache: bool,
    ) -> None:
        self._engine, self._model, domain = engine, engine.describe(), engine.domain
        self.name, self.scoring = self._model["name"], scoring
        self._with_classes = bool(domain.classes and split.domain.classes and scoring.needs("segmentation"))
        with_depth = domain.has_depth and split.domain.has_depth
        if self._with_classes:
            try:
                split = match_classes(split, domain, self.name)
            except SegdepthError as error:
                if with_depth:
                    raise SegdepthError(f"{error} Or score depth alone: {argument('scores', 'rmse,delta1')}.") from None
                raise
        elif not (with_depth and scoring.needs("depth")):
            raise SegdepthError(
                f"{self.name} predicts {domain.tasks}, and {split.domain.name} has {split.domain.tasks or 'no truth'}, "
                "so none of the scores can be computed. Choose other data or scores."
            )
        if not isinstance(known_points, int) or known_points < 0:
            raise SegdepthError(
                f"{argument('known_points', known_points)} is not possible. Give a whole number from 0."
            )
        if known_points and not with_depth:
            raise SegdepthError(
                f"{argument('known_points')} needs a model and data that both have depth. Leave it out."
            )
        if with_depth and scoring.needs("depth") and not known_points:
            require_alignment(engine.depth_kind, scoring.align, self.name)
        self.split, self._known_points, self._seed = split, known_points, seed
        self.shift = None if shift is None else make_shift(shift, split, seed)
        self.identity: dict[str, Any] = {
            "model": self._model["digest"],
            "shift": self.shift.settings if self.shift else None,
        }
        self._uses_camera = any(model.uses_camera for model in engine.models)
        if engine.calibration and engine.calibration.ignores_camera:
            self._uses_camera = False
        if self._uses_camera and (cameras := split.camera_fingerprint()):
            self.identity["camera"] = cameras
        if known_points:
            self.identity["known_points"] = {"count": known_points, "seed": seed}
        self._cameras: dict[str, Camera | None] = {}
        self._cache = FeatureCache(len(split)) if cache else None

    def predict(self, examples: Sequence[Example]) -> Iterator[tuple[Sequence[Example], Prediction]]:
        """Yield batches of examples as they are scored, under the shift if there is one, with their predictions."""
        for batch, prediction in self._engine.predict_batches(shifted(examples, self.shift), self._cache):
            scored = [each if self._with_classes else replace(each, labels=None) for each in batch.examples]
            self._cameras |= {each.id: each.camera for each in scored}
            if not self._known_points:
                yield scored, prediction
                continue
            for index, example in enumerate(scored):
                rest, known = self._draw_known_points(example)
                corrected = prediction[index] if known is None else apply_known_depth(prediction[index], known)
                yield [rest], corrected[None]

    def as_scored(self, example: Example) -> Example:
        """Return an example under the shift, and without the truth at its known points."""
        return self._draw_known_points(self.shift(example) if self.shift else example)[0]

    def score(self, state: Path | None = None, check: bool = True) -> Result:
        """Time the model and score it. The arguments are those of `score_split`."""
        models = self._engine.models
        time = time_inference(self._engine, self.split)
        uses = frame_uses([model.frames for model in models])
        result = score_split(self.split, self.predict, self.scoring, uses=uses, state=state, check=check)
        details = {"model": self._model, "shift": self.identity["shift"], "recipes": _recipes(models), "time": time}
        details["camera"] = self._describe_cameras(result)
        if self._known_points and result.scores["depth"]:
            details["depth"] = result.scores["depth"] | {"known_points": self._known_points}
        return annotate(result, details)

    def _draw_known_points(self, example: Example) -> tuple[Example, Tensor | None]:
        """Return the example without some random pixels of its true depth, and (H, W) metres with only those."""
        if example.depth is None or not self._known_points:
            return example, None
        valid = np.flatnonzero(valid_depth(example.depth, self.split.domain.depth_range or ANY_DEPTH).numpy())
        if len(valid) <= self._known_points:
            return replace(example, depth=None), None  # nothing would be left to score
        # The same order for any count, so that more points include the fewer.
        order = np.random.default_rng(derive_seed(self._seed, example.id)).permutation(valid)
        is_known = torch.zeros(example.depth.shape, dtype=torch.bool)
        is_known.view(-1)[order[: self._known_points]] = True
        return replace(example, depth=example.depth.masked_fill(is_known, 0)), example.depth.masked_fill(~is_known, 0)

    def _describe_cameras(self, result: Result) -> dict[str, Any]:
        """Return whether the model uses a camera, for how many frames it had one, and the first of them."""
        if not self._uses_camera:
            return {"used": False, "frames": 0, "first": None, "description": "none; this model does not use one"}
        scored = {image for rows in result.rows.values() for image in rows.ids}
        cameras = [
            self._cameras[image] if image in self._cameras else self.split[index].camera  # scored before a resume
            for index, image in enumerate(self.split.ids)
            if image in scored
        ]
        known = [camera for camera in cameras if camera]
        if not known:
            return {"used": False, "frames": 0, "first": None, "description": "unknown"}
        description = known[0].describe()
        if others := len(set(known)) - 1:
            angles = [camera.fov for camera in known]
            description += f" and {others} more, from {min(angles):.1f}° to {max(angles):.1f}°"
        if len(known) < len(cameras):
            description += f"; unknown for {len(cameras) - len(known)} of {len(cameras)} frames"
        return {"used": True, "frames": len(known), "first": known[0].to_json(), "description": description}


def shifted(examples: Sequence[Example], shift: Shift | None) -> Sequence[Example]:
    """Return the examples under a simulated shift. Each keeps the `digest` of its clear image."""
    return examples if shift is None else _Shifted(examples, shift)


@dataclass(frozen=True)
class _Shifted(Sequence[Example]):
    """A sequence, so that the loader's threads do the simulation."""

    examples: Sequence[Example]
    shift: Shift

    def __len__(self) -> int:
        return len(self.examples)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> "_Shifted": ...
    def __getitem__(self, index: int | slice) -> "Example | _Shifted":
        if isinstance(index, slice):
            return _Shifted(self.examples[index], self.shift)
        clear = self.examples[index]
        return replace(self.shift(clear), original=clear.digest())


def _recipes(models: Sequence[Model]) -> dict[str, Any]:
    """Return each model's recipe by its name. Models that share a name are numbered."""
    counts = Counter(model.name for model in models)
    return {
        f"{model.name} ({number})" if counts[model.name] > 1 else model.name: dict(model.recipe)
        for number, model in enumerate(models, 1)
        if model.recipe
    }
