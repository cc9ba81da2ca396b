"""The parts for training, validation and calibration."""

import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

import segdepth
from segdepth import SegdepthError
from segdepth.data.check import open_split
from segdepth.data.dataset import Split
from segdepth.models.folder import open_model
from segdepth.training.holdout import divide, divide_by_position, photograph_digests, without_fold
from segdepth.training.recipe import Holdout, read_recipe


def numbered(count):
    return Split("train", None, tuple(range(count)), None)


@given(st.integers(1, 300), st.data())
def test_the_parts_are_disjoint_and_as_large_as_asked(frames, data):
    calibration = data.draw(st.integers(0, frames - 1))
    validation = data.draw(st.integers(0, frames - 1 - calibration))
    parts = divide_by_position(numbered(frames), Holdout(validation=validation, calibration=calibration))
    assert (len(parts.validation), len(parts.calibration)) == (validation, calibration)
    assert sorted(parts.train.ids + parts.validation.ids + parts.calibration.ids) == list(range(frames))


def test_frames_are_held_out_in_runs_over_the_whole_split():
    parts = divide(numbered(800), Holdout(validation=0.05, calibration=20))
    assert parts.calibration.ids == (*range(97, 107), *range(497, 507))
    assert len([frame for frame in parts.validation.ids if frame - 1 not in parts.validation.ids]) == 4
    assert divide(numbered(800), Holdout(calibration=20)).calibration.ids == parts.calibration.ids


@given(st.lists(st.integers(0, 40), max_size=100), st.randoms())
def test_copies_stay_in_one_part_and_count_once(copies, rng):
    digests = [str(image) for image in [*range(41), *copies]]
    rng.shuffle(digests)
    parts = divide(numbered(len(digests)), Holdout(validation=5, calibration=12), digests=digests)
    assert [len({digests[index] for index in part.ids}) for part in parts] == [24, 5, 12]
    assert sum(map(len, parts)) == len(digests)


def test_roboflows_versions_of_a_photograph_stay_in_one_part(real_data):
    split = open_split(real_data / "exports/roboflow-masks", "train")
    digests = photograph_digests(split, split.ids)
    parts = divide(split, Holdout(calibration=1), digests=digests)
    trained, held = ({id.partition(".rf.")[0] for id in part.ids} for part in (parts.train, parts.calibration))
    assert len(held) == 1 < len(parts.calibration) and not trained & held


def test_train_and_distill_keep_copies_under_other_names_in_one_part(streets, settings, tmp_path):
    data = shutil.copytree(streets, tmp_path / "data")
    for file in list(data.rglob("train-*")):
        shutil.copyfile(file, file.with_name(f"copy-of-{file.name}"))
    teacher = segdepth.train("tiny", data, settings | {"holdout.calibration": 2}, tmp_path / "teacher")
    segdepth.distill(teacher, data, tmp_path / "student", settings={"holdout.validation": 3})
    for name, sizes in {"teacher": [10, 0, 2], "student": [7, 3, 2]}.items():
        frames = open_model(tmp_path / name).frames
        parts = frames.train, frames.validation, frames.calibration
        assert [len(set(part.values())) for part in parts] == sizes
        assert [len(part) for part in parts] == [2 * size for size in sizes]


@pytest.mark.parametrize(
    ("frames", "sizes"), [(12, [10, 1, 1]), (30, [18, 3, 9]), (48, [24, 5, 19]), (400, [320, 40, 40])]
)
def test_own_data_holds_out_what_calibration_needs_where_the_split_can_spare_it(frames, sizes):
    assert list(map(len, divide(numbered(frames), read_recipe("own-data").holdout))) == sizes


@pytest.mark.parametrize(("validation", "calibration", "left"), [(0.1, 40, 3), (24, 24, 0), (0.9, 0, 5), (0, 10**9, 0)])
def test_a_holdout_that_leaves_too_little_is_refused(validation, calibration, left):
    with pytest.raises(SegdepthError, match=f"leaves {left} to train on.* may take 24 together"):
        divide(numbered(48), Holdout(validation=validation, calibration=calibration))


def test_a_large_split_may_be_mostly_held_out():
    assert len(divide(numbered(1000), Holdout(calibration=0.9)).train) == 100


def test_the_command_prints_the_sizes_or_refuses_them(cli, streets, quick, tmp_path):
    command = ["train", "tiny", "--data", streets, "--out", tmp_path / "out", *(f"--set={change}" for change in quick)]
    refused = cli(*command, "--set", "holdout.calibration=10")
    assert (refused.code, "may take 6 together" in " ".join(refused.err.split())) == (1, True)
    assert not (tmp_path / "out").exists()
    assert "6 for training, 0 for validation, 6 for calibration" in cli(*command, "--set", "holdout.calibration=6").err


def test_each_member_leaves_out_its_own_runs():
    split = numbered(100)
    left_out = [sorted(set(split.ids) - set(without_fold(split, 4, member).ids)) for member in range(4)]
    assert left_out[1] == [*range(10, 20), *range(50, 60), *range(90, 100)]
    assert sorted(frame for frames in left_out for frame in frames) == list(split.ids)
