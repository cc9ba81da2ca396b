"""Finished work that can no longer be read, and making room to do it again."""

import logging
from collections.abc import Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open

from segdepth.core.errors import SegdepthError
from segdepth.core.files import read_json, read_versioned_json
from segdepth.core.progress import track
from segdepth.core.settings import parse
from segdepth.metrics.results import read_result
from segdepth.models import folder as model_folder
from segdepth.models.hub import CONFIG
from segdepth.models.members import StoredMember
from segdepth.report.exhibits import read_examples
from segdepth.study.jobs import TIME_FORMAT, Distill, Job, Pictures, Score, Time, Train
from segdepth.study.lease import hold
from segdepth.study.records import Records, is_damage
from segdepth.study.running import set_aside, stamp_of
from segdepth.study.study import Study

log = logging.getLogger(__name__)


def find_damaged(study: Study, jobs: Sequence[Job]) -> list[Job]:
    """It writes nothing."""
    return [job for job in track(jobs, "Checking the finished jobs") if _damage(study, job)]


def clear_damaged(study: Study, jobs: Sequence[Job]) -> None:
    """Their records stay, so the jobs that rest on a model are done again only if it then has other weights."""
    for job in find_damaged(study, jobs):
        with hold(Records(study).file(job, "lock")) as lease:
            if lease and (damage := _damage(study, job)):
                shelf = set_aside(study, job, "damaged")
                log.warning("%s is damaged, and has to be done again: %s. It is now in %s", job.name, damage, shelf)


def _damage(study: Study, job: Job) -> str:
    folder, records = study.out / job.name, Records(study)
    record = records.read(job)
    # Work that is unfinished, or was done for other settings, is not what `job` describes.
    if not (folder / job.result).is_file() or (record and not records.is_done(job)):
        return ""
    try:
        _read(job, folder)
    except SegdepthError as error:
        if not is_damage(error):
            raise
        return str(error).partition(". ")[0].rstrip(".")  # its remedy is not needed here
    return "its weights have changed" if record and record.stamp != stamp_of(folder, record.key) else ""


def _read(job: Job, folder: Path) -> None:
    if isinstance(job, Train | Distill):
        _read_model(folder)
    elif isinstance(job, Score):
        for size in job.sizes:
            read_result(folder / job.part(size))
    elif isinstance(job, Pictures):
        read_examples(folder / job.result)
    elif isinstance(job, Time):
        read_versioned_json(folder / job.result, TIME_FORMAT)


def _read_model(folder: Path) -> None:
    """Opening it would be slow, and would blame the folder for a frozen encoder that cannot be fetched."""
    content = read_versioned_json(file := folder / model_folder.MODEL_FILE, model_folder.FORMAT)
    for index in range(parse(model_folder.StoredModel, content, file).members):
        file = folder / f"member-{index}.json"
        encoder = parse(StoredMember, read_json(file), file).encoder.weights
        _read_header(file.with_suffix(".safetensors"))
        if isinstance(encoder, str):
            read_json(folder / encoder / CONFIG)
            for weights in (folder / encoder).glob("*.safetensors"):
                _read_header(weights)


def _read_header(file: Path) -> None:
    try:
        with safe_open(file, "pt"):
            pass
    except (SafetensorError, FileNotFoundError) as error:
        raise SegdepthError(f"{file} is missing or cut short.") from error
