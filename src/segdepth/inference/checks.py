"""Checks of a faster route's first answer against the plain one's, on the user's own device and model."""

import logging
from contextlib import AbstractContextManager

from torch import Tensor

from segdepth.core.devices import seeded, stacking
from segdepth.core.prediction import Prediction
from segdepth.inference.graph import Graph

log = logging.getLogger(__name__)

Maps = dict[str, Tensor]

_TOLERANCE = 0.02  # of a map's mean size. It tells another computation from the same one in half precision.
_CORNER = 256


def maps_of(prediction: Prediction) -> Maps:
    """Return the tensors of a graph's prediction by name."""
    values = vars(prediction) | {"probs": prediction.probs}
    return {name: value for name, value in values.items() if isinstance(value, Tensor)}


def agree(found: Maps, expected: Maps) -> bool:
    """Return whether two predictions differ only by rounding."""
    names = expected.keys() & {"probs", "depth", "depth_var", "unfamiliarity"}
    gaps = {name: (found[name] - expected[name]).abs().mean() for name in names}
    return all(gap <= _TOLERANCE * expected[name].abs().mean() for name, gap in gaps.items())


def keeps_the_answer(graph: Graph, images: Tensor, route: AbstractContextManager[object]) -> bool:
    """Return whether the graph works inside `route`, and gives the definitions' answer for a corner of an image."""
    corner = images[:1, :_CORNER, :_CORNER]
    with seeded(0, images.device), stacking(False):
        expected = maps_of(graph(corner))
        try:
            with route:
                found = maps_of(graph(corner))
        except Exception as error:  # the definitions have just worked, so it is the route's
            log.debug("A faster route failed: %s", error)
            return False
    if any(model.is_stochastic for model in graph.models):  # the routes draw other masks
        return all(maps.isfinite().all() for maps in found.values())
    return agree(found, expected)
