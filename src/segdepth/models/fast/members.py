"""The members of a deep ensemble as batched products, for a GPU."""

from collections.abc import Iterator, Sequence
from functools import partial

from torch import Tensor

from segdepth.core.calibration import FeatureLevel
from segdepth.core.sample import Sample
from segdepth.models.fast.stacked import are_alike, map_modules, stacks
from segdepth.models.member import Inputs, Member
from segdepth.models.network import Network, pool_features, predicting

_ENCODERS = ("segformer", "dinov2")  # known to run under torch.vmap


def can_stack(first: Member, other: Member) -> bool:
    """Return whether `stacked_samples` can run both: networks that differ only in their weights, and draw nothing."""
    if type(first) is not Network or type(other) is not Network:
        return False
    if first.is_stochastic or first.architecture != other.architecture:
        return False
    if first.encoder is other.encoder and first.encoder.frozen:
        parts = zip(first.children(), other.children(), strict=True)
        return all(are_alike(pair) for pair in parts if pair[0] is not first.encoder)
    config = first.encoder.backbone.config
    if first.encoder.frozen or config.model_type not in _ENCODERS:
        return False
    return config == other.encoder.backbone.config and are_alike([first, other])


def stacked_samples(networks: Sequence[Network], inputs: Inputs) -> Iterator[Sample]:
    """Yield the samples of all the networks, in a few stacks."""
    first = networks[0]
    (pixels, focal), heads = first.pixels_and_focal(inputs), first.architecture.heads
    shared = first.features_for(inputs) if first.encoder.frozen else None

    def run(network: Network) -> tuple[dict[str, Tensor], dict[FeatureLevel, Tensor]]:
        features = shared or network.encoder(pixels)
        maps = network.decode_together(pixels, features, slice(heads), focal)
        return maps, {} if shared else pool_features(features)

    weights = sum(tensor.numel() for tensor in (first.own_state().values() if shared else first.parameters()))
    for group in stacks(len(networks), pixels, heads, weights):
        leader, *others = networks[group]
        if not others:
            yield from leader.samples(inputs, draws=1, seed=0)
            continue
        with predicting(leader):  # its layers run with everyone's weights
            maps, pooled = map_modules(run, networks[group])
        if pooled:  # saves `pooled_features` a second pass
            inputs.summary(leader.encoder, partial(dict, {level: each[0] for level, each in pooled.items()}))
        yield first.stacked_sample({name: each.flatten(0, 1) for name, each in maps.items()})
