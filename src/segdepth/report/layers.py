"""From small maps to the viewer's layers."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps

from segdepth.core.domain import Domain
from segdepth.report.colouring import DEPTH_COLOURS, UNCERTAINTY_COLOURS, scale_for
from segdepth.report.exhibits import Layer, pack

_UNKNOWN = "no truth"
_DEPTH_LEVELS = 96
_CLASS_ERRORS = {"right": "#c6dbef", "wrong": "#d55e00"}
_DEPTH_ERRORS = {"too near": "#5e3c99", "right": "#c6dbef", "too far": "#d55e00"}
_DARKEST = 0.15  # of the uncertainty's colours, so that none looks like a hidden pixel


def class_layers(truth: np.ndarray, predicted: np.ndarray, wrong: np.ndarray, domain: Domain) -> list[Layer]:
    """int (H, W) labels, of which the truth's are negative where void, and bool (H, W)."""
    colours = _written(np.array(domain.colours))
    return [
        _layer("truth", truth, list(domain.classes), colours),
        _layer("prediction", predicted, list(domain.classes), colours, hides=True),
        _errors(np.where(truth < 0, -1, wrong), _CLASS_ERRORS),
    ]


def depth_layers(truth: np.ndarray, predicted: np.ndarray, wrong: np.ndarray) -> list[Layer]:
    """float (H, W) in metres, with NaN where the truth is not valid, and bool (H, W)."""
    scale = scale_for([truth, predicted], DEPTH_COLOURS, "m")
    metres = (np.geomspace if scale.logarithmic else np.linspace)(scale.low, scale.high, _DEPTH_LEVELS)
    names = [f"{value:.3g} m" for value in metres]
    names[0], names[-1] = f"≤ {names[0]}", f"≥ {names[-1]}"
    colours = _sampled(DEPTH_COLOURS, np.linspace(0, 1, _DEPTH_LEVELS))
    levels = [np.nan_to_num(scale.position(each) * (_DEPTH_LEVELS - 1), nan=-1).round() for each in (truth, predicted)]
    sides = np.where(wrong, np.where(predicted > truth, 2, 0), 1)
    return [
        _layer("truth", levels[0], names, colours, colours[::5]),
        _layer("prediction", levels[1], names, colours, colours[::5], hides=True),
        _errors(np.where(np.isnan(truth), -1, sides), _DEPTH_ERRORS),
    ]


def uncertainty_layer(reached: np.ndarray, cuts: np.ndarray, unit: str) -> Layer:
    """int (H, W), the percentile that each pixel reaches, and the float (101,) uncertainty at each percentile."""
    # The greatest value may be far out, and would leave all others in one colour.
    low, high = float(cuts[0]), float(cuts[-2])
    positions = np.clip((cuts.astype(np.float64) - low) / (high - low or 1), 0, 1)
    names = [f"{value:.3g} {unit}".strip() for value in cuts[:-1]]
    names.append(f"≥ {names[-1]}")
    colours = _sampled(UNCERTAINTY_COLOURS, _DARKEST + (1 - _DARKEST) * positions)
    bar = _sampled(UNCERTAINTY_COLOURS, np.linspace(_DARKEST, 1, 20))
    return _layer("uncertainty", reached, names, colours, bar)


def _errors(indices: np.ndarray, kinds: dict[str, str]) -> Layer:
    return _layer("error", indices, list(kinds), list(kinds.values()), hides=True)


def _layer(
    title: str, indices: np.ndarray, names: list[str], colours: list[str], bar: Sequence[str] = (), hides: bool = False
) -> Layer:
    """A negative index is unknown."""
    indices = np.where(indices < 0, len(names), indices).astype(np.int64)
    return Layer(title, pack(indices), [*names, _UNKNOWN], [*colours, ""], list(bar), hides)


def _sampled(colours: str, positions: np.ndarray) -> list[str]:
    return _written(colormaps[colours](positions, bytes=True)[:, :3])


def _written(colours: np.ndarray) -> list[str]:
    return [f"#{red:02x}{green:02x}{blue:02x}" for red, green, blue in colours.tolist()]
