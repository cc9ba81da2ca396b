from itertools import pairwise

import pytest
import tiny
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from segdepth.core.sample import Sample
from segdepth.inference.samplers import Windows, spans
from segdepth.models.member import Inputs
from segdepth.models.preprocess import Preprocess


@given(st.integers(1, 3000), st.integers(32, 800), st.floats(0, 0.9))
def test_windows_cover_everything_and_overlap_as_asked(length, window, overlap):
    found = spans(length, window, overlap)
    assert (found[0].start, found[-1].stop) == (0, length)
    assert all(min(window, length) <= span.stop - span.start < window + 8 for span in found)
    assert all(first.stop - second.start >= overlap * window - 1 for first, second in pairwise(found))


def test_a_local_model_gives_the_same_in_windows_as_whole():
    def local(inputs):
        cells = F.avg_pool2d(inputs.images.permute(0, 3, 1, 2).float(), 4)
        yield Sample(logits=cells, depth=cells[:, 0], activation="relu")
        yield Sample(logits=-cells, depth=cells[:, 1], activation="relu")

    inputs = Inputs(tiny.images(2, 100, 172))
    for stitched, whole in zip(Windows(local, (48, 50), 0.3)(inputs), local(inputs), strict=True):
        torch.testing.assert_close(stitched.maps, whole.maps)
        assert stitched.activation == "relu"


@pytest.mark.parametrize(
    ("mode", "image", "multiple", "expected"),
    [
        ("whole", (97, 131), 1, (97, 131)),
        ("whole", (97, 131), 14, (98, 126)),
        ("whole", (5, 5), 14, (42, 42)),
        ("resize", (480, 640), 14, (336, 448)),
        ("resize", (4000, 3000), 14, (448, 336)),
        ("stretch", (4000, 3000), 1, (336, 448)),
    ],
)
def test_the_working_size(mode, image, multiple, expected):
    assert Preprocess(mode=mode, size=(336, 448)).working_size(*image, multiple) == expected
