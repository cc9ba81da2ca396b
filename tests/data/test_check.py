import os
import re
import shutil
import subprocess
import sys
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from data.builders import OWN, SIZE, describe, foggy_cityscapes, own, save
from PIL import Image

from segdepth.core.errors import SegdepthError
from segdepth.data.check import full_check, open_split
from segdepth.data.layouts import open_dataset

RAMP = np.linspace(0, 1, 60).reshape(SIZE)


@pytest.fixture(autouse=True)
def _own_temporary_folder(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("temporary")))


def with_depth(root, depth, **keys):
    for id in own(root, depth="depth/{split}/{id}.npy", **{"depth_unit": None} | keys):
        save(root / f"depth/test/{id}.npy", depth)
    return open_dataset(root)


def findings_of(root):
    dataset = open_dataset(root)
    return full_check(dataset, dataset.splits)


def test_the_totals_equal_numpys(tmp_path):
    examples = own(tmp_path, depth_range=[1, 8]).values()
    labels, depth = (
        np.array([example.labels for example in examples]),
        np.array([example.depth for example in examples]),
    )
    summary = findings_of(tmp_path).summaries["test"]
    assert summary.label_counts.tolist() == [(labels == value).sum() for value in (-1, 0, 1, 2)]
    found = (summary.nearest, summary.median_depth, summary.farthest)
    assert found == pytest.approx(np.percentile(depth[depth > 0], [0, 50, 100]), rel=0.002)
    assert summary.valid_depths / summary.depth_pixels == ((depth >= 1) & (depth <= 8)).mean()


@pytest.mark.parametrize(
    ("depth", "keys", "cause"),
    [
        (RAMP * 0.49, {}, r"0\.49 m.*inverse depth"),
        (RAMP, {"depth_range": [0.001, 80]}, "normalised"),
        (RAMP * 9, {"depth_unit": 0.001}, "depth_unit is too small"),
        (RAMP * 9000, {}, "9000 m.*millimetres"),
        (RAMP * 9000, {"depth_range": [0.001, 100]}, "millimetres"),
        (RAMP * 2000 + 500, {"depth_range": [0.001, 100]}, "millimetres"),
        (RAMP * 2000, {"depth_range": [0.001, 100]}, "millimetres"),
        (RAMP + 30, {"depth_range": [1, 10]}, "None is inside"),
    ],
)
def test_depth_that_cannot_be_metres(tmp_path, depth, keys, cause):
    with pytest.raises(SegdepthError, match=cause):
        open_split(with_depth(tmp_path, depth, **keys), "test")
    assert re.search(cause, findings_of(tmp_path).problems[0])


@pytest.mark.parametrize(("scale", "depth_range"), [(0.49, [0, 1]), (9000, [100, 10_000]), (1000, [1, 600])])
def test_close_ups_and_aerial_views_say_so_with_their_range(tmp_path, scale, depth_range):
    with_depth(tmp_path, RAMP * scale, depth_range=depth_range)
    assert findings_of(tmp_path).problems == []


def test_all_problems_come_at_once_and_a_flood_hides_none(tmp_path, cli):
    own(tmp_path / "d", [f"f{n}" for n in range(40)])
    shutil.rmtree(tmp_path / "d/depth")
    save(tmp_path / "d/masks/test/f38.png", np.full(SIZE, 26, np.uint8))
    (tmp_path / "d/rgb/test/f38.png").write_text("<html>")
    save(tmp_path / "d/masks/test/f39.png", np.zeros((2, 2), np.uint8))
    with pytest.raises(SegdepthError, match="and 30 more like these"):
        open_split(open_dataset(tmp_path / "d"))
    result = cli("data", "check", tmp_path / "d", "--out", tmp_path / "out")
    assert result.code == 1
    for expected in ("43 problems", "and 30 more like these", "value 26", "f38.png is damaged", "f39.png has 2×2"):
        assert expected in result.err
    assert len((tmp_path / "out/problems.txt").read_text("utf-8").splitlines()) == 43


def test_a_problem_that_splits_share_is_told_once(tmp_path):
    foggy_cityscapes(tmp_path)
    next(tmp_path.glob("camera/val/*/*")).write_text("{")
    assert len(findings_of(tmp_path).problems) == 1


def with_masks(root, usual, rare=None, frames=3, **keys):
    """Every mask has the values `usual`, except the first, which a sample of 16 in 40 frames misses."""
    for index, id in enumerate(own(root, [f"f{n}" for n in range(frames)], depth=None, depth_unit=None, **keys)):
        save(root / f"masks/test/{id}.png", np.resize(np.uint8(rare if rare and not index else usual), SIZE))
    return root


TWO = ["ground", "crack"]


@pytest.mark.parametrize(
    ("classes", "usual", "rare"),
    [
        (TWO, [0, 255], None),
        ([*TWO, "stain"], [0, 255], None),
        (TWO, [0], [0, 255]),
        (TWO, [0, 1], [0, 255]),
    ],
)
def test_black_and_white_masks_are_refused_until_a_key_settles_them(tmp_path, classes, usual, rare):
    with pytest.raises(SegdepthError, match=r"black and white.*mapping = .*void = \[255\]"):
        open_split(with_masks(tmp_path, usual, rare, 40, classes=classes))
    assert "black and white" in findings_of(tmp_path).problems[0]
    describe(tmp_path, **OWN | {"classes": classes, "void": [255], "depth": None, "depth_unit": None})
    assert open_split(tmp_path)[0].labels.unique().tolist() == [-1, 0]


@pytest.mark.parametrize("command", [["data", "check"], ["evaluate", "--data"], ["score", "predictions", "--data"]])
def test_every_command_passes_the_check(tmp_path, cli, command):
    result = cli(*command, with_masks(tmp_path / "d", [0, 255], classes=TWO), "--out", tmp_path / "out")
    assert result.code == 1 and "black and white" in result.err


def test_a_single_class_is_refused_whatever_void_is(tmp_path):
    with pytest.raises(SegdepthError, match=r'classes = \["background", "crack"\].*mapping'):
        open_split(with_masks(tmp_path, [0, 255], classes=["crack"], void=[255]))


def test_the_suggested_mapping_works_when_pasted(tmp_path):
    with pytest.raises(SegdepthError) as error:
        open_split(with_masks(tmp_path, [0, 255], classes=TWO))
    with_masks(tmp_path, [0, 255], classes=TWO, extra=re.search(r"mapping = \{.*?\}", str(error.value))[0])
    assert open_split(tmp_path)[0].labels.unique().tolist() == [0, 1]


def test_a_rare_object_with_a_void_border_is_no_black_and_white_mask(tmp_path, caplog):
    open_split(with_masks(tmp_path, [0, 255], [0, 1, 255], 40, classes=TWO))
    assert not caplog.messages


def test_an_object_on_a_transparent_ground_is_refused_until_the_ground_has_a_class(tmp_path):
    def build(**keys):
        for id in own(tmp_path, classes=TWO, **keys):
            save(tmp_path / f"masks/test/{id}.png", np.resize(np.uint8([[1, 255], [0, 0]]), (*SIZE, 2)))
        return tmp_path

    with pytest.raises(SegdepthError, match='transparent = "ground"'):
        open_split(build())
    assert open_split(build(transparent="ground"))[0].labels[0, :2].tolist() == [1, 0]


def test_labels_that_may_count_from_1_need_first_label_or_the_first_class_somewhere(tmp_path, caplog):
    with pytest.raises(SegdepthError, match="first_label = 1"):
        open_split(with_masks(tmp_path, [1, 2]))
    open_split(with_masks(tmp_path, [1, 2], first_label=0))
    own(tmp_path, split="train")
    open_split(with_masks(tmp_path, [1, 2]))
    assert caplog.messages == ["No pixel of the split test has the class floor."] * 2


@pytest.mark.parametrize(("unit", "depth_range", "cause"), [(0.01, [0, 30], "large"), (0.0002, [1.5, 10], "small")])
def test_depth_mostly_outside_its_range_is_refused_unless_accepted(tmp_path, unit, depth_range, cause):
    own(tmp_path, depth_unit=unit, depth_range=depth_range)
    with pytest.raises(SegdepthError, match=f"depth_unit is probably too {cause}.*depth_outside_range"):
        open_split(tmp_path)
    own(tmp_path, depth_unit=unit, depth_range=depth_range, accept=["depth_outside_range"])
    assert len(open_split(tmp_path)) == 3


def test_a_misleading_sample_of_depth_is_not_held_against_the_split(tmp_path):
    ids = list(own(tmp_path, [f"f{n}" for n in range(48)], depth_range=[0, 10]))
    for id in ids[1::3]:  # the frames that are read first
        save(tmp_path / f"depth/test/{id}.png", np.full(SIZE, 20_000, np.uint16))
    assert len(open_split(tmp_path)) == 48


def test_an_image_in_train_and_test_is_refused_unless_accepted(tmp_path):
    own(tmp_path)
    own(tmp_path, split="train")
    shutil.copy(tmp_path / "rgb/train/f1.png", tmp_path / "rgb/test/f2.png")
    with pytest.raises(SegdepthError, match=r"1 image.* such as f2, are also in train.*shared_images"):
        open_split(tmp_path)
    open_split(tmp_path, "train")
    describe(tmp_path, **OWN, accept="shared_images")
    open_split(tmp_path)
    assert findings_of(tmp_path).problems == []


def test_the_full_check_finds_a_copy_in_another_format(tmp_path):
    own(tmp_path)
    save(tmp_path / "rgb/test/f2.png", own(tmp_path, split="train")["f1"].image, format="BMP")
    assert "such as f2, are also in train" in findings_of(tmp_path).problems[0]


@pytest.mark.parametrize("cause", ["an unused key", "a mask without an image", "an absent class"])
def test_no_problems_found_never_follows_a_warning(tmp_path, cli, cause):
    own(tmp_path)
    assert "No problems found" in cli("data", "check", tmp_path).out
    if cause == "an unused key":
        own(tmp_path, depth=None)
    elif cause == "an absent class":
        own(tmp_path, classes=[*OWN["classes"], "door"])
    else:
        (tmp_path / "rgb/test/f1.png").unlink()
    result = cli("data", "check", tmp_path)
    assert result.code == 0 and "No problems found" not in result.out and "read the warnings" in result.out


def test_the_full_check_does_not_keep_the_frames(tmp_path):
    def peak(count):
        root = tmp_path / str(count)
        for id in own(root, [str(n) for n in range(count)], depth=None, depth_unit=None):
            save(root / f"rgb/test/{id}.png", np.zeros((200, 200, 3), np.uint8))
            save(root / f"masks/test/{id}.png", np.zeros((200, 200), np.uint8))
        tracemalloc.start()
        try:
            assert findings_of(root).summaries["test"].frames == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(100) < 40 * 120_000  # the bytes of an image; a few are read ahead


def test_the_command_needs_no_out_and_writes_nothing_near_the_data(tmp_path, cli, monkeypatch):
    own(tmp_path, classes=["[bold]floor", "wall", "<b>&"])
    monkeypatch.chdir(tmp_path)
    before = set(tmp_path.rglob("*"))
    result = cli("data", "check", ".")
    assert result.code == 0
    assert re.search(r"test +3 +3 +3 +10×6", result.out)
    assert re.search(r"\[bold\]floor +\d+\.\d\d%", result.out)
    with Image.open(Path(re.search("Contact sheet: (.*)", result.out)[1])) as sheet:
        assert sheet.format == "PNG"
    assert set(tmp_path.rglob("*")) == before


def test_a_second_check_leaves_no_old_problems(tmp_path, cli):
    own(tmp_path / "d")
    (tmp_path / "d/masks/test/f1.png").unlink()
    assert cli("data", "check", tmp_path / "d", "--out", tmp_path / "out").code == 1
    own(tmp_path / "d")
    assert cli("data", "check", tmp_path / "d", "--out", tmp_path / "out").code == 0
    assert [path.name for path in (tmp_path / "out").glob("[!.]*")] == ["contact-sheet.png"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow no such names")
def test_names_from_a_zip_that_is_not_utf_8(tmp_path, cli):
    own(tmp_path / "d", ["a"])
    for path in list(tmp_path.rglob("a.png")):
        path.rename(path.with_name(os.fsdecode(b"caf\xe9.png")))
    assert open_dataset(tmp_path / "d").split()[0].id == "caf%E9"
    next(tmp_path.glob("d/masks/test/*")).write_text("")
    sys.stderr.reconfigure(errors="backslashreplace")  # as a real one is
    assert cli("data", "check", tmp_path / "d", "--out", tmp_path / "out").code == 1
    assert "masks/test/caf" in (tmp_path / "out/problems.txt").read_text("utf-8")


def test_one_split_can_be_checked(tmp_path, cli):
    own(tmp_path)
    own(tmp_path, split="train")
    (tmp_path / "masks/train/f1.png").unlink()
    assert [cli("data", "check", tmp_path, "--split", name).code for name in ("test", "train", "val")] == [0, 1, 1]


def test_help_does_not_import_torch():
    subprocess.run(
        [sys.executable, "-c", "import sys, segdepth.cli.data; sys.exit('torch' in sys.modules)"], check=True
    )
