"""A fast path does not call every module, so it stands aside for a user's hooks, as torch's own do."""

from torch import nn

_KINDS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def has_hooks(model: nn.Module) -> bool:
    """Those with which transformers collects its own outputs do not count."""
    hooks = (hook for module in model.modules() for kind in _KINDS for hook in getattr(module, kind).values())
    return any(not str(getattr(hook, "__module__", "")).startswith("transformers.") for hook in hooks)
