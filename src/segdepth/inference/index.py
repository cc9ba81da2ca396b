"""What a folder of predictions holds, and from which images and models."""

import json
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, Field

from segdepth.core.config import Record, Settings, parse
from segdepth.core.errors import SegdepthError
from segdepth.core.progress import track
from segdepth.inference.predictor import Predictor, calibration_of, describe
from segdepth.inference.sources import ENDINGS
from segdepth.storage.files import atomic, read_versioned_json
from segdepth.storage.fingerprint import file_digest
from segdepth.storage.run_dir import RunDir

FORMAT = 1
INDEX_FILE = "predictions.json"
_SECONDS_BETWEEN_SAVES = 5


class _Tables(Settings):
    """What must hold for the file to be written again."""

    model_config = ConfigDict(extra="ignore")

    models: dict[str, Record] = Field(default_factory=dict)
    images: dict[str, Record] = Field(default_factory=dict)


class Index:
    """predictions.json, with one line for each image. An image is listed only while its files are whole."""

    def __init__(self, folder: RunDir, predictor: Predictor) -> None:
        self.folder, self.file = folder, folder.file(INDEX_FILE)
        self.models, images = _read_tables(self.file) if self.file.exists() else ({}, {})
        # As text, an entry takes a fifth of the memory, and saving the file is mere copying.
        self._entries = {id: json.dumps(entry) for id, entry in images.items()}
        self._model_of = {id: entry["model"] for id, entry in images.items()}
        about = describe(predictor)
        self.model = about.pop("digest")
        self.models[self.model] = about | {"classes": predictor.domain.classes}
        if calibration := calibration_of(predictor):
            self.models[self.model]["calibration"] = calibration.model_dump()
        self.saved = time.monotonic()

    def entry(self, id: str) -> dict[str, Any]:
        """Empty for an image that is not listed."""
        return json.loads(self._entries.get(id, "{}"))

    def review(
        self, images: Mapping[str, Path], kinds: Collection[str], overwrite: bool
    ) -> tuple[dict[str, Path], list[str]]:
        """The images that are to be predicted, and the ids among them whose files, if any, are outdated."""
        listed = [id for id in images if id in self._entries]
        current, done = set(), set()
        for id in track(listed, "Comparing with earlier predictions") if listed else ():
            digest = _readable_digest(images[id])
            if not (other := self._difference(id, digest)):
                current.add(id)
                if digest and not overwrite and self._has_files(id, kinds):
                    done.add(id)
            elif not overwrite:
                raise SegdepthError(
                    f"{self.folder.path} holds a prediction with the id {id!r} from another {other}. "
                    "Choose another --out, or pass --overwrite to replace it."
                )
        return {id: file for id, file in images.items() if id not in done}, [id for id in images if id not in current]

    def forget(self, ids: Collection[str]) -> None:
        """Removes their files too, or the arrays of an earlier model could stay beside the pictures of this one."""
        for id in ids:
            self._entries.pop(id, None)
        self.save()
        for name in filter(self.folder.has, (id + ending for id in ids for ending in ENDINGS.values())):
            self.folder.file(name).unlink()

    def add(self, id: str, entry: dict[str, Any]) -> None:
        """The `files` of the entry join those that are listed for the image already."""
        files = self.entry(id).get("files", {}) | entry["files"]
        self._model_of[id], self._entries[id] = self.model, json.dumps(entry | {"files": files}, allow_nan=False)
        # The wait grows with the file, so that saving it stays a small share of the time.
        if time.monotonic() - self.saved > _SECONDS_BETWEEN_SAVES + len(self._entries) / 10_000:
            self.save()

    def save(self) -> None:
        used = {self._model_of[id] for id in self._entries}
        models = {digest: about for digest, about in self.models.items() if digest in used}
        with atomic(self.file) as temporary, temporary.open("w", encoding="utf-8", newline="\n") as file:
            file.write(f'{{"format": {FORMAT},\n"models": {json.dumps(models, allow_nan=False)},\n"images": {{')
            for number, (id, entry) in enumerate(self._entries.items()):
                file.write(f"{',' * bool(number)}\n {json.dumps(id)}: {entry}")
            file.write("\n}}\n")
        self.saved = time.monotonic()

    def _difference(self, id: str, digest: str | None) -> str | None:
        if self._model_of[id] != self.model:
            return "model"
        return "image" if digest and digest != self.entry(id).get("sha256") else None

    def _has_files(self, id: str, kinds: Collection[str]) -> bool:
        listed = self.entry(id)["files"]
        return all(kind in listed and self.folder.has(id + ENDINGS[kind]) for kind in kinds)


def _read_tables(file: Path) -> tuple[dict[str, dict[str, Any]], dict[str, dict[str, Any]]]:
    content = read_versioned_json(file, FORMAT)
    damaged = SegdepthError(f"{file} is damaged. Delete it, and the images are predicted again.")
    try:
        tables = parse(_Tables, content, file)
    except SegdepthError as error:
        raise damaged from error
    if not all(isinstance(e.get("model"), str) and isinstance(e.get("files"), dict) for e in tables.images.values()):
        raise damaged
    return tables.models, tables.images


def _readable_digest(file: Path) -> str | None:
    """None if it cannot be read. That is reported when its turn comes, and its earlier prediction stays."""
    try:
        return file_digest(file) if file.is_file() else None  # a pipe would block
    except OSError:
        return None
