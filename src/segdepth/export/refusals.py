"""What cannot be exported. Nothing here needs the extra `onnx`."""

import re
from importlib import import_module

from segdepth.core.errors import SegdepthError
from segdepth.core.limits import check_pixels, check_probabilities
from segdepth.export.graph import Graph
from segdepth.inference.predictor import MAX_WHOLE_PIXELS
from segdepth.models.model import Model

MAX_BYTES = 2**31 - 1  # of a protobuf message


def require_onnx() -> None:
    for package in ("onnx", "onnxruntime"):
        try:
            import_module(package)
        except ImportError as error:
            raise SegdepthError(f"Export needs {package} ({error}). Run: pip install onnx onnxruntime") from error


def parse_size(text: str) -> tuple[int, int]:
    """Height and width from "480x640"."""
    match = re.fullmatch(r"0*([1-9][0-9]{0,8})[xX×]0*([1-9][0-9]{0,8})", text.strip())
    if not match:
        raise SegdepthError(f"--size {text} is no size. Give the height and the width in pixels, such as 480x640.")
    height, width = int(match[1]), int(match[2])
    check_pixels(height, width, f"An image of --size {text}")
    return height, width


def check_exportable(graph: Graph) -> None:
    for model in graph.models:
        _check_model(model, graph.fixed)
    # A frozen encoder that members share is listed once.
    check_bytes(sum(tensor.nbytes for tensor in (*graph.parameters(), *graph.buffers())))


def check_bytes(count: int) -> None:
    if count > MAX_BYTES:
        raise SegdepthError(
            f"The file would take {count / 2**30:.2f} GiB, and one ONNX file holds less than 2 GiB. "
            "Export fewer members, or one student of them all from `segdepth distill`."
        )


def _check_model(model: Model, fixed: tuple[int, int] | None) -> None:
    if any(member.architecture.mc_dropout for member in model.members):
        raise SegdepthError(
            f"{model.name} samples with MC dropout, which would be silently off in an ONNX file. "
            "Train a single-pass student of it with `segdepth distill`, and export that."
        )
    if model.intake.mode == "windows":
        raise SegdepthError(
            f"{model.name} takes images in sliding windows, which cannot be exported. Export a model with the input "
            'mode "whole" or "resize"; `segdepth distill` with --set input.mode=whole makes one from it.'
        )
    if fixed is None:
        return
    check_probabilities(len(model.domain.classes), *fixed, "an image of that --size")
    if model.intake.mode == "whole" and fixed[0] * fixed[1] > MAX_WHOLE_PIXELS:
        raise SegdepthError(
            f"At --size {fixed[0]}x{fixed[1]}, {model.name} works in sliding windows, which cannot be exported. "
            "Choose at most 16 megapixels."
        )
