"""A fast path does not call every module, so it serves only those that a user has left as they were built."""

from torch import nn

from segdepth.models.decoder import Decoder

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_LAYERS = (Decoder, nn.ModuleList, nn.Identity, nn.Linear, nn.Conv2d, nn.LayerNorm, nn.BatchNorm2d, nn.Dropout)


def is_stock(model: nn.Module) -> bool:
    """Whether it has no hooks, and no layers of other kinds, such as adapters."""
    return all(_is_stock_layer(module) and not _has_hooks(module) for module in model.modules())


def _is_stock_layer(module: nn.Module) -> bool:
    if type(module) is nn.BatchNorm2d:
        return module.affine and module.running_mean is not None
    if type(module) is nn.Conv2d:
        return module.bias is not None
    return type(module) in _LAYERS or _is_from_transformers(type(module))


def _has_hooks(module: nn.Module) -> bool:
    """Those with which transformers collects its own outputs do not count."""
    return not all(_is_from_transformers(hook) for kind in _HOOKS for hook in getattr(module, kind).values())


def _is_from_transformers(thing: object) -> bool:
    return str(getattr(thing, "__module__", "")).startswith("transformers.")
