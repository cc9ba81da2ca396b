"""`segdepth.export_onnx`."""

import logging
import os
from importlib import import_module
from pathlib import Path

from segdepth.calibration.calibrate import find_frames
from segdepth.core.camera import Camera
from segdepth.core.errors import SegdepthError, argument, on_command_line
from segdepth.data.cameras import CameraChoice, CameraLike
from segdepth.data.dataset import Split
from segdepth.data.layouts import Data, open_dataset
from segdepth.inference.engine import Engine
from segdepth.inference.predictor import Predictor
from segdepth.models.ensemble import join

log = logging.getLogger(__name__)

_PACKAGES = ("onnx", "onnxruntime", "onnxscript")
_USUAL_SIZE = (480, 640)  # gives a field of view its shape


def export_onnx(
    predictor: Predictor,
    file: str | os.PathLike[str],
    *,
    size: tuple[int, int] | None = None,
    camera: CameraLike | None = None,
    fov: float | None = None,
    probs: bool = False,
    precision: str = "float32",
    data: Data | None = None,
    split: str | None = None,
    overwrite: bool = False,
) -> bool:
    """Write a predictor as one ONNX file, from the uint8 image to the fused, calibrated outputs.

    The file is written only if it agrees with PyTorch. The predictor may be on any device, and is left as it was.

    Args:
        size: Fixes the image's (height, width), and the batch at 1. Default: any size and batch.
        camera: A `Camera`, or a camera file. It is fixed in the file, which then takes only images of its shape.
            Default: the file answers as for an unknown camera.
        fov: In place of `camera`, the horizontal field of view in degrees, for images of `size` or else of 4:3.
        probs: Adds the outputs with a class axis, `probs` and `class_sets`.
        precision: float32, or float16 or int8, which change the answers and need `data`.
        data, split: Held-out frames with ground truth, as for `calibrate`. A float16 or int8 file is compared with
            PyTorch on them, and is written only if its calibration holds as well.
        overwrite: Replace an earlier export. A file that segdepth did not write is never replaced.

    Returns:
        False if `file` held this very export already, and otherwise True.
    """
    if not isinstance(predictor, Predictor):
        raise SegdepthError(
            f"export_onnx takes a predictor, and got a {type(predictor).__name__}. "
            "Make one with segdepth.load(name) or segdepth.wrap(model)."
        )
    match size:
        case None:
            pass
        case (int(height), int(width)) if height > 0 and width > 0:
            size = height, width
        case _:
            raise SegdepthError(f"size={size!r} is no size. Give the height and the width in pixels, as in (480, 640).")
    for package in _PACKAGES:
        try:
            import_module(package)
        except ImportError as error:
            raise SegdepthError(f"Export needs {package} ({error}). Run: pip install {' '.join(_PACKAGES)}") from error

    from segdepth.export.export import export_engine
    from segdepth.export.metadata import ExportOptions, describe_camera

    engine = predictor.engine
    options = ExportOptions(size, bool(probs), _camera(CameraChoice(camera, fov), size), precision)
    written = export_engine(engine, Path(file), options, _frames(engine, precision, data, split), overwrite)
    if written and engine.domain.has_depth:
        log.info("Camera: %s", describe_camera(engine, options.camera))
    return written


def _camera(choice: CameraChoice, size: tuple[int, int] | None) -> Camera | None:
    """Return the camera to fix in the exported file, or None if none was given."""
    if size or choice.camera is None:
        return choice.for_image(*size or _USUAL_SIZE)
    if not choice.camera.size_known:
        example = argument("size", "480x640" if on_command_line() else _USUAL_SIZE)
        raise SegdepthError(f"The camera has no image size. Give that of its images, as in {example}.")
    return choice.camera


def _frames(engine: Engine, precision: str, data: Data | None, split: str | None) -> Split | None:
    """Return the frames that a file of lower precision is compared on, or None for float32."""
    given = argument("precision", precision)
    if precision == "float32":
        if data is not None or split is not None:
            raise SegdepthError(
                f"{argument('data')} and {argument('split')} serve to check a file of lower precision. "
                f"Leave them out, or add {argument('precision', 'int8')}."
            )
        return None
    if precision not in ("float16", "int8"):
        raise SegdepthError(f"{given} is unknown. Choose float32, float16 or int8.")
    if data is None:
        raise SegdepthError(
            f"{given} changes the answers, so the file must be checked on frames with ground truth that the model was "
            f"not trained on. Give a few dozen with {argument('data')}."
        )
    model = engine.models[0] if len(engine.models) == 1 else join(engine.models)
    held, _ = find_frames(model, open_dataset(data, domain=model.domain), split)
    return held.frames
