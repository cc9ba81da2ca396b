"""Exporting an engine to ONNX. The file is written only if it agrees with PyTorch."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from segdepth.core.batch import Batch
from segdepth.core.errors import SegdepthError, argument, command, first_line, on_command_line, setting
from segdepth.core.limits import check_pixels, check_probabilities
from segdepth.core.progress import task
from segdepth.data.streets.dataset import MAX_SIDE, street_example
from segdepth.export.check import OnnxRunner, find_mismatch
from segdepth.export.metadata import export_digest, stored_digest, write_metadata
from segdepth.export.tracing import ExportedGraph, trace
from segdepth.inference.engine import Engine
from segdepth.inference.graph import preprocess_for
from segdepth.models.model import Model
from segdepth.storage.files import atomic, remove_partial

_MAX_BYTES = 2**31 - 1  # of a protobuf message
# Primes, so that no map happens to have the image's size: the trace would leave out its resizing for every image.
_TRACED_SIZE = (149, 211)
# Batch, height and width: one that is usually scaled down, an odd portrait, and one too low for any encoder.
_CHECKED_SHAPES = ((2, 360, 540), (3, 131, 97), (1, 23, 61))


def export_engine(engine: Engine, file: Path, *, size: tuple[int, int] | None, probs: bool, overwrite: bool) -> bool:
    """Write one ONNX file, as `segdepth.export_onnx` describes. Return False if it held this very export already."""
    if size:
        check_pixels(*size, f"An image of {_size_argument(size)}")
    for model in engine.models:
        _check_exportable(model, size)
    # A frozen encoder that members share is listed once.
    _check_file_size(sum(tensor.nbytes for tensor in (*engine.graph.parameters(), *engine.graph.buffers())))
    digest = export_digest(engine, size, probs)
    if _check_destination(file, digest, overwrite):
        return False
    try:
        remove_partial(file)
        with atomic(file) as temporary:
            temporary.touch()  # fails now rather than after the work
            # A copy, since tracing needs the CPU and switches the modules' modes.
            on_cpu = copy.deepcopy(engine).to(torch.device("cpu"))
            temporary.write_bytes(_trace_and_compare(on_cpu, size, probs, digest))
            _check_destination(file, digest, overwrite)  # a file may have appeared meanwhile
    except OSError as error:
        raise SegdepthError(f"Cannot write {file}: {error.strerror}. Make room, or choose another place.") from error
    return True


def _check_exportable(model: Model, size: tuple[int, int] | None) -> None:
    if model.is_stochastic:
        raise SegdepthError(
            f"{model.name} samples with MC dropout, which would be silently off in an ONNX file. "
            f"Train a single-pass student of it with {command('distill')}, and export that."
        )
    if model.preprocess.mode == "windows":
        whole = "pass --working-size whole" if on_command_line() else 'load it with size="whole"'
        raise SegdepthError(
            f"{model.name} takes images in sliding windows, which cannot be exported. To take each image in one pass, "
            f"{whole}. Or train a student with {command('distill')} and {setting('input.mode', 'whole')}."
        )
    if size:
        check_probabilities(len(model.domain.classes), *size, f"an image of {_size_argument(size)}")
        if preprocess_for(model, size).mode == "windows":
            raise SegdepthError(
                f"At {_size_argument(size)}, {model.name} works in sliding windows, which cannot be exported. "
                "Choose at most 16 megapixels."
            )


def _check_file_size(size: int) -> None:
    if size > _MAX_BYTES:
        raise SegdepthError(
            f"The file would take {size / 2**30:.2f} GiB, and one ONNX file holds less than 2 GiB. "
            f"Export fewer members, or one student of them all from {command('distill')}."
        )


def _check_destination(file: Path, digest: str, overwrite: bool) -> bool:
    """Refuse a file that may not be replaced. Return whether it holds this very export, which is to be kept."""
    if file.is_dir() or file.suffix.lower() != ".onnx":
        problem = "is a folder" if file.is_dir() else "does not end in .onnx"
        raise SegdepthError(f"{file} {problem}. Name a file such as model.onnx.")
    if not os.path.lexists(file) or (file.is_file() and not file.stat().st_size):
        return False
    found = stored_digest(file) if file.is_file() else None
    if found is None:
        raise SegdepthError(f"{file} was not written by segdepth, so it stays. Move it, or name another file.")
    if found != digest and not overwrite:
        raise SegdepthError(
            f"{file} holds the export of another model, or with other options. "
            f"Name another file, or pass {argument('overwrite', True)} to replace it."
        )
    return not overwrite


def _trace_and_compare(engine: Engine, size: tuple[int, int] | None, probs: bool, digest: str) -> bytes:
    """Return the content of the file, after comparing its outputs with the engine's on generated images."""
    shapes = [(1, *size), (1, *size)] if size else _CHECKED_SHAPES
    with task("Exporting", 1 + len(shapes)) as advance:
        advance(0, "tracing")
        content = _trace_engine(engine, size, probs, digest)
        with _explain_failure("onnxruntime cannot load the exported model", size):
            runner = OnnxRunner(content)
        for index, (batch, height, width) in enumerate(shapes, 1):
            where = f"For a batch of {batch} at {height}x{width}"
            advance(1, f"comparing with PyTorch at {height}x{width}")
            images = _street_images(batch, (height, width), seed=10 * index)
            with _explain_failure(f"{where}, the exported model does not run", size):
                outputs = runner(images)
            if difference := find_mismatch(outputs, engine.predict(Batch(images))):
                raise SegdepthError(f"{where}, the exported {difference}. {_remedy(size)}")
        advance()
    return content


def _trace_engine(engine: Engine, size: tuple[int, int] | None, probs: bool, digest: str) -> bytes:
    graph = ExportedGraph(engine, size, probs).eval()
    image = _street_images(1, size or _TRACED_SIZE, seed=0)
    outputs = graph.outputs(engine.predict(Batch(image)))
    with _explain_failure("The model cannot be put into ONNX", size):
        model = trace(graph, image, outputs, dynamic=size is None)
    write_metadata(model, engine, digest)
    _check_file_size(model.ByteSize())
    return model.SerializeToString()


def _street_images(count: int, size: tuple[int, int], seed: int) -> Tensor:
    """Return uint8 (count, H, W, 3) street scenes. On noise, a misplaced map would look like any other."""
    drawn = min(size[0], MAX_SIDE), min(size[1], MAX_SIDE)
    images = torch.stack([street_example(seed + index, drawn).image for index in range(count)])
    return F.interpolate(images.permute(0, 3, 1, 2), size).permute(0, 2, 3, 1).contiguous()


@contextmanager
def _explain_failure(problem: str, size: tuple[int, int] | None) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # onnxruntime's errors have no other common class, and any encoder's code runs here
        raise SegdepthError(f"{problem}: {first_line(error)}. {_remedy(size)}") from error


def _remedy(size: tuple[int, int] | None) -> str:
    if size:
        return f"Nothing was written. Use {command('distill')} to train a student on another encoder, and export that."
    return f"Nothing was written. The encoder's code may hold for one size only: try {_size_argument((480, 640))}."


def _size_argument(size: tuple[int, int]) -> str:
    return argument("size", f"{size[0]}x{size[1]}" if on_command_line() else size)
