"""Checkpoints in the format of transformers, from a folder or from the Hugging Face hub."""

import copy
import logging
import os
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import torch
import transformers
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, RemoteEntryNotFoundError, RepositoryNotFoundError
from pydantic import ConfigDict, Field, PositiveFloat, PositiveInt
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import PreTrainedConfig

from segdepth.core.config import Settings, parse
from segdepth.core.errors import SegdepthError, first_line
from segdepth.models.preprocess import MIN_SIDE
from segdepth.storage.files import DISK_FULL, read_json

log = logging.getLogger(__name__)

WRAP_IT_YOURSELF = (
    "To calibrate and score a model that gives classes or depth, load it in Python with its own library, and pass it "
    "to `segdepth.wrap`. Or save its predictions for `segdepth score`."
)
CONFIG = "config.json"
PREPROCESSOR = "preprocessor_config.json"
_WEIGHTS = ("model.safetensors", "pytorch_model.bin", "model.safetensors.index.json", "pytorch_model.bin.index.json")
# The first would make transformers fetch code or read weights from another file; the rest is for us to decide.
_IGNORED_KEYS = "_implementation|auto_map|quantization_config|transformers_weights|return_dict|stage_names"
# Limits, by a part of the key, for settings that cost time or memory before any weight can be compared with them.
_LIMITS = {"depth|layers|blocks|stages|num_labels": 100_000, "decoder_hidden_size": 8192}
# Up to twice the stored weights and this much more may be built, so that the tensor that differs can be named.
_SPARE_TENSORS, _SPARE_VALUES = 256, 2**22
_USUAL_SIDE, _LARGEST_TRIAL = 224, 1024
# Layers of a Swin backbone and of DPT whose output is never used. A checkpoint may lack them.
_UNUSED_LAYERS = r"swin\.layernorm\.|fusion_stage\.layers\.0\.residual_layer1\."


def is_hub_name(name: str) -> bool:
    """Return whether `name` reads as owner/model and not as a path on this machine."""
    looks_like = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII)
    return bool(looks_like) and not os.path.exists(name)  # noqa: PTH110 (any length)


def locate(name: str) -> Path:
    """Return a checkpoint's folder. One from the hub is downloaded once, and then found without a network."""
    if not is_hub_name(name):
        if not os.path.isfile(Path(name) / CONFIG):  # noqa: PTH113 (any length)
            raise SegdepthError(f"{name} is no folder with a {CONFIG}, and no hub name of the form owner/model.")
        return Path(name)
    if name.startswith("nvidia/"):
        log.warning("The weights of %s, and models trained from them, are licensed for non-commercial use only.", name)
    config = try_to_load_from_cache(name, CONFIG)
    cached = Path(config).parent if isinstance(config, str) and _is_complete(Path(config).parent) else None
    # The cache also remembers that a file does not exist; None means that nobody has asked for it yet.
    if cached and try_to_load_from_cache(name, PREPROCESSOR) is not None:
        return cached
    try:
        return _download(name)
    except Exception as error:  # the hub client passes on the errors of several HTTP libraries
        if cached:
            log.warning("The hub cannot be reached, so %s is used without its %s.", name, PREPROCESSOR)
            return cached
        raise SegdepthError(_explain_failed_download(name, error)) from error


def read_config(folder: Path) -> PreTrainedConfig:
    """Read the config.json of a checkpoint."""
    return parse_config(read_json(folder / CONFIG), folder / CONFIG)


def parse_config(content: dict[str, Any], source: object) -> PreTrainedConfig:
    """Build the configuration of an architecture that transformers has. A checkpoint's own code is never run."""
    kind = content.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise SegdepthError(
            f"{source} has the model_type {kind!r}, which transformers does not know. Upgrade transformers if that "
            f"architecture is new. segdepth never runs code that comes with a checkpoint. {WRAP_IT_YOURSELF}"
        )
    kept = _safe_settings(content, source)
    try:
        return transformers.CONFIG_MAPPING[kind].from_dict(copy.deepcopy(kept))
    except Exception as error:  # each architecture validates in its own way
        raise SegdepthError(f"{source} is not a valid configuration: {first_line(error)}. Restore it.") from error


def class_names(config: PreTrainedConfig, name: str, *, sigmoid: bool) -> tuple[str, ...]:
    """Return a segmentation model's classes. `sigmoid` says whether a single output would stand for two of them."""
    names: dict[Any, str] = config.id2label or {}
    if len(names) < 2:
        remedy = "p = model(x).logits.sigmoid()" if sigmoid else "the probability p (B, 1, H, W) of its class"
        raise SegdepthError(
            f"{name} has one output with a sigmoid, and segdepth needs a score for each class. Pass `segdepth.wrap` "
            f'classes=2 and a function that returns {{"probs": torch.cat([1 - p, p], 1)}} for {remedy}.'
        )
    return tuple(str(names.get(index, index)).encode(errors="replace").decode() for index in range(len(names)))


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """Return every tensor of a checkpoint, under its name on disk."""
    files = _weight_files(folder)
    if not files:
        raise SegdepthError(
            f"{folder} has no weights: expected {_WEIGHTS[0]} or {_WEIGHTS[1]}. Save the model with save_pretrained."
        )
    return {name: tensor for file in files for name, tensor in read_weights(file).items()}


def read_weights(file: Path) -> dict[str, Tensor]:
    """Read named tensors from a safetensors or PyTorch file, without running code from it."""
    try:
        tensors = load_file(file) if file.suffix == ".safetensors" else torch.load(file, "cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise almost anything
        raise SegdepthError(
            f"{file} is missing, cut short, or holds something other than tensors. Copy or download it again."
        ) from error
    if not isinstance(tensors, dict) or not all(isinstance(k, str) and _is_plain(v) for k, v in tensors.items()):
        raise SegdepthError(f"{file} holds something other than named tensors. Save it with save_pretrained.")
    return tensors


def instantiate(
    kind: Any, config: PreTrainedConfig, tensors: dict[str, Tensor], source: object, fresh: str = "", trial: bool = True
) -> Any:
    """Build a float32 model with these tensors. transformers renames them from their names on disk.

    A missing tensor is an error, unless its name starts with `fresh`. Without `fresh`, so is a layer too many.
    With `trial`, so is a failure on a blank image.
    """
    with building_for(tensors, source), quiet():
        model, report = kind.from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
        _check_loading(model, report, source, fresh)
        if trial:
            _check_forward(model, config)
    return model


@contextmanager
def quiet() -> Iterator[None]:
    """Silence the progress bars and loading reports of transformers; what matters in them is raised instead."""
    switches = transformers.utils.logging
    verbosity, bars = switches.get_verbosity(), switches.is_progress_bar_enabled()
    switches.set_verbosity_error()
    switches.disable_progress_bar()
    try:
        yield
    finally:
        switches.set_verbosity(verbosity)
        if bars:
            switches.enable_progress_bar()


@contextmanager
def building_for(tensors: Mapping[str, Tensor], source: object) -> Iterator[None]:
    """Stop building a network that outgrows `tensors`, before it fills the memory. Any failure names `source`."""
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
    except (SegdepthError, MemoryError):
        raise
    except Exception as error:  # each architecture fails in its own way on sizes that make no sense
        raise SegdepthError(
            f"{source} cannot be built from its settings: {first_line(error)}. "
            "Restore the settings and weights that were saved together."
        ) from error


def _check_loading(model: nn.Module, report: Mapping[str, Any], source: object, fresh: str) -> None:
    """Raise what transformers only warns of in its `report`. Names that start with `fresh` may be missing."""
    needed = (name for name in report["missing_keys"] if not re.search(_UNUSED_LAYERS, name))
    missing = sorted(name for name in needed if not (fresh and name.startswith(fresh)))
    if missing:
        raise SegdepthError(f"{source} lacks {len(missing)} of its tensors, such as {missing[0]}. Restore its weights.")
    if report["mismatched_keys"]:
        name, found, expected = min(report["mismatched_keys"])
        raise SegdepthError(
            f"In {source}, {name} has the shape {list(found)}, not {list(expected)} as in config.json. "
            "Restore the settings and weights that were saved together."
        )
    if not fresh:  # a finished model, and not an encoder that someone may have shortened on purpose
        _check_layers(report["unexpected_keys"], model, source)


@torch.no_grad()
def _check_forward(backbone: Any, config: PreTrainedConfig) -> None:
    """Run one forward pass, which is the only check of settings that shape no weight, such as strides."""
    try:
        backbone(torch.zeros(1, 3, MIN_SIDE, MIN_SIDE))
    except Exception:  # it may need larger images
        side = getattr(config, "image_size", None)
        side = side if isinstance(side, int) and 0 < side <= _LARGEST_TRIAL else _USUAL_SIDE
        backbone(torch.zeros(1, 3, side, side))


def _check_layers(unused: Iterable[str], model: nn.Module, source: object) -> None:
    """Refuse unused tensors that belong to a further layer. Those of a head may be left over."""
    used = tuple({re.sub(r"\d+", "N", name) for name in model.state_dict()})
    if spare := sorted(name for name in unused if re.sub(r"\d+", "N", name).endswith(used)):
        raise SegdepthError(f"{source} has more layers than its config.json says, such as {spare[0]}. Restore it.")


def _safe_settings(content: dict[str, Any], source: object) -> dict[str, Any]:
    """Return a configuration, and those of its parts, without what would make transformers fetch or run anything."""
    kept = {key: value for key, value in content.items() if not re.search(_IGNORED_KEYS, key)}
    for key, value in kept.items():
        _check_limit(key, value, source)
        if key.endswith("_config") and isinstance(value, dict):
            kept[key] = _safe_settings(value, source)
    backbone = kept.get("backbone_config")
    from_timm = isinstance(backbone, dict) and backbone.get("model_type") == "timm_backbone"
    if from_timm or (kept.get("backbone") and not backbone):
        raise SegdepthError(f"{source} takes its backbone from timm or from another checkpoint. {WRAP_IT_YOURSELF}")
    return kept | {"backbone": None} if kept.get("backbone") else kept


def _check_limit(key: str, value: object, source: object) -> None:
    numbers = [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, int)]
    for keys, limit in _LIMITS.items():
        if re.search(keys, key) and sum(map(abs, numbers)) > limit:
            raise SegdepthError(f"{source} has {key} = {value!r:.40}, and the limit is {limit:,}. Restore the file.")


def _is_plain(tensor: object) -> bool:
    """Return whether this is a dense, real tensor. A pickle can also repeat one stored value without end."""
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_meta or tensor.is_quantized:
        return False
    return not tensor.is_complex() and tensor.nbytes <= tensor.untyped_storage().nbytes()


def _download(name: str) -> Path:
    folder = Path(hf_hub_download(name, CONFIG)).parent
    _download_if_present(name, PREPROCESSOR)
    if any(_download_if_present(name, file) for file in _WEIGHTS):
        for file in _weight_files(folder):
            hf_hub_download(name, file.name)
    return folder


def _explain_failed_download(name: str, error: Exception) -> str:
    log_in = "log in with `hf auth login`, or set HF_TOKEN"
    if isinstance(error, GatedRepoError):
        return f"{name} is gated. Accept its licence at https://huggingface.co/{name}, then {log_in}."
    if isinstance(error, RepositoryNotFoundError):
        return (
            f"{name} is no folder here, and the Hugging Face hub has no public model of that name. "
            f"Check the name. If the model is private, {log_in}."
        )
    if isinstance(error, RemoteEntryNotFoundError):
        return f"{name} lacks the {CONFIG} or the weights of a transformers checkpoint. {WRAP_IT_YOURSELF}"
    if isinstance(error, PermissionError) or (isinstance(error, OSError) and error.errno in DISK_FULL):
        return f"{name} cannot be saved in the hub's cache ({error.strerror}). Set HF_HOME to another folder."
    status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
    if status in (401, 403):
        return (
            f"The Hugging Face hub denies access to {name}. Name a folder with its files, "
            f"or use a token that may read it: {log_in}."
        )
    return (
        f"{name} is no folder here, and it could not be downloaded from the Hugging Face hub "
        f"({first_line(error)}). Check the name and the network, or name a folder with its files."
    )


def _download_if_present(name: str, file: str) -> bool:
    try:
        hf_hub_download(name, file)
    except RemoteEntryNotFoundError:
        return False
    return True


def _is_complete(folder: Path) -> bool:
    files = _weight_files(folder)
    return bool(files) and all(file.is_file() for file in files)


def _weight_files(folder: Path) -> list[Path]:
    file = next((folder / name for name in _WEIGHTS if (folder / name).is_file()), None)
    if file is None or file.suffix != ".json":
        return [file] if file else []
    shards = read_json(file).get("weight_map")
    return sorted({folder / Path(str(name)).name for name in shards.values()}) if isinstance(shards, dict) else []


# Far beyond any real value, and near enough to 1 that what is derived from them is finite in float32.
_Mean = Annotated[float, Field(ge=-1e6, le=1e6)]
_Scale = Annotated[float, Field(ge=1e-6, le=1e6)]


class Normalisation(Settings):
    """The mean and deviation of each channel, for RGB values from 0 to 1. The defaults are ImageNet's."""

    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.229, 0.224, 0.225)


class Preprocessor(Settings):
    """The keys of preprocessor_config.json that matter here, with the defaults of SegFormer's processor."""

    model_config = ConfigDict(extra="ignore")

    do_rescale: bool = True
    rescale_factor: _Scale = 1 / 255
    do_normalize: bool = True
    image_mean: _Mean | tuple[_Mean, _Mean, _Mean] = Normalisation().mean
    image_std: _Scale | tuple[_Scale, _Scale, _Scale] = Normalisation().std
    do_resize: bool = True
    size: PositiveInt | tuple[PositiveInt, PositiveInt] | dict[str, PositiveInt | None] = 512
    resample: Annotated[int, Field(ge=0, le=5)] = 2

    @property
    def normalisation(self) -> Normalisation:
        span = 255 * (self.rescale_factor if self.do_rescale else 1)
        mean, std = (self.image_mean, self.image_std) if self.do_normalize else (0.0, 1.0)
        return Normalisation(mean=_per_channel(mean, span), std=_per_channel(std, span))

    def height_and_width(self, source: object) -> tuple[int, int]:
        if isinstance(self.size, int):
            return self.size, self.size
        height, width = self.size if isinstance(self.size, tuple) else (self.size.get("height"), self.size.get("width"))
        if not height or not width:
            raise SegdepthError(f"{source} has the size {self.size}. Give it a height and a width.")
        return height, width


def read_preprocessor(folder: Path) -> Preprocessor:
    """Read a checkpoint's preprocessor. Without its file, use ImageNet's normalisation and no resizing."""
    file = folder / PREPROCESSOR
    if not file.exists():
        return Preprocessor(do_resize=False)
    return parse(Preprocessor, {key: value for key, value in read_json(file).items() if value is not None}, file)


def _per_channel(values: float | tuple[float, float, float], span: float) -> tuple[float, float, float]:
    red, green, blue = values if isinstance(values, tuple) else (values,) * 3
    return red / span, green / span, blue / span
