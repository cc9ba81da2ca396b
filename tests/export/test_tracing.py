"""The traced forms of resizing, against what prediction computes."""

import pytest
import tiny
import torch
import torch.nn.functional as F

from segdepth.export.check import OnnxRunner
from segdepth.export.tracing import trace
from segdepth.models.pillow_resize import resize_like_pillow
from segdepth.models.preprocess import Preprocess, to_pixels

SIZES = [(1, 1), (5, 9), (48, 80), (64, 96), (64, 20), (97, 131), (160, 320), (32, 500), (500, 64)]
EXACT = {
    "nearest": lambda images: Preprocess(mode="stretch", size=(64, 96), resample=0).prepare(images, 1),
    "lanczos": lambda images: Preprocess(mode="stretch", size=(64, 96), resample=1).prepare(images, 1),
}
ROUNDED = {
    "whole": lambda images: Preprocess().prepare(images, 1),
    "whole in patches": lambda images: Preprocess().prepare(images, 14),
    "area": lambda images: Preprocess(mode="resize", size=(63, 91)).prepare(images, 14, scale=1.25),
    "bicubic": lambda images: F.interpolate(to_pixels(images), (20, 30), mode="bicubic", antialias=True),
}


class Resizings(torch.nn.Module):
    def forward(self, images):
        return tuple(resize(images) for resize in (EXACT | ROUNDED).values())


def noise(*shape):
    return torch.randint(256, (*shape, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def test_exported_resizing_gives_the_pixels_of_prediction_at_any_size():
    example = tiny.images(2, 149, 211)
    outputs = dict(zip(EXACT | ROUNDED, Resizings()(example), strict=True))
    runner = OnnxRunner(trace(Resizings(), example, outputs, dynamic=True).SerializeToString())
    for size in [*SIZES, (35, 49)]:  # half way between two multiples of 14
        images = noise(1, *size)
        found = runner(images)
        for name, resize in (EXACT | ROUNDED).items():
            tolerance = 0 if name in EXACT else 1e-4
            torch.testing.assert_close(found[name], resize(images), atol=tolerance, rtol=0, msg=f"{name} at {size}")


@pytest.mark.parametrize("resample", range(6))
def test_stretching_with_tensors_gives_the_very_pixels_of_pillow(resample):
    preprocess = Preprocess(mode="stretch", size=(64, 96), resample=resample)
    for size in SIZES:
        stretched = resize_like_pillow(noise(2, *size).int(), 64, 96, resample)
        assert torch.equal(to_pixels(stretched), preprocess.prepare(noise(2, *size), 1)), size
