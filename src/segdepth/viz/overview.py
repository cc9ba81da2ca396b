"""One picture of everything that was predicted for an image, or for a frame of a video."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image
from torch import Tensor

from segdepth.core.domain import Domain
from segdepth.core.prediction import Prediction
from segdepth.viz.canvas import FAINT, Size, blank, column, fit, grid, paragraph, photo, pick, row, text, with_margin
from segdepth.viz.colours import (
    DEPTH_COLOURS,
    INVERSE_DEPTH_COLOURS,
    UNCERTAINTY_COLOURS,
    Scale,
    colour_bar,
    full_legend,
    legend,
    paint_labels,
    paint_values,
    scale_for,
    unknown_key,
)
from segdepth.viz.notes import camera_note, trust_warnings

_PANEL, _VIDEO_PANEL = (520, 432), (400, 320)
_LEAST_WIDTH = 290  # of a panel's title and key, however narrow the image is
_ALARM = "#b22218"
_DEPTH_TITLES = {
    "metric": "Predicted depth",
    "relative": "Relative depth (not metres)",
    "inverse": "Inverse depth (not metres)",
}
_VIDEO_HEADER = (64, 900)  # room for three lines, and the least width
_VIDEO_DEPTH_SPAN, _VIDEO_DEVIATION_SPAN = 25, 100  # the far end of a scale ÷ its near end


@dataclass(frozen=True)
class Thumbnails:
    """An unbatched prediction's maps (h, w) at a panel's size. It holds no tensor, so any thread may draw it."""

    image: Image.Image
    labels: np.ndarray | None
    entropy: np.ndarray | None
    labels_trusted: np.ndarray | None
    depth: np.ndarray | None
    deviation: np.ndarray | None
    depth_trusted: np.ndarray | None
    depth_kind: str
    camera: str
    warnings: list[str]

    @classmethod
    def of(cls, image: Tensor, prediction: Prediction, size: Size) -> Self:
        """Shrink a uint8 (H, W, 3) image and its prediction to `size`."""

        def shrink(values: Tensor | None) -> np.ndarray | None:
            return None if values is None else pick(values, size).numpy()

        variance = prediction.depth_var
        return cls(
            image=photo(image, size),
            labels=shrink(prediction.labels),
            entropy=shrink(prediction.entropy),
            labels_trusted=shrink(prediction.labels_trusted),
            depth=shrink(prediction.depth),
            deviation=None if variance is None else pick(variance, size).sqrt().numpy(),
            depth_trusted=shrink(prediction.depth_trusted),
            depth_kind=prediction.depth_kind,
            camera=camera_note(prediction),
            warnings=trust_warnings(prediction),
        )


@dataclass(frozen=True)
class DepthScales:
    """The colour scales of depth and of its standard deviation."""

    depth: Scale
    deviation: Scale

    @classmethod
    def for_image(cls, maps: Thumbnails) -> Self:
        """Return scales that span this image's values."""
        colours, unit = _colours_and_unit(maps.depth_kind)
        depths, deviations = ([] if values is None else [values] for values in (maps.depth, maps.deviation))
        return cls(scale_for(depths, colours, unit), scale_for(deviations, UNCERTAINTY_COLOURS, unit))

    @classmethod
    def for_video(cls, farthest: float, depth_kind: str) -> Self:
        """Return logarithmic scales that are wide enough for every frame, with depths up to `farthest`."""
        colours, unit = _colours_and_unit(depth_kind)
        widest = farthest / 5
        return cls(
            Scale(colours, farthest / _VIDEO_DEPTH_SPAN, farthest, unit, logarithmic=True, clipped=True),
            Scale(UNCERTAINTY_COLOURS, widest / _VIDEO_DEVIATION_SPAN, widest, unit, logarithmic=True, clipped=True),
        )


def draw_overview(image: Tensor, prediction: Prediction, domain: Domain) -> Image.Image:
    """Draw the uint8 (H, W, 3) image and, for each task of its unbatched prediction, the map and its uncertainty.

    A calibrated prediction's rows end with what is trusted. Lines on top say why nothing is, and name the camera.
    """
    size = fit((image.shape[0], image.shape[1]), _PANEL)
    maps = Thumbnails.of(image, prediction, size)
    original = _panel("Image", maps.image)
    classes, depths = _class_panels(maps, domain), _depth_panels(maps, DepthScales.for_image(maps))
    if maps.labels is None:
        picture = row([original, *depths])
    elif not depths:
        panels = row([original, *classes])
        picture = column([panels, legend([maps.labels], domain, panels.width, rows=3)])
    else:
        key = legend([maps.labels], domain, _width(size), rows=max(5, min(size[0] // 22 + 1, 12)))
        picture = grid([[original, *classes], [_panel("Classes, largest first", key), *depths]])
    lines = [paragraph(warning, picture.width, size=16, bold=True, colour=_ALARM) for warning in maps.warnings]
    if maps.camera:
        lines.append(paragraph(maps.camera, picture.width, colour=FAINT))
    return with_margin(column([*lines, picture], gap=8))


def video_panel_size(image: Tensor) -> Size:
    """Return the height and width of the panels for a video with such uint8 (H, W, 3) frames."""
    return fit((image.shape[0], image.shape[1]), _VIDEO_PANEL)


def draw_video_frame(maps: Thumbnails, domain: Domain, scales: DepthScales, caption: str) -> Image.Image:
    """Draw the overview of a video's frame. The layout, the legend and the scales do not depend on its content."""
    original, classes, depths = _panel("Image", maps.image), _class_panels(maps, domain), _depth_panels(maps, scales)
    panels = (
        grid([[original, *classes], [blank(0, 0), *depths]])
        if classes and depths
        else row([original, *classes, *depths])
    )
    header = blank(max(panels.width, _VIDEO_HEADER[1]), _VIDEO_HEADER[0])
    lines = [text(f"{caption} {maps.camera}", header.width, colour=FAINT)]
    lines += [text(warning, header.width, bold=True, colour=_ALARM) for warning in maps.warnings]
    header.paste(column(lines, gap=4))
    keys = [full_legend(domain, header.width)] if classes else []
    return with_margin(column([header, panels, *keys], gap=8))


def _class_panels(maps: Thumbnails, domain: Domain) -> list[Image.Image]:
    if maps.labels is None:
        return []
    panels = [_panel("Predicted classes", paint_labels(maps.labels, domain))]
    if maps.entropy is not None:
        # The scale spans every entropy that is possible, so that the pictures of one model can be compared.
        scale = Scale(UNCERTAINTY_COLOURS, 0.0, math.log(max(2, len(domain.classes))), "nats")
        panels.append(_quantity("Class uncertainty (entropy)", maps.entropy, scale))
    if (kept := maps.labels_trusted) is not None:
        panels.append(_trust_panel("Trusted classes", paint_labels(np.where(kept, maps.labels, -1), domain), kept))
    return panels


def _depth_panels(maps: Thumbnails, scales: DepthScales) -> list[Image.Image]:
    if maps.depth is None:
        return []
    panels = [_quantity(_DEPTH_TITLES[maps.depth_kind], maps.depth, scales.depth)]
    if maps.deviation is not None:
        panels.append(_quantity("Depth uncertainty (deviation)", maps.deviation, scales.deviation))
    if (kept := maps.depth_trusted) is not None:
        trusted = paint_values(np.where(kept, maps.depth, np.nan), scales.depth)
        panels.append(_trust_panel("Trusted depth", trusted, kept))
    return panels


def _trust_panel(title: str, picture: Image.Image, kept: np.ndarray) -> Image.Image:
    return _panel(title, picture, unknown_key(f"not trusted: {100 * (1 - kept.mean()):.0f} %", _width(kept.shape)))


def _quantity(title: str, values: np.ndarray, scale: Scale) -> Image.Image:
    """Draw a titled panel for a map of values, with its colour bar."""
    width = _width(values.shape)
    keys = [colour_bar(scale, width)]
    if np.isnan(values).any():
        keys.append(unknown_key("no valid value", width))
    return _panel(title, paint_values(values, scale), *keys)


def _panel(title: str, *content: Image.Image) -> Image.Image:
    return column([text(title, _PANEL[1], size=15, bold=True), *content], gap=5)


def _colours_and_unit(depth_kind: str) -> tuple[str, str]:
    """Return the colour map and the unit for a kind of depth. What is near is always bright."""
    colours = INVERSE_DEPTH_COLOURS if depth_kind == "inverse" else DEPTH_COLOURS
    return colours, "m" if depth_kind == "metric" else depth_kind


def _width(size: tuple[int, ...]) -> int:
    return max(size[1], _LEAST_WIDTH)
