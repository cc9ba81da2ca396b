"""`predict` reads ahead and writes behind, and still behaves as if it took one image after the other."""

import errno
import hashlib
import json
import threading
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from PIL import Image

import segdepth
from segdepth.core.calibration import Calibration
from segdepth.core.domain import Domain
from segdepth.inference import prefetch as overlap
from segdepth.inference.predict import Outcome, predict_files
from segdepth.inference.predictor import with_calibration
from segdepth.inference.writers import Png, make_outputs


@pytest.fixture(scope="module")
def predictor(mit):
    return segdepth.Predictor(tiny.network(mit))


@pytest.fixture
def photos(tmp_path):
    for seed in range(12):
        Image.fromarray(tiny.images(1, 32, 40, seed)[0].numpy()).save(tmp_path / f"{seed}.png")
    return {str(seed): tmp_path / f"{seed}.png" for seed in range(12)}


@pytest.fixture
def run(predictor, photos, tmp_path):
    return lambda **settings: predict_files(predictor, photos, tmp_path / "out", overview=False, **settings)


def listed(tmp_path):
    return json.loads((tmp_path / "out/predictions.json").read_text())["images"]


def test_every_image_gets_its_own_answer(run, predictor, photos, tmp_path):
    filters, threads = list(warnings.filters), threading.active_count()
    assert run() == Outcome(12, 0, 0)
    assert (warnings.filters, threading.active_count()) == (filters, threads)
    assert list(listed(tmp_path)) == list(photos)
    for id, file in photos.items():
        np.testing.assert_array_equal(Image.open(tmp_path / f"out/{id}.labels.png"), predictor(file).labels)


def test_a_slow_disk_holds_up_neither_the_network_nor_the_order_of_messages(run, photos, monkeypatch, caplog):
    predicted, fourth_is_predicted, write, call = [], threading.Event(), Png.write, segdepth.Predictor.__call__

    def counting(predictor, image):
        predicted.append(image)
        if len(predicted) == 4:
            fourth_is_predicted.set()
        return call(predictor, image)

    def slow(png, path):
        if path.name == "0.labels.png":
            assert fourth_is_predicted.wait(60)
            raise OSError(errno.ENAMETOOLONG, "too long")
        write(png, path)

    monkeypatch.setattr(segdepth.Predictor, "__call__", counting)
    monkeypatch.setattr(Png, "write", slow)
    photos["1"].write_bytes(b"not a picture")
    assert run() == Outcome(10, 0, 2)
    assert "0.png would have too long a name" in caplog.messages[0] and "1.png is damaged" in caplog.messages[1]


def test_after_ctrl_c_what_was_predicted_is_kept_and_the_rest_is_resumed(run, monkeypatch, tmp_path):
    calls, call = iter(range(12)), segdepth.Predictor.__call__

    def interrupted(predictor, image):
        if next(calls) == 5:
            raise KeyboardInterrupt
        return call(predictor, image)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(segdepth.Predictor, "__call__", interrupted)
        run()
    assert list(listed(tmp_path)) == list("01234")
    assert run() == Outcome(7, 5, 0)


def test_a_full_disk_ends_the_run_and_lists_only_whole_images(run, monkeypatch, tmp_path):
    write = Png.write

    def filling(png, path):
        if int(path.name.split(".")[0]) >= 3 and "entropy" in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(png, path)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Png, "write", filling)
        run()
    assert list(listed(tmp_path)) == list("012")
    assert run() == Outcome(9, 3, 0)


def test_an_image_that_can_no_longer_be_read_keeps_its_prediction(run, photos, tmp_path):
    run()
    photos["3"].unlink()
    assert run() == Outcome(0, 11, 1)
    assert "3" in listed(tmp_path) and (tmp_path / "out/3.depth.png").exists()


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF", "WEBP", "BMP"])
def test_the_digest_and_the_pixels_come_from_one_open_file(tmp_path, kind):
    file = tmp_path / "a.png"
    Image.fromarray(tiny.images(1, 90, 70)[0].numpy()).save(file, kind, compression="tiff_lzw")
    with ThreadPoolExecutor() as pool:
        photo = next(overlap.read_ahead([file], pool))()
    assert photo.sha256 == hashlib.sha256(file.read_bytes()).hexdigest()
    np.testing.assert_array_equal(photo.image, Image.open(file))


def test_few_images_are_read_ahead_and_no_large_one(photos, monkeypatch):
    decoded, decode = [], overlap.decode_picture
    monkeypatch.setattr(overlap, "decode_picture", lambda picture, file: decoded.append(file) or decode(picture, file))
    monkeypatch.setattr(overlap, "_PIXELS_AHEAD", 32 * 40)
    Image.new("RGB", (41, 32)).save(photos["1"])
    with ThreadPoolExecutor() as pool:
        readers = overlap.read_ahead(photos.values(), pool)
        _, large = next(readers), next(readers)
    assert sorted(file.stem for file in decoded) == list("02345")
    assert large().image.shape == (32, 41, 3)


@pytest.mark.parametrize(("size", "most"), [(1, 8), (2**27, 2), (2**29, 0)])
def test_the_backlog_is_bounded_in_images_and_in_bytes(size, most):
    finished = []
    backlog = overlap.WriteQueue(lambda item, _: finished.append(item))
    for item in range(20):
        backlog.add(item, [Future()], size)
    assert finished == list(range(20 - most))


@pytest.mark.parametrize(("farthest", "step"), [(10, 0.001), (100, 0.01), (np.inf, 0.001)])
def test_the_step_of_depth_has_room_for_the_models_range(farthest, step):
    prediction = segdepth.Prediction(depth=torch.ones(2, 2), depth_var=torch.ones(2, 2))
    domain = Domain("", depth_range=(0, farthest))
    assert make_outputs("a", tiny.images()[0], prediction, domain, [])["depth"].about == {"unit": "m", "step": step}
    for wrong in (torch.nan, torch.inf, -1):
        damaged = replace(prediction, depth_var=torch.tensor([[1, wrong], [1, 1.0]]))
        with pytest.raises(segdepth.SegdepthError, match="depth_std of the image a is not finite"):
            make_outputs("a", tiny.images()[0], damaged, domain, [])


def test_a_calibration_without_an_alarm_is_pointed_out_once(predictor, photos, tmp_path, caplog):
    predict_files(with_calibration(predictor, Calibration()), photos, tmp_path / "out", overview=False)
    assert ["too few frames to tell unfamiliar images" in message for message in caplog.messages] == [True]
    assert {entry["unfamiliar"] for entry in listed(tmp_path).values()} == {False}
