"""predictions.json: what a folder of predictions holds, and from which images, videos and models."""

import json
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ConfigDict, Field

from segdepth.core.config import Record, Settings, parse
from segdepth.core.errors import SegdepthError
from segdepth.inference.engine import Engine
from segdepth.inference.writers import ENDINGS, MAP_KINDS, StagedFiles
from segdepth.storage.arrays import INDEX_FILE, INDEX_FORMAT
from segdepth.storage.files import atomic, read_versioned_json
from segdepth.storage.run_dir import RunDir

# The keys of an entry that decide its maps, with what a message calls them.
INPUTS = {
    "model": "model or working size",
    "sha256": "image or video",
    "camera_digest": "camera",
    "known_depth_digest": "set of known depths",
    "bits": "number of bits",
}


class _StoredIndex(Settings):
    """The part of predictions.json that is read back."""

    model_config = ConfigDict(extra="ignore")

    models: dict[str, Record] = Field(default_factory=dict)
    images: dict[str, Record] = Field(default_factory=dict)
    videos: dict[str, Record] = Field(default_factory=dict)


class _Line(NamedTuple):
    """An entry as text, which takes a fifth of the memory, and makes saving the file mere copying."""

    section: str
    model: str
    text: str

    @classmethod
    def of(cls, entry: Mapping[str, Any]) -> "_Line":
        return cls("videos" if "frames" in entry else "images", entry["model"], json.dumps(entry))


def changed_input(entry: Mapping[str, Any], inputs: Mapping[str, Any]) -> str | None:
    """Return the first key of `INPUTS` in which a stored entry differs from `inputs`."""
    for key in INPUTS:
        if key == "camera_digest" and "camera" not in entry:
            continue  # it is from the first release, whose models took no camera
        if entry.get(key) != inputs.get(key):
            return key
    return None


class Index:
    """predictions.json, with one line for each image and video. One is listed only while its files are whole.

    Args:
        save_every: Seconds between commits.

    Attributes:
        model: The digest of the engine's model.
    """

    def __init__(self, folder: RunDir, engine: Engine, save_every: float) -> None:
        self._folder, self._file, self._save_every = folder, folder.file(INDEX_FILE), save_every
        stored = _read_index(self._file) if self._file.exists() else _StoredIndex()
        self._entries = {id: _Line.of(entry) for id, entry in (stored.images | stored.videos).items()}
        self._staged: dict[str, tuple[dict[str, Any], StagedFiles]] = {}
        about: dict[str, Any] = {**engine.describe(), "classes": engine.domain.classes}
        if engine.domain.has_depth:
            about["uses_camera"] = uses_camera(engine)
        if engine.calibration:
            about["calibration"] = engine.calibration.model_dump()
        self.model: str = about.pop("digest")
        self._models = stored.models | {self.model: about}
        self._last_commit = time.monotonic()

    @property
    def interval(self) -> float:
        """Seconds between commits. They grow with the file, so that saving it stays a small share of the time."""
        return self._save_every * (1 + len(self._entries) / 50_000)

    def entry(self, id: str) -> dict[str, Any]:
        """Return an id's entry in predictions.json, or an empty dict if it has none."""
        return json.loads(self._entries[id].text) if id in self._entries else {}

    def ids_below(self, id: str) -> list[str]:
        """Return the ids in predictions.json that begin with `id` and a slash, as those of a video's frames do."""
        return [other for other in self._entries if other.startswith(f"{id}/")]

    def has_files(self, id: str, extras: Collection[str]) -> bool:
        """Return whether an id has an entry, all its maps, and the files of the kinds in `extras`."""
        listed = self.entry(id).get("files", {})
        wanted = {*extras, *(kind for kind in MAP_KINDS if kind in listed)}
        return bool(listed) and all(kind in listed and self._folder.has(id + ENDINGS[kind]) for kind in wanted)

    def add(self, id: str, entry: dict[str, Any], files: StagedFiles) -> None:
        """Queue an id's complete new files for the next commit. Earlier files of the same prediction stay."""
        earlier = self.entry(id)
        if earlier and not changed_input(earlier, entry):
            entry["files"] = earlier["files"] | entry["files"]
        self._staged[id] = entry, files
        if time.monotonic() - self._last_commit > self.interval:
            self.commit()

    def commit(self, removed: Collection[str] = ()) -> None:
        """Move the queued files into place, record them in predictions.json, and delete the `removed` ids.

        A kill or a full disk never leaves a listed mix of old and new.
        """
        new = {id: _Line.of(entry) for id, (entry, _) in self._staged.items()}
        gone = set(removed)
        entries = {id: line for id, line in self._entries.items() if id not in gone} | new
        with atomic(self._file) as final:
            self._write(final, entries)  # first, since nothing old may go before all writing is done
            if gone or not self._entries.keys().isdisjoint(new):
                with atomic(self._file) as interim:
                    self._write(interim, {id: line for id, line in entries.items() if id not in new})
            for id in gone:
                self._delete_files(id, keep=())
            for id, (entry, files) in self._staged.items():
                files.swap_in()
                self._delete_files(id, keep=entry["files"])
        self._entries = entries
        self._staged.clear()
        self._last_commit = time.monotonic()

    def close(self) -> None:
        """Commit, and leave no temporary file behind if that fails."""
        try:
            self.commit()
        finally:
            for _, files in self._staged.values():
                files.discard()

    def _delete_files(self, id: str, keep: Collection[str]) -> None:
        for kind, ending in ENDINGS.items():
            if kind not in keep and self._folder.has(id + ending):
                self._folder.file(id + ending).unlink()

    def _write(self, path: Path, entries: Mapping[str, _Line]) -> None:
        used = {line.model for line in entries.values()}
        models = {digest: about for digest, about in self._models.items() if digest in used}
        with path.open("w", encoding="utf-8", newline="\n") as file:
            file.write(f'{{"format": {INDEX_FORMAT},\n"models": {json.dumps(models, allow_nan=False)}')
            for section in ("videos", "images"):
                file.write(f',\n"{section}": {{')
                separator = ""
                for id, line in entries.items():
                    if line.section == section:
                        file.write(f"{separator}\n {json.dumps(id)}: {line.text}")
                        separator = ","
                file.write("\n}")
            file.write("}\n")


def uses_camera(engine: Engine) -> bool:
    """Return whether the engine's depth depends on the camera."""
    if engine.calibration and engine.calibration.ignores_camera:
        return False
    return any(model.uses_camera for model in engine.models)


def _read_index(file: Path) -> _StoredIndex:
    content = read_versioned_json(file, INDEX_FORMAT)
    damaged = SegdepthError(f"{file} is damaged. Delete it, and the images are predicted again.")
    try:
        stored = parse(_StoredIndex, content, file)
    except SegdepthError as error:
        raise damaged from error
    for entry in (stored.images | stored.videos).values():
        if not isinstance(entry.get("model"), str) or not isinstance(entry.get("files"), dict):
            raise damaged
        if entry.get("unfamiliar") is False and entry.get("unfamiliarity") is None:
            entry["unfamiliar"] = None  # the first release wrote false where the model could not tell
    if not all(isinstance(entry.get("frames"), int) for entry in stored.videos.values()):
        raise damaged
    return stored
