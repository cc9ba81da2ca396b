"""One picture of everything that was predicted for an image."""

import math

import numpy as np
from PIL import Image
from torch import Tensor

from segdepth.core.domain import Domain
from segdepth.core.prediction import Prediction
from segdepth.viz.canvas import Size, column, fit, grid, photo, pick, row, text, with_margin
from segdepth.viz.colours import (
    DEPTH_COLOURS,
    UNCERTAINTY_COLOURS,
    Scale,
    colour_bar,
    legend,
    paint_labels,
    paint_values,
    scale_for,
    unknown_key,
)

_PANEL = (520, 432)
_LEAST_WIDTH = 290  # of a panel's title and key, however narrow the image is
_UNFAMILIAR = "Unfamiliar image: it is unlike the training data, so the uncertainties may be too low."
_ALARM = "#b22218"


def draw_overview(image: Tensor, prediction: Prediction, domain: Domain) -> Image.Image:
    """Draw the uint8 (H, W, 3) image and, for each task of its unbatched prediction, the map and its uncertainty.

    A calibrated prediction's rows end with what is trusted, and a line on top says if the image is unfamiliar.
    """
    picture = _maps(image, prediction, domain)
    if prediction.unfamiliar is not None and prediction.unfamiliar:
        picture = column([text(_UNFAMILIAR, picture.width, size=16, bold=True, colour=_ALARM), picture])
    return with_margin(picture)


def _maps(image: Tensor, prediction: Prediction, domain: Domain) -> Image.Image:
    size = fit((image.shape[0], image.shape[1]), _PANEL)
    original, depths = _panel("Image", photo(image, size)), _depth_panels(prediction, size)
    if prediction.labels is None:
        return row([original, *depths])
    labels = pick(prediction.labels, size).numpy()
    classes = [original, *_class_panels(prediction, labels, domain, size)]
    if not depths:
        panels = row(classes)
        return column([panels, legend([labels], domain, panels.width, rows=3)])
    key = legend([labels], domain, _width(size), rows=max(5, min(size[0] // 22 + 1, 12)))
    return grid([classes, [_panel("Classes, largest first", key), *depths]])


def _class_panels(prediction: Prediction, labels: np.ndarray, domain: Domain, size: Size) -> list[Image.Image]:
    panels = [_panel("Predicted classes", paint_labels(labels, domain))]
    if prediction.entropy is not None:
        panels.append(_entropy_panel(prediction.entropy, domain, size))
    if prediction.labels_trusted is not None:
        kept = pick(prediction.labels_trusted, size).numpy()
        panels.append(_trust_panel("Trusted classes", paint_labels(np.where(kept, labels, -1), domain), kept))
    return panels


def _entropy_panel(entropy: Tensor, domain: Domain, size: Size) -> Image.Image:
    # The scale spans every entropy that is possible, so that the pictures of one model can be compared.
    scale = Scale(UNCERTAINTY_COLOURS, 0.0, math.log(max(2, len(domain.classes))), "nats")
    return _quantity("Class uncertainty (entropy)", pick(entropy, size).float().numpy(), scale)


def _depth_panels(prediction: Prediction, size: Size) -> list[Image.Image]:
    if prediction.depth is None:
        return []
    depth = pick(prediction.depth, size).float().numpy()
    scale = scale_for([depth], DEPTH_COLOURS, "m")
    panels = [_quantity("Predicted depth", depth, scale)]
    if prediction.depth_var is not None:
        deviation = pick(prediction.depth_var, size).float().sqrt().numpy()
        own_scale = scale_for([deviation], UNCERTAINTY_COLOURS, "m")
        panels.append(_quantity("Depth uncertainty (deviation)", deviation, own_scale))
    if prediction.depth_trusted is not None:
        kept = pick(prediction.depth_trusted, size).numpy()
        panels.append(_trust_panel("Trusted depth", paint_values(np.where(kept, depth, np.nan), scale), kept))
    return panels


def _trust_panel(title: str, picture: Image.Image, kept: np.ndarray) -> Image.Image:
    return _panel(title, picture, unknown_key(f"not trusted: {100 * (1 - kept.mean()):.0f} %", _width(kept.shape)))


def _quantity(title: str, values: np.ndarray, scale: Scale) -> Image.Image:
    width = _width(values.shape)
    keys = [colour_bar(scale, width)]
    if np.isnan(values).any():
        keys.append(unknown_key("no valid value", width))
    return _panel(title, paint_values(values, scale), *keys)


def _panel(title: str, *content: Image.Image) -> Image.Image:
    return column([text(title, _PANEL[1], size=15, bold=True), *content], gap=5)


def _width(size: tuple[int, ...]) -> int:
    return max(size[1], _LEAST_WIDTH)
