"""Building networks from stored settings, which may describe anything."""

import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import PreTrainedConfig

from segdepth.core.errors import SegdepthError, first_line
from segdepth.models.intake import MIN_SIDE

# Up to twice the stored weights and this much more may be built, so that the tensor that differs can be named.
_SPARE_TENSORS, _SPARE_VALUES = 256, 2**22
_USUAL_SIDE, _LARGEST_TRIAL = 224, 1024


@contextmanager
def building_for(tensors: Mapping[str, Tensor], source: object) -> Iterator[None]:
    """Stops a network that outgrows the weights it is for, before it fills the memory. Any failure names `source`."""
    most_tensors = 2 * len(tensors) + _SPARE_TENSORS
    values_left = 2 * sum(tensor.numel() for tensor in tensors.values()) + _SPARE_VALUES
    seen, thread = set[tuple[int, str]](), threading.get_ident()

    def count(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal values_left
        if threading.get_ident() == thread and (id(module), name) not in seen:  # loading registers each one again
            seen.add((id(module), name))
            values_left -= parameter.numel()
            if values_left < 0 or len(seen) > most_tensors:
                raise ValueError("they describe a far larger network than its weights do")

    try:
        with register_module_parameter_registration_hook(count):
            yield
    except SegdepthError:
        raise
    except Exception as error:  # each architecture fails in its own way on sizes that make no sense
        raise SegdepthError(
            f"{source} cannot be built from its settings: {first_line(error)}. "
            "Restore the settings and weights that were saved together."
        ) from error


def check_loading(model: nn.Module, report: Mapping[str, Any], source: object, fresh: str) -> None:
    """Raises what transformers would only warn of in its `report`. Names that start with `fresh` may be missing."""
    missing = sorted(name for name in report["missing_keys"] if not (fresh and name.startswith(fresh)))
    if missing:
        raise SegdepthError(f"{source} lacks {len(missing)} of its tensors, such as {missing[0]}. Restore its weights.")
    if report["mismatched_keys"]:
        name, found, expected = min(report["mismatched_keys"])
        raise SegdepthError(f"In {source}, {name} has the shape {list(found)}, not {list(expected)} as in config.json.")
    if not fresh:  # a finished model, and not an encoder that someone may have shortened on purpose
        _check_layers(report["unexpected_keys"], model, source)


@torch.no_grad()
def try_out(backbone: Any, config: PreTrainedConfig) -> None:
    """Strides and numbers of heads shape no weight, so only a pass shows whether they make sense."""
    try:
        backbone(torch.zeros(1, 3, MIN_SIDE, MIN_SIDE))
    except Exception:  # it may need larger images
        side = getattr(config, "image_size", None)
        side = side if isinstance(side, int) and 0 < side <= _LARGEST_TRIAL else _USUAL_SIDE
        backbone(torch.zeros(1, 3, side, side))


def _check_layers(unused: Iterable[str], model: nn.Module, source: object) -> None:
    """A head's tensors may be left over, but none that differs from a used one only in its layer's number."""
    used = tuple({re.sub(r"\d+", "N", name) for name in model.state_dict()})
    if spare := sorted(name for name in unused if re.sub(r"\d+", "N", name).endswith(used)):
        raise SegdepthError(f"{source} has more layers than its config.json says, such as {spare[0]}. Restore it.")
