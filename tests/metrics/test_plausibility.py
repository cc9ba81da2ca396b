"""Input that is well formed but would give nonsense is refused, and what only resembles it is scored."""

import numpy as np
import pytest
import torch
from metrics.made_up import assert_same, only, part, predictions, scorer, scores
from PIL import Image
from pytest import approx

from segdepth import Scorer, SegdepthError

BATCH = predictions(images=5, size=(12, 16))
RANDOM = np.random.default_rng(0)
ROOM = RANDOM.uniform(0.7, 6, (5, 12, 16)).astype(np.float32)
GOOD = ROOM * RANDOM.lognormal(0, 0.1, ROOM.shape).astype(np.float32)


def depth_scores(depth, truth=ROOM, **settings):
    counting = Scorer(scores=["rmse"], **settings)
    for one_depth, one_truth in zip(depth, truth, strict=True):
        counting.update(depth=one_depth[None], true_depth=one_truth[None])
    return counting.compute()["depth"]


def nothing_found(labels, **settings):
    probs = np.stack([np.full(labels.shape, 0.9), np.full(labels.shape, 0.1)], 1)
    return scores({"probs": probs, "labels": labels}, classes=2, scores=["miou"], **settings)["segmentation"]["miou"]


def test_black_and_white_masks_are_refused_unless_void_is_given():
    masks = np.array([[[0, 0, 0, 255]], [[0, 0, 0, 0]]], np.uint8)
    for check in (True, False):
        with pytest.raises(SegdepthError, match=r"only 0 and 255.*mapping.*void=255"):
            nothing_found(masks, check=check)
    assert nothing_found(masks, void=255) == 1
    assert nothing_found(masks == 255) == approx(7 / 16)


def test_255_is_void_if_any_image_has_class_one():
    assert nothing_found(np.array([[[0, 255]], [[0, 1]]])) == approx(1 / 3)
    assert nothing_found(np.array([[[0, 0]]])) == 1


def test_labels_that_seem_to_count_from_one_get_a_warning(caplog):
    scores(only(BATCH, "probs") | {"labels": BATCH["labels"].clip(min=1)}, scores=["miou"])
    assert "count from 1" in caplog.text


def test_one_class_is_refused_with_the_way_to_two():
    with pytest.raises(SegdepthError, match=r"classes=2.*1 − p and p"):
        Scorer(1)
    with pytest.raises(SegdepthError, match="1 − p and p"):
        Scorer(2).update(probs=np.full((1, 1, 4, 4), 0.3), labels=np.ones((1, 4, 4), int))


@pytest.mark.parametrize(
    "probs",
    [
        BATCH["probs"],
        BATCH["probs"][..., ::2, ::2],
        BATCH["probs"][:, None].repeat(2, 1),
        torch.from_numpy(BATCH["probs"]).bfloat16(),
        np.moveaxis(np.eye(5)[BATCH["labels"] % 5], -1, 1),
    ],
    ids=["plain", "small", "samples", "bfloat16", "one-hot"],
)
def test_probabilities_given_as_logits_are_refused(probs):
    with pytest.raises(SegdepthError, match="they are probabilities"):
        scorer().update(logits=probs, labels=BATCH["labels"])
    scorer(scores=["ece"]).update(logits=probs - 1, labels=BATCH["labels"])


def test_log_probabilities_and_other_small_numbers_are_logits():
    def ece(**given):
        return scores(only(BATCH, "labels") | given, scores=["ece"])["segmentation"]["ece"]

    assert ece(logits=np.log(BATCH["probs"])) == approx(ece(probs=BATCH["probs"]), abs=1e-6)
    uniform = np.full_like(BATCH["probs"], 0.2)
    assert ece(logits=uniform) == approx(ece(probs=uniform), abs=1e-6)
    assert ece(logits=RANDOM.random(uniform.shape)) > 0


def test_a_bfloat16_softmax_is_scored_after_a_cast_to_float32():
    probs = torch.from_numpy(np.log(BATCH["probs"])).bfloat16().softmax(1)
    assert (probs.float().sum(1) - 1).abs().max() > 2e-3
    assert_same(scores(BATCH | {"probs": probs.float()}), scores(BATCH | {"probs": probs}))


@pytest.mark.parametrize("keys", [["labels", "true_depth"], ["depth"], ["labels", "depth", "depth_var", "true_depth"]])
def test_maps_may_have_a_channel_axis(keys):
    given = BATCH | {key: BATCH[key][:, None] for key in keys}
    assert_same(scores(given, scores=["miou", "nll"]), scores(BATCH, scores=["miou", "nll"]))


def test_samples_of_depth_may_have_a_channel_axis():
    samples = np.stack([GOOD, ROOM], 1)
    assert depth_scores(samples[:, :, None]) == depth_scores(samples)


def stretched(values):
    return (values - values.min()) / np.ptp(values)


@pytest.mark.parametrize(
    ("depth", "cause"),
    [
        (GOOD * 1000, "millimetres"),
        (np.full_like(ROOM, 3000), "millimetres"),
        (GOOD * 100, "centimetres"),
        (GOOD * 256, "raw unit"),
        (1 / GOOD, "inverse"),
        (500 / GOOD, "inverse"),
        (stretched(1 / GOOD) * 255, "inverse"),
        (stretched(GOOD), "normalised"),
        (GOOD / 10, "normalised"),
    ],
)
def test_predicted_depth_that_is_not_in_metres_is_refused_with_its_likely_cause(depth, cause):
    with pytest.raises(SegdepthError, match=f"{cause}.*check=False"):
        depth_scores(depth)
    assert depth_scores(depth, check=False)["rmse"] == approx(np.sqrt(np.mean((depth - ROOM) ** 2)))


@pytest.mark.parametrize(
    "depth",
    [
        np.zeros_like(ROOM),
        np.full_like(ROOM, 0.5),
        np.full_like(ROOM, 40),
        RANDOM.random(ROOM.shape),
        RANDOM.normal(size=ROOM.shape),
        RANDOM.uniform(1, 80, ROOM.shape),
        3 - ROOM / 100,
        GOOD * 5,
        GOOD / 3,
        np.concatenate([GOOD[:1] * 1000, 1 / GOOD[1:2], GOOD[2:]]),
    ],
)
def test_a_poor_or_untrained_model_is_scored_and_so_is_an_odd_image(depth):
    assert depth_scores(depth)["rmse"] == approx(np.sqrt(np.mean((depth - ROOM) ** 2)))


@pytest.mark.parametrize(
    ("truth", "depth_range", "cause"),
    [
        (ROOM * 1000, None, "millimetres"),
        (ROOM * 1000, (0.001, 10), "millimetres"),
        (ROOM * 100, None, "the truth is in centimetres"),
        (ROOM * 10, (0.001, 20), "% of true_depth.*outside depth_range"),
        (0.5 / ROOM, (0.001, 10), "inverse or normalised"),
        (np.where(ROOM > 5.5, np.float32(65535) / 1000, ROOM), None, "top value of a 16-bit file"),
        (np.where(ROOM > 5.5, 65535 / 256, ROOM), (0, 300), "top value of a 16-bit file"),
    ],
)
def test_true_depth_that_is_not_in_metres_is_refused(truth, depth_range, cause):
    with pytest.raises(SegdepthError, match=cause):
        depth_scores(GOOD, truth, depth_range=depth_range)


def test_a_depth_range_confirms_far_and_close_scenes_and_excludes_a_marker():
    assert depth_scores(GOOD * 1000, ROOM * 1000, depth_range=(0, 10_000))["pixels"] == ROOM.size
    assert depth_scores(GOOD / 10, ROOM / 10, depth_range=(0, 1))["pixels"] == ROOM.size
    assert depth_scores(ROOM, np.where(ROOM > 5.5, 65.535, ROOM), depth_range=(0, 10))["rmse"] == 0


def test_the_evidence_of_merged_scorers_is_judged_together():
    first, second = Scorer(), Scorer()
    first.update(depth=GOOD[:1], true_depth=ROOM[:1])
    second.update(depth=GOOD[1:] * 1000, true_depth=ROOM[1:])
    first.merge(second)
    with pytest.raises(SegdepthError, match="times the truth"):
        first.compute()


NAMED = BATCH | {"ids": np.arange(5)}
RESAMPLED = NAMED | {"probs": BATCH["probs"][:, ::-1], "depth": BATCH["depth"] * 1.05}


@pytest.mark.parametrize("keys", [("probs", "labels"), ("depth", "true_depth")])
@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (part(BATCH, [2, 3]) | {"ids": [0, 1]}, "another truth"),
        (part(BATCH, [2, 3]) | {"ids": [7, 1]}, "another truth"),
        (part(BATCH, [2, 3]) | {"ids": [7, 7]}, "another truth"),
        ({key: values[:2, ..., ::-1] for key, values in BATCH.items()} | {"ids": [0, 1]}, "another truth"),
        (part(RESAMPLED, [0, 1]), r"another prediction. Call reset\(\)"),
    ],
    ids=["same ids", "one id", "within a batch", "mirrored", "second epoch"],
)
def test_an_id_that_returns_with_other_content_is_refused_and_adds_nothing(keys, batch, message):
    counting = scorer(scores=["miou", "rmse"])
    counting.update(**only(part(NAMED, [0, 1]), "ids", *keys))
    before = counting.compute()
    with pytest.raises(SegdepthError, match=message):
        counting.update(**only(batch, "ids", *keys))
    assert counting.compute() == before


def test_padding_counts_once_even_if_it_is_predicted_anew():
    counting = scorer()
    counting.update(**part(NAMED, [0, 1, 2]))
    counting.update(**part(NAMED | {"depth": BATCH["depth"] * np.float32(1 + 1e-6)}, [2]))
    counting.update(**{key: np.concatenate([values[3:], RESAMPLED[key][:1]]) for key, values in NAMED.items()})
    assert_same(counting.compute(), scores(NAMED))


@pytest.mark.parametrize(
    ("classes", "arrays", "message"),
    [
        (["crack"], {"probs": np.ones((1, 4, 4))}, "The only class"),
        (["road", "crack"], {"probs": np.full((1, 4, 4), 0.3)}, "1 − p and p"),
        (["road", "crack"], {"logits": np.stack([np.full((4, 4), 0.3), np.full((4, 4), 0.7)])}, "are probabilities"),
    ],
)
def test_saved_predictions_are_refused_alike(cli, tmp_path, classes, arrays, message):
    for folder in ("data/rgb/test", "data/masks/test", "saved"):
        (tmp_path / folder).mkdir(parents=True)
    patterns = 'images = "rgb/{split}/{id}.png"\nlabels = "masks/{split}/{id}.png"'
    (tmp_path / "data/dataset.toml").write_text(f"classes = {classes}\n{patterns}")
    Image.new("RGB", (4, 4), "grey").save(tmp_path / "data/rgb/test/a.png")
    Image.fromarray(np.eye(4, dtype=np.uint8) * (len(classes) - 1)).save(tmp_path / "data/masks/test/a.png")
    np.savez(tmp_path / "saved/a.npz", **arrays)
    finished = cli("score", tmp_path / "saved", "--data", tmp_path / "data", "--out", tmp_path / "out")
    assert finished.code != 0
    assert message in finished.err
