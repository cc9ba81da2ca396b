"""A teacher's answers for fixed views, kept on disk beside the features."""

from collections.abc import Sequence

import torch
from torch import Tensor

from segdepth.core.digests import tensors_digest
from segdepth.inference.cache import TensorCache
from segdepth.models.encoder import Encoder
from segdepth.training.distillation.teacher import Answers, Teacher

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
