import pytest
import tiny
import torch
import torch.nn.functional as F

from segdepth import SegdepthError, build
from segdepth.core.example import VOID
from segdepth.core.fusion import Sample
from segdepth.models.preprocess import to_pixels
from segdepth.training.data import TrainBatch
from segdepth.training.losses import Objective, class_weights, gaussian_nll
from segdepth.training.optimizer import make_optimizer
from segdepth.training.recipe import Loss, Optimizer

WEIGHTS = torch.tensor([1.0, 2.0, 0.5, 0.0, 3.0])


@pytest.fixture
def batch():
    chance = torch.Generator().manual_seed(0)
    labels = torch.randint(VOID, 5, (2, 64, 96), generator=chance, dtype=torch.int16)
    depth = (10 * torch.rand(2, 64, 96, generator=chance) - 3).clamp(min=0)
    return TrainBatch(tiny.images(2), labels, depth, torch.zeros(2))


def objective_of(mit):
    return Objective(tiny.network(mit).eval(), Loss(), WEIGHTS, None)


def test_the_means_over_valid_pixels_equal_those_of_torch(mit, batch):
    objective = objective_of(mit)
    sample = objective.network(to_pixels(batch.images))
    raw = torch.cat([sample.depth[:, None], sample.depth_var[:, None], sample.logits], 1)
    raw, valid = F.interpolate(raw, (64, 96), mode="bilinear"), batch.depth > 0
    expected = [
        F.cross_entropy(raw[:, 2:], batch.labels.long(), WEIGHTS, ignore_index=VOID),
        F.gaussian_nll_loss(F.relu(raw[:, 0][valid]), batch.depth[valid], F.softplus(raw[:, 1][valid])),
    ]
    torch.testing.assert_close(objective(batch, 0)[:2] / objective.divisors(batch), torch.stack(expected))


@pytest.mark.parametrize("absent", [0, 1])
def test_a_task_without_truth_adds_no_loss_and_the_other_trains(mit, batch, absent):
    (batch.labels, batch.depth)[absent].fill_((VOID, 0)[absent])
    objective = objective_of(mit)
    sums = objective(batch, 0)[:2]
    sums.sum().backward()
    heads = objective.network.class_heads, objective.network.depth_heads
    assert sums[absent] == 0
    assert all(parameter.grad.isfinite().all() for parameter in objective.parameters())
    assert not any(parameter.grad.any() for parameter in heads[absent].parameters())
    assert all(parameter.grad.any() for parameter in heads[1 - absent].parameters())


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf")])
def test_a_depth_target_that_is_no_number_gives_finite_gradients(bad):
    mean, variance = torch.ones(1, 1, 2, requires_grad=True), torch.ones(1, 1, 2, requires_grad=True)
    loss = gaussian_nll(mean, variance, torch.tensor([[[3.0, bad]]]))
    loss.backward()
    assert (loss.item(), mean.grad.flatten().tolist(), variance.grad.flatten().tolist()) == (2, [-2, 0], [-1.5, 0])


@pytest.mark.parametrize(("variance", "expected"), [(0.05, 64_000), (0, 3.2e9)])
def test_half_precision_does_not_overflow(variance, expected):
    mean, spread = torch.tensor([[[1.0]]]).half(), torch.tensor([[[variance]]]).half()
    assert gaussian_nll(mean, spread, torch.tensor([[[81.0]]])).item() == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(("activation", "raw", "slope"), [("relu", 2.0, -0.5), ("exp", 0.7, -1.0)])
def test_under_the_log_loss_only_the_l1_term_moves_the_mean(mit, activation, raw, slope):
    depth = torch.full((1, 1, 1), raw, requires_grad=True)
    sample = Sample(depth=depth, depth_var=torch.full((1, 1, 1), -7.0), activation=activation)
    Objective(tiny.network(mit), Loss(depth="log"), WEIGHTS, None)._depth_loss(sample, torch.full((1, 1, 1), 3.0))[
        0
    ].backward()
    assert depth.grad.item() == pytest.approx(slope, rel=1e-4)


def test_class_weights_are_given_or_follow_the_shares():
    assert class_weights(Loss(), (80, 20)).tolist() == [1, 1]
    assert class_weights(Loss(class_weights=(3, 1), class_balance=1), (80, 20)).tolist() == [3.75, 5]
    with pytest.raises(SegdepthError, match="has 1 values, and the dataset has 2 classes"):
        class_weights(Loss(class_weights=(1,)), (80, 20))


@pytest.mark.parametrize(("catch_up", "expected"), [(False, 10), (True, 30)])
def test_heads_that_take_turns_can_catch_up(mit, catch_up, expected):
    network = build(mit, classes=3, heads=3, pretrained=False)
    groups = make_optimizer(network, Optimizer(catch_up=catch_up)).param_groups
    factors = {id(tensor): group["factor"] for group in groups for tensor in group["params"]}
    found = {(name.partition(".")[0], factors[id(tensor)]) for name, tensor in network.named_parameters()}
    assert found == {("encoder", 1), ("class_heads", expected), ("depth_heads", expected)}
