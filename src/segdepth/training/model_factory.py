"""The network that a member starts from: a new one, or one that is fine-tuned from another model."""

import math
from contextlib import suppress
from copy import deepcopy
from typing import Any

from segdepth.core.devices import derive_seed, seeded
from segdepth.core.domain import Domain, class_order
from segdepth.core.errors import SegdepthError
from segdepth.models.encoder import Encoder, create_encoder
from segdepth.models.folder import open_model
from segdepth.models.model import Model
from segdepth.models.network import Architecture, Network
from segdepth.storage.fingerprint import json_digest, tensors_digest
from segdepth.training.recipe import Recipe, Task


class ModelFactory:
    """Reads the recipe's encoder or its `init` model once, and makes each member's initial network.

    Args:
        parent: The model to fine-tune, if it is open already. It is not changed.
        kept_task: A task of the parent that has no ground truth now. Only the heads of the other task are trainable,
            so that its predictions stay exactly the same.
    """

    def __init__(
        self, recipe: Recipe, domain: Domain, parent: Model | None = None, kept_task: Task | None = None
    ) -> None:
        self.recipe, self.domain, self.kept_task = recipe, domain, kept_task
        self.parent = parent or (open_model(recipe.init) if recipe.init else None)
        self._class_order = _parent_class_order(self.parent, domain) if self.parent else None
        if self.parent:
            self._encoders = [network.encoder for network in self.parent.networks]
        else:
            with seeded(derive_seed(recipe.seed, "encoder")):
                self._encoders = [create_encoder(recipe.encoder, recipe.pretrained, recipe.layers)]

    def __reduce__(self) -> tuple[Any, ...]:
        # The models of transformers do not survive pickling, so another process reads them itself.
        return ModelFactory, (self.recipe, self.domain, None, self.kept_task)

    def digest(self) -> str:
        """Return a hash of the weights behind `encoder` or `init`. It must outlast an upgrade of transformers."""
        if self.parent:
            states = [network.own_state() | network.encoder.state_on_disk() for network in self.parent.networks]
        else:
            states = [self._encoders[0].state_on_disk()] if self.recipe.pretrained or self.recipe.frozen else []
        return json_digest([tensors_digest(state) for state in states], 20)

    def network(self, member: int, mean_depth: float, focal_range: tuple[float, float] | None = None) -> Network:
        """Return a member's initial network. New depth heads start near `mean_depth`, in metres.

        With a `focal_range`, its neck is told the camera.
        """
        recipe = self.recipe
        parent = self.parent.networks[member % len(self.parent.members)] if self.parent else None
        sampling = parent.architecture if parent and self.kept_task else recipe
        neck = parent.architecture.neck if parent else recipe.neck
        if parent and self.kept_task:
            focal_range = parent.focal_range
        architecture = Architecture(
            classes=len(self.domain.classes),
            depth=self.domain.has_depth,
            heads=sampling.heads,
            mc_dropout=sampling.mc_dropout,
            neck=neck,
            focal_range=focal_range if neck.width else None,
        )
        with seeded(derive_seed(recipe.seed, member, "start")):
            network = Network(self._encoder(member), architecture)
        network.start_depth_at(mean_depth)
        if parent:
            _inherit(network, parent, self._class_order)
        if self.kept_task:
            trained_heads = network.class_heads if self.kept_task == "depth" else network.depth_heads
            network.requires_grad_(False)
            trained_heads.requires_grad_(True)
        return network

    def _encoder(self, member: int) -> Encoder:
        """Return a member's initial encoder: shared if it is frozen, and otherwise its own."""
        recipe, index = self.recipe, member % len(self._encoders)
        encoder = self._encoders[index]
        # Freezing turns an encoder's MC dropout off, so a kept task needs it as it was.
        frozen = encoder.frozen if self.kept_task else recipe.frozen
        if frozen:
            if self.parent and not encoder.frozen:
                self._encoders[index] = deepcopy(encoder)
            return self._encoders[index].freeze()
        if not self.parent and not recipe.pretrained:
            return create_encoder(recipe.encoder, False, recipe.layers)  # each member gets its own random weights
        return encoder.trainable_copy()


def _parent_class_order(parent: Model, domain: Domain) -> tuple[int, ...] | None:
    """Return the parent's index of each class, or None if it has other classes."""
    with suppress(SegdepthError):
        return class_order(parent.domain, parent.name, domain)
    return None


def _inherit(network: Network, parent: Network, order: tuple[int, ...] | None) -> None:
    """Copy every layer that both have. The last class layer is copied in `order`, or stays new without one."""
    state, parent_state = network.own_state(), parent.own_state()
    for name in state:
        group, _, rest = name.partition(".")
        head, _, layer = rest.partition(".")
        source = f"{group}.{int(head) % parent.architecture.heads}.{layer}" if group.endswith("_heads") else name
        if source not in parent_state:
            continue
        if group != "class_heads" or not layer.startswith("output."):
            state[name] = parent_state[source]
        elif order:
            state[name] = parent_state[source][list(order)]
    network.load_own_state(state, "init")
    if network.focal_range and parent.focal_range:  # the heads give the depth for the shortest focal length
        for depth_head in network.depth_heads:
            depth_head.get_parameter("output.bias").data[0] += math.log(network.focal_range[0] / parent.focal_range[0])
