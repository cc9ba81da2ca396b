"""Necks on a frozen encoder, trained from cached features."""

import ctypes

import pytest
import tiny
import torch

import segdepth
from segdepth.core import progress
from segdepth.inference.cache import list_cache
from segdepth.models.encoder import Encoder
from segdepth.models.folder import open_model
from segdepth.training.losses import log_depth_loss
from segdepth.training.optimizer import MuonAdamW
from segdepth.training.recipe import read_recipe
from segdepth.training.train import train


@pytest.fixture
def run(streets, tmp_path, monkeypatch):
    monkeypatch.setenv("SEGDEPTH_CACHE", str(tmp_path / "cache"))
    tiny.checkpoint(tmp_path / "vit", "Dinov2")
    small = ["layers=[]", "members=2", "epochs=2", "neck.width=32", "neck.stages=1", "folds=3"]
    small += [f"encoder={tmp_path / 'vit'}", "input.size=[42,84]", "augment.crop=[42,84]"]

    def run(name, *changes, **options):
        train(read_recipe("own-data", [*small, *changes]), streets, tmp_path / name, device="cpu", **options)
        return open_model(tmp_path / name)

    return run


@pytest.fixture
def encoded(monkeypatch):
    """The number of images in each call of any encoder."""
    calls, forward = [], Encoder.forward
    monkeypatch.setattr(Encoder, "forward", lambda self, pixels: calls.append(len(pixels)) or forward(self, pixels))
    return calls


def test_each_view_is_encoded_once_for_all_members_and_runs(run, encoded, tmp_path):
    model = run("a")
    held_out, views = sorted(entry.images for entry in list_cache())
    assert held_out == 1 + 4  # the validation frame, and the calibration frame through four lenses
    assert 10 * 3 < views <= 10 * 4  # two views of a small frame can come out the same
    assert sum(encoded) == held_out + views
    assert model.calibration is not None
    assert len(list((tmp_path / "a").glob("encoder-*"))) == 1
    encoded.clear()
    run("b", "seed=1", "calibrate=false", "heads=2", "members=1")
    assert encoded == []

    prediction = segdepth.load(tmp_path / "a", tmp_path / "b")(tiny.images()[0])
    assert encoded == [1]
    assert prediction.depth_var_epistemic.min() > 0
    assert prediction.depth_var_aleatoric.min() > 0


def test_cached_features_train_in_bfloat16_as_in_float32(run):
    """It is what "auto" chooses on a CPU that has the instructions."""
    models = [run(each, f"precision={each}", "members=1", "calibrate=false") for each in ("float32", "bfloat16")]
    exact, rounded = (segdepth.Predictor(model.members[0])(tiny.images()[0]).depth for model in models)
    assert not torch.equal(exact, rounded)
    torch.testing.assert_close(rounded, exact, rtol=0.1, atol=0)


def test_a_killed_run_with_muon_ends_with_the_same_weights(run, interrupt_after):
    whole = run("whole", "members=1")
    with pytest.raises(KeyboardInterrupt):
        run("killed", "members=1", on_step=interrupt_after(2))
    assert run("killed", "members=1").members[0].digest() == whole.members[0].digest()


@pytest.fixture
def stop():
    """The flag by which a parent process asks this one to stop."""
    progress.follow_requests(flag := ctypes.c_bool())
    yield flag
    flag.value = False


def test_a_request_to_stop_ends_the_filling_only_if_it_got_further(run, stop):
    stop.value = True
    for cached in (1, 2):
        with pytest.raises(progress.Stopped, match="Caching was stopped"):
            run("a")
        assert [entry.images for entry in list_cache()] == [cached]
    stop.value = False
    run("b", "members=1", "calibrate=false")
    stop.value = True
    with pytest.raises(progress.Stopped, match="after step 1 "):
        run("a")


def test_mc_dropout_says_that_the_encoder_does_not_drop(run):
    assert "after the frozen encoder" in run("a", "members=1", "mc_dropout=0.2").method


def test_the_log_loss_is_least_at_the_truth_and_at_the_squared_error():
    log_depth, log_variance = (torch.tensor([[[value, 0.0]]]).requires_grad_() for value in (1.0, -2.0))
    truth = torch.tensor([[[torch.e * (1 + torch.e**-1), torch.nan]]])
    log_depth_loss(log_depth.exp(), log_variance.exp(), truth).backward()
    assert log_depth.grad.flatten().tolist() == pytest.approx([-1, 0])
    assert log_variance.grad.flatten().tolist() == pytest.approx([0, 0], abs=1e-7)


def test_muon_steps_as_torchs_own_does_and_leaves_the_rest_to_adamw():
    torch.manual_seed(0)
    ours, theirs = ([torch.ones(shape, requires_grad=True) for shape in [(48, 32), (5,)]] for _ in range(2))
    groups = [{"params": ours[:1], "muon": True}, {"params": ours[1:], "muon": False}]
    muon = torch.optim.Muon(theirs[:1], 0.1, 0.05, momentum=0.9, ns_steps=4, adjust_lr_fn="match_rms_adamw")
    optimizers = [
        MuonAdamW(groups, 0.1, weight_decay=0.05),
        muon,
        torch.optim.AdamW(theirs[1:], 0.1, weight_decay=0.05),
    ]
    for _ in range(3):
        for first, second in zip(ours, theirs, strict=True):
            first.grad = torch.randn_like(first)
            second.grad = first.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs, atol=6e-3, rtol=0)  # theirs works in bfloat16
    assert (ours[0] - 1).abs().mean() > 0.03
