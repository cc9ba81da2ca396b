"""Point clouds from a prediction, and their PLY files."""

import json
import math
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from segdepth.core.camera import Camera
from segdepth.core.errors import SegdepthError, argument, command
from segdepth.core.prediction import Prediction
from segdepth.storage.files import atomic, writing

FORMAT = 1

_PLY_START = "ply\nformat binary_little_endian 1.0\ncomment segdepth format"
_PLY_TYPES = {"float32": "float", "int32": "int", "uint8": "uchar"}
_STEEP = math.tan(math.radians(78))  # a surface that is turned further from the camera may be a blurred edge
_LEAST_STEP = 0.06  # as a share of the depth; a sensor's noise is as steep as an edge, but smaller
_BASELINE, _SHORTEST_BASELINE = 0.08, 12  # as a share of the image's side, and in pixels: wider than such a blur


@dataclass(frozen=True, eq=False, repr=False)
class PointCloud:
    """N points in the order of their pixels, row by row. All tensors are on the CPU; an absent map's is None.

    Attributes:
        xyz: float32 (N, 3), metres from the camera: x to the right, y down and z forward.
        colours: uint8 (N, 3), RGB.
        labels: int32 (N,), indices into `classes`.
        entropy: float32 (N,), nats.
        labels_trusted: bool (N,).
        depth_std: float32 (N,), metres: the standard deviation of z.
        mask: bool (H, W): the pixels that gave a point. Any other map of the prediction can be indexed with it.
        classes: The class names.
    """

    xyz: Tensor
    colours: Tensor
    labels: Tensor | None
    entropy: Tensor | None
    labels_trusted: Tensor | None
    depth_std: Tensor | None
    mask: Tensor
    classes: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.xyz)

    def __repr__(self) -> str:
        return f"PointCloud({len(self):,} points of {self.mask.numel():,} pixels)"

    def save(self, file: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a binary PLY file.

        Args:
            overwrite: Also replace a file that is not one of segdepth's point clouds.
        """
        path = Path(file)
        if path.suffix.lower() != ".ply":
            raise SegdepthError(f"Points are saved as PLY, so the name {path.name!r} must end in .ply.")
        if not overwrite:
            require_replaceable(path, _PLY_START)
        columns = self._columns()
        types = [(name, values.dtype.newbyteorder("<")) for name, values in columns.items()]
        header = [
            f"{_PLY_START} {FORMAT}",
            "comment metres; x right, y down, z forward",
            # JSON keeps a name on one line and in ASCII. Some readers refuse long lines.
            *(f"comment class {index} {json.dumps(name[:80])}" for index, name in enumerate(self.classes)),
            f"element vertex {len(self)}",
            *(f"property {_PLY_TYPES[dtype.name]} {name}" for name, dtype in types),
            "end_header\n",
        ]
        with atomic(path) as temporary, temporary.open("wb") as out:
            out.write("\n".join(header).encode())
            out.write(np.rec.fromarrays(list(columns.values()), dtype=types).tobytes())

    def _columns(self) -> dict[str, np.ndarray]:
        """Return the vertex properties of the PLY file by name."""
        columns = {
            **dict(zip("xyz", self.xyz.T, strict=True)),
            **dict(zip(("red", "green", "blue"), self.colours.T, strict=True)),
            # CloudCompare loads the properties whose names begin so.
            "scalar_class": self.labels,
            "scalar_entropy": self.entropy,
            "scalar_depth_std": self.depth_std,
            "scalar_class_trusted": None if self.labels_trusted is None else self.labels_trusted.to(torch.uint8),
        }
        return {name: values.numpy() for name, values in columns.items() if values is not None}


def require_replaceable(path: Path, start: str) -> None:
    """Refuse to replace a file that has content, unless it begins with `start` as segdepth's own do."""
    if path.is_file():
        with writing(path), path.open("rb") as file:
            found = file.read(len(start))
        if found and found != start.encode():
            raise SegdepthError(f"{path} was not written by segdepth. Choose another name, or pass overwrite=True.")


def point_cloud(prediction: Prediction, trusted: bool) -> PointCloud:
    """Back-project one image's depth to a point cloud. This implements `Prediction.points`."""
    depth, image, domain = prediction.depth, prediction.image, prediction.domain
    if depth is None:
        raise SegdepthError("Points need a model that predicts depth, and this one does not.")
    if image is None or domain is None or depth.ndim != 2:
        raise SegdepthError("points takes a predictor's result for one image. For a batch, use prediction[i].points.")
    if prediction.depth_kind != "metric":
        raise SegdepthError(
            f"Points need metres, and this model predicts {prediction.depth_kind} depth. "
            f"A few measured depths in {argument('known_depth')} give it its metres."
        )
    if (camera := prediction.camera) is None:
        raise SegdepthError(
            'Points need the camera. Predict with camera="camera.yaml" or camera=segdepth.Camera(...), '
            "or with its horizontal field of view in degrees, as in fov=63."
        )
    if not trusted:
        mask = torch.ones_like(depth, dtype=torch.bool)
    elif prediction.depth_trusted is None:
        raise SegdepthError(
            f"The model is not calibrated, so it cannot say which depths to trust. Run {command('calibrate')}, "
            "or keep every pixel with points(trusted=False)."
        )
    else:
        mask = prediction.depth_trusted & (depth > 0) & ~_flying(depth, camera)
    mask = mask.cpu()

    def kept(values: Tensor | None) -> Tensor | None:
        return None if values is None else values.cpu()[mask]

    rows, columns = mask.nonzero().T
    z = depth.cpu()[mask]
    return PointCloud(
        xyz=torch.stack([(columns - camera.cx) / camera.fx * z, (rows - camera.cy) / camera.fy * z, z], 1),
        colours=image.cpu()[mask],
        labels=kept(None if prediction.labels is None else prediction.labels.int()),
        entropy=kept(prediction.entropy),
        labels_trusted=kept(prediction.labels_trusted),
        depth_std=kept(None if prediction.depth_var is None else prediction.depth_var.sqrt()),
        mask=mask,
        classes=domain.classes,
    )


def _flying(depth: Tensor, camera: Camera) -> Tensor:
    """Return the pixels, bool (H, W), that a blurred depth edge leaves in the air between two surfaces."""
    baseline = max(round(_BASELINE * math.sqrt(depth.numel())), _SHORTEST_BASELINE)
    inverse = 1 / depth
    return _on_ramp(inverse, camera.fy, baseline) | _on_ramp(inverse.T, camera.fx, baseline).T


def _on_ramp(inverse: Tensor, focal: float, baseline: int) -> Tensor:
    """Return where inverse depth (H, W) is steep both above and below a pixel, but does not go on so.

    Inverse depth is linear on a plane. So a distant road, which is as steep as an edge, keeps its slope on one side.
    """
    rows = torch.arange(len(inverse), device=inverse.device)

    def slope(offset: int) -> Tensor:
        return (inverse[(rows + offset).clamp(0, len(rows) - 1)] - inverse) / offset

    above, below = slope(-1), slope(1)
    steep = torch.minimum(above.abs(), below.abs()) * focal > _STEEP * inverse
    local, near = (above + below) / 2, baseline // 3
    at_edge = torch.maximum(slope(near).abs(), slope(-near).abs()) * near > _LEAST_STEP * inverse

    def goes_on(offset: int) -> Tensor:
        return (slope(offset) / local - 1).abs() < 0.35

    flat = (goes_on(baseline) & goes_on(near)) | (goes_on(-baseline) & goes_on(-near))
    return steep & at_edge & ~flat
