"""What `predict` is asked to do with each image or frame, and what it tells the terminal about cameras."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from segdepth.core.camera import Camera
from segdepth.core.errors import SegdepthError, argument
from segdepth.core.example import Example
from segdepth.core.limits import check_probabilities
from segdepth.core.prediction import Prediction
from segdepth.data.cameras import CameraChoice
from segdepth.inference.engine import Engine
from segdepth.inference.index import uses_camera
from segdepth.inference.known_depth import DEFAULT_NOISE, apply_known_depth, read_known_depth
from segdepth.storage.fingerprint import file_digest, json_digest
from segdepth.viz.notes import CAMERA_NOT_USED, COST_OF_NO_CAMERA

log = logging.getLogger(__name__)

_POINT_KINDS = {"points", "all_points"}


@dataclass(frozen=True)
class KnownDepthFiles:
    """Maps of measured depths.

    Attributes:
        files: By the id of their image or frame.
        unit: The metres of a stored 1.
        noise: A measurement's standard deviation, as a share of its depth.
    """

    files: Mapping[str, Path] = field(default_factory=dict)
    unit: float | None = None
    noise: float = DEFAULT_NOISE

    def read(self, id: str) -> Tensor | None:
        """Return an id's measurements as float32 (H, W) metres, if it has any."""
        return read_known_depth(self.files[id], self.unit) if id in self.files else None

    def apply(self, id: str, prediction: Prediction, known: Tensor | None) -> Prediction:
        """Correct an unbatched prediction with what `read` returned for its id."""
        if known is None:
            return prediction
        try:
            return apply_known_depth(prediction, known, self.noise)
        except SegdepthError as error:
            raise SegdepthError(f"{self.files[id]}: {error}") from error

    def describe(self, id: str) -> dict[str, Any]:
        """Return what an id's entry says of its measurements."""
        if id not in self.files:
            return {}
        return {"known_depth": {"source": str(self.files[id]), "unit": self.unit, "noise": self.noise}}

    def digest(self, ids: Collection[str]) -> str | None:
        """Return a hash of these ids' measurements, or None if they have none."""
        digests = {id: file_digest(self.files[id]) for id in ids if id in self.files}
        return json_digest([digests, self.unit, self.noise]) if digests else None


@dataclass(frozen=True)
class Job:
    """The settings of one run of `predict`.

    Attributes:
        extras: The kinds of file that are wanted besides the maps: overview, arrays, points, all_points, regions.
        every: Of a video, every so many frames get an image's files. None gives no frame any.
        bits: How many bits of a 16-bit image are used.
    """

    extras: frozenset[str] = frozenset({"overview"})
    cameras: CameraChoice = field(default_factory=CameraChoice)
    known_depth: KnownDepthFiles = field(default_factory=KnownDepthFiles)
    every: int | None = None
    bits: int | None = None

    def check_model(self, engine: Engine) -> None:
        """Refuse what the model cannot give for any image."""
        domain, calibration = engine.domain, engine.calibration
        if self.known_depth.files and not domain.has_depth:
            raise SegdepthError(f"{argument('known_depth')} needs a model that predicts depth. Leave it out.")
        if "regions" in self.extras and not domain.classes:
            raise SegdepthError(f"{argument('regions', True)} needs a model that predicts classes. Leave it out.")
        if not self.extras & _POINT_KINDS:
            return
        if not domain.has_depth:
            raise SegdepthError("Points need a model that predicts depth. Choose another, or do not ask for points.")
        if engine.depth_kind != "metric" and not self.known_depth.files:
            raise SegdepthError(
                f"Points need metres, and this model's depth is {engine.depth_kind}. "
                f"Give it a few measurements with {argument('known_depth')}."
            )
        if "points" in self.extras and not (calibration and calibration.depth_trust):
            raise SegdepthError(
                f"{argument('points', True)} keeps the trusted depths, and this model is not calibrated for that. "
                f"Run `segdepth calibrate`, or pass {argument('all_points', True)} in its place."
            )

    def example(self, engine: Engine, id: str, source: Path, image: Tensor, exif: Camera | None = None) -> Example:
        """Return a uint8 (H, W, 3) image with its camera. Refuse it if one of its files could not be written."""
        try:
            camera = self.cameras.for_image(image.shape[0], image.shape[1], exif)
        except SegdepthError as error:
            raise SegdepthError(f"{source}: {error}") from error
        if "arrays" in self.extras:
            check_probabilities(len(engine.domain.classes), image.shape[0], image.shape[1], source)
        if self.extras & _POINT_KINDS and camera is None:
            raise SegdepthError(
                f"Points need a camera, and none is known for {source}. "
                f"Give its file with {argument('camera')}, or its field of view, as in {argument('fov', 65)}."
            )
        return Example(id, image, camera=camera)

    def inputs(self, model: str, sha256: str, ids: Collection[str]) -> dict[str, Any]:
        """Return the keys of an entry that decide its maps, for a file's hash and its image's or frames' ids."""
        inputs = {
            "model": model,
            "sha256": sha256,
            "bits": self.bits,
            "camera_digest": json_digest(self.cameras.to_json()) if self.cameras.given else None,
            "known_depth_digest": self.known_depth.digest(ids),
        }
        return {key: value for key, value in inputs.items() if value is not None}


class CameraLog:
    """Tells the terminal of each camera once, or that none is known and what that costs."""

    def __init__(self, engine: Engine) -> None:
        self._has_depth, self._uses_camera = engine.domain.has_depth, uses_camera(engine)
        self._told: set[Camera | None] = set()

    def tell(self, id: str, camera: Camera | None) -> None:
        """Log the camera of the image or video `id`, unless an earlier one had the same."""
        if camera in self._told or not self._has_depth:
            return
        self._told.add(camera)
        if camera:
            unused = "" if self._uses_camera else f" {CAMERA_NOT_USED}"
            log.info("Camera of %s: %s.%s", id, camera.describe(), unused)
        elif self._uses_camera:
            remedy = f"Give {argument('camera')} or {argument('fov')}"
            log.warning("No camera is known for %s, so %s. %s.", id, COST_OF_NO_CAMERA, remedy)
