"""The options that an ONNX file is made with, and the metadata that records them."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from segdepth.core.calibration import describe_calibration
from segdepth.core.camera import Camera
from segdepth.data.cameras import CameraChoice
from segdepth.export.tracing import UNITS
from segdepth.inference.engine import Engine
from segdepth.storage.files import check_format
from segdepth.storage.fingerprint import json_digest

FORMAT = 1
_PRODUCER = "segdepth"


@dataclass(frozen=True)
class ExportOptions:
    """What a file is made for.

    Attributes:
        size: The height and width of every image, if only one size will come.
        probs: Whether the outputs with a class axis are wanted.
        camera: That of every image; None if it is unknown.
        precision: Of the networks' products: float32, float16 or int8.
    """

    size: tuple[int, int] | None = None
    probs: bool = False
    camera: Camera | None = None
    precision: str = "float32"


def export_digest(engine: Engine, options: ExportOptions) -> str:
    """Return a hash of everything that decides the file's outputs and their meaning."""
    parts: list[object] = [FORMAT, engine.describe()["digest"], options.size, options.probs]
    if options.camera or options.precision != "float32":  # files from before these options keep their digest
        parts += [CameraChoice(options.camera).to_json(), options.precision]
    return json_digest(parts, 20)


def uses_camera(engine: Engine) -> bool:
    """Return whether a camera changes the engine's answers."""
    if engine.calibration and engine.calibration.ignores_camera:
        return False
    return any(model.uses_camera for model in engine.models)


def describe_camera(engine: Engine, camera: Camera | None) -> str:
    """Return what a file assumes of the camera, in words."""
    if not uses_camera(engine):
        return f"{camera.describe() if camera else 'unknown'}; the model does not use it"
    if camera is None:
        return "unknown, so the depths are less certain"
    return f"{camera.describe()}; only images of that shape are taken"


def write_metadata(
    model: onnx.ModelProto, engine: Engine, options: ExportOptions, comparison: Mapping[str, Any] | None
) -> None:
    """Describe the engine in the model's metadata, as JSON values. Its name is left out, since it may be a path."""
    domain, about = engine.domain, engine.describe()
    calibration = engine.calibration and engine.calibration.for_camera(options.camera)
    content = {
        "format": FORMAT,
        "classes": domain.classes,
        "colours": domain.colours,
        "depth_range": domain.depth_range and [end if math.isfinite(end) else None for end in domain.depth_range],
        "depth_kind": engine.depth_kind if domain.has_depth else None,
        "units": {output.name: _unit(output.name, engine.depth_kind) for output in model.graph.output},
        "method": about["method"],
        "input": about["input"],
        "camera": options.camera and options.camera.to_json(),
        "camera_note": describe_camera(engine, options.camera),
        "calibration": calibration and calibration.model_dump(),
        "promises": describe_calibration(calibration) if calibration else {},
        "precision": options.precision,
        "comparison": comparison,
        "digest": export_digest(engine, options),
    }
    onnx.helper.set_model_props(model, {key: json.dumps(value, allow_nan=False) for key, value in content.items()})
    model.producer_name, model.producer_version = _PRODUCER, version("segdepth")
    model.doc_string = "Takes `image`, uint8 RGB (batch, height, width, 3). Each value in the metadata is JSON."


def _unit(output: str, depth_kind: str) -> str:
    return UNITS[output] if depth_kind == "metric" else UNITS[output].replace("metres", f"units of {depth_kind} depth")


def stored_digest(path: Path) -> str | None:
    """Return the `export_digest` of a file, or None if segdepth did not write it."""
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError:
        return None
    entries = {entry.key: entry.value for entry in model.metadata_props}
    if model.producer_name != _PRODUCER:
        return None
    if (found := entries.get("format", "")).isdecimal():
        check_format(int(found), FORMAT, path)
    return entries.get("digest", "").strip('"')
