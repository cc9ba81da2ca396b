"""From a predictor and a split to a result."""

import logging
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from segdepth.core.domain import check_classes
from segdepth.core.errors import SegdepthError
from segdepth.core.example import Example
from segdepth.core.prediction import Prediction
from segdepth.data.dataset import Split
from segdepth.data.shifts import Shift
from segdepth.evaluation.examples import make_examples
from segdepth.evaluation.identity import result_fingerprint
from segdepth.evaluation.loop import score_split
from segdepth.evaluation.timing import time_inference
from segdepth.inference.cache import FeatureCache
from segdepth.inference.predictor import Predictor, describe, models_of, predict_batch
from segdepth.metrics.results import SCORES_FILE
from segdepth.metrics.settings import Scoring
from segdepth.models.model import frame_uses
from segdepth.report.results import report_result
from segdepth.storage.run_dir import open_run_dir

log = logging.getLogger(__name__)


def evaluate(
    predictor: Predictor,
    split: Split,
    scoring: Scoring,
    out: Path,
    *,
    shift: Shift | None = None,
    cache: bool = True,
    images: bool = True,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Scores every frame into the folder `out`, writes the report there, and returns the content of scores.json."""
    model, conditions = describe(predictor), shift and shift.settings
    with_classes = bool(predictor.domain.classes and split.domain.classes and scoring.needs("segmentation"))
    with_depth = predictor.domain.has_depth and split.domain.has_depth
    if with_classes:
        depth_alone = ", or score depth alone with --scores rmse,delta1" * with_depth
        remedy = f"Evaluate a model that was trained on these classes{depth_alone}"
        check_classes(predictor.domain, model["name"], split.domain, remedy)
    elif not (with_depth and scoring.needs("depth")):
        raise SegdepthError(
            f"{model['name']} predicts {predictor.domain.tasks}, and {split.domain.name} has "
            f"{split.domain.tasks or 'no truth'}, so none of the scores can be computed. Choose other data or scores."
        )
    features = FeatureCache(len(split)) if cache else None

    def predict(scene: Example) -> Prediction:
        prediction = predict_batch(predictor, (shift(scene) if shift else scene).image[None], features)[0]
        return prediction if with_classes else replace(prediction, labels=None, entropy=None, entropy_epistemic=None)

    settings = {"model": model["digest"], "shift": conditions, **result_fingerprint(split, scoring)}
    with open_run_dir(out, "evaluate", settings, overwrite=overwrite) as folder:
        extra: dict[str, Any] = {"model": model, "shift": conditions, "recipes": _recipes(predictor)}
        if not folder.has(SCORES_FILE):
            extra["time"] = time_inference(predictor, split)
        uses = frame_uses([each.frames for each in models_of(predictor)])
        scores = score_split(split, predict, scoring, folder, extra, uses)
        report_result(model["name"], folder, partial(make_examples, split, predict, shift=shift) if images else None)
    if seen := scores["seen"]:
        log.warning(
            "%s has seen %d of these %d frames (%s), so its scores on them are too good. Evaluate on another split.",
            *(model["name"], sum(seen.values()), len(split)),
            ", ".join(f"{count} in {use}" for use, count in seen.items()),
        )
    return scores


def _recipes(predictor: Predictor) -> dict[str, Any]:
    models = models_of(predictor)
    names = Counter(model.name for model in models)
    return {
        model.name + f" ({number})" * (names[model.name] > 1): dict(model.recipe)
        for number, model in enumerate(models, 1)
        if model.recipe
    }
