"""Exporting a predictor to ONNX. The file is written only if it agrees with PyTorch."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from segdepth.core.errors import SegdepthError
from segdepth.core.limits import check_pixels, check_probabilities
from segdepth.core.progress import task
from segdepth.data.streets.dataset import MAX_SIDE, street_example
from segdepth.export.check import Runner, mismatch
from segdepth.export.metadata import export_digest, stored_digest, write_metadata
from segdepth.export.outputs import ExportedGraph
from segdepth.export.tracing import trace
from segdepth.inference.graph import MAX_WHOLE_PIXELS
from segdepth.inference.predictor import Predictor
from segdepth.models.model import Model
from segdepth.storage.files import atomic, remove_partial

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


def check_exportable(graph: ExportedGraph) -> None:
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
    if model.is_stochastic:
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


# Primes, so that no map happens to have the image's size: the trace would leave out its resizing for every image.
TRACED = (149, 211)
# Batch, height and width: one that is usually scaled down, an odd portrait, and one too low for any encoder.
CHECKED = ((2, 360, 540), (3, 131, 97), (1, 23, 61))


def export(
    predictor: Predictor,
    out: Path,
    *,
    size: tuple[int, int] | None = None,
    probs: bool = False,
    overwrite: bool = False,
) -> bool:
    """Writes one ONNX file for a predictor on the CPU. Returns False if `out` held this very export already.

    Args:
        size: Fixes the image's height and width, and the batch at 1.
        probs: Adds the outputs with a class axis.
    """
    graph = ExportedGraph(predictor.engine, size, probs)
    check_exportable(graph)
    digest = export_digest(predictor, graph)
    if _is_done(out, digest, overwrite):
        return False
    try:
        remove_partial(out)
        with atomic(out) as temporary:
            temporary.touch()  # fails now rather than after the work
            temporary.write_bytes(_checked_content(predictor, graph))
            _is_done(out, digest, overwrite)  # a file may have come meanwhile
    except OSError as error:
        raise SegdepthError(f"Cannot write {out}: {error.strerror}. Choose another --out.") from error
    return True


def _is_done(out: Path, digest: str, overwrite: bool) -> bool:
    """Also refuses an `out` that is not ours to replace."""
    if out.is_dir() or out.suffix.lower() != ".onnx":
        problem = "is a folder" if out.is_dir() else "does not end in .onnx"
        raise SegdepthError(f"--out {out} {problem}. Name a file such as model.onnx.")
    if not os.path.lexists(out) or (out.is_file() and not out.stat().st_size):
        return False
    found = stored_digest(out) if out.is_file() else None
    if found is None:
        raise SegdepthError(f"{out} was not written by segdepth, so it stays. Move it or choose another --out.")
    if found != digest and not overwrite:
        raise SegdepthError(
            f"{out} holds the export of another model, or with other options. "
            "Choose another --out, or pass --overwrite to replace it."
        )
    return not overwrite


def _checked_content(predictor: Predictor, graph: ExportedGraph) -> bytes:
    shapes = [(1, *graph.fixed)] * 2 if graph.fixed else CHECKED
    with task("Exporting", 1 + len(shapes)) as advance:
        advance(0, "tracing")
        content = _content(predictor, graph)
        with _explained("onnxruntime cannot load the exported model", graph):
            runner = Runner(content)
        for index, shape in enumerate(shapes, 1):
            where = f"For a batch of {shape[0]} at {shape[1]}x{shape[2]}"
            advance(1, f"comparing with PyTorch at {shape[1]}x{shape[2]}")
            images = _images(*shape, seed=10 * index)
            with _explained(f"{where}, the exported model does not run", graph):
                outputs = runner(images)
            if difference := mismatch(outputs, predictor.batch(images)):
                raise SegdepthError(f"{where}, the exported {difference}. {_remedy(graph)}")
        advance()
    return content


def _content(predictor: Predictor, graph: ExportedGraph) -> bytes:
    image = _images(1, *graph.fixed or TRACED, seed=0)
    outputs = graph.outputs(predictor.batch(image))
    with _explained("The model cannot be put into ONNX", graph):
        model = trace(graph, image, outputs, dynamic=graph.fixed is None)
    write_metadata(model, predictor, graph)
    check_bytes(model.ByteSize())
    return model.SerializeToString()


def _images(batch: int, height: int, width: int, seed: int) -> Tensor:
    """uint8 (B, H, W, 3) with edges, textures and plain areas. On noise, a misplaced map would look like any other."""
    drawn = min(height, MAX_SIDE), min(width, MAX_SIDE)
    images = torch.stack([street_example(seed + index, drawn).image for index in range(batch)])
    return F.interpolate(images.permute(0, 3, 1, 2), (height, width)).permute(0, 2, 3, 1).contiguous()


@contextmanager
def _explained(problem: str, graph: ExportedGraph) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # onnxruntime's errors have no other common class, and any encoder's code runs here
        reason = str(error).strip().partition("\n")[0][:300].rstrip(". ") or type(error).__name__
        raise SegdepthError(f"{problem}: {reason}. {_remedy(graph)}") from error


def _remedy(graph: ExportedGraph) -> str:
    if graph.fixed:
        return "Nothing was written. Use `segdepth distill` to train a student on another encoder, and export that."
    return "Nothing was written. The encoder's code may hold for one size only: try --size, such as --size 480x640."
