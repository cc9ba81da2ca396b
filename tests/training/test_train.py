import csv
import json
import shutil
from dataclasses import replace

import pytest
import tiny
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn.modules.module import register_module_forward_hook

import segdepth
from segdepth import SegdepthError
from segdepth.data.layouts import open_dataset
from segdepth.models.folder import open_model
from segdepth.training.holdout import divide
from segdepth.training.recipe import Holdout, Recipe, read_recipe, recipe_content
from segdepth.training.train import train


@pytest.fixture
def run(streets, quick, tmp_path, interrupt_after):
    """Train for six steps, with the last checkpoint after the third."""

    def run(name, *changes, data=streets, **options):
        train(read_recipe("tiny", [*quick, *changes]), data, tmp_path / name, **{"device": "cpu"} | options)
        return open_model(tmp_path / name)

    return run


def weights(model):
    return [member.state_dict() for member in model.members]


def logged(folder):
    with (folder / "log.csv").open() as file:
        return list(csv.DictReader(file))


def test_both_tasks_are_learnt(run, tmp_path):
    run("a", "epochs=25", "optimizer.learning_rate=5e-3", "holdout.validation=2", "validate_every=5", "keep=best")
    rows = logged(tmp_path / "a")
    for name in ("class_loss", "depth_loss"):
        assert float(rows[-1][name]) < 0.6 * float(rows[0][name])
    assert [row["epoch"] for row in rows if row["miou"]] == ["5", "10", "15", "20", "25"]


@pytest.mark.parametrize(
    ("changes", "count"),
    [
        ([], 3),
        (["heads=2", "mc_dropout=0.2"], 5),
        (["members=2", "holdout.validation=2", "validate_every=1", "keep=best"], 10),
    ],
)
def test_a_killed_run_ends_with_the_same_weights_and_log(run, interrupt_after, tmp_path, changes, count, caplog):
    whole = run("whole", *changes)
    with pytest.raises(KeyboardInterrupt):
        run("killed", *changes, on_step=interrupt_after(count))
    with pytest.raises(SegdepthError, match="training has not ended"):
        segdepth.load(tmp_path / "killed")
    torch.manual_seed(99)
    with caplog.at_level("INFO", "segdepth"):
        torch.testing.assert_close(weights(run("killed", *changes)), weights(whole), atol=0, rtol=0)
    assert "after step 3" in caplog.text
    assert logged(tmp_path / "killed") == logged(tmp_path / "whole")
    assert not list((tmp_path / "killed").glob("*.pt"))


def test_a_changed_recipe_or_dataset_is_refused_with_the_difference(run, streets, tmp_path):
    first = run("a")
    with pytest.raises(SegdepthError, match="epochs was 2 and is now 3"):
        run("a", "epochs=3")
    other = shutil.copytree(streets, tmp_path / "other")
    file = next(other.rglob("train-00003.png"))
    Image.open(file).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(file)
    with pytest.raises(SegdepthError, match="the data's digest was"):
        run("a", data=other)
    torch.testing.assert_close(weights(run("a", "workers=1")), weights(first), atol=0, rtol=0)
    assert len(logged(tmp_path / "a")) == 6
    run("a", "epochs=3", overwrite=True)
    assert len(logged(tmp_path / "a")) == 9


def test_an_encoders_folder_counts_by_its_content(run, mit, tmp_path):
    run("a", "epochs=1")
    moved = shutil.copytree(mit, tmp_path / "moved")
    run("a", "epochs=1", f"encoder={moved}")
    (moved / "config.json").write_text((moved / "config.json").read_text().replace('"gelu"', '"relu"'))
    with pytest.raises(SegdepthError, match="encoder was 'a folder with the digest"):
        run("a", "epochs=1", f"encoder={moved}")


def test_without_a_crop_it_has_the_shape_of_the_frames(streets, mit, tmp_path):
    content = recipe_content("tiny") | {"encoder": str(mit), "epochs": 1, "augment": {}}
    train(Recipe(**content | {"input": {"mode": "resize", "size": [64, 32]}}), streets, tmp_path)
    assert open_model(tmp_path).recipe["augment"]["crop"] == [32, 64]


def test_too_few_calibration_frames_are_named_before_the_first_step(run, interrupt_after, caplog):
    with pytest.raises(KeyboardInterrupt):
        run("a", "calibrate=true", "holdout.calibration=2", on_step=interrupt_after(1))
    assert "need 19 held-out frames, and there are 2" in caplog.text


def test_members_differ_and_the_first_is_the_single_model(run):
    single, pair = run("single", "workers=1"), run("pair", "members=2")
    torch.testing.assert_close(weights(single)[0], weights(pair)[0], atol=0, rtol=0)
    first, second = (member.class_heads[0].fuse.weight for member in pair.members)
    assert torch.cosine_similarity(first.flatten(), second.flatten(), dim=0).abs() < 0.3


def test_the_best_weights_on_the_validation_frames_are_kept(run, trained, streets, tmp_path):
    parts = divide(open_dataset(streets).split("train"), Holdout(validation=2))
    # Training on wrong labels makes the model worse with every epoch.
    examples = {each.id: replace(each, labels=torch.ones_like(each.labels)) for each in parts.train}
    examples |= {each.id: each for each in parts.validation}
    changes = f"init={trained}", "tasks=[segmentation]", "holdout.validation=2", "validate_every=1", "keep=best"
    model = run("a", "epochs=3", *changes, data=[examples[id] for id in sorted(examples)])
    scores = [float(row["miou"]) for row in logged(tmp_path / "a") if row["miou"]]
    assert max(scores) > scores[-1] + 1e-3
    scorer = segdepth.Scorer(classes=10, void=-1, scores=["miou"])
    for example in parts.validation:
        scorer.update(probs=segdepth.Predictor(model).batch(example.image[None]).probs, labels=example.labels[None])
    assert scorer.compute()["segmentation"]["miou"] == pytest.approx(max(scores), abs=1e-4)


def test_the_model_records_which_frames_went_where(run, streets):
    frames = run("a", "holdout.validation=3", "holdout.calibration=2").frames
    assert [len(frames.train), len(frames.validation), len(frames.calibration)] == [7, 3, 2]
    assert {*frames.train, *frames.validation, *frames.calibration} == set(open_dataset(streets).split("train").ids)


def test_a_loss_that_turns_nan_stops_the_run_and_keeps_the_last_checkpoint(run, tmp_path):
    steps = []

    def poison(module, inputs, output):
        return output * torch.nan if len(steps) == 3 and isinstance(module, torch.nn.LayerNorm) else None

    with (
        register_module_forward_hook(poison),
        pytest.raises(SegdepthError, match=r"is nan at step 4\. The checkpoint of step 3 is kept"),
    ):
        run("a", on_step=lambda: steps.append(1))
    assert torch.load(tmp_path / "a/checkpoint-0.pt", weights_only=True)["step"] == 3
    assert segdepth.load(tmp_path / "a/last-good")(tiny.images()[0]).depth.isfinite().all()


def test_a_damaged_checkpoint_is_named(run, interrupt_after, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run("a", on_step=interrupt_after(4))
    (tmp_path / "a/checkpoint-0.pt").write_bytes(b"PK")
    with pytest.raises(SegdepthError, match=r"checkpoint-0\.pt is damaged"):
        run("a")


def test_a_dead_depth_head_is_reported(run, tmp_path, caplog):
    model = run("alive", "epochs=1")
    assert "dead" not in caplog.text
    model.members[0].start_depth_at(-100)
    segdepth.Predictor(model).save(tmp_path / "broken")
    run("again", f"init={tmp_path / 'broken'}")
    assert caplog.text.count("its ReLU is dead") == 1


def test_depth_starts_at_the_mean_of_the_data(run, streets):
    depths = torch.stack([example.depth for example in open_dataset(streets).split("train")])
    depths = depths[(depths >= 0.5) & (depths <= 80)]
    model = run("a", "optimizer.learning_rate=1e-12")
    assert model.members[0].depth_heads[0].output.bias[0].item() == pytest.approx(depths.mean().item(), rel=1e-4)


@pytest.mark.parametrize(("task", "absent"), [("segmentation", "depth"), ("depth", "labels")])
def test_one_task_alone_in_mixed_precision(run, tmp_path, task, absent):
    run("a", f"tasks=[{task}]", "epochs=1", "precision=bfloat16", "holdout.validation=2")
    prediction = segdepth.load(tmp_path / "a")(tiny.images()[0])
    assert [name for name in ("depth", "labels") if getattr(prediction, name) is None] == [absent]


def test_an_mc_dropout_model_samples_at_its_training_rate(run, tmp_path):
    model = run("a", "mc_dropout=0.5")
    assert model.method == "MC dropout at 50 %, 10 samples"
    assert {module.p for module in model.members[0].modules() if isinstance(module, torch.nn.Dropout)} == {0.5}
    assert segdepth.load(tmp_path / "a")(tiny.images()[0]).entropy_epistemic.mean() > 0


def test_fine_tuning_starts_from_each_member_and_inherits_its_frames(run, trained):
    parent = open_model(trained)
    child = run("a", f"init={trained}", "members=2", "heads=2", "optimizer.learning_rate=1e-12")
    for old, new in zip(parent.members, child.members, strict=True):
        torch.testing.assert_close(new.encoder.state_dict(), old.encoder.state_dict())
        torch.testing.assert_close(new.class_heads[1].output.weight, old.class_heads[0].output.weight)
    assert set(child.frames.inherited) == set(parent.frames.train.values())
    assert child.calibration is None


@pytest.mark.parametrize("classes", [3, 10])
def test_fine_tuning_a_segformer_on_other_classes_renews_only_its_last_layer(run, tmp_path, classes):
    names = {index: f"thing {index}" for index in range(classes)}
    stock = tiny.checkpoint(tmp_path / "stock", task="ForSemanticSegmentation", id2label=names).decode_head
    network = run("a", f"init={tmp_path / 'stock'}", "optimizer.learning_rate=1e-12").members[0]
    torch.testing.assert_close(network.class_heads[0].fuse.weight, stock.linear_fuse.weight.flatten(1))
    assert network.class_heads[0].output.bias.tolist() == pytest.approx([0] * 10, abs=1e-9)
    assert len(network.depth_heads) == 1


def test_fine_tuning_does_not_inherit_an_mc_dropout_rate(run, tmp_path):
    run("parent", "mc_dropout=0.5", "epochs=1")
    rates = set()

    def watch(module, inputs, output):
        rates.update(each.p for each in module.modules() if isinstance(each, torch.nn.Dropout))

    with register_module_forward_hook(watch):
        run("child", f"init={tmp_path / 'parent'}", "epochs=1")
    assert rates == {0, 0.1}


def test_other_first_weights_or_another_depth_range_are_other_work(run, streets, tmp_path):
    changes = [f"encoder={tmp_path / 'mit'}", "pretrained=true"]
    tiny.checkpoint(tmp_path / "mit")
    run("a", *changes)
    data = shutil.copytree(streets, tmp_path / "data")
    (data / "dataset.toml").write_text((data / "dataset.toml").read_text().replace("[0.5, 80", "[0.5, 70"))
    with pytest.raises(SegdepthError, match="the data's digest was"):
        run("a", *changes, data=data)
    tiny.checkpoint(tmp_path / "mit", seed=1)
    with pytest.raises(SegdepthError, match="the first weights' digest was"):
        run("a", *changes)


@pytest.mark.parametrize("validation", [0, 2])
def test_weights_that_are_finite_but_too_large_are_no_model(run, tmp_path, validation):
    changes = ["neck.width=8", "epochs=1", "batch_size=12", "optimizer.learning_rate=1e4"]
    with pytest.raises(SegdepthError, match=r"is not finite.* Lower optimizer"):
        run("a", *changes, f"holdout.validation={validation}")
    assert not (tmp_path / "a/model.json").exists()


def test_what_cannot_be_trained_is_refused(run, tmp_path):
    with pytest.raises(SegdepthError, match="heads = 7 take turns, but there are only 6 steps"):
        run("a", "heads=7")
    tiny.checkpoint(tmp_path / "resnet", "ResNet")
    with pytest.raises(SegdepthError, match="BatchNorm cannot train on one crop"):
        run("a", f"encoder={tmp_path / 'resnet'}", "batch_size=1", "augment.crop=[32,32]")


def test_a_model_is_not_fine_tuned_over_itself(run, tmp_path):
    run("a")
    with pytest.raises(SegdepthError, match="where it could be lost"):
        run("a", f"init={tmp_path / 'a'}", overwrite=True)


def test_a_stray_label_is_found_before_training_starts(run, streets, tmp_path):
    data = shutil.copytree(streets, tmp_path / "data")
    file = next(path for path in data.rglob("train-00007.png") if "label" in path.parent.parent.name)
    Image.new("L", (96, 48), 26).save(file)
    with pytest.raises(SegdepthError, match=r"train-00007\.png.*26"):
        run("a", data=data)
    assert not (tmp_path / "a").exists()


def test_tensorboard_gets_the_losses_of_the_csv(run, tmp_path):
    run("a", "tensorboard=true")
    events = EventAccumulator(str(tmp_path / "a/tensorboard/member-0")).Reload().Scalars("loss")
    expected = [float(row["loss"]) for row in logged(tmp_path / "a")]
    assert [event.value for event in events] == pytest.approx(expected, rel=1e-5)
    run("a", overwrite=True)
    assert not (tmp_path / "a/tensorboard").exists()


def test_the_command_trains_and_stores_its_recipe(cli, streets, quick, tmp_path):
    changes = [word for change in quick for word in ("--set", change)]
    assert cli("train", "tiny", "--data", streets, "--out", tmp_path, *changes).code == 0
    assert json.loads((tmp_path / "model.json").read_text())["recipe"]["epochs"] == 2
    failed = cli("train", "tiny", "--data", streets, "--out", tmp_path, "--device", "cuda:99")
    assert (failed.code, "'cuda:99' is not available" in failed.err) == (1, True)
