"""Every command that writes, after a kill, a full disk, Ctrl-C and the like. benchmarks/kills.py tries more moments."""

import json
import os
import shutil
import socket
import sys
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest
import torch

from segdepth.report.figures import Drawing, DrawnPanel

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it forks, and limits the size of files")

WRITERS = ["train", "fetch", "predict", "evaluate", "score", "compare", "study", "calibrate", "distill", "export"]
READERS = ["predict", "evaluate", "calibrate", "distill", "export"]
NOBODY = 65534


def blank_drawing(chart, *_):
    return Drawing(bytes(6000), "", [DrawnPanel("", "")] * len(chart.panels), {})


@pytest.fixture(scope="module")
def kills():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
        # Drawing the charts and tracing a network would take most of the time, and neither writes.
        patch.setattr("segdepth.report.page.draw_chart", blank_drawing)
        patch.setattr("segdepth.export.export._checked_content", lambda *_: bytes(6000))
        patch.setattr("segdepth.export.export._is_done", lambda out, *_: out.exists())
        yield import_module("kills")


@pytest.fixture(scope="module")
def bench(kills):
    with kills.open_bench() as bench:
        yield bench


@pytest.fixture(scope="module")
def trials(bench):
    return cache(bench.trial)


@pytest.fixture
def refusal(cli):
    """The one message with which a command ends."""

    def run(*arguments):
        ended = cli(*arguments)
        return message(ended.code, ended.err)

    return run


def message(code, output):
    errors = [line for line in output.splitlines() if line.startswith("Error: ")]
    assert code == 1 and len(errors) == 1 and "Traceback" not in output, output
    return errors[0]


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize(("name", "count"), [("train", 1), ("cache", 2), ("fetch", 4), ("export", 2)])
def test_kills(kills, trials, name, count):
    assert kills.faults_after(trials(name), "kill", count) == []


@pytest.mark.parametrize("name", WRITERS)
def test_an_unwritable_folder_then_a_full_disk_ctrl_c_and_a_kill(kills, bench, trials, name):
    trial = trials(name)
    trial.clear()
    bench.out.mkdir(0o555)
    for file in [bench.folder, *bench.folder.rglob("*")]:
        file.chmod(file.stat().st_mode | 0o055)
    # Permissions do not bind root.
    ending = kills.run(trial.arguments, prepare=lambda: os.geteuid() or os.seteuid(NOBODY))
    assert str(bench.out) in message(ending.code, ending.output) and "Permission denied. " in ending.output
    bench.out.chmod(0o755)
    for kind in ("full", "interrupt", "kill"):
        mishap = kills.Mishap(kind, change=max(1, trial.unbroken.changes // 4), room=100)
        ending = kills.run(trial.arguments, mishap)
        assert ending.code and kills.message_faults(ending, mishap) == []
    assert trial.rerun() == []


def test_a_full_disk_in_a_checkpoint(kills, trials):
    ending = trials("train").suffer(kills.Mishap("full", change=1, room=5000))
    assert "checkpoint-0.pt: File too large. Make room" in message(ending.code, ending.output)


def test_a_kill_between_a_members_last_file_and_the_removal_of_its_checkpoint(kills, bench, trials):
    trial = trials("train")
    trial.clear()

    def die_there():
        pytest.MonkeyPatch().setattr("segdepth.training.train.Run._remove_checkpoint", lambda *_: os._exit(9))

    assert kills.run(trial.arguments, prepare=die_there).code == 9
    assert {"member-0.json", "checkpoint-0.pt"} <= {file.name for file in bench.out.iterdir()}
    assert trial.rerun() == []


@pytest.mark.parametrize("name", [name for name in WRITERS if name != "export"])
def test_a_folder_with_other_results(bench, refusal, name, tmp_path):
    out = shutil.copytree(bench.command("score")[1] if name == "train" else bench.model, tmp_path / "out")
    before = contents(out)
    assert "holds the work of `segdepth" in refusal(*bench.command(name), "--out", out)
    assert contents(out) == before


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize("file", ["member-0.safetensors", "encoder-*/model.safetensors", "model.json"])
def test_a_model_that_is_cut_short_or_of_a_later_release(bench, refusal, name, file, tmp_path):
    model, out = shutil.copytree(bench.model, tmp_path / "model"), tmp_path / "out.onnx"
    content = (file := next(model.glob(file))).read_bytes()
    is_json = file.suffix == ".json"
    file.write_bytes(json.dumps(json.loads(content) | {"format": 2}).encode() if is_json else content[:-100])
    said = refusal(*(model if each == bench.model else each for each in bench.command(name)), "--out", out)
    assert str(file) in said and ("Upgrade segdepth" if is_json else "cut short") in said and not out.exists()


@pytest.mark.parametrize("name", ["train", "distill"])
def test_a_checkpoint_that_is_damaged_or_of_a_later_release(kills, bench, trials, refusal, name):
    trial, file = trials(name), bench.out / "checkpoint-0.pt"
    trial.clear()

    def die_there():
        pytest.MonkeyPatch().setattr("segdepth.training.train.write_member", lambda *_: os._exit(9))

    kills.run(trial.arguments, prepare=die_there)
    content = torch.load(file, weights_only=True)
    torch.save(content | {"format": 2}, file)
    assert "Upgrade segdepth" in refusal(*trial.arguments)
    next(iter(content["weights"].values())).view(-1)[0] += 1
    torch.save(content, file)
    assert "checkpoint-0.pt is damaged" in refusal(*trial.arguments)
    file.write_bytes(file.read_bytes()[:-100])
    assert "checkpoint-0.pt is damaged, or is no checkpoint. Delete it" in refusal(*trial.arguments)
    file.unlink()
    assert trial.rerun() == []


@pytest.mark.parametrize("name", ["train", "study", "fetch", *READERS])
def test_no_network(kills, bench, refusal, name, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    arguments = [str(each).replace(str(bench.model), "someone/model") for each in bench.command(name)]
    arguments = [each.replace(str(bench.encoder), "someone/encoder") for each in arguments]
    with socket.socket() as closed:  # it has a port, and does not listen
        closed.bind(("127.0.0.1", 0))
        download = kills.Download(f"http://127.0.0.1:{closed.getsockname()[1]}/frames.mat", 1, "")
        monkeypatch.setitem(kills.DOWNLOADS, "nyuv2", download)
        assert "the network" in refusal(*arguments, "--out", tmp_path / "out.onnx")
