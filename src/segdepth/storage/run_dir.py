"""The folder behind `--out`: whose work it holds, and which of its files are ours to replace."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from segdepth.core.config import differences
from segdepth.core.errors import SegdepthError
from segdepth.storage.files import PARTIAL_PREFIX, check_format, read_text, write_text, writing

FORMAT = 1
FETCH = "data fetch"  # the one command whose folder is the input of others
# JSON lines: a header with the command and its settings, then the name of each file, added before it is written.
# A list of names gives those up again.
_LEDGER = ".segdepth"
_LOCK = ".segdepth.lock"
_IGNORED = {_LEDGER, _LOCK, ".DS_Store", "Thumbs.db", "desktop.ini"}


class RunDir:
    """Get one from `open_run_dir`. Ask `file` for every path that is going to be written."""

    def __init__(self, root: Path, files: set[str], prefix: str = "") -> None:
        self.path = root / prefix
        self._root, self._files, self._prefix = root, files, prefix

    def inside(self, name: str) -> "RunDir":
        """A subfolder, whose files are recorded with this one's."""
        return RunDir(self._root, self._files, f"{self._prefix}{name}/")

    def file(self, name: str) -> Path:
        """The path for `name` (relative, with /), recorded as ours. Refuses to hand out a user's own file."""
        path = self.path / name
        if self._prefix + name not in self._files:
            if os.path.lexists(path):
                raise SegdepthError(
                    f"{path} was not written by segdepth, so it stays. Move it or choose another --out."
                )
            self.adopt(name)
        return path

    def adopt(self, name: str) -> None:
        """Records a file as ours that a library has just made under a name of its own choosing."""
        _append(self._root, self._prefix + name)
        self._files.add(self._prefix + name)

    def has(self, name: str) -> bool:
        """Whether this or an earlier run of the same work wrote `name`."""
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
) -> Iterator[RunDir]:
    """Holds a folder that is new, empty, or has the work of the same command with the same (JSON) settings.

    `settings` follow the rule in `storage.fingerprint`, and one that is None counts as left out.
    With `overwrite`, any folder will do, and the files that segdepth wrote there before are removed first,
    unless they are this command's and it `adds` to its folder. It waits `patience` seconds for another process.
    """
    header = _header(command, settings)
    _require_usable(path, overwrite)
    path.mkdir(parents=True, exist_ok=True)
    with _locked(path, patience):
        earlier, files = _read_ledger(path)
        _require_replaceable(path, earlier, files, header, overwrite)
        if earlier:
            _remove_leftovers(path, files)
        if earlier is None or _conflict(earlier, header) or (overwrite and not adds):
            _remove(path, files)
            files = []
            write_text(path / _LEDGER, json.dumps(header))
        try:
            yield RunDir(path, set(files))
        finally:
            with suppress(OSError, SegdepthError):  # a full disk must not hide the error that ended the work
                _release_unused_names(path)


def check_run_dir(path: Path, command: str, settings: Mapping[str, Any], *, overwrite: bool = False) -> None:
    """Refuses the folders that `open_run_dir` would, and writes nothing."""
    _require_usable(path, overwrite)
    _require_replaceable(path, *_read_ledger(path), _header(command, settings), overwrite)


def require_apart(out: Path, inputs: Iterable[str | Path]) -> None:
    """Refuses an `out` that is or holds a folder that the command reads: --overwrite could remove its files."""
    for source in inputs:
        is_folder = os.path.isdir(source)  # noqa: PTH112 (any length)
        if is_folder and Path(source).resolve().is_relative_to(out.resolve()):
            raise SegdepthError(f"{source} is read from --out {out}, where it could be lost. Choose another --out.")


@contextmanager
def _locked(path: Path, patience: float) -> Iterator[None]:
    # The system drops this lock when its process dies, so a killed run is no obstacle.
    lock = FileLock(path / _LOCK, timeout=patience)
    try:
        lock.acquire()
    except Timeout:
        raise SegdepthError(f"Another segdepth is writing to {path}. Wait for it or choose another --out.") from None
    try:
        yield
    finally:
        lock.release()


def _header(command: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """As it will be read back: with lists for tuples."""
    return json.loads(json.dumps({"format": FORMAT, "command": command, "settings": settings}))


def _require_usable(path: Path, overwrite: bool) -> None:
    if path.exists() and not path.is_dir():
        raise SegdepthError(f"--out {path} is a file. Name a folder.")
    for entry in path.iterdir() if path.is_dir() and not overwrite and not (path / _LEDGER).exists() else ():
        if entry.name not in _IGNORED and not entry.name.startswith(PARTIAL_PREFIX):
            raise SegdepthError(
                f"--out {path} already holds other files, such as {entry.name}. "
                "Choose a new folder, or pass --overwrite to write beside them."
            )


def _require_replaceable(
    path: Path, earlier: Mapping[str, Any] | None, files: list[str], header: Mapping[str, Any], overwrite: bool
) -> None:
    if earlier is None or not (conflict := _conflict(earlier, header)):
        return
    if earlier.get("command") == FETCH != header["command"]:
        raise SegdepthError(f"--out {path} holds a dataset, which no result may replace. Choose another --out.")
    if not overwrite and any(os.path.lexists(path / name) for name in files):
        raise SegdepthError(f"--out {path} holds {conflict}. Choose another --out, or pass --overwrite to replace it.")


def _read_ledger(path: Path) -> tuple[dict[str, Any] | None, list[str]]:
    if not (path / _LEDGER).exists():
        return None, []
    entries = []
    for line in read_text(path / _LEDGER).splitlines():
        with suppress(ValueError):  # a kill can tear a line, but then its file was never begun
            entries.append(json.loads(line))
    if not entries or not isinstance(entries[0], dict) or not isinstance(entries[0].get("settings"), dict):
        raise SegdepthError(f"{path / _LEDGER} is damaged. Choose another --out, or delete that folder.")
    check_format(entries[0].get("format"), FORMAT, path / _LEDGER)
    files: dict[str, None] = {}
    for entry in entries[1:]:
        if isinstance(entry, str):
            files[entry] = None
        for name in entry if isinstance(entry, list) else ():
            files.pop(str(name), None)
    return entries[0], list(files)


def _release_unused_names(path: Path) -> None:
    """Or a file that the user later gives such a name would count as ours."""
    if unused := [name for name in _read_ledger(path)[1] if not os.path.lexists(path / name)]:
        _append(path, unused)


def _append(path: Path, entry: str | list[str]) -> None:
    with writing(path / _LEDGER), (path / _LEDGER).open("a", encoding="utf-8") as ledger:
        ledger.write("\n" + json.dumps(entry))


def _remove_leftovers(path: Path, files: list[str]) -> None:
    """Only beside our own files: in another subfolder, such as a study's jobs/, another process may be writing."""
    root = path.resolve()
    for folder in {path, *((path / name).parent for name in files)}:
        if os.path.isdir(folder) and folder.resolve().is_relative_to(root):  # noqa: PTH112 (any length)
            for leftover in folder.glob(f"{PARTIAL_PREFIX}*"):
                if leftover.is_file() and _nearest_claim(leftover) == path:
                    leftover.unlink()


def _nearest_claim(file: Path) -> Path | None:
    return next((folder for folder in file.parents if (folder / _LEDGER).exists()), None)


def _remove(path: Path, files: list[str]) -> None:
    """The newest first: after a kill, no model.json or scores.json stands for files that are gone."""
    root = path.resolve()
    for name in reversed(files):
        file = (path / name).parent.resolve() / Path(name).name
        if file.is_relative_to(root) and os.path.isfile(file):  # noqa: PTH113 (any length)
            file.unlink()
            with suppress(OSError):  # stops at the first folder that holds something else
                os.removedirs(file.parent)


def _conflict(earlier: Mapping[str, Any], header: Mapping[str, Any]) -> str:
    """What the folder holds, if that is not the work that `header` describes."""
    if earlier.get("command") != header["command"]:
        return f"the work of `segdepth {earlier.get('command')}`"
    changes = "; ".join(differences(earlier["settings"], header["settings"]))
    return changes and "work with other settings: " + re.sub(r"( was| is now) None\b", r"\1 the default", changes)
