"""The network that a member starts from: new, or taken from another model."""

from typing import Any

from segdepth.core.devices import derive_seed, seeded
from segdepth.core.domain import Domain, class_mismatch
from segdepth.models.encoder import Encoder, create_encoder
from segdepth.models.folder import open_model
from segdepth.models.model import Model, frame_uses
from segdepth.models.network import Architecture, Network
from segdepth.storage.fingerprint import json_digest, tensors_digest
from segdepth.training.recipe import Recipe


class ModelFactory:
    """Reads the recipe's encoder or its `init` model once, and makes each member's first network."""

    def __init__(self, recipe: Recipe, domain: Domain) -> None:
        self.recipe, self.domain = recipe, domain
        self.parent = open_model(recipe.init) if recipe.init else None
        if self.parent:
            self.encoders = [member.encoder for member in self.parent.members]
        else:
            with seeded(derive_seed(recipe.seed, "encoder")):
                self.encoders = [create_encoder(recipe.encoder, recipe.pretrained, recipe.layers)]

    def __reduce__(self) -> tuple[Any, ...]:
        # The models of transformers do not survive pickling, so another process reads them itself.
        return ModelFactory, (self.recipe, self.domain)

    def digest(self) -> str:
        """Changes when the files behind `encoder` or `init` do. It must outlast an upgrade of transformers."""
        if self.parent:
            states = [member.own_state() | member.encoder.state_on_disk() for member in self.parent.members]
        else:
            states = [self.encoders[0].state_on_disk()] if self.recipe.pretrained or self.recipe.frozen else []
        return json_digest([tensors_digest(state) for state in states], 20)

    def network(self, member: int, mean_depth: float) -> Network:
        recipe = self.recipe
        parent = self.parent.members[member % len(self.parent.members)] if self.parent else None
        architecture = Architecture(
            classes=len(self.domain.classes),
            depth=self.domain.has_depth,
            heads=recipe.heads,
            mc_dropout=recipe.mc_dropout,
            neck=parent.architecture.neck if parent else recipe.neck,
        )
        with seeded(derive_seed(recipe.seed, member, "start")):
            network = Network(self._encoder(member), architecture)
        network.start_depth_at(mean_depth)
        if parent and self.parent:
            _inherit(network, parent, self._same_classes(self.parent))
        return network

    def inherited_frames(self) -> tuple[str, ...]:
        uses = frame_uses([self.parent.frames]) if self.parent else {}
        return tuple(sorted(digest for digest, use in uses.items() if use != "calibration"))

    def _encoder(self, member: int) -> Encoder:
        recipe, encoder = self.recipe, self.encoders[member % len(self.encoders)]
        if recipe.frozen:
            return encoder.freeze()
        if not self.parent and not recipe.pretrained:
            return create_encoder(recipe.encoder, False, recipe.layers)  # a random start of its own
        return encoder.trainable_copy()

    def _same_classes(self, parent: Model) -> bool:
        theirs, ours = parent.domain, self.domain
        return len(theirs.classes) == len(ours.classes) and not class_mismatch(theirs, "", ours, "")


def _inherit(network: Network, parent: Network, same_classes: bool) -> None:
    """Copies every layer that both have. With other classes, the last layer for them stays new."""
    state, theirs = network.own_state(), parent.own_state()
    for name in state:
        group, _, rest = name.partition(".")
        source = name
        if group.endswith("_heads"):
            head, _, layer = rest.partition(".")
            if group == "class_heads" and layer.startswith("output.") and not same_classes:
                continue
            source = f"{group}.{int(head) % parent.architecture.heads}.{layer}"
        state[name] = theirs.get(source, state[name])
    network.load_own_state(state, "init")
