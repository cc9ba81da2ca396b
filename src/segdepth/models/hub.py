"""Checkpoints in the format of transformers, from a folder or from the Hugging Face hub."""

import copy
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import RemoteEntryNotFoundError
from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedConfig

from segdepth.core.errors import SegdepthError, first_line
from segdepth.core.files import read_json
from segdepth.models.building import building_for, check_loading, try_out

log = logging.getLogger(__name__)

CONFIG = "config.json"
PREPROCESSOR = "preprocessor_config.json"
_WEIGHTS = ("model.safetensors", "pytorch_model.bin", "model.safetensors.index.json")
# The first would make transformers fetch code or read weights from another file; the rest is for us to decide.
_IGNORED_KEYS = "_implementation|auto_map|quantization_config|transformers_weights|return_dict|stage_names"
# By a part of their keys, the numbers that take time or memory before there is a weight to compare them with.
_LIMITS = {"depth|layers|blocks|stages|num_labels": 100_000, "decoder_hidden_size": 8192}


def is_hub_name(name: str) -> bool:
    """Whether `name` reads as owner/model and not as a path on this machine."""
    looks_like = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII)
    return bool(looks_like) and not os.path.exists(name)  # noqa: PTH110 (any length)


def locate(name: str) -> Path:
    """The folder of a checkpoint. One from the hub is downloaded once, and found without a network afterwards."""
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
        raise SegdepthError(
            f"{name} is no folder here, and it could not be downloaded from the Hugging Face hub "
            f"({first_line(error)}). Check the name and the network, or name a folder with its files."
        ) from error


def read_config(folder: Path) -> PreTrainedConfig:
    return parse_config(read_json(folder / CONFIG), folder / CONFIG)


def parse_config(content: dict[str, Any], source: object) -> PreTrainedConfig:
    """Only for architectures that transformers itself has: code that comes with a checkpoint is never run."""
    kind = content.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise SegdepthError(f"{source} has the model_type {kind!r}, which transformers does not know.")
    kept = {key: value for key, value in content.items() if not re.search(_IGNORED_KEYS, key)}
    for key, value in kept.items():
        _check_limit(key, value, source)
    try:
        return transformers.CONFIG_MAPPING[kind].from_dict(copy.deepcopy(kept))
    except Exception as error:  # each architecture validates in its own way
        raise SegdepthError(f"{source} is not a valid configuration: {first_line(error)}.") from error


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """Every tensor of a checkpoint, under its name on disk."""
    files = _weight_files(folder)
    if not files:
        raise SegdepthError(f"{folder} has no weights: expected {_WEIGHTS[0]} or {_WEIGHTS[1]}.")
    return {name: tensor for file in files for name, tensor in read_weights(file).items()}


def read_weights(file: Path) -> dict[str, Tensor]:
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
    kind: Any, config: PreTrainedConfig, tensors: dict[str, Tensor], source: object, fresh: str = ""
) -> Any:
    """A float32 model with these tensors. transformers renames them from their names on disk.

    A missing tensor is an error, unless its name starts with `fresh`. Without `fresh`, so is a layer too many.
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
        check_loading(model, report, source, fresh)
        try_out(model, config)
    return model


@contextmanager
def quiet() -> Iterator[None]:
    """Silences the progress bars and loading reports of transformers; what matters in them is raised instead."""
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


def _check_limit(key: str, value: object, source: object) -> None:
    numbers = [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, int)]
    for keys, limit in _LIMITS.items():
        if re.search(keys, key) and sum(map(abs, numbers)) > limit:
            raise SegdepthError(f"{source} has {key} = {value!r:.40}, and the limit is {limit:,}. Restore the file.")


def _is_plain(tensor: object) -> bool:
    """Real numbers that are all in the file. A pickle can also hold sparse tensors, or repeat one value without end."""
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_meta or tensor.is_quantized:
        return False
    return not tensor.is_complex() and tensor.nbytes <= tensor.untyped_storage().nbytes()


def _download(name: str) -> Path:
    folder = Path(hf_hub_download(name, CONFIG)).parent
    _fetch_if_there(name, PREPROCESSOR)
    if any(_fetch_if_there(name, file) for file in _WEIGHTS):
        for file in _weight_files(folder):
            hf_hub_download(name, file.name)
    return folder


def _fetch_if_there(name: str, file: str) -> bool:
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
