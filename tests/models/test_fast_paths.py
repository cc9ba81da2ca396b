"""Each fast path against its definition: transformers' own MiT and DINOv2, and `Decoder.forward`."""

import copy

import pytest
import tiny
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binomtest

from segdepth import Predictor, SegdepthError
from segdepth.core import devices as bands
from segdepth.core.devices import seeded, suits_fast_paths
from segdepth.models.decoder import Decoder
from segdepth.models.fast import dinov2
from segdepth.models.fast.decoder import FastDecoder
from segdepth.models.fast.layers import Masks
from segdepth.models.fast.mit import mit_maps, suits_mit_maps
from segdepth.models.network import predicting

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
CHANNELS = (3, 5, 6, 7)


@pytest.fixture(params=[60, 3000, 2**19], ids=["a row a band", "some bands", "one band"])
def any_bands(request, monkeypatch):
    monkeypatch.setattr(bands, "_CPU_VALUES", request.param)


@pytest.fixture
def same_masks(monkeypatch):
    """Gives torch's dropout our masks, so that a definition drops the very values that its fast path does."""

    def dropout(values, p, training, inplace=False, *, channels=None):
        return Masks(p if training else 0)(values.movedim(channels or -1, -1)).movedim(-1, channels or -1)

    return lambda channels=None: monkeypatch.setattr(F, "dropout", lambda *a, **k: dropout(*a, **k, channels=channels))


def stock_maps(backbone, pixels):
    backbone.set_attn_implementation("eager")  # the fused attention would draw masks of its own
    return list(backbone(pixels, output_hidden_states=True).hidden_states)


def decoder(width=10, outputs=3):
    with seeded(0):
        return tiny.enliven(Decoder(CHANNELS, width, outputs))


def pyramid(batch=2, height=25, width=33):
    with seeded(1):
        sizes = [(-(-height // 2**level), -(-width // 2**level)) for level in range(4)]
        return [torch.randn(batch, count, *size) for count, size in zip(CHANNELS, sizes, strict=True)]


def with_gradients(function, inputs, parameters):
    with seeded(5):
        outputs = function()
        loss = sum((output * torch.randn(output.shape)).mean() for output in outputs)
    return [*outputs, *torch.autograd.grad(100 * loss, [*inputs, *parameters])]


@pytest.mark.parametrize("dropout", [False, True])
@pytest.mark.parametrize("shape", [(1, 3, 32, 32), (3, 3, 75, 101)])
def test_mit_predicts_as_transformers_does(mit, any_bands, same_masks, shape, dropout):
    same_masks()
    encoder, pixels = tiny.network(mit, mc_dropout=0.3).encoder, torch.randn(shape, generator=torch.Generator())
    results = []
    for maps in (mit_maps, stock_maps):
        with torch.no_grad(), predicting(encoder, dropout), seeded(0):
            results.append(maps(encoder.backbone, pixels))
    torch.testing.assert_close(*results, **CLOSE)


@pytest.mark.parametrize("rate", [0, 0.3])
def test_mit_trains_as_transformers_does(mit, same_masks, rate):
    same_masks()
    backbone = tiny.network(mit, mc_dropout=rate).encoder.backbone.train()
    pixels = torch.randn(4, 3, 45, 70, generator=torch.Generator()).requires_grad_()
    for module in backbone.modules():
        if hasattr(module, "drop_prob"):
            module.drop_prob = 0.5
    fast, plain = (
        with_gradients(lambda maps=maps: maps(backbone, pixels), [pixels], backbone.parameters())
        for maps in (mit_maps, stock_maps)
    )
    torch.testing.assert_close(fast, plain, **CLOSE)


def test_the_installed_transformers_takes_the_fast_path_and_a_rearranged_one_would_not(mit):
    backbone, pixels = tiny.network(mit).encoder.backbone, torch.zeros(1, 3, 32, 32)
    stock_maps(backbone, pixels)  # which leaves transformers' own hooks behind
    assert suits_mit_maps(backbone, pixels)
    backbone.stages[0].blocks[0].layer_scale = torch.nn.Identity()
    assert not suits_mit_maps(backbone, pixels)


@pytest.fixture
def vit(tmp_path, monkeypatch):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this build of torch has no oneDNN")
    monkeypatch.setattr(dinov2, "_has_fast_onednn", lambda: True)
    tiny.checkpoint(tmp_path, "Dinov2")
    return tiny.network(tmp_path).encoder.eval()


@pytest.mark.parametrize("shape", [(1, 3, 56, 56), (3, 3, 42, 98)])
@torch.no_grad()
def test_dinov2_predicts_as_transformers_does(vit, shape):
    pixels = torch.randn(shape, generator=torch.Generator())
    stock = list(vit.backbone(pixels).feature_maps)
    assert dinov2.suits_dinov2_maps(vit.backbone, pixels)
    torch.testing.assert_close(dinov2.dinov2_maps(vit.backbone, pixels, vit.layers), stock, **CLOSE)


def test_dinov2_takes_its_definition_for_gradients_dropout_and_hooks(vit):
    backbone, pixels = vit.backbone, torch.zeros(1, 3, 56, 56)
    assert not dinov2.suits_dinov2_maps(backbone, pixels)
    with torch.no_grad():
        with predicting(vit, dropout=True):
            assert not dinov2.suits_dinov2_maps(backbone, pixels)
        backbone.encoder.layer[1].mlp.register_forward_hook(lambda *_: None)
        assert not dinov2.suits_dinov2_maps(backbone, pixels)


@given(st.integers(1, 3), st.integers(2, 40), st.integers(1, 40), st.integers(1, 13), st.integers(1, 4))
@settings(max_examples=40, derandomize=True, deadline=None)
def test_a_decoder_predicts_as_defined_at_any_size(batch, height, width, channels, outputs):
    head, features = decoder(channels, outputs).eval(), pyramid(batch, height, width)
    with torch.no_grad():
        torch.testing.assert_close(FastDecoder(features)(head), head(features), **CLOSE)


def test_a_decoder_samples_as_defined(any_bands, same_masks):
    same_masks(channels=1)
    head, features, results = decoder(), pyramid(), []
    for run in (lambda: FastDecoder(features)(head), lambda: head(features)):
        with torch.no_grad(), predicting(head, dropout=True), seeded(0):
            results.append(run())
    torch.testing.assert_close(*results, **CLOSE)
    assert not torch.allclose(results[0], head.eval()(features), atol=0.01)


@pytest.mark.parametrize(("rate", "momentum"), [(0, 0.1), (0.3, None)])
def test_a_decoder_trains_as_defined(any_bands, same_masks, rate, momentum):
    same_masks(channels=1)
    fast, features = decoder(), [maps.requires_grad_() for maps in pyramid()]
    fast.dropout.p, fast.norm.momentum = rate, momentum
    plain = copy.deepcopy(fast)
    torch.testing.assert_close(
        with_gradients(lambda: [FastDecoder(features)(fast)], features, fast.parameters()),
        with_gradients(lambda: [plain(features)], features, plain.parameters()),
        **CLOSE,
    )
    torch.testing.assert_close(fast.state_dict(), plain.state_dict(), **CLOSE)


@torch.no_grad()
def test_a_decoder_is_folded_once_and_again_after_any_change(monkeypatch):
    head, features, folds, fold = decoder().eval(), pyramid(), [], Decoder.fold
    monkeypatch.setattr(Decoder, "fold", lambda self: folds.append(1) or fold(self))
    for _ in range(3):
        FastDecoder(features)(head)
    assert len(folds) == 1
    for name, tensor in head.state_dict().items():
        if tensor.ndim:
            tensor.data.copy_(tensor.flip(-1) * (1 if tensor.ndim == 2 else 1.5))
            torch.testing.assert_close(FastDecoder(features)(head), head(features), **CLOSE, msg=name)


def test_hooks_are_called(mit):
    network, called = tiny.network(mit), []
    modules = [network.encoder.backbone.stages[1].blocks[0], network.class_heads[0].norm]
    fast = Predictor(network)(tiny.images()[0])
    for module in modules:
        module.register_forward_hook(lambda module, *_: called.append(module))
    hooked = Predictor(network)(tiny.images()[0])
    assert called == modules
    torch.testing.assert_close((hooked.probs, hooked.depth), (fast.probs, fast.depth), **CLOSE)


class Shifted(torch.nn.Conv2d):
    def forward(self, maps):
        return super().forward(maps) + 1


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("output", Shifted(10, 3, 1)),
        ("output", torch.nn.Conv2d(10, 3, 1, bias=False)),
        ("norm", torch.nn.GroupNorm(2, 10)),
        ("norm", torch.nn.Identity()),
        ("norm", torch.nn.BatchNorm2d(10, track_running_stats=False)),
        ("dropout", torch.nn.Dropout2d(0.5)),
    ],
)
def test_a_layer_of_another_kind_is_respected(name, layer, training):
    head, features, results = decoder(), pyramid(), []
    setattr(head, name, layer)
    for run in (lambda: FastDecoder(features)(head.train(training)), lambda: head(features)):
        with torch.set_grad_enabled(training), seeded(0):
            results.append(run())
    torch.testing.assert_close(*results, **CLOSE)


def test_gradients_are_those_of_the_weights_and_the_mode_of_the_forward_pass(mit):
    network, other = tiny.network(mit, mc_dropout=0.3), tiny.network(mit, seed=1, mc_dropout=0.3)
    pixels, weights = tiny.images(2).permute(0, 3, 1, 2) / 255, dict(other.named_parameters())

    def gradients(forward):
        with seeded(0):
            sample = forward()
        network.eval()
        return torch.autograd.grad(sample.logits.square().mean() + sample.depth.mean(), list(weights.values()))

    borrowed = gradients(lambda: torch.func.functional_call(network, weights, pixels))
    torch.testing.assert_close(borrowed, gradients(lambda: other(pixels)), **CLOSE)


def test_function_transforms_and_checkpointing_get_the_definitions(mit):
    network, pixels = tiny.network(mit).eval(), tiny.images().permute(0, 3, 1, 2) / 255
    by_transform = torch.func.grad(lambda x: network(x).logits.mean())(pixels)
    torch.testing.assert_close(
        [by_transform], torch.autograd.grad(network(pixels.requires_grad_()).logits.mean(), pixels)
    )
    network.encoder.backbone.activation_checkpointing_enable()
    assert not suits_mit_maps(network.encoder.backbone, pixels)


def test_a_network_in_half_precision_is_told_of_autocast(mit):
    with pytest.raises(SegdepthError, match=r"bfloat16.*torch\.autocast"):
        Predictor(tiny.network(mit).bfloat16())(tiny.images()[0])


def test_other_devices_and_precisions_run_the_definitions(mit):
    assert suits_fast_paths(torch.zeros(1))
    assert not suits_fast_paths(torch.zeros(1, device="meta"))
    assert not suits_fast_paths(torch.zeros(1).double())
    predictor, image = Predictor(tiny.network(mit, heads=2)), tiny.images()[0]
    with torch.autocast("cpu", torch.bfloat16):
        assert not suits_fast_paths(torch.zeros(1))
        rough = predictor(image)
    assert rough.probs.dtype == rough.depth.dtype == torch.float32
    assert 0 < (rough.probs - predictor(image).probs).abs().mean() < 0.02


@pytest.mark.parametrize("rate", [0.01, 0.2, 0.5, 0.9])
def test_masks_drop_at_their_rate_independently_and_keep_the_mean(rate):
    factors = Masks(rate, seed=0)(torch.ones(2000, 101))
    dropped = factors == 0
    assert factors.unique().tolist() == pytest.approx([0, 1 / (1 - rate)], rel=1e-4)
    assert binomtest(int(dropped.sum()), dropped.numel(), rate).pvalue > 1e-3
    for pairs in (dropped[::2] & dropped[1::2], dropped[:, :100:2] & dropped[:, 1::2]):
        assert binomtest(int(pairs.sum()), pairs.numel(), rate**2).pvalue > 1e-3
