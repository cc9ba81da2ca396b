import contextlib
import csv
import json
import shutil

import pytest
from study.stand_ins import ENSEMBLE, HOSTILE, command, left, scores

from segdepth import load
from segdepth.data.check import open_split
from segdepth.data.shifts import make_shift
from segdepth.data.streets import write_streets
from segdepth.evaluation import loop
from segdepth.evaluation.evaluate import evaluate
from segdepth.metrics.settings import Scoring
from segdepth.report.study.outcomes import Outcomes, change_in_weather
from segdepth.study import jobs as kinds
from segdepth.study.folder import open_study
from segdepth.study.jobs import list_jobs
from segdepth.study.scheduler import run_here
from segdepth.study.state import Records
from segdepth.study.study import check_data
from segdepth.training import checkpoint
from segdepth.training.trainer import Trainer


def run(study):
    run_here(study, [job for job in list_jobs(study) if not job.name.startswith(("times", "pictures"))])


def table(out, name):
    with (out / "tables" / f"{name}.csv").open(encoding="utf-8-sig") as file:
        return list(csv.reader(file))


@pytest.fixture(autouse=True)
def _evaluate_draws_no_report(monkeypatch):
    monkeypatch.setattr("segdepth.evaluation.evaluate.report_result", lambda *_: None)


@pytest.mark.parametrize(
    ("part", "members", "shift"), [("", 3, None), ("/members-02", 2, None), ("-simulated-fog-0.5", 3, "fog:0.5")]
)
def test_a_job_gives_what_evaluate_gives_for_those_members(finished, data, tmp_path, part, members, shift):
    predictor = load(*(finished.out / f"models/seed-0/joint-member-0{n + 1}" for n in range(members)))
    split = open_split(data)
    simulated = shift and make_shift(shift, split, 0)
    expected = evaluate(predictor, split[::2] if shift else split, Scoring(), tmp_path, shift=simulated, images=False)
    assert scores(finished.out / (ENSEMBLE + part)) == {
        key: expected[key] for key in ("segmentation", "depth", "joint")
    }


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


def test_fog_is_set_against_the_same_frames_without_it(finished, data, tmp_path):
    single = load(finished.out / "models/seed-0/joint-member-01")
    clear = evaluate(single, open_split(data)[::2], Scoring(scores=("rmse",)), tmp_path, images=False)["depth"]["rmse"]
    foggy = scores(finished.out / "scores/seed-0/joint-single-simulated-fog-0.5")["depth"]["rmse"]
    outcomes = Outcomes(finished, list_jobs(finished))
    change = change_in_weather(outcomes, outcomes.subject("single", outcomes.heaviest("fog")), "depth/rmse")
    assert change.value == pytest.approx(foggy - clear)


def test_a_change_touches_only_the_jobs_that_it_shapes(again):
    assert left(again()) == left(again("scoring.protocol=paper", "training.workers=2", "slurm.gpus=2")) == {}
    assert set(left(again("fog.every=1"))) == {
        "scores/seed-0/joint-single-simulated-fog-0.5",
        *(f"{kind}/seed-0/joint-deep-ensemble-simulated-fog-0.5" for kind in ("scores", "pictures")),
    }
    assert [name for name in left(again("methods.members=4")) if name.startswith("models")] == [
        "models/seed-0/joint-member-04"
    ]
    assert len(left(again("training.epochs=3"))) == len(list_jobs(again()))


def test_work_for_other_settings_is_kept_and_comes_back(again, monkeypatch):
    changed, member = again("training.epochs=1"), "models/seed-0/joint-member-01"
    weights = next((changed.out / member).glob("member-0*.safetensors"))
    before, seconds = weights.read_bytes(), Records(changed).read(list_jobs(changed)[0]).seconds
    run_here(changed, list_jobs(changed)[:2])
    assert weights.read_bytes() != before
    monkeypatch.setattr(Trainer, "run", None)
    monkeypatch.setattr(loop, "_add", None)
    run(again())
    assert weights.read_bytes() == before and left(again()) == {}
    assert Records(again()).read(list_jobs(again())[0]).seconds > seconds


def test_a_study_that_is_stopped_again_and_again_ends_with_the_same_results(
    finished, data, changes, tmp_path, monkeypatch
):
    calls = []

    def stopping(function):
        def wrapper(*arguments):
            calls.append(function)
            if len(calls) % 11 == 0:
                raise KeyboardInterrupt
            return function(*arguments)

        return wrapper

    monkeypatch.setattr(loop, "_add", stopping(loop._add))
    monkeypatch.setattr(Trainer, "_advance", stopping(Trainer._advance))
    monkeypatch.setattr(loop, "_SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(checkpoint.State, "is_due", lambda state: state.step % 2 == 0)
    study = open_study("demo", data, tmp_path, changes, "cpu")
    while any(name.startswith("scores") for name in left(study)):
        with contextlib.suppress(KeyboardInterrupt):
            run(study)
    assert len(set(calls[10::11])) == 2
    for file in finished.out.glob("scores/**/scores.json"):
        assert scores(tmp_path / file.parent.relative_to(finished.out)) == scores(file.parent)


def test_a_failed_job_stops_no_other_and_shows_in_the_report(again, data, changes, cli, monkeypatch):
    out, train = again().out, kinds.train

    def failing(recipe, *arguments, **keys):
        if recipe.seed == 2:
            raise ZeroDivisionError(HOSTILE)
        train(recipe, *arguments, **keys)

    for name in ("models/seed-0/joint-member-03", ENSEMBLE, "scores/seed-0/segmentation-single"):
        shutil.rmtree(out / name)
    with monkeypatch.context() as patch:
        patch.setattr(kinds, "train", failing)
        ended = cli(*command(data, changes, out, "--no-images"))
    assert ended.code == 1 and "Error: models/seed-0/joint-member-03 failed: ZeroDivisionError" in ended.err
    assert left(again())[ENSEMBLE] == "blocked" and (out / "scores/seed-0/segmentation-single/scores.json").exists()
    page = (out / "report.html").read_text(encoding="utf-8")
    assert "joint-member-03 failed: ZeroDivisionError: &lt;b&gt;" in page and "not tested" in page
    assert str(out) not in page
    assert "photo" not in page and not list(out.rglob("exhibits.npz"))
    run(again())
    assert all(name.startswith("pictures") for name in left(again()))


def test_a_dry_run_lists_what_is_left_and_writes_nothing(changes, cli, tmp_path):
    sets = [f"--set={change}" for change in (*changes, "models=[depth]", "data.generate=[4, 2]")]
    ended = cli("study", "demo", "--out", tmp_path / "out", "--dry-run", *sets, "--only", "scores/*ensemble")
    assert ended.code == 0 and not (tmp_path / "out").exists()
    assert "4 of 4 jobs are left" in ended.out
    size = next(line for line in ended.out.splitlines() if "depth-member-03" in line).split()[-2:]
    assert size[1] in ("kB", "MB") and float(size[0]) > 0


def test_fog_may_lie_in_a_folder_of_its_own_and_is_checked_first(again, streets, data, cli, changes, tmp_path):
    write_streets(tmp_path / "foggy", train=0, test=3, size=(48, 96), seed=5)
    own = [f"fog.folder={tmp_path / 'foggy'}", "fog.splits=[test]", "fog.simulated=[]", "fog.every=1"]
    refused = cli(*command(data, [*changes, *own], tmp_path / "new"))
    assert refused.code == 1 and "with the same classes" in refused.err and not (tmp_path / "new").exists()
    shutil.copy(data / "dataset.toml", tmp_path / "foggy")
    check_data(study := again(*own))
    run(study)
    assert scores(study.out / f"{ENSEMBLE}-fog-test")["depth"]["images"] == 3


@pytest.mark.parametrize("more", [(), ("--dry-run",)])
def test_a_folder_with_other_files_is_refused(data, changes, cli, tmp_path, more):
    (tmp_path / "notes.txt").write_text("mine")
    assert "already holds other files" in cli(*command(data, changes, tmp_path, *more)).err
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


def test_test_frames_that_were_trained_on_are_counted(again, finished):
    study = again("data.test=train")
    run_here(study, list_jobs(study)[:2])
    for out, seen in ((study.out, {"training": 12}), (finished.out, {})):
        assert json.loads((out / "scores/seed-0/joint-single/scores.json").read_text())["seen"] == seen
