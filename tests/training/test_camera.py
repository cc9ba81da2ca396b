"""Networks that use the camera: their training views, their calibration, and what follows from them."""

import math
from dataclasses import replace

import pytest
import tiny
import torch

import segdepth
from segdepth.core.example import Example
from segdepth.data.check import open_split
from segdepth.data.streets import street_example
from segdepth.training.data import TrainDataset
from segdepth.training.recipe import read_recipe

SIZE = (48, 64)
CAMERA = segdepth.Camera(60, width=64, height=48)
TARGETS = {"level": 0.7, "class_risk": 0.9, "depth_risk": 0.95, "false_alarms": 0.25}


def lens(zoom):
    return segdepth.Camera(60 * zoom, width=64, height=48)


@pytest.fixture(scope="module")
def examples():
    return [replace(street_example(seed, SIZE), id=str(seed), camera=CAMERA) for seed in range(22)]


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vit")
    tiny.checkpoint(folder, "Dinov2", "Model", patch_size=8)
    sizes = {"input.size": list(SIZE), "neck": {"width": 8, "stages": 0, "upsample": 2}, "layers": [2, 4]}
    schedule = {"members": 1, "folds": 0, "epochs": 4, "keep": "last", "optimizer.learning_rate": 0.02}
    return (
        {"encoder": str(folder), "holdout": {"validation": 0, "calibration": 6}, "calibration": TARGETS}
        | sizes
        | schedule
    )


@pytest.fixture(scope="module")
def predictor(examples, settings, tmp_path_factory):
    return segdepth.train("own-data", examples[:16], settings, tmp_path_factory.mktemp("model"), device="cpu")


@pytest.mark.parametrize("views", [0, 4])
def test_every_view_has_the_focal_length_that_its_pixels_show_or_none(views):
    rows, columns = torch.meshgrid(torch.arange(480), torch.arange(640), indexing="ij")
    image = torch.full((480, 640, 3), 255, dtype=torch.uint8)
    image[8:-8, 8:-8] = 0
    camera = segdepth.Camera(500, width=640, height=480)
    example = Example("a", image, rows.short() % 2, 5 + (columns - camera.cx) / camera.fx, camera=camera)
    recipe = read_recipe("own-data", ["input.size=[96,128]", "epochs=60", "batch_size=2", f"augment.views={views}"])
    split = open_split([replace(example, id=id) for id in "ab"])
    dataset = TrainDataset(split, split.domain, recipe, 8, focal_range=(100, 300))
    batches = list(dataset.load(dataset.schedule(0, 0), torch.device("cpu")))
    for batch in batches:
        assert (batch.depth > 0).all()  # nothing is padded
        shown = (batch.depth.shape[2] - 1) / (batch.depth[:, 0, -1] - batch.depth[:, 0, 0]).abs()
        torch.testing.assert_close(batch.focal[batch.focal > 0], shown[batch.focal > 0], rtol=0.02, atol=0)
    focals = torch.cat([batch.focal for batch in batches])
    assert (focals == 0).float().mean() == pytest.approx(0.25, abs=0.1)
    assert focals[focals > 0].min() == pytest.approx(100) and 140 < focals.max() <= 303
    assert {bool(image.max() > 100) for batch in batches for image in batch.images} == {True, False}
    assert {(96, 128), (128, 96)} <= {tuple(batch.images.shape[1:3]) for batch in batches}


def test_the_same_picture_through_a_longer_lens_is_farther_away(predictor, examples):
    plain = segdepth.Predictor.from_engine(predictor.engine.with_calibration(None))
    near, far = (plain(examples[20].image, camera=lens(zoom)).depth.median() for zoom in (1, 2))
    assert 1.4 < far / near < 2.5


@pytest.mark.parametrize("zoom", [1, 3])
@pytest.mark.parametrize("known", [True, False])
def test_the_intervals_reach_their_level_through_each_lens(predictor, examples, zoom, known):
    held = [each for each in examples if each.id in predictor.engine.models[0].frames.calibration]
    shares = []
    for index, example in enumerate(held):
        height, width = (round(side / zoom) for side in SIZE[:: -1 if zoom > 1 and index >= 3 else 1])
        top, left = (SIZE[0] - height) // 2, (SIZE[1] - width) // 2
        image, truth = (each[top : top + height, left : left + width] for each in (example.image, example.depth))
        prediction = predictor(image, camera=segdepth.Camera(60, width=width, height=height) if known else None)
        shares.append(((prediction.depth_low <= truth) & (truth <= prediction.depth_high))[truth > 0].float().mean())
    assert sum(shares) / len(shares) >= 0.7 * 7 / 6 - 0.002


def test_no_depth_is_trusted_through_a_lens_far_beyond_those_calibrated(predictor, examples):
    image = next(each.image for each in examples if each.id in predictor.engine.models[0].frames.train)
    assert predictor(image, camera=CAMERA).depth_trusted.any()
    assert not predictor(image, camera=lens(6)).depth_trusted.any()


def test_a_risk_that_no_lens_meets_is_one_warning(predictor, examples, caplog):
    strict = segdepth.calibrate(predictor, examples[16:], **TARGETS | {"depth_risk": 0.2})
    assert len(strict.engine.calibration.lenses) > 1
    assert len([message for message in caplog.messages if "The mask keeps nothing" in message]) == 1


def test_an_unfamiliar_image_has_no_trusted_pixels(predictor):
    prediction = predictor(torch.tensor([255, 0, 255], dtype=torch.uint8).expand(*SIZE, 3), camera=CAMERA)
    assert prediction.unfamiliar
    assert not prediction.labels_trusted.any() and not prediction.depth_trusted.any()


def test_a_wider_lens_is_seen_at_the_scale_of_training(predictor, examples):
    sizes, encoder = [], predictor.engine.models[0].networks[0].encoder
    with encoder.register_forward_pre_hook(lambda _, inputs: sizes.append(tuple(inputs[0].shape[2:]))):
        depths = [predictor(examples[0].image, camera=lens(zoom)).depth for zoom in (2, 1, 0.5)]
    assert sizes == [SIZE, SIZE, (96, 128)]
    assert {depth.shape for depth in depths} == {SIZE}


def test_depth_frames_adapt_the_scale_and_leave_the_labels_calibrated(predictor, examples):
    own = [replace(each, labels=None, camera=None, depth=4 * each.depth) for each in examples[16:]]
    adapted = segdepth.calibrate(predictor, own, level=0.7, risk=0.95, false_alarms=0.25)
    before, after = (each(own[0].image) for each in (predictor, adapted))
    biases = [
        [(each.depth / model(each.image).depth)[each.depth > 0].log().median() for each in own]
        for model in (predictor, adapted)
    ]
    assert sum(biases[0]) / 6 > 0.5 and abs(sum(biases[1]) / 6) < 0.02
    assert torch.equal(after.probs, before.probs) and torch.equal(after.class_sets, before.class_sets)
    assert after.calibration.class_trust == before.calibration.class_trust


def test_frames_without_a_camera_train_a_model_that_ignores_one(examples, settings, caplog):
    caplog.set_level("INFO", "segdepth")
    frames = [replace(each, camera=None) for each in examples[:16]]
    plain = segdepth.train("own-data", frames, settings | {"epochs": 1}, device="cpu")
    assert "hold for their lens only" in caplog.text
    assert torch.equal(plain(frames[0].image).depth, plain(frames[0].image, camera=lens(2)).depth)


def test_another_camera_is_other_work(examples, settings, predictor):
    frames = [replace(each, camera=lens(1.5)) for each in examples[:16]]
    with pytest.raises(segdepth.SegdepthError, match="cameras"):
        segdepth.train("own-data", frames, settings, predictor.engine.models[0].source, device="cpu")


def test_fine_tuning_on_a_longer_lens_starts_from_the_same_metres(examples, settings, predictor):
    frames = [replace(each, camera=lens(1.5)) for each in examples[:16]]
    changes = {"init": predictor.engine.models[0].source, "optimizer.learning_rate": 1e-9, "calibrate": False}
    tuned = segdepth.train("own-data", frames, settings | changes | {"epochs": 1}, device="cpu")
    plain = segdepth.Predictor.from_engine(predictor.engine.with_calibration(None))
    before, after = (each(frames[0].image, camera=lens(1.5)).depth.median() for each in (plain, tuned))
    assert abs(math.log(after / before)) < 0.5 * math.log(1.5)


@pytest.mark.parametrize("views", [0, 4])
def test_a_student_uses_the_camera_too(predictor, examples, views):
    student = segdepth.distill(predictor, examples[:16], settings={"epochs": 1, "augment.views": views})
    assert len(student.engine.calibration.lenses) == len(predictor.engine.calibration.lenses) == 4
