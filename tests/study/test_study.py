import csv
import ctypes
import json
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from docs.stand_ins import blank_drawing
from PIL import Image
from study.stand_ins import ENSEMBLE, HOSTILE, command, scores, unfinished

from segdepth import load
from segdepth.api.evaluation import evaluate
from segdepth.core.progress import Stopped, follow_requests
from segdepth.data.check import open_split
from segdepth.data.streets import write_streets
from segdepth.study.jobs import list_jobs
from segdepth.study.run import Selection
from segdepth.study.scheduler import run_in_process, run_job
from segdepth.study.state import Records


def run(study):
    run_in_process(study, [job for job in list_jobs(study) if not job.name.startswith(("times", "pictures"))])


def table(out, name):
    with (out / "tables" / f"{name}.csv").open(encoding="utf-8-sig") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize(
    ("part", "members", "shift"), [("", 3, None), ("/members-02", 2, None), ("-simulated-fog-0.5", 3, "fog:0.5")]
)
def test_a_job_gives_what_evaluate_gives_for_those_members(again, data, part, members, shift):
    study = again("fog.every=1")
    if shift:
        run_in_process(study, Selection([ENSEMBLE + part]).jobs(study)[1])
    predictor = load(*(study.out / f"models/seed-0/joint-member-0{n + 1}" for n in range(members)))
    expected = evaluate(predictor, data, shift=shift, images=False).scores
    assert scores(study.out / (ENSEMBLE + part)) == {key: expected[key] for key in ("segmentation", "depth", "joint")}


def test_the_report_holds_the_results_and_keeps_names_as_text(finished):
    page, ensemble = (finished.out / "report.html").read_text(encoding="utf-8"), scores(finished.out / ENSEMBLE)
    row = next(row for row in table(finished.out, "methods") if "deep ensemble of 3" in row)
    low, high = ensemble["depth"]["intervals"]["rmse"]
    assert {ensemble["segmentation"]["miou"], ensemble["depth"]["rmse"], low, high} <= {
        float(cell) for cell in row if cell[:1].isdigit()
    }
    assert f"{ensemble['depth']['rmse']:.3f}" in page and "simulated fog, grade 0.5" in page
    assert HOSTILE not in page and "&lt;b&gt;&amp;_=1+1" in page
    assert str(finished.data) not in page and str(finished.recipe.encoder) not in page
    assert {"members.pdf", "percentiles.pdf", "time.pdf"} <= {
        file.name for file in (finished.out / "figures").iterdir()
    }


def test_fog_is_set_against_the_same_frames_without_it(finished, data):
    single = load(finished.out / "models/seed-0/joint-member-01")
    clear = evaluate(single, open_split(data)[::2], scores=["rmse"], images=False).scores["depth"]["rmse"]
    header, first, *_ = table(finished.out, "fog")
    assert first[:2] == ["test, without fog", "single pass"]
    assert float(first[header.index("Depth: RMSE (m)")]) == pytest.approx(clear)


def test_a_change_touches_only_the_jobs_that_it_shapes(again):
    assert unfinished(again("scoring.protocol=paper", "training.workers=2", "slurm.gpus=2")) == {}
    assert set(unfinished(again("fog.every=1"))) == {
        "scores/seed-0/joint-single-simulated-fog-0.5",
        *(f"{kind}/seed-0/joint-deep-ensemble-simulated-fog-0.5" for kind in ("scores", "pictures")),
    }
    assert [name for name in unfinished(again("methods.members=4")) if name.startswith("models")] == [
        "models/seed-0/joint-member-04"
    ]
    assert len(unfinished(again("training.epochs=3"))) == len(list_jobs(again()))


def test_work_for_other_settings_is_kept_and_comes_back(again, monkeypatch):
    changed, member = again("training.epochs=1"), "models/seed-0/joint-member-01"
    weights = next((changed.out / member).glob("member-0*.safetensors"))
    before, seconds = weights.read_bytes(), Records(changed).read(list_jobs(changed)[0]).seconds
    scored = (changed.out / "scores/seed-0/joint-single/scores.json").stat().st_mtime_ns
    run_in_process(changed, list_jobs(changed)[:2])
    assert weights.read_bytes() != before
    monkeypatch.setattr(torch.Tensor, "backward", None)  # nothing may be trained
    run(again())
    assert weights.read_bytes() == before and unfinished(again()) == {}
    assert (changed.out / "scores/seed-0/joint-single/scores.json").stat().st_mtime_ns == scored
    assert Records(again()).read(list_jobs(again())[0]).seconds > seconds


def test_jobs_stopped_after_every_step_end_with_the_same_results(finished, again, request):
    follow_requests(ctypes.c_bool(True))
    request.addfinalizer(lambda: follow_requests(ctypes.c_bool(False)))
    study, stops = again(), Counter()
    for name in ("models/seed-0/joint-member-01", ENSEMBLE):
        shutil.rmtree(study.out / name)
    for job in Selection([ENSEMBLE]).jobs(study)[1]:
        while not Records(study).is_done(job):
            try:
                run_job(study, job)
            except Stopped:
                assert Records(study).status(job).state == "stopped"
                stops[job.name] += 1
            assert Records(study).status(job).state != "failed"
    assert (stops["models/seed-0/joint-member-01"], stops[ENSEMBLE]) == (6, 4)
    for name in (ENSEMBLE, f"{ENSEMBLE}/members-02"):
        assert scores(study.out / name) == scores(finished.out / name)


def test_a_failed_job_stops_no_other_and_shows_in_the_report(again, data, changes, cli, monkeypatch):
    def fail(*_, **__):
        raise ZeroDivisionError(HOSTILE)

    monkeypatch.setattr("segdepth.report.page.draw_chart", blank_drawing)
    out = again().out
    for name in ("models/seed-0/joint-member-03", ENSEMBLE, "scores/seed-0/segmentation-single"):
        shutil.rmtree(out / name)
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "backward", fail)
        ended = cli(*command(data, changes, out, "--no-images"))
    assert ended.code == 1 and "Error: models/seed-0/joint-member-03 failed: ZeroDivisionError" in ended.err
    assert unfinished(again())[ENSEMBLE] == "blocked"
    assert (out / "scores/seed-0/segmentation-single/scores.json").exists()
    page = (out / "report.html").read_text(encoding="utf-8")
    assert "joint-member-03 failed: ZeroDivisionError: &lt;b&gt;" in page
    assert str(out) not in page
    assert "photo" not in page and not list(out.rglob("exhibits.npz"))
    run(again())
    assert all(name.startswith("pictures") for name in unfinished(again()))


def test_a_dry_run_lists_what_is_left_and_writes_nothing(changes, cli, tmp_path):
    sets = [f"--set={change}" for change in (*changes, "models=[depth]", "data.generate=[4, 2]")]
    ended = cli("study", "demo", "--out", tmp_path / "out", "--dry-run", *sets, "--only", "scores/*ensemble")
    assert ended.code == 0 and not (tmp_path / "out").exists()
    assert "4 of 4 jobs are left" in ended.out
    size = next(line for line in ended.out.splitlines() if "depth-member-03" in line).split()[-2:]
    assert size[1] in ("kB", "MB") and float(size[0]) > 0


def test_fog_may_lie_in_a_folder_of_its_own_whose_classes_are_matched_by_name(again, data, cli, changes, tmp_path):
    foggy = shutil.copytree(data, tmp_path / "foggy")
    own = [f"fog.folder={foggy}", "fog.splits=[test]", "fog.simulated=[]", "fog.every=1"]
    description = (foggy / "dataset.toml").read_text()
    (foggy / "dataset.toml").write_text(description.replace('"tree", "sky"', '"sky", "cloud"'))
    refused = cli(*command(data, [*changes, *own], tmp_path / "new"))
    assert refused.code == 1 and "cannot be matched by name" in refused.err and not (tmp_path / "new").exists()

    (foggy / "dataset.toml").write_text(description.replace('"tree", "sky"', '"sky", "tree"'))
    for file in foggy.glob("labels/*/*.png"):
        labels = np.array(Image.open(file))
        Image.fromarray(np.where(np.isin(labels, (6, 7)), 13 - labels, labels)).save(file)
    study = again(*own)
    run_in_process(study, Selection(["scores/*single-fog-test"]).jobs(study)[1])
    clear, matched = (scores(study.out / f"scores/seed-0/joint-single{suffix}") for suffix in ("", "-fog-test"))
    assert matched == clear


@pytest.mark.parametrize("key", ["data.train", "data.test", "fog.clear"])
def test_every_split_passes_the_data_check_before_any_job(data, changes, cli, tmp_path, key):
    copy = shutil.copytree(data, tmp_path / "data")
    write_streets(tmp_path / "other", train=0, test=2, size=(48, 96), seed=5)
    for part in ("image", "labels", "depth"):
        shutil.copytree(tmp_path / "other" / part / "test", copy / part / "odd")
    Image.new("L", (96, 48), 77).save(copy / "labels/odd/test-00001.png")
    ended = cli(*command(copy, [*changes, f"{key}=odd"], tmp_path / "out"))
    assert ended.code == 1 and "77" in ended.err and not (tmp_path / "out").exists()


@pytest.mark.parametrize("more", [(), ("--dry-run",)])
def test_a_folder_with_other_files_is_refused(data, changes, cli, tmp_path, more):
    (tmp_path / "notes.txt").write_text("mine")
    assert "already holds other files" in cli(*command(data, changes, tmp_path, *more)).err
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


def test_test_frames_that_were_trained_on_are_counted(again, finished):
    study = again("data.test=train")
    run_in_process(study, list_jobs(study)[:2])
    for out, seen in ((study.out, {"training": 12}), (finished.out, {})):
        assert json.loads((out / "scores/seed-0/joint-single/scores.json").read_text())["seen"] == seen
