"""`segdepth compare`, on results that a `Scorer` saved."""

import csv
import shutil

import numpy as np
import pytest
from data import builders
from evaluation.scenes import read
from metrics.made_up import only, part, predictions, scorer
from pytest import approx
from scipy import stats

from segdepth import SegdepthError

IMAGES = 16
BATCH = predictions(images=IMAGES, size=(8, 10)) | {"ids": np.arange(IMAGES)}
ERRORS = (BATCH["depth"] - BATCH["true_depth"]) * np.geomspace(0.1, 3, IMAGES, dtype=np.float32)[:, None, None]
BATCH["depth"] = BATCH["true_depth"] + ERRORS
WORSE = BATCH | {"depth": BATCH["true_depth"] + 1.02 * ERRORS}
QUICK = ["miou", "rmse"]


def save(folder, batch, **settings):
    counting = scorer(**settings)
    counting.update(**batch)
    counting.save(folder)
    return folder


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save(tmp_path_factory.mktemp("results") / "base", BATCH)


def test_pairing_finds_a_gap_far_smaller_than_the_spread_between_images(cli, base, tmp_path):
    worse = save(tmp_path / "=worse", part(WORSE, slice(None, None, -1)))
    finished = cli("compare", base, worse / "scores.json", "--out", tmp_path / "out")
    assert finished.code == 0, finished.err
    found = read(tmp_path / "out", "comparison.json")
    rmse, own = found["depth"]["scores"]["rmse"], read(base)["depth"]
    (pair,) = rmse["differences"]
    assert (pair["result"], pair["baseline"], pair["verdict"]) == ("=worse", "base", "worse")
    assert pair["difference"] == approx(0.02 * own["rmse"], rel=1e-4)
    assert rmse["values"]["base"] == {"value": own["rmse"], "interval": own["intervals"]["rmse"]}
    assert rmse["values"]["=worse"]["value"] < own["intervals"]["rmse"][1]

    valid = (BATCH["true_depth"] >= 0.5) & (BATCH["true_depth"] <= 60)
    sums = ((ERRORS**2 * valid).sum((1, 2)), valid.sum((1, 2)))
    draws = stats.bootstrap(
        sums, lambda a, b: 0.02 * np.sqrt(a.sum() / b.sum()), paired=True, method="percentile", random_state=0
    )
    assert pair["interval"] == approx(list(draws.confidence_interval), rel=0.08)

    for name in ("miou", "auroc", "thresholds/median/pavpu"):
        (same,) = found["segmentation"]["scores"][name]["differences"]
        assert (same["difference"], same["interval"], same["verdict"]) == (0, [0, 0], "within noise")
    assert found["depth"]["scores"]["delta1"]["better"] == "higher"
    assert f"{pair['difference']:+.4f}" in finished.out
    with (tmp_path / "out" / "comparison.csv").open(newline="") as file:
        lines = list(csv.reader(file))
    assert ["depth", "rmse", "'=worse", "base", *map(str, [pair["difference"], *pair["interval"]]), "1"] in lines


def test_every_pair_is_compared_on_what_it_shares(cli, base, tmp_path):
    depth_only = save(tmp_path / "x" / "base", only(WORSE, "depth", "true_depth", "ids"), scores=["rmse", "nll"])
    assert cli("compare", depth_only, base, base, "--out", tmp_path / "out").code == 0
    found = read(tmp_path / "out", "comparison.json")
    assert found["results"] == ["x/base", f"{base.parent.name}/base", f"{base.parent.name}/base (2)"]
    verdicts = [pair["verdict"] for pair in found["depth"]["scores"]["rmse"]["differences"]]
    assert verdicts == ["better", "better", "within noise"]
    assert len(found["depth"]["scores"]["nll"]["differences"]) == 1


def test_other_protocols_are_refused_unless_one_is_chosen(cli, base, tmp_path):
    paper = save(tmp_path / "paper", BATCH, protocol="paper", scores=["thresholds"])
    refused = cli("compare", base, paper, "--out", tmp_path / "out")
    assert (refused.code, "'masked' and paper 'paper'" in refused.err) == (1, True)
    assert cli("compare", base, paper, "--out", tmp_path / "out", "--protocol", "paper").code == 0
    values = read(tmp_path / "out", "comparison.json")["depth"]["scores"]["thresholds/mean/pavpu"]["values"]
    assert values["base"]["value"] == approx(read(paper)["depth"]["thresholds"]["mean"]["pavpu"])


@pytest.mark.parametrize(
    ("batch", "settings", "cause"),
    [
        (part(BATCH, slice(1, None)), {}, "different frames (16 and 15 with segmentation; '0' is only in base)"),
        (BATCH | {"ids": BATCH["ids"][::-1]}, {}, "their segmentation truth for '0' differs"),
        (BATCH | {"true_depth": BATCH["true_depth"] * 1.0001}, {}, "their depth truth for '0' differs"),
        (BATCH, {"depth_range": (0.5, 50)}, "depth_range was [0.5, 60.0] and is now [0.5, 50.0]"),
        (BATCH, {"bins": 10}, "bins was 15 and is now 10"),
    ],
)
def test_results_on_other_truth_are_refused(cli, base, tmp_path, batch, settings, cause):
    finished = cli(
        "compare", base, save(tmp_path / "other", batch, scores=QUICK, **settings), "--out", tmp_path / "out"
    )
    assert finished.code == 1
    assert cause in finished.err
    assert not (tmp_path / "out").exists()


def test_what_is_no_pair_of_results_is_refused(cli, base, tmp_path):
    def error(*folders):
        return cli("compare", *folders, "--out", tmp_path / "out").err

    assert "at least two results" in error(base)
    assert f"{tmp_path} has no scores.json" in error(base, tmp_path)
    classes = save(tmp_path / "classes", BATCH, scores=["miou"])
    assert "classes shares no task" in error(classes, save(tmp_path / "depth", BATCH, scores=["rmse"]))
    shutil.copy(base / "images.npz", classes)
    assert "images.npz does not belong" in error(base, classes)
    (classes / "images.npz").write_bytes(b"PK")
    assert "images.npz is truncated" in error(base, classes)
    (classes / "scores.json").write_text('{"format": 2}')
    assert "Upgrade segdepth" in error(base, classes)


def test_a_comparison_never_replaces_one_of_its_results(cli, base, tmp_path):
    copy = shutil.copytree(base, tmp_path / "copy")
    assert "where it could be lost" in cli("compare", base, copy, "--out", copy, "--overwrite").err
    assert read(copy) == read(base)


def test_the_rain_patterns_of_a_frame_are_no_more_evidence_than_the_frame(cli, tmp_path):
    data, saved, rainy = tmp_path / "data", tmp_path / "saved", scorer(depth_range=(0.001, 100), scores=["rmse"])
    saved.mkdir()
    for number in range(6):
        frame = f"lindau_00000{number}_000019"
        scene = builders.cityscapes_frame(data, frame)
        patterns = [f"{frame}_rain_{builders.RAIN[1]}_pattern_{pattern}" for pattern in range(1, 5)]
        for name in (frame, *patterns):
            np.savez(saved / f"{name}.npz", depth=scene.depth + number)
        for name in patterns:
            builders.weather(data, name, scene)
            rainy.update(depth=[scene.depth + number], true_depth=[scene.depth], ids=[name])
    for split in ("val-rain-clear", "val-rain-1"):
        cli("score", saved, "--data", data, "--split", split, "--scores", "rmse,intervals", "--out", tmp_path / split)
    clear, rain = (read(tmp_path / split)["depth"] for split in ("val-rain-clear", "val-rain-1"))
    assert (rain["images"], rain["intervals"]["rmse"]) == (24, approx(clear["intervals"]["rmse"]))

    rainy.save(tmp_path / "own")
    assert cli("compare", tmp_path / "own", tmp_path / "val-rain-1", "--out", tmp_path / "out").code == 0
    rmse = read(tmp_path / "out", "comparison.json")["depth"]["scores"]["rmse"]
    assert rmse["values"]["own"]["interval"] == approx(clear["intervals"]["rmse"])
    assert rmse["differences"][0]["interval"] == approx([0, 0], abs=1e-5)


def test_a_scorer_saves_only_named_images_and_keeps_an_earlier_result(base, tmp_path):
    with pytest.raises(SegdepthError, match="Pass ids"):
        save(tmp_path, BATCH | {"ids": None}, scores=QUICK)
    with pytest.raises(SegdepthError, match="already holds a result"):
        save(base, WORSE, scores=QUICK)
