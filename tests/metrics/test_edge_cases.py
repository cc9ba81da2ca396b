"""Small inputs on which scoring tools tend to go wrong."""

import doctest
import json
import math
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from metrics.made_up import assert_same, leaves, only, predictions, scorer, scores
from pytest import approx

import segdepth.api.scorer
from segdepth import Scorer
from segdepth.core.fusion import fuse
from segdepth.core.sample import Sample


def binary(confidence, right):
    confidence = torch.tensor(confidence)
    return {"probs": torch.stack([confidence, 1 - confidence])[None, :, None], "labels": 1 - torch.tensor([[right]])}


def depths(depth, truth, **more):
    maps = {"depth": depth, "true_depth": truth, **more}
    return {key: torch.tensor(values, dtype=torch.float32)[:, None] for key, values in maps.items()}


def test_forty_million_pixels_in_one_bin_give_the_exact_ece():
    probs = torch.tensor([0.99, 0.01]).view(1, 2, 1, 1).expand(1, 2, 2000, 10_000)
    labels = (torch.arange(10_000) % 20 == 0).to(torch.uint8).expand(1, 2000, 10_000)
    counting = Scorer(2, scores=["ece"], check=False)
    for _ in range(2):
        counting.update(probs=probs, labels=labels)
    found = counting.compute()["segmentation"]
    assert (found["pixels"], found["ece"]) == (40_000_000, approx(0.04, abs=1e-7))


def test_only_a_small_row_grows_with_the_frames_and_every_pixel_is_used():
    batch, counting = predictions(images=5, size=(48, 64)), scorer()
    counting.update(**batch)
    before = len(pickle.dumps(counting))
    for _ in range(9):
        counting.update(**batch)
    assert (len(pickle.dumps(counting)) - before) / 45 < 12_000  # the maps of one frame take 120,000 bytes
    assert counting.compute()["segmentation"]["pixels"] == 10 * (batch["labels"] != 255).sum()


def test_confidence_one_belongs_to_the_last_bin():
    assert scores(binary([0.95, 1.0], [1, 0]), classes=2, bins=10)["segmentation"]["ece"] == approx(0.475)


@pytest.mark.parametrize("border", [(4, 4), (3, 6)])
def test_a_void_border_changes_no_score(border):
    batch = predictions(size=(21, 30))
    framed = predictions(seed=1, size=(21 + sum(border), 30 + sum(border)), sharpness=9)
    framed["labels"][:], framed["true_depth"][:] = 255, np.nan
    for key, values in batch.items():
        framed[key][..., border[0] : -border[1], border[0] : -border[1]] = values
    assert_same(scores(framed), scores(batch), 1e-7)
    assert (
        scores(framed, protocol="paper")["depth"]["thresholds"]
        != scores(batch, protocol="paper")["depth"]["thresholds"]
    )


def test_absent_classes_are_undefined_and_predicted_ones_are_not():
    labels = torch.tensor([[[3, 3, 7, 7]]])
    probs = torch.nn.functional.one_hot(labels, 19).permute(0, 3, 1, 2).float()
    perfect = scores({"probs": probs, "labels": labels}, classes=19)["segmentation"]
    assert (perfect["miou"], perfect["brier"], perfect["nll"], perfect["ece"]) == (1, 0, 0, 0)
    assert perfect["per_class"]["iou"] == [1 if index in (3, 7) else None for index in range(19)]
    half = scores({"probs": probs, "labels": torch.full_like(labels, 3)}, classes=19)["segmentation"]
    assert (half["miou"], half["nll"]) == (0.25, approx(-math.log(1e-12) / 2))


def test_a_class_whose_label_means_void_has_no_iou():
    probs = torch.eye(3)[:, [0, 0, 1, 2]][None, :, None]
    found = scores({"probs": probs, "labels": [[[0, 1, 1, 2]]]}, classes=3, void=0)["segmentation"]
    assert found["per_class"]["iou"] == [None, 0.5, 1]


def test_of_equal_probabilities_the_first_class_is_predicted():
    probs = torch.tensor([0.2, 0.4, 0.4]).view(1, 3, 1, 1)
    assert scores({"probs": probs, "labels": [[[1]]]}, classes=3)["segmentation"]["pixel_accuracy"] == 1


def test_pooled_and_per_image_rmse_are_both_reported():
    found = scores(depths([[6, 6], [8, 8], [1, 1]], [[5, 5], [5, 5], [0, 0]]))["depth"]
    assert (found["rmse"], found["rmse_per_image"]) == (approx(math.sqrt(5)), approx(2))


def test_without_a_wrong_pixel_scores_of_errors_are_null():
    found = scores(binary([0.9, 0.8, 0.7], [1, 1, 1]), classes=2)["segmentation"]
    assert (found["auroc"], found["aupr"], found["aurc"]) == (None, None, 0)
    assert found["thresholds"]["mean"]["p_uncertain_inaccurate"] is None
    assert found["percentiles"]["areas"]["p_uncertain_inaccurate"] is None


def test_without_a_valid_pixel_every_score_is_null(caplog):
    batch = predictions(images=2, size=(5, 6))
    batch["labels"][:], batch["true_depth"][:] = 255, 0
    found = json.loads(json.dumps(scores(batch), allow_nan=False))
    axes = ("images", "pixels", "uncertainty", "name", "edges", "range", "level", "removed", "percentile")
    for task in ("segmentation", "depth", "joint"):
        defined = {path for path, leaf in leaves(found[task]).items() if leaf is not None}
        assert {path for path in defined if not set(axes) & set(path.split("/"))} <= {
            f"/risk_coverage/coverage/{index}" for index in range(100)
        }
    assert found["segmentation"]["miou"] is None
    assert "no truth lies in (0.5, 60.0) metres" in caplog.text


def test_without_an_image_or_a_task_its_block_is_null():
    assert only(scorer().compute(), "images", "segmentation", "depth") == {
        "images": 0,
        "segmentation": None,
        "depth": None,
    }
    found = scores(only(predictions(), "depth", "true_depth"))
    assert (found["segmentation"], found["joint"], found["depth"]["uncertainty"]) == (None, None, None)
    assert [found["depth"][name] for name in ("nll", "auroc", "ause", "calibration_error")] == [None] * 4
    assert found["depth"]["thresholds"]["median"]["pavpu"] is None
    assert found["depth"]["rmse"] > 0


@pytest.mark.parametrize("protocol", ["masked", "paper"])
@pytest.mark.parametrize("peak", [0.7, 3.3, 11.0, 290.0])
def test_under_a_constant_uncertainty_every_pixel_is_certain(protocol, peak):
    batch = predictions(images=1, size=(33, 47), classes=19)
    # The same probabilities in another order for each pixel, so that their sums round differently.
    order = np.random.default_rng(0).random((1, 19, 33, 47)).argsort(1)
    logits = np.linspace(0, peak, 19, dtype=np.float32)[order]
    given = batch | {"probs": None, "logits": logits, "depth_var": np.full((1, 33, 47), peak / 7, np.float32)}
    found = scores(given, classes=19, protocol=protocol)
    shares = [leaf for path, leaf in leaves(found).items() if "/p_certain" in path and "intervals" not in path]
    assert len(shares) > 400
    assert set(shares) == {1}
    assert (found["segmentation"]["auroc"], found["depth"]["auroc"]) == (0.5, 0.5)


def test_entropies_far_below_a_millionth_are_still_ranked():
    logits = torch.tensor([[20.0, 22, 30, 40], [0, 0, 0, 0]])[None, :, None]
    found = scores({"logits": logits, "labels": [[[1, 1, 0, 0]]]}, classes=2)["segmentation"]
    assert (found["auroc"], found["thresholds"]["median"]["pavpu"]) == (1, 1)


def test_a_threshold_between_neighbouring_floats_separates_them():
    low = np.nextafter(np.float32(1), np.float32(2))
    variances = [[0.5, low, np.nextafter(low, np.float32(2)), 2]]
    found = scores(depths([[1] * 4], [[1] * 4], depth_var=variances))["depth"]
    assert found["thresholds"]["median"]["p_certain"] == 0.5


@pytest.mark.parametrize(("depth", "truth"), [(1.25, 1), (0.8, 1), (4, 5), (0, 2), (-0.0, 2), (-2, 2)])
def test_a_ratio_of_five_quarters_and_a_depth_of_zero_are_inaccurate(depth, truth):
    batch = depths([[depth, 3]], [[truth, 3]], depth_var=[[1, 0]])
    found = scores(batch, depth_uncertainty="relative")["depth"]
    assert (found["delta1"], found["auroc"]) == (0.5, 1)
    assert all(math.isfinite(found[name]) for name in ("rmse", "abs_rel", "rmse_log", "silog", "nll", "ause"))


def test_a_single_row_is_upsampled_with_its_corners_not_aligned():
    assert scores(depths([[2, 6]], [[2, 3, 5, 6]]))["depth"]["rmse"] == 0


def test_float64_depth_is_judged_in_float64():
    truth = np.random.default_rng(0).uniform(1, 40, (1, 10, 10))
    assert scores({"depth": truth * (1.25 - 1e-12), "true_depth": truth})["depth"]["delta1"] == 1


def test_the_ends_of_the_depth_range_count_and_nothing_beyond_them():
    truth = [[0.001, 10, 0.0009, 10.001, 0, -1, math.nan, math.inf]]
    assert scores(depths([[1] * 8], truth), depth_range=(0.001, 10))["depth"]["pixels"] == 2
    assert scores(depths([[1] * 8], truth), depth_range=None)["depth"]["pixels"] == 4
    assert scores(depths([[1] * 8], truth), depth_range=(6, 10))["depth"]["bands"]["pixels"] == [1]


def test_samples_a_millimetre_apart_at_eighty_metres_keep_their_variance():
    samples = torch.tensor([79.999, 80.001]).view(1, 2, 1, 1)
    found = scores({"depth": samples, "true_depth": [[[80.0]]]}, depth_range=None)["depth"]
    assert found["nll"] == approx(math.log(2 * math.pi * 1e-6) / 2, abs=0.01)


def test_smooth_ece_gives_full_weight_to_confidence_one():
    batch = binary([1.0] * 500 + [0.6] * 500, [1] * 700 + [0] * 300)
    assert scores(batch, classes=2)["segmentation"]["smece"] == approx(0.1, abs=1e-4)


def test_above_255_classes_the_label_255_is_a_class():
    labels = np.array([[[255, 999, 0]]], np.uint16)
    logits = 9 * np.eye(1000, dtype=np.float32)[labels].transpose(0, 3, 1, 2)
    found = scores({"logits": logits, "labels": labels}, classes=1000)["segmentation"]
    assert (found["pixels"], found["miou"], found["per_class"]["iou"][255]) == (3, 1, 1)


class LargestTensor(torch.overrides.TorchFunctionMode):
    values = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.values = max(self.values, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("samples", [1, 2])
def test_large_probabilities_never_exist_whole(samples):
    side, logits = 128, torch.zeros(1, 1000, 4, 4)
    logits[:, 7] = 9
    batch = {"labels": 7 + torch.arange(side * side).view(1, side, side) % 2}
    if samples == 1:
        batch["logits"] = logits
    else:
        batch["prediction"] = fuse([Sample(logits=logits)] * samples, (side, side), max_dense_values=2**22)
    with LargestTensor() as largest:
        found = scores(batch, classes=1000, scores=["pixel_accuracy"])["segmentation"]
    assert (found["pixels"], found["pixel_accuracy"]) == (side * side, 0.5)
    assert 0 < largest.values < 1000 * side * side / 3


def test_the_example_in_the_docstring_runs():
    assert doctest.testmod(segdepth.api.scorer) == (0, 3)


def test_scoring_does_not_import_transformers():
    code = "import sys, segdepth; segdepth.Scorer(2).compute(); sys.exit('transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
