"""Selecting frames into a folder: the ranking, the images, their pre-labels and a contact sheet."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from segdepth.core.batch import Batch
from segdepth.core.domain import Domain
from segdepth.core.errors import SegdepthError, argument, command
from segdepth.core.example import VOID, Example
from segdepth.core.progress import track
from segdepth.inference.engine import Engine
from segdepth.models.model import frame_uses
from segdepth.selection.frames import Candidate, Source
from segdepth.selection.prelabels import Prelabels, write_image
from segdepth.selection.ranking import Choice, rank
from segdepth.selection.scan import Measure, Scan, scan
from segdepth.storage.files import atomic, read_versioned_json, write_json
from segdepth.storage.fingerprint import json_digest
from segdepth.storage.run_dir import RunDir, open_run_dir
from segdepth.viz.canvas import fit, pick
from segdepth.viz.contact_sheet import draw_contact_sheet

log = logging.getLogger(__name__)

FORMAT = 1
SELECTION_FILE, ANNOTATIONS_FILE, SHEET_FILE = "selection.json", "annotations.json", "contact-sheet.png"
_ON_SHEET, _THUMBNAIL = 60, (576, 768)


def select_frames(
    sources: Sequence[Source], labelled: Sequence[Source], measure: Measure, count: int, out: Path, overwrite: bool
) -> dict[str, Any]:
    """Choose `count` frames of `sources` that are not among `labelled`, and return the content of selection.json."""
    settings = {
        "model": measure.digest,
        "count": count,
        "frames": json_digest([source.digest for source in sources]),
        "labelled": json_digest([source.digest for source in labelled]),
    }
    with open_run_dir(out, "select", settings, overwrite=overwrite) as folder:
        # People correct the pre-labels where they lie, so finished work is never written again.
        if folder.has(SELECTION_FILE):
            return read_versioned_json(folder.path / SELECTION_FILE, FORMAT)
        found = scan([*sources, *labelled], measure, folder)
        pool = _Pool.of(found, len(sources), measure.engine)
        if len(pool.free) < count:
            log.warning(f"Only {len(pool.free)} different frame(s) are not labelled yet, so all of them are chosen.")
        uncertainty = found.uncertainty[pool.free]
        choices = rank(found.features[pool.free], uncertainty, found.features[pool.labelled], count)
        places = [found.places[pool.free[choice.index]] for choice in choices]
        entries = _write_frames(_pick(sources, places), len(places), measure.engine, folder)
        content = {
            "format": FORMAT,
            "model": measure.engine and measure.engine.describe(),
            "counts": {**pool.counts, "failed": found.failed},
            "ranking": [entry | _reasons(choice, uncertainty) for entry, choice in zip(entries, choices, strict=True)],
        }
        write_json(folder.file(SELECTION_FILE), content)
    return content


@dataclass(frozen=True)
class _Pool:
    """The frames of a scan, by their indices, that can be chosen, and those that have labels."""

    free: list[int]
    labelled: list[int]
    counts: dict[str, int]

    @classmethod
    def of(cls, found: Scan, sources: int, engine: Engine | None) -> "_Pool":
        """Sort the frames. Those of the first `sources` sources are offered, and the others were named as labelled."""
        seen = set(frame_uses([model.frames for model in engine.models])) if engine else set()
        offered = [index for index, (source, _) in enumerate(found.places) if source < sources]
        seen.update(found.digests[len(offered) :])
        first: dict[str, int] = {}
        for index, digest in enumerate(found.digests):
            first.setdefault(digest, index)
        free = [index for digest, index in first.items() if digest not in seen]
        if not offered:
            raise SegdepthError("None of the frames could be read. Name other images or videos.")
        if not free:
            raise SegdepthError(
                f"All {len(offered)} frame(s) are labelled already: the model has seen them, or "
                f"{argument('labelled')} holds them. Name frames that are new."
            )
        passed_over = sum(found.digests[index] in seen for index in offered)
        counts = {"frames": len(offered), "seen": passed_over, "copies": len(offered) - passed_over - len(free)}
        return cls(free, [index for digest, index in first.items() if digest in seen], counts)


def _pick(sources: Sequence[Source], places: Sequence[tuple[int, int]]) -> Iterator[tuple[int, Candidate]]:
    """Yield each chosen frame with its rank, from 1, in the order of the sources: a video is read only once."""
    ranks = {place: number for number, place in enumerate(places, 1)}
    for number, source in enumerate(sources):
        positions = sorted(position for each, position in places if each == number)
        for position, candidate in zip(positions, source.pick(positions), strict=True):
            yield ranks[number, position], candidate


def _write_frames(
    chosen: Iterator[tuple[int, Candidate]], count: int, engine: Engine | None, folder: RunDir
) -> list[dict[str, Any]]:
    """Write the images, the pre-labels and the contact sheet. Return each frame's entry, by rank."""
    domain = engine.domain if engine else Domain("")
    prelabels = Prelabels(domain.classes, engine.describe()["name"] if engine else None)
    entries, thumbnails = {}, {}
    for number, candidate in track(chosen, "Writing the chosen frames", count):
        example = candidate.example
        labels = _trusted_labels(engine, example) if engine else None
        file = write_image(candidate, folder)
        prelabels.add(number, file, example.image, labels)
        entries[number] = {
            "rank": number,
            "id": example.id,
            "file": file,
            "source": str(candidate.path),
            "frame": candidate.index,
            "seconds": candidate.seconds,
            "labels_trusted_share": None if labels is None else round(float((labels != VOID).float().mean()), 4),
        }
        if number <= _ON_SHEET:
            size = fit((example.image.shape[0], example.image.shape[1]), _THUMBNAIL)
            small = None if labels is None else pick(labels, size)
            thumbnails[number] = Example(f"{number}. {example.id}", pick(example.image, size), small)
    write_json(folder.file(ANNOTATIONS_FILE), prelabels.to_json())

    title = "Frames to label next" if count <= _ON_SHEET else f"The first {_ON_SHEET} of {count} frames to label next"
    if prelabels.annotations:
        shown = replace(domain, name=f"{title}, with their model-labelled trusted regions", depth_range=None)
    else:
        shown = Domain(title)
        if domain.classes:
            log.warning(
                "There are no pre-labels, since the model trusts no label of these frames. Either it is not "
                f"calibrated, or they are unlike its data. Use {command('calibrate')} on labelled frames like them."
            )
    with atomic(folder.file(SHEET_FILE)) as temporary:
        draw_contact_sheet([thumbnails[number] for number in sorted(thumbnails)], shown).save(temporary)
    return [entries[number] for number in sorted(entries)]


def _trusted_labels(engine: Engine, example: Example) -> Tensor | None:
    """Return int64 (H, W) with `VOID` where the label is not trusted, or None if the model cannot tell."""
    if engine.calibration is None or not engine.domain.classes:
        return None
    prediction = engine.predict(Batch.of([example]))[0]
    if prediction.labels is None or prediction.labels_trusted is None:
        return None
    return torch.where(prediction.labels_trusted, prediction.labels, VOID).cpu()


def _reasons(choice: Choice, uncertainty: Tensor) -> dict[str, Any]:
    """Return why a frame was chosen, in numbers and in words. `uncertainty` is that of all unlabelled frames."""
    own = float(uncertainty[choice.index])
    words = [f"stands for {choice.represents} of the {len(uncertainty)} unlabelled frames"]
    if math.isfinite(own):
        words.append(f"more uncertain than {float((uncertainty < own).float().mean()):.0%} of them")
    if choice.distance is None:
        words.append("the most typical of all")
    else:
        words.append(f"at a distance of {choice.distance:.2f} from any labelled or better ranked frame")
    return {
        "uncertainty": round(own, 4) if math.isfinite(own) else None,
        "distance": None if choice.distance is None else round(choice.distance, 4),
        "represents": choice.represents,
        "reason": "; ".join(words),
    }
