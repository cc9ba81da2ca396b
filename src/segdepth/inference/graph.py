"""The computation from a uint8 batch to fused, calibrated maps. Prediction runs it, and ONNX export traces it."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from segdepth.core.calibration import Calibration, FeatureLevel
from segdepth.core.camera import Camera
from segdepth.core.devices import derive_seed, is_tracing, suits_stacking
from segdepth.core.fusion import fuse
from segdepth.core.prediction import Prediction
from segdepth.core.sample import Sample
from segdepth.inference.samplers import Augmented, Sampler, Windows, tiles
from segdepth.models.fast.layers import has_only_known_code
from segdepth.models.fast.members import can_stack, stacked_samples
from segdepth.models.member import FeatureSource, Inputs, Member
from segdepth.models.model import Model
from segdepth.models.network import Network
from segdepth.models.preprocess import Preprocess

# Attention grows with the square of the pixels, so a larger image is taken in windows.
MAX_WHOLE_PIXELS = 2**24
_LARGE_IMAGE_WINDOWS = Preprocess(mode="windows", size=(1024, 1024), overlap=0.125)
_MAX_ENLARGEMENT = 2.5  # of each side; a phone's ultra-wide lens needs about 2.2


class Graph(nn.Module):
    """Preprocessing, sampling, fusion and calibration, for the members of some models.

    Args:
        seed: For members that draw random samples.
    """

    def __init__(self, models: Sequence[Model], calibration: Calibration | None, seed: int = 0) -> None:
        super().__init__()
        self.models, self.calibration, self.seed = models, calibration, seed
        self.members = nn.ModuleList(member for model in models for member in model.members)
        self.detector = models[0].detector if calibration and calibration.familiarity else None

    def forward(self, images: Tensor, camera: Camera | None = None, cache: FeatureSource | None = None) -> Prediction:
        """Return the batched prediction for uint8 (B, H, W, 3). The other arguments are as in `Inputs`."""
        if self.calibration and self.calibration.ignores_camera:
            camera = None
        inputs = Inputs(images, cache=cache, camera=camera)
        calibration = self.calibration and self.calibration.for_camera(camera)
        fused = fuse(self.samples(inputs, in_order=False), inputs.size, calibration)
        unfamiliarity = None
        if self.detector and calibration and calibration.familiarity:
            features = self.pooled_features(inputs, calibration.familiarity.features)
            assert features is not None
            self.detector = self.detector.to(images.device)  # the members may have been moved
            unfamiliarity = self.detector.unfamiliarity(features)
        return replace(fused, unfamiliarity=unfamiliarity, calibration=calibration)

    def samples(self, inputs: Inputs, in_order: bool = True) -> Iterator[Sample]:
        """Yield every sample of every member. Unless `in_order`, members of one architecture may run together."""
        for model, sampler in self._samplers(together=not in_order and suits_stacking(inputs.images)):
            preprocess = preprocess_for(model, inputs.size, inputs.camera)
            if preprocess.mode == "windows":
                assert preprocess.size is not None
                sampler = Windows(partial(_one_by_one, sampler), preprocess.size, preprocess.overlap)
            sampler = Augmented(sampler, model.augmentation)
            yield from sampler(replace(inputs, preprocess=preprocess))

    def pooled_features(self, inputs: Inputs, level: FeatureLevel) -> Tensor | None:
        """Return the first member's float32 (B, C) features for out-of-distribution detection, if it has any."""
        member = self.models[0].members[0]
        preprocess = preprocess_for(self.models[0], inputs.size, inputs.camera)
        if preprocess.mode != "windows":
            return member.pooled_features(replace(inputs, preprocess=preprocess), level)
        assert preprocess.size is not None
        windows = (inputs.window(*tile) for tile in tiles(inputs, preprocess.size, preprocess.overlap))
        pooled = [features for window in windows if (features := member.pooled_features(window, level)) is not None]
        return torch.stack(pooled).mean(0) if pooled else None

    def has_only_known_code(self) -> bool:
        """Return False if any of the user's code runs in it: a wrapped model, a hook, or a layer of their own."""
        members = (member for model in self.models for member in model.members)
        return all(member.is_capturable for member in members) and has_only_known_code(self)

    def _samplers(self, together: bool) -> Iterator[tuple[Model, Sampler]]:
        """Yield a sampler for each member, or with `together` for each run of members that can be stacked."""
        waiting = deque((model, member) for model in self.models for member in model.members)
        count = len(waiting)
        while waiting:
            seed = derive_seed(self.seed, count - len(waiting))
            model, member = waiting.popleft()
            group = [member]
            while together and waiting and _run_together(model, member, *waiting[0]):
                group.append(waiting.popleft()[1])
            if len(group) > 1:
                yield model, partial(stacked_samples, cast(list[Network], group))
            else:
                yield model, partial(member.samples, draws=model.samples, seed=seed)


def _run_together(model: Model, member: Member, other_model: Model, other: Member) -> bool:
    same_input = (model.preprocess, model.augmentation) == (other_model.preprocess, other_model.augmentation)
    return same_input and can_stack(member, other)


def _one_by_one(sampler: Sampler, inputs: Inputs) -> Iterator[Sample]:
    """Split the stacks, whose sizes may differ from one window to the next."""
    for stack in sampler(inputs):
        yield from stack.split()


def preprocess_for(model: Model, size: tuple[int, int], camera: Camera | None = None) -> Preprocess:
    """Return the model's preprocessing for images of `size`.

    Through a wider lens than the network was trained on, the working size grows, so that things look as large in
    pixels as they did in training.
    """
    preprocess, trained = model.preprocess, model.members[0].focal_range
    if camera and trained and preprocess.size and preprocess.mode == "resize":
        factor = min(trained[0] / (camera.relative_focal * math.sqrt(math.prod(preprocess.size))), _MAX_ENLARGEMENT)
        if factor > 1:
            return preprocess.model_copy(update={"size": tuple(round(factor * side) for side in preprocess.size)})
    if model.preprocess.mode == "whole" and not is_tracing() and size[0] * size[1] > MAX_WHOLE_PIXELS:
        return _LARGE_IMAGE_WINDOWS
    return model.preprocess
