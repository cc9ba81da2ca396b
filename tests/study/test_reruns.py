"""A finished study after all that can happen to its folder and its data."""

import errno
import json
import re
import shutil
from dataclasses import replace

import pytest
import torch
from PIL import Image, ImageOps
from study.stand_ins import ENSEMBLE, SMALL, command, run_without_report, scores, small_study, unfinished

from segdepth.data.streets import write_streets
from segdepth.storage.locks import hold
from segdepth.storage.run_dir import open_run_dir
from segdepth.study.folder import open_study, open_study_dir
from segdepth.study.jobs import list_jobs
from segdepth.study.run import Selection, preview, run_study
from segdepth.study.state import Records

MEMBER = "models/seed-0/joint-member-0{}"


@pytest.fixture
def rerun(again, data, changes, cli):
    return lambda *more: cli(*command(data, changes, again().out, *more))


def ran(ended):
    assert ended.code == 0, ended.err
    return {line.split()[1] for line in ended.err.splitlines() if line.startswith("Running ")}


def files(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file() and not file.name.startswith(".")}


def test_what_is_damaged_is_done_again_and_nothing_else(again, finished, rerun, tables):
    out = again().out
    cut = {
        MEMBER.format(1): "member-0.safetensors",
        "models/seed-0/segmentation-member-01": "model.json",
        "scores/seed-0/joint-single": "scores.json",
        "scores/seed-0/segmentation-single": "images.npz",
        "pictures/seed-0/joint-single": "exhibits.npz",
        "times/seed-0/joint-single": "time.json",
    }
    for name, file in cut.items():
        (out / name / file).write_bytes((out / name / file).read_bytes()[:20])
    weights = out / MEMBER.format(2) / "member-0.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    shutil.rmtree(out / ENSEMBLE / "members-02")
    (out / "jobs" / f"{MEMBER.format(3)}.json").write_text("")
    # Neither a missing log nor a user's own file is damage.
    (out / "models/seed-0/segmentation-member-02/log.csv").unlink()
    (out / "models/seed-0/segmentation-member-02/mine.safetensors").write_text("mine")

    assert rerun("--dry-run").out.count("damaged") == len(cut) + 1 and not (out / "superseded").exists()
    (out / "jobs" / f"{ENSEMBLE}.json").unlink()
    assert ran(rerun()) == {*cut, MEMBER.format(2), MEMBER.format(3), ENSEMBLE}
    for name in ("scores/seed-0/joint-single", f"{ENSEMBLE}/members-02"):
        assert scores(out / name) == scores(finished.out / name)
    assert (out / f"superseded/{MEMBER.format(1)}-damaged/log.csv").exists() and "methods" in tables
    assert "All 18 jobs are done" in rerun("--dry-run").out


def test_a_result_of_a_later_release_is_not_taken_for_damage(again, rerun):
    (file := again().out / ENSEMBLE / "scores.json").write_text(json.dumps({"format": 2}))
    assert "Upgrade segdepth" in rerun().err and file.exists()


def test_a_dataset_that_is_named_after_its_folder_may_be_renamed(data, changes, cli, no_report, tmp_path):
    described = shutil.copytree(data, tmp_path / "first") / "dataset.toml"
    described.write_text(described.read_text().replace("\nname =", "\n# name ="))
    first = ran(cli(*command(tmp_path / "first", changes, tmp_path / "out", "--only=scores/*joint-single")))
    (tmp_path / "first").rename(tmp_path / "second")
    second = ran(cli(*command(tmp_path / "second", changes, tmp_path / "out", "--only", ENSEMBLE)))
    assert MEMBER.format(1) in first and second == {MEMBER.format(2), MEMBER.format(3), ENSEMBLE}


def test_an_overwrite_that_is_refused_removes_no_result(again, rerun, monkeypatch, tmp_path):
    study = again()
    before = {kind: files(study.out / kind) for kind in ("models", "scores")}
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "login node" in rerun("--overwrite", "--slurm").err
    assert "missing" in rerun("--overwrite", "--set=training.encoder=missing").err
    assert "Hold out fewer" in rerun("--overwrite", "--set=training.holdout.validation=12").err
    with hold(Records(study).file(list_jobs(study)[-1], "lock")):
        assert "running elsewhere" in rerun("--overwrite").err
    assert {kind: files(study.out / kind) for kind in before} == before and unfinished(study) == {}


def test_overwrite_starts_the_chosen_jobs_anew_and_keeps_a_users_files(again, rerun, no_report):
    (mine := again().out / "scores/seed-0/joint-single/notes.txt").write_text("mine")
    assert ran(rerun("--overwrite", "--only=scores/*joint-single")) == {"scores/seed-0/joint-single"}
    assert mine.read_text() == "mine" and unfinished(again()) == {}


def test_a_failed_overwrite_keeps_the_old_work_and_its_report(again, rerun, monkeypatch):
    def out_of_memory(*_, **__):
        raise MemoryError

    out = again().out
    before = {kind: files(out / kind) for kind in ("models", "scores", "pictures", "tables")}
    report = (out / "report.html").read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "backward", out_of_memory)
        ended = rerun("--overwrite", "--set=training.epochs=1")
    assert ended.code == 1 and "MemoryError" in ended.err and (out / "report.html").read_bytes() == report
    assert all(kept.items() <= files(out / kind).items() for kind, kept in before.items())

    run_without_report(again(), Selection(["models", "scores"]))  # with the old settings
    assert all(name.startswith(("times", "pictures")) for name in unfinished(again()))
    assert not (out / "superseded").exists()
    assert all(kept.items() <= files(out / kind).items() for kind, kept in before.items())


@pytest.mark.parametrize("split", ["train", "test"])
def test_an_overwrite_that_meets_a_broken_mask_loses_nothing(quick, cli, no_report, tmp_path, split):
    write_streets(data := tmp_path / "data", train=20, test=20, size=(32, 32))
    changes = [*SMALL, *(f"training.{change}" for change in quick), "training.epochs=1"]
    arguments = command(data, changes, out := tmp_path / "out", "--only=scores/*single", "--only=models/*01")
    assert cli(*arguments).code == 0
    before = files(out / "models") | files(out / "scores")
    Image.new("L", (32, 32), 77).save(data / f"labels/{split}/{split}-00017.png")
    ended = cli(*arguments, "--overwrite")
    assert ended.code == 1 and "77" in ended.err
    after = files(out / "models") | files(out / "scores")
    assert before.keys() <= after.keys()
    assert all(after[file] == content for file, content in before.items() if file.name != "log.csv")


def test_an_interrupted_overwrite_is_finished_by_the_next_run(again, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    study, selection = again("training.epochs=1"), Selection([MEMBER.format(1)])
    weights = study.out / MEMBER.format(1) / "member-0.safetensors"
    before = weights.read_bytes()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch.Tensor, "backward", interrupt)
        run_without_report(study, replace(selection, overwrite=True))
    assert weights.read_bytes() == before and unfinished(study)[MEMBER.format(1)] == "stopped"
    assert run_without_report(study, selection)[MEMBER.format(1)].state == "done"
    assert weights.read_bytes() != before and not (study.out / "superseded").exists()


@pytest.mark.parametrize("part", [MEMBER.format(1), ENSEMBLE])
@pytest.mark.parametrize("more", [(), ("--dry-run",)])
def test_a_study_replaces_no_model_and_no_result(finished, data, changes, cli, tmp_path, part, more):
    out = shutil.copytree(finished.out / part, tmp_path / "out")
    before = files(out)
    ended = cli(*command(data, changes, out, "--overwrite", *more))
    assert ended.code == 1 and "Choose another --out" in ended.err and files(out) == before


def test_no_images_keeps_the_frames_until_the_report_without_them_is_written(again):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = files(again().out / "pictures")
    with pytest.raises(OSError, match="No space"):
        run_study(again(), Selection(images=False), full_disk)
    assert files(again().out / "pictures") == before


def test_an_edit_of_any_image_is_seen(quick, tmp_path):
    write_streets(data := tmp_path / "data", train=4, test=20, size=(32, 32))
    for file in list(data.glob("image/*/*.png")):  # an edit changes the size of a PNG file, but not of a BMP file
        Image.open(file).save(file.with_suffix(".bmp"))
        file.unlink()
    description = data / "dataset.toml"
    description.write_text(re.sub(r"(image/.*)\.png", r"\1.bmp", description.read_text()))
    selection, name = Selection(["scores/*single"]), "scores/seed-0/joint-single"
    run_without_report(small_study(data, quick, tmp_path / "out"), selection)
    before = scores(tmp_path / "out" / name)

    edited = data / "image/test/test-00001.bmp"
    ImageOps.invert(Image.open(edited)).save(edited)
    study = small_study(data, quick, tmp_path / "out")
    assert unfinished(study)[name] == "changed"
    run_without_report(study, selection)
    assert scores(study.out / name) != before


def test_a_dataset_in_out_is_refused(data, changes, cli, tmp_path):
    with open_run_dir(shutil.copytree(data, tmp_path / "data"), "data fetch", {}, overwrite=True) as folder:
        folder.adopt("dataset.toml")
    for given in (folder.path, folder.path / "dataset.toml"):
        assert "could be lost" in cli(*command(given, changes, folder.path, "--overwrite")).err
    assert "could be lost" in cli(*command(data, [*changes, f"fog.folder={folder.path}"], tmp_path, "--overwrite")).err
    assert (folder.path / "dataset.toml").exists()


def test_a_users_own_report_is_refused_before_any_work(data, changes, cli, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    assert "report.html was not written by segdepth" in cli(*command(data, changes, tmp_path, "--overwrite")).err
    assert not (tmp_path / "models").exists()


def test_a_second_command_spares_what_the_first_is_writing(again):
    out = again().out
    live, dead = out / "jobs/models/seed-0/.partial-1.json", out / "tables/.partial-2.csv"
    live.touch(), dead.touch()
    with open_study_dir(again()):
        assert live.exists() and not dead.exists()


def test_no_images_also_removes_the_frames_of_earlier_plans(again, rerun, no_report):
    out = again().out
    shutil.copytree(out / "pictures", out / "superseded/pictures")
    assert ran(rerun("--no-images", "--set=fog.simulated=[]")) == set() and not list(out.rglob("exhibits.npz"))


def test_generated_streets_follow_the_plan(changes, tmp_path):
    def study(counts):
        return open_study("demo", None, tmp_path, [*changes, f"data.generate={counts}"], "cpu")

    selection = Selection([MEMBER.format(1)])
    run_without_report(study([4, 1]), selection)
    assert preview(study([5, 1]), selection)[0][MEMBER.format(1)].state == "changed"
    run_without_report(changed := study([5, 1]), selection)
    assert len(changed.sources.train.split) == 5
    (tmp_path / "streets/dataset.toml").unlink()  # as after a kill
    assert preview(study([5, 1]), selection)[0][MEMBER.format(1)].state == "done"
