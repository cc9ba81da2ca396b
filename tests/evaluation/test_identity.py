"""Finished work counts as done only while every image, every truth and the way of reading them stay the same."""

import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image

from segdepth.data.check import open_split
from segdepth.evaluation.identity import split_fingerprint

COUNT = 20  # eight at most are decoded for a fingerprint, and frame 1 is not among them
DESCRIPTION = """images = "image/{id}"
labels = "labels/{id}.png"
classes = ["a", "b", "c"]
splits = { test = 1 }
[mapping]
0 = "a"
1 = "b"
2 = "c"
7 = "c"
"""


def examples():
    labels = np.arange(256, dtype=np.uint8).reshape(16, 16) % 3
    made = [{"image": np.full((16, 16, 3), 10 * index, np.uint8), "labels": labels.copy()} for index in range(COUNT)]
    made[1]["labels"][0, 0] = 1
    return made


def write_project(folder, ending):
    for part in ("data/image", "data/labels", "saved"):
        (folder / part).mkdir(parents=True)
    (folder / "data/dataset.toml").write_text(DESCRIPTION.replace("image/{id}", f"image/{{id}}{ending}"))
    for index, example in enumerate(examples()):
        example["labels"][1, 1] = 7 if index == 1 else 2
        Image.fromarray(example["image"]).save(folder / f"data/image/{index}{ending}")
        Image.fromarray(example["labels"]).save(folder / f"data/labels/{index}.png")
        np.savez(folder / f"saved/{index}.npz", probs=np.full((3, 16, 16), 1 / 3, np.float32))
    return folder


@pytest.fixture
def score(cli):
    def run(project):
        """Return "done", "refused" or "scored"."""
        finished = cli(
            "score", project / "saved", "--data", project / "data", "--scores", "miou", "--out", project / "out"
        )
        if finished.code:
            assert "work with other settings: data." in finished.err
            return "refused"
        return "done" if "finished already" in finished.err else "scored"

    return run


def edit_image(project):
    """Change one pixel, and keep the file's size and time."""
    file = project / "data/image/1.bmp"
    before, image = file.stat(), Image.open(file).copy()
    image.putpixel((3, 3), (255, 0, 0))
    image.save(file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file.stat().st_size == before.st_size


def edit_mask(project):
    Image.new("L", (16, 16), 1).save(project / "data/labels/1.png")


def edit_mapping(project):
    file = project / "data/dataset.toml"
    file.write_text(file.read_text().replace('7 = "c"', '7 = "a"'))


def as_first_release(project):
    """Leave the manifest as the first release wrote it, without the images' hash."""
    header, _, files = (project / "out/.segdepth").read_text().partition("\n")
    header = json.loads(header)
    del header["settings"]["data"]["images"]
    (project / "out/.segdepth").write_text(f"{json.dumps(header)}\n{files}")


def touch_later(project, pattern):
    later = (project / "out/scores.json").stat().st_mtime + 60
    for file in project.glob(pattern):
        os.utime(file, (later, later))


@pytest.mark.parametrize("edit", [edit_image, edit_mask, edit_mapping])
def test_an_edit_to_any_frame_is_seen_and_a_copy_is_not(score, tmp_path, edit):
    project = write_project(tmp_path / "first", ".bmp")
    assert score(project) == "scored"
    touch_later(copy := shutil.copytree(project, tmp_path / "copy"), "data/*/*")
    assert score(copy) == "done"
    edit(copy)
    assert score(copy) == "refused"


def test_a_result_of_the_first_release_is_done_and_later_edits_are_seen(score, tmp_path):
    score(write_project(tmp_path, ".bmp"))
    as_first_release(tmp_path)
    assert score(tmp_path) == "done"
    edit_image(tmp_path)
    assert score(tmp_path) == "refused"


@pytest.mark.parametrize(("ending", "outcome"), [(".bmp", "refused"), (".tif", "refused"), (".png", "done")])
def test_newer_images_outdate_a_result_of_the_first_release_unless_their_size_vouches(score, tmp_path, ending, outcome):
    score(write_project(tmp_path, ending))
    as_first_release(tmp_path)
    touch_later(tmp_path, "data/image/1.*")
    assert [score(tmp_path), score(tmp_path)] == [outcome, outcome]


@pytest.mark.parametrize("role", ["image", "labels"])
def test_examples_in_memory_count_by_content(role):
    edited = examples()
    edited[1][role][5, 5] ^= 1
    first, again, other = (split_fingerprint(open_split(each)) for each in (examples(), examples(), edited))
    assert first == again != other
