"""Who is running a job, on a file system that several hosts share.

A lease is a folder of terms, files named 1, 2, 3 and so on. Whoever creates the next one has the lease, and the file
system lets only one do so. No term that was held is removed, so a slow contender cannot win a turn that is over.

The last term ends when its holder says so or is dead. On the holder's host a lock on the file tells, whatever became
of the pid. Elsewhere that lock may not show, so the holder also touches the file, and a contender waits, by its own
clock, for that heartbeat to miss. No two hosts' clocks decide together who gets a lease.
"""

import json
import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from segdepth.storage.files import check_format, writing

if sys.platform != "win32":
    import fcntl

log = logging.getLogger(__name__)

LEASE_FORMAT = 1
BEAT_SECONDS = 3.0
SILENCE_SECONDS = 60.0
LOST = 75  # the exit status of a process whose lease was taken
_ENDED = b"\nended\n"


class Lease:
    """Get one from `hold`."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._term, self._file = folder, 0, -1
        self._beaten = _clocks()
        self._guard = threading.Lock()

    def confirm(self) -> None:
        """Beats. If another has taken the lease, it ends this process, with no clean-up that could write."""
        with self._guard:
            began = _clocks()
            with suppress(OSError):  # a file server's hiccup is a missed beat, and no more
                os.utime(self._folder / str(self._term))
                silence = max(now - then for now, then in zip(_clocks(), self._beaten, strict=True))
                # After a long silence a cached listing proves nothing, so it competes like anyone else.
                late = silence > SILENCE_SECONDS / 2
                if (self._folder / str(self._term + 1)).exists() or (late and not self._begin(self._term + 1)):
                    log.error("This process stood still for too long, and another took %s. It stops.", self._folder)
                    os._exit(LOST)
                self._beaten = began

    def _begin(self, term: int) -> bool:
        try:
            file = os.open(self._folder / str(term), os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o666)
        except FileExistsError:
            return False
        self._close()
        self._term, self._file = term, file
        _open.add(self)
        holder = {"format": LEASE_FORMAT, "host": _host(), "pid": os.getpid(), "locked": _lock(file, exclusive=True)}
        with writing(self._folder / str(term)):
            os.write(file, json.dumps(holder).encode())
            os.fsync(file)
        return True

    def _end(self) -> None:
        with suppress(OSError):  # then it ends as a dead process's does
            os.write(self._file, _ENDED)
        with suppress(OSError):
            # A full disk took none of it. Nobody has held this term, and the next run would have to wait it out.
            if not os.fstat(self._file).st_size:
                (self._folder / str(self._term)).unlink()
        self._close()

    def _close(self) -> None:
        if self in _open:
            _open.remove(self)
            os.close(self._file)


_open: set[Lease] = set()


def _close_in_child() -> None:
    """Or a data loader's workers would keep the lock of a dead holder."""
    for lease in list(_open):
        lease._close()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_close_in_child)


@contextmanager
def hold(path: Path) -> Iterator[Lease | None]:
    """The lease, or None if another process has it. It waits only to make sure that a silent holder is dead."""
    lease, over = Lease(folder := path.with_suffix(".lease")), threading.Event()
    folder.mkdir(parents=True, exist_ok=True)

    def beat() -> None:
        while not over.wait(BEAT_SECONDS):
            lease.confirm()

    heart = threading.Thread(target=beat, daemon=True)
    term = _last_term(folder)
    try:
        if (term and _is_alive(folder / str(term), SILENCE_SECONDS)) or not lease._begin(term + 1):
            yield None
            return
        lease._beaten = _clocks()
        heart.start()
        yield lease
    finally:
        over.set()
        if heart.is_alive():
            heart.join()
        if lease in _open:
            lease._end()


def is_held(path: Path) -> bool:
    """It writes nothing, and takes no lock that anyone could want."""
    term = _last_term(folder := path.with_suffix(".lease"))
    return bool(term) and _is_alive(folder / str(term), 2 * BEAT_SECONDS)


@dataclass(frozen=True)
class _Sighting:
    """A term's time stamp, since when this process has seen it so, and whether it has ever seen it change."""

    stamp: int
    since: float
    has_beaten: bool


_sightings: dict[tuple[Path, bytes], _Sighting] = {}


def _is_alive(term: Path, patience: float) -> bool:
    """An old time stamp may come from a clock that is behind, so then it watches for `patience` seconds."""
    announced = patience < SILENCE_SECONDS
    while True:
        with term.open("rb") as file:  # NFS asks the server on opening, and not on every stat
            content, stamp = file.read(), os.fstat(file.fileno()).st_mtime_ns
            if content.endswith(_ENDED):
                return False
            if _is_locked_here(content, term):
                return not _lock(file.fileno(), exclusive=False)
        seen = _sightings.get((term, content))
        if seen is None or seen.stamp != stamp:
            seen = _sightings[term, content] = _Sighting(stamp, time.monotonic(), seen is not None)
        silence = time.monotonic() - seen.since
        if seen.has_beaten or time.time() - stamp / 1e9 < SILENCE_SECONDS:
            return silence < SILENCE_SECONDS
        if silence >= patience:
            return False
        if not announced:
            log.info("Waiting up to %.0f s to be sure that the holder of %s is dead.", patience - silence, term.parent)
            announced = True
        time.sleep(BEAT_SECONDS / 4)


def _is_locked_here(content: bytes, term: Path) -> bool:
    """Whether the holder took a lock that this host can see."""
    try:
        holder = dict(json.loads(content))
    except (ValueError, TypeError):  # it is being written, or never was
        return False
    check_format(holder.get("format"), LEASE_FORMAT, term)
    return holder.get("host") == _host() and holder.get("locked") is True


def _lock(file: int, exclusive: bool) -> bool:
    """False also where the file system has no locks."""
    if sys.platform != "win32":
        with suppress(OSError):
            fcntl.flock(file, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
            return True
    return False


def _last_term(folder: Path) -> int:
    return max((int(file.name) for file in folder.glob("*") if file.name.isdecimal()), default=0)


def _host() -> str:
    """Two machines can have one name."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return f"{socket.gethostname()} {boot.read_text().strip() if boot.exists() else ''}"


def _clocks() -> tuple[float, float]:
    """The first stands still while a machine sleeps, and the second can be set back."""
    return time.monotonic(), time.time()
