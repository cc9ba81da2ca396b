"""Every kind of member goes through predict, calibrate, evaluate and export, by the public names."""

import numpy as np
import onnxruntime
import pytest
import stock
import tiny
import torch

import segdepth
from segdepth.core.sample import Sample
from segdepth.data.check import open_split
from segdepth.models.member import Member

CLASSES = 10  # of the generated streets


class Convolution(Member):
    """The least that a member must be."""

    classes, has_depth = CLASSES, True

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Conv2d(3, CLASSES + 2, 4, stride=4)

    @property
    def device(self):
        return self.layer.weight.device

    def samples(self, inputs, draws, seed):
        maps = self.layer(inputs.pixels(4))
        yield Sample(logits=maps[:, 2:], depth=maps[:, 0] + 2.5, depth_var=maps[:, 1], activation="exp")

    def digest(self):
        return str(self.layer.weight.sum().item())


def network(mit, seed=0, **settings):
    built = tiny.network(mit, seed, classes=CLASSES, **settings)
    built.start_depth_at(12)
    return built


class Joint(torch.nn.Module):
    """A user's own module."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Conv2d(3, CLASSES + 1, 4, stride=4), torch.nn.Dropout(0.1))

    def forward(self, pixels):
        maps = self.layers(pixels)
        return {"logits": maps[:, 1:], "depth": (maps[:, 0] + 2.5).exp(), "features": maps}


def numpy_function(pixels):
    return np.cos(pixels.numpy().mean(1, keepdims=True) * np.arange(CLASSES, dtype="float32")[:, None, None])


def checkpoint(make, folder, **settings):
    stock.save(make, folder, CLASSES)
    return segdepth.load(folder, device="cpu", **settings)


def segformer(folder):
    tiny.checkpoint(folder, task="ForSemanticSegmentation", num_labels=CLASSES)
    return segdepth.load(folder, device="cpu")


KINDS = {
    "single pass": lambda mit, **_: segdepth.Predictor(network(mit)),
    "sub-ensemble": lambda mit, **_: segdepth.Predictor(network(mit, heads=2)),
    "deep ensemble": lambda mit, **_: segdepth.Predictor(network(mit, 0), network(mit, 1)),
    "MC dropout": lambda mit, **_: segdepth.Predictor(network(mit, mc_dropout=0.2), samples=2),
    "model folder": lambda trained, **_: segdepth.load(trained, device="cpu"),
    "SegFormer checkpoint": lambda folder, **_: segformer(folder),
    "flips and scales": lambda mit, **_: segdepth.Predictor(network(mit), flips=True, scales=[1.5]),
    "semantic checkpoint": lambda folder, **_: checkpoint(stock.upernet, folder),
    "universal checkpoint": lambda folder, **_: checkpoint(stock.eomt, folder),
    "wrapped modules": lambda **_: segdepth.wrap([Joint(), Joint()], CLASSES, depth=True, flips=True, mean=0.5),
    "wrapped MC dropout": lambda **_: segdepth.wrap(Joint(), CLASSES, depth=True, mc_dropout=2),
    "wrapped NumPy": lambda **_: segdepth.wrap(numpy_function, CLASSES),
    "other member": lambda **_: segdepth.Predictor(Convolution()),
}


@pytest.fixture(scope="module", params=KINDS)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def predictor(kind, mit, trained, tmp_path_factory):
    torch.manual_seed(0)
    return KINDS[kind](mit=mit, trained=trained, folder=tmp_path_factory.mktemp("checkpoint"))


@pytest.fixture(scope="module")
def examples(streets):
    """As a user would give them."""
    return [
        {"id": each.id, "image": each.image, "labels": each.labels.where(each.labels >= 0, 255), "depth": each.depth}
        for each in open_split(streets, "test")
    ]


@pytest.fixture(scope="module")
def calibrated(predictor, examples):
    return segdepth.calibrate(predictor, examples, level=0.7, risk=0.9)


def test_it_predicts_its_tasks_at_the_images_size_in_any_batch(predictor):
    images = tiny.images(2, 50, 75)
    alone, together = predictor(images[1]), predictor.batch(images)[1]
    assert alone.probs.shape == (CLASSES, 50, 75)
    assert (alone.depth is not None) == predictor.domain.has_depth
    for name in ("probs", "entropy", "depth", "depth_var"):
        torch.testing.assert_close(getattr(together, name), getattr(alone, name), atol=1e-4, rtol=1e-4)


def test_calibration_adds_sets_and_masks_and_keeps_the_labels(predictor, calibrated, examples):
    before, after = predictor(examples[0]["image"]), calibrated(examples[0]["image"])
    assert (after.labels == before.labels).float().mean() > 0.999
    assert after.labels_trusted.shape == after.set_size.shape == after.labels.shape
    if predictor.domain.has_depth:
        assert (after.depth_low <= after.depth_high).all()


def test_evaluation_agrees_with_its_predictions_and_the_sets_reach_their_level(calibrated, examples):
    scores = segdepth.evaluate(calibrated, examples).scores["segmentation"]
    truth = torch.stack([each["labels"] for each in examples])
    labels = torch.stack([each.labels for each in calibrated([each["image"] for each in examples])])
    assert scores["pixel_accuracy"] == pytest.approx((labels == truth)[truth != 255].float().mean().item(), abs=1e-6)
    assert scores["calibrated"]["coverage"] >= 0.7


def test_its_onnx_file_gives_its_outputs(kind, calibrated, examples, tmp_path):
    image, file = examples[0]["image"], tmp_path / "model.onnx"
    if "MC dropout" in kind or "NumPy" in kind:
        with pytest.raises(segdepth.SegdepthError, match="distill" if "dropout" in kind else "ONNX"):
            segdepth.export_onnx(calibrated, file)
        return
    segdepth.export_onnx(calibrated, file, size=tuple(image.shape[:2]))
    session, expected = onnxruntime.InferenceSession(file), calibrated(image)
    for name in {"entropy", "depth", "depth_high"} & {output.name for output in session.get_outputs()} | {"entropy"}:
        [found] = session.run([name], {"image": image[None].numpy()})
        np.testing.assert_allclose(found[0], getattr(expected, name), rtol=2e-3, atol=2e-3, err_msg=name)
