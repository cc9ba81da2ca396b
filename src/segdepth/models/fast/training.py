"""A decoder's BatchNorm, ReLU, dropout and output layer in training, in bands. Only their input is kept."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from segdepth.core.bands import empty_float, row_chunks
from segdepth.models.decoder import Decoder
from segdepth.models.fast.masks import masks_of


def normalise_and_score(head: Decoder, total: Tensor) -> Tensor:
    """The fused cells, float32 (N, width), to scores (N, outputs). It updates the BatchNorm's running statistics."""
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
    """`torch.var_mean` over the rows, which is several times slower."""
    mean = total.mean(0)
    return mean, torch.stack([(total[run] - mean).square_().sum(0) for run in _runs(total)]).sum(0) / len(total)


def _runs(total: Tensor) -> list[slice]:
    return list(row_chunks(len(total), total.shape[1], total.device))


class _Tail(Function):
    """`mean` and `precision` (1 / deviation) are those of `total`; its gradient includes the way through them."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        total, gain, shift, weight, bias, mean, precision, masks = inputs
        ctx.save_for_backward(total, gain, shift, weight, mean, precision)
        ctx.masks = masks
        scale, scores = gain * precision, total.new_empty(len(total), len(weight))
        for run in _runs(total):
            hidden = torch.addcmul(shift, total[run] - mean, scale).relu_()
            torch.addmm(bias, masks(hidden), weight.T, out=scores[run])
        return scores

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        total, gain, shift, weight, mean, precision = ctx.saved_tensors
        scale, masks, upstream = gain * precision, ctx.masks.again(), upstream.contiguous()
        d_total = empty_float(total.shape, total.device)
        d_gain, d_shift, d_weight = map(torch.zeros_like, (gain, shift, weight))
        for run in _runs(total):
            centred = total[run] - mean
            hidden = torch.addcmul(shift, centred, scale).relu_()
            slope = hidden.sign().mul_(masks.draw(hidden.shape)) if masks else hidden.sign()
            d_weight.addmm_(upstream[run].T, hidden.mul_(slope))
            d_normed = torch.mm(upstream[run], weight, out=d_total[run]).mul_(slope)
            d_shift += d_normed.sum(0)
            d_gain += centred.mul_(d_normed).sum(0)
        d_gain *= precision
        through_mean, through_variance = -scale * d_shift / len(total), -scale * precision * d_gain / len(total)
        for run in _runs(total):
            d_total[run].mul_(scale).addcmul_(total[run] - mean, through_variance).add_(through_mean)
        return d_total, d_gain, d_shift, d_weight, upstream.sum(0), None, None, None
