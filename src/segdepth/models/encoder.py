"""Any transformers backbone, behind one interface."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_BACKBONE_MAPPING, PreTrainedConfig, SegformerConfig, SegformerModel
from transformers.core_model_loading import revert_weight_conversion

from segdepth.core.config import Record, Settings
from segdepth.core.errors import SegdepthError
from segdepth.models import hub
from segdepth.models.fast.dinov2 import dinov2_maps, suits_dinov2_maps
from segdepth.models.fast.mit import mit_maps, suits_mit_maps
from segdepth.models.hub import Normalisation, read_preprocessor
from segdepth.storage.files import read_json
from segdepth.storage.fingerprint import fingerprint, json_digest, tensors_digest

_WIDE = [64, 128, 320, 512]
_SIZES = {  # widths and depths of the four stages, and the decoder's width
    "mit-b0": ([32, 64, 160, 256], [2, 2, 2, 2], 256),
    "mit-b1": (_WIDE, [2, 2, 2, 2], 256),
    "mit-b2": (_WIDE, [3, 4, 6, 3], 768),
    "mit-b3": (_WIDE, [3, 4, 18, 3], 768),
    "mit-b4": (_WIDE, [3, 8, 27, 3], 768),
    "mit-b5": (_WIDE, [3, 6, 40, 3], 768),
}
MIT_NAMES = tuple(_SIZES)


def mit_config(name: str) -> SegformerConfig:
    widths, depths, decoder_width = _SIZES[name]
    return SegformerConfig(hidden_sizes=list(widths), depths=list(depths), decoder_hidden_size=decoder_width)


_DEFAULT_DECODER_WIDTH = 256
# A published classifier has no norms on its inner stages, so a backbone made from one starts them afresh.
_STAGE_NORMS = "hidden_states_norms."
_IGNORED_CONFIG = ("architectures", "dtype", "id2label", "label2id", "stage_names", "out_features", "out_indices")


class Origin(Settings):
    """The source of unchanged pretrained weights: a name on the hub, the hash of its tensors, and its config.json."""

    name: str
    sha256: str
    config: Record


class Encoder(nn.Module):
    """Turns images into feature maps.

    Attributes:
        channels: Of each map, from fine to coarse.
        layers: The stages or blocks that give the maps, counted from 1.
        multiple: The image's sides must be multiples of this.
        stride: Pixels for each cell of the finest map, along a side.
        frozen: A frozen encoder has no gradients and never leaves evaluation mode.
        origin: Set while the weights are those on the hub.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: Any, normalisation: Normalisation, origin: Origin | None = None) -> None:
        super().__init__()
        self.backbone, self.normalisation, self.origin, self.frozen = backbone, normalisation, origin, False
        self.register_buffer("mean", torch.tensor(normalisation.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(normalisation.std).view(3, 1, 1), persistent=False)
        config = backbone.config
        self.decoder_width: int = getattr(config, "decoder_hidden_size", _DEFAULT_DECODER_WIDTH)
        if isinstance(config, SegformerConfig):
            self.channels, self.multiple = tuple(config.hidden_sizes), 1
            self.stride = config.strides[0]
            self.layers = tuple(range(1, len(self.channels) + 1))
        else:
            self.channels, self.layers = tuple(backbone.channels), tuple(config.out_indices)
            self.multiple = config.patch_size if _is_plain_transformer(config) else 32
            self.stride = self.multiple if _is_plain_transformer(config) else 2 ** (self.layers[0] + 1)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """Return maps (B, channels[i], h, w) for float (B, 3, H, W), RGB from 0 to 1."""
        pixels = (pixels - self.mean) / self.std
        if isinstance(self.backbone, SegformerModel):
            if suits_mit_maps(self.backbone, pixels):
                return mit_maps(self.backbone, pixels)
            return list(self.backbone(pixels, output_hidden_states=True).hidden_states)
        if suits_dinov2_maps(self.backbone, pixels):
            return dinov2_maps(self.backbone, pixels, self.layers)
        return list(self.backbone(pixels).feature_maps)

    def freeze(self, frozen: bool = True) -> Self:
        self.frozen = frozen
        if not frozen:
            self.origin = None
        return self.requires_grad_(not frozen).train(self.training)

    def trainable_copy(self) -> "Encoder":
        """Return a copy with the same weights, and the dropout rates of its configuration."""
        backbone = type(self.backbone)(copy.deepcopy(self.backbone.config))
        backbone.load_state_dict(self.backbone.state_dict())
        return Encoder(backbone, self.normalisation)

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and not self.frozen)

    def state_on_disk(self) -> dict[str, Tensor]:
        """Return its tensors, not copies, under the names that the hub's files have for them."""
        state = self.backbone.state_dict(keep_vars=True)
        on_disk = {id(tensor): name for name, tensor in revert_weight_conversion(self.backbone, state).items()}
        return {on_disk.get(id(tensor), name): tensor for name, tensor in state.items()}

    def digest(self) -> str:
        """Return a hash of what decides the maps. It ignores the release of transformers and its tensor names."""
        config, defaults = self.backbone.config.to_dict(), type(self.backbone.config)().to_dict()
        relevant = [key for key in config if not key.startswith("_") and key not in _IGNORED_CONFIG]
        own = {key: config[key] for key in relevant if config[key] != defaults.get(key)}
        tensors = [tensor for tensor in self.backbone.state_dict().values() if tensor.is_floating_point()]
        weights = sorted(tensors_digest({"": tensor}) for tensor in tensors)
        return json_digest([config["model_type"], own, self.layers, fingerprint(self.normalisation), weights], 64)


def create_encoder(name: str, pretrained: bool, layers: Sequence[int] = ()) -> Encoder:
    """Create an encoder from `mit-b0` to `mit-b5`, a hub name or a folder. `layers` default to four, evenly spread."""
    if name in MIT_NAMES and not Path(name).is_dir():
        if not pretrained:
            mit = mit_config(name)
            return Encoder(_backbone_class(mit, layers, name)(mit), Normalisation())
        name = f"nvidia/{name}"
    if not hub.is_hub_name(name) and not Path(name).is_dir():
        raise SegdepthError(
            f"The encoder {name!r} is unknown. Choose one of {', '.join(MIT_NAMES)}, "
            "a hub name such as facebook/dinov2-small, or a folder that transformers saved."
        )
    folder = hub.locate(name)
    config, normalisation = hub.read_config(folder), read_preprocessor(folder).normalisation
    kind = _backbone_class(config, layers, name)
    if not pretrained:
        return Encoder(kind(config).float(), normalisation)
    tensors = hub.read_tensors(folder)
    origin = None
    if hub.is_hub_name(name):
        origin = Origin(name=name, sha256=tensors_digest(tensors), config=read_json(folder / hub.CONFIG))
    return Encoder(hub.instantiate(kind, config, tensors, name, fresh=_STAGE_NORMS), normalisation, origin)


def restore_encoder(origin: Origin, source: str, normalisation: Normalisation, layers: Sequence[int]) -> Encoder:
    """Load the encoder that `origin` describes, from a hub name or a folder that must have the very same tensors."""
    config, tensors = hub.parse_config(origin.config, origin.name), hub.read_tensors(hub.locate(source))
    if tensors_digest(tensors) != origin.sha256:
        raise SegdepthError(f"The weights in {source} are not the ones that it was trained on: their hash differs.")
    kind = _backbone_class(config, layers, source)
    return Encoder(hub.instantiate(kind, config, tensors, source, fresh=_STAGE_NORMS), normalisation, origin)


def read_encoder(folder: Path, normalisation: Normalisation, layers: Sequence[int]) -> Encoder:
    """Read an encoder that segdepth saved. Every tensor must be there."""
    config = hub.read_config(folder)
    kind = _backbone_class(config, layers, folder)
    return Encoder(hub.instantiate(kind, config, hub.read_tensors(folder), folder), normalisation)


def _backbone_class(config: PreTrainedConfig, layers: Sequence[int], source: object) -> Any:
    """Return the backbone class for `config`, and change `config` to give the maps of `layers`."""
    if isinstance(config, SegformerConfig):
        if layers and list(layers) != list(range(1, config.num_encoder_blocks + 1)):
            raise SegdepthError(
                f"layers = {list(layers)}: {source} is a MiT, which gives all its stages. Leave it empty."
            )
        config.reshape_last_stage = True
        return SegformerModel
    if type(config) not in MODEL_FOR_BACKBONE_MAPPING or config.model_type == "timm_backbone":
        raise SegdepthError(
            f"{source} is a {config.model_type} model, for which transformers has no backbone. "
            "Choose an encoder such as DINOv2, ResNet, ConvNeXt, Swin or MiT."
        )
    depth = len(config.stage_names) - 1
    chosen = list(layers) or sorted({max(1, round(depth * quarter / 4)) for quarter in (1, 2, 3, 4)})
    if chosen != sorted(set(chosen)) or chosen[0] < 1 or chosen[-1] > depth:
        raise SegdepthError(f"layers = {chosen}: {source} has the layers 1 to {depth}. List some in rising order.")
    config.set_output_features_output_indices(None, chosen)
    if hasattr(config, "reshape_hidden_states"):
        config.reshape_hidden_states = True
    return MODEL_FOR_BACKBONE_MAPPING[type(config)]


def _is_plain_transformer(config: PreTrainedConfig) -> bool:
    return isinstance(getattr(config, "patch_size", None), int) and not hasattr(config, "depths")
