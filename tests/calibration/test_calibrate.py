"""The command, and what its model then does in `predict` and `evaluate`."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from PIL import Image

import segdepth
from segdepth.calibration.calibrate import HeldOut, calibrate_model
from segdepth.core.batch import Batch
from segdepth.core.calibration import Calibration, CalibrationTargets
from segdepth.core.fusion import fuse
from segdepth.data.layouts import open_dataset
from segdepth.data.streets import DOMAIN, write_streets
from segdepth.evaluation.loop import read_state, write_state
from segdepth.inference.engine import Engine
from segdepth.metrics.collection import MetricCollection
from segdepth.metrics.settings import Scoring
from segdepth.models.encoder import Encoder
from segdepth.models.folder import open_model
from segdepth.models.model import Model
from segdepth.models.preprocess import Preprocess
from segdepth.training.recipe import read_recipe

LOOSE = CalibrationTargets(level=0.7, class_risk=0.5, depth_risk=0.87, false_alarms=0.2)
OPTIONS = ["--level", 0.7, "--risk", 0.5, "--depth-risk", 0.87, "--false-alarms", 0.2]


@pytest.fixture(scope="module")
def data(streets, tmp_path_factory):
    """The train frames of `streets`, and more test frames."""
    folder = tmp_path_factory.mktemp("more")
    write_streets(folder, train=12, test=10, size=(48, 96))
    return folder


@pytest.fixture(scope="module")
def model(trained, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "calibrated"
    segdepth.calibrate(
        segdepth.load(trained, device="cpu"), data, "test", out=folder, **LOOSE.model_dump(exclude_unset=True)
    )
    return folder


def stored(folder):
    return json.loads((folder / "model.json").read_text())


def words(text):
    return " ".join(text.split())


def test_evaluate_reports_what_the_predictions_reach(cli, model, data, tmp_path):
    content, model = stored(model), shutil.copytree(model, tmp_path / "model")
    assert content["calibration"]["depth_trust"]["kept"] > 0
    content["calibration"]["depth_trust"]["threshold"] = 1.0  # no risk makes this poor model keep only a part
    content["calibration"]["familiarity"]["threshold"] *= 1.001  # one frame lies on it, and batches round otherwise
    (model / "model.json").write_text(json.dumps(content))
    finished = cli("evaluate", model, "--data", data, "--out", tmp_path / "out", "--scores", "miou,rmse,intervals")
    assert "10 in calibration" in finished.err
    assert "depth, coverage, mean over images ≥ 0.7 0.77" in words(finished.out)
    scores, split = json.loads((tmp_path / "out/scores.json").read_text()), open_dataset(data).split()
    images, labels, truth = (torch.stack([getattr(s, key) for s in split]) for key in ("image", "labels", "depth"))
    answer = segdepth.load(model, device="cpu").batch(images)
    low, high, ratio = answer.depth_low, answer.depth_high, answer.depth / truth
    tasks = {
        "segmentation": (
            labels >= 0,
            answer.class_sets.gather(1, labels.long().clamp(min=0)[:, None])[:, 0],
            ("set_size", answer.set_size),
            (answer.labels_trusted, answer.labels != labels),
        ),
        "depth": (
            (truth >= 0.5) & (truth <= 80),
            (low <= truth) & (truth <= high),
            ("interval_width", high.clamp(0.5, 80) - low.clamp(0.5, 80)),
            (answer.depth_trusted, (ratio >= 1.25) | (ratio <= 0.8)),
        ),
    }
    for task, (valid, covered, (name, sizes), (kept, wrong)) in tasks.items():
        block, risk = scores[task]["calibrated"], LOOSE.class_risk if task == "segmentation" else LOOSE.depth_risk
        expected = {
            "coverage": covered[valid].double().mean(),
            "coverage_per_image": ((covered & valid).sum((1, 2)) / valid.sum((1, 2))).mean(),
            name: sizes[valid].double().mean(),
            "risk": wrong[valid & kept].double().mean(),
            "kept": kept[valid].double().mean(),
        }
        assert {key: block[key] for key in expected} == pytest.approx(
            {k: float(v) for k, v in expected.items()}, rel=2e-3
        )
        assert all(block["intervals"][key][0] <= block[key] <= block["intervals"][key][1] for key in expected)
        assert (block["level"], block["target_risk"]) == (0.7, risk)
        assert block["coverage_per_image"] >= 0.7 * 11 / 10
        assert 0 < block["kept"] < 1
    classes = scores["segmentation"]["calibrated"]
    assert classes["risk"] < LOOSE.class_risk
    before_the_alarm = replace(answer, unfamiliarity=None).labels_trusted[labels >= 0].float().mean().item()
    assert classes["kept"] < before_the_alarm == pytest.approx(content["calibration"]["class_trust"]["kept"], abs=1e-3)
    assert (scores["unfamiliar"]["share"], scores["unfamiliar"]["false_alarms"]) == (0.1, 0.2)


def test_the_counts_survive_a_kill_and_are_absent_without_a_calibration(model, data, tmp_path):
    predictor, split, scoring = segdepth.load(model), open_dataset(data).split(), Scoring(scores=("miou", "rmse"))
    whole, resumed, plain = (MetricCollection(split.domain, scoring) for _ in range(3))
    for index, example in enumerate(split[:3]):
        answer, truths = predictor(example.image), (example.labels, example.depth)
        whole.add(example.id, answer, *truths)
        plain.add(example.id, replace(answer, calibration=None), *truths)
        if index == 1:
            write_state(tmp_path / "state.npz", whole.snapshot(), {})
            resumed.absorb(read_state(tmp_path / "state.npz")[0], "")
    resumed.add(example.id, answer, *truths)
    scores = whole.compute().scores
    assert resumed.compute().scores == scores
    del scores["unfamiliar"], scores["segmentation"]["calibrated"], scores["depth"]["calibrated"]
    assert plain.compute().scores == scores


def test_predict_writes_the_masks_and_warns_of_an_unfamiliar_image(cli, model, data, tmp_path):
    street = open_dataset(data).split("train")[0].image
    for name, image in {"street": street, "magenta": street.new_tensor([255, 0, 255]).expand_as(street)}.items():
        Image.fromarray(image.numpy()).save(tmp_path / f"{name}.png")
    finished = cli("predict", *tmp_path.glob("*.png"), "--model", model, "--out", tmp_path / "out")
    images = json.loads((tmp_path / "out/predictions.json").read_text())["images"]
    assert {id: entry["unfamiliar"] for id, entry in images.items()} == {"street": False, "magenta": True}
    assert "magenta: Unfamiliar image" in finished.err
    assert "street: " not in finished.err
    answer = segdepth.load(model)(street)
    for kind in ("labels_trusted", "depth_trusted"):
        mask = Image.open(tmp_path / "out" / images["street"]["files"][kind]["file"])
        np.testing.assert_array_equal(mask, 255 * getattr(answer, kind).cpu().numpy())
        assert not np.any(Image.open(tmp_path / "out" / images["magenta"]["files"][kind]["file"]))
    assert answer.labels_trusted.any()
    ordinary, flagged = (Image.open(tmp_path / f"out/{name}.overview.png") for name in ("street", "magenta"))
    assert ordinary.width > 4 * 432
    assert (178, 34, 24) in {colour for _, colour in flagged.crop((0, 0, 600, 40)).getcolors(24000)}


def test_a_huge_image_needs_no_whole_map_of_probabilities(model):
    engine, batch = segdepth.load(model).engine, Batch(tiny.images()[:1])
    whole = engine.predict(batch)
    chunked = fuse(engine.samples(batch), batch.images.shape[1:3], engine.calibration, max_dense_values=20_000)
    chunked = replace(chunked, calibration=engine.calibration, unfamiliarity=whole.unfamiliarity).cpu()
    for name in ("set_size", "labels_trusted", "depth_trusted"):
        assert (getattr(chunked, name) != getattr(whole, name).cpu()).float().mean() < 1e-3


def test_calibrating_again_starts_afresh_and_finished_work_stays(cli, model, data, tmp_path):
    arguments = ["calibrate", model, "--data", data, "--out", tmp_path, "--device", "cpu", *OPTIONS]
    first = cli(*arguments)
    assert "Estimated, not guaranteed" in first.out
    assert stored(tmp_path) == stored(model)
    assert stored(model)["calibration"]["familiarity"]["reference"] == "training"
    assert stored(model)["recipe"]["calibration"] == LOOSE.model_dump()
    (tmp_path / "model.json").unlink()  # as after a kill
    assert cli(*arguments).out == first.out
    again = cli(*arguments)
    assert ("already holds" in again.err, again.out) == (True, first.out)
    assert "level was 0.7 and is now 0.6" in cli(*arguments, "--level", 0.6).err


def test_frames_that_were_trained_on_are_refused_under_any_name(cli, trained, data, tmp_path):
    shutil.copytree(data, tmp_path / "data")
    id = next(iter(stored(trained)["frames"]["train"]))
    Image.open(data / f"image/train/{id}.png").save(tmp_path / "data/image/test/test-00003.png", compress_level=0)
    finished = cli("calibrate", trained, "--data", tmp_path / "data", "--split", "test", "--out", tmp_path / "out")
    assert finished.code == 1
    assert "trained on 1 of the 10 frames of the split 'test', such as 'test-00003'" in finished.err
    assert not (tmp_path / "out").exists()


def test_what_cannot_be_had_is_said(cli, trained, data, tmp_path):
    few = cli("calibrate", trained, "--data", data, "--out", tmp_path / "few")
    assert "class sets: the level 0.9 needs at least 9 with a truth, and there are 2" in few.err
    assert "false alarms at 0.05: that needs at least 19, and there are 2" in few.err
    assert "No labels are trusted: a risk of 10 % could not be shown on 2 frames" in few.out
    assert "no record" not in few.err
    assert "uncalibrated" not in few.err
    answer = segdepth.load(tmp_path / "few")(tiny.images()[0])
    assert (answer.set_size, answer.depth_low, answer.unfamiliar) == (None, None, None)
    assert not answer.labels_trusted.any()
    cli("predict", next(data.rglob("image/*/*.png")), "--model", tmp_path / "few", "--out", tmp_path / "out")
    (entry,) = json.loads((tmp_path / "out/predictions.json").read_text())["images"].values()
    assert (entry["unfamiliar"], entry["unfamiliarity"]) == (None, None)

    hard = cli("calibrate", trained, "--data", data, "--split", "test", "--out", tmp_path / "hard")
    assert "The risk 0.1 cannot be met for depths" in hard.err
    assert "No depths are trusted" in hard.out
    assert stored(tmp_path / "hard")["calibration"]["familiarity"]["false_alarms"] == 1 / 11
    assert (
        "--risk 10.0 is not a share" in cli("calibrate", trained, "--data", data, "--out", tmp_path, "--risk", 10).err
    )


def test_a_task_whose_truth_is_all_void_keeps_its_calibration(cli, trained, data, tmp_path):
    for file in (shutil.copytree(data, tmp_path / "data") / "depth/test").iterdir():
        Image.fromarray(np.zeros((48, 96), np.uint16)).save(file)
    done = cli("calibrate", trained, "--data", tmp_path / "data", "--split", "test", "--out", tmp_path / "out")
    assert "truth for depth, so that task keeps its calibration" in words(done.err)
    fitted, earlier = stored(tmp_path / "out")["calibration"], stored(trained)["calibration"]
    assert (fitted["variance_scale"], fitted["depth_trust"]) == (earlier["variance_scale"], earlier["depth_trust"])
    assert fitted["class_sets"]["frames"] == 10


@pytest.mark.parametrize("task", ["labels", "depth"])
def test_unfamiliar_frames_with_one_task_do_not_bring_back_the_other_tasks_trust(model, data, task):
    frames, before = open_dataset(data).split("test"), segdepth.load(model)
    other = {"labels": "depth_trusted", "depth": "labels_trusted"}[task]
    tinted = [frame.image // 8 + frame.image.new_tensor([220, 0, 220]) for frame in frames]
    assert before(tinted[0]).unfamiliar and getattr(before(frames[0].image), other).any()
    examples = [{"image": image, task: getattr(frame, task)} for image, frame in zip(tinted, frames, strict=True)]
    after = segdepth.calibrate(before, examples)(tinted[0])
    assert not after.unfamiliar and not getattr(after, other).any()


def test_other_samples_than_those_calibrated_with_drop_the_calibration(mit):
    model = replace(Model.of(tiny.network(mit, mc_dropout=0.3)), samples=4, calibration=Calibration())
    assert segdepth.Predictor(model, samples=4).engine.calibration == Calibration()
    assert segdepth.Predictor(model, samples=2).engine.calibration is None


def test_stock_checkpoints_are_joined_into_one_folder(cli, trained, data, tmp_path):
    names = [tmp_path / "a", tmp_path / "b"]
    for seed, name in enumerate(names):
        tiny.checkpoint(name, task="ForSemanticSegmentation", seed=seed, id2label=dict(enumerate(DOMAIN.classes)))
    rest = ["--data", data, "--out", tmp_path / "out", *OPTIONS]
    assert "has none of the calibration frames" in cli("calibrate", *names, *rest).err
    assert "must predict the same" in cli("calibrate", names[0], trained, *rest).err
    done = cli("calibrate", *names, *rest, "--split", "test")
    assert done.code == 0
    assert "no record of its training frames" in done.err
    alarm = stored(tmp_path / "out")["calibration"]["familiarity"]
    assert (alarm["reference"], alarm["reference_frames"], alarm["frames"]) == ("calibration", 5, 5)
    joined, apart = (segdepth.load(*models)(tiny.images()[0]) for models in ([tmp_path / "out"], names))
    assert torch.equal(joined.labels, apart.labels)
    assert (joined.depth_trusted, apart.set_size, apart.unfamiliar) == (None, None, None)
    assert torch.equal(joined.set_size, joined.class_sets.sum(0).int())


@pytest.mark.parametrize(
    ("preprocess", "settings", "passes"),
    [
        (Preprocess(), {}, 1),
        (Preprocess(mode="windows", size=(48, 64)), {}, 2),
        (Preprocess(), {"mc_dropout": 0.3}, 2 + 1),
    ],
)
def test_unfamiliarity_is_free_of_dropout_and_of_needless_passes(mit, data, monkeypatch, preprocess, settings, passes):
    network, split = tiny.network(mit, classes=0, **settings), open_dataset(data).split()
    model = replace(Model.of(network), preprocess=preprocess, samples=2)
    fitted = calibrate_model(model, HeldOut.of(model, split[:4]), split[4:8], LOOSE)
    calls, forward, image = [], Encoder.forward, split[9].image
    monkeypatch.setattr(Encoder, "forward", lambda self, pixels: calls.append(1) or forward(self, pixels))
    answer = segdepth.Predictor(fitted, seed=5)(image)
    assert len(calls) == passes
    parts = [image[:, :64], image[:, 32:]] if preprocess.size else [image]
    with torch.no_grad():
        means = [network.eval().encoder(part.permute(2, 0, 1)[None] / 255)[-1].mean((2, 3)) for part in parts]
    torch.testing.assert_close(Engine([fitted]).pooled_features(Batch(image[None])), sum(means) / len(means))
    expected = fitted.detector.unfamiliarity(sum(means) / len(means))
    assert answer.unfamiliarity.item() == pytest.approx(expected.item(), rel=1e-3)


def test_a_reference_of_another_model_is_refused_and_an_earlier_folder_opens(model, tmp_path):
    copy, content = shutil.copytree(model, tmp_path / "copy"), stored(model)
    shutil.copyfile(copy / "member-0.safetensors", copy / "reference.safetensors")
    with pytest.raises(segdepth.SegdepthError, match=r"reference\.safetensors does not belong"):
        open_model(copy)
    (copy / "model.json").write_text(json.dumps(content | {"calibration": {"temperature": 2, "variance_scale": 3}}))
    answer = segdepth.load(copy)(tiny.images()[0])
    assert (answer.labels_trusted, answer.depth_high, answer.unfamiliarity) == (None, None, None)


def test_only_targets_that_were_changed_tell_runs_apart():
    assert "calibration" not in read_recipe("tiny").fingerprint()
    assert read_recipe("tiny", ["calibration.level=0.8"]).fingerprint()["calibration"]["level"] == 0.8
