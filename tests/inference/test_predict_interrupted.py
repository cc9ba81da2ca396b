"""`predict` after Ctrl-C, a full disk or a kill, and with a disk that is slower than the network."""

import errno
import json
import os
import shutil
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from PIL import Image

import segdepth
from segdepth.inference.job import Job
from segdepth.inference.predict import PredictCounts, predict_files

COUNT = 12


@pytest.fixture(scope="module")
def networks(mit):
    return {"old": tiny.network(mit).eval(), "new": tiny.network(mit, seed=1, depth=False).eval()}


@pytest.fixture
def photos(tmp_path):
    """Each image's width is 40 plus its id."""
    for number in range(COUNT):
        Image.fromarray(tiny.images(1, 32, 40 + number, number)[0].numpy()).save(tmp_path / f"{number}.png")
    return {str(number): tmp_path / f"{number}.png" for number in range(COUNT)}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(networks, photos, out):
    def run(model="old", out=out, arrays=False, overwrite=False):
        job = Job(extras=frozenset({"arrays"} if arrays else ()))
        return predict_files(segdepth.Predictor(networks[model]).engine, photos, out, job, overwrite=overwrite)

    return run


def listed(out):
    return json.loads((out / "predictions.json").read_text())["images"]


def contents(out):
    """The model and the bytes of all files, for each listed image."""
    return {
        id: (entry["model"], {file.name: file.read_bytes() for file in out.glob(f"{id}.*")})
        for id, entry in listed(out).items()
    }


def raising_at(network, number, error):
    def hook(module, inputs):
        if inputs[0].shape[-1] == 40 + number:
            raise error

    return network.encoder.register_forward_pre_hook(hook)


def fill_disk_at(patch, number):
    save = Image.Image.save

    def filling(picture, *arguments, **options):
        if picture.width >= 40 + number and picture.mode != "P":
            raise OSError(errno.ENOSPC, "No space left on device")
        save(picture, *arguments, **options)

    patch.setattr(Image.Image, "save", filling)


def test_every_image_gets_its_own_prediction(run, networks, photos, out):
    filters, threads = list(warnings.filters), threading.active_count()
    assert run() == PredictCounts(COUNT, 0, 0)
    assert (warnings.filters, threading.active_count()) == (filters, threads)
    assert list(listed(out)) == list(photos)
    for id, file in photos.items():
        expected = segdepth.Predictor(networks["old"])(file).labels
        np.testing.assert_array_equal(Image.open(out / f"{id}.labels.png"), expected)


def test_the_network_runs_eight_images_ahead_of_a_slow_disk_and_no_further(run, networks, monkeypatch):
    predicted, ninth, save, seen = [], threading.Event(), Image.Image.save, []

    def count(module, inputs):
        predicted.append(1)
        if len(predicted) == 9:
            ninth.set()

    def slow(picture, *arguments, **options):
        if (picture.width, picture.mode) == (40, "P"):
            assert ninth.wait(60)
            threading.Event().wait(0.3)  # time in which an unbounded queue would grow
            seen.append(len(predicted))
        save(picture, *arguments, **options)

    monkeypatch.setattr(Image.Image, "save", slow)
    with networks["old"].encoder.register_forward_pre_hook(count):
        assert run() == PredictCounts(COUNT, 0, 0)
    assert seen == [9]


def test_after_ctrl_c_what_was_predicted_is_kept_and_the_rest_is_resumed(run, networks, out):
    with raising_at(networks["old"], 5, KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        run()
    assert list(listed(out)) == list("01234")
    assert run() == PredictCounts(7, 5, 0)


def test_a_full_disk_ends_the_run_and_lists_only_whole_images(run, monkeypatch, out):
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"No space.*3\.entropy\.png"):
        fill_disk_at(patch, 3)
        run()
    assert list(listed(out)) == list("012")
    assert not list(out.glob(".partial*"))
    assert run() == PredictCounts(9, 3, 0)


@pytest.mark.parametrize("mishap", ["memory", "disk", "image"])
def test_overwrite_keeps_an_images_old_files_until_its_new_ones_are_whole(
    run, networks, photos, out, monkeypatch, mishap
):
    run(arrays=True)
    old, original = contents(out), photos["3"].read_bytes()
    if mishap == "memory":
        with raising_at(networks["new"], 3, torch.OutOfMemoryError), pytest.raises(torch.OutOfMemoryError):
            run("new", overwrite=True)
    elif mishap == "disk":
        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
            fill_disk_at(patch, 3)
            run("new", overwrite=True)
    else:
        photos["3"].write_bytes(b"not a picture")
        assert run("new", overwrite=True).failed == 1
        photos["3"].write_bytes(original)
    now = contents(out)
    kept = ["3"] if mishap == "image" else list(photos)[3:]
    assert list(now) == list(photos) and [id for id in now if now[id] == old[id]] == kept
    assert sorted(now["0"][1]) == ["0.entropy.png", "0.labels.png"]
    assert run("new", overwrite=True) == PredictCounts(len(kept), COUNT - len(kept), 0)
    assert run("new", overwrite=True) == PredictCounts(COUNT, 0, 0)


def test_no_moment_of_a_replacement_lists_a_mix_of_two_models(run, photos, out, tmp_path, monkeypatch):
    for id in list(photos)[2:]:
        del photos[id]
    run()
    old, moments, replace = contents(out), [], os.replace

    def copy_then_replace(source, target):
        if not Path(target).name.startswith("."):  # what a kill at this moment would leave
            copy = tmp_path / f"killed-{len(moments)}"
            moments.append(shutil.copytree(out, copy, ignore=shutil.ignore_patterns(".partial*", ".segdepth.*")))
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copy_then_replace)
        run("new", overwrite=True)
    new = contents(out)
    assert len(moments) == 6 and contents(moments[0]) == old
    for folder in moments:
        assert all(files in (old[id], new[id]) for id, files in contents(folder).items())
        run("new", out=folder, overwrite=True)
        assert contents(folder) == new


def test_an_image_that_can_no_longer_be_read_keeps_its_prediction(run, photos, out):
    run()
    photos["3"].unlink()
    assert run() == PredictCounts(0, 11, 1)
    assert "3" in listed(out) and (out / "3.depth.png").exists()
