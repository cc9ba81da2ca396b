"""What the tests of DDP run in each process, which has to import it by name."""

import tiny
import torch
from safetensors.torch import save_file

from segdepth.data.layouts import open_dataset
from segdepth.models.network import set_dropout
from segdepth.training.data import TrainDataset
from segdepth.training.losses import Objective
from segdepth.training.trainer import Trainer


def make_trainer(fabric, recipe, data):
    dataset = open_dataset(data)
    network = tiny.network(recipe.encoder, classes=10, heads=3)
    network.start_depth_at(20)
    views = TrainDataset(dataset.split("train"), dataset.domain, recipe, 1)
    objective = Objective(network, recipe.loss, torch.linspace(1, 2, 10), None)
    trainer = Trainer(fabric, objective, views, views.split[:0])
    return trainer, network, trainer.batches()


def probe(recipe, data, folder, fabric):
    """Save the first gradient, without anything random or per-process, and then the weights after each step."""
    trainer, network, batches = make_trainer(fabric, recipe, data)
    set_dropout(network.eval(), 0)
    trainer.backward(next(batches), 1)
    results = {f"gradient {name}": p.grad for name, p in network.named_parameters() if p.grad is not None}
    network.train().zero_grad()
    for step in range(5):
        results |= {f"{step} {name}": tensor.clone() for name, tensor in network.state_dict().items()}
        trainer.step(next(batches))
    save_file({name: tensor.contiguous() for name, tensor in results.items()}, folder / f"{fabric.global_rank}")
