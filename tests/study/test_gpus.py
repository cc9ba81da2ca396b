"""The workers that would each have a GPU have the CPU here."""

import logging
import multiprocessing
import os
import signal
from dataclasses import replace

import pytest
import torch
from study.stand_ins import FORKS, SMALL, FakeJob, command, small_study, start, until

from segdepth.core.errors import SegdepthError
from segdepth.study import gpus as runner
from segdepth.study.gpus import GpuSlot, choose_slots, run_on_slots
from segdepth.study.scheduler import run_in_process
from segdepth.study.state import Records

SLOTS = [GpuSlot("GPU 0", "cpu", "5"), GpuSlot("GPU 1", "cpu", "7")]


@pytest.fixture
def study(streets, quick, tmp_path, monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_context", lambda _=None: FORKS)  # the last test starts new Pythons
    return small_study(streets, quick, tmp_path / "study")


@pytest.fixture
def four_gpus(study, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return replace(study, device="auto")


def with_devices(study, devices):
    return replace(study, recipe=study.recipe.model_copy(update={"devices": devices}))


@pytest.mark.parametrize(
    ("gpus", "devices", "visible"),
    [
        ("2", 1, "0 1"),
        ("all", 1, "0 1 2 3"),
        ("3, 1,3", 1, "3 1"),
        ("0,", 1, "0"),
        ("all", 2, "0,1 2,3"),
        ("3", 2, "0,1"),
    ],
)
def test_slots(four_gpus, gpus, devices, visible, caplog):
    assert [slot.visible for slot in choose_slots(with_devices(four_gpus, devices), gpus)] == visible.split()
    assert ("idle" in caplog.text) == (gpus == "3")


def test_numbers_count_within_the_visible_gpus(four_gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,GPU-ab12,6,7")
    assert choose_slots(four_gpus, "1,3") == [GpuSlot("GPU 1", "cuda", "GPU-ab12"), GpuSlot("GPU 3", "cuda", "7")]


def test_mistakes(four_gpus, monkeypatch):
    for gpus, message in {"0": "unclear", "": "unclear", "-1": "unclear", "5": "only 0 to 3", "0,4": "GPU 4"}.items():
        with pytest.raises(SegdepthError, match=message):
            choose_slots(four_gpus, gpus)
    with pytest.raises(SegdepthError, match=r"training\.devices=1"):
        choose_slots(with_devices(four_gpus, 2), "1")
    with pytest.raises(SegdepthError, match="--device cpu"):
        choose_slots(replace(four_gpus, device="cpu"), "2")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(SegdepthError, match="sees no such GPU"):
        choose_slots(four_gpus, "all")


def test_jobs_run_side_by_side_and_a_death_or_a_failure_stops_no_other(study, caplog):
    caplog.set_level(logging.INFO, "segdepth")
    dies = FakeJob("dies", "die")
    pair = [FakeJob("left", "meet right"), FakeJob("right", "meet left")]
    jobs = [*pair, dies, FakeJob("orphan", needs=(dies,)), FakeJob("fails", "fail", needs=(pair[1],))]
    run_on_slots(study, jobs, SLOTS)

    statuses = [Records(study).status(job) for job in jobs]
    assert [status.state for status in statuses] == ["done", "done", "failed", "blocked", "failed"]
    assert "was killed" in statuses[2].reason and "told to fail" in statuses[-1].reason
    assert {"[GPU 0] Running left", "[GPU 1] Running right"} <= set(caplog.messages)
    assert os.environ.get("CUDA_VISIBLE_DEVICES") not in ("5", "7")


@pytest.mark.parametrize("run", [run_in_process, lambda study, jobs: run_on_slots(study, jobs, SLOTS[:1])])
def test_a_full_disk_ends_the_study_and_fails_no_job(study, run):
    jobs = [FakeJob("first", "fill"), FakeJob("second")]
    with pytest.raises((OSError, SegdepthError), match="No space left on device"):
        run(study, jobs)
    assert [Records(study).status(job).state for job in jobs] == ["stopped", "to do"]


def test_the_command_runs_its_jobs_on_the_gpus_that_it_names(four_gpus, quick, cli, no_report, monkeypatch):
    monkeypatch.setattr(runner, "GpuSlot", lambda label, device, visible: GpuSlot(label, "cpu", visible))
    changes = [*SMALL, *(f"training.{change}" for change in quick)]
    ended = cli(*command(four_gpus.data, changes, four_gpus.out, "--gpus", "2,", "--only", "scores/*single"))
    assert ended.code == 0 and "Jobs: 2 done" in ended.out
    assert "[GPU 2] Running scores/seed-0/joint-single" in ended.err


@pytest.mark.parametrize(("ending", "slot"), [(signal.SIGINT, SLOTS[0]), (signal.SIGKILL, SLOTS[1])])
def test_a_worker_sees_only_its_gpu_and_ends_with_its_parent(study, ending, slot, tmp_path):
    job, began = FakeJob("long", "linger"), study.out / "long" / "began"
    parent = start(run_on_slots, study, [job], [slot], log=tmp_path / "log")
    until(lambda: (began.exists() and began.read_text()) or not parent.is_alive())
    assert Records(study).status(job).state == "running" and began.read_text() == f"cpu {slot.visible}"
    (os.killpg if ending == signal.SIGINT else os.kill)(parent.pid, ending)  # a terminal signals the whole group
    parent.join()
    until(lambda: Records(study).status(job).state == "stopped")  # an orphan counts as alive until it is reaped
    assert (study.out / "long" / "saved").exists() == (ending == signal.SIGINT)
    assert "SpawnProcess" not in (tmp_path / "log").read_text()
