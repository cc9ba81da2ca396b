"""A class, a depth and their uncertainties for every pixel of an image."""

from importlib import import_module
from typing import TYPE_CHECKING

from segdepth.core.errors import SegdepthError

__version__ = "0.2.0"
__all__ = [
    "Camera",
    "EvaluationResult",
    "Prediction",
    "Predictor",
    "Scorer",
    "SegdepthError",
    "build",
    "calibrate",
    "distill",
    "evaluate",
    "export_onnx",
    "load",
    "select",
    "train",
    "wrap",
]

if TYPE_CHECKING:  # a type checker must not see __getattr__, or it would accept any name
    from segdepth.api.evaluation import evaluate
    from segdepth.api.export import export_onnx
    from segdepth.api.result import EvaluationResult
    from segdepth.api.scorer import Scorer
    from segdepth.api.selection import select
    from segdepth.api.training import calibrate, distill, train
    from segdepth.api.wrap import wrap
    from segdepth.core.camera import Camera
    from segdepth.core.prediction import Prediction
    from segdepth.inference.predictor import Predictor, load
    from segdepth.models.network import build
else:
    # Resolved on first use, so that the command line starts without torch and Scorer works without transformers.
    _MODULES = {
        "Camera": "segdepth.core.camera",
        "EvaluationResult": "segdepth.api.result",
        "Prediction": "segdepth.core.prediction",
        "select": "segdepth.api.selection",
        "calibrate": "segdepth.api.training",
        "distill": "segdepth.api.training",
        "train": "segdepth.api.training",
        "wrap": "segdepth.api.wrap",
        "evaluate": "segdepth.api.evaluation",
        "Predictor": "segdepth.inference.predictor",
        "Scorer": "segdepth.api.scorer",
        "build": "segdepth.models.network",
        "export_onnx": "segdepth.api.export",
        "load": "segdepth.inference.predictor",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'segdepth' has no attribute {name!r}")
        return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
