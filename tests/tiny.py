"""Very small checkpoints and networks on the real code paths."""

import torch
import transformers

from segdepth import build
from segdepth.core.devices import seeded

MIT = {"hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1], "num_attention_heads": [1, 1, 2, 2]}
CONFIGS = {
    "Segformer": MIT | {"decoder_hidden_size": 16},
    "Dinov2": {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "image_size": 56},
    "ResNet": {"embedding_size": 8, "hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1]},
    "ConvNext": {"hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1]},
    "Swin": {"embed_dim": 4, "depths": [1, 1, 1, 1], "num_heads": [1, 1, 1, 1], "window_size": 4},
}


def checkpoint(folder, family="Segformer", task="ForImageClassification", seed=0, **settings):
    """Saves a stock transformers model with lively weights, and returns it in evaluation mode."""
    config = getattr(transformers, f"{family}Config")(**CONFIGS[family] | settings)
    with seeded(seed):
        model = enliven(getattr(transformers, family + task)(config))
    model.save_pretrained(folder)
    return model.eval()


def network(encoder, seed=0, **settings):
    with seeded(seed):
        return enliven(build(str(encoder), **{"classes": 5, "pretrained": False} | settings))


@torch.no_grad()
def enliven(module):
    """Fresh weights answer almost the same everywhere, and biases of 0 would hide a wrong fold."""
    for name, tensor in module.state_dict().items():
        if name.endswith("running_var"):
            tensor.uniform_(0.5, 2)
        elif tensor.is_floating_point():
            tensor.add_(torch.randn_like(tensor), alpha=tensor[0].numel() ** -0.5 if tensor.ndim > 1 else 0.1)
    return module


def images(count=1, height=64, width=96, seed=0):
    """uint8 (count, height, width, 3), smooth enough to resemble a picture."""
    coarse = torch.rand(count, 3, 6, 6, generator=torch.Generator().manual_seed(seed))
    smooth = torch.nn.functional.interpolate(coarse, (height, width), mode="bilinear")
    return (255 * smooth).to(torch.uint8).permute(0, 2, 3, 1).contiguous()
