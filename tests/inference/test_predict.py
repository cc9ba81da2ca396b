import json
import shutil

import numpy as np
import pytest
import tiny
import torch
from PIL import Image

import segdepth
from segdepth.core.domain import Domain
from segdepth.inference.writers import labels_png, measure_png, step_for


@pytest.fixture
def photos(tmp_path):
    folder = tmp_path / "photos [été]"
    (folder / "trip").mkdir(parents=True)
    Image.fromarray(tiny.images(1, 50, 70)[0].numpy()).save(folder / "a.v2.png")
    Image.fromarray(tiny.images(1, 90, 40, seed=1)[0].numpy()).save(folder / "trip/B.JPG")
    (folder / "._a.png").write_bytes(b"litter")
    return folder


@pytest.fixture
def predict(cli, trained, tmp_path):
    def predict(*arguments, model=trained, out=tmp_path / "out"):
        return cli("predict", *arguments, "--model", model, "--out", out, "--device", "cpu")

    return predict


def index(tmp_path):
    return json.loads((tmp_path / "out/predictions.json").read_text())


def test_the_files_hold_the_prediction(predict, photos, trained, tmp_path):
    finished, out = predict(photos, "--arrays"), tmp_path / "out"
    assert finished.code == 0
    assert "The arrays need 397.6 kB" in finished.err
    assert (index(tmp_path)["format"], list(index(tmp_path)["images"])) == (1, ["a.v2", "trip/B"])

    predictor = segdepth.load(trained, device="cpu")
    expected, files = predictor(photos / "trip/B.JPG"), index(tmp_path)["images"]["trip/B"]["files"]
    labels = Image.open(out / "trip/B.labels.png")
    assert (labels.mode, tuple(labels.getpalette()[3:6])) == ("P", predictor.domain.colours[1])
    np.testing.assert_array_equal(labels, expected.labels)
    measures = {"depth": expected.depth, "depth_std": expected.depth_var.sqrt(), "entropy": expected.entropy}
    for name, values in measures.items():
        picture, step = Image.open(out / files[name]["file"]), files[name]["step"]
        assert (picture.mode, picture.text["unit"], float(picture.text["step"])) == ("I;16", files[name]["unit"], step)
        np.testing.assert_allclose(np.asarray(picture) * step, values, atol=0.51 * step)
    with np.load(out / "trip/B.npz") as arrays:
        assert set(arrays) == {"format", "probs", "depth", "depth_var", "entropy_epistemic", "depth_var_epistemic"}
        for name in set(arrays) - {"format"}:
            np.testing.assert_array_equal(arrays[name], getattr(expected, name), strict=True)
    assert Image.open(out / "trip/B.overview.png").width > 300


def test_an_unreadable_file_is_reported_and_the_others_are_done(predict, photos, tmp_path):
    (photos / "0.jpg").write_bytes(b"not a picture")
    finished = predict(photos, "--no-overview")
    assert finished.code == 1
    assert "0.jpg is damaged" in finished.err
    assert "2 predicted, 1 failed" in finished.out
    assert list(index(tmp_path)["images"]) == ["a.v2", "trip/B"]
    assert not list((tmp_path / "out").rglob("*overview*"))


def test_two_images_with_one_id_are_refused_before_any_work(predict, photos, tmp_path):
    shutil.copy(photos / "a.v2.png", photos / "a.v2.bmp")
    assert "both have the id 'a.v2'" in predict(photos).err
    assert not (tmp_path / "out").exists()


def test_it_adds_to_its_folder_and_keeps_what_is_there(predict, photos, tmp_path):
    predict(photos / "a.v2.png")
    written = (tmp_path / "out/a.v2.depth.png").stat().st_mtime_ns
    assert "1 predicted, 1 already there" in predict(photos).out
    assert (tmp_path / "out/a.v2.depth.png").stat().st_mtime_ns == written
    assert "2 predicted" in predict(photos, "--arrays").out


def test_another_image_or_model_replaces_a_prediction_only_when_asked(predict, photos, tmp_path):
    predict(photos, "--arrays")
    tiny.checkpoint(tmp_path / "stock", task="ForSemanticSegmentation")
    assert "from another model" in predict(photos, model=tmp_path / "stock").err
    Image.new("RGB", (40, 40)).save(photos / "a.v2.png")
    assert "'a.v2' from another image" in predict(photos).err
    assert predict(photos / "a.v2.png", "--overwrite", model=tmp_path / "stock").code == 0
    endings = sorted(file.name.removeprefix("a.v2.") for file in (tmp_path / "out").glob("a.v2.*"))
    assert endings == ["entropy.png", "labels.png", "overview.png"]
    assert (tmp_path / "out/trip/B.npz").exists()
    assert len(index(tmp_path)["models"]) == 2


def test_its_own_pictures_are_no_input(predict, photos):
    predict(photos, out=photos / "out")
    assert predict(photos, out=photos / "out").out.strip().endswith(": 2 already there")


def test_mistakes_get_one_message(predict, photos, tmp_path):
    (tmp_path / "empty").mkdir()
    assert "holds no image" in predict(tmp_path / "empty").err
    assert "missing.png does not exist" in predict(tmp_path / "missing.png").err
    assert "dropout rate of pair is 0" in predict(photos, "--samples", 5).err
    assert "already holds other files" in predict(photos / "a.v2.png", out=photos).err


@pytest.mark.parametrize(("classes", "mode"), [(2, "P"), (255, "P"), (1000, "I;16")])
def test_labels_keep_their_indices(tmp_path, classes, mode):
    labels_png(torch.arange(classes)[None], Domain("", tuple(map(str, range(classes))))).write(tmp_path / "a.png")
    picture = Image.open(tmp_path / "a.png")
    assert (picture.mode, np.asarray(picture)[0].tolist()) == (mode, list(range(classes)))


@pytest.mark.parametrize(("largest", "step"), [(0, 0.001), (65.5, 0.001), (65.6, 0.01), (7e3, 1)])
def test_the_step_holds_every_value(tmp_path, largest, step):
    assert step_for(largest, 1e-3) == step
    measure_png(torch.tensor([[0.0, largest]]), "m", step).write(tmp_path / "a.png")
    assert np.asarray(Image.open(tmp_path / "a.png")).tolist() == [[0, round(largest / step)]]


def test_a_name_that_is_too_long_does_not_stop_the_others(predict, photos):
    shutil.copy(photos / "a.v2.png", photos / f"{'0' * 245}.png")
    for _ in range(2):
        finished = predict(photos, "--no-overview")
        assert "too long a name" in finished.err
        assert finished.out.strip().endswith(("2 predicted, 1 failed", "2 already there, 1 failed"))


def test_running_out_of_memory_gets_one_message(predict, photos, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")

    monkeypatch.setattr(segdepth.Predictor, "__call__", exhausted)
    finished = predict(photos)
    assert (finished.code, finished.err.splitlines()[-1].startswith("Error: Out of memory")) == (1, True)


def test_a_model_with_other_class_names_is_another_model(predict, photos, trained, tmp_path):
    predict(photos)
    file = shutil.copytree(trained, tmp_path / "renamed") / "model.json"
    file.write_text(file.read_text().replace('"road"', '"street"'))
    assert "from another model" in predict(photos, model=file.parent).err
