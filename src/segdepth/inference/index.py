"""What a folder of predictions holds, and from which images and models."""

import hashlib
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from segdepth.core.errors import SegdepthError
from segdepth.core.files import check_format, read_json, write_json
from segdepth.core.output import OutputFolder
from segdepth.data.images import require_file
from segdepth.inference.naming import ENDINGS
from segdepth.inference.predictor import Predictor, calibration_of, describe

FORMAT = 1
INDEX_FILE = "predictions.json"
_SECONDS_BETWEEN_SAVES = 5


class Index:
    """predictions.json. An image is listed only while its files are whole."""

    def __init__(self, folder: OutputFolder, predictor: Predictor) -> None:
        self.folder, self.file = folder, folder.file(INDEX_FILE)
        content: dict[str, Any] = read_json(self.file) if self.file.exists() else {"format": FORMAT}
        check_format(content.get("format"), FORMAT, self.file)
        self.models, self.images = content.get("models", {}), content.get("images", {})
        tables = self.models, self.images
        if not all(
            isinstance(table, dict) and all(isinstance(row, dict) for row in table.values()) for table in tables
        ):
            raise SegdepthError(f"{self.file} is damaged. Delete it, and the images are predicted again.")
        about = describe(predictor)
        self.model = about.pop("digest")
        self.models[self.model] = about | {"classes": predictor.domain.classes}
        if calibration := calibration_of(predictor):
            self.models[self.model]["calibration"] = calibration.model_dump()
        self.saved = time.monotonic()

    def is_done(self, id: str, file: Path, kinds: list[str], overwrite: bool) -> bool:
        if id not in self.images or overwrite:
            return False
        if not self._is_current(id, file):
            other = "another model" if self.images[id].get("model") != self.model else "another image"
            raise SegdepthError(
                f"{self.folder.path} holds a prediction with the id {id!r} from {other}. "
                "Choose another --out, or pass --overwrite to replace it."
            )
        return all(self.folder.has(id + ENDINGS[kind]) for kind in kinds)

    def forget_outdated(self, images: Mapping[str, Path]) -> None:
        """Or the arrays of an earlier model could stay beside the pictures of this one."""
        outdated = [id for id, file in images.items() if id not in self.images or not self._is_current(id, file)]
        for id in outdated:
            self.images.pop(id, None)
        self.save()
        for name in (id + ending for id in outdated for ending in ENDINGS.values()):
            if self.folder.has(name):
                self.folder.file(name).unlink()

    def add(self, id: str, file: Path, digest: str, image: Tensor, found: dict[str, Any]) -> None:
        """`found` holds the image's `files`, and whatever else is to be listed for it."""
        found = found | {"files": self.images.get(id, {}).get("files", {}) | found["files"]}
        size = {"height": image.shape[0], "width": image.shape[1]}
        self.images[id] = {"source": str(file), "sha256": digest, "model": self.model, **size, **found}
        # The wait grows with the file, so that saving it stays a small share of the time.
        if time.monotonic() - self.saved > _SECONDS_BETWEEN_SAVES + len(self.images) / 1000:
            self.save()

    def save(self) -> None:
        used = {entry.get("model") for entry in self.images.values()}
        models = {digest: about for digest, about in self.models.items() if digest in used}
        write_json(self.file, {"format": FORMAT, "models": models, "images": self.images})
        self.saved = time.monotonic()

    def _is_current(self, id: str, file: Path) -> bool:
        entry = self.images[id]
        return entry.get("model") == self.model and entry.get("sha256") == file_digest(file)


def file_digest(file: Path) -> str:
    require_file(file)
    try:
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise SegdepthError(f"Cannot read {file}: {error.strerror}.") from error
