"""`segdepth predict`: which files it reads, and what it writes."""

import hashlib
import json
import shutil
import sys

import numpy as np
import pytest
import tiny
import torch
from PIL import Image

import segdepth
from segdepth.models.encoder import Encoder


@pytest.fixture
def photos(tmp_path):
    folder = tmp_path / "photos [été]"
    (folder / "trip").mkdir(parents=True)
    Image.fromarray(tiny.images(1, 50, 70)[0].numpy()).save(folder / "a.v2.png")
    Image.fromarray(tiny.images(1, 90, 40, seed=1)[0].numpy()).save(folder / "trip/B.JPG")
    (folder / "._a.png").write_bytes(b"litter")
    return folder


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """A SegFormer checkpoint that stretches images to 64 x 64."""
    folder = tmp_path_factory.mktemp("stock")
    tiny.checkpoint(folder, task="ForSemanticSegmentation")
    (folder / "preprocessor_config.json").write_text('{"size": 64}')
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


def test_every_format_is_predicted_and_what_cannot_be_is_named_with_a_remedy(predict, stock, tmp_path):
    pillow_heif = pytest.importorskip("pillow_heif")
    (folder := tmp_path / "phone").mkdir()
    picture = Image.fromarray(tiny.images(1, 48, 64)[0].numpy())
    names = ["a.jfif", "b.avif", "c.ppm", "d.gif", "e.tif", "f.webp", "g.bmp", "h.tga", "IMG_1.JPG"]
    for name in names:
        picture.save(folder / name)
    for name in ("IMG_1.HEIC", "IMG_2.HEIC"):
        pillow_heif.from_pillow(picture).save(folder / name)
    for name in ("IMG_1.MOV", "IMG_2.MOV", "walk.mp4"):
        (folder / name).write_bytes(b"\0\0\0\x18ftypmp42" + bytes(100))
    picture.save(folder / "IMG_1.DNG", "TIFF")
    picture.save(folder / "scan.tif", save_all=True, append_images=[picture])
    (folder / "notes.txt").write_text("not a picture")

    finished = predict(folder, "--no-overview", model=stock)
    assert (finished.code, finished.out.endswith(": 11 predicted, 5 failed\n")) == (1, True)
    for text in (
        "IMG_1.MOV as a video",
        "walk.mp4 as a video",
        "DNG is a camera raw",
        "scan.tif has 2 pages",
    ):
        assert text in finished.err
    sources = {name.partition(".")[0]: name for name in names} | {"IMG_1.HEIC": "IMG_1.HEIC", "IMG_2": "IMG_2.HEIC"}
    assert {id: (entry["source"], entry["sha256"]) for id, entry in index(tmp_path)["images"].items()} == {
        id: (str(folder / name), hashlib.sha256((folder / name).read_bytes()).hexdigest())
        for id, name in sources.items()
    }


def test_a_heic_photo_without_the_extra_is_named_with_it(predict, stock, photos, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    (photos / "IMG_1.HEIC").write_bytes(bytes(100))
    finished = predict(photos, "--no-overview", model=stock)
    assert finished.code == 1 and "2 predicted, 1 failed" in finished.out
    assert "IMG_1.HEIC is a HEIC photo" in finished.err and "segdepth[heic]" in finished.err


def test_few_bits_stored_in_16_are_refused_until_they_are_given(predict, stock, tmp_path):
    grey = tiny.images(1, 40, 50)[0, ..., 0].numpy()
    (folder := tmp_path / "camera").mkdir()
    Image.fromarray(grey).save(folder / "eight.png")
    Image.fromarray(grey.astype(np.uint16) << 4).save(folder / "twelve.png")
    refused = predict(folder, "--no-overview", model=stock)
    assert refused.code == 1 and "twelve.png" in refused.err and "--bits 12" in refused.err
    assert predict(folder, "--no-overview", "--bits", 12, model=stock).code == 0
    assert (tmp_path / "out/twelve.entropy.png").read_bytes() == (tmp_path / "out/eight.entropy.png").read_bytes()
    assert "2 already there" in predict(folder, "--no-overview", "--bits", 12, model=stock).out
    assert "2 predicted" in predict(folder, "--no-overview", "--bits", 14, model=stock).out


def test_the_working_size_is_shown_recorded_and_can_be_changed(predict, stock, photos, tmp_path):
    photo = photos / "a.v2.png"
    assert "stretched to 64x64" in predict(photo, "--no-overview", model=stock).err
    assert "working size" in predict(photo, "--size", "whole", model=stock).err
    for text, size, shown in (("32x48", (32, 48), "32x48"), ("whole", "whole", "own size")):
        assert shown in predict(photo, "--no-overview", "--size", text, "--overwrite", model=stock).err
        (model,) = index(tmp_path)["models"].values()
        assert shown in model["input"]
        expected = segdepth.load(stock, device="cpu", size=size)(photo).labels
        np.testing.assert_array_equal(Image.open(tmp_path / "out/a.v2.labels.png"), expected)


def test_a_model_with_too_few_frames_for_an_alarm_says_null(predict, photos, tmp_path):
    predict(photos, "--no-overview")
    file = tmp_path / "out/predictions.json"
    assert [entry["unfamiliar"] for entry in index(tmp_path)["images"].values()] == [None, None]
    # As the first release wrote it.
    file.write_text(file.read_text().replace('"unfamiliar": null', '"unfamiliar": false'))
    assert "2 already there" in predict(photos, "--no-overview").out
    assert [entry["unfamiliar"] for entry in index(tmp_path)["images"].values()] == [None, None]


def test_one_name_in_two_sources_is_refused_before_any_work(predict, photos, tmp_path):
    shutil.copy(photos / "a.v2.png", tmp_path)
    assert "both have the id 'a.v2'" in predict(photos, tmp_path / "a.v2.png").err
    assert not (tmp_path / "out").exists()


def test_it_adds_to_its_folder_and_keeps_what_is_there(predict, photos, tmp_path):
    predict(photos / "a.v2.png")
    written = (tmp_path / "out/a.v2.depth.png").stat().st_mtime_ns
    assert "1 predicted, 1 already there" in predict(photos).out
    assert (tmp_path / "out/a.v2.depth.png").stat().st_mtime_ns == written
    assert "2 predicted" in predict(photos, "--arrays").out


def test_another_image_or_model_replaces_a_prediction_only_when_asked(predict, stock, photos, tmp_path):
    predict(photos, "--arrays")
    assert "from another model" in predict(photos, model=stock).err
    Image.new("RGB", (40, 40)).save(photos / "a.v2.png")
    assert "'a.v2' from another image" in predict(photos).err
    assert predict(photos / "a.v2.png", "--overwrite", model=stock).code == 0
    endings = sorted(file.name.removeprefix("a.v2.") for file in (tmp_path / "out").glob("a.v2.*"))
    assert endings == ["entropy.png", "labels.png", "overview.png"]
    assert (tmp_path / "out/trip/B.npz").exists()
    assert len(index(tmp_path)["models"]) == 2


def test_no_output_of_segdepth_is_an_input(predict, cli, stock, streets, photos, tmp_path):
    predict(photos, out=photos / "a", model=stock)
    shutil.copytree(photos / "a", photos / "copied", ignore=shutil.ignore_patterns(".*"))
    segdepth.load(stock)(photos / "a.v2.png").save(photos, "saved")
    cli("data", "check", streets, "--out", photos / "check")
    assert list(photos.glob("check/*.png"))
    for mine in ("a/mine.png", "mine.depth.png"):
        shutil.copy(photos / "a.v2.png", photos / mine)
    assert predict(photos, "--no-overview", model=stock).code == 0
    assert set(index(tmp_path)["images"]) == {"a.v2", "trip/B", "a/mine", "mine.depth"}
    assert "only files that segdepth wrote" in predict(photos / "a/trip", model=stock).err


def test_mistakes_get_one_message(predict, photos, tmp_path):
    (tmp_path / "empty").mkdir()
    assert "holds no image" in predict(tmp_path / "empty").err
    assert "missing.png does not exist" in predict(tmp_path / "missing.png").err
    assert "dropout rate of pair is 0" in predict(photos, "--samples", 5).err
    assert "already holds other files" in predict(photos / "a.v2.png", out=photos).err


def test_a_name_that_is_too_long_does_not_stop_the_others(predict, photos):
    shutil.copy(photos / "a.v2.png", photos / f"{'0' * 245}.png")
    for _ in range(2):
        finished = predict(photos, "--no-overview")
        assert "too long a name" in finished.err
        assert finished.out.strip().endswith(("2 predicted, 1 failed", "2 already there, 1 failed"))


def test_running_out_of_memory_gets_one_message(predict, photos):
    def exhausted(module, inputs):
        if isinstance(module, Encoder):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")

    with torch.nn.modules.module.register_module_forward_pre_hook(exhausted):
        finished = predict(photos)
    assert (finished.code, finished.err.splitlines()[-1].startswith("Error: Out of memory")) == (1, True)


def test_a_model_with_other_class_names_is_another_model(predict, photos, trained, tmp_path):
    predict(photos)
    file = shutil.copytree(trained, tmp_path / "renamed") / "model.json"
    file.write_text(file.read_text().replace('"road"', '"street"'))
    assert "from another model" in predict(photos, model=file.parent).err
