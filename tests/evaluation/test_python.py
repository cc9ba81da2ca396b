"""`segdepth.evaluate` and its result."""

import numpy as np
import pytest
import tiny
import torch
from evaluation.scenes import read

import segdepth
from segdepth import SegdepthError
from segdepth.core.devices import seeded
from segdepth.core.example import valid_depth
from segdepth.data.layouts import open_dataset
from segdepth.evaluation.examples import stored_examples
from segdepth.models.encoder import create_encoder
from segdepth.models.model import Model
from segdepth.models.network import Architecture, Network

QUICK = {"scores": ["miou", "rmse", "joint"]}


@pytest.fixture(scope="module")
def predictor(trained):
    return segdepth.load(trained, device="cpu")


@pytest.fixture(scope="module")
def result(predictor, streets):
    return segdepth.evaluate(predictor, str(streets), **QUICK)


@pytest.fixture
def examples(streets):
    """The test split as dicts. A sequence has no depth range, so depths outside the dataset's are made unknown."""
    split, items = open_dataset(streets).split(), []
    for each in split:
        depth = each.depth.where(valid_depth(each.depth, split.domain.depth_range), 0)
        items.append({"image": each.image.numpy(), "labels": each.labels.numpy().astype(np.uint8), "depth": depth})
    return items


def test_without_a_folder_nothing_is_written_or_printed(predictor, streets, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SEGDEPTH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    before = sorted(streets.rglob("*"))
    assert segdepth.evaluate(predictor, streets, cache=False, **QUICK).scores["images"] == 4
    assert not list(tmp_path.iterdir())
    assert sorted(streets.rglob("*")) == before
    assert capsys.readouterr().out == ""


def test_the_result_has_a_flat_form_and_a_short_repr(result):
    flat = result.flat()
    assert flat["depth/rmse"] == result.scores["depth"]["rmse"]
    assert {type(value) for value in flat.values()} == {float}
    assert repr(result).startswith("EvaluationResult('pair', images=4, miou=")
    assert len(repr(result)) < 120


def test_a_saved_result_is_what_the_command_writes_and_compares(result, cli, trained, streets, tmp_path):
    result.save(tmp_path / "saved")
    cli("evaluate", trained, "--data", streets, "--out", tmp_path / "cli", "--scores=miou,rmse,joint", "--device=cpu")
    assert read(tmp_path / "saved") == result.scores
    assert read(tmp_path / "cli") | {"time": None} == result.scores | {"time": None}
    names = [{path.name for path in (tmp_path / folder).glob("[!.]*")} for folder in ("saved", "cli")]
    assert names[0] == names[1] >= {"report.html", "exhibits.npz"}
    assert cli("compare", tmp_path / "saved", tmp_path / "cli", "--out", tmp_path / "both").code == 0


def test_saving_replaces_another_result_only_on_request(result, predictor, streets, tmp_path):
    other = segdepth.evaluate(predictor, streets, out=tmp_path, scores="rmse", images=False)
    other.save(tmp_path)
    with pytest.raises(SegdepthError, match="overwrite=True"):
        result.save(tmp_path)
    assert read(tmp_path) == other.scores == segdepth.evaluate(predictor, streets, out=tmp_path, scores="rmse").scores
    result.save(tmp_path, overwrite=True)
    assert read(tmp_path) == result.scores


def test_a_sequence_scores_as_the_folder_does(result, predictor, examples, tmp_path):
    class Examples(torch.utils.data.Dataset):
        __len__, __getitem__ = examples.__len__, examples.__getitem__

    found = segdepth.evaluate(predictor, Examples(), out=tmp_path, **QUICK).flat()
    for name in ("segmentation/miou", "depth/rmse"):
        assert found[name] == pytest.approx(result.flat()[name])
    examples[2]["image"] = 255 - examples[2]["image"]
    with pytest.raises(SegdepthError, match="overwrite=True"):
        segdepth.evaluate(predictor, examples, out=tmp_path, **QUICK)


def test_each_task_is_scored_where_it_has_truth(predictor, examples, caplog):
    del examples[1]["depth"], examples[2]["depth"], examples[2]["labels"]
    scores = segdepth.evaluate(predictor, examples, **QUICK).scores
    assert [scores[part]["images"] for part in ("segmentation", "depth", "joint")] == [3, 2, 2]
    assert "Depth is scored on 2 of 4 frames" in caplog.text


def test_examples_without_truth_are_refused(predictor, examples):
    with pytest.raises(SegdepthError, match="truth"):
        segdepth.evaluate(predictor, [{"image": each["image"]} for each in examples])


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [({"split": "tset"}, 'split="test"'), ({"protocl": "paper"}, "did you mean protocol"), ({"shift": "x"}, "shift=")],
)
def test_errors_speak_of_arguments(predictor, streets, arguments, advice):
    with pytest.raises(SegdepthError) as error:
        segdepth.evaluate(predictor, streets, **arguments)
    assert advice in str(error.value)
    assert "--" not in str(error.value)


def test_a_name_is_no_predictor(trained, streets):
    with pytest.raises(SegdepthError, match=r"segdepth\.load"):
        segdepth.evaluate(trained, streets)


SEEDED = np.random.default_rng(0)
RAMPS = [
    {"image": np.full((24, 32, 3), 40 * index, np.uint8), "depth": SEEDED.uniform(2.9, 3.1, (24, 32)), "id": index}
    for index in range(3)
]


def ramp(images):
    return 1 + 0.01 * torch.arange(32.0).expand(len(images), 1, 24, 32)


def test_known_points_correct_the_depth_and_are_not_scored(tmp_path):
    predictor, wanted = segdepth.wrap(ramp, depth=True), {"scores": "rmse", "images": False}
    plain, helped, again, other = (
        segdepth.evaluate(predictor, data, known_points=count, seed=seed, **wanted)
        for data, count, seed in ((RAMPS, 0, 0), (RAMPS, 20, 0), (RAMPS[::-1], 20, 0), (RAMPS, 20, 1))
    )
    assert helped.scores["depth"]["pixels"] == plain.scores["depth"]["pixels"] - 3 * 20
    assert helped.flat()["depth/rmse"] < plain.flat()["depth/rmse"] / 5
    assert helped.flat()["depth/rmse"] == again.flat()["depth/rmse"] != other.flat()["depth/rmse"]
    assert "known_points=20" in repr(helped) and "known_points" not in plain.scores["depth"]
    segdepth.evaluate(predictor, RAMPS, known_points=20, scores="rmse").save(tmp_path)
    assert {view.pixels for each in stored_examples(tmp_path) for view in each.views} == {24 * 32 - 20}
    assert "depth/known_points" in (tmp_path / "images.csv").read_text()
    for name in ("report.html", "tables/headline.csv", "tables/headline.tex"):
        assert "20 known points" in (tmp_path / name).read_text()


def test_relative_depth_needs_an_alignment_or_known_points():
    predictor = segdepth.wrap(ramp, depth="relative")
    with pytest.raises(SegdepthError, match='align="scale"'):
        segdepth.evaluate(predictor, RAMPS)
    for remedy in ({"align": "scale"}, {"known_points": 20}):
        assert segdepth.evaluate(predictor, RAMPS, **remedy).flat()["depth/delta1"] > 0.9


def test_a_camera_counts_only_for_a_model_that_uses_it(mit, examples, tmp_path):
    architecture = Architecture(classes=0, depth=True, neck={"width": 16}, focal_range=(20, 200))
    with seeded(0):
        predictor = segdepth.Predictor(Model.of(tiny.enliven(Network(create_encoder(str(mit), False), architecture))))
    examples = [{"image": each["image"], "depth": each["depth"]} for each in examples]
    wanted = {"scores": "rmse", "images": False}
    unknown = segdepth.evaluate(predictor, examples, **wanted)
    wide = segdepth.evaluate(predictor, examples, out=tmp_path / "uses", fov=90, **wanted)
    assert (unknown.scores["camera"]["used"], unknown.scores["camera"]["description"]) == (False, "unknown")
    assert (wide.scores["camera"]["frames"], wide.scores["camera"]["first"]["source"]) == (len(examples), "fov")
    assert wide.flat()["depth/rmse"] != unknown.flat()["depth/rmse"]
    with pytest.raises(SegdepthError, match="camera"):
        segdepth.evaluate(predictor, examples, out=tmp_path / "uses", fov=60, **wanted)
    plain = segdepth.wrap(ramp, depth=True)
    for fov in (90, 60):
        ignoring = segdepth.evaluate(plain, RAMPS, out=tmp_path / "not", fov=fov, **wanted)
        assert not ignoring.scores["camera"]["used"]
