"""One picture of everything that was predicted for an image."""

import math

import numpy as np
from PIL import Image
from torch import Tensor

from segdepth.core.domain import ANY_DEPTH, Domain
from segdepth.core.prediction import Prediction
from segdepth.core.scene import Scene
from segdepth.report.colouring import DEPTH_COLOURS, UNCERTAINTY_COLOURS, Scale, paint_labels, paint_values, scale_for
from segdepth.report.compose import blank, column, grid, row, text, with_margin
from segdepth.report.keys import colour_bar, legend, unknown_key
from segdepth.report.thumbnails import Size, fit, photo, pick, true_depth

_PANEL = (520, 432)
_LEAST_WIDTH = 290  # of a panel's title and key, however narrow the image is
_UNFAMILIAR = "Unfamiliar image: it is unlike the training data, so the uncertainties may be too low."
_ALARM = (178, 34, 24)


def draw_overview(image: Tensor, prediction: Prediction, domain: Domain, truth: Scene | None = None) -> Image.Image:
    """The uint8 (H, W, 3) image, then a row for each task of its unbatched prediction: truth, answer, uncertainty.

    A calibrated prediction's rows end with what is trusted, and a line on top says if the image is unfamiliar.
    """
    picture = _maps(image, prediction, domain, truth)
    if prediction.unfamiliar is not None and prediction.unfamiliar:
        picture = column([text(_UNFAMILIAR, picture.width, size=16, bold=True, colour=_ALARM), picture])
    return with_margin(picture)


def _maps(image: Tensor, prediction: Prediction, domain: Domain, truth: Scene | None) -> Image.Image:
    size = fit((image.shape[0], image.shape[1]), _PANEL)
    truth = truth or Scene("", image)
    original = _panel("Image", photo(image, size))
    labels = _label_maps(prediction, truth, size)
    classes = [_panel(title, paint_labels(values, domain)) for title, values in labels.items()]
    if prediction.entropy is not None:
        classes.append(_entropy_panel(prediction.entropy, domain, size))
    if prediction.labels_trusted is not None:
        kept = pick(prediction.labels_trusted, size).numpy()
        trusted = paint_labels(np.where(kept, labels["Predicted classes"], -1), domain)
        classes.append(_trust_panel("Trusted classes", trusted, kept))
    depths = _depth_panels(prediction, truth, domain, size)

    if classes and depths:
        key = legend(list(labels.values()), domain, _width(size), rows=max(5, min(size[0] // 22 + 1, 12)))
        # Where only one task has a truth, the two answers still stand one above the other.
        lead = ("True classes" in labels) - (truth.depth is not None)
        first, second = [blank(0, 0)] * -lead + classes, [blank(0, 0)] * lead + depths
        return grid([[original, *first], [_panel("Classes, largest first", key), *second]])
    panels = row([original, *classes, *depths])
    return column([panels, legend(list(labels.values()), domain, panels.width, 3)]) if classes else panels


def _label_maps(prediction: Prediction, truth: Scene, size: Size) -> dict[str, np.ndarray]:
    maps = {} if prediction.labels is None else {"True classes": truth.labels, "Predicted classes": prediction.labels}
    return {title: pick(labels, size).numpy() for title, labels in maps.items() if labels is not None}


def _entropy_panel(entropy: Tensor, domain: Domain, size: Size) -> Image.Image:
    # The scale spans every entropy that is possible, so that the pictures of one model can be compared.
    scale = Scale(UNCERTAINTY_COLOURS, 0.0, math.log(max(2, len(domain.classes))), "nats")
    return _quantity("Class uncertainty (entropy)", pick(entropy, size).float().numpy(), scale)


def _depth_panels(prediction: Prediction, truth: Scene, domain: Domain, size: Size) -> list[Image.Image]:
    if prediction.depth is None:
        return []
    maps = {"Predicted depth": pick(prediction.depth, size).float().numpy()}
    if truth.depth is not None:
        maps = {"True depth": true_depth(truth.depth, domain.depth_range or ANY_DEPTH, size)} | maps
    scale = scale_for(list(maps.values()), DEPTH_COLOURS, "m")
    panels = [_quantity(title, values, scale) for title, values in maps.items()]
    if prediction.depth_var is not None:
        deviation = pick(prediction.depth_var, size).float().sqrt().numpy()
        own_scale = scale_for([deviation], UNCERTAINTY_COLOURS, "m")
        panels.append(_quantity("Depth uncertainty (deviation)", deviation, own_scale))
    if prediction.depth_trusted is not None:
        kept = pick(prediction.depth_trusted, size).numpy()
        trusted = paint_values(np.where(kept, maps["Predicted depth"], np.nan), scale)
        panels.append(_trust_panel("Trusted depth", trusted, kept))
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
