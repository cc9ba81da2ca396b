"""A teacher's answers for fixed views, kept on disk beside the features."""

from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from segdepth.core.digests import json_digest, tensors_digest
from segdepth.inference.cache import FeatureCache, _Shelf, cache_root
from segdepth.models.encoder import Encoder
from segdepth.training.distillation.teacher import Answers, Teacher

FORMAT = 1


class AnswerCache(FeatureCache):
    """One file for each view, with the probabilities in float16. An answer is the same whether it was stored or not.

    Args:
        encoder: The student's, whose rounded features the teacher may be given.
        precision: In which the teacher runs.
    """

    def __init__(self, teacher: Teacher, images: int, encoder: Encoder, precision: str) -> None:
        super().__init__(images, required=True)
        self.teacher, self.encoder = teacher, encoder
        about = teacher.description
        key = json_digest([FORMAT, version("segdepth"), about["digest"], encoder.digest(), precision], 16)
        self.shelf = _Shelf(cache_root() / key, f"the answers of the teacher {about['name']}")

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
        file = self.shelf.path / f"{tensors_digest({'image': image}, size)[:32]}.safetensors"
        self.shelf.asked += 1
        with suppress(OSError, SafetensorError):  # absent or damaged: it is computed again
            return load_file(file)
        maps = {
            name: (tensor.half() if name == "probs" else tensor).cpu().contiguous()
            for name, tensor in vars(self.teacher(image[None], size, {self.encoder: features})).items()
            if tensor is not None
        }
        self._store(self.shelf, file, save(maps))
        return maps
