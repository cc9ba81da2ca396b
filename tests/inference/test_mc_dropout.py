import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
from torch import nn

from segdepth import Predictor, SegdepthError
from segdepth.core.batch import Batch

IMAGES = tiny.images()


def spread(network):
    return Predictor(network, samples=3)(IMAGES[0]).depth_var_epistemic.max().item()


def silence(network, dropout=True, attention=True):
    for module in network.modules():
        if dropout and isinstance(module, nn.Dropout):
            module.p = 0
        if attention and hasattr(module, "attention_dropout"):
            module.attention_dropout = 0
    return network


def test_every_place_gets_the_rate(mit):
    modules = list(tiny.network(mit, mc_dropout=0.3).modules())
    assert [module.p for module in modules if isinstance(module, nn.Dropout)] == [0.3] * (4 * 2 + 2)
    assert [module.attention_dropout for module in modules if hasattr(module, "attention_dropout")] == [0.3] * 4


def test_sampling_twice_changes_nothing(mit):
    network = tiny.network(mit, mc_dropout=0.5)
    network.class_heads.eval()
    before, modes = copy.deepcopy(network.state_dict()), [module.training for module in network.modules()]
    random_state, predictor = torch.get_rng_state(), Predictor(network)
    first, second = predictor(IMAGES[0]), predictor(IMAGES[0])
    assert torch.equal(first.probs, second.probs)
    torch.testing.assert_close(network.state_dict(), before, atol=0, rtol=0)
    assert [module.training for module in network.modules()] == modes
    assert torch.equal(torch.get_rng_state(), random_state)


def test_drop_path_stays_off(mit):
    network = silence(tiny.network(mit, mc_dropout=0.5))
    paths = [module for module in network.modules() if hasattr(module, "drop_prob")]
    for module in paths:
        module.drop_prob = 0.5
    assert paths
    assert spread(network) == 0


def test_attention_dropout_is_sampled(mit):
    assert spread(silence(tiny.network(mit, mc_dropout=0.5), attention=False)) > 1e-4


def test_a_frozen_encoder_does_not_drop_and_runs_once(mit):
    network, calls = tiny.network(mit, mc_dropout=0.5), []
    network.encoder.freeze().register_forward_hook(lambda *_: calls.append(1))
    assert spread(network) > 1e-4
    assert len(calls) == 1
    silence(network.depth_heads)
    assert spread(network) == 0


def test_an_encoder_without_dropout_runs_once(tmp_path):
    tiny.checkpoint(tmp_path, "ResNet")
    network, calls = tiny.network(tmp_path, mc_dropout=0.5), []
    network.encoder.register_forward_hook(lambda *_: calls.append(1))
    assert spread(network) > 1e-4
    assert len(calls) == 1


def test_the_seed_and_the_number_of_samples_are_followed(mit):
    network = tiny.network(mit, mc_dropout=0.2)
    first, other = (list(Predictor(network, samples=4, seed=seed).engine.samples(Batch(IMAGES))) for seed in (0, 1))
    assert len({sample.depth.sum().item() for sample in first + other}) == 8


def test_a_rate_of_0_is_refused(mit):
    with pytest.raises(SegdepthError, match=r"dropout rate .* is 0"):
        Predictor(tiny.network(mit), samples=10)


@pytest.mark.parametrize("samples", [0, 2.5, 10_001])
def test_a_count_that_no_model_could_store_is_refused(mit, samples):
    with pytest.raises(SegdepthError, match="a whole number from 1 to 10,000"):
        Predictor(tiny.network(mit, mc_dropout=0.2), samples=samples)


@pytest.mark.parametrize(("rate", "training"), [(0, True), (0, False), (0.3, False)])
def test_threads_that_share_a_predictor_get_the_answers_of_one_thread(mit, rate, training):
    network, images = tiny.network(mit, mc_dropout=rate).train(training), tiny.images(12)
    predictor, before = Predictor(network, samples=2 if rate else None), copy.deepcopy(network.state_dict())
    expected = [predictor(image).probs for image in images]
    with ThreadPoolExecutor(3) as pool:
        torch.testing.assert_close([each.probs for each in pool.map(predictor, images)], expected)
    torch.testing.assert_close(network.state_dict(), before, atol=0, rtol=0)
    assert {module.training for module in network.modules()} == {training}
