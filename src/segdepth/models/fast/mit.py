"""The Mix Transformer on a CPU. It uses the modules of transformers' `SegformerModel`, whose `forward` defines it.

Maps stay (B, h, w, C) throughout, so nothing is transposed around the convolutions.
"""

from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from segdepth.core.devices import row_chunks, suits_fast_paths
from segdepth.models.fast.layers import Masks, child_names, is_unmodified, masks_of
from segdepth.models.neck import channels_first, channels_last

_BLOCK = {"layernorm_before", "attention", "hidden_dropout", "drop_path", "layernorm_after", "mlp"}
_ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj"}
# The feed-forward layer computes a row above and below each chunk twice, so its chunks are larger than the usual ones.
_FEED_CHUNK_FACTOR = 4


def suits_mit_maps(backbone: Any, pixels: Tensor) -> bool:
    """Return whether `mit_maps` gives what the backbone itself would."""
    recomputes = any(getattr(module, "gradient_checkpointing", False) for module in backbone.modules())
    return suits_fast_paths(pixels) and _has_known_layout(backbone) and is_unmodified(backbone) and not recomputes


def _has_known_layout(backbone: Any) -> bool:
    """Return False if a release of transformers has rearranged its modules."""
    blocks = [block for stage in getattr(backbone, "stages", ()) for block in getattr(stage, "blocks", ())]
    return bool(blocks) and child_names(blocks[0]) == _BLOCK and child_names(blocks[0].attention) >= _ATTENTION


def mit_maps(backbone: Any, pixels: Tensor) -> list[Tensor]:
    """Return each stage's maps (B, C, h, w) for normalised float32 (B, 3, H, W)."""
    cells, maps = channels_last(pixels).contiguous(), []
    for stage in backbone.stages:
        cells = stage.patch_embeddings.layer_norm(_convolve(stage.patch_embeddings.proj, cells))
        for block in stage.blocks:
            attended = _attend(block.attention, block.layernorm_before(cells))
            cells = block.drop_path(masks_of(block.hidden_dropout)(attended)).add_(cells)
            fed = _feed_forward(block.mlp, block.layernorm_after(cells))
            cells = block.drop_path(masks_of(block.mlp.dropout)(fed)).add_(cells)
        cells = stage.layer_norm(cells)
        maps.append(channels_first(cells))
    return maps


def _attend(attention: Any, cells: Tensor) -> Tensor:
    def by_head(tokens: Tensor) -> Tensor:
        return tokens.reshape(len(tokens), -1, attention.num_attention_heads, attention.head_dim).transpose(1, 2)

    context = cells
    if reduction := getattr(attention, "sequence_reduction", None):
        context = reduction.layer_norm(_convolve(reduction.sequence_reduction, cells))
    queries, keys, values = map(
        by_head, (attention.q_proj(cells), attention.k_proj(context), attention.v_proj(context))
    )
    if masks := Masks(attention.attention_dropout if attention.training else 0):
        mixed = _attend_with_dropout(queries, keys.mT * attention.scaling, values, masks)
    else:
        mixed = F.scaled_dot_product_attention(queries, keys, values, scale=attention.scaling)
    return attention.o_proj(mixed.transpose(1, 2).reshape(*cells.shape[:3], -1))


def _attend_with_dropout(queries: Tensor, keys: Tensor, values: Tensor, masks: Masks) -> Tensor:
    """Compute attention in chunks. torch has no fused CPU kernel with dropout, and would hold every weight at once."""
    if queries.requires_grad:
        return masks((queries @ keys).softmax(-1)) @ values
    mixed = torch.empty_like(queries)
    for head in product(*map(range, queries.shape[:2])):
        for rows in row_chunks(queries.shape[2], keys.shape[3], queries.device):
            mixed[head][rows] = masks((queries[head][rows] @ keys[head]).softmax(-1)) @ values[head]
    return mixed


def _feed_forward(mlp: Any, cells: Tensor) -> Tensor:
    # Taken now: by the time that backward calls `finish` again, the modules may have another mode or other weights.
    masks, spatial, output = masks_of(mlp.dropout), _tensors(mlp.dwconv.dwconv), _tensors(mlp.fc2)

    def finish(hidden: Tensor, rows: slice, masks: Masks) -> Tensor:
        mixed = channels_last(F.conv2d(channels_first(hidden), *spatial, padding=1, groups=hidden.shape[3]))
        return F.linear(masks(mlp.activation_fn(mixed[:, rows])), *output)

    if cells.requires_grad:
        # The maps after the convolution are nearly half of what a step would keep, and are cheap to make again.
        return checkpoint(lambda x: finish(x, slice(None), masks.again()), mlp.fc1(cells), use_reentrant=False)

    fed = torch.empty_like(cells)
    batch, height, width = cells.shape[:3]
    values = width * mlp.fc1.out_features // _FEED_CHUNK_FACTOR
    for images in row_chunks(batch, height * values, cells.device):
        for rows in row_chunks(height, values, cells.device):
            first = max(rows.start - 1, 0)
            hidden = mlp.fc1(cells[images, first : rows.stop + 1])
            fed[images, rows] = finish(hidden, slice(rows.start - first, rows.stop - first), masks)
    return fed


def _convolve(convolution: nn.Module, cells: Tensor) -> Tensor:
    return channels_last(convolution(channels_first(cells)))


def _tensors(layer: Any) -> tuple[Tensor, Tensor]:
    return layer.weight, layer.bias
