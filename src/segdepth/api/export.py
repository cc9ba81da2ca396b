"""`segdepth.export_onnx`."""

import os
from importlib import import_module
from pathlib import Path

from segdepth.core.errors import SegdepthError
from segdepth.inference.predictor import Predictor


def export_onnx(
    predictor: Predictor,
    file: str | os.PathLike[str],
    *,
    size: tuple[int, int] | None = None,
    probs: bool = False,
    overwrite: bool = False,
) -> bool:
    """Write a predictor as one ONNX file, from the uint8 image to the fused, calibrated outputs.

    The file is written only if it agrees with PyTorch. The predictor may be on any device, and is left as it was.

    Args:
        size: Fixes the image's (height, width), and the batch at 1. Default: any size and batch.
        probs: Adds the outputs with a class axis, `probs` and `class_sets`.
        overwrite: Replace an earlier export. A file that segdepth did not write is never replaced.

    Returns:
        False if `file` held this very export already, and otherwise True.
    """
    if not isinstance(predictor, Predictor):
        raise SegdepthError(
            f"export_onnx takes a predictor, and got a {type(predictor).__name__}. "
            "Make one with segdepth.load(name) or segdepth.Predictor(network)."
        )
    match size:
        case None:
            pass
        case (int(height), int(width)) if height > 0 and width > 0:
            size = height, width
        case _:
            raise SegdepthError(f"size={size!r} is no size. Give the height and the width in pixels, as in (480, 640).")
    for package in ("onnx", "onnxruntime"):
        try:
            import_module(package)
        except ImportError as error:
            raise SegdepthError(f"Export needs {package} ({error}). Run: pip install onnx onnxruntime") from error

    from segdepth.export.export import export_engine

    return export_engine(predictor.engine, Path(file), size=size, probs=bool(probs), overwrite=overwrite)
