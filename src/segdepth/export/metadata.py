"""The metadata of an ONNX file."""

import json
import math
from importlib.metadata import version
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from segdepth.core.calibration import describe_calibration
from segdepth.export.tracing import UNITS
from segdepth.inference.engine import Engine
from segdepth.storage.files import check_format
from segdepth.storage.fingerprint import json_digest

FORMAT = 1
_PRODUCER = "segdepth"


def export_digest(engine: Engine, size: tuple[int, int] | None, probs: bool) -> str:
    """Return a hash of everything that decides the file's outputs and their meaning."""
    return json_digest([FORMAT, engine.describe()["digest"], size, probs], 20)


def write_metadata(model: onnx.ModelProto, engine: Engine, digest: str) -> None:
    """Describe the engine in the model's metadata, as JSON values. Its name is left out, since it may be a path."""
    domain, calibration, about = engine.domain, engine.calibration, engine.describe()
    content = {
        "format": FORMAT,
        "classes": domain.classes,
        "colours": domain.colours,
        "depth_range": domain.depth_range and [end if math.isfinite(end) else None for end in domain.depth_range],
        "units": {output.name: UNITS[output.name] for output in model.graph.output},
        "method": about["method"],
        "input": about["input"],
        "calibration": calibration and calibration.model_dump(),
        "promises": describe_calibration(calibration) if calibration else {},
        "digest": digest,
    }
    onnx.helper.set_model_props(model, {key: json.dumps(value, allow_nan=False) for key, value in content.items()})
    model.producer_name, model.producer_version = _PRODUCER, version("segdepth")
    model.doc_string = "Takes `image`, uint8 RGB (batch, height, width, 3). Each value in the metadata is JSON."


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
