import csv
import json
import shutil
from collections import Counter

import pytest
import tiny
import torch
from PIL import Image

import segdepth
from segdepth import SegdepthError
from segdepth.core.example import image_digest
from segdepth.data.dataset import DownscaledSplit
from segdepth.data.layouts import open_dataset
from segdepth.inference.cache import clear_cache
from segdepth.models.encoder import Encoder
from segdepth.models.folder import open_model
from segdepth.models.model import frame_uses
from segdepth.training import checkpoint
from segdepth.training.distillation.distill import distill
from segdepth.training.distillation.teacher import Teacher
from segdepth.training.recipe import read_recipe
from segdepth.training.train import train


@pytest.fixture
def run(streets, trained, tmp_path):
    def run(name, *changes, teachers=(trained,), data=streets, **options):
        changes = ["epochs=1", "calibrate=false", *changes]
        distill(teachers, data, tmp_path / name, changes=changes, device="cpu", **options)
        return open_model(tmp_path / name)

    return run


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos").mkdir()
    for index, image in enumerate(tiny.images(4, 42, 84)):
        Image.fromarray(image.numpy()).save(tmp_path / "photos" / f"{index}.png")
    return tmp_path / "photos"


@pytest.fixture
def frozen(streets, tmp_path, monkeypatch):
    """Two necks on a frozen encoder, trained from cached features."""
    monkeypatch.setenv("SEGDEPTH_CACHE", str(tmp_path / "cache"))
    tiny.checkpoint(tmp_path / "vit", "Dinov2")
    small = ["layers=[]", "members=2", "epochs=1", "neck.width=8", "neck.stages=0", "calibrate=false"]
    small += [f"encoder={tmp_path / 'vit'}", "input.size=[42,84]", "augment.crop=[42,84]"]
    train(read_recipe("own-data", small), streets, tmp_path / "frozen", device="cpu")
    return tmp_path / "frozen"


def logged(folder):
    with (folder / "log.csv").open() as file:
        return list(csv.DictReader(file))


def distances(model, teacher, images):
    """Of the probabilities, the variances and the depths from the teacher's, none of them calibrated."""
    unknown = torch.zeros(len(images))  # focal lengths
    ours, theirs = (Teacher([open_model(name)], 0)(images, unknown, (32, 64), {}) for name in (model, teacher))
    return torch.stack(
        [
            (theirs.probs * (theirs.probs / ours.probs).log()).sum(1).mean(),
            (theirs.depth_var.log1p() - ours.depth_var.log1p()).abs().mean(),
            (theirs.depth - ours.depth).abs().mean(),
        ]
    )


def test_the_command_gives_a_calibrated_single_pass_that_knows_its_teacher(cli, trained, streets, photos, tmp_path):
    teacher = open_model(trained).frames
    held = next(example for example in open_dataset(streets).split("train") if example.id in teacher.calibration)
    Image.fromarray(held.image.numpy()).save(photos / "held.png")
    command = "distill", trained, "--data", streets, "--out", tmp_path / "s", "--unlabelled", photos, "--seed", 3
    done = cli(*command, "--set", "epochs=1", "--set", "distill.kl=5", "--set", "holdout.calibration=1")
    assert done.code == 0, done.err
    assert "1 of the 5 unlabelled images are left out" in done.err

    student, recipe = open_model(tmp_path / "s"), json.loads((tmp_path / "s" / "model.json").read_text())["recipe"]
    assert student.method == "single-pass student"
    assert json.loads((tmp_path / "s" / "model.json").read_text())["method"] == student.method
    assert student.calibration is not None
    assert (recipe["student_of"]["name"], recipe["student_of"]["method"]) == ("pair", "deep ensemble of 2 members")
    assert (recipe["seed"], recipe["distill"]["kl"], recipe["distill"]["start"]) == (3, 5, "teacher")
    assert student.frames.calibration == teacher.calibration
    added = dict.fromkeys(map(image_digest, tiny.images(4, 42, 84)), "training")
    assert frame_uses([student.frames]) == frame_uses([teacher]) | added
    for row in logged(tmp_path / "s"):
        terms = [float(row[f"{name}_loss"]) for name in ("class", "depth", "kl", "rmsle", "mean")]
        assert min(terms) > 0
        assert float(row["loss"]) == pytest.approx(sum(terms) + 4 * terms[2], rel=1e-4)


def test_a_student_gets_closer_to_its_teacher_than_a_plain_model_does(run, frozen, streets, tmp_path):
    same = "epochs=8", "distill.start=recipe", "seed=5", "validate_every=8", "optimizer.learning_rate=1e-2"
    run("student", *same, teachers=[frozen])
    run("plain", *same, "distill.kl=0", "distill.rmsle=0", teachers=[frozen])
    images = torch.stack([example.image for example in DownscaledSplit.of(open_dataset(streets).split("test"), 42)])
    student, plain = (distances(tmp_path / name, frozen, images) for name in ("student", "plain"))
    assert (student[:2] < 0.8 * plain[:2]).all()


def test_unlabelled_images_bring_the_student_closer_on_such_images(run, frozen, photos, tmp_path):
    same = "distill.start=recipe", "seed=5", "validate_every=8", "optimizer.learning_rate=1e-2"
    run("with", *same, "epochs=6", teachers=[frozen], unlabelled=[photos])
    run("without", *same, "epochs=8", teachers=[frozen])  # as many steps
    near, far = (distances(tmp_path / name, frozen, tiny.images(4, 42, 84)) for name in ("with", "without"))
    assert (near < 0.8 * far).all()


def test_a_dataset_without_any_truth_is_learnt_from_the_teacher_alone(run, photos, trained, tmp_path):
    (tmp_path / "dataset.toml").write_text('images = "photos/{id}.png"\n')
    student, teacher = run("a", "holdout.calibration=0", data=tmp_path), open_model(trained)
    assert student.domain.classes == teacher.domain.classes
    assert set(student.frames.inherited) == set(teacher.frames.train.values())
    assert all(float(row["mean_loss"]) > 0 == float(row["depth_loss"]) for row in logged(tmp_path / "a"))


def test_it_starts_from_the_first_member_unless_its_network_is_another(run, trained, quick, caplog):
    first = open_model(trained).members[0].class_heads[0].fuse.weight
    torch.testing.assert_close(run("a", "optimizer.learning_rate=1e-9").members[0].class_heads[0].fuse.weight, first)
    with caplog.at_level("INFO", "segdepth"):
        other = run("b", *quick, "neck.width=8", "tasks=[depth]", recipe="tiny")
    assert "starts from its recipe's weights" in caplog.text
    assert (other.members[0].architecture.neck.width, other.domain.classes) == (8, ())
    assert other.frames.calibration == open_model(trained).frames.calibration


def test_joined_models_with_heads_and_dropout_teach_the_same_twice(run, trained, streets, quick, tmp_path):
    train(read_recipe("tiny", [*quick, "heads=2", "mc_dropout=0.2", "samples=3"]), streets, tmp_path / "mc")
    teachers = segdepth.load(tmp_path / "mc", trained, samples=2).engine.models
    first, second = (run(name, teachers=teachers) for name in "ab")
    assert first.method == "single-pass student"
    assert first.members[0].digest() == second.members[0].digest()
    assert not first.frames.calibration  # what one held out, the other was trained on


def test_a_stock_segformer_teaches_classes(run, tmp_path):
    tiny.checkpoint(tmp_path / "stock", task="ForSemanticSegmentation", num_labels=10)
    student = run("a", "augment.crop=[32,64]", teachers=[tmp_path / "stock"])
    assert student.domain.tasks == "10 classes"
    assert all(row["kl_loss"] and not row["rmsle_loss"] for row in logged(tmp_path / "a"))


def test_models_that_calibrate_has_joined_teach_as_they_do_apart(run, trained, streets, quick, tmp_path):
    train(read_recipe("tiny", [*quick, "heads=2"]), streets, tmp_path / "heads")
    teachers = [tmp_path / "heads", trained]
    segdepth.calibrate(segdepth.load(*teachers), streets, "test", out=tmp_path / "joined")
    student = run("a", teachers=[tmp_path / "joined"])
    assert student.members[0].digest() == run("b", teachers=teachers).members[0].digest()
    assert student.recipe["student_of"]["method"] == "deep ensemble of 3 members (sub-ensemble of 2 heads, single pass)"
    segdepth.calibrate(segdepth.load(tmp_path / "a"), streets, "test", out=tmp_path / "calibrated")
    assert open_model(tmp_path / "calibrated").method == "single-pass student"


def test_a_calibrated_segformer_lends_its_encoder_to_another_network(run, streets, tmp_path):
    tiny.checkpoint(tmp_path / "stock", task="ForSemanticSegmentation", num_labels=10)
    segdepth.calibrate(segdepth.load(tmp_path / "stock"), streets, "test", out=tmp_path / "teacher")
    student = run("a", "augment.crop=[32,64]", "neck.width=8", "frozen=true", teachers=[tmp_path / "teacher"])
    assert student.members[0].architecture.neck.width == 8
    assert student.members[0].encoder.digest() == open_model(tmp_path / "stock").members[0].encoder.digest()


def test_a_fine_tuned_teacher_does_not_override_the_students_network(run, trained, streets, quick, tmp_path):
    train(read_recipe("tiny", [*quick, f"init={trained}"]), streets, tmp_path / "tuned")
    tiny.checkpoint(tmp_path / "resnet", "ResNet")
    student = run("a", f"encoder={tmp_path / 'resnet'}", teachers=[tmp_path / "tuned"])
    assert student.members[0].encoder.backbone.config.model_type == "resnet"
    assert run("b", teachers=[tmp_path / "tuned"]).recipe["distill"]["start"] == "teacher"
    with pytest.raises(SegdepthError, match=r"fine-tuned from .* neck would not be used"):
        run("c", "neck.width=8", teachers=[tmp_path / "tuned"])


def test_cached_targets_serve_in_mixed_precision(run, frozen):
    student = run("a", "epochs=1", "precision=bfloat16", teachers=[frozen])
    assert all(weights.isfinite().all() for weights in student.members[0].parameters())


def test_fixed_views_are_encoded_and_taught_once(run, frozen, monkeypatch):
    calls = Counter()
    for kind, name in ((Encoder, "forward"), (Teacher, "__call__")):

        def counting(self, images, *more, kind=kind, real=getattr(kind, name)):  # noqa: B008
            calls[kind] += len(images)
            return real(self, images, *more)

        monkeypatch.setattr(kind, name, counting)
    clear_cache([])
    first = run("a", "epochs=8", teachers=[frozen])
    # Of 96 draws from four views of ten frames, each is encoded once, and taught with and without its camera.
    assert 10 < calls[Encoder] <= 10 * 4 + 1 and calls[Encoder] < calls[Teacher] < 2 * calls[Encoder]
    assert first.frames.validation == open_model(frozen).frames.validation
    calls.clear()
    assert run("b", "epochs=8", teachers=[frozen]).members[0].digest() == first.members[0].digest()
    assert not calls
    run("c", "augment.views=0", teachers=[frozen])
    assert calls[Encoder] == calls[Teacher] + 1


@pytest.mark.parametrize("cached", [False, True])
def test_a_killed_run_ends_with_the_same_weights(run, request, photos, monkeypatch, tmp_path, cached, caplog):
    options = {"teachers": [request.getfixturevalue("frozen" if cached else "trained")], "unlabelled": [photos]}
    whole, save = run("whole", **options), checkpoint.State.save

    def save_and_die(state, file):
        save(state, file)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoint.State, "is_due", lambda state: state.step == 3)
        patch.setattr(checkpoint.State, "save", save_and_die)
        run("killed", **options)
    if cached:
        clear_cache([])
    with caplog.at_level("INFO", "segdepth"):
        assert run("killed", **options).members[0].digest() == whole.members[0].digest()
    assert "after step 3" in caplog.text
    assert logged(tmp_path / "killed") == logged(tmp_path / "whole")
    with pytest.raises(SegdepthError, match=r"distill\.kl was the default and is now 1\.0"):
        run("killed", "distill.kl=1", **options)
    with pytest.raises(SegdepthError, match="the data's digest was"):
        run("killed", teachers=options["teachers"])


def test_two_processes_give_the_losses_of_one(run, frozen, photos, tmp_path):
    tiny_step = ["optimizer.learning_rate=1e-9", "distill.start=recipe", "neck.dropout=0"]
    for name, devices in (("two", 2), ("one", 1)):
        run(name, *tiny_step, f"devices={devices}", teachers=[frozen], unlabelled=[photos])
    for one, two in zip(logged(tmp_path / "one"), logged(tmp_path / "two"), strict=True):
        for name in ("loss", "kl_loss", "rmsle_loss", "mean_loss"):
            assert float(two[name]) == pytest.approx(float(one[name]), rel=1e-4)


@pytest.mark.parametrize("out", ["runs/teacher", "runs"])
def test_an_out_that_holds_the_teacher_is_refused(cli, trained, streets, tmp_path, out):
    teacher = shutil.copytree(trained, tmp_path / "runs" / "teacher")
    done = cli("distill", teacher, "--data", streets, "--out", tmp_path / out, "--overwrite")
    assert done.code == 1
    assert "Choose another --out" in done.err
    segdepth.load(teacher)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["members=2"], "members = 2, but a student is one network"),
        (["mc_dropout=0.1"], "one pass"),
        (["kl=3"], r"did you mean distill\.kl"),
        (["distill.rmsle=-1"], r"distill\.rmsle = -1"),
        (["batch_size=1"], "no place in a batch"),
        (["holdout.validation=10"], "leaves 4 to train on"),
        ([f"distill.{term}=0" for term in ("cross_entropy", "depth", "kl", "rmsle", "mean")], "the weight 0"),
    ],
)
def test_settings_that_cannot_work_are_refused(run, photos, changes, message):
    with pytest.raises(SegdepthError, match=message):
        run("a", *changes, unlabelled=[photos])


def test_inputs_that_do_not_fit_are_refused(run, trained, streets, photos, tmp_path):
    tiny.checkpoint(tmp_path / "stock", task="ForSemanticSegmentation", num_labels=3)
    with pytest.raises(SegdepthError, match=r"predicts 3 classes, and .* has 10"):
        run("a", teachers=[tmp_path / "stock"])
    with pytest.raises(SegdepthError, match="The student's tasks are depth"):
        run("a", "tasks=[depth]", teachers=[tmp_path / "stock"])
    frames = open_dataset(streets).split("train")
    seen = frames.subset(index for index, id in enumerate(frames.ids) if id in open_model(trained).frames.train)
    with pytest.raises(SegdepthError, match="that the teacher has not seen"):
        run("a", "calibrate=true", data=seen)
    with pytest.raises(SegdepthError, match="nowhere does not exist"):
        run("a", unlabelled=[tmp_path / "nowhere"])
    (photos / "bad.png").write_text("no picture")
    with pytest.raises(SegdepthError, match=r"bad\.png is damaged"):
        run("a", unlabelled=[photos])
    assert not (tmp_path / "a").exists()
