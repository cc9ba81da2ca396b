"""`segdepth.wrap`, against the wrapped model's own outputs."""

import copy
import json
from functools import partial

import numpy as np
import onnxruntime
import pytest
import stock
import tiny
import torch
import torch.nn.functional as F
from onnx import TensorProto, helper
from torch import nn

import segdepth
from segdepth import SegdepthError
from segdepth.core.devices import seeded

IMAGE = tiny.images(1, 40, 60)[0]
PIXELS = IMAGE.permute(2, 0, 1)[None] / 255


def network(outputs=3, seed=0, dropout=0.3):
    with seeded(seed):
        layers = nn.Conv2d(3, 8, 4, 4), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout2d(dropout), nn.Conv2d(8, outputs, 1)
        return tiny.enliven(nn.Sequential(*layers))


@torch.no_grad()
def enlarged(module, pixels=PIXELS):
    return F.interpolate(copy.deepcopy(module).eval()(pixels), (40, 60), mode="bilinear")[0]


@pytest.mark.parametrize(
    "shape",
    [
        lambda logits: logits,
        lambda logits: logits.numpy(),
        lambda logits: [logits.double().numpy()],
        lambda logits: {"logits": logits, "loss": 3},
        lambda logits: {"probs": logits.softmax(1).numpy()},
    ],
)
def test_class_scores_in_any_form_at_any_size_of_image(shape):
    for image in (IMAGE, IMAGE[:5, :7]):
        found = segdepth.wrap(lambda pixels: shape(4 * pixels - 2), classes=["r", "g", "b"])(image)
        torch.testing.assert_close(found.probs, (image / 255 * 4).permute(2, 0, 1).softmax(0))
    assert found.depth is None
    assert found.domain.classes == ("r", "g", "b")


@pytest.mark.parametrize(
    "shape", [lambda x: x, lambda x: x[:, None], torch.squeeze, lambda x: {"depth": x.numpy()}, lambda x: x.double()]
)
def test_depth_in_any_form(shape):
    found = segdepth.wrap(lambda pixels: shape(1 + pixels[:, 0]), depth=True)(IMAGE)
    torch.testing.assert_close(found.depth, 1 + PIXELS[0, 0])
    assert (found.depth_var, found.labels, found.depth_kind) == (None, None, "metric")


def test_both_tasks_with_a_variance_and_only_those_that_are_declared(caplog):
    def model(pixels):
        return {"logits": pixels - 1, "depth": 1 + pixels[:, 0], "depth_var": pixels[:, 1:2]}

    found = segdepth.wrap(model, classes=3, depth=True)(IMAGE)
    torch.testing.assert_close(found.depth_var, PIXELS[0, 1])
    assert torch.equal(found.labels, PIXELS[0].argmax(0))
    assert segdepth.wrap(model, classes=3)(IMAGE).depth is None
    assert "depth=True" in caplog.text


def test_an_onnx_runtime_session_for_one_image_of_one_size():
    shape = [1, 3, 32, 48]
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)] for name in ("input", "output")]
    graph = helper.make_graph([helper.make_node("Neg", ["input"], ["output"])], "negate", *ends)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    session = onnxruntime.InferenceSession(model.SerializeToString())

    def run(pixels):
        return session.run(None, {"input": pixels.numpy()})

    images = tiny.images(3, 32, 48)
    found = segdepth.wrap(run, classes=3, size=(32, 48), flips=True)
    torch.testing.assert_close(found.batch(images).probs, (images / -255).permute(0, 3, 1, 2).softmax(1))
    assert found(IMAGE).labels.shape == (40, 60)
    with pytest.raises(Exception, match=r"(?s)INVALID_ARGUMENT.*\(1, 3, 40, 60\).*size=\(height, width\)"):
        segdepth.wrap(run, classes=3)(IMAGE)
    with pytest.raises(SegdepthError, match=r"session\.run"):
        segdepth.wrap(session, classes=3)


def test_a_list_is_an_ensemble_even_if_its_models_overwrite_their_input_and_output():
    buffer = torch.empty(1, 40, 60)

    def model(factor, pixels):
        return buffer.copy_(pixels.mul_(factor)[:, 0] + 1)

    found = segdepth.wrap([partial(model, 2), partial(model, 4)], depth=True, multiple=4)(IMAGE)
    torch.testing.assert_close(found.depth, 3 * PIXELS[0, 0] + 1)
    torch.testing.assert_close(found.depth_var, PIXELS[0, 0] ** 2)


def test_the_model_gets_its_size_and_normalisation():
    seen = []

    def model(pixels):
        seen.append(pixels)
        return pixels

    segdepth.wrap(model, classes=3, mean=[0.1, 0.2, 0.3], std=0.5)(IMAGE)
    torch.testing.assert_close(seen[0], (PIXELS - torch.tensor([0.1, 0.2, 0.3])[:, None, None]) / 0.5)
    segdepth.wrap(model, classes=3, size=(48, 48), scales=[1, 2], check=False)(IMAGE)
    segdepth.wrap(model, classes=3, multiple=32)(IMAGE)
    assert [pixels.shape[2:] for pixels in seen[1:]] == [(48, 48), (96, 96), (32, 64)]


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_module_keeps_its_precision(dtype):
    module = network().to(dtype)
    torch.testing.assert_close(segdepth.wrap(module, 3)(IMAGE).probs, enlarged(network()).softmax(0), atol=0.03, rtol=0)
    assert module[0].weight.dtype == dtype


class Pipeline:
    def __init__(self, module):
        self.module = module

    def __call__(self, pixels):
        return self.module(pixels)


@pytest.mark.parametrize(
    ("through", "mc_dropout"),
    [("module", 0), ("module", 0.5), ("lambda", 0), ("method", 2), ("partial", 0), ("object", 0)],
)
def test_the_module_is_left_as_it_was_found(through, mc_dropout, examples):
    module = network(10)
    module[2].eval()
    module[0].bias.requires_grad_(False)
    module(PIXELS).sum().backward()
    given = {"module": module, "lambda": lambda x: module(x), "method": module.forward, "partial": partial(module)}
    given["object"] = Pipeline(module)

    def state():
        layers = [(layer.training, getattr(layer, "p", 0), len(layer._forward_pre_hooks)) for layer in module.modules()]
        flags = [each.requires_grad for each in module.parameters()]
        tensors = [*module.state_dict().values(), module[0].weight.grad, torch.get_rng_state()]
        return layers, flags, [each.tolist() for each in tensors]

    before = state()
    predictor = segdepth.wrap(given[through], classes=10, mc_dropout=mc_dropout, features="2")
    if not mc_dropout:
        torch.testing.assert_close(predictor(IMAGE).probs, enlarged(module).softmax(0))
    segdepth.evaluate(segdepth.calibrate(predictor, examples[:2], level=0.5), examples[2:3], images=False, scores="ece")
    with pytest.raises(SegdepthError):
        segdepth.wrap(given[through], classes=4, mc_dropout=mc_dropout)(IMAGE)
    assert state() == before


@pytest.fixture(scope="module")
def examples():
    """Ten classes, and a depth that grows with the red channel, under 10 % of noise."""
    with seeded(0):
        images = tiny.images(60, 32, 48)
        depths = (1 + images[..., 0] / 64) * (0.1 * torch.randn(60, 32, 48)).exp()
    return [{"image": a, "labels": a[..., 1].long() // 26, "depth": b} for a, b in zip(images, depths, strict=True)]


def test_mc_dropout_depends_only_on_the_seed_and_the_image():
    module, images = network(), tiny.images(3, 40, 60)
    predictor = segdepth.wrap(module, classes=3, mc_dropout=4)
    alone = predictor(images[1])
    assert alone.entropy_epistemic.mean() > 1e-4
    torch.manual_seed(5)
    torch.testing.assert_close(predictor.batch(images)[1].probs, alone.probs)
    assert not torch.allclose(segdepth.wrap(module, classes=3, mc_dropout=4, seed=1)(images[1]).probs, alone.probs)
    assert "MC dropout at its own rates, 4 samples" in repr(predictor)


def test_mc_dropout_samples_the_dropout_alone():
    module = nn.Sequential(nn.BatchNorm2d(3), nn.Dropout(0.2), nn.Conv2d(3, 1, 1, bias=False))
    found = segdepth.wrap(module, depth=True, mc_dropout=100)(IMAGE)
    terms = module[2].weight.detach()[0] * PIXELS[0]
    assert (found.depth - terms.sum(0)).mean().abs() < 0.01
    assert found.depth_var.mean().item() == pytest.approx(terms.square().sum(0).mean().item() * 0.2 / 0.8, rel=0.03)


def test_mc_dropout_is_refused_without_a_dropout_layer_that_runs():
    unused = nn.Conv2d(3, 3, 1)
    unused.spare = nn.Dropout()
    for model, words in [(nn.Conv2d(3, 3, 1), "flips"), (torch.neg, "flips"), (network(dropout=0), "Give a rate")]:
        with pytest.raises(SegdepthError, match=f"has none.*{words}"):
            segdepth.wrap(model, classes=3, mc_dropout=5)
    with pytest.raises(SegdepthError, match="runs none"):
        segdepth.wrap(unused, classes=3, mc_dropout=5)(IMAGE)
    assert segdepth.wrap(network(dropout=0), classes=3, mc_dropout=0.3)(IMAGE).entropy_epistemic.mean() > 1e-4


@pytest.mark.parametrize(
    ("model", "arguments", "words"),
    [
        (lambda x: x.softmax(1), {"classes": 3}, "they are probabilities"),
        (lambda x: {"probs": x}, {"classes": 3}, "must sum to 1"),
        (lambda x: {"probs": x.softmax(1), "logits": x}, {"classes": 3}, "both probs and logits"),
        (lambda x: x[:, :1], {"classes": 2}, "1 − p and p"),
        (lambda x: x, {"classes": 5}, "classes=3"),
        (lambda x: x.permute(0, 2, 3, 1), {"classes": 3}, "channels last"),
        (lambda x: x.transpose(2, 3), {"classes": 3}, "aspect ratio"),
        (lambda x: x.argmax(1), {"classes": 3}, "before any argmax"),
        (lambda x: x[0], {"classes": 3}, r"Return \(B, C, h, w\)"),
        (lambda x: x * np.nan, {"classes": 3}, "NaN"),
        (lambda x: x[:, 0] / 0, {"depth": True}, "infinite"),
        (lambda x: 3000 * x[:, 0] + 900, {"depth": True}, "millimetres"),
        (lambda x: x, {"depth": True}, r"\(B, 1, h, w\)"),
        (lambda x: {"depth": x[:, 0], "depth_var": x[:, 0].log()}, {"depth": True}, "negative variance"),
        (lambda x: x, {"classes": 3, "depth": True}, "one tensor"),
        (lambda x: (x, x), {"classes": 3}, "tuple"),
        (lambda x: None, {"classes": 3}, "NoneType"),
        (lambda x: {"out": x}, {"classes": 3}, r"\['out'\]"),
        (lambda x: {"logits": x, "features": x.sum()}, {"classes": 3}, "features of shape"),
    ],
)
def test_a_wrong_output_is_refused_every_time(model, arguments, words):
    predictor = segdepth.wrap(model, **arguments)
    for _ in range(2):
        with pytest.raises(SegdepthError, match=words):
            predictor(IMAGE)


@pytest.mark.parametrize("arguments", [{"depth": True, "check": False}, {"depth": "relative"}, {"depth": "inverse"}])
def test_large_depths_have_a_way_through(arguments):
    found = segdepth.wrap(lambda x: x[:, 0] + 900, **arguments)(IMAGE)
    assert found.depth.min() >= 900
    assert found.depth_kind == {True: "metric"}.get(arguments["depth"], arguments["depth"])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"classes": None}, "Say what"),
        ({"classes": 1}, "two or more"),
        ({"classes": ["a", "a"]}, "distinct"),
        ({"classes": 10**9}, "limit"),
        ({"depth": "yes"}, "relative"),
        ({"mc_dropout": -1}, "number of passes"),
        ({"size": (4, 4)}, "size"),
        ({"std": 0}, "std"),
        ({"mean": [1, 2]}, "mean"),
        ({"scales": [0]}, "scales"),
        ({"features": "encoder"}, "no layer.*0, 1, 2"),
        ({"model": []}, "got a list"),
        ({"model": "runs/mine"}, r"segdepth\.load"),
        ({"calibration": "nowhere"}, r"no model\.json"),
    ],
)
def test_wrong_arguments(arguments, words):
    with pytest.raises(SegdepthError, match=words):
        segdepth.wrap(**{"model": network(), "classes": 3} | arguments)


@pytest.mark.parametrize("make", [stock.upernet, stock.mask2former])
def test_a_segmentation_model_of_transformers_knows_its_classes(make, tmp_path):
    (model, processor), image = stock.save(make, tmp_path), tiny.images(1, 64, 64)[0]
    found = segdepth.wrap(model.train(), mean=processor.image_mean, std=processor.image_std)(image)
    torch.testing.assert_close(found.probs, segdepth.load(tmp_path, device="cpu")(image).probs, atol=0.02, rtol=0)


def test_the_inverse_depth_of_a_model_of_transformers_is_not_taken_for_metres(tmp_path):
    model, _ = stock.save(stock.depth_anything, tmp_path)
    kinds = [segdepth.wrap(model, depth=depth)(IMAGE).depth_kind for depth in (None, True, "metric")]
    assert kinds == ["inverse", "inverse", "metric"]
    with pytest.raises(SegdepthError, match='depth="inverse"'):
        segdepth.wrap(lambda pixels: model(pixels).predicted_depth, depth=True)


def test_a_network_of_segdepth_is_a_module_like_any_other(mit):
    built = tiny.network(mit)
    found, expected = segdepth.wrap(built, flips=True)(IMAGE), segdepth.Predictor(built, flips=True)(IMAGE)
    for name in ("probs", "depth", "depth_var"):
        torch.testing.assert_close(getattr(found, name), getattr(expected, name))


def red_depth(pixels):
    return 1 + pixels[:, 0] * 255 / 64


@pytest.mark.parametrize("flips", [False, True])
def test_depth_without_a_variance_gets_one_in_calibration(examples, flips):
    predictor = segdepth.wrap(lambda x: red_depth(x) * torch.linspace(0.97, 1.03, x.shape[3]), depth=True, flips=flips)
    calibrated = segdepth.calibrate(predictor, examples[:40])
    found = calibrated.batch(torch.stack([each["image"] for each in examples[40:]]))
    truth = torch.stack([each["depth"] for each in examples[40:]])
    assert 0.89 < ((found.depth_low <= truth) & (truth <= found.depth_high)).float().mean() < 0.94
    assert (found.depth_var.sqrt() / found.depth).mean().item() == pytest.approx(0.1, rel=0.1)
    assert found.depth_trusted.float().mean() > 0.9
    assert found.unfamiliarity is None


@pytest.mark.parametrize(
    ("model", "depth"),
    [
        (red_depth, "relative"),
        (lambda x: 1 / red_depth(x), "inverse"),
        (lambda x: 1 / red_depth(x), True),
        (lambda x: 100 * red_depth(x), True),
    ],
)
def test_what_is_not_metres_is_not_calibrated_as_metres(examples, model, depth):
    with pytest.raises(SegdepthError, match="metres"):
        segdepth.calibrate(segdepth.wrap(model, depth=depth), examples[:20])


@pytest.mark.parametrize("offer", ["key", "layer"])
def test_features_give_an_alarm(examples, offer):
    module = network(10)
    model = {"layer": module, "key": lambda pixels: {"logits": module(pixels), "features": pixels}}[offer]
    calibrated = segdepth.calibrate(segdepth.wrap(model, 10, features="0" if offer == "layer" else None), examples)
    assert calibrated(torch.full_like(IMAGE, 255)).unfamiliar
    assert sum(each.unfamiliar for each in calibrated(list(tiny.images(20, 32, 48, seed=1)))) <= 4


@pytest.mark.parametrize("by", ["save", "out"])
def test_a_calibration_is_saved_by_itself_and_brings_its_arguments(examples, tmp_path, by):
    modules, names, folder = [network(10), network(10, seed=1)], list("abcdefghij"), tmp_path / "calibration"
    arguments = {"flips": True, "mc_dropout": 2, "size": (32, 32), "mean": 0.5, "std": 0.25, "features": "0"}
    predictor = segdepth.wrap(modules, names, **arguments)
    calibrated = segdepth.calibrate(predictor, examples[:12], out=folder if by == "out" else None)
    if by == "save":
        calibrated.save(folder)
    assert {file.suffix for file in folder.glob("[!.]*")} == {".json", ".safetensors"}
    assert sum(file.stat().st_size for file in folder.glob("*.safetensors")) < 1000  # the detector alone

    expected = calibrated(IMAGE)
    for repeated in ({}, arguments | {"classes": 10}):
        found = segdepth.wrap(copy.deepcopy(modules), calibration=folder, **repeated)(IMAGE)
        for name in ("probs", "set_size", "labels_trusted", "unfamiliarity"):
            torch.testing.assert_close(getattr(found, name), getattr(expected, name))
        assert found.domain.classes == tuple(names)
    for models, changes, words in [
        ([modules[0], network(10, seed=2)], {}, "this model has others"),
        (modules[:1], {}, "2 models, not 1"),
        (modules, {"scales": [1, 2]}, "scales was"),
        (modules, {"mean": 0.4, "std": 0.25}, "mean was"),
    ]:
        with pytest.raises(SegdepthError, match=words):
            segdepth.wrap(models, calibration=folder, **changes)
    with pytest.raises(SegdepthError, match=r"segdepth\.wrap\(model, calibration="):
        segdepth.load(folder)


@pytest.mark.parametrize("damage", [{"weights": 3}, {"checkpoint": ["\0"]}, {"wrapping": {"multiple": 0}}])
def test_a_damaged_record_of_a_wrapped_model_is_named(tmp_path, damage):
    segdepth.wrap(network(), 3).save(tmp_path)
    file = tmp_path / "member-0.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | damage))
    with pytest.raises(SegdepthError, match=r"member-0\.json"):
        segdepth.wrap(network(), calibration=tmp_path)


def test_a_calibration_is_not_saved_for_weights_that_have_changed_since(examples, tmp_path):
    module = network(10)
    calibrated = segdepth.calibrate(segdepth.wrap(module, 10), examples[:12])
    module[0].bias.data += 1
    with pytest.raises(SegdepthError, match="changed since"):
        calibrated.save(tmp_path)


def test_a_function_gets_its_calibration_back_but_not_without_its_features(examples, tmp_path):
    def model(pixels):
        return {"depth": red_depth(pixels), "features": pixels}

    calibrated = segdepth.calibrate(segdepth.wrap(model, depth=True), examples[:20], out=tmp_path)
    assert torch.equal(segdepth.wrap(model, calibration=tmp_path)(IMAGE).depth_low, calibrated(IMAGE).depth_low)
    with pytest.raises(SegdepthError, match="3 features"):
        segdepth.wrap(red_depth, calibration=tmp_path)(IMAGE)


@pytest.mark.parametrize("flips", [False, True])
def test_it_teaches_a_student_that_has_a_recipe_of_its_own(examples, settings, flips):
    module, data = nn.Sequential(network(1), nn.Softplus()), examples[:8]
    teacher, weights = segdepth.wrap(module, depth=True, flips=flips, size=(32, 32)), copy.deepcopy(module.state_dict())
    with pytest.raises(SegdepthError, match="recipe="):
        segdepth.distill(teacher, data)
    with pytest.raises(SegdepthError, match="cannot teach a student metres"):
        segdepth.distill(segdepth.wrap(module, depth="inverse"), data, recipe="tiny", settings=settings)
    student = segdepth.distill(teacher, data, recipe="tiny", settings=settings)
    assert student(IMAGE).depth_var.isfinite().all()
    assert student.domain.tasks == "depth"
    torch.testing.assert_close(module.state_dict(), weights)


def test_beside_relative_depth_only_the_classes_are_calibrated(examples):
    module = network(10)
    predictor = segdepth.wrap(lambda x: {"logits": module(x), "depth": red_depth(x)}, 10, "relative")
    found = segdepth.calibrate(predictor, examples[:12])(IMAGE)
    assert found.set_size is not None
    assert (found.depth_low, found.depth_trusted, found.depth_kind) == (None, None, "relative")


class Scaled(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor, self.weight = factor, nn.Parameter(torch.ones(()))

    def forward(self, pixels):
        return self.factor * self.weight * red_depth(pixels)


def test_no_model_takes_the_result_of_another_for_done(examples, tmp_path, caplog):
    def evaluate(predictor, name):
        return segdepth.evaluate(predictor, examples[:2], out=tmp_path / name, images=False, scores="rmse")

    factors = [1]
    changing = segdepth.wrap(lambda pixels: factors[0] * red_depth(pixels), depth=True)
    evaluate(changing, "function")
    evaluate(segdepth.wrap(Scaled(1), depth=True), "module")
    factors[0] = 2
    for model, name in [(changing, "function"), (segdepth.wrap(red_depth, depth=True), "function")]:
        with pytest.raises(SegdepthError, match="overwrite"):
            evaluate(model, name)
    with pytest.raises(SegdepthError, match="overwrite"):
        evaluate(segdepth.wrap(Scaled(2), depth=True), "module")
    with caplog.at_level("INFO", "segdepth"):
        evaluate(segdepth.wrap(Scaled(1), depth=True), "module")
    assert "finished already" in caplog.text
