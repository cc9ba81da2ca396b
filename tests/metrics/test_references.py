"""Each score against another implementation."""

import numpy as np
import pytest
import torch
from metrics import brute_force
from metrics.made_up import CLASSES, DEPTH_RANGE, only, predictions, scores
from pytest import approx
from scipy.special import entr, softmax
from scipy.stats import norm
from sklearn import metrics as sklearn

BATCH = predictions()
VALID = BATCH["labels"] != 255
PROBS, LABELS = BATCH["probs"].transpose(0, 2, 3, 1)[VALID].astype(np.float64), BATCH["labels"][VALID]
CONFIDENCE, PREDICTED = PROBS.max(1), PROBS.argmax(1)
PIXELS = {"segmentation": brute_force.classes(BATCH), "depth": brute_force.depth(BATCH, DEPTH_RANGE)}
FIXED = {"segmentation": 0.4, "depth": 0.3}


@pytest.fixture(scope="module")
def found():
    settings = {
        "robust_factors": [-0.5, 1.5],
        "class_threshold": FIXED["segmentation"],
        "depth_threshold": FIXED["depth"],
    }
    return {protocol: scores(BATCH, protocol=protocol, **settings) for protocol in ("masked", "paper")}


def assert_ranks(found, uncertainty, wrong):
    assert found["auroc"] == approx(sklearn.roc_auc_score(wrong, uncertainty), abs=1e-4)
    assert found["aupr"] == approx(sklearn.average_precision_score(wrong, uncertainty), abs=1e-4)
    assert found["aurc"] == approx(brute_force.aurc(uncertainty, wrong), abs=1e-4)


def test_class_scores_match_scikit_learn(found):
    ours = found["masked"]["segmentation"]
    assert ours["per_class"]["iou"] == approx(sklearn.jaccard_score(LABELS, PREDICTED, average=None).tolist())
    assert ours["per_class"]["pixels"] == np.bincount(LABELS).tolist()
    assert ours["pixel_accuracy"] == approx(sklearn.accuracy_score(LABELS, PREDICTED))
    proper = PROBS / PROBS.sum(1, keepdims=True)
    assert ours["nll"] == approx(sklearn.log_loss(LABELS, proper), abs=1e-6)
    assert ours["brier"] == approx(sklearn.brier_score_loss(LABELS, proper), abs=1e-6)


def test_miou_and_ece_match_torchmetrics(found):
    from torchmetrics.functional import classification

    given = (torch.from_numpy(BATCH["probs"]), torch.from_numpy(BATCH["labels"]), CLASSES)
    ours = found["masked"]["segmentation"]
    assert ours["miou"] == approx(float(classification.multiclass_jaccard_index(*given, ignore_index=255)), abs=1e-6)
    assert ours["ece"] == approx(float(classification.multiclass_calibration_error(*given, ignore_index=255)), abs=1e-5)


def test_ece_and_its_parts_match_the_definition(found):
    ours, right = found["masked"]["segmentation"], PREDICTED == LABELS
    assert ours["ece"] == approx(brute_force.ece(CONFIDENCE, right), abs=1e-9)
    by_class = [brute_force.ece(CONFIDENCE[k == PREDICTED], right[k == PREDICTED]) for k in range(CLASSES)]
    assert ours["per_class"]["ece"] == approx(by_class, abs=1e-9)
    last = CONFIDENCE >= 14 / 15
    curve = {name: values[-1] for name, values in ours["reliability"].items()}
    assert curve == approx(
        {"edges": 1, "pixels": last.sum(), "accuracy": right[last].mean(), "confidence": CONFIDENCE[last].mean()}
    )
    assert ours["reliability"]["accuracy"][0] is None


@pytest.mark.parametrize(("classes", "sharpness"), [(2, 1), (2, 8), (19, 0.1), (19, 3), (19, 30), (200, 4)])
def test_ace_and_ranks_hold_from_flat_to_saturated_probabilities(classes, sharpness):
    batch = only(predictions(1, 2, (60, 70), classes, sharpness), "probs", "labels")
    uncertainty, valid, wrong = brute_force.classes(batch)
    ours = scores(batch, classes=classes, scores=["ace", "auroc", "aupr", "aurc"])["segmentation"]
    probs = batch["probs"].transpose(0, 2, 3, 1)[valid].astype(np.float64)
    assert ours["ace"] == approx(brute_force.ace(probs, batch["labels"][valid]), abs=1e-3)
    assert_ranks(ours, uncertainty[valid], wrong[valid])


def two_classes(confidence, right):
    probs = np.stack([confidence, 1 - confidence]).reshape(1, 2, 1, -1)
    return {"probs": probs, "labels": (~right).astype(int).reshape(1, 1, -1)}


def test_smooth_ece_matches_the_definition_with_a_crowd_at_confidence_one():
    random = np.random.default_rng(2)
    confidence = 1 - 0.5 * random.random(1000) ** 4
    right = random.random(1000) < np.where(confidence > 0.9, 0.93, confidence + 0.1)
    ours = scores(two_classes(confidence, right), classes=2, scores=["smece"])["segmentation"]["smece"]
    assert ours == approx(brute_force.smece(confidence, right), abs=2e-4)


def test_smooth_ece_matches_relplot_away_from_the_ends():
    import relplot

    random = np.random.default_rng(3)
    confidence = random.uniform(0.5, 0.85, 5000)
    right = random.random(5000) < confidence + 0.15 * np.sin(20 * confidence)
    ours = scores(two_classes(confidence, right), classes=2, scores=["smece"])["segmentation"]["smece"]
    assert ours == approx(relplot.smECE(confidence, right.astype(float)), abs=1e-3)


def test_depth_scores_match_their_definitions(found):
    variances, valid, _ = PIXELS["depth"]
    predicted, truth = (BATCH[key].astype(np.float64) for key in ("depth", "true_depth"))
    per_image = [(v[m], (p - t)[m]) for v, p, t, m in zip(variances, predicted, truth, valid, strict=True)]
    predicted, truth, variance = predicted[valid], truth[valid], variances[valid]
    error, gap = predicted - truth, np.log(predicted / truth)
    levels = np.arange(1, 100) / 100
    observed = np.array([brute_force.coverage(error, variance, level) for level in levels])
    expected = {
        "rmse": sklearn.root_mean_squared_error(truth, predicted),
        "rmse_per_image": np.mean([np.sqrt(np.mean(errors**2)) for _, errors in per_image]),
        "abs_rel": sklearn.mean_absolute_percentage_error(truth, predicted),
        "rmse_log": np.sqrt(np.mean(gap**2)),
        "silog": 100 * gap.std(),
        **{f"delta{power}": np.mean(np.abs(gap) < power * np.log(1.25)) for power in (1, 2, 3)},
        "nll": -norm.logpdf(truth, predicted, np.sqrt(variance)).mean(),
        "calibration_error": np.abs(observed - levels).mean(),
        "ause": np.mean([brute_force.ause(*image) for image in per_image]),
    }
    ours = found["masked"]["depth"]
    assert only(ours, *expected) == approx(expected, abs=1e-6)
    assert ours["coverage"]["observed"] == approx(observed.tolist(), abs=1e-9)
    curves = ours["sparsification"]
    assert np.trapezoid(np.subtract(curves["rmse"], curves["oracle"]), curves["removed"]) == approx(ours["ause"])

    assert ours["bands"]["edges"] == [0.5, 1, 2, 5, 10, 20, 50, 60]
    band = (truth >= 5) & (truth < 10)
    assert {name: ours["bands"][name][3] for name in ("pixels", "rmse", "abs_rel", "delta1")} == approx(
        {
            "pixels": band.sum(),
            "rmse": np.sqrt(np.mean(error[band] ** 2)),
            "abs_rel": np.mean(np.abs(error / truth)[band]),
            "delta1": np.mean(np.abs(gap[band]) < np.log(1.25)),
        }
    )


@pytest.mark.parametrize("task", PIXELS)
def test_ranked_scores_match_scikit_learn(found, task):
    uncertainty, valid, wrong = PIXELS[task]
    assert_ranks(found["masked"][task], uncertainty[valid], wrong[valid])
    most_certain = wrong[valid][np.argsort(uncertainty[valid])][: int(0.3 * valid.sum())]
    assert found["masked"][task]["risk_coverage"]["risk"][29] == approx(most_certain.mean(), abs=1e-3)


@pytest.mark.parametrize(
    "change",
    [lambda u: u**12, lambda u: np.log(u) * 40, lambda u: 1000 + u, lambda u: u**4 / 100 - 1, lambda u: u.round(1)],
    ids=["many decades", "either sign", "large offset", "crowd at -1", "ties"],
)
def test_a_measure_of_ones_own_is_ranked_whatever_its_scale(change):
    entropy, valid, wrong = PIXELS["segmentation"]
    own = change(entropy).astype(np.float32)
    ours = scores(only(BATCH, "probs", "labels") | {"class_uncertainty": own})["segmentation"]
    assert ours["uncertainty"] == "own"
    assert_ranks(ours, own[valid], wrong[valid])
    is_certain = brute_force.certain(own.astype(np.float64), valid, brute_force.robust(1), "masked")
    assert ours["thresholds"]["robust1"] == approx(brute_force.three_scores(is_certain, valid, wrong, "masked"))


@pytest.mark.parametrize("protocol", ["masked", "paper"])
@pytest.mark.parametrize("task", PIXELS)
def test_threshold_scores_match_counting(found, task, protocol):
    uncertainty, valid, wrong = PIXELS[task]
    ours = found[protocol][task]
    extra = {
        "robust-0.5": brute_force.robust(-0.5),
        "robust1.5": brute_force.robust(1.5),
        "fixed": lambda _: FIXED[task],
    }
    for name, rule in (brute_force.RULES | extra).items():
        is_certain = brute_force.certain(uncertainty, valid, rule, protocol)
        if is_certain.any():
            assert ours["thresholds"][name] == approx(brute_force.three_scores(is_certain, valid, wrong, protocol))
    for name in ("mean", "robust2"):
        expected = brute_force.patch_scores(uncertainty, valid, wrong, brute_force.RULES[name], protocol)
        assert ours["patches"]["thresholds"][name] == approx(expected)
    for percentile in (0, 37, 100):
        is_certain = brute_force.certain(uncertainty, valid, lambda u, q=percentile: np.percentile(u, q), protocol)
        expected = brute_force.three_scores(is_certain, valid, wrong, protocol)
        assert {name: ours["percentiles"][name][percentile] for name in expected} == approx(expected)
    expected = brute_force.patch_scores(*PIXELS[task], lambda u: np.percentile(u, 80, method="lower"), protocol)
    assert {name: ours["patches"]["percentiles"][name][80] for name in expected} == approx(expected)


def test_the_areas_over_percentiles_obey_their_identity(found):
    ours = found["masked"]["segmentation"]
    areas, errors = ours["percentiles"]["areas"], 1 - ours["pixel_accuracy"]
    assert areas["pavpu"] == approx(0.5 + errors * (2 * areas["p_uncertain_inaccurate"] - 1), abs=1e-3)


@pytest.mark.parametrize("protocol", ["masked", "paper"])
def test_joint_scores_match_counting(found, protocol):
    first, second = PIXELS.values()
    valid, wrong = first[1] & second[1], first[2] | second[2]
    for name, rule in brute_force.RULES.items():
        both = brute_force.certain(*first[:2], rule, protocol) & brute_force.certain(*second[:2], rule, protocol)
        assert found[protocol]["joint"]["thresholds"][name] == approx(
            brute_force.three_scores(both, valid, wrong, protocol)
        )
    assert found[protocol]["joint"]["accuracy"] == approx(
        (valid & ~wrong).sum() / (valid | (protocol == "paper")).sum()
    )


@pytest.mark.parametrize(
    ("class_measure", "depth_measure"),
    [("total", "total"), ("aleatoric", "aleatoric"), ("epistemic", "epistemic"), ("confidence", "relative")],
)
def test_samples_are_fused_and_each_measure_is_what_it_says(class_measure, depth_measure):
    random = np.random.default_rng(4)
    logits = np.log(BATCH["probs"])[:, None] + random.normal(size=(4, 3, *BATCH["probs"].shape[1:]))
    depths = BATCH["depth"][:, None] * np.exp(0.1 * random.normal(size=(4, 3, *VALID.shape[1:])))
    variances = BATCH["depth_var"][:, None] * random.uniform(0.5, 1.5, depths.shape)
    given = only(BATCH, "labels", "true_depth") | {"logits": logits, "depth": depths, "depth_var": variances}
    ours = scores(given, class_uncertainty=class_measure, depth_uncertainty=depth_measure)

    samples = softmax(logits, 2)
    fused = BATCH | {"probs": samples.mean(1), "depth": depths.mean(1), "depth_var": variances.mean(1) + depths.var(1)}
    total, valid, wrong = brute_force.classes(fused)
    aleatoric = entr(samples).sum(2).mean(1)
    by_name = {"total": total, "aleatoric": aleatoric, "epistemic": total - aleatoric}
    by_name["confidence"] = 1 - fused["probs"].max(1)
    assert_ranks(ours["segmentation"], by_name[class_measure][valid], wrong[valid])

    total, valid, wrong = brute_force.depth(fused, DEPTH_RANGE)
    by_name = {"total": total, "aleatoric": variances.mean(1), "epistemic": depths.var(1)}
    by_name["relative"] = np.sqrt(total) / fused["depth"]
    assert_ranks(ours["depth"], by_name[depth_measure][valid], wrong[valid])


def test_small_logits_are_upsampled_before_the_softmax():
    small = {"logits": torch.randn(4, CLASSES, 10, 12, generator=torch.manual_seed(0)) * 3}
    full = torch.nn.functional.interpolate(small["logits"], VALID.shape[1:], mode="bilinear").softmax(1)
    names = ["miou", "nll", "ece", "auroc"]
    ours, expected = (scores(given | only(BATCH, "labels"), scores=names) for given in (small, {"probs": full}))
    assert only(ours["segmentation"], *names) == approx(only(expected["segmentation"], *names), abs=1e-6)


def test_the_eigen_crop_applies_to_depth_alone():
    batch = predictions(5, 1, (480, 640), classes=2)
    ours = scores(batch, classes=2, eigen_crop=True, scores=["rmse", "pixel_accuracy", "joint"])
    inside = {key: values[..., 45:471, 41:601] for key, values in batch.items()}
    expected = scores(inside, classes=2, scores=["rmse", "joint"])
    assert ours["depth"]["rmse"] == approx(expected["depth"]["rmse"])
    assert ours["joint"]["accuracy"] == expected["joint"]["accuracy"]
    assert ours["segmentation"]["pixels"] == (batch["labels"] != 255).sum()
