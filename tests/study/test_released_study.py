"""A study of the first release, whose keys did not hash every image and whose folder has its locks and tickets."""

import shlex
import shutil
from pathlib import Path

import pytest
from PIL import Image
from released.store import about, editions, inside


@pytest.fixture
def rerun(cli, no_report, tmp_path):
    edition = editions()[0]
    with inside(shutil.copytree(edition, tmp_path / "project")):
        yield lambda *more: cli(*shlex.split(about(edition)["commands"]["study"]), "--out", "study", *more)


def test_it_counts_as_done_and_from_then_on_every_edit_is_seen(rerun):
    Path("study/jobs/models/seed-0/joint-member-01.lease/2").touch()  # as a killed process left it
    Path("study/jobs/models/seed-0/joint-member-02.ticket").write_text("torn")
    assert "All 11 jobs are done" in rerun("--dry-run").out
    for _ in range(2):
        ended = rerun()
        assert "Jobs: 11 done" in ended.out and "Running" not in ended.err

    image = Path("streets/image/train/train-00001.png")
    size = image.stat().st_size
    Image.new("RGB", (32, 32)).save(image)
    image.write_bytes(image.read_bytes().ljust(size, b"\0"))  # the release compared only the size of this file
    assert "Running models/seed-0/joint-member-01" in rerun("--only", "models/*01").err


def test_its_models_come_back_with_their_settings(rerun):
    weights = Path("study/models/seed-0/joint-member-01/member-0.safetensors")
    before = weights.read_bytes(), weights.stat().st_mtime_ns
    assert rerun("--only", "models/*01", "--set", "training.epochs=1").code == 0 and weights.read_bytes() != before[0]
    assert rerun("--only", "models/*01").code == 0
    assert (weights.read_bytes(), weights.stat().st_mtime_ns) == before
