"""Writing predictions in threads, behind the network, and listing them in predictions.json."""

import errno
import math
from collections import deque
from collections.abc import Collection, Mapping
from concurrent.futures import Executor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from segdepth.core.calibration import relative_deviation
from segdepth.core.errors import SegdepthError
from segdepth.core.prediction import Prediction
from segdepth.inference.index import Index
from segdepth.inference.writers import ENDINGS, Output, StagedFiles, depth_unit
from segdepth.storage.run_dir import RunDir

# How far writing may lag behind the network.
MAX_IMAGES_BEHIND, _MAX_BYTES_BEHIND = 8, 2**28


class _Pending(NamedTuple):
    id: str
    entry: dict[str, Any]
    files: StagedFiles


class WriteQueue:
    """Has the `pool` write each id's files into the `folder`, and hands them to the `index` in order."""

    def __init__(self, folder: RunDir, index: Index, pool: Executor) -> None:
        self.folder, self.index, self.pool = folder, index, pool
        self._pending: deque[_Pending] = deque()

    def add(self, id: str, entry: Mapping[str, Any], outputs: Mapping[str, Output]) -> None:
        """Start writing an id's files, given by kind, and wait if too many others are still being written."""
        paths = {kind: self.folder.file(id + ENDINGS[kind]) for kind in outputs}
        check_name_length(max(paths.values(), key=lambda path: len(path.name)), entry["source"])
        listed = {kind: {"file": id + ENDINGS[kind], **output.metadata} for kind, output in outputs.items()}
        files = StagedFiles({paths[kind]: output for kind, output in outputs.items()}, self.pool)
        self._pending.append(_Pending(id, {**entry, "files": listed}, files))
        while self._pending and (self._is_too_far_behind() or self._pending[0].files.is_done()):
            self._finish_oldest()

    def flush(self, removed: Collection[str] = ()) -> None:
        """Wait until everything is written and listed. The `removed` ids are deleted in the same commit."""
        while self._pending:
            self._finish_oldest()
        self.index.commit(removed)

    def close(self) -> None:
        """Keep what can be written, also after Ctrl-C, and leave no temporary file behind."""
        try:
            while self._pending:
                self._finish_oldest()
        finally:
            for pending in self._pending:
                pending.files.discard()

    def _is_too_far_behind(self) -> bool:
        held = sum(pending.files.size for pending in self._pending)
        return len(self._pending) > MAX_IMAGES_BEHIND or held > _MAX_BYTES_BEHIND

    def _finish_oldest(self) -> None:
        """Hand the oldest id to the index once it is written. An error, such as a full disk, ends the run."""
        self._pending[0].files.wait()
        self.index.add(*self._pending.popleft())


def check_name_length(path: Path, source: object) -> None:
    """Refuse a `source` whose result would get a `path` that the file system cannot hold."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            path.lstat()
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:
            raise
        raise SegdepthError(f"The results of {source} would have too long a name. Rename it.") from error


def describe_view(prediction: Prediction) -> dict[str, Any]:
    """Return the size and the camera of an unbatched prediction, for its entry."""
    assert prediction.image is not None
    height, width, _ = prediction.image.shape
    return {"height": height, "width": width, "camera": prediction.camera and prediction.camera.to_json()}


def summarise(prediction: Prediction) -> dict[str, Any]:
    """Return an unbatched prediction's out-of-distribution flag and score, mean uncertainties and trusted shares."""
    summary: dict[str, Any] = {}
    if prediction.calibration:  # both are null if it had too few frames for an alarm
        score = math.nan if prediction.unfamiliarity is None else float(prediction.unfamiliarity)
        summary["unfamiliar"] = None if math.isnan(score) else bool(prediction.unfamiliar)
        summary["unfamiliarity"] = round(score, 4) if math.isfinite(score) else None
    if prediction.entropy is not None:
        summary["mean_entropy"] = _mean(prediction.entropy)
    if prediction.depth is not None:
        summary["depth_unit"] = depth_unit(prediction)
        summary["mean_depth"] = _mean(prediction.depth)
        if prediction.depth_var is not None:
            summary["mean_depth_std"] = _mean(prediction.depth_var.sqrt())
            summary["mean_relative_depth_std"] = _mean(relative_deviation(prediction.depth, prediction.depth_var))
    for name, mask in (("labels", prediction.labels_trusted), ("depth", prediction.depth_trusted)):
        if mask is not None:
            summary[f"{name}_trusted_share"] = round(int(mask.count_nonzero()) / mask.numel(), 6)
    return summary


def _mean(values: Tensor) -> float | None:
    """Return the mean to five significant digits, or None if it is not finite."""
    mean = float(values.mean())
    return float(f"{mean:.5g}") if math.isfinite(mean) else None
