"""The models that a student learns from, and the cache of their outputs."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from segdepth.core.batch import Batch
from segdepth.core.camera import Camera
from segdepth.core.errors import SegdepthError
from segdepth.core.fusion import fuse
from segdepth.inference.cache import FeatureCache, TensorCache
from segdepth.inference.engine import Engine
from segdepth.models.encoder import Encoder
from segdepth.models.ensemble import share_frozen_encoders
from segdepth.models.folder import open_model
from segdepth.models.model import Model
from segdepth.models.network import Network
from segdepth.models.preprocess import Preprocess
from segdepth.storage.fingerprint import tensors_digest

CACHE_FORMAT = 1  # raise it when the same teacher would give other targets


@dataclass(frozen=True)
class Targets:
    """The teacher's float32 maps. Those of a task that it lacks are None.

    Attributes:
        probs: (B, C, h, w), the mean over the samples.
        depth: (B, h, w), metres.
        depth_var: (B, h, w), square metres: the mean variance plus the variance of the means.
    """

    probs: Tensor | None = None
    depth: Tensor | None = None
    depth_var: Tensor | None = None


class Teacher:
    """The ensemble of some models, uncalibrated. It takes each view whole, as the student does.

    Members that segdepth did not build keep their own preprocessing, and stay where they are.
    """

    def __init__(self, models: Sequence[Model], seed: int) -> None:
        self.models = [_as_teacher(model) for model in models]
        share_frozen_encoders(self.models)
        self.engine = Engine(self.models, seed=seed)
        self.domain, self.description = self.engine.domain, self.engine.describe()
        self.uses_camera = any(model.uses_camera for model in models)

    def __reduce__(self) -> tuple[Any, ...]:
        # The models of transformers do not survive pickling, so another process reads them itself.
        keys = ("samples", "preprocess", "augmentation")
        sources = [(model.source, {key: getattr(model, key) for key in keys}) for model in self.models]
        return _reopen, (sources, self.engine.seed)

    def attach(self, student: Network, device: torch.device) -> None:
        """Move to the student's device, and use the student's encoder wherever it has the same frozen one."""
        share_frozen_encoders([Model.of(student), *self.models])
        for model in filter(is_ours, self.models):
            for network in model.networks:
                network.to(device)

    @torch.no_grad()
    def __call__(
        self, images: Tensor, focal: Tensor, size: tuple[int, int], known: dict[Encoder, Sequence[Tensor]]
    ) -> Targets:
        """Return maps at `size` for uint8 (B, H, W, 3).

        Args:
            focal: float32 (B,), focal lengths in pixels, or 0 where the camera is unknown.
            known: Features that are already computed for the images.
        """
        if not self.uses_camera:
            return self._targets(Batch(images), size, known)
        each = []
        for index, length in enumerate(focal.tolist()):  # a batch has one camera
            camera = Camera(length, width=images.shape[2], height=images.shape[1]) if length else None
            own: dict[Encoder, Sequence[Tensor]] = {
                encoder: [level[index : index + 1] for level in maps] for encoder, maps in known.items()
            }
            each.append(vars(self._targets(Batch(images[index : index + 1], camera=camera), size, own)))
        present = [name for name, maps in each[0].items() if maps is not None]
        return Targets(**{name: torch.cat([one[name] for one in each]) for name in present})

    def _targets(self, batch: Batch, size: tuple[int, int], known: dict[Encoder, Sequence[Tensor]]) -> Targets:
        """Run the teacher and fuse its samples at `size`. `known` has encoder features that are already computed."""
        fused = fuse(self.engine.samples(batch, _KnownFeatures(known)), size)
        maps = fused.probs, fused.depth, fused.depth_var
        return Targets(*(None if each is None else each.to(batch.images.device) for each in maps))


def is_ours(model: Model) -> bool:
    """Return whether all members are networks that segdepth built."""
    return all(isinstance(member, Network) for member in model.members)


def _as_teacher(model: Model) -> Model:
    """Return the model without its calibration. Our networks are copied, since they are going to be moved."""
    if model.domain.has_depth and model.depth_kind != "metric":
        raise SegdepthError(f"{model.name} predicts {model.depth_kind} depth, so it cannot teach a student metres.")
    if is_ours(model):
        model = replace(model, members=deepcopy(model.members), preprocess=Preprocess())
    return replace(model, calibration=None)


def _reopen(sources: Sequence[tuple[str, dict[str, Any]]], seed: int) -> Teacher:
    return Teacher([replace(open_model(source), **settings) for source, settings in sources], seed)


class _KnownFeatures(FeatureCache):
    """Hands the samplers the features that the student has computed already."""

    def __init__(self, known: dict[Encoder, Sequence[Tensor]]) -> None:
        super().__init__(0)
        self.known = known

    def features(self, encoder: Encoder, pixels: Tensor) -> list[Tensor]:
        return list(self.known[encoder]) if encoder in self.known else encoder(pixels)


class TargetCache:
    """Stores the targets of each view, with probabilities in float16. Fresh targets are rounded in the same way.

    Args:
        encoder: The student's, whose rounded features the teacher may be given.
        precision: In which the teacher runs.
    """

    def __init__(self, teacher: Teacher, images: int, encoder: Encoder, precision: str) -> None:
        self.teacher, self.encoder = teacher, encoder
        about = teacher.description
        key = [CACHE_FORMAT, about["digest"], encoder.digest(), precision]
        self.files = TensorCache(key, f"the predictions of the teacher {about['name']}", images, required=True)

    def targets(self, images: Tensor, focal: Tensor, size: tuple[int, int], features: Sequence[Tensor]) -> Targets:
        """Return the targets at `size` for uint8 (B, H, W, 3), their focal lengths and their features."""
        each = [
            self._maps(image, focal[index : index + 1], size, [level[index : index + 1] for level in features])
            for index, image in enumerate(images)
        ]
        maps = {name: torch.cat([one[name].float() for one in each]).to(images.device) for name in each[0]}
        if "probs" in maps:
            maps["probs"] /= maps["probs"].sum(1, keepdim=True)
        return Targets(**maps)

    def _maps(
        self, image: Tensor, focal: Tensor, size: tuple[int, int], features: Sequence[Tensor]
    ) -> dict[str, Tensor]:
        """Return the teacher's targets for one image from the cache, computing and storing them if need be."""
        digest = tensors_digest(
            {"image": image, "focal": focal} if self.teacher.uses_camera else {"image": image}, size
        )
        if stored := self.files.load(digest):
            return stored
        maps = {
            name: (tensor.half() if name == "probs" else tensor).cpu().contiguous()
            for name, tensor in vars(self.teacher(image[None], focal, size, {self.encoder: features})).items()
            if tensor is not None
        }
        self.files.store(digest, maps)
        return maps
