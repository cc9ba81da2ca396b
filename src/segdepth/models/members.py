"""One member of a model folder on disk: member-N.json, member-N.safetensors, and its encoder."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import torch
from pydantic import Field
from safetensors.torch import save
from torch import Tensor

from segdepth.core.digests import json_digest
from segdepth.core.errors import SegdepthError
from segdepth.core.files import atomic, read_json, write_json, write_text
from segdepth.core.output import RunDir
from segdepth.core.settings import Settings, parse
from segdepth.models import hub
from segdepth.models.building import building_for
from segdepth.models.encoder import Encoder, Origin, read_encoder, restore_encoder
from segdepth.models.network import Architecture, Network
from segdepth.models.preprocessor import Normalisation

ENCODER_VARIABLE = "SEGDEPTH_ENCODER"


class StoredEncoder(Settings):
    """`weights` is a folder inside the model's, or where unchanged weights come from."""

    weights: Annotated[str, Field(pattern=r"^encoder-[0-9a-f]+$")] | Origin
    layers: tuple[int, ...]
    normalisation: Normalisation
    frozen: bool


class StoredMember(Settings):
    encoder: StoredEncoder
    architecture: Architecture


def has_member(folder: RunDir, index: int) -> bool:
    return folder.has(f"member-{index}.json")


def write_member(folder: RunDir, index: int, network: Network) -> None:
    """The JSON file comes last, so a member that has one is whole."""
    encoder = network.encoder
    stored = StoredEncoder(
        weights=encoder.origin or _write_encoder(folder, encoder),
        layers=encoder.layers,
        normalisation=encoder.normalisation,
        frozen=encoder.frozen,
    )
    write_tensors(folder.file(f"member-{index}.safetensors"), network.own_state())
    member = StoredMember(encoder=stored, architecture=network.architecture)
    write_json(folder.file(f"member-{index}.json"), member.model_dump())


def write_tensors(file: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    with atomic(file) as temporary:
        # Through a Python file, a full disk is an OSError like any other.
        temporary.write_bytes(
            save({name: each.detach().cpu().contiguous() for name, each in tensors.items()}, metadata)
        )


def read_members(path: Path, count: int) -> tuple[Network, ...]:
    """Members that have the same frozen encoder share one copy of it."""
    frozen: dict[str, Encoder] = {}
    networks = []
    for index in range(count):
        file = path / f"member-{index}.json"
        content = read_json(file)
        member, key = parse(StoredMember, content, file), json_digest(content["encoder"], 64)
        encoder = frozen.get(key) or _read_encoder(path, member.encoder)
        if encoder.frozen:
            frozen[key] = encoder
        weights = file.with_suffix(".safetensors")
        networks.append(restore_network(encoder, member.architecture, hub.read_weights(weights), weights))
    return tuple(networks)


def restore_network(
    encoder: Encoder, architecture: Architecture, tensors: Mapping[str, Tensor], source: object
) -> Network:
    """In evaluation mode, with `tensors` for all but the encoder."""
    # Opening a model must not move the caller's random state.
    with building_for(tensors, source), torch.random.fork_rng(devices=[]):
        network = Network(encoder, architecture)
    network.load_own_state(tensors, source)
    return network.eval()


def first_encoder(path: Path) -> str:
    """What a recipe's `encoder` must say for that of a model folder's first member."""
    file = path / "member-0.json"
    weights = parse(StoredMember, read_json(file), file).encoder.weights
    return str(path / weights) if isinstance(weights, str) else weights.name


def _write_encoder(folder: RunDir, encoder: Encoder) -> str:
    # As save_pretrained would: under the names of the hub's files, which every later release of transformers reads.
    name = f"encoder-{encoder.digest()[:12]}"
    write_tensors(folder.file(f"{name}/model.safetensors"), encoder.state_on_disk(), {"format": "pt"})
    write_text(folder.file(f"{name}/{hub.CONFIG}"), encoder.backbone.config.to_json_string())
    return name


def _read_encoder(path: Path, stored: StoredEncoder) -> Encoder:
    if isinstance(stored.weights, str):
        return read_encoder(path / stored.weights, stored.normalisation, stored.layers).freeze(stored.frozen)
    problems = []
    # The variable's folder may be meant for another model, so the hub is still tried after it.
    for source in filter(None, (os.environ.get(ENCODER_VARIABLE), stored.weights.name)):
        try:
            return restore_encoder(stored.weights, source, stored.normalisation, stored.layers).freeze()
        except SegdepthError as error:
            problems.append(str(error))
    raise SegdepthError(
        f"The model {path.name} needs the encoder {stored.weights.name}. {' '.join(problems)} "
        f"The variable {ENCODER_VARIABLE} can name a folder with that encoder's config.json and weights."
    )
