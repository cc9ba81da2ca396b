"""Several commands, on this host or another, in one study's folder."""

import subprocess
import sys

import pytest
from study.stand_ins import FakeJob, run_without_report, small_study, unfinished

from segdepth import SegdepthError
from segdepth.storage import locks
from segdepth.study.folder import active_run, generate_data, open_study
from segdepth.study.run import Selection, run_study
from segdepth.study.scheduler import run_in_process, run_job
from segdepth.study.state import Records

LEASE_SECONDS = 1.0
HOLDER = f"""
import socket, sys
from filelock import SoftFileLease
if sys.argv[2]:
    socket.gethostname = lambda: sys.argv[2]
with SoftFileLease(sys.argv[1], lease_duration={LEASE_SECONDS}, heartbeat_interval=0.05):
    print("held", flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def killed_holder(monkeypatch):
    """Leaves the lock of a process that was killed on the given host."""
    monkeypatch.setattr(locks, "LEASE_SECONDS", LEASE_SECONDS)

    def leave(lock, host):
        lock.parent.mkdir(parents=True, exist_ok=True)
        with subprocess.Popen([sys.executable, "-c", HOLDER, lock, host], stdin=-1, stdout=-1) as holder:
            assert holder.stdout.readline() == b"held\n"
            holder.kill()
            holder.wait()
        assert lock.exists()

    return leave


@pytest.mark.parametrize("host", ["", "another-host"])
def test_the_job_of_a_killed_process_is_taken_over(streets, quick, tmp_path, killed_holder, host):
    study, job = small_study(streets, quick, tmp_path), FakeJob("job")
    killed_holder(Records(study).file(job, "lock"), host)
    run_in_process(study, [job])
    assert Records(study).is_done(job) and not Records(study).file(job, "lock").exists()


@pytest.mark.parametrize("host", ["", "another-host"])
def test_a_killed_command_with_other_settings_is_no_obstacle(tmp_path, killed_holder, host):
    killed_holder(tmp_path / "jobs/runs/killed.lock", host)
    (tmp_path / "jobs/runs/killed.json").write_text('{"job": "old"}')
    with active_run(tmp_path, {"job": "new"}):
        assert not list(tmp_path.glob("jobs/runs/killed*"))


def test_a_process_that_has_lost_its_lock_leaves_the_record_alone(streets, quick, tmp_path):
    class LosesItsLock(FakeJob):
        def run(self, study, out, overwrite):
            super().run(study, out, overwrite)
            Records(study).file(self, "lock").unlink()

    study, job = small_study(streets, quick, tmp_path), LosesItsLock("job")
    assert not run_job(study, job) and Records(study).read(job).state == "begun"


def test_a_second_plan_may_add_jobs_but_change_none(again):
    def meanwhile(*_):
        with pytest.raises(SegdepthError, match="with other settings for models/seed-0/joint-member-01"):
            run_without_report(again("training.epochs=1"), Selection())
        assert unfinished(again()) == {}
        run_without_report(again("seeds=[0, 1]"), Selection(["models/seed-1/joint-member-01"]))

    run_study(again(), Selection(), meanwhile)
    assert (again().out / "models/seed-1").exists() and not list((again().out / "jobs/runs").iterdir())


def test_generated_data_stays_while_another_command_reads_it(tmp_path):
    generate_data(open_study("demo", None, tmp_path, ["data.generate=[1, 1]"], "cpu"))
    with active_run(tmp_path, {"job": "hash"}), pytest.raises(SegdepthError, match=r"data\.generate cannot change"):
        generate_data(open_study("demo", None, tmp_path, ["data.generate=[2, 1]"], "cpu"))


def test_a_local_run_is_refused_while_slurm_has_another_plan(streets, quick, cluster, tmp_path):
    run_without_report(small_study(streets, quick, tmp_path / "out"), Selection(), slurm=True)
    with pytest.raises(SegdepthError, match=r"Slurm job 1 makes .* scancel --name segdepth-"):
        run_without_report(small_study(streets, quick, tmp_path / "out", "training.epochs=1"), Selection())
