"""`Decoder` on a CPU, for any number of heads, without a full-size map of its width."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import Function, once_differentiable

from segdepth.core.devices import empty_float, row_chunks
from segdepth.core.transforms import taps
from segdepth.models.decoder import Decoder
from segdepth.models.fast.layers import is_unmodified, masks_of
from segdepth.models.neck import channels_first, channels_last


def _training_tail(head: Decoder, total: Tensor) -> Tensor:
    """Run a head's last layers in training, from (N, width) to (N, outputs). BatchNorm's statistics are updated."""
    norm, count = head.norm, len(total)
    assert norm.running_mean is not None and norm.running_var is not None and norm.num_batches_tracked is not None
    with torch.no_grad():
        mean, variance = _statistics(total)
        norm.num_batches_tracked += 1
        momentum = 1 / int(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
        norm.running_mean.lerp_(mean, momentum)
        norm.running_var.lerp_(variance * count / (count - 1), momentum)
    parameters = norm.weight, norm.bias, head.output.weight.flatten(1), head.output.bias
    return _Tail.apply(total, *parameters, mean, (variance + norm.eps).rsqrt(), masks_of(head.dropout))


def _statistics(total: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and variance over the rows. `torch.var_mean` is several times slower."""
    mean = total.mean(0)
    return mean, torch.stack([(total[chunk] - mean).square_().sum(0) for chunk in _chunks(total)]).sum(0) / len(total)


def _chunks(total: Tensor) -> list[slice]:
    return list(row_chunks(len(total), total.shape[1], total.device))


class _Tail(Function):
    """BatchNorm, ReLU, dropout and the output layer, in chunks. Only the input is kept for the backward pass.

    `mean` and `precision` (1 / deviation) are those of `total`, whose gradient includes the path through them.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        total, gain, shift, weight, bias, mean, precision, masks = inputs
        ctx.save_for_backward(total, gain, shift, weight, mean, precision)
        ctx.masks = masks
        scale, scores = gain * precision, total.new_empty(len(total), len(weight))
        for chunk in _chunks(total):
            hidden = torch.addcmul(shift, total[chunk] - mean, scale).relu_()
            torch.addmm(bias, masks(hidden), weight.T, out=scores[chunk])
        return scores

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        total, gain, shift, weight, mean, precision = ctx.saved_tensors
        scale, masks, upstream = gain * precision, ctx.masks.again(), upstream.contiguous()
        d_total = empty_float(total.shape, total.device)
        d_gain, d_shift, d_weight = map(torch.zeros_like, (gain, shift, weight))
        for chunk in _chunks(total):
            centred = total[chunk] - mean
            hidden = torch.addcmul(shift, centred, scale).relu_()
            slope = hidden.sign().mul_(masks.draw(hidden.shape)) if masks else hidden.sign()
            d_weight.addmm_(upstream[chunk].T, hidden.mul_(slope))
            d_normed = torch.mm(upstream[chunk], weight, out=d_total[chunk]).mul_(slope)
            d_shift += d_normed.sum(0)
            d_gain += centred.mul_(d_normed).sum(0)
        d_gain *= precision
        through_mean, through_variance = -scale * d_shift / len(total), -scale * precision * d_gain / len(total)
        for chunk in _chunks(total):
            d_total[chunk].mul_(scale).addcmul_(total[chunk] - mean, through_variance).add_(through_mean)
        return d_total, d_gain, d_shift, d_weight, upstream.sum(0), None, None, None


# Above this, folding is a few percent of a head's work, and not worth memory that grows with the members.
_MANY_CELLS = 2**16


def is_pyramid(features: Sequence[Tensor]) -> bool:
    """Return whether the maps differ in size, so that there is something to upsample."""
    return features[0].shape[2:].numel() > features[-1].shape[2:].numel()


def is_foldable(head: nn.Module) -> bool:
    """Return whether a head is a `Decoder` with the layers that it was built with."""
    if not isinstance(head, Decoder) or not is_unmodified(head):
        return False
    return type(head.norm) is nn.BatchNorm2d and type(head.dropout) is nn.Dropout


class FastDecoder:
    """Runs decoder heads on one set of features.

    It treats upsampling as a weighted sum of rows: four for each coarse stage, from one table of all their cells.

    One `embedding_bag` then upsamples and adds all stages, for any chunk of pixels. Without gradients, a chunk goes
    through the whole head while it is in the cache.
    """

    def __init__(self, features: Sequence[Tensor]) -> None:
        self.features, self._shape = features, (len(features[0]), *features[0].shape[2:], -1)
        self._fine, *self._coarse = (channels_last(maps).flatten(0, 2) for maps in features)
        self._cells, self._weights = _sources(features)
        self._table: Tensor | None = None

    def __call__(self, head: nn.Module) -> Tensor:
        """Return `head(features)`."""
        assert isinstance(head, Decoder)
        if head.norm.training != torch.is_grad_enabled() or not is_foldable(head):
            return head(self.features)
        return channels_first((self._train if head.norm.training else self._predict)(head).view(self._shape))

    def _predict(self, head: Decoder) -> Tensor:
        (fine, *coarse), bias = _folded(head, keep=len(self._fine) < _MANY_CELLS)
        counts = [len(cells) for cells in self._coarse]
        if self._table is None:  # the heads share it, since new memory costs page faults
            self._table = empty_float((sum(counts), len(bias)), bias.device)
        parts = self._table.split(counts)
        for cells, weight, part in zip(self._coarse, coarse, parts, strict=True):
            torch.mm(cells, weight.T, out=part)
        parts[-1].add_(bias)  # a stage's four weights add up to 1
        masks, scores = masks_of(head.dropout), self._fine.new_empty(len(self._fine), head.output.out_channels)
        for chunk in row_chunks(len(scores), len(bias), scores.device):
            hidden = self._upsampled(self._table, chunk).addmm_(self._fine[chunk], fine.T).relu_()
            scores[chunk] = F.linear(masks(hidden), head.output.weight.flatten(1), head.output.bias)
        return scores

    def _train(self, head: Decoder) -> Tensor:
        (fine, *coarse), bias = head.fold()
        parts = [F.linear(cells, weight) for cells, weight in zip(self._coarse, coarse, strict=True)]
        table = torch.cat([*parts[:-1], parts[-1] + bias])
        return _training_tail(head, self._upsampled(table, slice(None)).addmm_(self._fine, fine.T))

    def _upsampled(self, table: Tensor, chunk: slice) -> Tensor:
        return F.embedding_bag(self._cells[chunk], table, per_sample_weights=self._weights[chunk], mode="sum")


def _sources(features: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the indices and weights (N, k) that upsample all coarser maps bilinearly to the finest."""
    batch, _, height, width = features[0].shape
    images, cells, weights, start = torch.arange(batch, device="cpu").view(-1, 1, 1, 1, 1), [], [], 0
    for maps in features[1:]:
        high, wide = maps.shape[2:]
        (rows, down), (columns, across) = taps(high, height), taps(wide, width)
        cells.append((start + (images * high + rows[:, None, :, None]) * wide + columns[:, None]).view(-1, 4))
        weights.append((down[:, None, :, None] * across[:, None]).view(-1, 4).repeat(batch, 1))
        start += batch * high * wide
    return torch.cat(cells, 1), torch.cat(weights, 1)


@dataclass(frozen=True)
class _Fold:
    fingerprint: Tensor
    weights: list[Tensor]
    bias: Tensor


_FOLDS: WeakKeyDictionary[Decoder, _Fold] = WeakKeyDictionary()


def _folded(head: Decoder, keep: bool) -> tuple[list[Tensor], Tensor]:
    """Return `head.fold_with_norm()`. With `keep`, it is cached until a weight changes."""
    fingerprint, fold = _fingerprint(head), _FOLDS.get(head)
    if fold is None or not torch.equal(fold.fingerprint, fingerprint):
        fold = _Fold(fingerprint, *head.fold_with_norm())
    if keep:
        _FOLDS[head] = fold
    return fold.weights, fold.bias


def _fingerprint(head: Decoder) -> Tensor:
    """Summarise the weights, since torch's version counters miss changes through `.data` and BatchNorm's own."""
    tensors = [tensor for tensor in (*head.parameters(), *head.buffers()) if tensor.ndim in (1, 2)]
    sums = [t if t.ndim == 1 else t @ torch.linspace(1, 2, t.shape[1], out=t.new_empty(0)) for t in tensors]
    return torch.cat([*sums, sums[0].new_tensor([head.norm.eps])])
