"""The traced forms of resizing and fusion, against what prediction computes."""

import pytest
import tiny
import torch

from segdepth.core.calibration import Calibration
from segdepth.core.fusion import fuse
from segdepth.core.sample import Sample
from segdepth.export.check import OnnxRunner
from segdepth.export.tracing import trace
from segdepth.models.preprocess import Preprocess


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def exported(function):
    image = tiny.images(1, 149, 211)
    model = trace(Function(function), image, {"pixels": function(image)}, dynamic=True)
    runner = OnnxRunner(model.SerializeToString())
    return lambda images: runner(images)["pixels"]


def noise(*shape):
    return torch.randint(256, (*shape, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("resample", range(6))
def test_stretching_gives_the_very_pixels_of_pillow(resample):
    preprocess = Preprocess(mode="stretch", size=(64, 96), resample=resample)
    run = exported(lambda images: preprocess.prepare(images, 1))
    for size in [(1, 1), (5, 9), (48, 80), (64, 96), (64, 20), (97, 131), (160, 320), (32, 500), (500, 64)]:
        assert torch.equal(run(noise(2, *size)), preprocess.prepare(noise(2, *size), 1)), size


@pytest.mark.parametrize(("mode", "multiple"), [("whole", 1), ("whole", 14), ("resize", 1), ("resize", 14)])
def test_resizing_is_antialiased_and_rounds_its_size_as_python_does(mode, multiple):
    preprocess = Preprocess(mode=mode, size=(63, 91))
    run = exported(lambda images: preprocess.prepare(images, multiple))
    # Both sides of the first kind lie half way between two multiples of 14 once they are resized.
    halves = [(9 * factor, 13 * factor) for factor in range(1, 30)]
    for size in [*halves, (1, 1), (35, 49), (200, 40), (40, 300), (63, 30)]:
        torch.testing.assert_close(
            run(noise(1, *size)), preprocess.prepare(noise(1, *size), multiple), atol=1e-4, rtol=0, msg=str(size)
        )


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("activation", ["relu", "exp"])
@pytest.mark.parametrize("calibration", [None, Calibration(temperature=1.7, variance_scale=0.6)])
def test_traced_fusion_is_that_of_prediction(count, activation, calibration):
    def fused(images):
        maps = images.permute(0, 3, 1, 2) / 64 - 2
        samples = [
            Sample(logits=4 * part, depth=part[:, 0], depth_var=part[:, 1], activation=activation)
            for part in (maps[..., index :: 2 + index, ::3] for index in range(count))
        ]
        prediction = fuse(samples, (images.shape[1], images.shape[2]), calibration)
        names = ("entropy", "entropy_epistemic", "depth", "depth_var", "depth_var_epistemic")
        return torch.cat([prediction.probs, torch.stack([getattr(prediction, name) for name in names], 1)], 1)

    torch.testing.assert_close(exported(fused)(noise(2, 19, 23)), fused(noise(2, 19, 23)), atol=1e-4, rtol=1e-4)
