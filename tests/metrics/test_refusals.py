"""Input that would give wrong scores is refused with its cause."""

import re

import numpy as np
import pytest
from metrics.made_up import only, predictions, scorer, scores

from segdepth import SegdepthError

BATCH = predictions(images=2, size=(8, 12)) | {"ids": ["first", "second"]}
PROBS, DEPTH = BATCH["probs"], BATCH["depth"]


def with_last_pixel(key, value):
    values = BATCH[key].copy()
    values.flat[-1] = value
    return values


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"probs": PROBS * 1.01}, "probs must sum to 1 over the classes, but at one pixel the sum is 1.01"),
        ({"probs": np.log(PROBS)}, "give them as logits"),
        ({"probs": with_last_pixel("probs", np.nan)}, "Image 'second': probs contains NaN"),
        ({"probs": None, "logits": 2 * with_last_pixel("probs", np.inf)}, "logits contains an infinite value"),
        (
            {"probs": None, "logits": 2 * with_last_pixel("probs", -np.inf)[..., 1::2, 1::2]},
            "logits contains an infinite value",
        ),
        ({"probs": PROBS.transpose(0, 2, 3, 1)}, "(8, 12, 5), so it seems to be channels last"),
        ({"probs": PROBS[:, :4]}, "has 4 classes (the shape is (4, 8, 12)), and the labels have 5"),
        ({"probs": PROBS[:, 0]}, "Expected (C, H, W)"),
        ({"probs": PROBS[:1]}, "Put the same batch axis first"),
        ({"probs": PROBS[..., :4, :4]}, "another aspect ratio"),
        ({"probs": PROBS[..., :11]}, "another aspect ratio"),
        ({"probs": PROBS.repeat(2, 2).repeat(2, 3)}, "A larger map is not scaled down"),
        ({"probs": PROBS.astype(str)}, "Give real numbers"),
        ({"probs": [PROBS[0], PROBS[1, :, :4]]}, "Stack the batch"),
        ({"logits": PROBS}, "both probs and logits"),
        (
            {"labels": with_last_pixel("labels", 26)},
            "labels contains 26, which is neither a class from 0 to 4 nor void ([255])",
        ),
        ({"labels": with_last_pixel("labels", -1)}, "labels contains -1"),
        ({"labels": BATCH["labels"] / 1}, "Give class indices as integers"),
        ({"labels": BATCH["labels"][0]}, "Expected (B, H, W)"),
        ({"depth": with_last_pixel("depth", np.inf)}, "depth contains an infinite value"),
        ({"depth": DEPTH.astype(np.uint16)}, "Give float metres"),
        ({"depth": None}, "has depth_var but no depth"),
        ({"depth_var": with_last_pixel("depth_var", -0.5)}, "depth_var has a negative variance, -0.5"),
        ({"depth_var": DEPTH[:, ::2, ::2]}, "one variance for each depth"),
        ({"depth_var": None}, "has no uncertainty, but earlier images had the uncertainty 'total'"),
        ({"depth_var": None, "depth_var_epistemic": DEPTH}, "depth_var_epistemic but no depth_var"),
        ({"true_depth": DEPTH.astype(np.uint16)}, "true_depth has the type torch.uint16"),
        ({"true_depth": DEPTH[:, :4]}, "Give both truths at one size"),
        ({"class_uncertainty": DEPTH}, "has the uncertainty 'own', but earlier images had the uncertainty 'total'"),
        ({"entropy_epistemic": -DEPTH}, "entropy_epistemic has a negative value"),
        ({"probs": PROBS[:, None].repeat(2, 1), "entropy_epistemic": DEPTH}, "Leave that map out"),
        ({"labels": None, "true_depth": None}, "leaves nothing to score"),
        ({"ids": ["one"]}, "ids has 1 entries, and the batch 2 images"),
    ],
)
def test_a_bad_batch_is_named_and_adds_nothing(change, message):
    counting = scorer(scores=["miou", "rmse"])
    counting.update(**BATCH | {"ids": None})
    before = counting.compute()
    with pytest.raises(SegdepthError, match=re.escape(message)):
        counting.update(**BATCH | change)
    assert counting.compute() == before


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"classes": -3}, "classes = -3"),
        ({"classes": 5000}, "has 5000 classes, and the limit is 4096"),
        ({"classes": None}, "Create it with classes=N"),
        ({"depth_range": (10, 1)}, "depth_range = (10, 1)"),
        ({"depth_range": (0, np.nan)}, "depth_range = (0, nan)"),
        ({"protocol": "Paper"}, "protocol = 'Paper'"),
        ({"scores": ["mIoU"]}, "did you mean miou?"),
        ({"scores": []}, "name at least one score"),
        ({"bins": 0}, "bins = 0"),
        ({"class_uncertainty": "relative"}, "class_uncertainty = 'relative'"),
        ({"class_uncertainty": "epistemic"}, "Image 'first' has no entropy_epistemic"),
        ({"depth_uncertainty": "own"}, "Image 'first' has no depth_uncertainty"),
        ({"eigen_crop": True}, "has 12×8"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(SegdepthError, match=re.escape(message)):
        scores(BATCH, **settings)


def test_settings_may_be_numpy_values_and_an_open_range():
    given = {"classes": np.int64(5), "void": np.uint8(255), "depth_range": np.array([0, np.inf]), "scores": "rmse"}
    assert scores(BATCH, **given)["depth"]["range"] == [0, None]


def test_a_logit_of_minus_infinity_rules_its_class_out():
    logits = np.log(PROBS)
    logits[:, 0] = -np.inf
    assert scores(only(BATCH, "labels") | {"logits": logits})["segmentation"]["per_class"]["iou"][0] == 0


def test_without_checks_bad_sums_pass_but_nan_is_never_ranked():
    assert scores(BATCH | {"probs": PROBS * 1.01}, check=False)["images"] == 2
    with pytest.raises(SegdepthError, match="check=True"):
        scores(BATCH | {"probs": PROBS * np.nan}, check=False)


def test_only_like_scorers_of_other_images_merge():
    counting = scorer()
    counting.update(**BATCH)
    with pytest.raises(SegdepthError, match="bins was 15 and is now 10"):
        counting.merge(scorer(bins=10))
    with pytest.raises(SegdepthError, match="2 of the same images, such as 'first'"):
        counting.merge(counting)
