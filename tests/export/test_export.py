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
from segdepth.core.calibration import Calibration, ConformalThreshold, LensCalibration, OodThreshold, TrustThreshold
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
TWO_STAGES = {"num_encoder_blocks": 2, "hidden_sizes": [8, 8], "depths": [1, 1], "sr_ratios": [8, 1]}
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
    tiny.checkpoint(folder, "Dinov2", num_hidden_layers=1)
    necks = NeckSettings(width=8, stages=1, upsample=2), NeckSettings(width=8, stages=0, upsample=1)
    with seeded(0):
        encoder = create_encoder(str(folder), pretrained=True).freeze()
        members = tuple(
            Network(encoder, Architecture(classes=5, depth=True, neck=neck, focal_range=(50, 150))) for neck in necks
        )
        scales = Calibration(temperature=0.4, variance_scale=1.3)
        domain, preprocess = Domain("rooms", CLASSES, (), (0.5, 10.0)), Preprocess(mode="resize", size=(70, 98))
        model = Model(str(folder), members, domain, preprocess, calibration=scales)
        images = tiny.images(4, 97, 131)
        seen = Predictor(model).engine.pooled_features(Batch(images))
        reference = MahalanobisDetector(seen[0], torch.randn(16, 16))
    first = Predictor(model).batch(images)
    familiarity = OodThreshold(
        **{"false_alarms": 0.05, "frames": 80, "reference": "training", "reference_frames": 9, "sha256": ""},
        threshold=reference.unfamiliarity(seen).sort().values[-2:].mean(),
        features="last",
        clears_masks=True,
    )
    by_class = [float(first.entropy.quantile(share)) for share in (0.3, 0.5, 0.7, 0.4, 0.6)]
    parts = {
        "class_sets": ConformalThreshold(level=0.9, frames=80, reach=1, by_class=(1, 0.5, 2, 1, 0)),
        "depth_interval": ConformalThreshold(level=0.8, frames=80, reach=1.5),
        "class_trust": TrustThreshold(risk=0.1, frames=80, threshold=9, kept=0.5, by_class=by_class),
        "depth_trust": TrustThreshold(
            risk=0.2, frames=80, threshold=(first.depth_var.sqrt() / first.depth).median(), kept=0.5
        ),
        "familiarity": familiarity,
    }
    predictor = Predictor(replace(model, calibration=scales.model_copy(update=parts), detector=reference))
    export_onnx(predictor, folder / "model.onnx", probs=True)
    return predictor, folder / "model.onnx"


def test_it_agrees_at_another_size_and_batch_and_leaves_the_network_as_it_was(tmp_path):
    tiny.checkpoint(tmp_path / "mit", **TWO_STAGES)
    network = tiny.network(tmp_path / "mit", heads=2)
    assert export_onnx(Predictor(network), str(tmp_path / "model.onnx"))
    assert not export_onnx(Predictor(network), tmp_path / "model.onnx")
    assert all(module.training for module in network.modules())
    outputs = assert_agrees(tmp_path / "model.onnx", Predictor(network), tiny.images(2, 97, 131))
    assert sorted(outputs) == sorted(CLASS_MAPS + DEPTH_MAPS)
    assert outputs["entropy_epistemic"].mean() > 0.01


def test_both_kinds_of_gelu_agree(tmp_path):
    class Activations(torch.nn.Module):
        def forward(self, images):
            values = 8 * images[:, 0] - 4
            exact, approximate = (torch.nn.functional.gelu(values, approximate=kind) for kind in ("none", "tanh"))
            return {"depth": 5 + exact + 100 * (approximate - exact)}

    predictor = segdepth.wrap(Activations(), depth=True)
    export_onnx(predictor, tmp_path / "model.onnx", size=(32, 48))
    assert_agrees(tmp_path / "model.onnx", predictor, tiny.images(1, 32, 48))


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
        unfamiliar = outputs["unfamiliar"]
        assert unfamiliar.sum() == 1
        for name in ("labels_trusted", "depth_trusted"):
            assert 0.1 < outputs[name][~unfamiliar].float().mean() < 0.9
            assert not outputs[name][unfamiliar].any()
        assert len(outputs["set_size"].unique()) > 1


def test_a_shared_encoder_runs_once(calibrated):
    nodes = onnx.load(calibrated[1]).graph.node
    kernels = [list(item.ints) for node in nodes for item in node.attribute if item.name == "kernel_shape"]
    assert kernels.count([14, 14]) == 1  # the patch embedding


def test_the_file_holds_nothing_that_runtimes_read_differently(calibrated):
    nodes = onnx.load(calibrated[1]).graph.node
    [cast] = [node for node in nodes if "image" in node.input]
    assert (cast.op_type, cast.attribute[0].i) == ("Cast", onnx.TensorProto.FLOAT)
    resizes = [node for node in nodes if node.op_type == "Resize"]
    assert resizes
    for node in resizes:
        settings = {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}
        assert not settings.get("antialias") and not settings.get("exclude_outside")
        assert settings["coordinate_transformation_mode"] == b"half_pixel"


def test_openvino_gives_the_answers_of_onnxruntime(calibrated):
    openvino = pytest.importorskip("openvino")
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    compiled = openvino.Core().compile_model(calibrated[1], "CPU", settings)
    for images in (tiny.images(4, 97, 131), torch.randint(256, (1, 300, 170, 3), dtype=torch.uint8)):
        found = compiled(images.numpy())
        for name, expected in run(calibrated[1], images).items():
            close = np.isclose(found[name], expected.numpy(), rtol=1e-3, atol=2e-4)
            assert close.all() if expected.is_floating_point() else close.mean() > 0.999, name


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
    assert found["camera"] is None and found["camera_note"].startswith("unknown")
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


def test_a_camera_is_fixed_in_the_file_with_its_calibration_and_another_shape_fails(one_layer, tmp_path):
    trust = TrustThreshold(risk=0.1, frames=80, threshold=0.2, kept=0.5)
    lenses = [LensCalibration(relative_focal=focal, depth_scale=focal, depth_trust=trust) for focal in (0.9, 2)]
    model = replace(Model.of(one_layer(focal_range=(50, 150))), calibration=Calibration(lenses=lenses))
    predictor, file = Predictor(model), tmp_path / "model.onnx"
    camera = segdepth.Camera(fx=200, width=120, height=80)
    export_onnx(predictor, file, camera=camera)
    for images in (tiny.images(1, 80, 120), tiny.images(2, 53, 80)):
        expected = predictor(images[0], camera=camera)
        torch.testing.assert_close(run(file, images)["depth"][0], expected.depth, rtol=1e-4, atol=0)
        assert (expected.depth > 2 * predictor(images[0]).depth).all()
    with pytest.raises(Exception, match="shape of the camera, 120 wide to 80 high"):
        run(file, tiny.images(1, 120, 80))
    found = metadata(file)
    assert (found["camera"]["fx"], found["calibration"]["depth_scale"]) == (200, 2)
    assert list(shapes(onnx.load(file).graph.input)) == ["image"]

    assert not export_onnx(predictor, file, camera=camera)
    for other in ({}, {"fov": 60}):
        with pytest.raises(SegdepthError, match="with other options"):
            export_onnx(predictor, file, **other)
    with pytest.raises(SegdepthError, match="another shape"):
        export_onnx(predictor, file, camera=camera, size=(64, 64))
    with pytest.raises(SegdepthError, match=r"no image size.*size=\(480, 640\)"):
        export_onnx(predictor, file, camera=camera.matrix)


def test_a_size_baked_into_the_trace_is_caught_and_size_is_the_way_out(one_layer, tmp_path):
    predictor = Predictor(one_layer(lambda maps: maps + 1 if maps.shape[-1] > 100 else maps))
    with pytest.raises(SegdepthError, match=r"batch of 2 at 360x540.*`depth` differs.*by up to \d.*size="):
        export_onnx(predictor, tmp_path / "model.onnx")
    assert not any(tmp_path.iterdir())
    assert export_onnx(predictor, tmp_path / "model.onnx", size=(90, 50))
    graph = onnx.load(tmp_path / "model.onnx").graph
    assert shapes(graph.input) == {"image": [1, 90, 50, 3]}
    assert {tuple(shape) for shape in shapes(graph.output).values()} == {(1, 90, 50)}
    assert "probs" not in assert_agrees(tmp_path / "model.onnx", predictor, tiny.images(1, 90, 50))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda maps: torch.from_numpy(maps.numpy()), "cannot be traced for ONNX"),
        (lambda maps: maps if maps.mean() > 0 else -maps, "cannot be traced for ONNX"),
        (torch.special.airy_ai, "cannot be traced.*airy_ai"),
        (lambda maps: maps * torch.nan, "not finite even in PyTorch"),
    ],
)
def test_a_failure_is_one_message_and_no_noise(one_layer, tmp_path, capfd, change, message):
    with pytest.raises(SegdepthError, match=message) as raised:
        export_onnx(Predictor(one_layer(change)), tmp_path / "model.onnx", size=(32, 32))
    assert "\n" not in str(raised.value)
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
def test_windows_are_refused(mit, tmp_path, preprocess, size, message):
    with pytest.raises(SegdepthError, match=message):
        export_onnx(
            Predictor(replace(Model.of(tiny.network(mit)), preprocess=preprocess)),
            tmp_path / "model.onnx",
            size=size,
        )


def test_weights_beyond_one_file_are_refused_before_any_work(mit, tmp_path):
    network = tiny.network(mit)
    network.register_buffer("ballast", torch.zeros(1).expand(2**29))
    with pytest.raises(SegdepthError, match=r"2\.00 GiB.*segdepth\.distill"):
        export_onnx(Predictor(network), tmp_path / "model.onnx")


@pytest.mark.parametrize("size", [480, "480x640", (0, 640), (4.5, 6), (480, 640, 3), (20000, 20000)])
def test_a_bad_size_is_named_as_python_has_it(mit, tmp_path, size):
    with pytest.raises(SegdepthError, match=re.escape(f"size={size!r} ")):
        export_onnx(Predictor(tiny.network(mit)), tmp_path / "model.onnx", size=size)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_predictor_on_a_gpu_is_exported_and_stays_there(mit, tmp_path):
    predictor = Predictor(tiny.network(mit).cuda())
    assert export_onnx(predictor, tmp_path / "model.onnx", size=(40, 50))
    assert predictor.device.type == "cuda"
