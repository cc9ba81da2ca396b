import pytest

from segdepth import SegdepthError
from segdepth.storage.files import atomic, write_text
from segdepth.storage.run_dir import open_run_dir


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
