"""Output folders: resuming the work that one holds, and replacing it without ever losing it.

A replacement is written to a hidden staging folder. Renaming that folder commits it, and its files are then swapped
in. Every step of the swap can be repeated, so whoever opens the folder after a kill completes it.
"""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from segdepth.core.config import differences
from segdepth.core.errors import SegdepthError, argument, on_command_line
from segdepth.storage.files import PARTIAL_PREFIX
from segdepth.storage.locks import Lock, LockLostError, hold, holds_lock_in
from segdepth.storage.manifest import FETCH, KIND_OF_MARKER, MANIFEST_FILE, Manifest, read_manifest, record_file

_LOCK = ".segdepth.lease"
_STAGING = ".segdepth.new"
_COMMITTED = ".segdepth.complete"
_IGNORED_PREFIXES = (MANIFEST_FILE, PARTIAL_PREFIX, ".DS_Store", "Thumbs.db", "desktop.ini")

# Takes the stored settings and the time at which the work was written, and returns them in today's form.
Migration = Callable[[dict[str, Any], float], dict[str, Any]]


@dataclass(frozen=True, eq=False)
class RunDir:
    """An open output folder, from `open_run_dir`. Ask `file` for every path that is going to be written."""

    _root: Path
    _files: set[str]
    _lock: Lock
    _destination: Path
    _replaced: frozenset[str] = frozenset()
    _prefix: str = ""

    @property
    def path(self) -> Path:
        """Where the files are now: a staging folder, while they are to replace other work."""
        return self._root / self._prefix

    @property
    def destination(self) -> Path:
        """Where the files are in the end. Use it for names and messages."""
        return self._destination / self._prefix

    def inside(self, name: str) -> "RunDir":
        """Return a subfolder, whose files are recorded with this folder's."""
        return replace(self, _prefix=f"{self._prefix}{name}/")

    def file(self, name: str) -> Path:
        """Record `name` (relative, with /) in the manifest and return its path. Refuse a file that the user owns."""
        self._lock.confirm()
        if self._prefix + name not in self._files:
            if self._prefix + name not in self._replaced:
                _require_free(self.destination / name)
            self.adopt(name)
        return self.path / name

    def adopt(self, name: str) -> None:
        """Record in the manifest a file that a library has just written under a name of its own choosing."""
        record_file(self._root, self._prefix + name)
        self._files.add(self._prefix + name)

    def has(self, name: str) -> bool:
        """Return whether this or an earlier run of the same work wrote `name`."""
        return self._prefix + name in self._files and os.path.exists(self.path / name)  # noqa: PTH110 (any length)


@contextmanager
def open_run_dir(
    path: Path,
    command: str,
    settings: Mapping[str, Any],
    *,
    overwrite: bool = False,
    adds: bool = False,
    patience: float = 0,
    migrate: Migration | None = None,
) -> Iterator[RunDir]:
    """Lock a folder that is new, is empty, or holds the work of the same command with the same settings.

    Args:
        settings: As JSON, all that shapes the work (see `fingerprint`). One that is None counts as left out.
        overwrite: Allows writing beside other files, and replacing work of the same kind. That work stays in place
            until the block ends without an error, and the same call resumes an unfinished replacement.
        adds: The command adds to its earlier work in place, even with `overwrite`.
        patience: Seconds to wait for another process.
        migrate: Converts the settings that an earlier release stored.
    """
    wanted = _new_manifest(command, settings)
    if not (path / _COMMITTED).is_dir():
        _check(path, wanted, overwrite, migrate)  # before the lock, so that a refusal writes nothing
    with hold(path / _LOCK, patience) as lock:
        if lock is None:
            raise SegdepthError(f"Another segdepth is writing to {path}. Wait for it, or choose another {_out()}.")
        just_replaced = _swap(path)
        earlier = _check(path, wanted, overwrite, migrate)
        if earlier is None:
            resumable = False
        else:
            starts_anew = overwrite and not (adds or just_replaced or earlier.restarted)
            resumable = not starts_anew and not _conflict(earlier, wanted)

        if earlier and resumable:
            work = _work_in(path, replace(earlier, settings=wanted.settings))
        elif earlier and earlier.existing_files(path):
            work = _stage(path, earlier, wanted)
        else:
            work = _work_in(path, replace(wanted, restarted=overwrite and not adds))
        with work as (root, files):
            replaced = frozenset(earlier.files if earlier and root != path else ())
            yield RunDir(root, set(files), lock, path, replaced)
            lock.confirm()


def check_run_dir(path: Path, command: str, settings: Mapping[str, Any], *, overwrite: bool = False) -> None:
    """Refuse the folders that `open_run_dir` would refuse, and write nothing."""
    _check(path, _new_manifest(command, settings), overwrite, None)


def finish_replacement(path: Path) -> None:
    """Complete a swap that a kill has interrupted. Call it before reading an output folder."""
    if os.path.isdir(path / _COMMITTED):  # noqa: PTH112 (any length)
        with hold(path / _LOCK, patience=10) as lock:
            if lock:  # a live holder has done it by now
                _swap(path)


def require_apart(out: Path, inputs: Iterable[str | Path]) -> None:
    """Refuse an `out` that is or holds a folder that the command reads, since its files could be replaced."""
    for source in inputs:
        is_folder = os.path.isdir(source)  # noqa: PTH112 (any length)
        if is_folder and Path(source).resolve().is_relative_to(out.resolve()):
            raise SegdepthError(f"{source} is read from {_out(out)}, where it could be lost. Choose another {_out()}.")


def _new_manifest(command: str, settings: Mapping[str, Any]) -> Manifest:
    return Manifest(command, json.loads(json.dumps(settings)))  # as it is read back: with lists for tuples


def _out(path: Path | None = None) -> str:
    """Name the output folder in a message. Python's functions have different names for that argument."""
    if on_command_line():
        return argument("out", path)
    return str(path or "folder")


def _check(path: Path, wanted: Manifest, overwrite: bool, migrate: Migration | None) -> Manifest | None:
    """Refuse a folder that `wanted` may not be written to. Return its manifest, with migrated settings."""
    if path.exists() and not path.is_dir():
        raise SegdepthError(f"{_out(path)} is a file. Name a folder.")
    earlier = read_manifest(path)
    files = earlier.existing_files(path) if earlier else []
    if earlier is None or not files:
        _check_unrecorded(path, wanted, allow_others=overwrite or earlier is not None)
        return earlier

    if earlier.kind != wanted.kind:
        raise _other_kind(path, earlier.kind, wanted)
    if migrate:
        written = min((path / name).lstat().st_mtime for name in (MANIFEST_FILE, *files))
        earlier = replace(earlier, settings=migrate(earlier.settings, written))
    conflict = _conflict(earlier, wanted)
    if (conflict or overwrite) and (study := _owning_study(path)):
        raise _other_kind(path, f"a part of the study {study}", wanted)
    if conflict and not overwrite:
        raise SegdepthError(
            f"{_out(path)} holds {conflict}. Choose another {_out()}, "
            f"or pass {argument('overwrite', True)} to replace it."
        )
    return earlier


def _check_unrecorded(path: Path, wanted: Manifest, allow_others: bool) -> None:
    """Refuse a folder for files that no manifest lists: the user's, or an output that has lost its manifest."""
    markers = [name for name in KIND_OF_MARKER if (path / name).exists()]
    for name in markers:
        if KIND_OF_MARKER[name] != wanted.kind:
            raise _other_kind(path, KIND_OF_MARKER[name], wanted)
        if (path / name).is_file() and wanted.command != FETCH:  # it is written last, so refuse before the work
            _require_free(path / name)
    if path.is_dir() and not allow_others:
        other = next((entry for entry in path.iterdir() if not entry.name.startswith(_IGNORED_PREFIXES)), None)
        if other:
            raise SegdepthError(
                f"{_out(path)} already holds other files, such as {other.name}. "
                f"Choose a new folder, or pass {argument('overwrite', True)} to write beside them."
            )


def _owning_study(path: Path) -> Path | None:
    """Return the study that has a job of which `path` is the folder, unless this process is running its jobs."""
    path = path.resolve()
    for study in path.parents:
        record = study / "jobs" / f"{path.relative_to(study)}.json"
        if os.path.isfile(record) and not holds_lock_in(study / "jobs"):  # noqa: PTH113 (any length)
            return study
    return None


def _other_kind(path: Path, held: str, wanted: Manifest) -> SegdepthError:
    return SegdepthError(f"{_out(path)} holds {held}, which {wanted.kind} cannot replace. Choose another {_out()}.")


def _require_free(file: Path) -> None:
    if os.path.lexists(file):
        raise SegdepthError(
            f"{file} was not written by segdepth, or its folder has lost the hidden file {MANIFEST_FILE}, so it stays. "
            f"Move it, or choose another {_out()}."
        )


def _conflict(earlier: Manifest, wanted: Manifest) -> str:
    """Describe the earlier work if it is not the wanted one, and otherwise return an empty string."""
    if earlier.command != wanted.command:
        return f"the work of `segdepth {earlier.command}`"
    changes = "; ".join(differences(earlier.settings, wanted.settings))
    if not changes:
        return ""
    return "work with other settings: " + re.sub(r"( was| is now) None\b", r"\1 the default", changes)


@contextmanager
def _work_in(folder: Path, manifest: Manifest) -> Iterator[tuple[Path, list[str]]]:
    """Begin or resume work in `folder`. Yield it and the files recorded so far."""
    if manifest != read_manifest(folder):
        manifest.write(folder)
    _remove_partial_files(folder, manifest.files)
    try:
        yield folder, manifest.files
    except LockLostError:
        raise  # the folder is another process's now
    except BaseException:
        with suppress(OSError, SegdepthError):  # a full disk must not hide the error that ended the work
            _tidy_manifest(folder, finished=False)
        raise
    _tidy_manifest(folder, finished=True)


def _tidy_manifest(folder: Path, finished: bool) -> None:
    """Drop missing files from the manifest, so that a user's later file of such a name is never replaced."""
    if manifest := read_manifest(folder):
        tidy = replace(manifest, files=manifest.existing_files(folder), restarted=manifest.restarted and not finished)
        if tidy != manifest:
            tidy.write(folder)


def _remove_partial_files(folder: Path, files: list[str]) -> None:
    """Delete temporary files that killed writers left, only in the folders of recorded files: others may be in use."""
    root = folder.resolve()
    for parent in {folder, *((folder / name).parent for name in files)}:
        if os.path.isdir(parent) and parent.resolve().is_relative_to(root):  # noqa: PTH112 (any length)
            for leftover in parent.glob(f"{PARTIAL_PREFIX}*"):
                owner = next((each for each in leftover.parents if (each / MANIFEST_FILE).exists()), None)
                if leftover.is_file() and owner == folder:
                    leftover.unlink()


@contextmanager
def _stage(path: Path, earlier: Manifest, wanted: Manifest) -> Iterator[tuple[Path, list[str]]]:
    """Begin or resume a replacement in the staging folder, and swap it in if the block ends without an error."""
    staging = path / _STAGING
    begun = read_manifest(staging)
    if begun is None or _conflict(begun, wanted):
        shutil.rmtree(staging, ignore_errors=True)
        begun = wanted
    try:
        with _work_in(staging, begun) as work:
            yield work
    except LockLostError:
        raise  # the folder is another process's now
    except BaseException:
        with suppress(OSError):
            if all(entry.name == MANIFEST_FILE for entry in staging.iterdir()):  # there is nothing to resume
                shutil.rmtree(staging)
        raise
    staged = read_manifest(staging)
    assert staged is not None
    for name in set(staged.files) - set(earlier.files):
        _require_free(path / name)
    staging.rename(path / _COMMITTED)
    _swap(path)


def _swap(path: Path) -> bool:
    """Put a committed replacement in place of the old work, and return whether there was one.

    Marker files leave first and arrive last, so no reader takes a mix of old and new files for whole work.
    """
    source = path / _COMMITTED
    if not source.is_dir():
        return False
    if (source / MANIFEST_FILE).exists():
        for name in reversed(_files_in_order(path)):
            _remove_file(path, name)
        (source / MANIFEST_FILE).replace(path / MANIFEST_FILE)
    for name in _files_in_order(path):
        if os.path.lexists(source / name):
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (source / name).replace(path / name)
    shutil.rmtree(source)
    return True


def _files_in_order(folder: Path) -> list[str]:
    """Return the recorded files that lie inside `folder`, with the marker files last."""
    manifest, root = read_manifest(folder), folder.resolve()
    names = manifest.files if manifest else []
    inside = [name for name in names if "\0" not in name and (folder / name).parent.resolve().is_relative_to(root)]
    return sorted(inside, key=lambda name: Path(name).name in KIND_OF_MARKER)


def _remove_file(folder: Path, name: str) -> None:
    file = folder / name
    if os.path.isfile(file):  # noqa: PTH113 (any length)
        file.unlink()
    with suppress(OSError):  # it stops at the first folder that holds something else
        os.removedirs(file.parent)
