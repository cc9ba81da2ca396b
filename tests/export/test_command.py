"""`segdepth export`: its options, and whose files it replaces."""

import sys

import onnx
import pytest
import tiny

import segdepth


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    encoder, path = tmp_path_factory.mktemp("resnet"), tmp_path_factory.mktemp("model")
    tiny.checkpoint(encoder, "ResNet", hidden_sizes=[8], depths=[1])
    segdepth.Predictor(tiny.network(encoder)).save(path)
    return path


@pytest.mark.filterwarnings("error")
def test_an_earlier_export_is_replaced_only_on_request(cli, model, tmp_path):
    file = tmp_path / "new/model.onnx"
    command = ("export", model, "--out", file, "--size", "40x50", "--fov", "70")
    done = cli(*command)
    assert (done.code, done.out.count("\n")) == (0, 1)
    assert all(line.startswith(("Exporting: ", "Input of ", "Camera: 70.0°")) for line in done.err.splitlines())
    before = file.stat().st_ino, file.read_bytes()
    assert "already there" in cli(*command, "--device", "cpu").out
    assert "The device 'gpu' is unknown" in cli(*command, "--device", "gpu").err
    refused = cli(*command, "--probs")
    assert refused.code == 1 and "--overwrite" in refused.err
    assert (file.stat().st_ino, file.read_bytes()) == before
    assert cli(*command, "--probs", "--overwrite").code == 0
    assert onnx.load(file).graph.output[-1].name == "probs"
    assert list(file.parent.iterdir()) == [file]


@pytest.mark.parametrize("content", [b"my notes", onnx.ModelProto(producer_name="pytorch").SerializeToString()])
def test_a_users_file_is_never_replaced(cli, model, tmp_path, content):
    (tmp_path / "mine.onnx").write_bytes(content)
    done = cli("export", model, "--out", tmp_path / "mine.onnx", "--overwrite")
    assert done.code == 1 and "not written by segdepth" in done.err
    assert (tmp_path / "mine.onnx").read_bytes() == content


@pytest.mark.parametrize(
    ("out", "message"), [("", "is a folder"), ("model.pt", "does not end in .onnx"), ("file/a.onnx", "Cannot write")]
)
def test_a_bad_out_is_named(cli, model, tmp_path, out, message):
    (tmp_path / "file").touch()
    done = cli("export", model, "--out", tmp_path / out)
    assert done.code == 1 and message in done.err and str(tmp_path / out) in done.err


@pytest.mark.parametrize("size", ["480", "0x640", "480x-1", "4.5x6", "480x640x3", "", "whole", "20000x20000"])
def test_a_bad_size_is_named(cli, model, tmp_path, size):
    done = cli("export", model, "--out", tmp_path / "model.onnx", "--size", size)
    assert done.code == 1 and f"--size {size} " in done.err


@pytest.mark.parametrize("package", ["onnx", "onnxruntime", "onnxscript"])
def test_without_the_extra_it_says_what_to_install(cli, model, tmp_path, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    done = cli("export", model, "--out", tmp_path / "model.onnx")
    assert done.code == 1 and "pip install onnx onnxruntime onnxscript" in done.err


def test_a_checkpoint_that_works_in_windows_is_exported_whole_on_request(cli, tmp_path):
    tiny.checkpoint(folder := tmp_path / "segformer-b0-finetuned-cityscapes-1024-1024", task="ForSemanticSegmentation")
    (folder / "preprocessor_config.json").write_text('{"size": 512}')
    command = ("export", folder, "--out", tmp_path / "model.onnx", "--size", "40x50")
    assert "--working-size whole" in cli(*command).err
    done = cli(*command, "--working-size", "whole")
    assert done.code == 0 and "own size" in done.err
    metadata = {entry.key: entry.value for entry in onnx.load(tmp_path / "model.onnx").metadata_props}
    assert "own size" in metadata["input"]
