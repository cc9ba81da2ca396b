"""Real processes, which import no torch. Another host is one with another name, whose locks therefore mean nothing."""

import errno
import json
import os
import signal
import subprocess
import sys
import threading
import time

import pytest

from segdepth.core.errors import SegdepthError
from segdepth.study import locks as lease
from segdepth.study.locks import hold, is_held

BEAT, SILENCE = 0.05, 1.5
PRELUDE = f"""
import os, socket, sys, time
from pathlib import Path
from segdepth.study import locks as lease
lease.BEAT_SECONDS, lease.SILENCE_SECONDS = {BEAT}, {SILENCE}
path, host, skew = Path(sys.argv[1]), sys.argv[2], float(sys.argv[3])
if host:
    socket.gethostname = lambda: host
if skew:  # as on Lustre, where a file gets the time of the client that touches it
    utime = os.utime
    os.utime = lambda file: utime(file, (time.time() + skew,) * 2)
"""
HOLDER = """
with lease.hold(path) as ours:
    ours.confirm()
    print("held", flush=True)
    for line in sys.stdin:
        if line == "fork\\n" and not os.fork():
            print("forked", flush=True)
            sys.stdin.read()
            os._exit(0)
path.with_name("left").touch()
"""
CONTENDER = """
turns = 0
while turns < 20:
    with lease.hold(path) as ours:
        if ours:
            path.with_name("inside").mkdir()  # fails if another is inside
            time.sleep(0.002)
            path.with_name("inside").rmdir()
            turns += 1
    time.sleep(0.001)
"""


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", BEAT)
    monkeypatch.setattr(lease, "SILENCE_SECONDS", SILENCE)
    return tmp_path / "jobs" / "dropout-0.2.lock"


@pytest.fixture
def start(path):
    processes = []

    def run(script=HOLDER, host="", skew=0):
        command = [sys.executable, "-c", PRELUDE + script, path, host, str(skew)]
        processes.append(process := subprocess.Popen(command, stdin=-1, stdout=-1, stderr=-1, text=True))
        if script == HOLDER:
            assert process.stdout.readline() == "held\n"
        return process

    yield run
    for process in processes:
        process.kill()
        process.communicate()


def kill(process):
    process.kill()
    process.wait()


def is_free(path):
    with hold(path) as ours:
        return bool(ours)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(BEAT)


def test_one_holder_at_a_time_even_in_one_process(path):
    assert not is_held(path) and not path.parent.exists()
    with hold(path) as ours:
        assert ours and is_held(path) and not is_free(path)
        assert is_held(path) and is_free(path.with_name("dropout-0.5.lock"))
    assert not is_held(path) and is_free(path)


def test_a_release_shows_at_once_on_another_host(path, start):
    holder = start(host="other")
    assert is_held(path)
    holder.stdin.write("\n")
    holder.communicate()
    holder.stdin = None
    assert not is_held(path) and is_free(path)


def test_a_death_shows_at_once_on_this_host_whatever_became_of_the_pid_and_the_children(path, start):
    holder = start()
    holder.stdin.write("fork\n")
    holder.stdin.flush()
    assert holder.stdout.readline() == "forked\n" and is_held(path)
    kill(holder)
    term = path.with_suffix(".lease") / "1"
    term.write_text(json.dumps(json.loads(term.read_text()) | {"pid": os.getpid()}))
    assert not is_held(path) and is_free(path)


def test_a_suspended_holder_on_this_host_keeps_the_lease(path, start):
    holder = start()
    holder.send_signal(signal.SIGSTOP)
    assert not is_free(path)
    time.sleep(SILENCE * 1.2)
    assert not is_free(path)
    holder.send_signal(signal.SIGCONT)
    time.sleep(4 * BEAT)
    assert is_held(path) and holder.poll() is None


@pytest.mark.parametrize("skew", [0, -3600, 3600])
def test_another_host_holds_it_while_it_beats_whatever_its_clock_says(path, start, skew):
    holder, began = start(host="other", skew=skew), time.monotonic()
    while time.monotonic() - began < SILENCE * 1.2:
        assert not is_free(path) and is_held(path)
        time.sleep(BEAT)
    kill(holder)
    assert not is_free(path)  # its lock is gone, and that must not count
    until(lambda: is_free(path))


def test_a_lease_that_has_long_been_dead_is_taken_in_one_call(path, start):
    kill(start(host="other", skew=-3600))
    assert not is_held(path) and is_free(path)


def test_a_frozen_holder_stops_when_it_wakes_and_leaves_the_new_one_alone(path, start):
    holder = start(host="other")
    holder.send_signal(signal.SIGSTOP)
    until(lambda: not is_held(path))
    with hold(path) as ours:
        assert ours
        holder.send_signal(signal.SIGCONT)
        assert holder.wait(60) == lease.LOST and "another took" in holder.stderr.read()
        assert not path.with_name("left").exists() and is_held(path)


def test_contenders_on_several_hosts_break_a_dead_lease_and_take_turns(path, start):
    kill(start(host="other"))
    contenders = [start(CONTENDER, host) for host in ("", "", "a", "b")]
    assert [(contender.stderr.read(), contender.wait()) for contender in contenders] == [("", 0)] * 4


def test_a_contender_that_decided_long_ago_does_not_win(path, monkeypatch):
    assert is_free(path)

    def slowly(*_):
        monkeypatch.undo()
        assert is_free(path) and is_free(path)
        return False

    monkeypatch.setattr(lease, "_is_alive", slowly)
    assert not is_free(path)


def test_asking_disturbs_nobody(path):
    over = threading.Event()

    def ask():
        while not over.is_set():
            is_held(path)

    asker = threading.Thread(target=ask)
    asker.start()
    try:
        assert all(is_free(path) for _ in range(30))
    finally:
        over.set()
        asker.join()
    assert len(list(path.with_suffix(".lease").iterdir())) == 30


def test_without_locks_the_heartbeat_decides(path, monkeypatch):
    def refuse(*_):
        raise OSError("Function not implemented")

    monkeypatch.setattr(lease.fcntl, "flock", refuse)
    with hold(path) as ours:
        assert ours and not is_free(path)
    assert is_free(path)


def test_a_torn_term_expires_and_a_newer_format_is_refused(path):
    (folder := path.with_suffix(".lease")).mkdir(parents=True)
    (folder / "1").touch()
    assert is_held(path)
    until(lambda: is_free(path))
    (folder / "9").write_text('{"format": 2}')
    with pytest.raises(SegdepthError, match="Upgrade"):
        is_held(path)


def test_a_term_that_a_full_disk_left_empty_holds_up_no_later_run(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"job\.lease"):
        patch.setattr(os, "write", full)
        with lease.hold(tmp_path / "job.lock"):
            pass
    with lease.hold(tmp_path / "job.lock") as ours:
        assert ours
