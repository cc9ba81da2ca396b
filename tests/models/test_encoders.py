"""One contract for every kind of encoder, with the paper's decoder and with a neck."""

import pytest
import tiny
import torch
import transformers

import segdepth
from segdepth import SegdepthError
from segdepth.core.devices import seeded
from segdepth.models.encoder import create_encoder
from segdepth.models.folder import read_members, write_member
from segdepth.models.neck import NeckSettings
from segdepth.models.network import Architecture, Network
from segdepth.storage.run_dir import open_run_dir

NECKS = {"decoder": NeckSettings(), "neck": NeckSettings(width=8, stages=1, upsample=2)}


@pytest.fixture(scope="module", params=tiny.CONFIGS)
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, tiny.checkpoint(folder, request.param)


def network_on(folder, neck, frozen):
    with seeded(0):
        encoder = create_encoder(str(folder), pretrained=True).freeze(frozen)
        return Network(encoder, Architecture(classes=3, depth=True, neck=NECKS[neck]))


def test_every_published_tensor_is_loaded(saved):
    published = [tensor for tensor in saved[1].state_dict().values() if tensor.ndim > 1]
    loaded = [tensor for tensor in create_encoder(str(saved[0]), True).state_dict().values() if tensor.ndim > 1]
    assert len(loaded) == len(published) - 1  # all but the classifier
    assert all(any(torch.equal(ours, theirs) for theirs in published) for ours in loaded)


@pytest.mark.parametrize("neck", NECKS)
def test_predicts_at_any_size_and_the_same_once_stored(saved, neck, tmp_path):
    network = network_on(saved[0], neck, frozen=False)
    with open_run_dir(tmp_path, "test", {}) as folder:
        write_member(folder, 0, tiny.enliven(network) if neck == "decoder" else network)
    for size in [(5, 9), (97, 131)]:
        image = tiny.images(1, *size)[0]
        before, after = (segdepth.Predictor(each)(image) for each in (network, *read_members(tmp_path, 1)))
        assert before.probs.shape == (3, *size)
        torch.testing.assert_close(
            (after.probs, after.depth, after.depth_var), (before.probs, before.depth, before.depth_var)
        )


@pytest.mark.parametrize("neck", NECKS)
@pytest.mark.parametrize("frozen", [False, True])
def test_only_an_encoder_that_is_not_frozen_trains(saved, neck, frozen):
    network = network_on(saved[0], neck, frozen).train()
    before, side = network.encoder.digest(), 56 if network.encoder.multiple == 14 else 64
    sample = network(torch.rand(2, 3, side, side))
    (sample.logits.square().sum() + sample.depth.square().sum()).backward()
    assert sample.logits.shape[-1] == side / network.stride
    assert any(parameter.grad is not None for parameter in network.encoder.parameters()) != frozen
    assert network.encoder.backbone.training != frozen
    assert not frozen or network.encoder.digest() == before


def test_the_trained_tensors_go_by_their_names_on_disk(mit):
    names = tiny.network(mit).trained_state()
    assert "encoder.encoder.block.0.0.attention.self.query.weight" in names


@pytest.mark.parametrize("layers", [[0], [9], [3, 2]])
def test_layers_that_it_lacks_are_refused(saved, layers):
    with pytest.raises(SegdepthError, match=r"layers = \["):
        create_encoder(str(saved[0]), True, layers)


def test_a_model_that_is_no_backbone_is_refused(tmp_path):
    transformers.BertConfig().save_pretrained(tmp_path)
    with pytest.raises(SegdepthError, match="bert model, for which transformers has no backbone"):
        create_encoder(str(tmp_path), False)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["facebook/dinov2-small", "microsoft/resnet-50"])
@torch.no_grad()
def test_real_weights_give_the_maps_of_transformers(name):
    pixels = tiny.images(1, 224, 448).permute(0, 3, 1, 2) / 255
    maps = create_encoder(name, pretrained=True).eval()(pixels)
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    last = transformers.AutoModel.from_pretrained(name)((pixels - mean) / std).last_hidden_state
    expected = last if last.ndim == 4 else last[:, 1:].unflatten(1, (16, 32)).permute(0, 3, 1, 2)
    assert len(maps) == 4
    torch.testing.assert_close(maps[-1], expected, atol=1e-4, rtol=1e-4)
