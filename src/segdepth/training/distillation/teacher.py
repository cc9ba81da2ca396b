"""The models that a student learns from, and the cache of their outputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from segdepth.core.chunked_fusion import fuse
from segdepth.inference.cache import FeatureCache, TensorCache
from segdepth.inference.ensemble import share_frozen_encoders
from segdepth.inference.predictor import Predictor, describe, draw_samples
from segdepth.models.encoder import Encoder
from segdepth.models.folder import open_model
from segdepth.models.model import Model
from segdepth.models.network import Network
from segdepth.models.preprocess import Preprocess
from segdepth.storage.fingerprint import tensors_digest


@dataclass(frozen=True)
class Answers:
    """float32 maps; an absent task's are None.

    Attributes:
        probs: (B, C, h, w), the mean over the samples.
        depth: (B, h, w), metres.
        depth_var: (B, h, w), square metres: the mean variance plus the variance of the means.
    """

    probs: Tensor | None = None
    depth: Tensor | None = None
    depth_var: Tensor | None = None


class Teacher:
    """Several models make a deep ensemble. It is uncalibrated, and takes each view whole, as the student does."""

    def __init__(
        self, names: Sequence[str | Path], samples: int | None, seed: int, models: Sequence[Model] = ()
    ) -> None:
        """`models` are those behind `names`, if they are open already."""
        self.names, self.samples, self.seed = names, samples, seed
        self.models = [
            replace(model, calibration=None, intake=Preprocess()) for model in models or map(open_model, names)
        ]
        share_frozen_encoders(self.models)
        self.predictor = Predictor(*self.models, samples=samples, seed=seed)
        self.description = describe(self.predictor)

    def __reduce__(self) -> tuple[Any, ...]:
        # The models of transformers do not survive pickling, so another process reads them itself.
        return Teacher, (self.names, self.samples, self.seed)

    def join(self, student: Network, device: torch.device) -> None:
        """Moves to the student's device, and takes the student's encoder wherever it has the same frozen one."""
        share_frozen_encoders([Model.of(student), *self.models])
        for model in self.models:
            for member in model.members:
                member.to(device)

    @torch.no_grad()
    def __call__(self, images: Tensor, size: tuple[int, int], known: dict[Encoder, Sequence[Tensor]]) -> Answers:
        """Maps at `size` for uint8 (B, H, W, 3). `known` has the features of these images that are at hand."""
        fused = fuse(draw_samples(self.predictor, images, _Known(known)), size)
        return Answers(fused.probs, fused.depth, fused.depth_var)


class _Known(FeatureCache):
    """Hands the samplers the features that the student has computed already."""

    def __init__(self, known: dict[Encoder, Sequence[Tensor]]) -> None:
        super().__init__(0)
        self.known = known

    def features(self, encoder: Encoder, pixels: Tensor) -> list[Tensor]:
        return list(self.known[encoder]) if encoder in self.known else encoder(pixels)


CACHE_FORMAT = 1  # raise it when the same teacher comes to answer differently


class AnswerCache:
    """One file for each view, with the probabilities in float16. An answer is the same whether it was stored or not.

    Args:
        encoder: The student's, whose rounded features the teacher may be given.
        precision: In which the teacher runs.
    """

    def __init__(self, teacher: Teacher, images: int, encoder: Encoder, precision: str) -> None:
        self.teacher, self.encoder = teacher, encoder
        about = teacher.description
        key = [CACHE_FORMAT, about["digest"], encoder.digest(), precision]
        self.shelf = TensorCache(key, f"the answers of the teacher {about['name']}", images, required=True)

    def answers(self, images: Tensor, size: tuple[int, int], features: Sequence[Tensor]) -> Answers:
        """For uint8 (B, H, W, 3) and the encoder's maps of them."""
        each = [
            self._maps(image, size, [level[index : index + 1] for level in features])
            for index, image in enumerate(images)
        ]
        maps = {name: torch.cat([one[name] for one in each]).to(images.device).float() for name in each[0]}
        if "probs" in maps:
            maps["probs"] /= maps["probs"].sum(1, keepdim=True)
        return Answers(**maps)

    def _maps(self, image: Tensor, size: tuple[int, int], features: Sequence[Tensor]) -> dict[str, Tensor]:
        digest = tensors_digest({"image": image}, size)
        if stored := self.shelf.load(digest):
            return stored
        maps = {
            name: (tensor.half() if name == "probs" else tensor).cpu().contiguous()
            for name, tensor in vars(self.teacher(image[None], size, {self.encoder: features})).items()
            if tensor is not None
        }
        self.shelf.store(digest, maps)
        return maps
