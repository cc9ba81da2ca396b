"""The hidden record in an output folder: which command wrote it, with which settings, and which files."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from segdepth.core.errors import SegdepthError
from segdepth.storage.files import check_format, read_text, write_text, writing

FORMAT = 1
MANIFEST_FILE = ".segdepth"
FETCH = "data fetch"

# Work is only ever replaced by work of the same kind.
_KIND_OF_COMMAND = {
    **dict.fromkeys(("train", "calibrate", "distill", "save"), "a model"),
    **dict.fromkeys(("evaluate", "score"), "a result"),
    "compare": "a comparison",
    "predict": "predictions",
    "select": "a selection",
    "study": "a study",
    FETCH: "a dataset",
    "data check": "a data check",
}
# What shows a folder's kind without a manifest. Readers take these files to mean that the work is complete.
KIND_OF_MARKER = {
    "model.json": "a model",
    "scores.json": "a result",
    "comparison.json": "a comparison",
    "predictions.json": "predictions",
    "jobs/models": "a study",
    "dataset.toml": "a dataset",
    "contact-sheet.png": "a data check",
}


@dataclass(frozen=True)
class Manifest:
    """Stored as JSON lines: a header, then each file's name, which is added before the file is written.

    Attributes:
        settings: As JSON, everything that shapes the work.
        files: Relative to the folder, with /, the oldest first.
        restarted: The work was begun with `overwrite` and is not finished, so `overwrite` resumes it.
    """

    command: str
    settings: dict[str, Any]
    files: list[str] = field(default_factory=list)
    restarted: bool = False

    @property
    def kind(self) -> str:
        """What the folder holds, such as "a model"."""
        return _KIND_OF_COMMAND.get(self.command, f"the output of {self.command}")

    def existing_files(self, folder: Path) -> list[str]:
        """Return the listed files that are there."""
        return [name for name in self.files if os.path.lexists(folder / name)]

    def write(self, folder: Path) -> None:
        """Write the whole manifest atomically."""
        header = {"format": FORMAT, "command": self.command, "settings": self.settings}
        if self.restarted:
            header["restarted"] = True
        write_text(folder / MANIFEST_FILE, "\n".join(json.dumps(line) for line in (header, *self.files)))


def read_manifest(folder: Path) -> Manifest | None:
    """Return the folder's manifest, or None if it has none."""
    file = folder / MANIFEST_FILE
    if not file.exists():
        return None
    lines = []
    for line in read_text(file).splitlines():
        with suppress(ValueError):  # a kill can tear a line, but then its file was never begun
            lines.append(json.loads(line))
    if not lines or not isinstance(lines[0], dict) or not isinstance(lines[0].get("settings"), dict):
        raise SegdepthError(f"{file} is damaged. Choose another folder, or delete that one.")
    header, *entries = lines
    check_format(header.get("format"), FORMAT, file)
    names: dict[str, None] = {}
    for entry in entries:
        if isinstance(entry, str):
            names[entry] = None
        elif isinstance(entry, list):  # names that were given up again
            for name in entry:
                names.pop(str(name), None)
    return Manifest(str(header.get("command")), header["settings"], list(names), header.get("restarted") is True)


def record_file(folder: Path, name: str) -> None:
    """Add a file's name to the folder's manifest."""
    with writing(folder / MANIFEST_FILE), (folder / MANIFEST_FILE).open("a", encoding="utf-8") as file:
        file.write("\n" + json.dumps(name))


def recorded_files(folder: Path) -> set[Path]:
    """Return the files that segdepth wrote in `folder`, unless they are a dataset. Nothing is locked or written."""
    try:
        manifest = read_manifest(folder)
    except (SegdepthError, OSError):
        return set()
    if manifest is None or manifest.command == FETCH:
        return set()
    return {folder / name for name in manifest.files}
