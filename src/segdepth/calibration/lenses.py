"""Crops of held-out frames that stand for longer lenses."""

import math
from collections.abc import Sequence

from segdepth.core.example import Example
from segdepth.core.transforms import BORDER_SHARE, Transform
from segdepth.models.model import Model

BORDERLESS_ZOOM = 1 / (1 - 2 * BORDER_SHARE)
_STEP = 1.45  # between the focal lengths of neighbouring lenses, at most
_SAME_LENS = math.sqrt(_STEP)


def lenses_for(model: Model, relative_focals: Sequence[float]) -> list[float]:
    """Return the relative focal lengths to calibrate: from the frames' shortest to the model's longest."""
    trained, size = model.members[0].focal_range, model.preprocess.size
    if not relative_focals or not trained:
        return []
    shortest = min(relative_focals)
    longest = max(*relative_focals, trained[1] / math.sqrt(math.prod(size)) if size else 0)
    steps = math.ceil(math.log(longest / shortest) / math.log(_STEP) - 0.1)
    return [shortest * (longest / shortest) ** (step / max(1, steps)) for step in range(steps + 1)]


def through_lens(example: Example, relative_focal: float, turned: bool) -> Example | None:
    """Return the middle of a frame as a longer lens would see it, or None if the frame's own lens is longer.

    Args:
        turned: Whether to make a landscape frame a portrait, or the reverse, where that fits. Through the frame's
            own lens it never fits, and the frame loses its border instead.
    """
    assert example.camera is not None
    zoom = relative_focal / example.camera.relative_focal
    if zoom <= 1 / _SAME_LENS:
        return None
    if zoom < _SAME_LENS:
        return zoomed(example, BORDERLESS_ZOOM) if turned else example
    return zoomed(example, zoom, turned)


def zoomed(example: Example, zoom: float, turned: bool = False) -> Example:
    """Return the middle of a frame, `zoom` times smaller along each side. `turned` is as for `through_lens`."""
    source = example.image.shape[0], example.image.shape[1]
    height, width = (max(1, round(side / zoom)) for side in source)
    if turned and max(width / source[0], height / source[1]) <= 1 - 2 * BORDER_SHARE:
        height, width = width, height
    return Transform.centre_crop(source, (height, width))(example)
