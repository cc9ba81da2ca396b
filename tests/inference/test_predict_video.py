"""`segdepth predict` on videos."""

import csv
import json
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
import tiny
from inference import videos
from PIL import Image

import segdepth
from segdepth.data.cameras import CameraChoice
from segdepth.inference.job import Job, KnownDepthFiles
from segdepth.inference.predict import PredictCounts, predict_files

FRAMES = videos.frames(5)
MILLISECONDS = [0, 40, 80, 500, 530]


@pytest.fixture(scope="module")
def network(mit):
    return tiny.network(mit).eval()


@pytest.fixture(scope="module")
def model(network, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    segdepth.Predictor(network).save(folder)
    return folder


@pytest.fixture
def walk(tmp_path):
    return videos.write(tmp_path / "walk.mp4", FRAMES, milliseconds=MILLISECONDS)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def predict(cli, model, out):
    return lambda *arguments: cli("predict", *arguments, "--model", model, "--out", out, "--device", "cpu")


def index(out):
    return json.loads((out / "predictions.json").read_text())


def rows(out):
    return list(csv.DictReader((out / "walk.frames.csv").read_text().splitlines()))


def names(out):
    return {file.relative_to(out).as_posix() for file in out.rglob("*")} - {".segdepth", "predictions.json"}


@contextmanager
def passes(network, at=None, action=None):
    """Count the network's passes, and call `action` before the one with the number `at`."""
    seen = []

    def hook(module, inputs):
        if len(seen) == at:
            action()
        seen.append(1)

    with network.encoder.register_forward_pre_hook(hook):
        yield seen


def test_a_video_gets_an_overview_with_its_timestamps_and_a_row_for_each_frame(predict, network, walk, out):
    assert predict(walk).code == 0
    assert names(out) == {"walk.overview.mp4", "walk.frames.csv"}
    entry = index(out)["videos"]["walk"]
    assert (entry["frames"], entry["complete"], entry["width"], entry["camera"]) == (5, True, 48, None)
    times, pictures = zip(*videos.read(out / "walk.overview.mp4"), strict=True)
    assert [round(1000 * time) for time in times] == MILLISECONDS
    for number, (row, frame, picture) in enumerate(zip(rows(out), FRAMES, pictures, strict=True)):
        expected = segdepth.Predictor(network)(frame)
        assert (int(row["frame"]), float(row["seconds"]), row["depth_unit"]) == (number, times[number], "m")
        assert float(row["mean_depth"]) == pytest.approx(float(expected.depth.mean()), rel=1e-4)
        assert float(row["mean_entropy"]) == pytest.approx(float(expected.entropy.mean()), rel=1e-4)
        shown = Image.fromarray(picture[109:322, 14:334]).resize((48, 32))
        assert np.abs(np.asarray(shown, int) - frame).mean() < 5
        assert np.abs(picture[-68:].astype(int) - pictures[0][-68:]).max() < 100  # the scales' ticks, and the legend
    assert "1 already there" in predict(walk).out


def test_every_nth_frame_gets_an_images_files(predict, network, walk, out):
    flags = ["--no-overview", "--fov", 60]
    assert predict(walk, *flags).code == 0
    assert names(out) == {"walk.frames.csv"}
    assert "1 predicted" in predict(walk, *flags, "--every", 2, "--all-points").out
    entries = index(out)["images"]
    assert {id: entry["seconds"] for id, entry in entries.items()} == {
        "walk/000000": 0,
        "walk/000002": 0.08,
        "walk/000004": 0.53,
    }
    assert entries["walk/000002"]["files"]["all_points"]["points"] == 32 * 48
    assert {"walk/000002.all_points.ply", "walk/000002.regions.csv"} <= names(out)
    np.testing.assert_array_equal(
        Image.open(out / "walk/000002.labels.png"), segdepth.Predictor(network)(FRAMES[2]).labels
    )
    assert "1 already there" in predict(walk, *flags, "--every", 4, "--all-points").out
    assert "1 predicted" in predict(walk, *flags, "--all-points").out
    assert len(index(out)["images"]) == 5


def test_other_work_is_refused_and_with_overwrite_leaves_none_of_the_old_frames(predict, walk, out):
    predict(walk, "--no-overview", "--every", 2)
    assert "from another camera" in predict(walk, "--no-overview", "--fov", 60).err
    videos.write(walk, FRAMES[::-1])
    assert "from another image or video" in predict(walk, "--no-overview").err
    assert predict(walk, "--no-overview", "--every", 3, "--overwrite").code == 0
    assert set(index(out)["images"]) == {"walk/000000", "walk/000003"}
    assert {name.partition(".")[0] for name in names(out)} == {"walk", "walk/000000", "walk/000003"}


def test_an_image_never_shares_its_files_with_a_frame(predict, walk, out, tmp_path):
    (folder := tmp_path / "trip/walk").mkdir(parents=True)
    Image.fromarray(FRAMES[3]).save(folder / "000001.png")
    assert "both have the id 'walk/000001'" in predict(walk, folder.parent, "--every", 1).err
    assert predict(walk, folder.parent, "--no-overview").code == 0
    assert "'walk/000001' from another image" in predict(walk, "--every", 1).err


def test_known_depths_go_to_the_frames_that_they_are_named_after(predict, walk, out, tmp_path):
    (folder := tmp_path / "lidar/walk").mkdir(parents=True)
    np.save(folder / "3.npy", np.full((32, 48), 7.0, np.float32))
    assert "such as walk/000000.png" in predict(walk, "--known-depth", folder / "3.npy").err
    assert predict(walk, "--no-overview", "--known-depth", folder.parent).code == 0
    assert [abs(float(row["mean_depth"]) - 7) < 0.2 for row in rows(out)] == [False, False, False, True, False]


def test_known_depths_that_are_numbered_from_1_are_refused(predict, walk, out, tmp_path):
    (folder := tmp_path / "lidar/walk").mkdir(parents=True)
    for number in range(1, 6):
        np.save(folder / f"{number}.npy", np.full((32, 48), 7.0, np.float32))
    assert "Number the known depths from 0" in predict(walk, "--known-depth", folder.parent).err
    assert not (out / "walk.frames.csv").exists()


def test_a_file_that_is_cut_short_gives_its_frames_a_message_and_status_1(predict, walk, out):
    videos.cut(videos.write(walk, FRAMES, movflags="faststart"), 0.8)
    for state in ("predicted", "already there"):
        finished = predict(walk)
        assert finished.code == 1 and f"1 {state}, 1 cut short" in finished.out
        assert "walk.mp4 is cut short or damaged: 3 of its frames" in finished.err
    assert len(rows(out)) == len(videos.read(out / "walk.overview.mp4")) == 3
    assert index(out)["videos"]["walk"]["complete"] is False


@pytest.mark.parametrize("mishap", ["kill", "ctrl-c"])
def test_an_interrupted_run_resumes_at_its_frame(network, walk, out, tmp_path, mishap):
    def run(folder, save_every=1000):
        engine = segdepth.Predictor(network).engine
        return predict_files(engine, {"walk": walk}, folder, Job(every=2), save_every=save_every)

    def interrupt():
        raise KeyboardInterrupt

    whole = tmp_path / "whole"
    if mishap == "kill":  # it leaves what the folder holds at that moment
        with passes(network, 3, lambda: shutil.copytree(whole, out, ignore=shutil.ignore_patterns(".segdepth.*"))):
            run(whole, save_every=0)
    else:
        run(whole)
        with passes(network, 3, interrupt), pytest.raises(KeyboardInterrupt):
            run(out)
    assert not index(out)["videos"]
    with passes(network) as seen:
        assert run(out) == PredictCounts(1, 0, 0)
    assert len(seen) == 2
    assert (names(out), index(out), rows(out)) == (names(whole), index(whole), rows(whole))
    overviews = (videos.read(folder / "walk.overview.mp4") for folder in (out, whole))
    for (time, picture), (expected_time, expected) in zip(*overviews, strict=True):
        assert time == expected_time and np.abs(picture.astype(int) - expected).mean() < 1


@pytest.mark.parametrize("mishap", ["deleted", "replaced"])
def test_a_resumed_run_predicts_again_the_frames_that_it_lost(network, walk, out, mishap):
    def run(**options):
        job = Job(extras=frozenset(), every=2, **options)
        return predict_files(segdepth.Predictor(network).engine, {"walk": walk}, out, job, overwrite=True)

    def interrupt():
        raise KeyboardInterrupt

    with passes(network, 3, interrupt), pytest.raises(KeyboardInterrupt):
        run()
    if mishap == "deleted":
        (out / "walk/000000.depth.png").unlink()
    else:
        with passes(network, 1, interrupt), pytest.raises(KeyboardInterrupt):
            run(cameras=CameraChoice(None, 60))
    assert run() == PredictCounts(1, 0, 0)
    assert {f"walk/00000{frame}.depth.png" for frame in (0, 2, 4)} <= names(out)
    assert [entry["camera"] for entry in index(out)["images"].values()] == [None] * 3


def test_the_overview_keeps_its_size_when_only_some_frames_have_metres(walk, out, tmp_path):
    np.save(tmp_path / "known.npy", np.full((32, 48), 2.0))
    engine = segdepth.wrap(lambda pixels: pixels[:, 0] + 0.1, depth="relative").engine
    job = Job(known_depth=KnownDepthFiles({"walk/000001": tmp_path / "known.npy"}))
    assert predict_files(engine, {"walk": walk}, out, job, save_every=0) == PredictCounts(1, 0, 0)
    assert [row["depth_unit"] for row in rows(out)] == ["relative", "m", "relative", "relative", "relative"]
    shapes = [picture.shape for _, picture in videos.read(out / "walk.overview.mp4")]
    assert shapes == 5 * shapes[:1]


def test_the_overview_is_no_input(cli, model, walk, tmp_path):
    (folder := tmp_path / "trip").mkdir()
    shutil.move(walk, folder)
    for name in ("a", "b"):
        assert "1 predicted" in cli("predict", folder, "--model", model, "--out", folder / name).out
