"""`segdepth score` on .npy and PNG files, and on relative depth."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from evaluation.scenes import IDS, NAMES, frames, read, write_dataset, write_predictions
from metrics.made_up import DEPTH_RANGE, only, scores
from PIL import Image
from pytest import approx

from segdepth.core.domain import Domain
from segdepth.core.fusion import fuse
from segdepth.core.sample import Sample
from segdepth.data.layouts import open_dataset

BATCH = frames()
EXPECTED = scores(BATCH)
LABELS = BATCH["probs"].argmax(1)
MILLIMETRES = (BATCH["depth"].clip(max=65) * 1000).round().astype(np.uint16)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), BATCH)


@pytest.fixture
def save(tmp_path):
    def save(pattern, maps):
        for name, values in zip(IDS, maps, strict=True):
            path = tmp_path / "saved" / pattern.format(name)
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.suffix == ".npy":
                np.save(path, values)
            else:
                Image.fromarray(values).save(path)

    return save


@pytest.fixture
def score(cli, data, tmp_path):
    return lambda *more, out="out": cli("score", tmp_path / "saved", "--data", data, "--out", tmp_path / out, *more)


def succeeded(finished, out):
    assert finished.code == 0, finished.err
    return read(out)


@pytest.mark.parametrize("form", ["png", "npy", "colours"])
def test_labels_alone_give_accuracy_and_no_calibration(save, score, data, tmp_path, form):
    colours = np.array(open_dataset(data).domain.colours, np.uint8)
    maps = {"png": LABELS.astype(np.uint8), "npy": LABELS, "colours": colours[LABELS]}[form]
    save("{}.npy" if form == "npy" else "{}.png", maps)
    found = succeeded(score(), tmp_path / "out")["segmentation"]
    assert only(found, "miou", "pixel_accuracy") == approx(only(EXPECTED["segmentation"], "miou", "pixel_accuracy"))
    assert {found[name] for name in ("ece", "ace", "smece", "nll", "brier", "auroc", "uncertainty")} == {None}
    assert "without probabilities" in (tmp_path / "out" / "report.html").read_text()


@pytest.mark.parametrize("classes", [BATCH["probs"], np.log(BATCH["probs"])[:, None]])
def test_arrays_in_files_of_their_own_score_as_in_one(save, score, tmp_path, classes):
    save("{}.npy", classes)
    save("depth/{}.npy", BATCH["depth"])
    save("{}_depth_var.npy", BATCH["depth_var"])
    found = succeeded(score("--no-images", "--scores", "ece,nll,auroc"), tmp_path / "out")
    for task in ("segmentation", "depth"):
        assert only(found[task], "nll", "auroc") == approx(only(EXPECTED[task], "nll", "auroc"), rel=1e-4)


def test_whole_numbers_need_their_unit(save, score, tmp_path):
    save("{}.png", MILLIMETRES)
    assert "--depth-unit 0.001" in score().err
    found = succeeded(score("--depth-unit", 0.001, "--scores", "rmse", "--overwrite"), tmp_path / "out")
    expected = scores({"depth": MILLIMETRES / 1000, "true_depth": BATCH["true_depth"]})
    assert found["depth"]["rmse"] == approx(expected["depth"]["rmse"])
    assert "--overwrite" in score("--depth-unit", 0.002, "--scores", "rmse").err


def test_a_label_may_be_void_only_where_the_truth_is(save, score, tmp_path):
    save("{}.png", BATCH["labels"].astype(np.uint8))
    assert succeeded(score("--scores", "miou"), tmp_path / "out")["segmentation"]["miou"] == 1
    for value, cause in ((255, "has void (255)"), (9, "holds the value 9")):
        save("{}.png", np.full_like(LABELS, value, np.uint8))
        assert cause in score(out=str(value)).err


def test_our_own_pictures_bring_their_steps_and_their_order_of_classes(score, tmp_path):
    maps = {key: torch.from_numpy(BATCH[key]) for key in ("probs", "depth", "depth_var")}
    fused = fuse([Sample(**maps | {"probs": maps["probs"].flip(1)})], (12, 16))
    domain = Domain("", tuple(NAMES[::-1]), depth_range=DEPTH_RANGE)
    for index, name in enumerate(IDS):
        image = torch.zeros(12, 16, 3, dtype=torch.uint8)
        replace(fused[index], image=image, domain=domain).save(tmp_path / "saved", name, overview=False)
    index = {"format": 1, "models": {"digest": {"classes": domain.classes}}, "images": {}}
    (tmp_path / "saved" / "predictions.json").write_text(json.dumps(index))
    found = succeeded(score(), tmp_path / "out")
    for task, names in (("segmentation", ("miou", "auroc")), ("depth", ("rmse", "auroc"))):
        assert only(found[task], *names) == approx(only(EXPECTED[task], *names), abs=0.01)
    assert found["segmentation"]["ece"] is None


def test_every_output_says_that_depth_was_aligned(cli, score, tmp_path):
    write_predictions(tmp_path / "saved", BATCH | {"depth": 1.6 * BATCH["depth"]}, keys=["depth"])
    wanted = "--scores", "rmse,scale_ratio,intervals"
    plain, aligned = score(*wanted, out="plain"), score(*wanted, "--align", "scale", out="aligned")
    for text in (plain.out, (tmp_path / "plain" / "report.html").read_text()):
        assert "1.6× too far" in text and "was aligned" not in text
    refused = cli("compare", tmp_path / "plain", tmp_path / "aligned", "--out", tmp_path / "mixed")
    assert refused.code and "align" in refused.err
    compared = cli("compare", tmp_path / "aligned", tmp_path / "aligned", "--out", tmp_path / "both")
    assert "was aligned" in aligned.out and "was aligned" in compared.out
    files = [path for name in ("aligned", "both") for path in (tmp_path / name).rglob("[!.]*.*")]
    texts = [
        path for path in files if path.suffix in (".csv", ".tex", ".html") or path.stem in ("scores", "comparison")
    ]
    assert len(texts) > 8
    assert not [path for path in texts if "aligned" not in path.read_text()]


def test_saved_relative_depth_is_refused_without_an_alignment(score, tmp_path):
    batch = BATCH | {"depth_kind": ["relative"] * len(IDS)}
    write_predictions(tmp_path / "saved", batch, keys=["depth", "depth_kind"])
    assert "--align scale" in score().err
    assert score("--align", "scale", "--scores", "rmse", "--overwrite").code == 0


def test_a_datasets_groups_are_resampled_and_named(cli, tmp_path):
    ids = ["one_1", "one_2", "two_1", "two_2"]
    data, saved = write_dataset(tmp_path / "data", BATCH, ids), write_predictions(tmp_path / "saved", BATCH, ids)
    arguments = "score", saved, "--data", data, "--scores", "rmse,intervals", "--no-images", "--out"
    assert "resample 4 images" in cli(*arguments, tmp_path / "single").out
    with (data / "dataset.toml").open("a") as file:
        file.write('groups = "{group}_*"\n')
    assert "--overwrite" in cli(*arguments, tmp_path / "single").err
    assert "resample 2 groups" in cli(*arguments, tmp_path / "grouped").out
    assert (
        "resample 2 groups" in cli("compare", tmp_path / "single", tmp_path / "grouped", "--out", tmp_path / "both").out
    )
    report = (tmp_path / "both" / "report.html").read_text()
    assert "resamplings of 2 groups of frames." in report
