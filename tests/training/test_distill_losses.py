"""The student's loss, its views and its batches."""

import colorsys
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from scipy.special import rel_entr, softmax

from segdepth.core.calibration import Calibration
from segdepth.core.example import VOID
from segdepth.data.layouts import open_dataset
from segdepth.inference.predictor import Predictor
from segdepth.models.model import Model
from segdepth.models.neck import NeckSettings
from segdepth.models.network import Architecture, Network, set_dropout
from segdepth.training.data import View
from segdepth.training.distillation import losses
from segdepth.training.distillation.data import StudentBatch, StudentDataset, jitter
from segdepth.training.distillation.losses import StudentObjective
from segdepth.training.distillation.recipe import student_recipe
from segdepth.training.distillation.teacher import Teacher
from segdepth.training.distributed import make_fabric
from segdepth.training.recipe import recipe_content
from segdepth.training.trainer import Trainer


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def recipe(*changes):
    return student_recipe(recipe_content("tiny"), None, ["input.size=[32,64]", "augment.crop=[32,64]", *changes])


def teacher_of(*networks):
    model = replace(Model.of(networks[0]), members=networks, calibration=Calibration(temperature=3, variance_scale=9))
    return Teacher([model], 0)


def batch_of(depth=2.0):
    """Two images without labels, the second with padding on its right."""
    mask = torch.ones(2, 64, 96, dtype=torch.bool)
    mask[1, :, 40:] = False
    labels = torch.full((2, 64, 96), VOID, dtype=torch.int16)
    return StudentBatch(tiny.images(2), labels, depth * mask, torch.zeros(2), mask)


def views_of(streets, *changes, unlabelled=0):
    dataset = open_dataset(streets)
    return StudentDataset(dataset.split("train"), dataset.domain, recipe(*changes), 1, unlabelled)


def test_each_loss_against_its_formula():
    logits, target = torch.randn(2, 5, 4, 6), (30 * torch.randn(2, 5, 4, 6)).softmax(1).half().float()
    assert (target == 0).any()
    chosen, (ours, theirs, spread) = torch.rand(2, 4, 6) < 0.6, 5 * torch.rand(3, 2, 4, 6)
    a, b, v, mask = (tensor.numpy() for tensor in (ours, theirs, spread, chosen))
    roots = [np.sqrt(np.mean(np.log((1 + a[i]) / (1 + b[i]))[mask[i]] ** 2)) for i in range(2)]
    kl = rel_entr(target.numpy(), softmax(logits.numpy(), 1)).sum(1)
    for found, expected in [
        (losses.kl_divergence(logits, target, chosen), kl[mask].sum()),
        (losses.rmsle(ours, theirs, chosen), sum(roots)),
        (losses.gaussian_mean_loss(ours, theirs, spread, chosen), ((a - b) ** 2 / (2 * v))[mask].sum()),
        (losses.log_mean_loss(ours, theirs, chosen), np.abs(np.log(a) - np.log(b))[mask].sum()),
    ]:
        assert float(found) == pytest.approx(expected, rel=1e-5)


def test_a_student_that_equals_its_teacher_has_a_finite_gradient(mit):
    variance = torch.rand(2, 4, 6).requires_grad_()
    loss = losses.rmsle(variance, variance.detach(), torch.arange(48).view(2, 4, 6) < 24)
    loss.backward()
    assert loss == 0
    assert (variance.grad == 0).all()

    student = tiny.network(mit).eval()
    sums = StudentObjective(student, recipe(), torch.ones(5), teacher_of(tiny.network(mit)))(batch_of(depth=0), 0)
    sums[:-1].sum().backward()
    assert sums[2:5].tolist() == pytest.approx([0, 0, 0], abs=1e-3)
    assert all(parameter.grad.isfinite().all() for parameter in student.parameters())


def test_the_targets_are_the_uncalibrated_ensemble_on_void_pixels_but_not_on_padding(mit):
    student, *members = (tiny.network(mit, seed) for seed in range(3))
    objective = StudentObjective(student.eval(), recipe("loss.full_size=true"), torch.ones(5), teacher_of(*members))
    batch = batch_of()
    batch.depth[1] = 0
    terms = objective(batch, 0)[:-1] / objective.divisors(batch).clamp(min=1)

    ours, first, second = (Predictor(network).batch(batch.images) for network in (student, *members))
    probs, depth, mask = (first.probs + second.probs) / 2, (first.depth + second.depth) / 2, batch.mask
    variance = (first.depth_var + second.depth_var) / 2 + (first.depth - depth) ** 2
    kl = (probs * (probs / ours.probs).log()).sum(1)[mask].mean()
    root = sum(((1 + ours.depth_var) / (1 + variance))[i][mask[i]].log().square().mean().sqrt() for i in range(2)) / 2
    mean = ((ours.depth - depth) ** 2 / (2 * variance))[1][mask[1]].sum() / mask.sum()
    torch.testing.assert_close(terms[2:], torch.stack([kl, root, mean]), rtol=1e-4, atol=0)
    assert list(objective.terms.values()) == [1, 1, 10, 1, 1]
    terms.sum().backward()
    assert all(parameter.grad is None for member in members for parameter in member.parameters())


def test_the_variance_is_not_fitted_by_moving_an_exponential_heads_mean(mit):
    encoder = tiny.network(mit).encoder
    student = Network(encoder, Architecture(classes=5, depth=True, neck=NeckSettings(width=8)))
    objective = StudentObjective(student, recipe("loss.depth=log"), torch.ones(5), teacher_of(tiny.network(mit)))
    for term, moved in ((3, [False, True]), (4, [True, False])):
        (gradient,) = torch.autograd.grad(objective(batch_of(depth=0), 0)[term], student.depth_heads[0].output.bias)
        assert (gradient != 0).tolist() == moved


def test_the_gradient_does_not_depend_on_how_the_batch_is_cut(mit, streets):
    gradients = []
    for pieces in (1, 4):
        views = views_of(streets, f"accumulate={pieces}", "augment.scale=[0.5,1.5]")
        student, teacher = tiny.network(mit, classes=10), teacher_of(tiny.network(mit, 1, classes=10, heads=2))
        objective = StudentObjective(student, views.recipe, torch.ones(10), teacher)
        trainer = Trainer(make_fabric(views.recipe, torch.device("cpu")), objective, views, views.split[:0])
        set_dropout(student.eval(), 0)
        batch = next(trainer.batches())
        batch.depth[0] = 0
        trainer.backward(batch, 0)
        gradients.append([parameter.grad for parameter in student.parameters()])
    assert not batch.mask.all()
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("flip", [False, True])
def test_the_mask_is_the_picture_and_only_that_is_jittered(streets, flip):
    view = 0, View(scale=0.6, down=0.2, across=0.9, flip=flip)
    plain, jittered = (views_of(streets, f"distill.jitter={strength}")[view] for strength in (0, 0.2))
    assert torch.equal(jittered.mask, plain.image.any(2))
    assert not jittered.image[~jittered.mask].any()
    assert not torch.equal(plain.image, jittered.image)
    assert torch.equal(views_of(streets, "frozen=true", "augment.views=2")[view].image, plain.image)


def test_jitter_turns_the_hue_within_its_bounds():
    red = torch.tensor([160, 60, 60], dtype=torch.uint8).expand(2, 2, 3)
    hues = [colorsys.rgb_to_hsv(*jitter(red, 0.1, seed)[0, 0].tolist())[0] for seed in range(50)]
    turns = [(hue + 0.5) % 1 - 0.5 for hue in hues]
    assert -0.11 < min(turns) < -0.07
    assert 0.07 < max(turns) < 0.11


@pytest.mark.parametrize(("unlabelled", "slots", "steps"), [(0, 0, 3), (1, 1, 4), (8, 2, 2)])
def test_unlabelled_images_get_their_share_of_every_batch(streets, unlabelled, slots, steps):
    views = views_of(streets, unlabelled=unlabelled)
    batches = list(views.schedule(0, 0))
    assert len(batches) == 4 * steps == 4 * views.epoch_steps
    assert {(len(picks), sum(frame >= 12 - unlabelled for frame, _ in picks)) for picks in batches} == {(4, slots)}
    assert {frame for picks in batches for frame, _ in picks} == set(range(12))
    assert list(views.schedule(0, 5)) == batches[5:]
