"""DINOv2 for prediction on a CPU and for export. It uses the modules of `Dinov2Backbone`, whose `forward` defines it.

When exported, that `forward` gives the attention a mask that hides nothing, and ONNX runtimes apply it all the same.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from segdepth.core.devices import suits_fast_paths
from segdepth.models.fast.layers import child_names, has_only_known_code, is_unmodified
from segdepth.models.neck import channels_first

_BLOCK = {"norm1", "attention", "layer_scale1", "drop_path", "norm2", "mlp", "layer_scale2"}
_ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj"}


def suits_dinov2_maps(backbone: Any, pixels: Tensor) -> bool:
    """Return whether `dinov2_maps` gives what the backbone itself would, and is faster."""
    if backbone.config.model_type != "dinov2" or torch.is_grad_enabled():
        return False
    exports = torch.compiler.is_exporting()
    if not exports and not (suits_fast_paths(pixels) and _has_fast_onednn()):
        return False
    if any(module.training for module in backbone.modules()) or not _has_known_layout(backbone):
        return False
    return has_only_known_code(backbone) if exports else is_unmodified(backbone)  # export replaces the classes


def _has_fast_onednn() -> bool:
    """Return whether oneDNN has AVX-512 to use. MKL, which torch's linear layers call, leaves it unused on AMD."""
    onednn = torch.backends.mkldnn
    return bool(onednn.is_available() and onednn.enabled) and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _has_known_layout(backbone: Any) -> bool:
    """Return False for a variant of the architecture, or if a release of transformers has rearranged its modules."""
    config, block = backbone.config, backbone.encoder.layer[0]
    is_usual = config.hidden_act == "gelu" and config.apply_layernorm and not config.use_swiglu_ffn
    return is_usual and child_names(block) == _BLOCK and child_names(block.attention) == _ATTENTION


def dinov2_maps(backbone: Any, pixels: Tensor, layers: tuple[int, ...]) -> list[Tensor]:
    """Return the maps (B, C, h, w) of `layers`, counted from 1, for normalised float32 (B, 3, H, W)."""
    grid = [side // backbone.config.patch_size for side in pixels.shape[2:]]
    tokens, maps = backbone.embeddings(pixels), []
    for number, block in enumerate(backbone.encoder.layer[: layers[-1]], 1):
        tokens.addcmul_(_attend(block.attention, block.norm1(tokens)), block.layer_scale1.lambda1)
        hidden = _linear(block.mlp.fc1, block.norm2(tokens), gelu=True)
        tokens.addcmul_(_linear(block.mlp.fc2, hidden), block.layer_scale2.lambda1)
        if number in layers:
            maps.append(channels_first(backbone.layernorm(tokens[:, 1:]).unflatten(1, grid)))
    return maps


def _attend(attention: Any, tokens: Tensor) -> Tensor:
    queries, keys, values = (
        _linear(layer, tokens).unflatten(2, (-1, attention.head_dim)).transpose(1, 2)
        for layer in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    mixed = F.scaled_dot_product_attention(queries, keys, values, scale=attention.scaling)
    return _linear(attention.o_proj, mixed.transpose(1, 2).flatten(2))


def _linear(layer: Any, tokens: Tensor, gelu: bool = False) -> Tensor:
    """Apply a linear layer, and with `gelu` the exact GELU. oneDNN does both in one pass."""
    if torch.compiler.is_exporting():
        return F.gelu(layer(tokens)) if gelu else layer(tokens)
    activation, approximation = ("gelu", "none") if gelu else ("none", "")
    return torch.ops.mkldnn._linear_pointwise(tokens, layer.weight, layer.bias, activation, [], approximation)
