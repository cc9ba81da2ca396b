"""Locks between processes, also on cluster file systems that several hosts share or that have no `flock`.

A lock is a lease: a file that its holder touches every second. It is taken over at once if its holder has died on
this host, and otherwise once it has been seen untouched for `LEASE_SECONDS`. No two hosts' clocks are compared.
"""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import SoftFileLease, Timeout

from segdepth.core.errors import SegdepthError
from segdepth.storage.files import writing

log = logging.getLogger(__name__)

LEASE_SECONDS = 30.0
_HEARTBEATS_PER_LEASE = 30
_POLL_SECONDS = 0.05
_held: set[Path] = set()


class LockLostError(SegdepthError):
    """Another process has taken a lock over, so this one must write no more."""


@dataclass(frozen=True)
class Lock:
    """A held lock. It can be sent to the holder's child processes."""

    path: Path
    token: str

    def confirm(self) -> None:
        """Raise `LockLostError` if the lock was taken over, for example while this process was suspended."""
        with suppress(FileNotFoundError):
            if self.token.encode() in self.path.read_bytes():
                return
        raise LockLostError(
            f"The lock {self.path} was deleted, or taken by another segdepth while this one stood still. "
            "Run the same command again."
        )


@contextmanager
def hold(path: Path, patience: float = 0) -> Iterator[Lock | None]:
    """Hold the lock `path`, or yield None if a live process still holds it after `patience` seconds.

    Telling a live holder from a dead one takes a heartbeat, or `LEASE_SECONDS` if it died on another host.
    """
    path = path.absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    lease = _new_lease(path)
    with writing(path):
        acquired = _acquire(lease, path, patience)
    if not acquired:
        yield None
        return
    _held.add(path)
    try:
        yield Lock(path, str(lease.token))
    finally:
        _held.discard(path)
        lease.release()


def is_held(path: Path) -> bool:
    """Return whether the lock seems to have a live holder, without waiting. Only `hold` decides who gets it."""
    status = _stat(path)
    if status is None or time.time() - status.st_mtime > LEASE_SECONDS:
        return False
    lease = _new_lease(path)
    for _ in range(2):  # the first try clears the lock of a process that has died on this host
        with suppress(OSError), lease.acquire(blocking=False):  # filelock's Timeout is an OSError
            return False
    return True


def holds_lock_in(folder: Path) -> bool:
    """Return whether this process holds a lock anywhere below `folder`."""
    return any(path.resolve().is_relative_to(folder.resolve()) for path in list(_held))


def _new_lease(path: Path) -> SoftFileLease:
    heartbeat = LEASE_SECONDS / _HEARTBEATS_PER_LEASE
    return SoftFileLease(path, lease_duration=LEASE_SECONDS, heartbeat_interval=heartbeat, thread_local=False)


def _acquire(lease: SoftFileLease, path: Path, patience: float) -> bool:
    """Try to take the lease, and return False if a live process still holds it after `patience` seconds."""
    began, announced = time.monotonic(), False
    heartbeat, seen_at = None, began
    while True:
        with suppress(Timeout):
            lease.acquire(blocking=False)
            return True
        now, status = time.monotonic(), _stat(path)
        if status and status.st_mtime_ns != heartbeat:
            if heartbeat is not None and now - began >= patience:
                return False
            heartbeat, seen_at = status.st_mtime_ns, now
        elif status and not status.st_size and now - seen_at > LEASE_SECONDS / 10:
            lease.force_break()  # its holder was killed while creating it, and filelock never clears an empty file
        elif now - began > LEASE_SECONDS / 10 and not announced:
            log.info("Waiting for %s. A lock left by a killed process clears within %.0f s.", path, LEASE_SECONDS)
            announced = True
        time.sleep(_POLL_SECONDS)


def _stat(path: Path) -> os.stat_result | None:
    """Return a file's status, bypassing NFS's attribute cache, or None if it does not exist."""
    try:
        with path.open("rb") as file:  # NFS asks the server when a file is opened, but not on every stat
            return os.fstat(file.fileno())
    except FileNotFoundError:
        return None
