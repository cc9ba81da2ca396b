"""The paper's four methods: images in, a stream of samples out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from segdepth.core.sample import Sample, concatenate
from segdepth.core.seeding import derive_seed, seeded
from segdepth.inference.inputs import Inputs
from segdepth.models.intake import Preprocess
from segdepth.models.modes import predicting
from segdepth.models.network import Network


class Sampler(Protocol):
    def __call__(self, inputs: Inputs) -> Iterator[Sample]: ...


@dataclass(frozen=True)
class EveryHead:
    """A single pass for a network with one head per task, and a sub-ensemble for one with several."""

    network: Network
    intake: Preprocess

    def __call__(self, inputs: Inputs) -> Iterator[Sample]:
        network = self.network
        with predicting(network):
            pixels, features = (
                inputs.pixels(self.intake, network.encoder),
                inputs.features(self.intake, network.encoder),
            )
            yield from network.decode(pixels, features, range(network.architecture.heads))


@dataclass(frozen=True)
class McDropout:
    """Passes with dropout active. An image's draws depend on the seed and on that image alone."""

    network: Network
    intake: Preprocess
    samples: int
    seed: int

    def __call__(self, inputs: Inputs) -> Iterator[Sample]:
        with predicting(self.network, dropout=True):
            for draw in range(self.samples):
                yield concatenate([self._draw(inputs, image, draw) for image in range(len(inputs.images))])

    def _draw(self, inputs: Inputs, image: int, draw: int) -> Sample:
        encoder, one = self.network.encoder, slice(image, image + 1)
        pixels = inputs.pixels(self.intake, encoder)[one]
        features = [level[one] for level in inputs.features(self.intake, encoder)] if encoder.frozen else None
        with seeded(derive_seed(self.seed, inputs.checksums[image], draw), pixels.device):
            return self.network(pixels, draw % self.network.architecture.heads, features)


@dataclass(frozen=True)
class DeepEnsemble:
    """Every sample of every member, each with the same weight."""

    members: Sequence[Sampler]

    def __call__(self, inputs: Inputs) -> Iterator[Sample]:
        for member in self.members:
            yield from member(inputs)
