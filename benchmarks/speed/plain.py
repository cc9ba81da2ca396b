"""The baseline: the paper's model from stock transformers parts, a SegFormer with a second decode head."""

import copy
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import SegformerModel
from transformers.models.segformer.modeling_segformer import SegformerDecodeHead

from segdepth.models.network import Network


class Plain(nn.Module):
    """With the weights and dropout rates of a network's encoder and first heads."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        config = copy.deepcopy(network.encoder.backbone.config)
        if rate := network.architecture.mc_dropout:
            config.hidden_dropout_prob = config.attention_probs_dropout_prob = config.classifier_dropout_prob = rate
        self.encoder = SegformerModel(config)
        self.encoder.load_state_dict(network.encoder.backbone.state_dict())
        self.class_head, self.depth_head = (
            _head(config, ours[0]) for ours in (network.class_heads, network.depth_heads)
        )
        self.register_buffer("mean", network.encoder.mean.clone())
        self.register_buffer("std", network.encoder.std.clone())
        self.to(self.mean.device).eval()

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """uint8 (B, H, W, 3) to logits (B, C, H, W), and depth and variance (B, H, W)."""
        pixels = (images.to(self.mean.device).permute(0, 3, 1, 2).contiguous() / 255 - self.mean) / self.std
        features = self.encoder(pixels, output_hidden_states=True).hidden_states
        logits, depth = (
            F.interpolate(head(features), images.shape[1:3], mode="bilinear")
            for head in (self.class_head, self.depth_head)
        )
        return logits, F.relu(depth[:, 0]), F.softplus(depth[:, 1])

    def sampling(self) -> "Plain":
        """Switches on every dropout, but neither drop-path nor batch statistics."""
        for module in self.modules():
            module.training = isinstance(module, nn.Dropout) or hasattr(module, "attention_dropout")
        return self

    def loss(self, images: Tensor, labels: Tensor, truth: Tensor) -> Tensor:
        logits, depth, variance = self(images)
        return F.cross_entropy(logits, labels) + F.gaussian_nll_loss(depth, truth, variance)


@torch.no_grad()
def predict(models: Iterable[Plain], images: Tensor) -> dict[str, Tensor]:
    """One pass of each model, fused. It leaves out the epistemic parts, which ours also gives."""
    total, depths, variances = None, [], []
    for model in models:
        logits, depth, variance = model(images)
        total = logits.softmax(1) if total is None else total.add_(logits.softmax(1))
        depths.append(depth)
        variances.append(variance)
    probs, means = total.div_(len(depths)), torch.stack(depths)
    depth = means.mean(0)
    return {
        "probs": probs,
        "labels": probs.max(1).indices,
        "entropy": -(probs * probs.clamp(min=1e-12).log()).sum(1),
        "depth": depth,
        "depth_var": (torch.stack(variances) + (means - depth).square()).mean(0),
    }


def _head(config, ours: nn.Module) -> SegformerDecodeHead:
    config = copy.deepcopy(config)
    config.num_labels = ours.output.out_channels
    head = SegformerDecodeHead(config)
    twins = [(mine, theirs.proj) for mine, theirs in zip(ours.projections, head.linear_projections, strict=True)]
    twins += [(ours.fuse, head.linear_fuse), (ours.norm, head.batch_norm), (ours.output, head.classifier)]
    for mine, theirs in twins:
        shaped = theirs.state_dict()
        theirs.load_state_dict({name: tensor.view_as(shaped[name]) for name, tensor in mine.state_dict().items()})
    return head
