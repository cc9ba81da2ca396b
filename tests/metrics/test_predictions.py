"""A `Scorer` takes a `Prediction`, and gives its scores to a logger and to a report."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from metrics.made_up import assert_same, only, predictions, scorer, scores
from pytest import approx

from segdepth import SegdepthError
from segdepth.core.calibration import Calibration, ConformalThreshold
from segdepth.core.domain import Domain
from segdepth.core.fusion import fuse
from segdepth.core.sample import Sample

BATCH = predictions(images=3, size=(9, 14))
TRUTH = only(BATCH, "labels", "true_depth")
SAMPLE = Sample(**{key: torch.from_numpy(BATCH[key]) for key in ("probs", "depth", "depth_var")})
PREDICTION = fuse([SAMPLE], (9, 14))
NAMES = ("road", "car", "tree", "sky", "wall")


def test_a_batch_a_list_and_single_images_give_the_scores_of_their_maps():
    batched, listed, single = scorer(), scorer(), scorer()
    batched.update(PREDICTION, **TRUTH)
    listed.update([PREDICTION[index] for index in range(3)], **TRUTH)
    single.update(PREDICTION[0], **{key: values[:1] for key, values in TRUTH.items()})
    for index in (1, 2):
        single.update(PREDICTION[index], **{key: values[index] for key, values in TRUTH.items()})
    expected = scores(BATCH)
    for counting in (batched, listed, single):
        assert_same(counting.compute(), expected, 1e-6)


def test_a_calibrated_prediction_gets_its_coverage():
    cover = ConformalThreshold(level=0.9, frames=20, reach=1.5)
    prediction = replace(PREDICTION, calibration=Calibration(class_sets=cover, depth_interval=cover))
    found = scores(TRUTH | {"prediction": prediction})
    labelled, truth = BATCH["labels"] != 255, BATCH["true_depth"]
    in_set = np.take_along_axis(prediction.class_sets.numpy(), BATCH["labels"][:, None] % 5, 1)[:, 0]
    assert found["segmentation"]["calibrated"]["coverage"] == approx(in_set[labelled].mean())
    inside = (prediction.depth_low.numpy() <= truth) & (truth <= prediction.depth_high.numpy())
    assert found["depth"]["calibrated"]["coverage"] == approx(inside[(truth >= 0.5) & (truth <= 60)].mean())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prediction": BATCH["probs"]}, "Pass a model's maps by name"),
        ({"prediction": PREDICTION[0]}, "1 predictions and the truth of 3"),
        ({"depth": BATCH["depth"]}, "either a Prediction or its maps"),
        ({"labels": None, "true_depth": None}, "no truth for what was predicted"),
        ({"labels": None, "true_depth": BATCH["true_depth"][:, :8]}, "Predict at the truth's size"),
        ({"prediction": replace(PREDICTION, depth=PREDICTION.depth * math.nan)}, "depth contains NaN"),
        ({"prediction": replace(PREDICTION, domain=Domain("", NAMES[:4]))}, "has 4 classes"),
        ({"prediction": replace(PREDICTION, domain=Domain("", NAMES[::-1]))}, "Class 0 is 'wall' in the prediction"),
    ],
)
def test_a_prediction_that_does_not_fit_its_truth_is_refused(change, message):
    with pytest.raises(SegdepthError, match=message):
        scorer(classes=NAMES).update(**TRUTH | {"prediction": PREDICTION} | change)


def test_the_flat_scores_are_the_finite_numbers():
    counting = scorer()
    counting.update(**only(BATCH, "probs", "labels", "depth", "true_depth"))
    flat, nested = counting.flat(), counting.compute()
    assert flat["segmentation/miou"] == nested["segmentation"]["miou"]
    assert flat["segmentation/thresholds/median/pavpu"] == nested["segmentation"]["thresholds"]["median"]["pavpu"]
    assert "depth/rmse" in flat and "depth/nll" not in flat
    assert all(type(value) is float and math.isfinite(value) for value in flat.values())


def test_saving_writes_the_scores_and_their_report(tmp_path):
    counting = scorer(scores=["miou", "rmse"])
    counting.update(PREDICTION, **TRUTH, ids=range(3))
    assert counting.save(tmp_path) == json.loads((tmp_path / "scores.json").read_text())
    assert f"{counting.flat()['depth/rmse']:.3f}" in (tmp_path / "report.html").read_text()
