import shutil
from collections import namedtuple

import pytest
import tiny
import torch
from safetensors.torch import load, save

from segdepth import SegdepthError
from segdepth.inference.cache import FeatureCache, TensorCache, cache_root, list_cache
from segdepth.models.encoder import Encoder, create_encoder
from segdepth.models.hub import Normalisation

PIXELS = tiny.images(3).permute(0, 3, 1, 2) / 255


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SEGDEPTH_CACHE", str(tmp_path))


@pytest.fixture
def encoder(mit):
    return create_encoder(str(mit), True).freeze()


def computed(encoder, pixels=PIXELS, **settings):
    """How many images a new cache has to compute. Its answers are always the encoder's."""
    calls = []
    with encoder.register_forward_hook(lambda *_: calls.append(1)):
        maps = FeatureCache(len(pixels), **settings).features(encoder, pixels)
    tolerance = 1e-3 if "dtype" in settings else 1e-5
    torch.testing.assert_close(maps, encoder(pixels), atol=tolerance, rtol=tolerance)
    return len(calls)


DAMAGES = {
    "cut short": lambda content, other: content[:-4],
    "zeroed inside": lambda content, other: content[:-200] + bytes(100) + content[-100:],
    "one bit": lambda content, other: content[:-4] + bytes([content[-4] ^ 1]) + content[-3:],
    "another type": lambda content, other: content.replace(b'"F32"', b'"I32"', 1),
    "another entry": lambda content, other: other,
    "no checksum": lambda content, other: save(load(content)),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_only_what_is_missing_or_damaged_is_computed(encoder, damage):
    assert [computed(encoder, PIXELS[:2]), computed(encoder), computed(encoder)] == [2, 1, 0]
    file, other, _ = cache_root().rglob("*.safetensors")
    file.write_bytes(DAMAGES[damage](file.read_bytes(), other.read_bytes()))
    assert [computed(encoder), computed(encoder)] == [1, 0]


def test_no_damaged_byte_changes_what_is_loaded():
    cache = TensorCache(["teacher"], "a teacher", images=1, required=True)
    tensors = {"depth": torch.arange(6.0).view(2, 3).bfloat16(), "count": torch.tensor(3)}
    cache.store("0" * 64, tensors)
    torch.testing.assert_close(cache.load("0" * 64), tensors, atol=0, rtol=0)
    file = next(cache_root().rglob("*.safetensors"))
    content = file.read_bytes()
    for place, byte in enumerate(content):
        file.write_bytes(content[:place] + bytes([byte ^ 1]) + content[place + 1 :])
        assert cache.load("0" * 64) == {}, place


def test_no_change_meets_a_stale_entry(encoder):
    computed(encoder)
    touched = PIXELS.clone()
    touched[1, 0, 0, 0] += 1 / 255
    assert computed(encoder, touched) == 1
    assert computed(encoder, dtype=torch.float16) == 3
    assert computed(Encoder(encoder.backbone, Normalisation(mean=(0, 0, 0))).freeze()) == 3
    next(encoder.parameters()).data[0] += 0.1
    assert computed(encoder) == 3


def test_other_layers_are_another_entry(tmp_path):
    tiny.checkpoint(tmp_path / "vit", "Dinov2")
    encoders = [create_encoder(str(tmp_path / "vit"), True, layers).freeze() for layers in ([1, 4], [2, 4], [1, 4])]
    assert [computed(encoder) for encoder in encoders] == [3, 3, 0]


def test_the_room_is_checked_before_anything_is_written(encoder, monkeypatch, caplog):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(10**9))
    with pytest.raises(SegdepthError, match=r"it needs \d+\.\d GB, and 1\.0 GB are free.*segdepth cache clear"):
        FeatureCache(10**6, required=True).features(encoder, PIXELS)
    torch.testing.assert_close(FeatureCache(10**6).features(encoder, PIXELS), encoder(PIXELS))
    assert caplog.text.count("Going on without it") == 1
    assert list_cache() == []


def test_it_is_listed_and_cleared(encoder, cli):
    computed(encoder)
    computed(encoder, PIXELS[:1], dtype=torch.float16)
    (cache_root() / "notes").mkdir()
    infos = {info.images: info for info in list_cache()}
    assert f"{infos[3].key}   segformer, computed in float32, stored as float32" in cli("cache", "list").out
    assert cli("cache", "clear", "nothing").code == 1
    assert cli("cache", "clear", infos[3].key).code == 0
    assert list_cache() == [infos[1]]
    cli("cache", "clear")
    assert [path.name for path in cache_root().iterdir()] == ["notes"]
