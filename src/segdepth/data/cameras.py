"""Where an image's camera comes from: the user's choice, a dataset's files, or its layout."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from segdepth.core.camera import Camera, check_fov
from segdepth.core.errors import SegdepthError

CameraLike = Camera | str | os.PathLike[str] | np.ndarray | Tensor | list[Any] | tuple[Any, ...]


class CameraSource(Protocol):
    """The camera of a dataset's frame, before the size of its image is known."""

    def for_image(self, height: int, width: int, /) -> Camera | None:
        """Return the camera for an image of that size, or None if it is unknown."""

    def to_json(self) -> Any:
        """Return all that decides the camera, for fingerprints. It stays the same when files are moved."""


def as_camera(camera: CameraLike) -> Camera:
    """Return a `Camera`, from one, from the path of a camera file, or from a 3×3 matrix."""
    if isinstance(camera, Camera):
        return camera
    if isinstance(camera, str | os.PathLike):
        return Camera.read(camera)
    if not isinstance(camera, np.ndarray | Tensor | list | tuple):
        raise SegdepthError(
            f"The camera is a {type(camera).__name__}. Give a segdepth.Camera, a camera file's path or a 3×3 matrix."
        )
    return Camera.from_matrix(camera)


@dataclass(frozen=True, init=False)
class CameraChoice:
    """A camera or a horizontal field of view in degrees, or neither. The camera wins if both are given."""

    camera: Camera | None
    fov: float | None

    def __init__(self, camera: CameraLike | None = None, fov: float | None = None) -> None:
        vars(self).update(
            camera=None if camera is None else as_camera(camera), fov=None if fov is None else check_fov(fov)
        )

    @property
    def given(self) -> bool:
        return self.camera is not None or self.fov is not None

    def for_image(self, height: int, width: int, fallback: Camera | None = None) -> Camera | None:
        """Return the camera for an image of that size. `fallback` is the dataset's camera, or the photo's own."""
        if self.camera is None and self.fov is not None:
            return Camera.from_fov(self.fov, width=width, height=height)
        camera = self.camera or fallback
        return camera and camera.for_image(height, width)

    def to_json(self) -> dict[str, Any]:
        """Return the numbers that were chosen, for fingerprints: {} if none were."""
        if self.camera is not None:
            return {key: value for key, value in self.camera.to_json().items() if key != "source"}
        return {} if self.fov is None else {"fov": self.fov}


@dataclass(frozen=True)
class FrameCameraFile:
    """The camera file of one frame, which is read with the frame."""

    path: Path

    def for_image(self, height: int, width: int) -> Camera:
        return Camera.read(self.path).for_image(height, width)

    def to_json(self) -> dict[str, Any]:
        return CameraChoice(self.path).to_json()


@dataclass(frozen=True)
class PublishedCamera:
    """The camera of a public dataset. It is unknown for a copy that was cropped to another shape."""

    camera: Camera

    def for_image(self, height: int, width: int) -> Camera | None:
        return self.camera.for_image(height, width) if self.camera.fits(height, width) else None

    def to_json(self) -> dict[str, Any]:
        return CameraChoice(self.camera).to_json()
