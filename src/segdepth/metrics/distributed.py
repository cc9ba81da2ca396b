"""Pooling the counts of several processes, where samplers give some images to more than one."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from segdepth.core.errors import SegdepthError
from segdepth.metrics.collection import MetricCollection
from segdepth.metrics.state import Snapshot

_RECENT_BYTES = 2**26


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def is_first_process() -> bool:
    return not is_distributed() or dist.get_rank() == 0


class Recent:
    """The separate counts of the latest images, so that a process can take back one that another has too.

    Samplers pad at the end, so the last batch is enough for them. Nothing is exchanged before `pool`, which is why
    processes may see different numbers of batches, or none.
    """

    def __init__(self) -> None:
        self._images: deque[Mapping[str, Snapshot]] = deque()
        self._bytes = 0

    def keep(self, image: Mapping[str, Snapshot], at_least: int) -> None:
        self._images.append(image)
        self._bytes += _size(image)
        while self._bytes > _RECENT_BYTES and len(self._images) > at_least:
            self._bytes -= _size(self._images.popleft())

    def by_key(self) -> dict[tuple[str, str], Snapshot]:
        """By task and id."""
        return {(part, image): each for parts in self._images for part, each in parts.items() for image in each.rows}


def _size(image: Mapping[str, Snapshot]) -> int:
    return sum(snapshot.nbytes for snapshot in image.values())


@torch.inference_mode()
def pool(board: MetricCollection, recent: Recent) -> MetricCollection:
    """The counts of all processes. Each must call it, and all get the same answer or the same error."""
    separate = recent.by_key()
    held = {(part, image): (part, image) in separate for part, tally in board.tallies.items() for image in tally.rows}
    everyone = _exchange((board.blank(), held))
    for rank, (other, _) in enumerate(everyone):
        everyone[0][0].require_alike(other, f"The Scorer of process {rank}")
    keepers = _keepers([held for _, held in everyone])

    own = board.blank()
    own.absorb(board.snapshot(), "This process")
    for key in held:
        if keepers[key] != dist.get_rank():
            own.tallies[key[0]].remove(separate[key])
    pooled = board.blank()
    for rank, snapshots in enumerate(_exchange(own.snapshot())):
        pooled.absorb(snapshots, f"Process {rank}")
    return pooled


def _keepers(held: list[dict[tuple[str, str], bool]]) -> dict[tuple[str, str], int]:
    """Which process goes on counting each image: one that cannot take it back, or else the first."""
    keepers: dict[tuple[str, str], int] = {}
    for rank, images in enumerate(held):
        for key, can_take_back in images.items():
            if key in keepers and not can_take_back and not held[keepers[key]][key]:
                raise SegdepthError(
                    f"Processes {keepers[key]} and {rank} both scored the image {key[1]!r}, too early for it to be a "
                    "sampler's padding. Give each process its own images, or pass sync=False if each has them all."
                )
            if key not in keepers or not can_take_back:
                keepers[key] = rank
    return keepers


def _exchange(value: Any) -> list[Any]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
