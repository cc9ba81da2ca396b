"""A study's folder: opening it, generating data in it, and sharing it with other running commands."""

import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from segdepth.core.errors import SegdepthError
from segdepth.data.streets import write_streets
from segdepth.evaluation.examples import EXAMPLES_FILE, REPORT_FILE
from segdepth.metrics.results import SCORES_FILE
from segdepth.storage.files import PARTIAL_PREFIX, read_json, write_json
from segdepth.storage.locks import hold
from segdepth.storage.run_dir import RunDir, check_run_dir, open_run_dir, require_apart
from segdepth.study.matrix import check_jobs
from segdepth.study.plan import read_other_recipes, read_plan
from segdepth.study.state import JOBS, is_damage
from segdepth.study.study import STREETS, Study

SUPERSEDED = "superseded"
_ACTIVE_RUNS = f"{JOBS}/runs"
_LOCK_TIMEOUT = 600  # seconds; another process holds the folder only to start its jobs or to write the report
_REMEDY = "Wait for it, or choose another --out."


def open_study(plan_name: str, data: Path | None, out: Path, changes: Sequence[str], device: str) -> Study:
    """Read the plan and return the study, without opening the data or writing to `out`."""
    plan, recipe = read_plan(plan_name, changes)
    check_jobs(plan)
    if data is None and not plan.data.folder and not plan.data.generate:
        raise SegdepthError(f"The plan {plan_name} names no dataset. Pass --data, or set data.folder in the plan.")
    others = read_other_recipes(plan, f"The plan {plan_name}")
    dataset = Path(data or plan.data.folder or out / STREETS).resolve()
    study = Study(plan, recipe, dataset, out.resolve(), device, others)
    if (study.out / SCORES_FILE).exists():  # the manifest of a result that a study made also says "study"
        raise SegdepthError(f"--out {out} holds a result, which a study cannot replace. Choose another --out.")
    datasets = [Path(shift.folder) for shift in plan.all_shifts.values() if shift.folder]
    if not study.generates_data:
        datasets.append(study.data)
    folders = [each.parent if os.path.isfile(each) else each for each in datasets]  # noqa: PTH113 (any length)
    weights = [path for each in study.recipes for path in (each.init, each.encoder)]
    require_apart(out, [*weights, *folders])
    return study


@contextmanager
def open_study_dir(study: Study, overwrite: bool = False) -> Iterator[RunDir]:
    """Lock the study's folder. It may be that of another plan, since each job records its own settings."""
    with open_run_dir(study.out, "study", {}, overwrite=overwrite, adds=True, patience=_LOCK_TIMEOUT) as folder:
        folder.file(REPORT_FILE)  # a user's own file of that name is refused now, and not after all the work
        yield folder


def check_study_dir(study: Study, overwrite: bool) -> None:
    """Refuse a folder that `open_study_dir` would refuse, without writing to it."""
    check_run_dir(study.out, "study", {}, overwrite=overwrite)


def has_generated_data(study: Study) -> bool:
    """Return whether all the street scenes that the plan asks for are there."""
    return (study.data / "dataset.toml").exists() and _generated_counts(study) == study.plan.data.generate


def generate_data(study: Study) -> None:
    """Write the plan's street scenes. Those of a plan with other counts move to superseded/."""
    counts = study.plan.data.generate
    assert counts is not None
    if _generated_counts(study) not in (None, counts):
        if _other_runs(study.out):
            raise SegdepthError(f"Another segdepth is running {study.out}, so data.generate cannot change. {_REMEDY}")
        (study.out / SUPERSEDED).mkdir(exist_ok=True)
        study.data.rename(study.out / SUPERSEDED / f"{STREETS}-{uuid.uuid4().hex[:6]}")
    for leftover in study.data.rglob(f"{PARTIAL_PREFIX}*"):
        leftover.unlink()
    write_streets(study.data, train=counts[0], test=counts[1])


def _generated_counts(study: Study) -> tuple[object, object] | None:
    file = study.data / "generated.json"
    if not file.exists():
        return None
    content = read_json(file)
    return content.get("train"), content.get("test")


def remove_pictures(study: Study) -> None:
    """Delete the frames of the report's viewer, including those made for earlier plans."""
    for folder in (study.out, study.out / SUPERSEDED):
        for file in list(folder.glob(f"pictures/**/{EXAMPLES_FILE}")):
            file.unlink()


@contextmanager
def active_run(out: Path, config_hashes: Mapping[str, str]) -> Iterator[None]:
    """Register this command's jobs, and refuse to run beside a command that has other settings for one of them.

    Otherwise one could replace a model that the other is about to score. Each registers before it reads the others,
    so of two that start together, at least one sees the other.
    """
    lock = out / _ACTIVE_RUNS / f"{uuid.uuid4().hex[:12]}.lock"
    with hold(lock):
        try:
            write_json(lock.with_suffix(".json"), config_hashes)
            for theirs in _other_runs(out, own=lock):
                if names := [name for name, ours in config_hashes.items() if theirs.get(name, ours) != ours]:
                    raise SegdepthError(
                        f"Another segdepth is running {out} with other settings for {names[0]}. {_REMEDY}"
                    )
            yield
        finally:
            lock.with_suffix(".json").unlink(missing_ok=True)


def _other_runs(out: Path, own: Path | None = None) -> list[dict[str, str]]:
    """Return the config hashes of each other running command, and remove the files of those that were killed."""
    runs = []
    for lock in list((out / _ACTIVE_RUNS).glob("*.lock")):
        if lock == own:
            continue
        with hold(lock) as abandoned:
            if abandoned:
                lock.with_suffix(".json").unlink(missing_ok=True)
                continue
        try:
            runs.append(read_json(lock.with_suffix(".json")))
        except SegdepthError as error:
            if not is_damage(error):  # a command that has not registered yet is going to see this one
                raise
    return runs
