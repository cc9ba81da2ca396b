"""The shipped plans on data that they were not written for."""

import json

import numpy as np
import pytest
from data import builders
from study.stand_ins import command

from segdepth.report.table import Heading, Quoted
from segdepth.study.folder import open_study

BRIEF = ["methods.mc_dropout=[]", "methods.heads=0", "methods.members=2", "methods.curve=[]", "training.epochs=1"]


@pytest.fixture
def brief(quick):
    return [*(f"training.{change}" for change in quick), *BRIEF]


def own(root, splits=("train", "test"), **keys):
    """Three classes, and frames of two sizes."""
    for split in splits:
        for id, scene in builders.own(root, ("a", "b", "c", "d"), split, **keys).items():
            stored = {"rgb": scene.image, "masks": scene.labels.astype(np.uint8)}
            for part, values in (stored | {"depth": builders.millimetres(scene.depth)}).items():
                builders.save(root / part / split / f"{id}.png", values.repeat(4, 0).repeat(4 + (id == "a"), 1))
    return root


@pytest.mark.parametrize(
    ("keys", "kind", "weather"),
    [({"depth": None, "depth_unit": None}, "segmentation", 0), ({"labels": None, "classes": None}, "depth", 2)],
)
def test_with_one_task_the_study_is_of_that_task(keys, kind, weather, brief, cli, tables, tmp_path):
    ended = cli(*command(own(tmp_path / "data", **keys), brief, tmp_path / "out"))
    assert ended.code == 0, ended.err
    assert ended.err.count("leaves out these models") == 1
    assert ("leaves out simulated fog and rain" in ended.err) == (not weather)
    assert {file.name for file in tmp_path.glob("out/models/*/*")} == {f"{kind}-member-01", f"{kind}-member-02"}
    assert len(tables.keys() & {"fog", "rain"}) == weather and len(tables["methods"].rows) == 3


def test_a_mistake_names_the_plans_key(brief, cli, tmp_path):
    data = own(tmp_path / "data", ("train", "val"))
    mistakes = {
        "data.test=": "no split 'test'. It has: train, val. Choose one with --set data.test=NAME",
        "data.train=fit": "--set data.train=NAME",
        "fog.splits=[mist]": "--set fog.folder=DIR, or leave it out with --set 'fog.splits=[]'",
        "rain.simulated=[4]": "rain.simulated has 4, but rain:4 is no shift. Choose fog:GRADE",
    }
    for change, message in mistakes.items():
        ended = cli(*command(data, [*brief, "data.test=val", change], tmp_path / "out"))
        assert ended.code == 1 and message in ended.err and not (tmp_path / "out").exists()
    assert "too good" in cli(*command(data, [*brief, "data.test=train"], tmp_path / "out", "--only=nothing")).err


def test_rain_and_its_clear_rows_keep_the_same_scenes(tmp_path):
    builders.cityscapes_frame(tmp_path, "aachen_000000_000019", "train")
    for number in range(5):
        scene = builders.cityscapes_frame(tmp_path, frame := f"lindau_00000{number}_000019")
        for level in builders.RAIN.values():
            for pattern in (1, 2):
                builders.weather(tmp_path, f"{frame}_leftImg8bit_rain_{level}_pattern_{pattern}", scene)
    study = open_study("paper-cityscapes", tmp_path, tmp_path / "out", ["rain.every=2"], "cpu")
    rain = [study.sources.test(each).split for each in study.matrix.conditions() if each.table == "rain"]
    assert ["".join(id[12] for id in split.ids) for split in rain] == ["024", *["002244"] * 3]


def test_the_papers_plan_takes_fog_and_rain_as_they_are_downloaded(brief, cli, tables, tmp_path):
    for number in range(4):
        builders.cityscapes_frame(tmp_path / "city", f"aachen_00000{number}_000019", "train")
    for number in range(3):
        scene = builders.cityscapes_frame(tmp_path / "city", frame := f"lindau_00000{number}_000019")
        for beta in (0.005, 0.01, 0.02):
            builders.weather(tmp_path / "fog", f"{frame}_leftImg8bit_foggy_beta_{beta}", scene)
        for level in builders.RAIN.values() if number else ():
            for pattern in (1, 2):
                builders.weather(tmp_path / "rain", f"{frame}_leftImg8bit_rain_{level}_pattern_{pattern}", scene)
    changes = [*brief, "models=[joint]", "methods.members=0", "training.workers=0", "training.input.mode=resize"]
    changes += [f"{weather}.folder={tmp_path / weather}" for weather in ("fog", "rain")]
    options = ["--data", tmp_path / "city", "--out", tmp_path / "out", *(f"--set={change}" for change in changes)]
    ended = cli("study", "paper-cityscapes", *options, "--only=scores")
    assert ended.code == 0, ended.err

    def result(ending):
        return json.loads((tmp_path / f"out/scores/seed-0/joint-single{ending}/scores.json").read_text())

    assert [result(ending)["images"] for ending in ("-val-fog-0.02", "-val-rain-clear", "-val-rain-3")] == [3, 2, 4]
    for weather, clear, ending, heaviest in (
        ("fog", "val", "", 0.609),
        ("rain", "val-rain-clear", "-val-rain-clear", 0.582),
    ):
        rows = tables[weather].rows
        assert rows[0] == Heading(f"{clear}, without {weather}")
        assert rows[1][1].value == pytest.approx(result(ending)["segmentation"]["miou"])
        assert isinstance(rows[-2], Quoted) and rows[-2][:2] == ("single pass", heaviest)
