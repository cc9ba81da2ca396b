"""From a command's arguments to a study, its folder and its jobs."""

import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

from segdepth.core.errors import SegdepthError
from segdepth.data.streets import write_streets
from segdepth.evaluation.examples import EXAMPLES_FILE
from segdepth.report.page import REPORT_FILE
from segdepth.storage.files import PARTIAL_PREFIX, read_json
from segdepth.storage.run_dir import RunDir, check_run_dir, open_run_dir, require_apart
from segdepth.study.active_runs import require_alone
from segdepth.study.jobs import Job
from segdepth.study.locks import hold, is_held
from segdepth.study.plan import read_plan
from segdepth.study.scheduler import SUPERSEDED
from segdepth.study.state import Records
from segdepth.study.study import STREETS, Study

_PATIENCE = 600  # seconds; another process holds the folder only to write the report


def open_study(plan_name: str, data: Path | None, out: Path, changes: Sequence[str], device: str) -> Study:
    """Reads the plan, and touches neither the data nor `out`."""
    plan, recipe = read_plan(plan_name, changes)
    if data is None and not plan.data.folder and not plan.data.generate:
        raise SegdepthError(f"The plan {plan_name} names no dataset. Pass --data, or set data.folder in the plan.")
    study = Study(plan, recipe, Path(data or plan.data.folder or out / STREETS).resolve(), out.resolve(), device)
    datasets = map(Path, filter(None, ("" if study.generates_data else study.data, plan.fog.folder, plan.rain.folder)))
    folders = [each.parent if os.path.isfile(each) else each for each in datasets]  # noqa: PTH113 (any length)
    require_apart(out, [recipe.init, recipe.encoder, *folders])
    return study


@contextmanager
def open_study_dir(study: Study, overwrite: bool = False) -> Iterator[RunDir]:
    """Any plan may go on in the folder of another, since each job knows what its own work was for."""
    with open_run_dir(study.out, "study", {}, overwrite=overwrite, patience=_PATIENCE) as folder:
        folder.file(REPORT_FILE)  # a user's own file of that name is refused now, and not after all the work
        yield folder


def check_folder(study: Study, overwrite: bool) -> None:
    """Refuses the folders that `open_study_dir` would, and writes nothing."""
    check_run_dir(study.out, "study", {}, overwrite=overwrite)


def has_generated_data(study: Study) -> bool:
    """Whether the streets that the plan asks for are all there."""
    return (study.data / "dataset.toml").exists() and _generated(study) == study.plan.data.generate


def generate_data(study: Study) -> None:
    assert study.plan.data.generate is not None
    if _generated(study) not in (None, study.plan.data.generate):
        require_alone(study.out, "data.generate cannot change")
        (study.out / SUPERSEDED).mkdir(exist_ok=True)
        study.data.rename(study.out / SUPERSEDED / f"{STREETS}-{uuid.uuid4().hex[:6]}")
    for leftover in study.data.rglob(f"{PARTIAL_PREFIX}*"):
        leftover.unlink()
    write_streets(study.data, train=study.plan.data.generate[0], test=study.plan.data.generate[1])


def _generated(study: Study) -> tuple[object, ...] | None:
    file = study.data / "generated.json"
    return tuple(map(read_json(file).get, ("train", "test"))) if file.exists() else None


def select(jobs: Sequence[Job], patterns: Sequence[str]) -> list[Job]:
    """The jobs whose name matches a pattern, whole or between two /. All, without a pattern."""
    chosen: set[str] = set()
    for pattern in patterns:
        forms = [f"{before}{pattern.rstrip('/')}{after}" for before in ("", "*/") for after in ("", "/*")]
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
    begun = [job for job in jobs if records.file(job, "json").exists() or (study.out / job.name).exists()]
    # Those that are running come first, so that a refusal has removed nothing.
    for job in sorted(begun, key=lambda job: not is_held(records.file(job, "lock"))):
        with hold(records.file(job, "lock")) as ours:
            if not ours:
                raise SegdepthError(f"{job.name} is running elsewhere, so --overwrite cannot replace it. Wait for it.")
            records.file(job, "json").unlink(missing_ok=True)
            if (study.out / job.name).is_dir():
                with open_run_dir(study.out / job.name, "study", {}, overwrite=True):
                    pass


def remove_pictures(study: Study) -> None:
    """Also those that were made for earlier plans."""
    for folder in (study.out, study.out / SUPERSEDED):
        for file in list(folder.glob(f"pictures/*/*/{EXAMPLES_FILE}")):
            file.unlink()
