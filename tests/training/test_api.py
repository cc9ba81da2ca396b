"""`segdepth.train`, `calibrate` and `distill` from Python, and data that has only one task."""

import tempfile

import pytest
import tiny
import torch

import segdepth
from segdepth import SegdepthError
from segdepth.core.example import image_digest
from segdepth.data.layouts import open_dataset
from segdepth.data.streets import DOMAIN, street_example
from segdepth.models.folder import open_model
from segdepth.models.model import frame_uses

IMAGE = tiny.images()[0]
LOOSE = {"level": 0.6, "risk": 0.9, "false_alarms": 0.25}
MAPS = {
    "labels": ("probs", "entropy_epistemic", "class_sets", "labels_trusted"),
    "depth": ("depth", "depth_var", "depth_low", "depth_trusted"),
}


def as_dicts(examples, *keys):
    items = [vars(example) | {"labels": example.labels.where(example.labels >= 0, 255)} for example in examples]
    return [{key: item[key] for key in ("id", "image", *keys)} for item in items]


def new_streets(*keys):
    return as_dicts([street_example(seed, (48, 96)) for seed in range(1000, 1008)], *keys)


def model_of(predictor):
    return predictor.engine.models[0]


def same_maps(first, second, task):
    return [torch.equal(getattr(first(IMAGE), name), getattr(second(IMAGE), name)) for name in MAPS[task]]


@pytest.fixture(scope="module")
def calibrated(trained, streets, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "calibrated"
    segdepth.calibrate(segdepth.load(trained), streets, "test", out=folder, **LOOSE)
    return folder


def test_a_sequence_without_a_folder_gives_the_same_model_and_writes_nothing(streets, settings, tmp_path, monkeypatch):
    settings = settings | {"members": 2, "holdout.calibration": 4, "holdout.validation": 1}
    stored = segdepth.train("tiny", streets, settings, tmp_path / "stored", device="cpu")
    examples = as_dicts(open_dataset(streets).split("train"), "labels", "depth")
    for example in examples:
        example["depth"] = example["depth"].where((example["depth"] >= 0.5) & (example["depth"] <= 80), 0)
    (empty := tmp_path / "empty").mkdir()
    monkeypatch.chdir(empty)
    monkeypatch.setattr(tempfile, "tempdir", str(empty))

    predictor = segdepth.train("tiny", examples, settings, classes=DOMAIN.classes, device="cpu")
    assert predictor.domain.classes == DOMAIN.classes
    assert torch.equal(predictor(IMAGE).probs, stored(IMAGE).probs)
    ours, theirs = segdepth.calibrate(predictor, examples, **LOOSE), segdepth.calibrate(stored, streets, **LOOSE)
    assert ours(IMAGE).calibration == theirs(IMAGE).calibration
    assert ours(IMAGE).calibration.class_sets.frames == 4

    before = predictor.engine.describe()
    student = segdepth.distill(predictor, examples, settings={"frozen": True})
    assert model_of(student).method == "single-pass student"
    assert (predictor.engine.describe(), predictor(IMAGE).calibration) == (before, None)
    assert not any(network.encoder.frozen for network in model_of(predictor).networks)
    assert not list(empty.iterdir())
    student.save(tmp_path / "student")
    assert torch.equal(segdepth.load(tmp_path / "student", device="cpu")(IMAGE).depth, student(IMAGE).depth)


def test_a_built_network_teaches_from_bare_images(mit):
    teacher, images = segdepth.Predictor(tiny.network(mit, heads=2)), new_streets()
    student = segdepth.distill(teacher, images, settings={"epochs": 1, "augment.crop": [32, 64]})
    assert student.domain.tasks == "5 classes and depth"
    with pytest.raises(SegdepthError, match="names no encoder"):
        segdepth.distill(teacher, images, settings={"neck.width": 8})


@pytest.mark.parametrize(("given", "kept"), [("depth", "labels"), ("labels", "depth")])
def test_fine_tuning_on_one_task_keeps_the_other_and_its_calibration(calibrated, tmp_path, given, kept):
    parent, examples = segdepth.load(calibrated), new_streets(given)
    settings = {"init": calibrated, "epochs": 1, "holdout": {"calibration": 3, "validation": 1}}
    child = segdepth.train("tiny", examples, settings | {"calibrate": True, "calibration.level": 0.6}, tmp_path)
    assert all(same_maps(child, parent, kept))
    assert not same_maps(child, parent, given)[0]
    ours, theirs = (frame_uses([open_model(folder).frames]) for folder in (tmp_path, calibrated))
    assert ours.items() > theirs.items()
    assert ours.keys() - theirs.keys() == {image_digest(example["image"]) for example in examples}

    plain = segdepth.train("tiny", examples, settings)
    assert all(same_maps(plain, parent, kept))
    assert getattr(plain(IMAGE), MAPS[given][-1]) is None


def test_a_shared_neck_and_mc_dropout_are_kept_too(streets, settings, tmp_path):
    parent = segdepth.train("tiny", streets, settings | {"neck.width": 8, "mc_dropout": 0.2, "samples": 2}, tmp_path)
    child = segdepth.train("own-data", new_streets("depth"), {"init": tmp_path, "epochs": 1, "calibrate": False})
    assert torch.equal(child(IMAGE).probs, parent(IMAGE).probs)
    assert not torch.equal(child(IMAGE).depth, parent(IMAGE).depth)


def test_an_explicit_task_drops_the_other(calibrated, settings):
    child = segdepth.train("tiny", new_streets("depth"), settings | {"init": calibrated, "tasks": ["depth"]})
    assert (child.domain.tasks, child(IMAGE).calibration) == ("depth", None)


@pytest.mark.parametrize(("given", "kept"), [("depth", "labels"), ("labels", "depth")])
def test_calibrating_on_one_task_keeps_the_calibration_of_the_other(calibrated, given, kept):
    before = segdepth.load(calibrated)
    after = segdepth.calibrate(before, new_streets(given), **LOOSE)
    assert all(same_maps(after, before, kept))
    assert not all(same_maps(after, before, given))
    assert len(model_of(after).frames.calibration) == 4 + 8


def test_classes_in_another_order_are_matched_by_name(trained, settings):
    examples = new_streets("labels", "depth")
    reverse = [each | {"labels": each["labels"].where(each["labels"] == 255, 9 - each["labels"])} for each in examples]
    split = open_dataset(reverse, domain=type(DOMAIN)("reversed", DOMAIN.classes[::-1])).split()
    parent = segdepth.load(trained)
    expected = segdepth.calibrate(parent, examples, **LOOSE)(IMAGE).calibration
    assert segdepth.calibrate(parent, split, **LOOSE)(IMAGE).calibration == expected

    first, second = (segdepth.distill(parent, data, settings={"epochs": 1}) for data in (examples, split))
    assert second.domain.classes == DOMAIN.classes
    assert torch.equal(first(IMAGE).probs, second(IMAGE).probs)

    tuned = segdepth.train("tiny", split, settings | {"init": trained, "optimizer.learning_rate": 1e-12})
    old, new = (model_of(each).networks[0].class_heads[0].output.weight for each in (parent, tuned))
    assert tuned.domain.classes == DOMAIN.classes[::-1]
    torch.testing.assert_close(new, old.flip(0))


@pytest.mark.parametrize(("precision", "tf32"), [("float32", False), ("bfloat16", True)])
def test_float32_is_not_rounded_to_tf32(streets, settings, precision, tf32):
    flags = set()
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, *_: flags.add(torch.backends.cudnn.allow_tf32) if torch.is_grad_enabled() else None
    ):
        segdepth.train("tiny", streets, settings | {"precision": precision})
    assert (flags, torch.backends.cudnn.allow_tf32) == ({tf32}, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"settings": {"epoch": 1}}, "with settings: epoch .*did you mean epochs"),
        ({"settings": ["epochs=1"]}, "takes a dict"),
        ({"settings": {"devices": 2}}, "Pass out="),
        ({"settings": {"batch_size": 1000}}, "12 frames to train on, so the limit is 64"),
        ({"classes": ["a", "b"]}, "class names of its own"),
        ({"classes": "ab"}, "a list of as many distinct names"),
    ],
)
def test_wrong_arguments_are_named_as_python_has_them(streets, arguments, message):
    with pytest.raises(SegdepthError, match=message):
        segdepth.train("tiny", streets, **arguments)


def test_calibrate_names_wrong_arguments_too(trained, streets):
    with pytest.raises(SegdepthError, match=r"from segdepth\.load or segdepth\.wrap"):
        segdepth.calibrate(trained, streets)
    with pytest.raises(SegdepthError, match="level=90 is not a share"):
        segdepth.calibrate(segdepth.load(trained), streets, level=90)
    with pytest.raises(SegdepthError, match="has a truth for that"):
        segdepth.calibrate(segdepth.load(trained), new_streets())
