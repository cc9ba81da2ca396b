"""Locks need no flock, keep a second process out, and clear after a kill on this or another host."""

import errno
import os
import signal
import sys

import pytest

from segdepth import SegdepthError
from segdepth.storage.locks import LockLostError, hold, is_held
from segdepth.storage.manifest import recorded_files
from segdepth.storage.run_dir import open_run_dir

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it forks")


@pytest.fixture
def short_lease(monkeypatch):
    monkeypatch.setattr("segdepth.storage.locks.LEASE_SECONDS", 1.0)


def signal_while_holding(lock, number, host=None):
    """Return the pid of a child that has sent itself a signal while it held `lock`. It exits with 3 if it lost it."""
    if not (child := os.fork()):
        try:
            if host:
                pytest.MonkeyPatch().setattr("socket.gethostname", lambda: host)
            with lock as held:
                os.kill(os.getpid(), number)
                held.file("late.txt").touch()
        except LockLostError:
            os._exit(3)
        finally:
            os._exit(0)
    os.waitpid(child, os.WUNTRACED)
    return child


@pytest.mark.parametrize("number", [524, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS])
def test_a_file_system_without_flock(cli, streets, tmp_path, monkeypatch, number):
    def unsupported(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("fcntl.flock", unsupported)
    monkeypatch.setattr("fcntl.lockf", unsupported)
    command = "data", "check", streets, "--split", "test", "--out", tmp_path
    with open_run_dir(tmp_path, "data check", {}):
        assert "Another segdepth is writing" in cli(*command).err
    assert cli(*command).code == 0 and (tmp_path / "contact-sheet.png").exists()


def test_a_live_holder_keeps_the_lock_for_longer_than_a_lease(tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("segdepth.storage.locks.LEASE_SECONDS", 2.0)
        with hold(tmp_path / "lock") as first, hold(tmp_path / "lock", patience=2.5) as second:
            assert second is None and is_held(tmp_path / "lock")
            first.confirm()
    assert not is_held(tmp_path / "lock") and list(tmp_path.iterdir()) == []


def test_a_kill_on_this_host_is_seen_at_once(tmp_path):
    signal_while_holding(hold(tmp_path / "lock"), signal.SIGKILL)
    assert (tmp_path / "lock").exists() and not is_held(tmp_path / "lock")


@pytest.mark.parametrize("clock_error", [0, 3600, -3600])
def test_a_kill_on_another_host_clears_whatever_its_clock_says(tmp_path, short_lease, clock_error):
    signal_while_holding(hold(path := tmp_path / "lock"), signal.SIGKILL, host="node-7")
    assert "node-7" in path.read_text()
    os.utime(path, (0, path.stat().st_mtime + clock_error))
    with hold(path) as lock:
        lock.confirm()


@pytest.mark.parametrize("content", ["", "filelo"])
def test_a_kill_while_the_lock_was_being_written_clears(tmp_path, short_lease, content):
    (tmp_path / "lock").write_text(content)
    with hold(tmp_path / "lock") as lock:
        lock.confirm()


def test_a_suspended_process_that_lost_its_folder_writes_no_more(tmp_path, short_lease):
    child = signal_while_holding(open_run_dir(tmp_path, "train", {}), signal.SIGSTOP)
    with open_run_dir(tmp_path, "train", {}) as folder:
        ours = folder.file("ours.txt")
        os.kill(child, signal.SIGCONT)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
        ours.touch()
    assert recorded_files(tmp_path) == {ours}
    assert [file.name for file in tmp_path.glob("*.txt")] == ["ours.txt"]


def test_the_lock_file_of_the_first_release_is_no_obstacle(tmp_path):
    (tmp_path / ".segdepth.lock").touch()
    with open_run_dir(tmp_path, "train", {}), pytest.raises(SegdepthError, match="Another segdepth"):
        open_run_dir(tmp_path, "train", {}).__enter__()
