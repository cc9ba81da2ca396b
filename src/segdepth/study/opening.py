"""From a command's arguments to a study and its jobs, with every mistake found before any work."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

from segdepth.core.errors import SegdepthError
from segdepth.core.output import OutputFolder, claim, require_apart
from segdepth.data.streets import write_streets
from segdepth.study.jobs import Job
from segdepth.study.lease import hold
from segdepth.study.plan_files import read_plan
from segdepth.study.records import Records
from segdepth.study.study import STREETS, Study

_PATIENCE = 600  # seconds; another process holds the folder only to write the report


def open_study(plan_name: str, data: Path | None, out: Path, changes: Sequence[str], device: str) -> Study:
    """Reads the plan, and touches neither the data nor `out`."""
    plan, recipe = read_plan(plan_name, changes)
    if data is None and not plan.data.folder and not plan.data.generate:
        raise SegdepthError(f"The plan {plan_name} names no dataset. Pass --data, or set data.folder in the plan.")
    require_apart(out, [recipe.init, recipe.encoder])
    return Study(plan, recipe, Path(data or plan.data.folder or out / STREETS).resolve(), out.resolve(), device)


@contextmanager
def claim_study(study: Study, overwrite: bool = False) -> Iterator[OutputFolder]:
    """Any plan may go on in the folder of another, since each job knows what its own work was for."""
    with claim(study.out, "study", {}, overwrite=overwrite, patience=_PATIENCE) as folder:
        yield folder


def generate_data(study: Study) -> None:
    assert study.plan.data.generate is not None
    write_streets(study.data, train=study.plan.data.generate[0], test=study.plan.data.generate[1])


def check_data(study: Study) -> None:
    """Opens every split, so that a missing one does not show only after hours of training."""
    trained = study.sources.train.split.domain
    for condition in study.matrix.conditions():
        split = study.sources.test(condition).split
        if split.domain.classes not in (trained.classes, ()) and trained.classes:
            raise SegdepthError(
                f"The split {split.name!r} of {condition.folder} has other classes than {study.data}, on which the "
                f"models are trained. Set {condition.weather}.folder to a dataset with the same."
            )


def select(jobs: Sequence[Job], patterns: Sequence[str]) -> list[Job]:
    """The jobs whose name matches a pattern, whole or from some / on. All, without a pattern."""
    chosen: set[str] = set()
    for pattern in patterns:
        forms = (pattern, f"*/{pattern}", f"{pattern.rstrip('/')}/*")
        found = {job.name for job in jobs if any(fnmatchcase(job.name, form) for form in forms)}
        if not found:
            raise SegdepthError(
                f"--only {pattern} matches no job. They have names such as {jobs[0].name} and {jobs[1].name}; "
                "--dry-run lists them."
            )
        chosen |= found
    return [job for job in jobs if job.name in chosen or not patterns]


def with_needs(jobs: Sequence[Job], chosen: Sequence[Job]) -> list[Job]:
    """`chosen` and all that they need, in the order of `jobs`."""
    names = {job.name for job in chosen}
    for job in reversed(jobs):
        if job.name in names:
            names |= {need.name for need in job.needs}
    return [job for job in jobs if job.name in names]


def discard(study: Study, jobs: Sequence[Job]) -> None:
    """Removes what segdepth wrote for these jobs, so that they start anew."""
    records = Records(study)
    for job in (job for job in jobs if records.read(job) or (study.out / job.name).exists()):
        with hold(records.file(job, "lock")) as ours:
            if not ours:
                raise SegdepthError(f"{job.name} is running elsewhere, so --overwrite cannot replace it. Wait for it.")
            records.file(job, "json").unlink(missing_ok=True)
            if (study.out / job.name).is_dir():
                with claim(study.out / job.name, "study", {}, overwrite=True):
                    pass
