"""Conditions other than fog and rain, subsets of frames, and methods with a recipe of their own."""

import json
import shutil

import numpy as np
import pytest
import tiny
from PIL import Image
from study.stand_ins import run_without_report, scores, small_study, unfinished

import segdepth
from segdepth.data.check import open_split
from segdepth.report.study.page import write_study_report
from segdepth.report.table import Heading
from segdepth.study.folder import open_study
from segdepth.study.jobs import Train, list_jobs
from segdepth.study.run import Selection, preview, run_study
from segdepth.study.study import check_data

VIDEOS = {"train": {"0001TP": 2, "0006R0": 4, "0016E5": 4}, "test": {"0001TP": 2, "Seq05VD": 4}}


@pytest.fixture
def videos(tmp_path):
    """Frames with the ids of CamVid's, and no depth."""
    root, random = tmp_path / "videos", np.random.default_rng(0)
    for split, counts in VIDEOS.items():
        for id in (f"{video}_{split}{frame}" for video, count in counts.items() for frame in range(count)):
            image = tiny.images(height=48, width=64, seed=int(random.integers(10**6)))[0].numpy()
            for part, values in {"image": image, "labels": image.argmax(2).astype(np.uint8)}.items():
                (root / part / split).mkdir(parents=True, exist_ok=True)
                Image.fromarray(values).save(root / part / split / f"{id}.png")
    keys = 'images = "image/{split}/{id}.png"\nlabels = "labels/{split}/{id}.png"\nclasses = ["r", "g", "b"]\n'
    (root / "dataset.toml").write_text(keys)
    return root


def test_the_camvid_plan_from_end_to_end(videos, tables, tmp_path):
    tiny.checkpoint(resnet := tmp_path / "resnet", "ResNet")
    tiny.checkpoint(dinov2 := tmp_path / "dinov2", "Dinov2", "Model")
    own = [f"encoder={resnet}", "epochs=1", "batch_size=4", "workers=0", "input.size=[32,64]", "augment.crop=[32,64]"]
    frozen = [f"encoder={dinov2}", "epochs=1", "layers=[]", "workers=0", "input.size=[42,56]", "neck.width=16"]
    changes = ["methods.mc_dropout=[0.5]", "methods.samples=2", "methods.heads=2", "methods.members=2"]
    changes += ["methods.curve=[]", "shifts.dark.simulated=[3]", "rain.simulated=[1]"]
    changes += [f"training.{change}" for change in own]
    changes += [f"methods.recipes.frozen.training.{change}" for change in (*frozen, "augment.views=1")]
    study = open_study("camvid-cpu-study", videos, out := tmp_path / "out", changes, "cpu")
    selection = Selection(["scores", "times/*frozen"])
    assert all(cost.seconds > 0 for cost in preview(study, selection)[1].jobs.values())
    statuses, verdicts = run_study(study, selection, write_study_report)
    assert {status.state for status in statuses.values()} == {"done"}

    def result(name):
        return json.loads((out / f"scores/seed-0/segmentation-{name}/scores.json").read_text())

    for name in ("single", "single-dusk", "recipe-frozen-dusk"):
        assert (result(name)["images"], result(name)["seen"]) == (4, {})
        assert result(name)["resampled"] == {"unit": "blocks", "count": 2}
    models, image = out / "models/seed-0", open_split(videos)[0].image
    assert segdepth.load(models / "segmentation-mc-dropout-50")(image).entropy_epistemic.mean() > 1e-6
    stored = json.loads((models / "segmentation-recipe-frozen/model.json").read_text())
    assert stored["members"] == 3 and not stored["calibration"]
    first, second = (next(models.glob(f"*member-0{n}/encoder-*/*.safetensors")).read_bytes() for n in (1, 2))
    assert first != second  # each member has fine-tuned its own encoder

    rows = tables["shift-dusk"].rows
    assert [row for row in rows if isinstance(row, Heading)] == [
        Heading("day-test, in domain, other frames"),
        Heading("dusk"),
    ]
    labels = [
        "single pass",
        "flips",
        "MC dropout 50 %",
        "sub-ensemble of 2",
        "deep ensemble of 2",
        "frozen-encoder ensemble",
    ]
    assert [row[0] for row in rows[-6:]] == labels
    assert "is unpaired" in tables["shift-dusk"].caption and "is paired" in tables["shift-dark"].caption
    day, dusk = (result(name)["segmentation"]["miou"] for name in ("single", "single-dusk"))
    assert tables["change-dusk"].rows[1][1].value == pytest.approx(dusk - day) and "rain" not in tables
    assert "mIoU under dusk" in str(verdicts[0])


def test_the_camvid_plan_trains_by_day_and_scores_every_frame_of_dusk(real_data, tmp_path):
    study = open_study("camvid-cpu-study", real_data / "camvid", tmp_path / "out", [], "cpu")
    splits = [study.sources.train.split, *(study.sources.test(each).split for each in study.matrix.conditions())]
    videos = [({id.partition("_")[0] for id in split.ids}, len(split)) for split in splits]
    assert videos == [({"0006R0", "0016E5"}, 305), ({"Seq05VD"}, 171), ({"0001TP"}, 124)]
    recipes = [job.recipe for job in list_jobs(study) if isinstance(job, Train)]
    assert [recipe.frozen for recipe in recipes] == [False] * 7 + [True]


def test_training_on_frames_of_a_shift_is_warned_of(videos, tmp_path, caplog):
    check_data(open_study("camvid-cpu-study", videos, tmp_path / "out", [], "cpu"))
    assert "too good" not in caplog.text
    check_data(open_study("camvid-cpu-study", videos, tmp_path / "out", ["data.train=train"], "cpu"))
    assert "trained on 2 frames of 'dusk'" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("subsets.dusk.ids=[0001TP]", "subsets.dusk.ids has '0001TP', which matches no frame of train, test"),
        ("subsets.dusk.splits=[night]", "Correct subsets.dusk.splits"),
        ("shifts.dusk.splits=[night]", r"--set shifts\.dusk\.folder=DIR"),
        ("shifts.dusk.simulated=[3]", r"shifts\.dusk\.simulated has 3, but .*dusk:3.* is no shift"),
        ("data.groups={group}-*", "data.groups = .* Correct it in the plan"),
    ],
)
def test_a_mistake_names_its_key(videos, tmp_path, change, message):
    with pytest.raises(segdepth.SegdepthError, match=message):
        check_data(open_study("camvid-cpu-study", videos, tmp_path / "out", [change], "cpu"))


def test_the_truth_and_not_the_ids_says_whether_scenes_are_the_same(streets, quick, tmp_path):
    data = shutil.copytree(streets, tmp_path / "data")
    for file in list(data.glob("*/test/*")):
        for split in ("copy", "other"):
            (file.parents[1] / split).mkdir(exist_ok=True)
        shutil.copy(file, file.parents[1] / "copy" / f"dim-{file.name}")
        other = shutil.copy(file, file.parents[1] / "other")
        if file.suffix == ".png":
            Image.open(file).rotate(180).save(other)
    changes = ["shifts.night.splits=[copy, other, both]", "subsets.both.splits=[test, other]"]
    study = small_study(data, quick, tmp_path / "out", *changes)
    conditions = study.matrix.conditions()[1:]
    assert [study.sources.has_test_scenes(each) for each in conditions] == [True, False, False]
    both = study.sources.test(conditions[-1]).split
    assert [example.id for example in both[::4]] == ["other/test-00000", "test/test-00000"]


def test_any_simulated_shift_gives_what_evaluate_gives(again, data):
    study, name = again("shifts.camera.simulated=[jpeg:5]"), "scores/seed-0/joint-single-simulated-camera-jpeg-5"
    run_without_report(study, Selection([name]))
    expected = segdepth.evaluate(
        segdepth.load(study.out / "models/seed-0/joint-member-01"), data, shift="jpeg:5", images=False
    ).scores
    assert scores(study.out / name) == {key: expected[key] for key in ("segmentation", "depth", "joint")}


def test_other_groups_repeat_the_scoring_and_no_training(again):
    assert {name.partition("/")[0] for name in unfinished(again("data.groups=2"))} == {"scores", "pictures"}
