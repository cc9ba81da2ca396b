"""Bringing Slurm's queue into line with a plan."""

import logging
from collections.abc import Callable, Sequence

from segdepth.core.digests import json_digest
from segdepth.core.errors import SegdepthError
from segdepth.core.essence import fingerprint
from segdepth.core.progress import track
from segdepth.study.cluster.sbatch import cancel, send
from segdepth.study.cluster.slurm_task import Task
from segdepth.study.cluster.tickets import UNKNOWN, Cluster, Submission
from segdepth.study.jobs import Job
from segdepth.study.lease import hold, is_held
from segdepth.study.listing import list_jobs
from segdepth.study.records import JOBS, Records
from segdepth.study.study import Study

log = logging.getLogger(__name__)

_LAST = "slurm/last"


def submit(
    study: Study,
    jobs: Sequence[Job],
    finally_: Callable[[], object] | None = None,
    *,
    pictures: bool = True,
    cluster: Cluster = "slurm",
) -> list[Job]:
    """Queues those of `jobs` that are neither done, queued nor running, and returns them without waiting.

    Args:
        jobs: Each after those that it needs.
        finally_: Picklable. It runs as a small job without a GPU, after all others have ended in any way.
        pictures: Whether the study is to have frames.
        cluster: "local" starts submitit's stand-in, a process for each job on this machine.
    """
    with hold(study.out / JOBS / "slurm" / "submitting.lock") as lease:
        if not lease:
            raise SegdepthError(f"Another segdepth is submitting the jobs of {study.out}. Wait for it.")
        queue = _Queue(study, cluster, pictures)
        outdated = queue.outdated(jobs)
        missing = queue.missing(jobs, outdated)
        for job in missing:
            if (status := queue.records.status(job)).state == "failed":
                log.warning("%s failed, and is submitted again: %s", job.name, status.reason)
        replaced = outdated | {job.name for job in missing}
        # The last job goes first, or it would start as soon as the others are cancelled.
        queue.cancel([_LAST] if finally_ and (replaced or not queue.last_is_current()) else [])
        queue.cancel(sorted(replaced))
        for job in track(missing, "Submitting"):
            queue.add(job)
        if finally_ and queue.active and _LAST not in queue.active:
            queue.add_last(finally_)
    return missing


class _Queue:
    """
    Attributes:
        active: By job, the tickets of all that are queued or running.
    """

    def __init__(self, study: Study, cluster: Cluster, pictures: bool) -> None:
        self.study, self.cluster, self.pictures, self.records = study, cluster, pictures, Records(study)
        self.tickets = self.records.tickets
        self.last_wish = json_digest([fingerprint(study.plan), pictures])
        self.means = json_digest([fingerprint(study.plan.slurm), str(study.data), study.device])
        known = {name: ticket for name in self.tickets.names() if (ticket := self.tickets.read(name))}
        self.fates = {name: self.tickets.fate(ticket) for name, ticket in known.items()}
        if any(fate.state == UNKNOWN for fate in self.fates.values()):
            raise SegdepthError("squeue does not answer, so it is unknown which jobs are queued. Try again later.")
        self.active = {name: ticket for name, ticket in known.items() if self.fates[name].is_active}

    def outdated(self, chosen: Sequence[Job]) -> set[str]:
        """The active jobs that the plan no longer has, or has with other settings."""
        planned = {job.name: job for job in (*list_jobs(self.study, self.pictures), *chosen)}
        outdated = set()
        for name, ticket in self.active.items():
            if name == _LAST:
                continue
            has_other_means = ticket.means != self.means and self.fates[name].state == "PENDING"
            job = planned.get(name)
            if job is None or ticket.wish != self.records.wish(job) or (has_other_means and job in chosen):
                outdated.add(name)
        return outdated

    def last_is_current(self) -> bool:
        """The last job carries the plan with it, and would write the report for that."""
        return _LAST in self.active and self.active[_LAST].wish == self.last_wish

    def missing(self, jobs: Sequence[Job], outdated: set[str]) -> list[Job]:
        missing: dict[str, Job] = {}
        staying = self.active.keys() - outdated
        for job in jobs:
            if self.records.is_done(job):
                continue
            needs = {need.name for need in job.needs if not self.records.is_done(need)}
            if absent := sorted(needs - staying - missing.keys()):
                log.warning("%s needs %s, which is not in Slurm's hands. Submit again after it.", job.name, absent[0])
            elif job.name in staying:
                if needs & missing.keys():  # it waits for an id that will never succeed
                    missing[job.name] = job
            # With a ticket, a lease that is still held is that of a Slurm job on its way out.
            elif job.name in self.fates or not is_held(self.records.file(job, "lock")):
                missing[job.name] = job
        return list(missing.values())

    def cancel(self, names: Sequence[str]) -> None:
        names = [name for name in names if name in self.active]
        cancel([self.active[name] for name in names])
        for name in names:
            id = self.active.pop(name).id
            self.tickets.remove(name)
            if name != _LAST:
                log.info("Cancelled Slurm job %s: %s has changed, or a job that it needs has.", id, name)

    def add(self, job: Job) -> None:
        needs = {need.name for need in job.needs if not self.records.is_done(need)}
        after = [ticket for name, ticket in self.active.items() if name in needs]
        ticket = send(Task(self.study, job), after, self.tickets.logs, self.cluster)
        self._keep(job.name, ticket.model_copy(update={"wish": self.records.wish(job), "means": self.means}))

    def add_last(self, work: Callable[[], object]) -> None:
        try:
            ticket = send(Task(self.study, work), [*self.active.values()], self.tickets.logs, self.cluster)
            self._keep(_LAST, ticket.model_copy(update={"wish": self.last_wish}))
        except SegdepthError as error:  # some partitions take no job without a GPU
            log.warning("%s The other jobs are queued; the same command writes the report after them.", error)

    def _keep(self, name: str, ticket: Submission) -> None:
        self.tickets.receipt(ticket.id).unlink(missing_ok=True)  # of an earlier job with this id
        self.tickets.write(name, ticket)
        self.active[name] = ticket
