"""What the graph does in its own way, against the code that prediction uses."""

import pytest
import tiny
import torch

from segdepth.core.calibration import Calibration
from segdepth.core.chunked_fusion import fuse
from segdepth.core.fusion import Sample
from segdepth.export.check import Runner
from segdepth.export.tracing import prepare, trace
from segdepth.inference.graph import fuse_whole
from segdepth.models.preprocess import Preprocess


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def exported(function):
    image = tiny.images(1, 149, 211)
    runner = Runner(trace(Function(function), image, {"pixels": function(image)}, dynamic=True).SerializeToString())
    return lambda images: runner(images)["pixels"]


def noise(*shape):
    return torch.randint(256, (*shape, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("resample", range(6))
def test_stretching_gives_the_very_pixels_of_pillow(resample):
    intake = Preprocess(mode="stretch", size=(64, 96), resample=resample)
    run = exported(lambda images: prepare(images, intake, 1, None))
    for size in [(1, 1), (5, 9), (48, 80), (64, 96), (64, 20), (97, 131), (160, 320), (32, 500), (500, 64)]:
        assert torch.equal(run(noise(2, *size)), intake.prepare(noise(2, *size), 1)), size


@pytest.mark.parametrize(("mode", "multiple"), [("whole", 1), ("whole", 14), ("resize", 1), ("resize", 14)])
def test_resizing_is_antialiased_and_rounds_its_size_as_python_does(mode, multiple):
    intake = Preprocess(mode=mode, size=(63, 91))
    run = exported(lambda images: prepare(images, intake, multiple, None))
    # Both sides of the first kind lie half way between two multiples of 14 once they are resized.
    halves = [(9 * factor, 13 * factor) for factor in range(1, 30)]
    for size in [*halves, (1, 1), (35, 49), (200, 40), (40, 300), (63, 30)]:
        torch.testing.assert_close(
            run(noise(1, *size)), intake.prepare(noise(1, *size), multiple), atol=1e-4, rtol=0, msg=str(size)
        )


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("activation", ["relu", "exp"])
@pytest.mark.parametrize("calibration", [None, Calibration(temperature=1.7, variance_scale=0.6)])
def test_the_plain_fusion_is_that_of_prediction(count, activation, calibration):
    def draw(*shape):
        return torch.randn(2, *shape, generator=generator)

    generator = torch.Generator().manual_seed(0)
    samples = [
        Sample(logits=8 * draw(5, side, 7), depth=draw(side, 7), depth_var=draw(side, 7), activation=activation)
        for side in range(4, 4 + count)
    ]
    ours, theirs = fuse_whole(samples, (19, 23), calibration), fuse(samples, (19, 23), calibration)
    for name in ("labels", "probs", "entropy", "entropy_epistemic", "depth", "depth_var", "depth_var_epistemic"):
        torch.testing.assert_close(getattr(ours, name), getattr(theirs, name), atol=1e-5, rtol=1e-5)
