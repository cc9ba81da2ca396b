"""Predictions with a known truth, made without a network."""

import numpy as np
import torch
from scipy import ndimage

from segdepth import Camera, Prediction
from segdepth.core.calibration import Calibration
from segdepth.core.domain import Domain

SIZE = (60, 80)
DEVIATION = 0.12
CALIBRATION = Calibration(
    depth_interval={"level": 0.9, "frames": 50, "reach": 1.645},
    depth_trust={"risk": 0.1, "frames": 50, "threshold": 0.13, "kept": 0.6},
    class_trust={"risk": 0.1, "frames": 50, "threshold": 0.5, "kept": 0.6},
    familiarity={
        "false_alarms": 0.05,
        "frames": 50,
        "threshold": 1.0,
        "reference": "training",
        "reference_frames": 50,
        "sha256": "",
        "clears_masks": True,
    },
)


def prediction_of(depth, deviation=DEVIATION, unfamiliar=False, **changes):
    height, width = depth.shape
    parts = {
        "depth": depth,
        "depth_var": (deviation * depth) ** 2,
        "depth_var_epistemic": (deviation * depth) ** 2 / 4,
        "unfamiliarity": torch.tensor(2.0 if unfamiliar else 0.0),
        "calibration": CALIBRATION,
        "image": torch.randint(256, (height, width, 3), generator=torch.Generator().manual_seed(0)).byte(),
        "domain": Domain("room", ("wall", "=box"), depth_range=(0.1, 10)),
        "camera": Camera(max(height, width), width=width, height=height),
    }
    return Prediction(**parts | changes)


def room():
    """The true depth of a slanted wall with a box before it."""
    depth = 1 / torch.linspace(0.2, 0.4, SIZE[1]).repeat(SIZE[0], 1)
    depth[20:45, 15:40] = 1.5
    return depth


def with_errors(truth, seed=0):
    """The truth with smooth errors of `DEVIATION` at three scales. They are not drawn from the method's kernel."""
    random = np.random.default_rng(seed)
    error = random.normal() * 0.5
    for width, weight in ((12, 0.8), (3, 0.33)):
        white = random.normal(size=SIZE)
        error = error + weight * ndimage.gaussian_filter(white, width, mode="wrap") * width * 2 * np.pi**0.5
    return truth * torch.tensor(np.exp(DEVIATION * error), dtype=torch.float32)


def sampled(truth, count, seed=0):
    known = torch.zeros_like(truth)
    chosen = np.random.default_rng(seed).choice(truth.numel(), count, replace=False)
    known.view(-1)[chosen] = truth.view(-1)[chosen]
    return known
