import json
import shutil

import pytest
import tiny
import torch
from sklearn.metrics import jaccard_score, root_mean_squared_error

import segdepth
from segdepth.data.layouts import open_dataset


@pytest.fixture
def evaluate(cli, trained, streets, tmp_path):
    def evaluate(*arguments, model=trained, data=streets):
        finished = cli("evaluate", model, "--data", data, "--out", tmp_path / "out", "--device", "cpu", *arguments)
        file = tmp_path / "out/scores.json"
        return finished, json.loads(file.read_text()) if finished.code == 0 else None

    return evaluate


def test_reports_the_papers_columns(evaluate, trained, streets):
    finished, scores = evaluate()
    for column in ("mIoU", "ECE", "RMSE", "p(acc|cer)", "p(unc|inacc)", "PAvPU", "robust2", "Inference time"):
        assert column in finished.out
    assert "has seen" not in finished.err
    assert (scores["images"], scores["model"]["method"]) == (4, "deep ensemble of 2 members")
    assert scores["time"]["runs"] >= 3

    examples, predictor = list(open_dataset(streets).split()), segdepth.load(trained, device="cpu")
    labels, depth = (torch.stack([getattr(example, name) for example in examples]) for name in ("labels", "depth"))
    prediction = predictor.batch(torch.stack([example.image for example in examples]))
    labelled, measured = labels >= 0, (depth >= 0.5) & (depth <= 80)
    miou = jaccard_score(labels[labelled], prediction.labels[labelled], average="macro")
    assert scores["segmentation"]["miou"] == pytest.approx(miou, abs=1e-4)
    assert scores["depth"]["rmse"] == pytest.approx(
        root_mean_squared_error(depth[measured], prediction.depth[measured])
    )


def test_equals_predict_and_then_score(evaluate, cli, trained, streets, tmp_path):
    _, scores = evaluate("--protocol", "paper")
    images = next(folder for folder in streets.glob("image*/test"))
    cli(
        "predict",
        images,
        "--model",
        trained,
        "--out",
        tmp_path / "saved",
        "--arrays",
        "--no-overview",
        "--device",
        "cpu",
    )
    cli("score", tmp_path / "saved", "--data", streets, "--protocol", "paper", "--out", tmp_path / "scored")
    scored = json.loads((tmp_path / "scored/scores.json").read_text())
    for task in ("segmentation", "depth"):
        scores[task].pop("calibrated", None)  # saved arrays hold no sets, intervals or masks
        assert scored[task] == scores[task]


def test_seen_frames_are_known_whatever_they_are_called_and_the_others_are_scored_apart(evaluate, streets, tmp_path):
    _, clean = evaluate("--shift", "noise:1")
    assert (clean["seen"], "unseen" in clean) == ({}, False)
    data = shutil.copytree(streets, tmp_path / "data")
    for file in list(data.glob("*/train/*.*")):
        file.rename(file.parents[1] / "test" / f"renamed-{file.name}")
    for more in (["--overwrite"], []):
        finished, scores = evaluate("--shift", "noise:1", *more, data=data)
        assert "has seen 12 of these 16 frames (10 in training, 2 in calibration)" in finished.err
        assert "on 4 unseen images" in finished.out
    assert scores["seen"] == {"training": 10, "calibration": 2}
    for task, name in (("segmentation", "miou"), ("depth", "rmse")):
        assert scores["unseen"][task][name] == pytest.approx(clean[task][name])
        assert scores[task][name] != pytest.approx(clean[task][name])


def test_the_working_size_is_shown_and_can_be_changed(evaluate):
    finished, own = evaluate("--scores", "nll")
    assert f"Working size: {own['model']['input']}" in finished.out
    assert "other settings" in evaluate("--scores", "nll", "--size", "64x128")[0].err
    _, larger = evaluate("--scores", "nll", "--size", "64x128", "--overwrite")
    assert "128" in larger["model"]["input"] and "128" not in own["model"]["input"]
    assert larger["depth"]["nll"] != own["depth"]["nll"]
    assert "--size big is no size" in evaluate("--size", "big")[0].err


def test_a_model_is_never_replaced_by_its_own_results(cli, trained, streets, tmp_path):
    model = shutil.copytree(trained, tmp_path / "model")
    for command in (["evaluate", model, "--data", streets], ["predict", streets, "--model", model]):
        assert "where it could be lost" in cli(*command, "--out", model, "--overwrite").err
    assert (model / "model.json").exists()


def test_a_shift_is_labelled_as_simulated_and_is_other_work(evaluate):
    _, clear = evaluate()
    assert evaluate()[1] == clear
    assert "shift.kind was the default and is now 'fog'" in evaluate("--shift", "fog:1.5")[0].err
    finished, foggy = evaluate("--shift", "fog:1.5", "--overwrite")
    assert "simulated fog" in finished.out
    assert foggy["shift"]["simulated"] is True
    assert foggy["segmentation"]["nll"] != clear["segmentation"]["nll"]


def test_classes_are_matched_by_name_or_refused(evaluate, cli, streets, tmp_path):
    def stock(names, order=slice(None)):
        model = tiny.checkpoint(tmp_path / "stock", task="ForSemanticSegmentation", id2label=dict(enumerate(names)))
        for weights in model.decode_head.classifier.parameters():
            weights.data = weights.data[order]
        model.save_pretrained(tmp_path / "stock")
        return evaluate("--overwrite", "--scores", "miou,nll", model=tmp_path / "stock")

    classes = open_dataset(streets).domain.classes
    _, straight = stock(classes)
    assert straight["depth"] is None
    shutil.copytree(tmp_path / "out", tmp_path / "straight")
    order = [*range(3, 10), *range(3)]
    _, rotated = stock([classes[index] for index in order], order)
    for name in ("miou", "nll"):
        assert rotated["segmentation"][name] == pytest.approx(straight["segmentation"][name])
    assert cli("compare", tmp_path / "straight", tmp_path / "out", "--out", tmp_path / "both").code == 0

    assert "3 classes" in stock(classes[:3])[0].err
    assert "cannot be matched by name" in stock([classes[1], classes[0], "another name", *classes[3:]])[0].err
    assert "none of the scores can be computed" in evaluate("--scores", "rmse", model=tmp_path / "stock")[0].err
