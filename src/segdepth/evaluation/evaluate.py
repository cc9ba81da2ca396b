"""Evaluating a model on a split."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, overload

from segdepth.core.errors import SegdepthError, argument
from segdepth.core.example import Example
from segdepth.core.prediction import Prediction
from segdepth.data.dataset import Split, match_classes
from segdepth.data.shifts import Shift, make_shift
from segdepth.evaluation.loop import annotate, score_split
from segdepth.evaluation.timing import time_inference
from segdepth.inference.cache import FeatureCache
from segdepth.inference.engine import Engine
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
        self, engine: Engine, split: Split, scoring: Scoring, *, shift: str | None, seed: int, cache: bool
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
        self.split = split
        self.shift = None if shift is None else make_shift(shift, split, seed)
        self.identity = {"model": self._model["digest"], "shift": self.shift.settings if self.shift else None}
        self._cache = FeatureCache(len(split)) if cache else None

    def predict(self, examples: Sequence[Example]) -> Iterator[tuple[Example, Prediction]]:
        """Yield each example, under the shift if there is one, with its prediction."""
        for example, prediction in self._engine.predict_each(shifted(examples, self.shift), self._cache):
            yield example if self._with_classes else replace(example, labels=None), prediction

    def score(self, state: Path | None = None, check: bool = True) -> Result:
        """Time the model and score it. The arguments are those of `score_split`."""
        models = self._engine.models
        time = time_inference(self._engine, self.split)
        uses = frame_uses([model.frames for model in models])
        result = score_split(self.split, self.predict, self.scoring, uses=uses, state=state, check=check)
        details = {"model": self._model, "shift": self.identity["shift"], "recipes": _recipes(models), "time": time}
        return annotate(result, details)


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
