"""predictions.json: what a folder of predictions holds, and from which images and models."""

import json
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, Field

from segdepth.core.config import Record, Settings, parse
from segdepth.core.errors import SegdepthError, argument
from segdepth.core.progress import track
from segdepth.inference.engine import Engine
from segdepth.inference.writers import ENDINGS, StagedFiles
from segdepth.storage.files import atomic, read_versioned_json
from segdepth.storage.fingerprint import file_digest
from segdepth.storage.run_dir import RunDir

FORMAT = 1
INDEX_FILE = "predictions.json"
_SECONDS_BETWEEN_COMMITS = 5
_INPUT_KEYS = ("model", "sha256", "bits")  # the keys of an entry that decide its maps


class _StoredIndex(Settings):
    """The part of predictions.json that is read back."""

    model_config = ConfigDict(extra="ignore")

    models: dict[str, Record] = Field(default_factory=dict)
    images: dict[str, Record] = Field(default_factory=dict)


class Index:
    """predictions.json, with one line for each image. An image is listed only while its files are whole."""

    def __init__(self, folder: RunDir, engine: Engine) -> None:
        self._folder, self._file = folder, folder.file(INDEX_FILE)
        stored = _read_index(self._file) if self._file.exists() else _StoredIndex()
        # As text, an entry takes a fifth of the memory, and saving the file is mere copying.
        self._entries = {id: (str(entry["model"]), json.dumps(entry)) for id, entry in stored.images.items()}
        self._staged: dict[str, tuple[dict[str, Any], StagedFiles]] = {}
        about: dict[str, Any] = {**engine.describe(), "classes": engine.domain.classes}
        if engine.calibration:
            about["calibration"] = engine.calibration.model_dump()
        self._model = about.pop("digest")
        self._models = stored.models | {self._model: about}
        self._last_commit = time.monotonic()

    def entry(self, id: str) -> dict[str, Any]:
        """Return an image's entry, which is empty if the image is not listed."""
        return json.loads(self._entries[id][1]) if id in self._entries else {}

    def find_done(
        self, images: Mapping[str, Path], kinds: Collection[str], bits: int | None, overwrite: bool
    ) -> set[str]:
        """Return the ids that need no work. Without `overwrite`, refuse one that came from another image or model.

        With `overwrite`, finished ids count only while others are outdated, so that a killed replacement resumes.
        """
        listed = [id for id in images if id in self._entries]
        done, any_outdated = set(), False
        for id in track(listed, "Comparing with earlier predictions") if listed else ():
            entry, digest = self.entry(id), _digest_if_readable(images[id])
            if entry["model"] != self._model or (digest and digest != entry.get("sha256")):
                any_outdated = True
                if not overwrite:
                    other = "image" if entry["model"] == self._model else "model or working size"
                    raise SegdepthError(
                        f"{self._folder.path} holds a prediction with the id {id!r} from another {other}. "
                        f"Choose another {argument('out')}, or pass {argument('overwrite', True)} to replace it."
                    )
            elif digest and entry.get("bits") == bits and all(self._has_file(id, entry, kind) for kind in kinds):
                done.add(id)
        return set() if overwrite and not any_outdated else done

    def add(self, id: str, entry: dict[str, Any], files: StagedFiles) -> None:
        """Queue an image's complete new files for the next commit. Earlier files of the same prediction stay."""
        entry, earlier = {"model": self._model, **entry}, self.entry(id)
        if all(entry.get(key) == earlier.get(key) for key in _INPUT_KEYS):
            entry["files"] = earlier["files"] | entry["files"]
        self._staged[id] = entry, files
        # The wait grows with the file, so that saving it stays a small share of the time.
        if time.monotonic() - self._last_commit > _SECONDS_BETWEEN_COMMITS + len(self._entries) / 10_000:
            self.commit()

    def commit(self) -> None:
        """Swap the queued files in and list them. A kill or a full disk never leaves a listed mix of old and new."""
        new = {id: (self._model, json.dumps(entry, allow_nan=False)) for id, (entry, _) in self._staged.items()}
        with atomic(self._file) as final:
            self._write(final, self._entries | new)  # first, since nothing old may go before all writing is done
            if not self._entries.keys().isdisjoint(new):
                with atomic(self._file) as interim:
                    self._write(interim, {id: entry for id, entry in self._entries.items() if id not in new})
            for id, (entry, files) in self._staged.items():
                files.swap_in()
                for kind, ending in ENDINGS.items():
                    if kind not in entry["files"] and self._folder.has(id + ending):
                        self._folder.file(id + ending).unlink()
        self._entries |= new
        self._staged.clear()
        self._last_commit = time.monotonic()

    def close(self) -> None:
        """Commit, and leave no temporary file behind if that fails."""
        try:
            self.commit()
        finally:
            for _, files in self._staged.values():
                files.discard()

    def _has_file(self, id: str, entry: Mapping[str, Any], kind: str) -> bool:
        return kind in entry["files"] and self._folder.has(id + ENDINGS[kind])

    def _write(self, path: Path, entries: Mapping[str, tuple[str, str]]) -> None:
        used = {model for model, _ in entries.values()}
        models = {digest: about for digest, about in self._models.items() if digest in used}
        with path.open("w", encoding="utf-8", newline="\n") as file:
            file.write(f'{{"format": {FORMAT},\n"models": {json.dumps(models, allow_nan=False)},\n"images": {{')
            separator = ""
            for id, (_, text) in entries.items():
                file.write(f"{separator}\n {json.dumps(id)}: {text}")
                separator = ","
            file.write("\n}}\n")


def _read_index(file: Path) -> _StoredIndex:
    content = read_versioned_json(file, FORMAT)
    damaged = SegdepthError(f"{file} is damaged. Delete it, and the images are predicted again.")
    try:
        stored = parse(_StoredIndex, content, file)
    except SegdepthError as error:
        raise damaged from error
    for entry in stored.images.values():
        if not isinstance(entry.get("model"), str) or not isinstance(entry.get("files"), dict):
            raise damaged
        if entry.get("unfamiliar") is False and entry.get("unfamiliarity") is None:
            entry["unfamiliar"] = None  # the first release wrote false where the model could not tell
    return stored


def _digest_if_readable(file: Path) -> str | None:
    """Return the file's SHA-256, or None if it cannot be read. That is reported when the image's turn comes."""
    try:
        return file_digest(file) if file.is_file() else None  # a pipe would block
    except OSError:
        return None
