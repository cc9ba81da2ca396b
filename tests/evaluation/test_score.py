"""`segdepth score`, as a user runs it."""

import csv
import io
import json
import shutil
import zipfile

import numpy as np
import pytest
import torch
from evaluation.scenes import IDS, NAMES, PREDICTED, frames, read, write_dataset, write_predictions
from metrics.made_up import assert_same, only, scores

from segdepth.core.fusion import fuse
from segdepth.core.sample import Sample
from segdepth.storage.arrays import prediction_arrays, write_arrays
from segdepth.storage.run_dir import open_run_dir

BATCH = frames()
FIRST = {key: BATCH[key][0] for key in PREDICTED}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), BATCH)


@pytest.fixture
def saved(tmp_path):
    return write_predictions(tmp_path / "saved [é]", BATCH)


@pytest.fixture
def score(cli, data, tmp_path):
    return lambda folder, *more, data=data: cli("score", folder, "--data", data, "--out", tmp_path / "out", *more)


def assert_as_scorer(out, batch, tolerance=1e-9, **settings):
    expected = scores(only(BATCH, "labels", "true_depth") | batch | {"ids": IDS}, classes=NAMES, **settings)
    assert_same(only(read(out), *expected), expected, tolerance)


def test_saved_predictions_score_as_in_a_scorer(score, saved, tmp_path):
    finished = score(saved)
    assert finished.code == 0, finished.err
    assert_as_scorer(tmp_path / "out", BATCH)
    found = read(tmp_path / "out")
    assert f"{found['segmentation']['miou']:.4f}" in finished.out
    assert f"{found['depth']['thresholds']['robust2']['pavpu']:.4f}" in finished.out
    assert (found["format"], found["protocol"], found["images"]) == (1, "masked", 4)

    with (tmp_path / "out" / "images.csv").open(newline="") as file:
        lines = {line["id"]: line for line in csv.DictReader(file)}
    assert set(lines) == {"a", "b b", "c.1", "'=1+1"}
    alone = scores({key: values[:1] for key, values in BATCH.items()})
    assert float(lines["a"]["depth/rmse"]) == pytest.approx(alone["depth"]["rmse"])
    assert float(lines["a"]["segmentation/miou"]) == pytest.approx(alone["segmentation"]["miou"])


def test_options_reach_the_scores(score, saved, tmp_path):
    options = "--protocol paper --scores auroc,thresholds --class-uncertainty confidence --depth-uncertainty relative"
    assert score(saved, *f"{options} --robust-factor 3 --class-threshold 0.1 --depth-threshold 0.2".split()).code == 0
    measures = {"class_uncertainty": "confidence", "depth_uncertainty": "relative"}
    rules = {"robust_factors": [3], "class_threshold": 0.1, "depth_threshold": 0.2}
    assert_as_scorer(tmp_path / "out", BATCH, protocol="paper", scores=["auroc", "thresholds"], **measures, **rules)


@pytest.mark.parametrize(
    "batch",
    [
        only(BATCH, "probs"),
        only(BATCH, "depth"),
        {"depth": np.stack([BATCH["depth"], 1.1 * BATCH["depth"]], 1)},
        {"logits": np.stack([np.log(BATCH["probs"]), BATCH["probs"]], 1)[..., ::4, ::4]},
        {key: BATCH[key].astype(np.float16) for key in ("probs", "depth")},
        only(BATCH, "probs", "depth") | {"class_uncertainty": -BATCH["depth"], "depth_uncertainty": BATCH["depth"]},
    ],
    ids=["classes", "depth", "depth samples", "small logit samples", "float16", "own measures"],
)
def test_every_form_of_the_format_is_scored(score, tmp_path, batch):
    finished = score(write_predictions(tmp_path / "saved", batch, keys=batch))
    assert finished.code == 0, finished.err
    assert_as_scorer(tmp_path / "out", batch)


def test_a_written_prediction_scores_as_its_samples_do(score, tmp_path):
    samples = {"logits": np.stack([np.log(BATCH["probs"]), BATCH["probs"]], 1)}
    samples |= {key: np.stack([BATCH[key], 1.1 * BATCH[key]], 1) for key in ("depth", "depth_var")}
    stream = (Sample(**{key: torch.from_numpy(each[:, draw]) for key, each in samples.items()}) for draw in (0, 1))
    fused = fuse(stream, (12, 16))
    for index, name in enumerate(IDS):
        write_arrays(tmp_path / "saved" / f"{name}.npz", prediction_arrays(fused[index]))
    with np.load(tmp_path / "saved" / "a.npz") as file:
        assert (file["format"], file["probs"].shape, file["depth_var"].dtype) == (1, (5, 12, 16), np.float32)
    assert score(tmp_path / "saved", "--class-uncertainty", "epistemic", "--depth-uncertainty", "aleatoric").code == 0
    assert_as_scorer(tmp_path / "out", samples, 1e-6, class_uncertainty="epistemic", depth_uncertainty="aleatoric")


@pytest.mark.parametrize(
    ("ids", "image", "names"),
    [
        (IDS, "{id}_rgb", [f"test/{name}_rgb" for name in IDS]),
        (IDS, "{id}/rgb", [f"{name}/rgb" for name in IDS]),
        (["1", "x/1", "y/1", "y/2"], "{id}_rgb", ["1", "x/1", "y/1_rgb", "2_rgb"]),
    ],
)
def test_a_file_is_found_by_id_or_by_image_name(score, tmp_path, ids, image, names):
    data = write_dataset(tmp_path / "data", BATCH, ids, image)
    finished = score(write_predictions(tmp_path / "saved", BATCH, names), "--scores", "rmse", data=data)
    assert finished.code == 0, finished.err
    assert read(tmp_path / "out")["depth"]["rmse"] == pytest.approx(scores(BATCH, scores=["rmse"])["depth"]["rmse"])


def rewrite(**changes):
    return lambda path: np.savez(path, **{key: each for key, each in (FIRST | changes).items() if each is not None})


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[1000] ^= 1
    path.write_bytes(content)


def claim_shape(*shape):
    def write(path):
        rewrite(probs=None)(path)
        header = io.BytesIO()
        np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr("probs.npy", header.getvalue())

    return write


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.unlink(), "is missing: 1 of the 4 frames"),
        (lambda path: path.write_bytes(path.read_bytes()[:2000]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (flip_a_byte, "damaged"),
        (claim_shape(5, 12, 16), "lacks data"),
        (claim_shape(5, 10**6, 10**6), "the limit is 8 GiB"),
        (lambda path: path.with_name("a_rgb.npz").write_bytes(path.read_bytes()), "match the frame 'a'"),
        (rewrite(probs=FIRST["probs"] * 2), "must sum to 1"),
        (rewrite(probs=FIRST["probs"].transpose(1, 2, 0)), "channels last"),
        (rewrite(probs=FIRST["probs"][:3]), "has 3 classes"),
        (rewrite(probs=FIRST["probs"][:, :6, :4]), "aspect ratio"),
        (rewrite(probs=np.array([{}])), "never unpickled"),
        (rewrite(logits=FIRST["probs"]), "both probs and logits"),
        (rewrite(depth=FIRST["depth"] * np.nan), "depth contains NaN"),
        (rewrite(depth_var=-FIRST["depth_var"]), "negative variance"),
        (rewrite(depth_var=None), "has no depth_var, but"),
        (rewrite(format=2), "Upgrade segdepth"),
        (lambda path: np.savez(path, FIRST["probs"]), "has arr_0"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(score, saved, tmp_path, spoil, cause):
    spoil(saved / "a.npz")
    finished = score(saved, "--scores", "miou,rmse")
    assert finished.code == 1
    assert str(saved / "a.npz") in finished.err
    assert cause in finished.err
    assert not (tmp_path / "out" / "scores.json").exists()


def test_an_unknown_array_is_mentioned(score, saved):
    rewrite(depth_std=FIRST["depth"])(saved / "a.npz")
    finished = score(saved, "--scores", "rmse")
    assert finished.code == 0
    assert "'depth_std'" in finished.err


def test_a_task_without_truth_is_mentioned(score, saved, data, tmp_path):
    toml = shutil.copytree(data, tmp_path / "data") / "dataset.toml"
    toml.write_text("\n".join(line for line in toml.read_text().splitlines() if not line.startswith("depth")))
    finished = score(saved, "--scores", "miou", data=toml)
    assert (finished.code, "has depth, which is not scored" in finished.err) == (0, True)


def test_depth_alone_can_be_scored_beside_other_classes(score, tmp_path):
    saved = write_predictions(tmp_path / "saved", BATCH | {"probs": BATCH["probs"][:, :3]})
    assert score(saved, "--scores", "rmse").code == 0
    assert_as_scorer(tmp_path / "out", BATCH, scores=["rmse"])


@pytest.mark.parametrize("inside", ["", "test/"])
def test_a_result_never_replaces_its_predictions(score, tmp_path, inside):
    with open_run_dir(tmp_path / "out", "predict", {}) as out:
        files = [out.file(f"{inside}{name}.npz") for name in IDS]
        write_predictions(out.path / inside, BATCH)
        out.file("predictions.json").write_text("{}")
    assert "is read from --out" in score(tmp_path / "out" / inside, "--overwrite").err
    assert all(file.exists() for file in files)


def test_a_result_holds_for_copies_of_its_inputs_but_not_for_other_truth(score, saved, data, tmp_path):
    first = score(saved, "--scores", "rmse")
    copy = shutil.copytree(data, tmp_path / "copy", copy_function=shutil.copy)
    moved = shutil.copytree(saved, tmp_path / "moved", copy_function=shutil.copy)
    assert score(moved, "--scores", "rmse", data=copy).out == first.out
    with (copy / "dataset.toml").open("a") as file:
        file.write("depth_unit = 0.5")
    finished = score(saved, "--scores", "rmse", data=copy)
    assert (finished.code, "data.content was" in finished.err) == (1, True)


def test_bad_options_are_named(score, saved):
    assert "did you mean rmse?" in score(saved, "--scores", "rsme").err
    assert "protocol = 'both'" in score(saved, "--protocol", "both").err
    assert "is no folder" in score(saved / "a.npz").err


def test_a_result_stays_until_it_is_overwritten(score, saved, tmp_path):
    result = tmp_path / "out" / "scores.json"
    first, written = score(saved, "--scores", "rmse"), result.stat().st_mtime_ns
    assert score(saved, "--scores", "rmse").out == first.out
    assert "protocol was the default and is now 'paper'" in score(saved, "--scores", "rmse", "--protocol", "paper").err
    rewrite(depth=FIRST["depth"] + 9)(saved / "a.npz")
    assert "predictions was" in score(saved, "--scores", "rmse").err
    assert result.stat().st_mtime_ns == written
    again = score(saved, "--scores", "rmse", "--overwrite")
    assert (again.code, again.out != first.out) == (0, True)


def write_index(folder, models, model_of):
    images = {name: {"model": model, "files": {}} for name, model in model_of.items()}
    models = {digest: {"name": "net", "classes": classes} for digest, classes in models.items()}
    (folder / "predictions.json").write_text(json.dumps({"format": 1, "models": models, "images": images}))


@pytest.mark.parametrize(("inside", "listed"), [("", IDS), ("test/", [f"test/{name}" for name in IDS]), ("", ["old"])])
def test_the_class_order_in_the_index_is_honoured(score, tmp_path, inside, listed):
    order = [2, 0, 1, 4, 3]
    folder = write_predictions(tmp_path / "saved" / inside, BATCH | {"probs": BATCH["probs"][:, order]})
    write_index(tmp_path / "saved", {"m": [NAMES[index] for index in order]}, dict.fromkeys(listed, "m"))
    assert score(folder, "--scores", "miou,ece").code == 0
    found, expected = read(tmp_path / "out")["segmentation"], scores(BATCH, classes=NAMES)["segmentation"]
    assert (found["miou"], found["ece"]) == pytest.approx((expected["miou"], expected["ece"]))
    assert found["per_class"]["name"] == [NAMES[index] for index in order]
    assert found["per_class"]["iou"] == pytest.approx([expected["per_class"]["iou"][index] for index in order])


def test_a_mix_of_two_models_is_refused_until_the_index_is_deleted(score, saved):
    write_index(saved, {"m": NAMES, "n": NAMES}, dict.fromkeys(IDS, "m") | {"a": "n"})
    finished = score(saved, "--scores", "rmse")
    assert finished.code == 1
    assert "mixes two models" in finished.err
    (saved / "predictions.json").unlink()
    assert score(saved, "--scores", "rmse").code == 0


def test_another_model_s_predictions_for_other_frames_do_no_harm(score, saved):
    write_index(saved, {"m": NAMES, "n": NAMES[::-1]}, dict.fromkeys(IDS, "m") | {"other": "n"})
    assert score(saved, "--scores", "miou").code == 0


def test_a_damaged_index_is_refused_and_another_program_s_is_passed_over(score, saved):
    (saved / "predictions.json").write_text('{"format": 1, "models": {"m": {"classes": 5}}}')
    assert "predictions.json is damaged" in score(saved, "--scores", "miou").err
    (saved / "predictions.json").write_text('[{"image_id": 1}]')
    assert score(saved, "--scores", "miou").code == 0


@pytest.mark.parametrize(
    ("change", "cause"),
    [(lambda depth: 1000 * depth, "millimetres"), (np.reciprocal, "inverse")],
    ids=["mm", "inverse"],
)
def test_depth_that_is_not_in_metres_is_refused_unless_the_check_is_off(score, tmp_path, change, cause):
    saved = write_predictions(tmp_path / "saved", {"depth": change(BATCH["depth"])}, keys=["depth"])
    finished = score(saved, "--scores", "rmse")
    assert finished.code == 1
    assert cause in finished.err and "--no-check" in finished.err
    assert score(saved, "--scores", "rmse", "--no-check").code == 0
