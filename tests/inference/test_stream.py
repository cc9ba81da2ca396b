"""`Predictor.stream`: video files, and frames from any other source."""

import sys
import weakref

import numpy as np
import pytest
import tiny
import torch
from inference import videos
from PIL import Image

import segdepth


@pytest.fixture(scope="module")
def predictor(mit):
    return segdepth.Predictor(tiny.network(mit).eval())


def assert_own_predictions(predictor, predictions, frames):
    for prediction, frame in zip(predictions, frames, strict=True):
        np.testing.assert_array_equal(prediction.image, frame)
        torch.testing.assert_close(prediction.depth, predictor(frame).depth)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
def test_frames_are_turned_as_a_player_turns_them(predictor, tmp_path, rotation, mirrored):
    stored = videos.frames(2)
    file = videos.write(tmp_path / "a:b [1].MOV", stored, rotation=rotation, mirrored=mirrored)
    shown = [Image.fromarray(frame).rotate(rotation, expand=True) for frame in stored]  # counterclockwise
    if mirrored:
        shown = [picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT) for picture in shown]
    assert_own_predictions(predictor, predictor.stream(file), shown)


def test_real_frames_get_their_own_predictions_upright_and_turned(predictor, real_data, tmp_path):
    frames = [np.asarray(Image.open(file)) for file in sorted(real_data.glob("hololens/image/*.jpg"))[:2]]
    upright = videos.write(tmp_path / "upright.mp4", frames)
    turned = videos.write(tmp_path / "turned.mp4", [np.rot90(frame) for frame in frames], rotation=-90)
    for file in (upright, turned):
        predictions = list(predictor.stream(file, camera=real_data / "hololens/camera.yaml"))
        assert_own_predictions(predictor, predictions, frames)
        assert predictions[0].camera.fx == 495.568


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_uneven_timestamps_are_kept(predictor, tmp_path, name):
    file = videos.write(tmp_path / name, videos.frames(4), codec="libx264", milliseconds=[0, 40, 500, 530])
    assert [prediction.seconds for prediction in predictor.stream(str(file))] == [0, 0.04, 0.5, 0.53]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {"movflags": "faststart", "sound": True}),
        ("fragments.mp4", {"movflags": "frag_keyframe+empty_moov"}),
        ("a.mkv", {"sound": True}),
        ("a.avi", {}),
    ],
)
def test_a_file_that_is_cut_short_gives_its_frames_and_then_an_error(predictor, tmp_path, name, options):
    noise = list(np.random.default_rng(0).integers(0, 256, (10, 32, 48, 3), dtype=np.uint8))
    file = videos.write(tmp_path / name, noise, **options)
    assert len(list(predictor.stream(file))) == 10
    predictions = []
    with pytest.raises(segdepth.SegdepthError, match=r"cut short or damaged: [4-6] of its frames"):
        for prediction in predictor.stream(videos.cut(file)):
            predictions.append(prediction)
    assert 4 <= len(predictions) <= 6
    assert_own_predictions(predictor, predictions, noise[: len(predictions)])


def test_a_live_camera_is_not_read_ahead_and_may_reuse_its_buffer(predictor):
    frames, buffer, taken = videos.frames(4), np.zeros((32, 48, 3), np.uint8), []

    def camera():
        for frame in frames:
            buffer[:] = frame
            taken.append(frame)
            yield buffer

    predictions = []
    for prediction in predictor.stream(camera()):
        predictions.append(prediction)
        assert len(taken) == len(predictions)
    assert_own_predictions(predictor, predictions, frames)


def test_lists_and_arrays_are_streams_too(predictor):
    frames = videos.frames(3)
    for source in (frames, np.stack(frames), torch.from_numpy(np.stack(frames))):
        assert_own_predictions(predictor, predictor.stream(source), frames)


def test_no_earlier_frame_is_kept(predictor, tmp_path):
    earlier = []
    for prediction in predictor.stream(videos.write(tmp_path / "a.mp4", videos.frames(12))):
        earlier.append(weakref.ref(prediction.depth))
        assert sum(reference() is not None for reference in earlier) <= 2


def test_what_is_no_stream_is_refused_at_the_call(predictor, tmp_path, monkeypatch):
    (tmp_path / "text.mp4").write_text("not a video")
    without_index = videos.cut(videos.write(tmp_path / "cut.mp4", videos.frames(8)))
    for source, message in (
        (videos.frames(1)[0], "For one image"),
        (0, "iterable of images"),
        (tmp_path / "missing.mp4", "missing.mp4"),
        (tmp_path / "text.mp4", "text.mp4 as a video"),
        (without_index, "lost its index"),
    ):
        with pytest.raises(segdepth.SegdepthError, match=message):
            predictor.stream(source)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(segdepth.SegdepthError, match=r"segdepth\[video\]"):
        predictor.stream(without_index)
