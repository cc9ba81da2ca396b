"""Saving on request, and submitit's local executor, which starts real processes and requeues them."""

import ctypes
import os
import signal
from dataclasses import dataclass
from functools import partial

import pytest
from study.stand_ins import Act, importable, small_study, until

from segdepth.core import progress as stopping
from segdepth.core.progress import Stopped
from segdepth.study.executors.slurm import submit
from segdepth.study.jobs import list_jobs
from segdepth.study.scheduler import run_here, run_job
from segdepth.study.state import Records


def outcome(study, model, score):
    """The digest of the weights, and the scores."""
    return Records(study).read(model).stamp, (study.out / score.name / score.result).read_text()


@pytest.fixture(scope="module")
def undisturbed(streets, quick, tmp_path_factory):
    study = small_study(streets, quick, tmp_path_factory.mktemp("study"))
    run_here(study, jobs := list_jobs(study)[:2])
    return outcome(study, *jobs)


def test_training_and_scoring_get_a_step_further_each_time_they_are_stopped(
    streets, quick, tmp_path, monkeypatch, undisturbed
):
    monkeypatch.setattr(stopping, "_flag", ctypes.c_bool(True))
    study = small_study(streets, quick, tmp_path)
    model, score = list_jobs(study)[:2]
    for job, steps in ((model, 6), (score, 4)):
        for _ in range(steps):
            with pytest.raises(Stopped):
                run_job(study, job)
            assert Records(study).status(job).state == "stopped"
        run_job(study, job)
    assert outcome(study, model, score) == undisturbed


def test_jobs_on_the_local_executor_survive_a_signal_and_a_failure(streets, quick, tmp_path, monkeypatch, undisturbed):
    @dataclass(frozen=True)
    class Signalled:
        """A job whose process gets the signal as the first run begins, so that the test does not race with it."""

        job: object

        def __getattr__(self, name):
            return getattr(object.__getattribute__(self, "job"), name)

        def run(self, study, out):
            assert os.environ["HF_HUB_OFFLINE"] == "1"
            if not out.exists():
                os.kill(os.getpid(), signal.SIGUSR2)
            self.job.run(study, out)

    importable(monkeypatch)
    study = small_study(streets, quick, tmp_path)
    model, score = list_jobs(study)[:2]
    fails = Act("fails", "fail")
    jobs = [Signalled(model), score, fails, Act("orphan", needs=(fails,))]
    last = partial(os.link, tmp_path / score.name / score.result, tmp_path / "last")
    assert submit(study, jobs, last, cluster="local") == jobs

    records = Records(study)
    until(lambda: not records.tickets.fate(records.tickets.read("slurm/last")).is_active)
    statuses = [records.status(job) for job in jobs]
    assert [status.state for status in statuses] == ["done", "done", "failed", "blocked"]
    log = records.tickets.log(statuses[0].slurm_id).read_text()
    assert "Requeued job" in log and "Resuming member 0 after step 1" in log
    assert outcome(study, model, score) == undisturbed and (tmp_path / "last").exists()
