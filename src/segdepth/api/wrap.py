"""`wrap`: a predictor for a module or function that segdepth did not build."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import Any, get_args

import torch
import transformers
from torch import Tensor

from segdepth.core.config import differences, parse
from segdepth.core.devices import choose_device
from segdepth.core.domain import ANY_DEPTH, Domain
from segdepth.core.errors import SegdepthError
from segdepth.core.limits import MAX_SAMPLES, check_class_limit
from segdepth.core.prediction import DepthKind
from segdepth.inference.predictor import Predictor
from segdepth.metrics.validation import TWO_CLASSES, check_keys, prediction_from_arrays
from segdepth.models.borrowing import layers_of, modules_of
from segdepth.models.checkpoint import known_depth_kind
from segdepth.models.folder import open_model, read_wrapping
from segdepth.models.hub import class_names
from segdepth.models.model import DEFAULT_SAMPLES, Model
from segdepth.models.network import Network
from segdepth.models.outputs import CLASS_KEYS, DEPTH_KEYS
from segdepth.models.overrides import with_augmentation
from segdepth.models.preprocess import FlipsAndScales, Preprocess, Side
from segdepth.models.processor import patch_size
from segdepth.models.wrapped import WrappedMember, Wrapping

log = logging.getLogger(__name__)

Function = Callable[[Tensor], Any]
_FARTHEST_USUAL = 500  # metres, for the median of an image


def wrap(
    model: Function | Sequence[Function],
    classes: int | Sequence[str] | None = None,
    depth: bool | DepthKind | None = None,
    mc_dropout: float = 0,
    flips: bool = False,
    *,
    scales: Sequence[float] | None = None,
    size: tuple[int, int] | None = None,
    multiple: int | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    features: str | None = None,
    calibration: str | os.PathLike[str] | None = None,
    device: str | torch.device | None = None,
    seed: int = 0,
    check: bool = True,
) -> Predictor:
    """Return a predictor for any model, to calibrate, evaluate and export like segdepth's own.

    The model is not copied. It runs where it is, in evaluation mode, and is left as it was found.

    Args:
        model: A module or function from float RGB (B, 3, H, W), 0 to 1, to logits (B, C, h, w), to depths (B, h, w),
            to a dict with any of `logits`, `probs`, `depth`, `depth_var` and `features`, or to an output of
            transformers. NumPy arrays will do. A list of models makes an ensemble.
        classes: Their number or their names. A model of transformers knows its own.
        depth: True for metres; "relative" for depth up to a scale; "inverse" for inverse depth up to a scale and a
            shift. For a model of transformers, True means what its configuration says, and "metric" overrules that.
        mc_dropout: A number of passes with the module's own dropout layers switched on. Or a rate below 1 for all
            those layers, with ten passes.
        flips: Whether each pass is repeated on the mirrored image.
        scales: Multiples of the working size, with a pass at each.
        size: The (height, width) to which every image is stretched. Default: each image's own.
        multiple: The sides are resized to the nearest multiples of this.
        mean, std: For one or three channels, if the model expects `(pixels - mean) / std`.
        features: The name of a submodule, whose output then serves out-of-distribution detection.
        calibration: A folder from `Predictor.save` or `calibrate(out=)`. It also supplies all the arguments above.
        device: Where a function wants its input. Default: where its modules are, or else the CPU.
        seed: For MC dropout.
        check: False accepts a first output whose values look wrong.
    """
    functions = _functions(model)
    name = " + ".join(dict.fromkeys(map(_name, functions)))
    given = {
        "class_names": None if classes is None else _class_names(classes),
        "multiple": multiple,
        "normalisation": _normalisation(mean, std),
        "features": features,
        "size": size,
        "flips": flips or None,
        "scales": scales,
    }
    settings = {key: value for key, value in given.items() if value is not None} | _dropout_settings(mc_dropout)
    folder = None if calibration is None else Path(calibration)
    stored = _Arguments.stored_in(folder) if folder else None
    if stored and depth is True and stored.depth:
        settings["depth"] = stored.depth
    elif depth is not None:
        settings["depth"] = _depth_kind(depth, functions)
    if stored and isinstance(classes, Integral) and classes == len(stored.class_names):
        del settings["class_names"]  # their number agrees with any names
    defaults = stored.model_dump() if stored else _defaults(functions, settings)
    arguments = parse(_Arguments, defaults | settings, "segdepth.wrap")
    if stored and (changes := differences(stored.model_dump(), arguments.model_dump())):
        raise SegdepthError(
            f"{folder} was saved with other arguments: {'; '.join(changes)}. "
            "Leave them out, so that the stored ones are used, or calibrate again."
        )
    if not arguments.class_names and not arguments.depth:
        raise SegdepthError(f"Say what {name} predicts: classes= with a count or names, depth=True, or both.")

    members = tuple(_member(each, arguments, device, check) for each in functions)
    if len(devices := {str(member.device) for member in members}) > 1:
        raise SegdepthError(f"The models are on several devices: {', '.join(sorted(devices))}. Move them to one.")
    if folder:
        return Predictor(replace(open_model(folder, members), name=name), seed=seed)
    domain = Domain("", arguments.class_names, (), ANY_DEPTH if arguments.depth else None)
    wrapped = Model(name, members, domain, arguments.preprocess, arguments.samples)
    return Predictor(with_augmentation(wrapped, arguments.flips, arguments.scales), seed=seed)


class _Arguments(Wrapping, FlipsAndScales):
    """All the arguments of `wrap` that shape the outputs."""

    class_names: tuple[str, ...] = ()
    size: tuple[Side, Side] | None = None
    samples: int = DEFAULT_SAMPLES

    @classmethod
    def stored_in(cls, folder: Path) -> "_Arguments":
        stored, wrapping = read_wrapping(folder)
        own = {"class_names": stored.classes, "size": stored.intake.size, "samples": stored.samples}
        return cls(**dict(wrapping), **dict(stored.augmentation), **own)

    @property
    def wrapping(self) -> Wrapping:
        return Wrapping(**self.model_dump(include=set(Wrapping.model_fields)) | {"classes": len(self.class_names)})

    @property
    def preprocess(self) -> Preprocess:
        return Preprocess(mode="stretch", size=self.size) if self.size else Preprocess()


def _functions(model: object) -> list[Function]:
    functions: list[Any] = list(model) if isinstance(model, list | tuple | torch.nn.ModuleList) else [model]
    for each in functions or [model]:
        if isinstance(each, Predictor | str | os.PathLike):
            raise SegdepthError("wrap takes a module or function. For a saved model, use segdepth.load, with flips=.")
        if not callable(each) or isinstance(each, type):
            raise SegdepthError(
                f"wrap takes a module, a function or a list of them, and got a {type(each).__name__}. For an ONNX "
                'Runtime session, give lambda pixels: session.run(None, {"input": pixels.numpy()})[0].'
            )
    return functions


def _name(function: Function) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    return "function" if name == "<lambda>" else name


def _class_names(classes: object) -> tuple[str, ...]:
    if isinstance(classes, Integral) and int(classes) >= 0:
        check_class_limit(int(classes), "classes=")
        classes = range(int(classes))
    names = tuple(map(str, classes)) if isinstance(classes, list | tuple | range) else None
    if names is None or len(names) == 1 or len(set(names)) < len(names):
        raise SegdepthError(f"classes= takes a count of two or more, or a list of distinct names. {TWO_CLASSES}")
    return names


def _lineage(module: object) -> str:
    """Return the names of a module's classes, by which transformers tells the task."""
    return " ".join(kind.__name__ for kind in type(module).__mro__ if kind.__module__.startswith("transformers."))


def _depth_kind(depth: object, functions: Sequence[Function]) -> DepthKind | None:
    if not isinstance(depth, bool) and depth not in get_args(DepthKind):
        raise SegdepthError(f'depth={depth!r}: give True for metres, "relative", "inverse" or False.')
    if depth is not True:
        return depth or None  # type: ignore[return-value]
    kinds = {_known_kind(function) for function in functions}
    if len(kinds) > 1:
        raise SegdepthError("Only some of the models predict metres. The members of an ensemble must predict the same.")
    return kinds.pop()


def _known_kind(function: Function) -> DepthKind:
    """Return what depth=True means for a model, and refuse to guess whether the user's code converts inverse depth."""
    for layer in layers_of(modules_of(function)):
        is_depth_model = isinstance(layer, transformers.PreTrainedModel) and "ForDepthEstimation" in _lineage(layer)
        if is_depth_model and known_depth_kind(layer.config) != "metric":  # type: ignore[arg-type]
            if layer is not function:
                raise SegdepthError(
                    f"{_name(function)} uses a {_name(layer)}, which predicts relative inverse depth. Wrap it with "
                    'depth="inverse", or with depth="metric" if it was made to give metres.'
                )
            log.warning('%s predicts relative inverse depth. If it gives metres, pass depth="metric".', _name(layer))
            return "inverse"
    return "metric"


def _dropout_settings(mc_dropout: object) -> dict[str, Any]:
    if mc_dropout in (0, None):
        return {}
    if mc_dropout is True:
        return {"mc_dropout": True}
    if isinstance(mc_dropout, Integral) and 1 <= int(mc_dropout) <= MAX_SAMPLES:
        return {"mc_dropout": True, "samples": int(mc_dropout)}
    if isinstance(mc_dropout, Real) and 0 < float(mc_dropout) < 1:
        return {"mc_dropout": True, "dropout_rate": float(mc_dropout)}
    raise SegdepthError(f"mc_dropout={mc_dropout!r}: give a number of passes up to {MAX_SAMPLES:,}, or a rate below 1.")


def _normalisation(mean: Any, std: Any) -> dict[str, Any] | None:
    if mean is None and std is None:
        return None
    values = {"mean": 0 if mean is None else mean, "std": 1 if std is None else std}
    values = {key: each.flatten().tolist() if hasattr(each, "flatten") else each for key, each in values.items()}
    return {key: (each,) * 3 if isinstance(each, Real) else each for key, each in values.items()}


def _defaults(functions: Sequence[Function], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments that a model of transformers, or a network of segdepth, implies."""
    model = functions[0]
    if isinstance(model, Network):
        depth = "metric" if model.has_depth else None
        return {"class_names": _class_names(model.classes), "depth": depth, "multiple": model.encoder.multiple}
    if not isinstance(model, transformers.PreTrainedModel):
        return {}
    if "normalisation" not in given:
        log.warning(
            "%s gets RGB from 0 to 1. If it expects a processor's values, pass that processor's mean= and std=, or "
            "open its checkpoint with segdepth.load.",
            _name(model),
        )
    defaults: dict[str, Any] = {"multiple": patch_size(model.config) or 1}
    if "class_names" not in given and "Segmentation" in _lineage(model):
        defaults["class_names"] = class_names(model.config, _name(model), sigmoid="Semantic" in _lineage(model))
    if "depth" not in given and "ForDepthEstimation" in _lineage(model):
        defaults["depth"] = _depth_kind(True, functions)
    return defaults


def _member(function: Function, arguments: _Arguments, device: str | torch.device | None, check: bool) -> WrappedMember:
    name, wrapping, wanted = _name(function), arguments.wrapping, None if device is None else choose_device(device)
    probe_size = arguments.preprocess.working_size(64, 64, wrapping.multiple)
    member = WrappedMember(function, wrapping, name, wanted, partial(_check_output, wrapping, name, check), probe_size)
    if wanted and member.device.type != wanted.type:
        raise SegdepthError(f"{name} is on {member.device}, and wrap moves nothing. Move it to {wanted} first.")
    return member


def _check_output(wrapping: Wrapping, name: str, values: bool, maps: Mapping[str, Tensor], pixels: Tensor) -> None:
    """Check a first output as `Scorer` checks its input. Without `values`, check only that it can be used."""
    source, (height, width) = f"The output of {name}", pixels.shape[2:]
    check_keys(maps, source)
    for keys, wanted, flag in ((CLASS_KEYS, wrapping.classes, "classes="), (DEPTH_KEYS, wrapping.depth, "depth=True")):
        if not (task := {key: maps[key] for key in keys if key in maps}):
            continue
        key, first = next(iter(task.items()))
        if not wanted:
            log.warning("%s has %s, which is left out. To use it, wrap the model with %s.", source, key, flag)
            continue
        if key in CLASS_KEYS:
            _check_classes(tuple(first.shape), wrapping.classes, f"{source}: {key}")
        rows, columns = first.shape[-2:]
        if values and abs(rows * width - columns * height) >= 2 * max(height, width):  # each side may lose a cell
            raise SegdepthError(
                f"{source}: {key} has {rows}x{columns} cells for {height}x{width} pixels: another aspect ratio. Undo "
                "any crop, padding or swap of axes. If the model stretches the image, give that size as size=; if it "
                "takes whole patches, give their side as multiple=."
            )
        for index in range(len(pixels)):
            arrays = {key: each[index] for key, each in task.items()}
            prediction_from_arrays(arrays, wrapping.classes, (rows, columns), source, check=values)
    if values and wrapping.depth == "metric" and (typical := float(maps["depth"].float().median())) > _FARTHEST_USUAL:
        raise SegdepthError(
            f"{source}: depth is typically {typical:.0f}, so it is probably in millimetres, or relative. Return "
            'metres, or wrap the model with depth="relative" or "inverse". If it really is that far, pass check=False.'
        )


def _check_classes(shape: tuple[int, ...], classes: int, source: str) -> None:
    if shape[1] == classes:
        return
    remedy = f"Wrap the model with classes={shape[1]}."
    if shape[-1] == classes:
        remedy = "It seems to be channels last: return (B, C, h, w)."
    elif shape[1] == 1:
        remedy = f"{TWO_CLASSES} If it is a depth, wrap the model with depth=True."
    raise SegdepthError(f"{source} has the shape {shape}, so {shape[1]} classes, not {classes}. {remedy}")
