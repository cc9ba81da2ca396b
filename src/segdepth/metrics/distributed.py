"""Counting each image once, although samplers repeat some to pad a batch, within a process or across several."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from segdepth.core.errors import SegdepthError
from segdepth.metrics.collection import MetricCollection, ScoredBatch
from segdepth.metrics.rows import Row
from segdepth.metrics.settings import TASKS
from segdepth.metrics.state import Snapshot

_Key = tuple[str, str]  # the task, or "joint", and the id of an image

_ROUNDING = 1e-3  # the same image in another batch may be predicted a little differently


def is_distributed() -> bool:
    """Return whether torch.distributed runs with more than one process."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def is_first_process() -> bool:
    """Return whether this is the only process, or that of rank 0."""
    return not is_distributed() or dist.get_rank() == 0


def check_repeats(metrics: MetricCollection, batches: Sequence[ScoredBatch]) -> None:
    """Refuse a batch in which an id returns with other content. Only such images are counted for this, on their own.

    A repeat after a new image in its batch is a sampler's padding. It needs the same truth, but may have another
    prediction, as MC dropout gives.
    """
    in_batch = Counter(name for batch in batches for name in batch.ids)
    for task in TASKS:
        repeats = {name for name, count in in_batch.items() if count > 1 or metrics.has(task, name)}
        if not repeats:
            continue
        counted, first_rows, is_padding = metrics.states[task].rows, dict[str, Row](), False
        for image in (image for batch in batches for image in batch.images()):
            (name,), (source,) = image.ids, image.sources
            if name in repeats and (row := _row_alone(metrics, image, task)) is not None:
                earlier = counted[name] if name in counted else first_rows.setdefault(name, row)
                if _truth_identity(row) != _truth_identity(earlier):
                    raise SegdepthError(
                        f"{source} was scored before with another truth. Give ids that are unique in the whole "
                        "dataset, not only in a batch, and call reset() before each pass over the data."
                    )
                if not is_padding and not _same_counts(row, earlier):
                    raise SegdepthError(
                        f"{source} was scored before with another prediction. Call reset() before each epoch, "
                        "and give each image an id of its own. Samples of one image go on one axis, as (B, S, ...)."
                    )
            is_padding = is_padding or name not in counted


def _row_alone(metrics: MetricCollection, image: ScoredBatch, task: str) -> Row | None:
    alone = metrics.blank()
    alone.add_batch(image.only([task]))
    return alone.states[task].rows.get(image.ids[0])


def _truth_identity(row: Row) -> tuple[int, ...]:
    """Return numbers that are equal for two rows of one task if they were counted against the same truth."""
    exact = [row[name] for name in ("checksum", "pixels", "truth") if name in row and row[name].dtype.kind == "i"]
    return tuple(number for values in exact for number in values.ravel().tolist())


def _same_counts(first: Row, second: Row) -> bool:
    """Return whether two rows of one image agree but for rounding, as they do if they come from one prediction."""
    if first.keys() != second.keys():
        return False
    for name in first:
        one, other = (np.nan_to_num(row[name].astype(np.float64), posinf=0, neginf=0) for row in (first, second))
        if np.abs(one - other).sum() > _ROUNDING * np.abs(one).sum() + 1e-6 * first["pixels"]:
            return False
    return True


class RecentImages:
    """The separate counts of the latest images, so that a process can subtract one that another has counted too.

    Samplers pad at the end, so the last batch is enough for them. Nothing is exchanged before `pool`, which is why
    processes may see different numbers of batches, or none.
    """

    def __init__(self, max_bytes: int = 2**26) -> None:
        self._max_bytes = max_bytes
        self._images: deque[Mapping[str, Snapshot]] = deque()
        self._bytes = 0

    def add(self, metrics: MetricCollection, image: ScoredBatch, keep_at_least: int) -> None:
        """Count a batch of one into `metrics`, and keep its counts. Forget the oldest beyond the memory limit."""
        alone = metrics.blank()
        alone.add_batch(image.only([task for task in TASKS if not metrics.has(task, image.ids[0])]))
        snapshots = alone.snapshot()
        metrics.absorb(snapshots, image.sources[0])
        self._images.append(snapshots)
        self._bytes += _size(snapshots)
        while self._bytes > self._max_bytes and len(self._images) > keep_at_least:
            self._bytes -= _size(self._images.popleft())

    def by_key(self) -> dict[_Key, Snapshot]:
        """Return the counts by task and id."""
        return {(part, image): each for parts in self._images for part, each in parts.items() for image in each.rows}


def _size(image: Mapping[str, Snapshot]) -> int:
    return sum(snapshot.nbytes for snapshot in image.values())


class _Counted(NamedTuple):
    """What a process tells the others of an image that it has counted."""

    truth: tuple[int, ...]
    removable: bool


@torch.inference_mode()
def pool(metrics: MetricCollection, recent: RecentImages | None = None) -> MetricCollection:
    """Return the counts of all processes. Each must call it, and all get the same answer or the same error.

    An image that several processes have counted counts once if it is among their `recent` images.
    """
    if not is_distributed():
        return metrics
    separate = recent.by_key() if recent else {}
    counted = {
        (part, image): _Counted(_truth_identity(row), (part, image) in separate)
        for part, state in metrics.states.items()
        for image, row in state.rows.items()
    }
    settings, counted_by_rank = zip(*_all_gather((metrics.blank(), counted)), strict=True)
    for rank, other in enumerate(settings):
        settings[0].require_same_settings(other, f"The Scorer of process {rank}")
    owners = _owners(counted_by_rank)

    own = metrics.blank()
    own.absorb(metrics.snapshot(), "This process")
    for part, image in counted:
        if owners[part, image] != dist.get_rank():
            own.states[part].remove(separate[part, image])
    pooled = metrics.blank()
    for rank, (snapshots, groups) in enumerate(_all_gather((own.snapshot(), metrics.groups))):
        pooled.groups |= groups
        pooled.absorb(snapshots, f"Process {rank}")
    return pooled


def _owners(counted_by_rank: tuple[dict[_Key, _Counted], ...]) -> dict[_Key, int]:
    """Choose the process that keeps each image: one that cannot subtract it, or else the first."""
    owners: dict[_Key, int] = {}
    for rank, images in enumerate(counted_by_rank):
        for key, counted in images.items():
            owner = owners.setdefault(key, rank)
            if owner == rank:
                continue
            # The predictions may differ, as those of MC dropout do.
            if counted.truth != counted_by_rank[owner][key].truth:
                raise SegdepthError(
                    f"Processes {owner} and {rank} scored different images under the id {key[1]!r}. Give ids that are "
                    "unique in the whole dataset, not only in a batch or a process."
                )
            if counted.removable:
                continue
            if not counted_by_rank[owner][key].removable:
                raise SegdepthError(
                    f"Processes {owner} and {rank} both scored the image {key[1]!r}, too early for it to be a "
                    "sampler's padding. Give each process its own images, or pass sync=False if each has them all."
                )
            owners[key] = rank
    return owners


def _all_gather(value: Any) -> list[Any]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
