"""What is measured on: the device, the sizes, and seeded networks and images."""

from dataclasses import dataclass

import torch
from torch import Tensor

import segdepth
from segdepth.core.devices import seeded
from segdepth.data.streets import street_example
from segdepth.models.network import Network

CLASSES = 40


@dataclass(frozen=True)
class Setting:
    """
    Attributes:
        rounds: Of the long comparisons. Those with a single plain pass get three times as many.
        count: Heads, members, samples, and frames to score.
    """

    device: torch.device
    rounds: int
    encoder: str = "mit-b2"
    size: tuple[int, int] = (480, 640)
    large: tuple[int, int] = (1024, 2048)
    count: int = 10

    def target(self, cpu: float | None, gpu: float | None) -> float | None:
        return cpu if self.device.type == "cpu" else gpu

    def network(self, seed: int = 0, **settings) -> Network:
        """Random weights, scaled so that the answers vary as a trained model's do. Fresh ones would all agree."""
        with seeded(seed), torch.no_grad():
            network = segdepth.build(self.encoder, CLASSES, pretrained=False, **settings)
            for head in (*network.class_heads, *network.depth_heads):
                head.norm.running_mean.normal_(std=0.1)
                head.norm.running_var.uniform_(0.1, 0.3)
            for head in network.class_heads:
                head.output.weight.mul_(5)
            network.start_depth_at(3)
        return network.to(self.device).eval()

    def images(self, batch: int = 1, large: bool = False) -> Tensor:
        """Generated streets, uint8 (batch, H, W, 3) on the host."""
        size = self.large if large else self.size
        return torch.stack([street_example(seed, size).image for seed in range(batch)])
