"""Counting whole batches in fixed shapes. Under a dispatch mode, a CPU takes the path of an accelerator."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from metrics.made_up import CLASSES, assert_same, only, part, predictions, scorer, scores
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from segdepth import SegdepthError
from segdepth.core.calibration import Calibration, ConformalThreshold, TrustThreshold
from segdepth.core.fusion import fuse
from segdepth.core.sample import Sample

CALIBRATION = Calibration(
    class_sets=ConformalThreshold(level=0.9, frames=9, reach=1, by_class=tuple(range(CLASSES))),
    class_trust=TrustThreshold(risk=0.1, frames=9, threshold=0.5, kept=0.5, by_class=(0.2, None, 0.6, 0.8, 1)),
    depth_interval=ConformalThreshold(level=0.9, frames=9, reach=1.5),
    depth_trust=TrustThreshold(risk=0.1, frames=9, threshold=0.1, kept=0.5),
)
SETTINGS = [
    {},
    {"protocol": "paper", "class_threshold": 0.5, "depth_threshold": 1.0, "robust_factors": [-1]},
    {"class_uncertainty": "confidence", "depth_uncertainty": "relative", "align": "scale"},
    {"scores": ["auroc", "miou", "rmse"], "align": "inverse-affine"},
]
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += 1
        return operation(*args, **kwargs or {})


def awkward(size=(13, 16)):
    """Images without truth, with a void border, with unknown depth as NaN, and with a constant uncertainty."""
    batch = predictions(images=6, size=size)
    batch["labels"][0], batch["true_depth"][1] = 255, 0
    batch["labels"][2, :3], batch["labels"][2, :, :2], batch["true_depth"][2, :5] = 255, 255, np.nan
    batch["depth_var"][3] = 1 + 1e-7 * (batch["depth"][3] > 5)
    batch["labels"][4], batch["true_depth"][4] = batch["probs"][4].argmax(0), batch["depth"][4].clip(1, 50)
    batch["depth_var"][5] *= 1e9
    return {key: torch.from_numpy(values) for key, values in batch.items()}


AWKWARD = awkward()


def in_batches(batch, **settings):
    counting = scorer(**settings)
    for indices in (slice(1), slice(1, 4), slice(4, None)):
        counting.update(**part(batch, indices))
    return counting


def calibrated(batch, device="cpu"):
    maps = {key: values.to(device) for key, values in only(batch, "probs", "depth", "depth_var").items()}
    prediction = replace(fuse([Sample(**maps)], batch["labels"].shape[1:]), calibration=CALIBRATION)
    return {"prediction": prediction, **only(batch, "labels", "true_depth")}


@pytest.mark.parametrize("size", [(13, 16), (7, 9)])
@pytest.mark.parametrize("settings", SETTINGS)
def test_a_whole_batch_gives_the_scores_of_single_images(settings, size):
    batch = awkward(size) | {"ids": np.arange(6)}
    with Operations():
        counting = in_batches(batch, **settings)
    assert_same(counting.compute(), scores(batch, **settings), 1e-7)


def test_so_does_a_calibrated_batch():
    batch, counting = calibrated(awkward()), scorer()
    with Operations():
        counting.update(**batch)
    expected = scores(batch)
    assert expected["segmentation"]["calibrated"]["per_class"]["risk"][-1] > 0
    assert_same(counting.compute(), expected, 1e-7)


def test_repeats_count_once_and_a_refusal_names_its_image():
    batch = awkward() | {"ids": np.arange(6)}
    broken = batch | {"depth": batch["depth"].index_fill(0, torch.tensor(4), torch.nan)}
    counting = scorer()
    with Operations():
        with pytest.raises(SegdepthError, match="Image '4': depth contains NaN"):
            counting.update(**broken)
        for indices in ([0, 1, 2], [3, 4, 5, 0, 5]):
            counting.update(**part(batch, indices))
    assert_same(counting.compute(), scores(batch), 1e-7)


@pytest.mark.parametrize("settings", SETTINGS)
def test_an_update_reads_no_value(settings):
    with FakeTensorMode() as fake:  # any look at a value raises, and so does a shape that depends on one
        batch = {key: torch.empty(values.shape, dtype=values.dtype) for key, values in AWKWARD.items()}
        counting = scorer(check=False, **settings)
        for start in (0, 6):
            counting.update(**batch, ids=range(start, start + 6))
        assert fake.is_our_fake(batch["probs"])


def test_the_operations_do_not_grow_with_the_batch():
    counts = []
    for images in (2, 6):
        batch, counting = calibrated(part(AWKWARD, slice(images))), scorer()
        with Operations() as operations:
            counting.update(**batch)
        counts.append(operations.count)
    assert counts[0] == counts[1] > 0


@cuda
@pytest.mark.parametrize("settings", SETTINGS)
def test_cuda_gives_the_scores_of_the_cpu(settings):
    batch = awkward((48, 64))
    counting = in_batches({key: values.cuda() for key, values in batch.items()}, **settings)
    assert_same(counting.compute(), scores(batch, **settings), 1e-3)


@cuda
def test_cuda_gives_the_coverage_of_the_cpu():
    found, expected = (scores(calibrated(awkward((48, 64)), device)) for device in ("cuda", "cpu"))
    for task in ("segmentation", "depth"):
        assert_same(found[task]["calibrated"], expected[task]["calibrated"], 1e-3)


@cuda
def test_an_update_does_not_wait_for_cuda():
    batch, counting = {key: values.cuda() for key, values in AWKWARD.items()}, scorer(check=False)
    counting.update(**batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        counting.update(**batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert counting.compute()["images"] == 12
