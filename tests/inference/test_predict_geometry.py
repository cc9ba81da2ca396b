"""`segdepth predict` with cameras, known depths, points and relative depth, and what its files say of trust."""

import csv
import json
from dataclasses import replace

import numpy as np
import pytest
import stock
import tiny
from PIL import ExifTags, Image, ImageDraw

import segdepth
from segdepth.core.calibration import Calibration, LensCalibration, OodThreshold, TrustThreshold
from segdepth.core.devices import seeded
from segdepth.models.encoder import create_encoder
from segdepth.models.model import Model
from segdepth.models.network import Architecture, Network

IMAGE = tiny.images(1, 48, 64)[0].numpy()
EVERYTHING = TrustThreshold(risk=0.1, frames=10, threshold=1e6, kept=1)
LENS = LensCalibration(relative_focal=1, depth_trust=EVERYTHING)  # 60° across
CALIBRATION = Calibration(class_trust=EVERYTHING, depth_trust=EVERYTHING, lenses=(LENS,))


@pytest.fixture(scope="module")
def model(mit, tmp_path_factory):
    """It uses the camera, and trusts everything through its one calibrated lens."""
    architecture = Architecture(classes=4, depth=True, neck={"width": 16}, focal_range=(20, 200))
    with seeded(0):
        network = tiny.enliven(Network(create_encoder(str(mit), False), architecture)).eval()
    folder = tmp_path_factory.mktemp("model")
    segdepth.Predictor(replace(Model.of(network), calibration=CALIBRATION)).save(folder)
    return folder


@pytest.fixture
def photo(tmp_path):
    (tmp_path / "photos").mkdir()
    Image.fromarray(IMAGE).save(tmp_path / "photos/a.png")
    return tmp_path / "photos/a.png"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def predict(cli, model, out):
    def predict(*arguments, model=model):
        return cli("predict", *arguments, "--model", model, "--out", out, "--device", "cpu")

    return predict


@pytest.fixture
def drawn(monkeypatch):
    """Every string that is drawn into a picture."""
    words, draw = [], ImageDraw.ImageDraw.text

    def spy(self, position, line, *rest):
        words.append(line)
        draw(self, position, line, *rest)

    monkeypatch.setattr(ImageDraw.ImageDraw, "text", spy)
    return words


def entry(out, id="a"):
    return json.loads((out / "predictions.json").read_text())["images"][id]


def depth(out, id="a"):
    return np.asarray(Image.open(out / f"{id}.depth.png")) * entry(out, id)["files"]["depth"]["step"]


def test_the_camera_comes_from_the_flags_or_else_from_exif_and_is_named_everywhere(
    predict, model, out, tmp_path, drawn
):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.FocalLengthIn35mmFilm] = 28
    Image.fromarray(IMAGE).save(photo := tmp_path / "a.jpg", exif=exif)
    (file := tmp_path / "K.txt").write_text("50 0 31.5\n0 50 23.5\n0 0 1\n")
    for flags, focal, source in (
        ([], 28 * 80 / 43.27, "exif"),
        (["--fov", 90], 32, "fov"),
        (["--camera", file], 50, "k.txt"),
    ):
        drawn.clear()
        finished = predict(photo, *flags, "--overwrite")
        camera = entry(out)["camera"]
        assert camera["fx"] == pytest.approx(focal, rel=1e-3) and source in camera["source"].lower()
        assert f"focal length {focal:.1f} px" in finished.err and f"focal length {focal:.1f} px" in " ".join(drawn)
        expected = segdepth.load(model, device="cpu")(photo, camera=segdepth.Camera(**camera)).depth
        np.testing.assert_allclose(depth(out), expected, atol=entry(out)["files"]["depth"]["step"])


def test_without_a_camera_the_cost_is_named_unless_the_model_takes_none(predict, trained, photo, out, drawn):
    finished = predict(photo)
    assert entry(out)["camera"] is None
    assert "fewer trusted pixels. Give --camera or --fov" in finished.err and "fewer trusted pixels" in " ".join(drawn)
    drawn.clear()
    assert "fewer trusted" not in predict(photo, "--overwrite", model=trained).err + " ".join(drawn)


def test_another_camera_is_other_work_and_the_same_numbers_are_not(predict, photo, tmp_path):
    for name, focal in (("one", 50), ("copy", 50), ("other", 51)):
        (tmp_path / f"{name}.txt").write_text(f"{focal} 0 31.5\n0 {focal} 23.5\n0 0 1\n")
    predict(photo, "--no-overview", "--camera", tmp_path / "one.txt")
    assert "1 already there" in predict(photo, "--no-overview", "--camera", tmp_path / "copy.txt").out
    for flags in ([], ["--fov", 60], ["--camera", tmp_path / "other.txt"]):
        assert "from another camera" in predict(photo, "--no-overview", *flags).err


def test_an_entry_from_before_cameras_is_done_and_keeps_its_files(predict, trained, photo, out):
    predict(photo, "--no-overview", "--arrays", model=trained)
    file = out / "predictions.json"
    file.write_text(file.read_text().replace('"camera": null, ', ""))
    assert "1 already there" in predict(photo, "--no-overview", "--fov", 60, model=trained).out
    assert "1 predicted" in predict(photo, "--no-overview", "--fov", 60, "--all-points", model=trained).out
    assert (out / "a.npz").exists()


def test_an_image_that_does_not_fit_the_camera_is_named_and_the_others_are_done(predict, photo, tmp_path):
    Image.fromarray(IMAGE[:, :30]).save(photo.with_name("narrow.png"))
    (file := tmp_path / "camera.json").write_text('{"fx": 50, "width": 64, "height": 48}')
    finished = predict(photo.parent, "--no-overview", "--camera", file)
    assert "1 predicted, 1 failed" in finished.out and "narrow.png: The camera" in finished.err


def test_a_lens_outside_the_calibrated_range_has_no_trusted_depth_and_says_why(predict, photo, out, drawn):
    finished = predict(photo, "--fov", 20, "--points")
    assert "the lens is outside the range" in finished.err and "the lens is outside the range" in " ".join(drawn)
    assert not np.asarray(Image.open(out / "a.depth_trusted.png")).any()
    assert (entry(out)["depth_trusted_share"], entry(out)["labels_trusted_share"]) == (0, 1)
    assert entry(out)["files"]["points"]["points"] == 0


def test_an_unfamiliar_image_has_no_trusted_pixels_and_says_why(model, out, drawn):
    prediction = segdepth.load(model, device="cpu")(IMAGE)
    alarm = OodThreshold(
        false_alarms=0.1, frames=10, threshold=1, reference="training", reference_frames=9, sha256="", clears_masks=True
    )
    calibration = CALIBRATION.model_copy(update={"familiarity": alarm})
    replace(prediction, calibration=calibration, unfamiliarity=prediction.depth.new_tensor(2)).save(out, "a")
    for kind in ("labels", "depth"):
        assert not np.asarray(Image.open(out / f"a.{kind}_trusted.png")).any()
    assert "unlike the training data, so no pixel is trusted" in " ".join(drawn)


def test_the_entry_sums_up_the_maps(predict, trained, photo, out):
    predict(photo, "--no-overview", "--arrays", model=trained)
    arrays, found = np.load(out / "a.npz"), entry(out)
    deviation = np.sqrt(arrays["depth_var"])
    expected = {
        "mean_entropy": -(arrays["probs"] * np.log(arrays["probs"] + 1e-30)).sum(0).mean(),
        "mean_depth": arrays["depth"].mean(),
        "mean_depth_std": deviation.mean(),
        "mean_relative_depth_std": (deviation / arrays["depth"]).mean(),
    }
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-3)


def test_points_and_regions_are_those_of_python(predict, model, photo, out, tmp_path):
    refused = predict(photo, "--points")
    assert refused.code == 1 and "Points need a camera" in refused.err and "--fov 65" in refused.err
    assert predict(photo, "--no-overview", "--points", "--fov", 60).code == 0
    expected = segdepth.load(model, device="cpu")(photo, camera=segdepth.Camera.from_fov(60, width=64, height=48))
    expected.points().save(tmp_path / "expected.ply")
    assert (out / "a.points.ply").read_bytes() == (tmp_path / "expected.ply").read_bytes()
    assert entry(out)["files"]["points"]["points"] == len(expected.points()) > 0
    assert len(list(csv.DictReader((out / "a.regions.csv").read_text().splitlines()))) == len(expected.regions()) > 0


def test_trusted_points_need_a_calibration(predict, mit, photo, tmp_path):
    segdepth.Predictor(tiny.network(mit)).save(tmp_path / "plain")
    assert "pass --all-points" in predict(photo, "--points", "--fov", 60, model=tmp_path / "plain").err
    assert predict(photo, "--no-overview", "--all-points", "--fov", 60, model=tmp_path / "plain").code == 0


def test_known_depths_are_read_with_their_unit_and_are_part_of_the_work(predict, photo, out, tmp_path):
    millimetres = np.zeros((48, 64), np.uint16)
    millimetres[20, 30] = 1500
    Image.fromarray(millimetres).save(file := tmp_path / "tape.png")
    flags = ["--no-overview", "--known-depth", file]
    assert "--known-depth-unit 0.001" in predict(photo, *flags).err
    flags += ["--known-depth-unit", 0.001]
    assert predict(photo, *flags).code == 0
    assert depth(out)[20, 30] == pytest.approx(1.5, rel=0.03)
    assert entry(out)["known_depth"] == {"source": str(file), "unit": 0.001, "noise": 0.01}
    assert "1 already there" in predict(photo, *flags).out
    assert "another set of known depths" in predict(photo, *flags, "--known-depth-noise", 0.1).err
    assert "another set of known depths" in predict(photo, "--no-overview").err
    Image.fromarray(2 * millimetres).save(file)
    assert "another set of known depths" in predict(photo, *flags).err


@pytest.mark.parametrize(
    ("image", "file", "given"),
    [
        ("a.png", "lidar/a.png", "lidar"),
        ("a.png", "tape.png", "tape.png"),
        ("a.jpg", "a.png", "."),
        ("a.png", "a.npy", "."),
    ],
)
def test_known_depths_among_the_images_are_no_images(predict, out, tmp_path, image, file, given):
    folder, millimetres = tmp_path / "recording", np.full((48, 64), 3000, np.uint16)
    (folder / "lidar").mkdir(parents=True)
    Image.fromarray(IMAGE).save(folder / image)
    if file.endswith(".npy"):
        np.save(folder / file, millimetres)
    else:
        Image.fromarray(millimetres).save(folder / file)
    finished = predict(folder, "--no-overview", "--known-depth", folder / given, "--known-depth-unit", 0.001)
    assert finished.code == 0 and "1 predicted" in finished.out
    assert np.median(depth(out, "a")) == pytest.approx(3, rel=0.02)


def test_a_folder_of_known_depths_is_matched_by_id(predict, photo, out, tmp_path):
    for name in ("b", "c"):
        Image.fromarray(IMAGE).save(photo.with_name(f"{name}.png"))
    (folder := tmp_path / "lidar").mkdir()
    assert "for none of the ids" in predict(photo.parent, "--known-depth", folder).err
    np.save(folder / "b.npy", np.full((48, 64), 3.0))
    np.save(folder / "c.npy", np.full((10, 10), 3.0))
    assert "Name a folder" in predict(photo.parent, "--known-depth", folder / "b.npy").err
    finished = predict(photo.parent, "--no-overview", "--known-depth", folder)
    assert "2 predicted, 1 failed" in finished.out
    assert "no known depths for 1 of the images, such as a" in finished.err and "c.npy" in finished.err
    assert "known_depth" not in entry(out, "a")
    assert np.median(depth(out, "b")) == pytest.approx(3, rel=0.02)


@pytest.mark.parametrize("kind", ["relative", "inverse"])
def test_relative_depth_without_a_variance_is_written_and_never_as_metres(kind, out, drawn):
    prediction = segdepth.wrap(lambda pixels: (pixels[:, 0] + 0.1) / 1000, depth=kind)(IMAGE)
    prediction.save(out, "a", arrays=True)
    assert {file.name for file in out.iterdir()} == {"a.depth.png", "a.overview.png", "a.npz"}
    picture = Image.open(out / "a.depth.png")
    assert picture.text["unit"] == kind == str(np.load(out / "a.npz")["depth_kind"])
    np.testing.assert_allclose(np.asarray(picture) * float(picture.text["step"]), prediction.depth, rtol=1e-3)
    assert f"{kind.title()} depth (not metres)" in drawn and "m" not in drawn


def test_negative_inverse_depth_is_shifted_and_not_clipped(model, out):
    prediction = segdepth.load(model, device="cpu")(IMAGE)
    values = prediction.depth - prediction.depth.median()
    replace(prediction, depth=values, depth_kind="inverse", calibration=None).save(out, "a", overview=False)
    picture = Image.open(out / "a.depth.png")
    step = float(picture.text["step"])
    np.testing.assert_allclose(np.asarray(picture) * step, values - values.min(), atol=step)


def test_known_depths_give_a_checkpoint_of_inverse_depth_its_metres(predict, photo, out, tmp_path):
    stock.save(stock.depth_anything, checkpoint := tmp_path / "checkpoint")
    assert "Points need metres" in predict(photo, "--all-points", "--fov", 60, model=checkpoint).err
    assert "depth is inverse" in predict(photo, "--no-overview", model=checkpoint).err
    assert (entry(out)["depth_unit"], entry(out)["files"]["depth"]["unit"]) == ("inverse", "inverse")
    assert "1 already there" in predict(photo, "--no-overview", model=checkpoint).out
    true = 1 / (0.2 + depth(out) / depth(out).max())
    np.save(tmp_path / "known.npy", true)
    flags = ["--no-overview", "--all-points", "--fov", 60, "--known-depth", tmp_path / "known.npy", "--overwrite"]
    assert predict(photo, *flags, model=checkpoint).code == 0
    assert (entry(out)["depth_unit"], entry(out)["files"]["depth_std"]["unit"]) == ("m", "m")
    np.testing.assert_allclose(depth(out), true, rtol=0.02)


def test_flips_and_scales_are_those_of_python(predict, model, photo, out):
    assert predict(photo, "--no-overview", "--flips", "--scales", "1,1.5").code == 0
    expected = segdepth.load(model, device="cpu", flips=True, scales=(1, 1.5))(photo).depth
    np.testing.assert_allclose(depth(out), expected, atol=entry(out)["files"]["depth"]["step"])
    assert "no list of numbers" in predict(photo, "--scales", "large").err
