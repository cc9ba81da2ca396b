"""Running a user's modules for prediction, and leaving them as they were."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from torch import nn

from segdepth.core.errors import SegdepthError

_DROPOUT_LAYERS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)


def modules_of(model: Callable[..., Any]) -> list[nn.Module]:
    """Return a module itself, or those that an object holds or a function names, as `lambda x: network(x)` does."""
    owner = model.__self__ if inspect.ismethod(model) else model
    if isinstance(owner, nn.Module):
        return [owner]
    candidates = list(getattr(owner, "__dict__", {}).values())
    if isinstance(model, partial):
        candidates = [*modules_of(model.func), *model.args, *model.keywords.values()]
    elif inspect.isfunction(model):
        with suppress(ValueError):  # a variable of the enclosing function that has no value yet
            variables = inspect.getclosurevars(model)
            candidates = [*variables.nonlocals.values(), *variables.globals.values(), *(model.__defaults__ or ())]
    return [each for each in candidates if isinstance(each, nn.Module)]


def layers_of(modules: Sequence[nn.Module]) -> list[nn.Module]:
    """Return the modules with all their submodules, each once."""
    return list(dict.fromkeys(layer for module in modules for layer in module.modules()))


def dropout_layers(modules: Sequence[nn.Module], rate: float | None) -> list[nn.Module]:
    """Return the dropout layers that drop something at `rate`, or at their own rate if that is None."""
    return [layer for layer in layers_of(modules) if isinstance(layer, _DROPOUT_LAYERS) and (rate or layer.p)]


@contextmanager
def evaluating(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Switch to evaluation mode, and give each layer its own mode back afterwards."""
    with ExitStack() as restore:
        for layer in layers_of(modules):
            if layer.training:
                _set(layer, "training", False, restore)
        yield


@contextmanager
def sampling_dropout(modules: Sequence[nn.Module], rate: float | None, name: str) -> Iterator[None]:
    """Switch on the dropout layers alone, at `rate` or at their own. Refuse a pass that uses none of them."""
    used: list[nn.Module] = []
    with ExitStack() as restore:
        for layer in dropout_layers(modules, rate):
            _set(layer, "training", True, restore)
            if rate:
                _set(layer, "p", rate, restore)
            restore.enter_context(layer.register_forward_pre_hook(lambda layer, _: used.append(layer)))
        yield
    if not used:
        raise SegdepthError(
            f"{name} runs none of its dropout layers in evaluation mode, so all samples of mc_dropout= would be "
            "equal. Use flips=True, scales= or a list of models instead."
        )


@contextmanager
def recording(layer: nn.Module | None) -> Iterator[list[Any]]:
    """Yield a list that receives the outputs of a layer."""
    outputs: list[Any] = []
    with ExitStack() as restore:
        if layer is not None:
            restore.enter_context(layer.register_forward_hook(lambda _, __, output: outputs.append(output)))
        yield outputs


def _set(layer: nn.Module, attribute: str, value: object, restore: ExitStack) -> None:
    restore.callback(setattr, layer, attribute, getattr(layer, attribute))
    setattr(layer, attribute, value)
