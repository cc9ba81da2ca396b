"""What an ONNX file says about itself."""

import json
import math
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from segdepth.core.calibration import Calibration, ConformalThreshold, TrustThreshold
from segdepth.export.outputs import UNITS, ExportedGraph
from segdepth.inference.predictor import Predictor, describe
from segdepth.storage.files import check_format
from segdepth.storage.fingerprint import json_digest

FORMAT = 1
_PRODUCER = "segdepth"


def export_digest(predictor: Predictor, graph: ExportedGraph) -> str:
    """Changes with anything that changes the file's outputs or their meaning."""
    return json_digest([FORMAT, describe(predictor)["digest"], graph.fixed, graph.probs], 20)


def write_metadata(model: onnx.ModelProto, predictor: Predictor, graph: ExportedGraph) -> None:
    """Every value is JSON. The model's name is left out, since it may be a path."""
    calibration = graph.calibration
    content = {
        "format": FORMAT,
        **_domain(predictor),
        "units": {output.name: UNITS[output.name] for output in model.graph.output},
        "method": describe(predictor)["method"],
        "calibration": calibration and calibration.model_dump(),
        "promises": dict(_promises(calibration)) if calibration else {},
        "digest": export_digest(predictor, graph),
    }
    onnx.helper.set_model_props(model, {key: json.dumps(value, allow_nan=False) for key, value in content.items()})
    model.producer_name, model.producer_version = _PRODUCER, version("segdepth")
    model.doc_string = "Takes `image`, uint8 RGB (batch, height, width, 3). Each value in the metadata is JSON."


def stored_digest(path: Path) -> str | None:
    """The `export_digest` of a file, or None if segdepth did not write it."""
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


def _domain(predictor: Predictor) -> dict[str, Any]:
    domain = predictor.domain
    depths = domain.depth_range and [end if math.isfinite(end) else None for end in domain.depth_range]
    return {"classes": domain.classes, "colours": domain.colours, "depth_range": depths}


def _promises(calibration: Calibration) -> Iterator[tuple[str, str]]:
    """In words, under the keys of the calibration."""
    if calibration.class_sets:
        yield "class_sets", _cover(calibration.class_sets, "class in their set")
    if calibration.depth_interval:
        yield "depth_interval", _cover(calibration.depth_interval, "depth in their interval")
    if calibration.class_trust:
        yield "class_trust", _trust(calibration.class_trust, "labels are wrong")
    if calibration.depth_trust:
        yield "depth_trust", _trust(calibration.depth_trust, "depths are off by a factor of 1.25 or more")
    if familiarity := calibration.familiarity:
        rate = _percent(familiarity.false_alarms)
        yield "familiarity", f"Guaranteed on average {_like(familiarity.frames)}: at most {rate} are called unfamiliar."


def _cover(cover: ConformalThreshold, truth: str) -> str:
    level = _percent(cover.level)
    return f"Guaranteed on average {_like(cover.frames)}: at least {level} of an image's pixels have the true {truth}."


def _trust(trust: TrustThreshold, wrong: str) -> str:
    if trust.threshold is None:
        return f"No pixel is trusted: a risk of {_percent(trust.risk)} could not be shown ({trust.frames} frames)."
    return f"Estimated, not guaranteed, {_like(trust.frames)}: at most {_percent(trust.risk)} of the trusted {wrong}."


def _like(frames: int) -> str:
    return f"for images like the {frames} calibration frames"


def _percent(share: float) -> str:
    return f"{100 * share:.4g} %"
