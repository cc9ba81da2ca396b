"""One step of the paper's recipe on two images: forward, both losses, backward and AdamW."""

from collections.abc import Callable, Iterator

import torch

from segdepth.training.data import TrainBatch
from segdepth.training.losses import Objective
from segdepth.training.optimizer import make_optimizer
from segdepth.training.recipe import read_recipe

from .measuring import Row, Work, apart, in_turns, peak_gigabytes
from .plain import Plain
from .setting import CLASSES, Setting


def step(setting: Setting) -> Iterator[Row]:
    works = [_ours(setting), _plain(setting)]
    in_turns(works, 1, setting.device)
    times = in_turns(works, setting.rounds, setting.device)
    yield Row("a training step ÷ a plain step: time", setting.target(0.45, None), "s", *times)
    del works
    peaks = ([apart(_peak, make, setting)] for make in (_ours, _plain))
    yield Row("a training step ÷ a plain step: peak memory", setting.target(0.6, None), "GB", *peaks)


def _peak(make: Callable[[Setting], Work], setting: Setting) -> float:
    """Of two steps, so that AdamW's state is there too. Weights count; the libraries' code does not."""
    before = peak_gigabytes(setting.device)
    in_turns([make(setting)], 2, setting.device)
    return peak_gigabytes(setting.device) - before


def _ours(setting: Setting) -> Work:
    recipe, network, (images, labels, depth) = read_recipe("paper-nyuv2"), setting.network().train(), _batch(setting)
    objective = Objective(network, recipe.loss, torch.ones(CLASSES, device=setting.device), None)
    batch = TrainBatch(images, labels.short(), depth, depth.new_zeros(len(depth)))
    return _stepping(
        lambda: (objective(batch, 0)[:-1] / objective.divisors(batch)).sum(), make_optimizer(network, recipe.optimizer)
    )


def _plain(setting: Setting) -> Work:
    model, batch = Plain(setting.network()).train(), _batch(setting)
    return _stepping(lambda: model.loss(*batch), torch.optim.AdamW(model.parameters(), 6e-5))


def _stepping(loss: Callable[[], torch.Tensor], optimizer: torch.optim.Optimizer) -> Work:
    def work() -> None:
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    return work


def _batch(setting: Setting) -> tuple[torch.Tensor, ...]:
    """Images, and labels and depths that follow their brightness."""
    images = setting.images(2).to(setting.device)
    brightness = images.float().mean(3) / 256
    return images, (CLASSES * brightness).long(), 1 + 4 * brightness
