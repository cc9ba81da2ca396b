"""The exporter takes seconds for every hundred operations, so most tests export a member of a single layer."""

import logging

import pytest
import torch

from segdepth.core.devices import seeded
from segdepth.core.sample import Sample
from segdepth.models.member import Member

# pytest attaches a handler to every logger that does not propagate, and torch then renders each graph for this one.
_trace_log = logging.getLogger("torch.__trace")
_trace_log.propagate, _trace_log.disabled = True, True


class OneLayer(Member):
    """Three classes, and a depth that grows with the focal length. `change` is applied to its maps."""

    classes, has_depth, device = 3, True, torch.device("cpu")

    def __init__(self, change=lambda maps: maps, focal_range=None):
        super().__init__()
        with seeded(0):
            self.layer = torch.nn.Conv2d(3, 5, 4, stride=4)
        self.change, self.trained_focals = change, focal_range

    @property
    def focal_range(self):
        return self.trained_focals

    def samples(self, inputs, draws, seed):
        maps = self.change(self.layer(inputs.pixels(4)))
        zoom = inputs.camera.relative_focal if inputs.camera and self.focal_range else 0
        yield Sample(logits=5 * maps[:, 2:], depth=maps[:, 0] + zoom, depth_var=maps[:, 1] - 3, activation="exp")

    def digest(self):
        return "one layer"


@pytest.fixture(scope="session")
def one_layer():
    return OneLayer
