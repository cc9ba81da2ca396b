import errno
import json
import os
import shutil

import numpy as np
import pytest
import tiny
import torch
from PIL import Image
from pycocotools.coco import COCO

import segdepth
from segdepth.core.calibration import Calibration, TrustThreshold
from segdepth.core.errors import SegdepthError
from segdepth.data.check import open_split
from segdepth.data.images import read_image
from segdepth.data.layouts import open_dataset


@pytest.fixture(scope="module")
def predictor(trained, streets):
    """It trusts about half of its labels."""
    plain = segdepth.load(trained)
    median = float(plain(open_split(streets, "test")[0].image).entropy.median())
    calibration = Calibration(class_trust=TrustThreshold(risk=0.1, frames=9, threshold=median, kept=0.5))
    return segdepth.Predictor.from_engine(plain.engine.with_calibration(calibration))


def save(folder, images):
    folder.mkdir(parents=True)
    for number, image in enumerate(images):
        Image.fromarray(image.numpy()).save(folder / f"{number}.png")
    return folder


def ids(selection):
    return [frame["id"] for frame in selection["ranking"]]


def test_prelabels_read_back_as_the_trusted_labels_and_void(predictor, streets, tmp_path):
    images = save(tmp_path / "new", [example.image.flip(1) for example in open_split(streets, "test")])
    selection = segdepth.select(images, predictor, count=3, out=tmp_path / "out")
    assert open_dataset(tmp_path / "out").splits == ("train",)
    split, coco = open_split(tmp_path / "out", "train"), COCO(tmp_path / "out/annotations.json")
    assert split.domain.classes == predictor.domain.classes
    assert "model-labelled" in coco.dataset["info"]["description"]
    for frame in selection["ranking"]:
        prediction, labels = predictor(frame["source"]), split[split.ids.index(frame["id"])].labels
        assert 0 < frame["labels_trusted_share"] < 1
        assert torch.equal(labels.long(), torch.where(prediction.labels_trusted, prediction.labels, -1))
        assert frame["uncertainty"] == pytest.approx(float(prediction.entropy.mean()), abs=1e-3)
        for annotation in coco.imgToAnns[frame["rank"]]:
            assert np.array_equal(coco.annToMask(annotation), labels == annotation["category_id"] - 1)


def test_corrections_saved_beside_the_prelabels_replace_them(predictor, streets, tmp_path):
    images = save(tmp_path / "new", [open_split(streets, "test")[0].image.flip(1)])
    segdepth.select(images, predictor, count=1, out=tmp_path / "out")
    content = json.loads((tmp_path / "out/annotations.json").read_text())
    everything = {"image_id": 1, "category_id": 2, "segmentation": [[0, 0, 96, 0, 96, 48, 0, 48]]}
    (tmp_path / "out/corrected.json").write_text(json.dumps(content | {"info": {}, "annotations": [everything]}))
    split = open_split(tmp_path / "out", "train")
    assert (split[0].labels == split.domain.classes.index(predictor.domain.classes[1])).all()


def test_seen_frames_and_copies_are_passed_over(trained, streets, cli, tmp_path):
    folder = shutil.copytree(streets / "image/train", tmp_path / "frames")
    new = tiny.images(2, 48, 96)
    save(folder / "new", [*new, new[0]])
    done = cli("select", folder, "--model", trained, "--count", 5, "--out", folder / "out")
    assert done.code == 0, done.err
    selection = json.loads((folder / "out/selection.json").read_text())
    assert sorted(ids(selection)) == ["new/0", "new/1"]
    assert selection["counts"] == {"frames": 15, "seen": 12, "copies": 1, "failed": 0}
    assert "Only 2" in done.err
    assert Image.open(folder / "out/contact-sheet.png").width > 200
    done = cli("select", streets / "image/train", "--model", trained, "--count", 5, "--out", tmp_path / "none")
    assert done.code == 1
    assert "labelled already" in done.err


@pytest.mark.hub
def test_without_a_model_each_place_is_chosen_once_and_then_the_rest(tmp_path):
    first, second = tiny.images(1)[0], torch.zeros(64, 96, 3, dtype=torch.uint8)
    second[::8] = 255
    images = save(tmp_path / "frames", [first, first.roll(1, 1), first.roll(2, 1), second])
    selection = segdepth.select(images, count=2, out=tmp_path / "one")
    assert [frame["represents"] for frame in selection["ranking"]] == [3, 1]
    assert (selection["model"], selection["ranking"][0]["uncertainty"]) == (None, None)
    assert len(COCO(tmp_path / "one/annotations.json").imgs) == 2
    more = segdepth.select(images, count=2, out=tmp_path / "two", labelled=tmp_path / "one")
    assert sorted(ids(selection) + ids(more)) == ["0", "1", "2", "3"]


def test_a_videos_frames_are_chosen_and_saved_exactly(predictor, tmp_path):
    av = pytest.importorskip("av")
    frames = tiny.images(9, 48, 96).numpy()
    with av.open(tmp_path / "walk.mkv", "w") as container:
        stream = container.add_stream("ffv1", rate=10, width=96, height=48, pix_fmt="bgr0")
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
    selection = segdepth.select(tmp_path / "walk.mkv", predictor, count=3, every=2, out=tmp_path / "out")
    assert selection["counts"]["frames"] == 5
    for entry in selection["ranking"]:
        assert entry["frame"] % 2 == 0
        assert (entry["id"], entry["seconds"]) == (f"walk-{entry['frame']:06d}", entry["frame"] / 10)
        assert np.array_equal(Image.open(tmp_path / "out" / entry["file"]), frames[entry["frame"]])


def test_a_turned_photo_is_saved_upright_and_an_upright_one_is_copied(predictor, tmp_path):
    turned = Image.Exif()
    turned[0x0112] = 6
    first, second = (Image.fromarray(image.numpy()) for image in tiny.images(2))
    first.save(tmp_path / "a.jpg")
    second.save(tmp_path / "b.jpg", exif=turned)
    segdepth.select([tmp_path / "a.jpg", tmp_path / "b.jpg"], predictor, count=2, out=tmp_path / "out")
    assert (tmp_path / "out/images/a.jpg").read_bytes() == (tmp_path / "a.jpg").read_bytes()
    assert np.array_equal(Image.open(tmp_path / "out/images/b.png"), read_image(tmp_path / "b.jpg"))


def test_broken_files_are_named_and_the_rest_is_ranked(trained, cli, tmp_path):
    images = save(tmp_path / "frames", tiny.images(2))
    (images / "00.jpg").write_text("no picture")
    (images / "cut.mp4").write_text("no video")
    done = cli("select", images, "--model", trained, "--count", 2, "--out", tmp_path / "out")
    assert done.code == 1
    assert "00.jpg" in done.err
    assert "cut.mp4" in done.err
    assert "2 of 2 frames chosen, 2 files failed" in done.out


def test_work_resumes_and_no_frame_is_measured_twice(mit, tmp_path, monkeypatch):
    network, passes = tiny.network(mit, depth=False).eval(), []
    network.encoder.register_forward_hook(lambda *_: passes.append(1))
    predictor, images = segdepth.Predictor(network), save(tmp_path / "frames", tiny.images(40, 32, 32))
    whole = segdepth.select(images, predictor, count=3, out=tmp_path / "whole")
    for_all = len(passes)

    def fill_the_disk(descriptor):
        if list((tmp_path / "out/scan").glob("*-0.safetensors")):
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fill_the_disk)
        with pytest.raises(OSError, match="No space"):
            segdepth.select(images, predictor, count=3, out=tmp_path / "out")
    passes.clear()
    assert segdepth.select(images, predictor, count=3, out=tmp_path / "out") == whole
    assert 0 < len(passes) < for_all

    passes.clear()
    (tmp_path / "out/annotations.json").write_text("corrected")
    assert segdepth.select(images, predictor, count=3, out=tmp_path / "out") == whole
    with pytest.raises(SegdepthError, match="count was 3 and is now 4"):
        segdepth.select(images, predictor, count=4, out=tmp_path / "out")
    assert (tmp_path / "out/annotations.json").read_text() == "corrected"
    assert ids(segdepth.select(images, predictor, count=4, out=tmp_path / "out", overwrite=True))[:3] == ids(whole)
    assert not passes


def test_a_model_of_depth_alone_ranks_by_its_relative_deviation(mit, tmp_path):
    network = tiny.network(mit, classes=0)
    network.start_depth_at(50)
    predictor = segdepth.Predictor(network)
    (frame,) = segdepth.select(save(tmp_path / "a", tiny.images(2)), predictor, count=1, out=tmp_path / "b")["ranking"]
    prediction = predictor(frame["source"])
    assert frame["uncertainty"] == pytest.approx(float((prediction.depth_var.sqrt() / prediction.depth).mean()), 1e-2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"count": 0}, "count=0"),
        ({"predictor": "indoor"}, "segdepth.load"),
        ({"images": []}, "no images"),
        ({"images": [np.zeros((8, 8, 3), np.uint8)]}, "paths"),
        ({"labelled": "nowhere"}, "no folder with images"),
    ],
)
def test_bad_arguments_are_refused(arguments, message, streets, tmp_path):
    with pytest.raises(SegdepthError, match=message):
        segdepth.select(**{"images": streets / "image", "count": 1, "out": tmp_path / "out"} | arguments)
    assert not (tmp_path / "out").exists()
