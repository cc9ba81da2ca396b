"""Output folders: what is resumed, what is refused, and what a kill leaves."""

import json
import os
import shutil
import sys
from functools import partial
from itertools import count

import pytest

from segdepth import SegdepthError
from segdepth.storage.files import atomic, write_text
from segdepth.storage.run_dir import finish_replacement, open_run_dir


def work(path, command="train", overwrite=False, name="deep/result.txt", **settings):
    with open_run_dir(path, command, settings, overwrite=overwrite) as folder:
        had = folder.has(name)
        write_text(folder.file(name), "ours")
    return had


def test_the_same_work_is_resumed(tmp_path):
    assert [work(tmp_path / "out", rate=1), work(tmp_path / "out", rate=1)] == [False, True]


def test_other_work_is_refused_with_the_difference(tmp_path):
    work(tmp_path, optimizer={"rate": 1})
    with pytest.raises(SegdepthError, match=r"optimizer\.rate was 1 and is now 2"):
        work(tmp_path, optimizer={"rate": 2})
    with pytest.raises(SegdepthError, match="work of `segdepth train`"):
        work(tmp_path, "distill")


def test_overwrite_removes_our_files_and_no_others(tmp_path):
    work(tmp_path)
    (tmp_path / "deep/notes.txt").write_text("theirs")
    work(tmp_path, "distill", overwrite=True, name="scores.txt")
    assert sorted(file.name for file in tmp_path.rglob("*.txt")) == ["notes.txt", "scores.txt"]


def test_a_users_file_is_never_replaced(tmp_path):
    (tmp_path / "mine.txt").write_text("theirs")
    with pytest.raises(SegdepthError, match=r"such as mine\.txt"):
        work(tmp_path)
    with pytest.raises(SegdepthError, match="not written by segdepth"):
        work(tmp_path, overwrite=True, name="mine.txt")
    assert (tmp_path / "mine.txt").read_text() == "theirs"


def test_two_runs_cannot_share_a_folder(tmp_path):
    with open_run_dir(tmp_path, "train", {}), pytest.raises(SegdepthError, match="Another segdepth"):
        work(tmp_path)


def test_a_failed_write_leaves_the_old_file(tmp_path):
    write_text(tmp_path / "a.txt", "old")
    with pytest.raises(OSError, match="full"), atomic(tmp_path / "a.txt") as temporary:
        temporary.write_text("half")
        raise OSError("full")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("a.txt", "old")]


def test_no_other_command_replaces_a_fetched_dataset(tmp_path):
    with open_run_dir(tmp_path, "data fetch", {}) as folder:
        folder.file("frames.mat").write_text("frames")
    with pytest.raises(SegdepthError, match="holds a dataset"), open_run_dir(tmp_path, "train", {}, overwrite=True):
        pass
    assert (tmp_path / "frames.mat").read_text() == "frames"


def test_a_name_that_was_asked_for_and_never_written_is_free_for_the_user(tmp_path):
    with pytest.raises(KeyboardInterrupt), open_run_dir(tmp_path, "train", {}) as folder:
        folder.file("written.txt").write_text("ours")
        folder.file("planned.txt")
        raise KeyboardInterrupt
    (tmp_path / "planned.txt").write_text("theirs")
    with open_run_dir(tmp_path, "train", {}, overwrite=True):
        pass
    assert [file.name for file in tmp_path.glob("*.txt")] == ["planned.txt"]


OLD = {"model.json": "old", "weights/a.bin": "old", "only-old/b.bin": "old"}
NEW = {"model.json": "new", "weights/a.bin": "new", "only-new/c.bin": "new"}


def write(path, files, overwrite=False, **settings):
    with open_run_dir(path, "train", settings, overwrite=overwrite) as folder:
        for name, text in reversed(files.items()):
            if not folder.has(name):
                write_text(folder.file(name), text)


def visible(path):
    names = [file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file()]
    return {name: (path / name).read_text() for name in names if not name.startswith(".")}


def is_killed(change, function):
    """Call `function` in a child that dies just before its `change`-th change to a file, if it makes that many."""
    if not (child := os.fork()):
        changes = count(1)

        def watch(event, details):
            writes = event == "open" and details[2] & (os.O_WRONLY | os.O_CREAT)
            if (writes or event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir")) and next(changes) == change:
                os._exit(9)

        try:
            sys.addaudithook(watch)
            function()
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, 9)
    return code == 9


@pytest.mark.skipif(sys.platform == "win32", reason="it forks")
def test_a_kill_at_any_step_of_a_replacement_leaves_the_old_work_or_the_new(tmp_path):
    states = set()
    for change in count(1):
        write(out := tmp_path / str(change), OLD, rate=1)
        if not is_killed(change, partial(write, out, NEW, overwrite=True, rate=2)):
            break
        found = visible(out)
        assert found in (OLD, NEW) or "model.json" not in found
        states.add(found.get("model.json"))

        finish_replacement(read := shutil.copytree(out, tmp_path / f"{change}-read"))
        assert visible(read) == (OLD if visible(read).get("model.json") == "old" else NEW)
        write(out, NEW, overwrite=True, rate=2)
        assert visible(out) == NEW
        assert {entry.name for entry in out.iterdir()} == {".segdepth", "model.json", "weights", "only-new"}
    assert states == {"old", None, "new"}


@pytest.mark.parametrize("old", [OLD, {}])
def test_work_begun_with_overwrite_is_resumed_until_it_is_finished(tmp_path, old):
    write(tmp_path, old)
    with pytest.raises(KeyboardInterrupt), open_run_dir(tmp_path, "train", {}, overwrite=True) as folder:
        write_text(folder.file("weights/a.bin"), "first try")
        raise KeyboardInterrupt
    assert old.items() <= visible(tmp_path).items()
    write(tmp_path, NEW, overwrite=True)
    assert visible(tmp_path) == NEW | {"weights/a.bin": "first try"}
    write(tmp_path, NEW, overwrite=True)
    assert visible(tmp_path) == NEW


def test_an_unfinished_replacement_is_not_mixed_into_one_with_other_settings(tmp_path):
    write(tmp_path, OLD, rate=1)
    with pytest.raises(KeyboardInterrupt), open_run_dir(tmp_path, "train", {"rate": 2}, overwrite=True) as folder:
        write_text(folder.file("weights/a.bin"), "for rate 2")
        raise KeyboardInterrupt
    with pytest.raises(SegdepthError, match="rate was 1 and is now 2"):
        write(tmp_path, NEW, rate=2)
    write(tmp_path, NEW, overwrite=True, rate=3)
    assert visible(tmp_path) == NEW


def test_a_replacement_spares_a_users_file_that_appears_meanwhile(tmp_path):
    write(tmp_path, OLD)
    refused = pytest.raises(SegdepthError, match=r"notes\.txt was not written by segdepth")
    with refused, open_run_dir(tmp_path, "train", {}, overwrite=True) as folder:
        write_text(folder.file("notes.txt"), "ours")
        (tmp_path / "notes.txt").write_text("theirs")
    assert visible(tmp_path) == OLD | {"notes.txt": "theirs"}


def test_a_manifest_cannot_name_files_outside_its_folder(tmp_path):
    write(out := tmp_path / "out", OLD)
    (tmp_path / "theirs.txt").write_text("theirs")
    with (out / ".segdepth").open("a") as manifest:
        manifest.write(f'\n"../theirs.txt"\n{json.dumps(str(tmp_path / "theirs.txt"))}')
    write(out, NEW, overwrite=True)
    assert (tmp_path / "theirs.txt").exists() and visible(out) == NEW
