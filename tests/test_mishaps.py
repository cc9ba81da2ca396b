"""Every command that writes, after a kill, a full disk, Ctrl-C and the like. benchmarks/kills.py tries more moments."""

import json
import os
import shutil
import socket
import sys
from functools import cache
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import segdepth
from segdepth.report.figures import Drawing, DrawnPanel

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="it forks, and limits the size of files"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA does not survive a fork; test_without_cuda.py runs it"),
]

KINDS = {
    "train": "a model",
    "calibrate": "a model",
    "distill": "a model",
    "evaluate": "a result",
    "score": "a result",
    "compare": "a comparison",
    "predict": "predictions",
    "study": "a study",
    "fetch": "a dataset",
    "check": "a data check",
}
WRITERS = [*KINDS, "export"]
READERS = ["predict", "evaluate", "calibrate", "distill", "export"]
NOBODY = 65534


def blank_drawing(chart, *_):
    return Drawing(bytes(6000), "", [DrawnPanel("", "")] * len(chart.panels), {})


@pytest.fixture(scope="module")
def kills():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
        # Drawing the charts would take most of the time, and it writes nothing.
        patch.setattr("segdepth.report.page.draw_chart", blank_drawing)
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


@pytest.mark.parametrize(("name", "count"), [("train", 1), ("cache", 2), ("fetch", 4), ("export", 1)])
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


def die_at(event, name):
    """For `prepare`: the fork dies just before it renames a file to `name`, or removes the file of that name."""

    def watch(happening, details):
        if happening == event and str(details[1 if event == "os.rename" else 0]).endswith(name):
            os._exit(9)

    return lambda: sys.addaudithook(watch)


def test_a_kill_between_a_members_last_file_and_the_removal_of_its_checkpoint(kills, bench, trials):
    trial = trials("train")
    trial.clear()
    assert kills.run(trial.arguments, prepare=die_at("os.remove", "checkpoint-0.pt")).code == 9
    assert {"member-0.json", "checkpoint-0.pt"} <= {file.name for file in bench.out.iterdir()}
    assert trial.rerun() == []


def visible(folder):
    return {file: content for file, content in contents(folder).items() if "/." not in f"/{file.relative_to(folder)}"}


@pytest.mark.parametrize("name", [name for name in KINDS if name != "fetch"])  # a sound download is never replaced
def test_overwrite_keeps_the_old_work_through_a_full_disk_ctrl_c_and_a_kill(kills, bench, trials, name):
    trial = trials(name)
    trial.clear()
    shutil.copytree(bench.made(name, *bench.command(name)), bench.out)
    before = visible(bench.out)
    for kind in ("full", "interrupt", "kill"):
        mishap = kills.Mishap(kind, change=min(12, trial.unbroken.changes // 2), room=300)
        assert kills.run([*trial.arguments, "--overwrite"], mishap).code
        after = visible(bench.out)
        assert [file for file in before if after.get(file) != before[file] and "jobs" not in file.parts] == [], kind
    assert trial.rerun("--overwrite") == []


def test_a_killed_replacement_of_a_model_resumes_while_the_old_model_answers(kills, bench, trials):
    trial = trials("train")
    trial.clear()
    shutil.copytree(bench.model, bench.out)
    image, arguments = next((bench.data / "image/test").iterdir()), [*trial.arguments, "--overwrite"]
    old = segdepth.load(bench.out)(image).depth
    assert kills.run(arguments, prepare=die_at("os.rename", "member-1.safetensors")).code == 9
    assert torch.equal(segdepth.load(bench.out)(image).depth, old)

    # The second kill comes in the middle of the swap, which the next reader completes.
    resumed = kills.run(arguments, prepare=die_at("os.rename", "out/member-1.json"))
    assert resumed.code == 9 and "after step" in resumed.output and not (bench.out / "model.json").exists()
    assert not torch.equal(segdepth.load(bench.out)(image).depth, old)
    assert trial.rerun() == []


def test_a_result_whose_swap_was_cut_off_is_completed_by_compare(kills, bench, cli, tmp_path):
    out = shutil.copytree(old := bench.made("score", *bench.command("score")), tmp_path / "out")
    arguments = [*bench.command("evaluate"), "--out", out, "--overwrite"]
    assert kills.run(arguments, prepare=die_at("os.rename", "out/images.csv")).code == 9
    assert not (out / "scores.json").exists()
    assert cli("compare", old, out, "--out", tmp_path / "comparison").code == 0
    assert "model" in json.loads((out / "scores.json").read_text())


@pytest.mark.parametrize("name", ["train", "evaluate", "distill"])
def test_overwrite_keeps_the_old_work_when_a_mask_is_refused(bench, cli, name, tmp_path):
    out = shutil.copytree(bench.made(name, *bench.command(name)), tmp_path / "out")
    data, before = shutil.copytree(bench.data, tmp_path / "data"), contents(out)
    for split in ("train", "test"):
        Image.new("L", (64, 32), 200).save(max((data / "labels" / split).iterdir()))
    arguments = [data if each == bench.data else each for each in bench.command(name)]
    ended = cli(*arguments, "--out", out, "--overwrite")
    assert ended.code == 1 and "200" in ended.err and contents(out) == before


def test_overwrite_keeps_the_old_result_when_the_last_prediction_is_refused(bench, refusal, tmp_path):
    command, saved, *options = bench.command("score")
    out = shutil.copytree(bench.made("score", command, saved, *options), tmp_path / "out")
    last, before = max(shutil.copytree(saved, tmp_path / "saved").glob("*.npz")), visible(out)
    arrays = dict(np.load(last))
    arrays["depth"][5, 5] = np.nan
    np.savez(last, **arrays)
    assert last.name in refusal(command, last.parent, *options, "--out", out, "--overwrite")
    assert visible(out) == before


@pytest.mark.parametrize("held", ["train", "evaluate", "compare", "predict", "study", "fetch", "check"])
def test_one_kind_of_output_never_replaces_another(bench, refusal, held, tmp_path):
    out = shutil.copytree(bench.made(held, *bench.command(held)), tmp_path / "out")
    others = [name for name in KINDS if KINDS[name] != KINDS[held]]
    for names in (others, others[::3]):
        before = {file: file.stat().st_mtime_ns for file in out.rglob("*")}
        for name in names:
            assert f"holds {KINDS[held]}, " in refusal(*bench.command(name), "--out", out, "--overwrite"), name
        assert {file: file.stat().st_mtime_ns for file in out.rglob("*")} == before
        (out / ".segdepth").unlink(missing_ok=True)  # as after `cp -r folder/* out`
        if held == "fetch":
            (out / "dataset.toml").write_text('layout = "nyuv2"')


def test_a_model_replaces_a_model_of_another_command_only_with_overwrite(bench, cli, refusal, tmp_path):
    out = shutil.copytree(bench.made("train", *bench.command("train")), tmp_path / "out")
    assert "holds the work of `segdepth train`" in refusal(*bench.command("calibrate"), "--out", out)
    assert cli(*bench.command("calibrate"), "--out", out, "--overwrite").code == 0
    assert not (out / "member-1.json").exists() and not (out / "log.csv").exists()


def test_outputs_inside_and_around_each_other_leave_each_other_alone(bench, cli, tmp_path):
    model = shutil.copytree(bench.model, tmp_path / "runs/model")
    before = contents(model)
    for out in (model.parent, model / "predictions", next(model.glob("encoder-*"))):
        for _ in range(2):
            assert cli(*bench.command("predict"), "--out", out, "--overwrite").code == 0
    assert before.items() <= contents(model).items()
    inner = contents(model / "predictions")
    assert cli(*bench.command("calibrate"), "--out", model, "--overwrite").code == 0
    assert contents(model / "predictions") == inner


def test_no_command_replaces_a_part_of_a_study(bench, refusal, tmp_path):
    study = shutil.copytree(bench.made("study", *bench.command("study")), tmp_path / "study")
    before = contents(study)
    for name, part in {"train": "models/*/*", "evaluate": "scores/*/*", "predict": "streets"}.items():
        assert "cannot replace" in refusal(*bench.command(name), "--out", next(study.glob(part)), "--overwrite")
    assert contents(study) == before


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize("file", ["member-0.safetensors", "encoder-*/model.safetensors", "model.json"])
def test_a_model_that_is_cut_short_or_of_a_later_release(bench, refusal, name, file, tmp_path):
    model, out = shutil.copytree(bench.model, tmp_path / "model"), tmp_path / "out.onnx"
    content = (file := next(model.glob(file))).read_bytes()
    is_json = file.suffix == ".json"
    file.write_bytes(json.dumps(json.loads(content) | {"format": 99}).encode() if is_json else content[:-100])
    said = refusal(*(model if each == bench.model else each for each in bench.command(name)), "--out", out)
    assert str(file) in said and ("Upgrade segdepth" if is_json else "cut short") in said and not out.exists()


@pytest.mark.parametrize("name", ["train", "distill"])
def test_a_checkpoint_that_is_damaged_or_of_a_later_release(kills, bench, trials, refusal, name):
    trial, file = trials(name), bench.out / "checkpoint-0.pt"
    trial.clear()

    kills.run(trial.arguments, prepare=die_at("os.rename", "member-0.safetensors"))
    content = torch.load(file, weights_only=True)
    torch.save(content | {"format": 2}, file)
    assert "Upgrade segdepth" in refusal(*trial.arguments)
    next(iter(content["weights"].values())).view(-1)[0] += 1
    torch.save(content, file)
    assert "checkpoint-0.pt is damaged" in refusal(*trial.arguments)
    file.write_bytes(file.read_bytes()[:-100])
    assert "checkpoint-0.pt is damaged, or is not a checkpoint. Delete it" in refusal(*trial.arguments)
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
