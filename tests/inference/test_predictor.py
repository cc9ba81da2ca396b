"""What a predictor takes and gives, for every network and every method."""

import io
import re
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from PIL import Image

from segdepth import Predictor, SegdepthError, load
from segdepth.core.batch import Batch
from segdepth.models.model import Model
from segdepth.models.preprocess import Preprocess

CLASS_MAPS = ("labels", "probs", "entropy", "entropy_epistemic")
DEPTH_MAPS = ("depth", "depth_var", "depth_var_epistemic")
TASKS = {"segformer": {"depth": False}, "depthformer": {"classes": 0}, "segdepthformer": {}}
METHODS = {"single": (1, {}), "mc-dropout": (1, {"mc_dropout": 0.2}), "sub": (1, {"heads": 3}), "deep": (3, {})}
PREPROCESSES = [Preprocess(), *(Preprocess(mode=mode, size=(48, 64)) for mode in ("resize", "windows", "stretch"))]


def make(mit, method="single", preprocess=PREPROCESSES[0], **settings):
    members, extra = METHODS[method]
    networks = [tiny.network(mit, seed, **settings, **extra) for seed in range(members)]
    return Predictor(*(replace(Model.of(network), preprocess=preprocess) for network in networks))


def assert_same(first, second, atol=1e-4):
    for name in ("probs", "entropy", "entropy_epistemic", *DEPTH_MAPS):
        torch.testing.assert_close(getattr(first, name), getattr(second, name), atol=atol, rtol=atol)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("model", TASKS)
def test_gives_its_tasks_at_the_images_size(mit, model, method):
    predictor, image = make(mit, method, **TASKS[model]), tiny.images(1, 45, 70)
    prediction = predictor(image[0])
    assert len(list(predictor.engine.samples(Batch(image)))) == {"single": 1, "mc-dropout": 10}.get(method, 3)
    for names, absent in ((CLASS_MAPS, model == "depthformer"), (DEPTH_MAPS, model == "segformer")):
        maps = [getattr(prediction, name) for name in names]
        if absent:
            assert maps == [None] * len(names)
            continue
        assert all(map.shape[-2:] == (45, 70) and map.isfinite().all() and map.min() >= 0 for map in maps)
        assert not any(map.requires_grad for map in maps)
        total, epistemic = maps[-2:]
        assert (epistemic <= total + 1e-6).all()
        assert (epistemic.max() == 0) if method == "single" else (epistemic.mean() > 1e-4)


@pytest.mark.parametrize("preprocess", PREPROCESSES, ids=lambda preprocess: preprocess.mode)
@pytest.mark.parametrize("method", METHODS)
def test_a_batch_gives_what_its_images_give_alone(mit, method, preprocess):
    predictor, images = make(mit, method, preprocess), tiny.images(2, 50, 75)
    assert_same(predictor.batch(images)[1], predictor(images[1]))


@pytest.mark.parametrize("preprocess", PREPROCESSES, ids=lambda preprocess: preprocess.mode)
@pytest.mark.parametrize("size", [(1, 1), (3, 200), (131, 17)])
def test_takes_any_size(mit, preprocess, size):
    prediction = make(mit, preprocess=preprocess)(tiny.images(1, *size)[0])
    assert prediction.probs.shape == (5, *size)
    assert prediction.depth.isfinite().all()


def test_takes_a_path_a_pil_image_and_an_array(mit, tmp_path):
    predictor, array = make(mit), tiny.images()[0].numpy()
    Image.fromarray(array).save(tmp_path / "a.png")
    for source in (tmp_path / "a.png", str(tmp_path / "a.png"), Image.fromarray(array)):
        assert_same(predictor(source), predictor(array), atol=0)


@pytest.mark.parametrize(
    "images", [np.zeros((2, 8, 8, 5), np.uint8), np.zeros((0, 8, 8, 3), np.uint8), np.zeros((8, 8, 3), np.uint8), [1]]
)
def test_a_batch_of_another_form_is_refused(mit, images):
    with pytest.raises(SegdepthError, match="shape"):
        make(mit).batch(images)


def test_a_deep_ensemble_averages_its_members(mit):
    image = tiny.images()[0]
    alone = [Predictor(tiny.network(mit, seed))(image) for seed in range(3)]
    together, depths = make(mit, "deep")(image), torch.stack([one.depth for one in alone])
    torch.testing.assert_close(together.probs, sum(one.probs for one in alone) / 3)
    torch.testing.assert_close(
        together.depth_var, sum(one.depth_var for one in alone) / 3 + depths.var(0, correction=0)
    )


def test_a_sub_ensemble_runs_its_encoder_once(mit):
    network, calls = tiny.network(mit, heads=4), []
    network.encoder.register_forward_hook(lambda *_: calls.append(1))
    Predictor(network)(tiny.images()[0])
    assert len(calls) == 1


def test_identical_members_get_a_warning(mit, caplog):
    make(mit, "deep")
    assert not caplog.text
    Predictor(tiny.network(mit, 0), tiny.network(mit, 1), tiny.network(mit, 0))
    assert "Only 2 of the 3 members differ" in caplog.text


@pytest.mark.parametrize("other", [{"classes": 6}, {"depth": False}])
def test_members_must_predict_the_same(mit, other):
    with pytest.raises(SegdepthError, match="predicts 5 classes and depth, but"):
        Predictor(tiny.network(mit), tiny.network(mit, **other))


def test_members_must_have_their_classes_in_one_order(mit):
    models = [Model.of(tiny.network(mit, seed, classes=2)) for seed in range(2)]
    orders = [("road", "car"), ("car", "road")]
    with pytest.raises(SegdepthError, match=r"Class 0 is 'road' in .* and 'car' in"):
        Predictor(*(replace(m, domain=replace(m.domain, classes=o)) for m, o in zip(models, orders, strict=True)))


def test_an_image_too_large_to_take_whole_is_taken_in_windows(mit):
    network, sizes = tiny.network(mit, classes=0).to("meta"), set()
    network.encoder.register_forward_pre_hook(lambda _, inputs: sizes.add(inputs[0].shape[-2:]))
    prediction = Predictor(network)(torch.zeros(1024, 16500, 3, dtype=torch.uint8))
    assert prediction.depth.shape == (1024, 16500)
    assert max(map(max, sizes)) < 1024 + 8


def test_nothing_leaves_the_networks_device(mit):
    """The meta device has no values, so any trip to the host or any tensor made on the CPU would raise."""
    predictor = make(mit, "sub", PREPROCESSES[2])
    predictor.engine.models[0].members[0].to("meta")
    prediction = predictor.batch(tiny.images(2, 200, 700))
    assert {getattr(prediction, name).device.type for name in CLASS_MAPS + DEPTH_MAPS} == {"meta"}
    assert {getattr(prediction, name).dtype for name in CLASS_MAPS + DEPTH_MAPS} == {torch.int64, torch.float32}


def test_a_thousand_classes_need_no_full_probabilities(mit):
    prediction = make(mit, preprocess=PREPROCESSES[1], classes=1000)(tiny.images(1, 360, 400)[0])
    assert prediction.labels.shape == (360, 400)
    assert prediction.labels.max() > 255
    assert max(chunk.numel() for chunk in prediction.prob_chunks()) < 1000 * 360 * 400 / 4


def test_a_list_gives_each_images_own_prediction_in_order(mit):
    predictor, images = make(mit), [tiny.images(1, 40 + 9 * (index % 3), 64, seed=index)[0] for index in range(11)]
    for image, prediction in zip(images, predictor(images), strict=True):
        assert_same(prediction, predictor(image), atol=0)
    assert predictor([]) == []


def test_takes_a_channels_first_tensor_a_grey_array_and_an_open_file(mit, tmp_path):
    predictor, image = make(mit), tiny.images()[0]
    assert_same(predictor(image.permute(2, 0, 1)), predictor(image), atol=0)
    assert_same(predictor(image[..., 0].numpy()), predictor(image[..., [0, 0, 0]]), atol=0)
    Image.fromarray(image.numpy()).save(tmp_path / "a.png")
    with (tmp_path / "a.png").open("rb") as file:
        assert_same(predictor(file), predictor(image), atol=0)


def test_a_prediction_has_a_short_repr_and_shows_its_overview(mit):
    buffer = tiny.images()[0].numpy()
    prediction = make(mit)(buffer)
    assert re.fullmatch(r"Prediction\(96×64 pixels, 5 classes, depth [\d.]+ to [\d.]+ m\)", repr(prediction))
    picture = prediction._repr_png_()
    assert Image.open(io.BytesIO(picture)).width > 2 * 96
    buffer[:] = 0  # as a camera's driver would reuse it
    assert prediction._repr_png_() == picture
    batched = make(mit).batch(tiny.images(2))
    assert batched._repr_png_() is None and "batch of 2" in repr(batched)


@pytest.mark.parametrize("method", METHODS)
def test_a_network_from_build_is_saved_so_that_load_reads_it(mit, method, tmp_path):
    predictor, image = make(mit, method), tiny.images()[0]
    predictor.save(tmp_path / "model")
    assert_same(load(tmp_path / "model", device="cpu")(image), predictor(image), atol=0)


def test_saving_replaces_another_model_only_on_request(mit, tmp_path):
    first, second, image = Predictor(tiny.network(mit, 0)), Predictor(tiny.network(mit, 1)), tiny.images()[0]
    first.save(tmp_path)
    first.save(tmp_path)
    with pytest.raises(SegdepthError, match="overwrite=True"):
        second.save(tmp_path)
    assert_same(load(tmp_path, device="cpu")(image), first(image), atol=0)
    second.save(tmp_path, overwrite=True)
    assert_same(load(tmp_path, device="cpu")(image), second(image), atol=0)


def test_another_working_size_changes_the_outputs_and_drops_the_calibration(trained):
    image = tiny.images()[0]
    usual, same, larger = (load(trained, device="cpu", size=size)(image) for size in (None, (32, 64), (64, 128)))
    assert_same(same, usual, atol=0)
    assert same.calibration == usual.calibration is not None
    assert larger.calibration is None and not torch.allclose(larger.depth, usual.depth)
