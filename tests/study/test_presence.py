"""Two commands in one study's folder."""

import pytest
from study.stand_ins import left, small_study

from segdepth import SegdepthError
from segdepth.study import run as conduct
from segdepth.study.active_runs import present
from segdepth.study.folder import generate_data, open_study
from segdepth.study.run import Choice


def test_a_second_plan_may_add_jobs_but_change_none(again, no_report, monkeypatch):
    def meanwhile(*_):
        monkeypatch.setattr(conduct, "run_here", run_here)
        with pytest.raises(SegdepthError, match="with other settings for models/seed-0/joint-member-01"):
            conduct.run_study(again("training.epochs=1"), Choice())
        assert left(again()) == {}
        conduct.run_study(again("seeds=[0, 1]"), Choice(["models/seed-1/joint-member-01"]))

    run_here = conduct.run_here
    monkeypatch.setattr(conduct, "run_here", meanwhile)
    conduct.run_study(again(), Choice())
    assert (again().out / "models/seed-1").exists() and not list((again().out / "jobs/commands").iterdir())


def test_a_killed_command_is_no_obstacle(tmp_path):
    (dead := tmp_path / "jobs/commands/dead.lease").mkdir(parents=True)
    with present(tmp_path / "other", {"job": "old"}):
        for file in tmp_path.glob("other/jobs/commands/*/*"):
            (dead / file.name).write_bytes(file.read_bytes())
    with present(tmp_path, {"job": "new"}):
        assert not dead.exists()


def test_the_streets_stay_while_another_command_reads_them(tmp_path):
    generate_data(open_study("demo", None, tmp_path, ["data.generate=[1, 1]"], "cpu"))
    with present(tmp_path, {"job": "wish"}), pytest.raises(SegdepthError, match=r"data\.generate cannot change"):
        generate_data(open_study("demo", None, tmp_path, ["data.generate=[2, 1]"], "cpu"))


def test_a_run_here_is_refused_while_slurm_has_another_plan(streets, quick, cluster, no_report, tmp_path):
    conduct.run_study(small_study(streets, quick, tmp_path / "out"), Choice(), slurm=True)
    with pytest.raises(SegdepthError, match=r"Slurm job 1 makes .* scancel --name segdepth-"):
        conduct.run_study(small_study(streets, quick, tmp_path / "out", "training.epochs=1"), Choice())
