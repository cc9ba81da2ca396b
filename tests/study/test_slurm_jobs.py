"""Batch scripts, run as a node would run them: signals, requeues and failures."""

import os
import signal

from study.stand_ins import FakeJob, small_study

from segdepth.study.jobs import Train, list_jobs
from segdepth.study.scheduler import run_in_process
from segdepth.study.slurm import submit
from segdepth.study.state import Records


def test_a_signalled_job_saves_requeues_itself_and_ends_as_an_undisturbed_one(streets, quick, cluster, tmp_path):
    class Signalled(Train):
        """Signals its own process as its first run begins, so that the test does not race with it."""

        def run(self, study, out, overwrite):
            assert os.environ["HF_HUB_OFFLINE"] == "1"
            if not out.exists():
                os.kill(os.getpid(), signal.SIGUSR2)
            Train.run(self, study, out, overwrite)

    study, undisturbed = (small_study(streets, quick, tmp_path / name) for name in ("study", "undisturbed"))
    model = list_jobs(study)[0]
    run_in_process(undisturbed, [model])
    submit(study, [Signalled(**vars(model))])
    records = Records(study)

    cluster.run(1)
    assert (cluster.folder / "requests").read_text() == "requeue 1\n" and records.status(model).state == "queued"
    assert cluster.run_forked(1) == 0 and records.status(model).state == "done"
    assert "after step 1" in records.submissions.log("1").read_text()
    assert records.read(model).stamp == Records(undisturbed).read(model).stamp


def test_a_failed_job_exits_with_an_error_and_the_report_job_still_runs(streets, quick, cluster, tmp_path):
    study, fails = small_study(streets, quick, tmp_path / "study"), FakeJob("fails", "fail")
    jobs = [fails, FakeJob("orphan", needs=(fails,))]
    submit(study, jobs, (tmp_path / "report").touch)
    assert (cluster.run_forked(1), cluster.run_forked(3)) == (1, 0) and (tmp_path / "report").exists()
    statuses = [Records(study).status(job) for job in jobs]
    assert [status.state for status in statuses] == ["failed", "blocked"] and "told to fail" in statuses[0].reason
