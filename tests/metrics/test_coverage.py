"""The coverage and risk of calibrated predictions, against their own masks."""

import csv
from dataclasses import replace

import pytest
import torch
from metrics.made_up import CLASSES, only, part, scorer, scores
from metrics.test_accelerator import AWKWARD, CALIBRATION, calibrated
from pytest import approx

from segdepth.core.calibration import OodThreshold
from segdepth.core.example import valid_depth

ALARM = OodThreshold(
    false_alarms=0.05, frames=20, threshold=1, reference="training", reference_frames=9, sha256="", clears_masks=True
)


def test_scores_by_class_follow_the_masks_and_an_unfamiliar_image_keeps_nothing():
    batch = calibrated(AWKWARD)
    calibration = CALIBRATION.model_copy(update={"familiarity": ALARM})
    prediction = replace(batch["prediction"], calibration=calibration, unfamiliarity=torch.tensor([0, 0, 2, 0, 0, 0.0]))
    found = scores(batch | {"prediction": prediction})["segmentation"]["calibrated"]["per_class"]
    labels, valid = batch["labels"], batch["labels"] != 255
    assert not prediction.labels_trusted[2].any()
    for index in range(CLASSES):
        predicted = (prediction.labels == index) & valid
        kept = predicted & prediction.labels_trusted
        assert found["coverage"][index] == approx(prediction.class_sets[:, index][labels == index].double().mean())
        assert found["kept"][index] == approx(kept.sum() / predicted.sum())
        assert found["risk"][index] == (approx((labels[kept] != index).double().mean()) if kept.any() else None)
    assert found["risk"][1] is None
    assert found["intervals"]["kept"][0][0] < found["kept"][0] < found["intervals"]["kept"][0][1]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_lens_without_intervals_or_masks_has_no_coverage_and_keeps_nothing(order):
    full, bare = (calibrated(part(AWKWARD, indices)) for indices in (slice(3, 4), slice(4, 5)))
    lacking = CALIBRATION.model_copy(update={"depth_interval": None, "depth_trust": None})
    bare["prediction"] = replace(bare["prediction"], calibration=lacking)
    counting = scorer()
    for batch, name in zip((full, bare), order, strict=True):
        counting.update(**batch, ids=[name])
    found, alone = counting.compute()["depth"]["calibrated"], scores(full)["depth"]["calibrated"]
    same = ("level", "target_risk", "coverage", "coverage_per_image", "risk")
    assert only(found, *same) == approx(only(alone, *same))
    own, other = (valid_depth(batch["true_depth"], (0.5, 60)).sum() for batch in (full, bare))
    assert found["kept"] == approx(alone["kept"] * own / (own + other))


def test_the_report_and_its_table_have_each_class(tmp_path):
    counting = scorer(classes=list("abcde"), scores=["pixel_accuracy", "intervals"])
    counting.update(**calibrated(AWKWARD), ids=range(6))
    found = counting.save(tmp_path)["segmentation"]["calibrated"]["per_class"]
    lines = list(csv.DictReader((tmp_path / "tables/calibration-by-class.csv").read_text().splitlines()))
    assert [float(line["As the true class: coverage"]) for line in lines] == approx(found["coverage"])
    assert [float(line["As the predicted class: share trusted"]) for line in lines] == approx(found["kept"])
    riskiest = max("abcde", key=lambda name: found["risk"]["abcde".index(name)] or 0)
    assert f"The riskiest trusted label is {riskiest}:" in (tmp_path / "report.html").read_text()
