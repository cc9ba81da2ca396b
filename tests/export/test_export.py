"""Exported files, run with onnxruntime alone, against the predictor."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import tiny
import torch

import segdepth
from segdepth import Predictor, SegdepthError
from segdepth.api.export import export_onnx
from segdepth.core.batch import Batch
from segdepth.core.calibration import Calibration, ConformalThreshold, OodThreshold, TrustThreshold
from segdepth.core.devices import seeded
from segdepth.core.domain import Domain
from segdepth.core.ood import MahalanobisDetector
from segdepth.export.check import find_mismatch
from segdepth.export.tracing import UNITS
from segdepth.models.encoder import create_encoder
from segdepth.models.model import Model
from segdepth.models.neck import NeckSettings
from segdepth.models.network import Architecture, Network
from segdepth.models.preprocess import Preprocess

CLASSES = ("wall", "floor", 'the "café"', "bed", "lamp")
CLASS_MAPS = ["labels", "entropy", "entropy_epistemic"]
DEPTH_MAPS = ["depth", "depth_var", "depth_var_epistemic"]
DOCS = (Path(__file__).parents[2] / "docs/export.md").read_text(encoding="utf-8")


def run(file, images):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file, options)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, map(torch.from_numpy, session.run(None, {"image": images.numpy()})), strict=True))


def assert_agrees(file, predictor, images):
    outputs, prediction = run(file, images), predictor.batch(images)
    for name, found in outputs.items():
        expected = getattr(prediction, name)
        if found.is_floating_point():
            torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-3, msg=lambda text, n=name: f"{n}: {text}")
        else:
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
            assert (found != expected).float().mean() < 1e-3, name
    return outputs


def shapes(values):
    return {each.name: [d.dim_param or d.dim_value for d in each.type.tensor_type.shape.dim] for each in values}


def metadata(file):
    return {entry.key: json.loads(entry.value) for entry in onnx.load(file).metadata_props}


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    """Built like the bundled model, with thresholds that split its answers. The predictor, and its file."""
    folder = tmp_path_factory.mktemp("calibrated")
    tiny.checkpoint(folder, "Dinov2")
    architecture = Architecture(classes=5, depth=True, neck=NeckSettings(width=8, stages=1, upsample=2))
    with seeded(0):
        encoder = create_encoder(str(folder), pretrained=True).freeze()
        members = tuple(Network(encoder, architecture) for _ in range(2))
        scales = Calibration(temperature=0.4, variance_scale=1.3)
        domain, preprocess = Domain("rooms", CLASSES, (), (0.5, 10.0)), Preprocess(mode="resize", size=(70, 98))
        model = Model(str(folder), members, domain, preprocess, calibration=scales)
        images = tiny.images(4, 97, 131)
        seen = Predictor(model).engine.pooled_features(Batch(images))
        reference = MahalanobisDetector(seen[0], torch.randn(16, 16))
    first = Predictor(model).batch(images)
    familiarity = OodThreshold(
        **{"false_alarms": 0.05, "frames": 80, "reference": "training", "reference_frames": 9, "sha256": ""},
        threshold=reference.unfamiliarity(seen)[1:].min() / 2,
    )
    parts = {
        "class_sets": ConformalThreshold(level=0.9, frames=80, reach=1),
        "depth_interval": ConformalThreshold(level=0.8, frames=80, reach=1.5),
        "class_trust": TrustThreshold(risk=0.1, frames=80, threshold=first.entropy.median(), kept=0.5),
        "depth_trust": TrustThreshold(
            risk=0.2, frames=80, threshold=(first.depth_var.sqrt() / first.depth).median(), kept=0.5
        ),
        "familiarity": familiarity,
    }
    predictor = Predictor(replace(model, calibration=scales.model_copy(update=parts), detector=reference))
    export_onnx(predictor, folder / "model.onnx", probs=True)
    return predictor, folder / "model.onnx"


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    """The encoder that is quickest to trace."""
    folder = tmp_path_factory.mktemp("resnet")
    tiny.checkpoint(folder, "ResNet")
    return folder


def test_it_agrees_at_another_size_and_batch_and_leaves_the_network_as_it_was(mit, tmp_path):
    network = tiny.network(mit, heads=2)
    assert export_onnx(Predictor(network), str(tmp_path / "model.onnx"))
    assert not export_onnx(Predictor(network), tmp_path / "model.onnx")
    assert all(module.training for module in network.modules())
    outputs = assert_agrees(tmp_path / "model.onnx", Predictor(network), tiny.images(2, 97, 131))
    assert sorted(outputs) == sorted(CLASS_MAPS + DEPTH_MAPS)
    assert outputs["entropy_epistemic"].mean() > 0.01


def test_mc_dropout_is_refused_with_a_pointer_to_distillation(mit, tmp_path):
    with pytest.raises(SegdepthError, match=r"MC dropout.*segdepth\.distill"):
        export_onnx(
            Predictor(tiny.network(mit), tiny.network(mit, seed=1, mc_dropout=0.2)), tmp_path / "new/model.onnx"
        )
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("shape", [(4, 97, 131), (1, 300, 170), (2, 56, 56), (1, 1, 1)])
def test_a_calibrated_ensemble_gives_every_output(calibrated, shape):
    outputs = assert_agrees(calibrated[1], calibrated[0], tiny.images(*shape))
    assert list(outputs) == list(UNITS)
    if shape[0] == 4:
        assert outputs["unfamiliar"].tolist() == [False, True, True, True]
        assert all(0.4 < outputs[name].float().mean() < 0.6 for name in ("labels_trusted", "depth_trusted"))
        assert len(outputs["set_size"].unique()) > 1


def test_a_shared_encoder_runs_once(calibrated):
    nodes = onnx.load(calibrated[1]).graph.node
    kernels = [list(item.ints) for node in nodes for item in node.attribute if item.name == "kernel_shape"]
    assert kernels.count([14, 14]) == 1  # the patch embedding
    assert kernels.count([4, 4]) == 2  # each member's upsampler


def test_the_file_describes_itself_and_not_the_machine(calibrated):
    file = calibrated[1]
    onnx.checker.check_model(file, full_check=True)
    model, found = onnx.load(file, load_external_data=False), metadata(file)
    assert shapes(model.graph.input) == {"image": ["batch", "height", "width", 3]}
    declared = shapes(model.graph.output)
    assert declared["labels"] == ["batch", "height", "width"]
    assert (declared["probs"], declared["unfamiliar"]) == (["batch", 5, "height", "width"], ["batch"])
    assert [(each.domain, each.version) for each in model.opset_import] == [("", 18)]
    assert not any(tensor.external_data for tensor in model.graph.initializer)
    assert (found["format"], found["classes"], found["depth_range"]) == (1, list(CLASSES), [0.5, 10])
    assert (found["method"], np.shape(found["colours"])) == ("deep ensemble of 2 members", (5, 3))
    assert (found["units"]["depth"], found["units"]["entropy"]) == ("metres", "nats")
    assert found["calibration"]["depth_interval"]["level"] == 0.8
    assert re.match("Guaranteed.* 80 % ", found["promises"]["depth_interval"])
    assert re.match("Estimated, not guaranteed.* 20 % ", found["promises"]["depth_trust"])
    assert all(f"`{name}`" in DOCS for name in [*found, *declared])
    for text in (str(file.parent), str(Path(segdepth.__file__).parent), "site-packages", ".py"):
        assert text not in str(model)


def test_the_example_in_the_docs_needs_only_onnxruntime_and_numpy(calibrated):
    (example,) = re.findall(r"```python\n(.*?)```", DOCS, re.DOTALL)
    script = f"import sys\nsys.modules.update(torch=None, segdepth=None, onnx=None)\n{example}"
    done = subprocess.run([sys.executable, "-X", "utf8", "-c", script], cwd=calibrated[1].parent, capture_output=True)
    assert done.returncode == 0, done.stderr
    expected = calibrated[0](np.zeros((480, 640, 3), np.uint8))
    assert done.stdout.decode().startswith(f"{CLASSES[expected.labels[240, 320]]} at {expected.depth[240, 320]:.2f} ")
    assert b"of the depths are trusted" in done.stdout


@pytest.mark.parametrize(
    ("family", "config", "tasks", "names"),
    [
        ("ResNet", {}, {"classes": 0}, DEPTH_MAPS),
        ("ConvNext", {}, {"depth": False}, CLASS_MAPS),
        ("Swin", {"window_size": 7, "depths": [2, 1, 1, 2]}, {}, CLASS_MAPS + DEPTH_MAPS),
    ],
)
def test_other_encoders_and_single_tasks(family, config, tasks, names, tmp_path):
    tiny.checkpoint(tmp_path, family, **config)
    predictor = Predictor(tiny.network(tmp_path, **tasks))
    export_onnx(predictor, tmp_path / "model.onnx")
    for shape in [(2, 97, 131), (1, 224, 224)]:
        assert sorted(assert_agrees(tmp_path / "model.onnx", predictor, tiny.images(*shape))) == sorted(names)


def test_a_segformer_checkpoint_joins_a_model_with_other_preprocessing(cli, tmp_path):
    for seed, name in enumerate("ab"):
        tiny.checkpoint(tmp_path / name, task="ForSemanticSegmentation", seed=seed, num_labels=3)
    (tmp_path / "a/preprocessor_config.json").write_text('{"size": {"height": 64, "width": 96}}')
    done = cli("export", tmp_path / "a", tmp_path / "b", "--out", tmp_path / "model.onnx")
    assert done.code == 0, done.err
    predictor = segdepth.load(tmp_path / "a", tmp_path / "b", device="cpu")
    assert list(assert_agrees(tmp_path / "model.onnx", predictor, tiny.images(2, 210, 75))) == CLASS_MAPS
    assert str(tmp_path).encode() not in (tmp_path / "model.onnx").read_bytes()


def test_size_fixes_every_side(calibrated, tmp_path):
    export_onnx(calibrated[0], tmp_path / "model.onnx", size=(90, 50))
    graph = onnx.load(tmp_path / "model.onnx").graph
    assert shapes(graph.input) == {"image": [1, 90, 50, 3]}
    assert {tuple(shape) for shape in shapes(graph.output).values()} == {(1, 90, 50), (1,)}
    assert "probs" not in assert_agrees(tmp_path / "model.onnx", calibrated[0], tiny.images(1, 90, 50))


def test_a_size_baked_into_the_trace_is_caught_and_size_is_the_way_out(resnet, tmp_path):
    network = tiny.network(resnet)
    network.depth_heads[0].register_forward_hook(lambda module, inputs, maps: maps + int(maps.shape[-1]) / 10)
    with pytest.raises(SegdepthError, match=r"batch of 2 at 360x540.*`depth` differs.*by up to \d.*size="):
        export_onnx(Predictor(network), tmp_path / "model.onnx")
    assert not any(tmp_path.iterdir())
    assert export_onnx(Predictor(network), tmp_path / "model.onnx", size=(40, 70))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda maps: maps.reshape([int(side) for side in maps.shape]), "does not run.*size="),
        (lambda maps: maps.erfinv().nan_to_num(0, 0, 0), "cannot be put into ONNX.*erfinv"),
        (lambda maps: maps * torch.nan, "not finite even in PyTorch"),
    ],
)
def test_a_failure_is_one_message_and_no_noise(resnet, tmp_path, capfd, change, message):
    network = tiny.network(resnet)
    network.depth_heads[0].register_forward_hook(lambda module, inputs, maps: change(maps))
    capfd.readouterr()
    with pytest.raises(SegdepthError, match=message):
        export_onnx(Predictor(network), tmp_path / "model.onnx")
    assert capfd.readouterr() == ("", "")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", UNITS)
def test_the_comparison_notices_one_wrong_value_in_any_output(calibrated, name):
    prediction = calibrated[0].batch(tiny.images(2, 40, 50))
    outputs = {each: getattr(prediction, each).clone().contiguous() for each in UNITS}
    assert find_mismatch(outputs, prediction) is None
    values = outputs[name].view(-1)
    values[-1] = ~values[-1] if values.dtype == torch.bool else values[-1] + (0.02 if values.is_floating_point() else 1)
    assert find_mismatch(outputs, prediction).startswith(f"`{name}` differs from PyTorch's in 1 of ")
    assert "where PyTorch gives" in find_mismatch({name: outputs[name][:1]}, prediction)


def test_the_depth_mask_may_differ_within_rounding_of_its_threshold_only():
    calibration = Calibration(depth_trust=TrustThreshold(risk=0.1, frames=9, threshold=0.5, kept=0.5))
    variance = torch.tensor([[[1, 0.9999, 1.0001]]])
    prediction = segdepth.Prediction(depth=torch.full((1, 1, 3), 2.0), depth_var=variance, calibration=calibration)
    for mask, agrees in [([1, 1, 0], True), ([0, 1, 0], True), ([1, 0, 0], False), ([1, 1, 1], False)]:
        assert (find_mismatch({"depth_trusted": torch.tensor([[mask]]).bool()}, prediction) is None) == agrees


def test_labels_may_differ_at_a_near_tie_only():
    probs = torch.tensor([[0.5001, 0.4999], [0.51, 0.49]]).T[None, :, None]
    prediction = segdepth.Prediction(labels=torch.tensor([[[0, 0]]]), _probs=lambda: probs)
    assert find_mismatch({"labels": torch.tensor([[[1, 0]]])}, prediction) is None
    assert find_mismatch({"labels": torch.tensor([[[0, 1]]])}, prediction)


@pytest.mark.parametrize(
    ("preprocess", "size", "message"),
    [
        (Preprocess(mode="windows", size=(64, 64)), None, "sliding windows"),
        (Preprocess(mode="windows", size=(64, 64)), (64, 64), "sliding windows"),
        (Preprocess(), (5000, 5000), "at most 16 megapixels"),
    ],
)
def test_windows_are_refused(resnet, tmp_path, preprocess, size, message):
    with pytest.raises(SegdepthError, match=message):
        export_onnx(
            Predictor(replace(Model.of(tiny.network(resnet)), preprocess=preprocess)),
            tmp_path / "model.onnx",
            size=size,
        )


def test_weights_beyond_one_file_are_refused_before_any_work(resnet, tmp_path):
    network = tiny.network(resnet)
    network.register_buffer("ballast", torch.zeros(1).expand(2**29))
    with pytest.raises(SegdepthError, match=r"2\.00 GiB.*segdepth\.distill"):
        export_onnx(Predictor(network), tmp_path / "model.onnx")


@pytest.mark.parametrize("size", [480, "480x640", (0, 640), (4.5, 6), (480, 640, 3), (20000, 20000)])
def test_a_bad_size_is_named_as_python_has_it(resnet, tmp_path, size):
    with pytest.raises(SegdepthError, match=re.escape(f"size={size!r} ")):
        export_onnx(Predictor(tiny.network(resnet)), tmp_path / "model.onnx", size=size)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_predictor_on_a_gpu_is_exported_and_stays_there(resnet, tmp_path):
    predictor = Predictor(tiny.network(resnet).cuda())
    assert export_onnx(predictor, tmp_path / "model.onnx", size=(40, 50))
    assert predictor.device.type == "cuda"
