"""The fusion of class probabilities, rearranged for a CPU's caches. `core.fusion.ClassAccumulator` defines it.

A few rows at a time go through every sample and the temperature, in three buffers that stay in the cache. Maps here
have their rows first: (rows, B, C, W). Logits are in bits, since torch's exp2 is twice as fast as its exp on AMD.
"""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from segdepth.core.devices import empty_float
from segdepth.core.sample import LOWEST_LOGIT, TINY, Sample, top_class
from segdepth.core.transforms import taps

_VALUES_PER_THREAD = 2**17
_MAX_WAITING_VALUES = 2**24
_NATS_PER_BIT = math.log(2)
_LEAST_LOGIT = -100  # keeps the products clear of slow subnormal numbers


class ChunkedClassAccumulator:
    """Sums of probabilities and entropies for `rows` of an image of `size`. Samples wait, and are added together."""

    def __init__(self, first: Sample, size: tuple[int, int], rows: slice) -> None:
        assert first.class_scores is not None
        (batch, classes, _, _), device = first.class_scores.shape, first.class_scores.device
        height, width = rows.stop - rows.start, size[1]
        self.size, self.rows, self.count = size, rows, 0
        self.probs = empty_float((batch, classes, height, width), device)
        self._entropy = self.probs.new_zeros(height, batch, 1, width)
        self._step = min(height, max(1, _VALUES_PER_THREAD * torch.get_num_threads() // (batch * classes * width)))
        self._waiting: list[_Scores] = []

    def add(self, sample: Sample) -> None:
        scores = _Scores(sample, self.size, self.rows, _Entropy(self._entropy, self._step))
        self._waiting.append(scores)
        self.count += 1
        held = sum(each.maps.numel() + 2 * self._entropy.numel() for each in self._waiting)
        if not scores.is_copy or held > _MAX_WAITING_VALUES:
            for _, target, sums, _, _ in self._sums():
                target.copy_(sums)

    def finish(self, temperature: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return what `ClassAccumulator.finish` does. The sums are overwritten."""
        mixture, tempered, labels = _Entropy(self._entropy, self._step), _Entropy(self._entropy, self._step), []
        for index, target, probs, logits, spare in self._sums():
            if self.count > 1:
                mixture.of_probs(index, probs.mul_(1 / self.count), logits, spare)
            elif temperature != 1:
                torch.clamp(probs, min=TINY, out=logits).log2_()
            if temperature != 1:
                factor = tempered.of_logits(index, _subtract_max(logits, temperature), probs)
                probs.mul_(factor)
            labels.append(top_class(probs.flatten(0, 1).unsqueeze(2))[1])
            target.copy_(probs)
        total = mixture.nats() if self.count > 1 else self._entropy
        epistemic = (total - self._entropy / self.count).clamp_(min=0)
        if temperature != 1:
            share, total = epistemic.div_(total.clamp(min=TINY)).clamp_(max=1), tempered.nats()
            epistemic = share.mul_(total)
        maps = torch.cat(labels).view(total.shape), total, epistemic
        best, total, epistemic = (each[:, :, 0].transpose(0, 1).contiguous() for each in maps)
        return self.probs, best, total, epistemic

    def _sums(self) -> Iterator[tuple[int, Tensor, Tensor, Tensor, Tensor]]:
        """Yield each chunk's index, its part of `probs`, its summed probabilities, and two free buffers."""
        waiting, self._waiting = self._waiting, []
        targets = self.probs.permute(2, 0, 1, 3).split(self._step)
        sums, values, weights = self.probs.new_empty(3, *targets[0].shape)
        for index, target in enumerate(targets):
            if len(target) < self._step:
                sums, values, weights = (each[: len(target)] for each in (sums, values, weights))
            is_empty = self.count == len(waiting)
            if not is_empty:
                sums.copy_(target)
            for scores in waiting:
                part, factor = scores.read(index, values, sums if is_empty else weights)
                if is_empty:
                    torch.mul(part, factor, out=sums)
                else:
                    sums.addcmul_(part, factor)
                is_empty = False
            yield index, target, sums, values, weights
        for scores in waiting:
            self._entropy += scores.entropy.nats()


class _Entropy:
    """The entropies of a map shaped as `like`, (H, B, 1, W), whose sums are taken in chunks of `step` rows."""

    def __init__(self, like: Tensor, step: int) -> None:
        self.step, self._totals, self._products = step, torch.empty_like(like), torch.empty_like(like)
        self._chunks = list(zip(self._totals.split(step), self._products.split(step), strict=True))

    def of_logits(self, index: int, logits: Tensor, weights: Tensor) -> Tensor:
        """Take a chunk from logits between `_LEAST_LOGIT` and 0, which are overwritten. It needs no logarithm of each.

        Returns:
            The factor (rows, B, 1, W) that makes probabilities of the exponentials, which are left in `weights`.
        """
        totals, products = self._chunks[index]
        torch.sum(torch.exp2(logits, out=weights), 2, keepdim=True, out=totals)
        torch.sum(logits.mul_(weights), 2, keepdim=True, out=products)
        return totals.reciprocal()

    def of_probs(self, index: int, probs: Tensor, logarithms: Tensor, spare: Tensor) -> Tensor:
        """Take a chunk from probabilities, leave their logarithms in `logarithms`, and return a factor of 1."""
        totals, products = self._chunks[index]
        torch.clamp(probs, min=TINY, out=logarithms).log2_()
        torch.sum(torch.mul(logarithms, probs, out=spare), 2, keepdim=True, out=products)
        return totals.fill_(1)

    def nats(self) -> Tensor:
        return self._totals.log().addcdiv_(self._products, self._totals, value=-_NATS_PER_BIT).clamp_(min=0)


class _Scores:
    """A sample's logits or probabilities, for `rows` of an image of `size`.

    Attributes:
        is_copy: Whether `maps` are its own. They then have the image's width, and a product gives any of its rows.
    """

    def __init__(self, sample: Sample, size: tuple[int, int], rows: slice, entropy: _Entropy) -> None:
        assert sample.class_scores is not None
        maps = sample.class_scores.detach().permute(2, 0, 1, 3)
        self.entropy, self._are_logits, self._is_bounded = entropy, sample.logits is not None, False
        self.is_copy = (maps.shape[0], maps.shape[3]) != size
        if not self.is_copy:
            self.maps = maps[rows]
            self._chunks = self.maps.split(entropy.step)
            return
        sources, weights = (part[rows] for part in taps(len(maps), size[0]))
        first, stop = int(sources[0, 0]), int(sources[-1, 1]) + 1
        maps = maps[first:stop].float().contiguous()
        if self._are_logits:
            maps = (maps - maps.amax(2, keepdim=True)).div_(_NATS_PER_BIT).clamp_(min=LOWEST_LOGIT)
            self._is_bounded = bool(maps.amin() >= _LEAST_LOGIT)  # interpolation stays within its sources' range
        self.maps = F.interpolate(maps.flatten(1, 2), size[1], mode="linear").flatten(1)
        self._sources = (sources - first).tolist()
        self._mixture = weights.new_zeros(len(sources), len(maps)).scatter_add_(1, sources - first, weights)

    def read(self, index: int, values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return a chunk in one of the two buffers, and the factor that makes probabilities of it."""
        if self.is_copy:
            rows = slice(index * self.entropy.step, index * self.entropy.step + len(values))
            sources = slice(self._sources[rows.start][0], self._sources[rows.stop - 1][1] + 1)
            torch.mm(self._mixture[rows, sources], self.maps[sources], out=values.flatten(1))
            if self._are_logits and not self._is_bounded:
                _subtract_max(values)
        else:
            values.copy_(self._chunks[index])
            if self._are_logits:
                _subtract_max(values, _NATS_PER_BIT)
        if not self._are_logits:
            return values, self.entropy.of_probs(index, values, weights, weights)
        return weights, self.entropy.of_logits(index, values, weights)


def _subtract_max(logits: Tensor, divisor: float = 1) -> Tensor:
    """Bring logits ÷ `divisor` between `_LEAST_LOGIT` and 0, in place."""
    return logits.sub_(logits.amax(2, keepdim=True)).mul_(1 / divisor).clamp_(min=_LEAST_LOGIT)
