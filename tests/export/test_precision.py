"""float16 and int8 files, and their check on the user's frames."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import tiny
import torch
from torch import nn

import segdepth
from segdepth import SegdepthError
from segdepth.core.devices import seeded


class Wide(nn.Module):
    """A perceptron on patches, wide enough for int8. `offset` is added before its wide layer, then taken off."""

    def __init__(self, offset=0.0):
        super().__init__()
        self.offset = offset
        with seeded(0):
            self.embed, self.wide, self.output = nn.Conv2d(3, 256, 4, 4), nn.Linear(256, 256), nn.Linear(256, 4)
        self.register_buffer("shift", offset * self.wide.weight.detach().sum(1))

    def forward(self, images):
        cells = self.embed(images - 0.5).permute(0, 2, 3, 1)
        cells = self.wide(cells + self.offset) - self.shift
        maps = self.output(cells).permute(0, 3, 1, 2)
        return {"logits": 20 * maps[:, 1:], "depth": 2 + maps[:, 0]}


@pytest.fixture(scope="module")
def frames():
    """The truth is the model's own answer, with noise."""
    predictor, examples = segdepth.wrap(Wide(), classes=3, depth=True), []
    with seeded(0):
        for image in tiny.images(24, 32, 48):
            prediction = predictor(image)
            labels = torch.distributions.Categorical(prediction.probs.permute(1, 2, 0)).sample()
            examples.append(
                {"image": image, "labels": labels, "depth": prediction.depth * (torch.randn(32, 48) / 9).exp()}
            )
    return examples


def calibrated(module, frames):
    return segdepth.calibrate(segdepth.wrap(module, classes=3, depth=True), frames, level=0.8, risk=0.3)


@pytest.mark.parametrize(("precision", "tolerance"), [("float16", 2e-3), ("int8", 2e-2)])
def test_a_lossy_file_is_small_and_close_and_records_its_check(frames, tmp_path, precision, tolerance):
    predictor, file = calibrated(Wide(), frames), tmp_path / "model.onnx"
    segdepth.export_onnx(predictor, file, size=(32, 48), precision=precision, data=frames)
    onnx.checker.check_model(file, full_check=True)
    graph = onnx.load(file).graph
    wide = [tensor for tensor in graph.initializer if list(tensor.dims) == [256, 256]]
    assert precision in [onnx.numpy_helper.to_array(tensor).dtype.name for tensor in wide]
    needed = {name for node in graph.node for name in node.input} | {output.name for output in graph.output}
    assert all(needed.intersection(node.output) for node in graph.node)  # onnxruntime would run the others too

    session, images = onnxruntime.InferenceSession(file), np.stack([each["image"] for each in frames])
    assert "probs" not in [output.name for output in session.get_outputs()]
    depth = np.concatenate([session.run(["depth"], {"image": image[None]})[0] for image in images])
    expected = predictor.batch(images).depth.numpy()
    assert 1e-6 < np.abs(depth - expected).max() < tolerance
    comparison = json.loads(session.get_modelmeta().custom_metadata_map["comparison"])
    truth = np.stack([each["depth"] for each in frames])
    assert comparison["file"]["depth"]["rmse"] == pytest.approx(np.sqrt(np.square(depth - truth).mean()), rel=1e-5)
    assert comparison["file"]["segmentation"]["coverage_per_image"] >= 0.79

    openvino = pytest.importorskip("openvino")
    compiled = openvino.Core().compile_model(file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    np.testing.assert_allclose(compiled(images[:1])["depth"], depth[:1], atol=tolerance / 2)


def test_a_file_that_breaks_the_calibration_is_not_written(frames, tmp_path):
    predictor = calibrated(Wide(offset=100.0), frames)
    with pytest.raises(SegdepthError, match=r'labels change.*coverage of segmentation falls.*precision="float16"'):
        segdepth.export_onnx(predictor, tmp_path / "model.onnx", size=(32, 48), precision="int8", data=frames)
    assert not any(tmp_path.iterdir())


def test_a_lossy_file_needs_frames_of_its_shape(frames, tmp_path):
    predictor, file = segdepth.wrap(Wide(), classes=3, depth=True), tmp_path / "model.onnx"
    for options, message in [
        ({"precision": "int8"}, "Give a few dozen with data="),
        ({"precision": "int4", "data": frames}, "Choose float32, float16 or int8"),
        ({"data": frames}, 'add precision="int8"'),
        ({"precision": "int8", "data": frames, "size": (48, 32)}, "another shape"),
    ]:
        with pytest.raises(SegdepthError, match=message):
            segdepth.export_onnx(predictor, file, **options)
