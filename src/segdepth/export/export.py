"""Exporting an engine to ONNX. The file is written only if it agrees with PyTorch."""

import copy
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx
import torch
import torch.nn.functional as F
from torch import Tensor

from segdepth.core.batch import Batch
from segdepth.core.camera import Camera
from segdepth.core.errors import SegdepthError, argument, command, first_line, on_command_line, setting
from segdepth.core.limits import check_pixels, check_probabilities
from segdepth.core.progress import task
from segdepth.data.dataset import Split
from segdepth.data.streets.dataset import MAX_SIDE, street_example
from segdepth.export.check import OnnxRunner, find_mismatch
from segdepth.export.frames import compare_on_frames, read_examples
from segdepth.export.metadata import ExportOptions, export_digest, stored_digest, uses_camera, write_metadata
from segdepth.export.precision import lower_precision
from segdepth.export.tracing import ExportedGraph, drop_class_outputs, trace
from segdepth.inference.engine import Engine
from segdepth.inference.graph import preprocess_for
from segdepth.models.model import Model
from segdepth.storage.files import atomic, remove_partial

_MAX_BYTES = 2**31 - 1  # of a protobuf message
# Primes, so that no map happens to have the image's size: the trace would leave out its resizing for every image.
_TRACED_SHAPE = (2, 149, 211)
# Batch, height and width: one that is usually scaled down, an odd portrait, and one too low for any encoder.
_CHECKED_SHAPES = ((2, 360, 540), (3, 131, 97), (1, 23, 61))
_ONLY_TORCH = (
    "Nothing was written. Only a model made of torch operations that ONNX has, with no branch on a tensor's values, "
    "can be exported. Use this one from Python, or export a student that is distilled from it."
)


def export_engine(engine: Engine, file: Path, options: ExportOptions, frames: Split | None, overwrite: bool) -> bool:
    """Write one ONNX file, as `segdepth.export_onnx` describes. Return False if it held this very export already.

    Args:
        frames: Held-out frames, on which a file of lower precision is compared.
    """
    if options.size:
        check_pixels(*options.size, f"An image of {_size_argument(options.size)}")
    for model in engine.models:
        _check_exportable(model, options.size)
    # A frozen encoder that members share is listed once.
    _check_file_size(sum(tensor.nbytes for tensor in (*engine.graph.parameters(), *engine.graph.buffers())))
    digest = export_digest(engine, options)
    if _check_destination(file, digest, overwrite):
        return False
    examples = [] if frames is None else read_examples(frames, options.size, _fixed_camera(engine, options))
    try:
        remove_partial(file)
        with atomic(file) as temporary:
            temporary.touch()  # fails now rather than after the work
            with _explain_failure("The model cannot be copied for tracing", _ONLY_TORCH):
                on_cpu = copy.deepcopy(engine).to(torch.device("cpu"))  # tracing also switches the modules' modes
            exported, comparison = _trace_and_compare(on_cpu, options), None
            if frames is not None:
                lower_precision(exported, options.precision)
                comparison = compare_on_frames(exported, on_cpu, options, examples, frames.domain)
                if not options.probs:
                    drop_class_outputs(exported)
            write_metadata(exported, on_cpu, options, comparison)
            temporary.write_bytes(exported.SerializeToString())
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


def _fixed_camera(engine: Engine, options: ExportOptions) -> Camera | None:
    """Return the camera whose shape every image must have."""
    return options.camera if uses_camera(engine) else None


def _trace_and_compare(engine: Engine, options: ExportOptions) -> onnx.ModelProto:
    """Return the float32 model, after comparing its outputs with the engine's on generated images."""
    size, shapes = options.size, _checked_shapes(options.size, _fixed_camera(engine, options))
    with task("Exporting", 1 + len(shapes)) as advance:
        advance(0, "tracing" if size else "tracing for any size, which can take minutes")
        model = _trace_engine(engine, options)
        with _explain_failure("onnxruntime cannot load the exported model", _remedy(size)):
            runner = OnnxRunner(model.SerializeToString())
        for index, (batch, height, width) in enumerate(shapes, 1):
            where = f"For a batch of {batch} at {height}x{width}"
            advance(1, f"comparing with PyTorch at {height}x{width}")
            images = _street_images(batch, (height, width), seed=10 * index)
            with _explain_failure(f"{where}, the exported model does not run", _remedy(size)):
                outputs = runner(images)
            if difference := find_mismatch(outputs, engine.predict(Batch(images, camera=options.camera))):
                raise SegdepthError(f"{where}, the exported {difference}. {_remedy(size)}")
        advance()
    return model


def _checked_shapes(size: tuple[int, int] | None, camera: Camera | None) -> list[tuple[int, int, int]]:
    if size:
        return [(1, *size), (1, *size)]
    if camera is None:
        return list(_CHECKED_SHAPES)
    shapes = []
    for batch, *sides in _CHECKED_SHAPES:
        scale = max(sides) / max(camera.height, camera.width)
        shapes.append((batch, math.ceil(scale * camera.height), math.ceil(scale * camera.width)))
    return shapes


def _trace_engine(engine: Engine, options: ExportOptions) -> onnx.ModelProto:
    size = options.size
    # The comparison at a lower precision needs the probabilities.
    graph = ExportedGraph(engine, options.camera, probs=options.probs or options.precision != "float32").eval()
    batch, height, width = (1, *size) if size else _TRACED_SHAPE
    images = _street_images(batch, (height, width), seed=0)
    outputs = graph.outputs(engine.predict(Batch(images, camera=options.camera)))
    with _explain_failure("The model cannot be traced for ONNX", _remedy(size)):
        model = trace(graph, images, outputs, dynamic=size is None, camera=_fixed_camera(engine, options))
    _check_file_size(model.ByteSize())
    return model


def _street_images(count: int, size: tuple[int, int], seed: int) -> Tensor:
    """Return uint8 (count, H, W, 3) street scenes. On noise, a misplaced map would look like any other."""
    drawn = min(size[0], MAX_SIDE), min(size[1], MAX_SIDE)
    images = torch.stack([street_example(seed + index, drawn).image for index in range(count)])
    return F.interpolate(images.permute(0, 3, 1, 2), size).permute(0, 2, 3, 1).contiguous()


@contextmanager
def _explain_failure(problem: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # onnxruntime's errors have no other common class, and any encoder's code runs here
        cause = error
        while isinstance(cause.__cause__, Exception):  # the exporter wraps it in pages of advice
            cause = cause.__cause__
        raise SegdepthError(f"{problem}: {first_line(cause)}. {remedy}") from error


def _remedy(size: tuple[int, int] | None) -> str:
    if size:
        return _ONLY_TORCH
    return f"Nothing was written. The model's code may hold for one size only: try {_size_argument((480, 640))}."


def _size_argument(size: tuple[int, int]) -> str:
    return argument("size", f"{size[0]}x{size[1]}" if on_command_line() else size)
