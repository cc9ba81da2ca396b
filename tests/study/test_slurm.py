"""submitit's real Slurm executor, with scripts in place of Slurm's programs. No job starts here."""

import os
import shlex
import shutil
import sys
from dataclasses import replace

import pytest
from study.stand_ins import SMALL, FakeJob, command, small_study

from segdepth.core.errors import SegdepthError
from segdepth.storage.locks import hold
from segdepth.study.jobs import list_jobs
from segdepth.study.scheduler import run_in_process
from segdepth.study.slurm import submit
from segdepth.study.state import Records

FIRST, OTHER = FakeJob("first"), FakeJob("other")
SECOND = FakeJob("second", needs=(FIRST,))
JOBS = [FIRST, SECOND, OTHER]


@pytest.fixture
def plan(streets, quick, tmp_path):
    return lambda *changes, out="study": small_study(streets, quick, tmp_path / out, *changes)


def states(study, jobs=JOBS):
    return [Records(study).status(job).state for job in jobs]


def test_all_are_queued_at_once_and_only_once(cluster, plan):
    study = plan("slurm.gpus=2", "training.devices=2", "slurm.memory_gb=48", "slurm.minutes=90")
    jobs = list_jobs(study)[:4]
    assert submit(study, jobs, print) == jobs
    model, score, _, ensemble, last = map(cluster.options, cluster.queue())
    assert (model["gres"], model["mem"], model["time"], model["signal"]) == ("gpu:2", "48G", "90", "B:USR2@180")
    assert not {"dependency", "partition", "account"} & model.keys()
    assert (score["gres"], score["dependency"], score["kill-on-invalid-dep"]) == ("gpu:1", "afterok:1", "yes")
    assert (ensemble["dependency"], last["dependency"]) == ("afterok:1:3", "afterany:1:2:3:4") and "gres" not in last
    assert cluster.lines(1)[-1].startswith("exec env HF_HUB_OFFLINE=1 ")

    for file in study.out.rglob("*.pkl"):
        file.write_bytes(b"cos\n_exit\n(I9\ntR.")  # whoever unpickles this exits
    cluster.set(1, "RUNNING")
    assert submit(study, jobs, print) == [] and cluster.queue() == [1, 2, 3, 4, 5]
    status = Records(study).status(jobs[1])
    assert (status.state, status.slurm_id, status.slurm_state, status.reason) == ("queued", "2", "PENDING", "Priority")
    assert states(study, jobs[:1]) == ["running"]


def test_sbatch_variables_fill_only_what_the_plan_leaves_open(cluster, plan, monkeypatch):
    def passed_on(study):
        submit(study, [FIRST])
        lines = (cluster.folder / "environment").read_text().splitlines()
        return {line.partition("=")[0].removeprefix("SBATCH_") for line in lines}

    site = {"ACCOUNT", "PARTITION", "QOS", "MEM_PER_CPU"}
    for name in (*site, "TIMELIMIT", "GRES", "GPUS", "JOB_NAME", "OUTPUT", "NO_REQUEUE", "SIGNAL", "ARRAY_INX", "WAIT"):
        monkeypatch.setenv(f"SBATCH_{name}", "1")
    assert passed_on(plan()) == site
    explicit = plan("slurm.partition=gpu", "slurm.memory_gb=8", "slurm.options.qos=long", out="explicit")
    assert passed_on(explicit) == {"ACCOUNT"}
    assert os.environ["SBATCH_TIMELIMIT"] == "1"


def test_a_users_text_stays_text(cluster, plan):
    text = """it's "a" $(touch x) #100%"""
    study = plan(f"slurm.partition={text}", "slurm.account=7", "slurm.options.qos=a b", out=text)
    submit(study, [FIRST])
    options = cluster.options(1)
    assert (options["partition"], options["account"], options["qos"]) == (text, "7", "a b")
    assert options["output"] == f"{study.out}%/jobs/slurm/%j_0_log.out"
    assert shlex.split(cluster.lines(1)[-1])[-1] == f"{study.out}/jobs/slurm"
    for change in ("slurm.partition=a\ntouch x", 'slurm.options.qos="a\\ntouch x"'):
        with pytest.raises(SegdepthError, match="line breaks"):
            plan(change)


@pytest.mark.parametrize(
    ("queue", "accounts", "log", "reason"),
    [
        ("TIMEOUT", "", "", "time limit"),
        ("", "1|OUT_OF_MEMORY", "", "out of memory"),
        ("", "1|CANCELLED by 1000", "", "was cancelled"),
        ("", "1|RUNNING", "*** JOB 1 ON n CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***", "time limit"),
        ("", "", "error: Detected 1 oom_kill event in StepId=1.batch.", "out of memory"),
        ("", "", "*** JOB 1 ON n CANCELLED AT 2026-01-01T00:00:00 ***", "was cancelled"),
        ("", "", "DUE TO PREEMPTION ***\nStarting with JobEnvironment(job_id=1)", "without a result"),
        ("", "", None, "before it started"),
    ],
)
def test_an_end_by_force_shows_as_a_failure_with_its_reason(cluster, plan, queue, accounts, log, reason):
    submit(study := plan(), [FIRST])
    cluster.set(1, queue)
    if accounts:
        (cluster.folder / "accounts").write_text(accounts)
    if log is not None:
        Records(study).submissions.log("1").write_text(log)
    status = Records(study).status(FIRST)
    assert status.state == "failed" and reason in status.reason and status.slurm_id == "1"


def test_a_failed_job_is_submitted_again_with_those_that_wait_for_it(cluster, plan, caplog):
    submit(study := plan(), JOBS, print)
    cluster.set(1, "TIMEOUT")
    assert states(study) == ["failed", "blocked", "queued"]
    assert submit(study, JOBS, print) == [FIRST, SECOND] and "time limit" in caplog.text
    assert cluster.queue() == [1, 3, 5, 6, 7] and states(study) == ["queued"] * 3
    assert [cluster.options(id)["dependency"] for id in (6, 7)] == ["afterok:5", "afterany:3:5:6"]


def test_a_run_without_slurm_overrules_an_old_failure_there(cluster, plan):
    jobs = [FakeJob("first", "fail"), OTHER]
    submit(study := plan(), jobs)
    cluster.set(1, "TIMEOUT"), cluster.set(2, "CANCELLED")
    run_in_process(study, jobs)
    assert Records(study).status(jobs[0]).reason == "It was told to fail." and submit(study, [OTHER]) == []


def test_a_changed_plan_replaces_what_it_changes(cluster, plan):
    submit(study := plan(), [*JOBS, FakeJob("dropped")])
    cluster.set(1, "RUNNING")
    jobs = [changed := FakeJob("first", "otherwise"), replace(SECOND, needs=(changed,)), OTHER]
    assert states(study, jobs) == ["to do", "waiting", "queued"]
    assert submit(study, jobs) == jobs[:2] and cluster.queue() == [3, 5, 6]
    cluster.set(5, "RUNNING")
    assert submit(plan("slurm.partition=fast"), jobs) == jobs[1:] and cluster.queue() == [5, 7, 8]
    assert cluster.options(7)["dependency"] == "afterok:5"


def test_a_job_that_runs_outside_slurm_is_left_to_its_process(cluster, plan, caplog):
    with hold(Records(study := plan()).file(FIRST, "lock")):
        assert submit(study, JOBS) == [OTHER] and "second needs first" in caplog.text


def test_nothing_is_submitted_twice_while_slurm_is_silent(cluster, plan):
    submit(study := plan(), [FIRST])
    (cluster.folder / "down").touch()
    assert Records(study).status(FIRST).slurm_state == "UNKNOWN"
    with pytest.raises(SegdepthError, match="squeue does not answer"):
        submit(study, [FIRST])


def test_a_copy_of_a_study_leaves_the_jobs_of_the_original_alone(cluster, plan):
    submit(study := plan(), [FIRST])
    shutil.copytree(study.out, (copy := plan(out="copy")).out)
    assert states(copy, [FIRST]) == ["to do"]
    submit(copy, [FakeJob("first", "otherwise")])
    assert cluster.queue() == [1, 2] and states(study, [FIRST]) == ["queued"]


@pytest.fixture
def slurm(cli, streets, quick, tmp_path, no_report):
    changes = [*SMALL, *(f"training.{change}" for change in quick)]
    return lambda *more: cli(*command(streets, changes, tmp_path / "study", "--slurm", *more))


def test_the_command_submits_and_then_shows_the_states(cluster, slurm):
    def queued():
        return [cluster.options(id)["comment"] for id in cluster.queue()]

    assert slurm().code == 0 and len(queued()) == 9 and queued()[-1] == "the report"
    cluster.set(1, "RUNNING")
    shown = slurm()
    assert "running (Slurm job 1 RUNNING)" in shown.out and "Jobs: 1 running, 7 queued" in shown.out
    assert cluster.queue()[-1] == 9

    slurm("--set=scoring.protocol=paper")  # only the report changes
    assert cluster.queue()[-2:] == [8, 10]
    slurm("--set=scoring.protocol=paper", "--no-images")
    assert cluster.queue() == [1, 2, 3, 4, 7, 8, 11]


def test_mistakes_show_before_anything_is_queued(cluster, slurm, monkeypatch, tmp_path):
    mistakes = {
        "--set=training.encoder=missing": "encoder 'missing'",
        '--set=rain.splits=["rainy"]': "rainy",
        "--set=slurm.gpus=4": "training.devices",
        "--set=slurm.options.signal=1": "sets signal",
        "--gpus=2": "slurm.gpus in the plan",
        f"--out={tmp_path}/a\ntouch x": "Rename it",
        f"--out={tmp_path}/50%just": "Rename it",
    }
    for option, message in mistakes.items():
        assert message in slurm(option).err
    assert [folder.name for folder in tmp_path.iterdir()] == ["cluster"]
    (cluster.folder / "refuse").touch()
    assert "refused models/seed-0/joint-member-01: invalid partition" in slurm().err and cluster.queue() == []
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "login node" in slurm().err
    monkeypatch.setitem(sys.modules, "submitit", None)
    assert "pip install submitit" in slurm().err
