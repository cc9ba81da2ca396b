"""The fusion of class probabilities, rearranged for a CPU's caches. `core.fusion.ClassAccumulator` defines it."""

import math

import torch
from torch import Tensor

from segdepth.core.devices import empty_float, row_chunks
from segdepth.core.sample import LOWEST_LOGIT, TINY, Sample, entropy, top_class
from segdepth.core.transforms import RowChunk

_CHUNK_FACTOR = 2  # twice the usual chunk, since each one takes many small operations
_LEAST_BITS = -100  # keeps the products clear of slow subnormal numbers


class ChunkedClassAccumulator:
    """Sums of probabilities and entropies for `rows` of an image of `size`, updated in place a few rows at a time."""

    def __init__(self, first: Sample, size: tuple[int, int], rows: slice) -> None:
        assert first.class_scores is not None
        (batch, classes, _, _), device = first.class_scores.shape, first.class_scores.device
        height, width = rows.stop - rows.start, size[1]
        self.size, self.rows, self.count = size, rows, 0
        self.probs = empty_float((batch, classes, height, width), device).zero_()
        self.entropy = self.probs.new_zeros(batch, height, width)
        self.chunks = list(row_chunks(height, batch * classes * width // _CHUNK_FACTOR, device))

    def add(self, sample: Sample) -> None:
        self.count += 1
        for chunk in self.chunks:
            rows = slice(self.rows.start + chunk.start, self.rows.start + chunk.stop)
            if sample.logits is None:
                probs = sample.probs_at(self.size, rows)
                self.probs[:, :, chunk] += probs
                self.entropy[:, chunk] += entropy(probs)
            else:
                weights, factor, nats = _softmax(self._base_two_logits(sample.logits, rows))
                self.probs[:, :, chunk].addcmul_(weights, factor)
                self.entropy[:, chunk] += nats

    def finish(self, temperature: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return what `ClassAccumulator.finish` does. The sums are overwritten."""
        total = self.entropy.div_(self.count)
        epistemic = torch.zeros_like(total)
        labels = torch.empty_like(total, dtype=torch.int64)
        for chunk in self.chunks:
            probs = self.probs[:, :, chunk]
            if self.count > 1:
                fused = entropy(probs.div_(self.count))
                epistemic[:, chunk] = (fused - total[:, chunk]).clamp_(min=0)
                total[:, chunk] = fused
            if temperature != 1:
                share = epistemic[:, chunk] / total[:, chunk].clamp(min=TINY)
                bits = _subtract_max(probs.clamp(min=TINY).log2_().div_(temperature))
                weights, factor, total[:, chunk] = _softmax(bits)
                torch.mul(weights, factor, out=probs)
                epistemic[:, chunk] = share.clamp_(max=1) * total[:, chunk]
            labels[:, chunk] = top_class(probs)[1]
        return self.probs, labels, total, epistemic

    def _base_two_logits(self, logits: Tensor, rows: slice) -> Tensor:
        """Return some rows of the upsampled logits in base 2, shifted to lie between `_LEAST_BITS` and 0."""
        chunk = RowChunk(logits.shape[2], self.size, rows)
        part = logits[:, :, chunk.source].float().contiguous()
        part = (part - part.amax(1, keepdim=True)).mul_(1 / math.log(2)).clamp_(min=LOWEST_LOGIT)
        bits = chunk.resize(part)
        if part.amin() >= _LEAST_BITS:  # interpolation stays within its sources' range
            return bits
        return _subtract_max(bits)


def _subtract_max(bits: Tensor) -> Tensor:
    return bits.sub_(bits.amax(1, keepdim=True)).clamp_(min=_LEAST_BITS)


def _softmax(bits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Compute a softmax and its entropy with one exponential and no logarithm per value. `bits` is overwritten.

    Args:
        bits: Logits in base 2, (B, C, H, W), from `_LEAST_BITS` to 0.

    Returns:
        Weights (B, C, H, W), the factor (B, 1, H, W) that makes them probabilities, and the entropy (B, H, W) in nats.
    """
    weights = bits.exp2()
    total = weights.sum(1, keepdim=True)
    in_bits = total.log2() - bits.mul_(weights).sum(1, keepdim=True) / total
    return weights, total.reciprocal(), in_bits[:, 0].clamp_(min=0).mul_(math.log(2))
