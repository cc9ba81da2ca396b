"""Finding and pairing a user's own files."""

import logging
import shutil
import tomllib
import unicodedata

import numpy as np
import pytest
from data.builders import OWN, assert_holds, describe, own, own_mapped_list_and_npy, save, truth
from hypothesis import given
from hypothesis import strategies as st

from segdepth.core.errors import SegdepthError
from segdepth.data.layouts import open_dataset
from segdepth.data.splits import divide


def images(root, *names, extra="", **keys):
    for name in names:
        save(root / name, truth([*name.encode()]).image, format="PNG")
    return describe(root, extra, **keys)


def test_defaults(tmp_path):
    own(tmp_path / "lab")
    own(tmp_path / "lab", split="train")
    dataset = open_dataset(tmp_path / "lab")
    assert (dataset.splits, dataset.default_split) == (("train", "test"), "test")
    assert (dataset.domain.name, dataset.domain.depth_range) == ("lab", (0, np.inf))


@pytest.mark.parametrize(
    ("dropped", "idle"),
    [
        (("labels", "classes", "void"), None),
        (("labels", "classes"), "void"),
        (("labels",), "classes, void"),
        (("depth", "depth_unit"), None),
        (("depth",), "depth_unit"),
    ],
)
def test_each_truth_can_be_left_out(tmp_path, caplog, dropped, idle):
    examples = own(tmp_path, **{"void": [255]} | dict.fromkeys(dropped))
    for example in examples.values():
        setattr(example, dropped[0], None)
    split = open_dataset(tmp_path).split()
    assert_holds(split, examples)
    assert (split.domain.classes == (), split.domain.depth_range is None) == ("labels" in dropped, "depth" in dropped)
    assert [message.rpartition(": ")[2] for message in caplog.messages] == [f"{idle}."] * bool(idle)


@pytest.mark.parametrize("folder", ["masks", "depth"])
def test_another_size_names_both_files(tmp_path, folder):
    own(tmp_path)
    path = save(tmp_path / folder / "test/f2.png", np.ones((3, 5), np.uint16))
    with pytest.raises(SegdepthError) as error:
        open_dataset(tmp_path).split()[1]
    assert f"{path} has 5×3 pixels, but its image {tmp_path / 'rgb/test/f2.png'} has 10×6" in str(error.value)


@pytest.mark.parametrize("folder", ["masks", "depth"])
def test_files_are_never_paired_by_order(tmp_path, folder, caplog):
    own(tmp_path)
    (tmp_path / folder / "test/f2.png").rename(tmp_path / folder / "test/f3.png")
    with pytest.raises(SegdepthError, match=rf"{folder}/test/f2\.png is missing.*rgb/test/f2\.png.*optional"):
        open_dataset(tmp_path).split()[1]
    assert "f3.png" in caplog.text


def test_frames_may_have_one_truth_but_not_none(tmp_path):
    examples = own(tmp_path, optional=["labels", "depth"])
    for name in ("masks/test/f1", "depth/test/f2", "masks/test/f10", "depth/test/f10"):
        (tmp_path / f"{name}.png").unlink()
    examples["f1"].labels = examples["f2"].depth = None
    del examples["f10"]
    split = open_dataset(tmp_path).split()
    assert_holds(split[:2], examples)
    with pytest.raises(SegdepthError, match=r"f10\.png is missing"):
        split[2]


def test_truth_may_lie_in_one_folder_for_all_splits(tmp_path):
    examples = own(tmp_path, labels="all/{id}.png")
    (tmp_path / "masks/test").rename(tmp_path / "all")
    assert_holds(open_dataset(tmp_path).split(), examples)


@pytest.mark.parametrize(
    ("pattern", "names", "ids"),
    [
        ("{split}/{id}.jpg", ["test/a.JPG", "test/b.v2.jpg", "test/c.png"], ("a", "b.v2")),
        ("{split}/{id}.*", ["test/a.JPG", "test/b.webp", "test/c.txt"], ("a", "b")),
        ("{split}/{id}.png", ["test/x/1.png", "test/y/1.png"], ("x/1", "y/1")),
        ("{split}/*/{id}_rgb.png", ["test/x/1_rgb.png", "test/y/2_rgb.png"], ("1", "2")),
        ("{split}/{id}/{id}.png", ["test/a/a.png", "test/a/b.png"], ("a",)),
        ("[a]/{split}_{id} (1).png", ["[a]/test_b_c (1).png", "a/test_d (1).png"], ("b_c",)),
        (".\\{split}\\\\{id}.png", [unicodedata.normalize("NFD", "test/é.png")], ("é",)),
    ],
)
def test_patterns(tmp_path, pattern, names, ids):
    split = open_dataset(images(tmp_path, *names, images=pattern)).split()
    assert tuple(example.id for example in split) == ids


def test_image_names_are_the_files_own(tmp_path):
    root = images(tmp_path, "test/x/a.1_rgb.png", images="{split}/{id}_rgb.png")
    assert open_dataset(root).split().image_names == ("a.1_rgb",)


def test_two_files_for_one_frame_are_refused(tmp_path):
    with pytest.raises(SegdepthError, match=r"a\.jpg and .*a\.png are both"):
        open_dataset(images(tmp_path, "a.jpg", "a.png", images="{id}.*"))


def test_a_pattern_without_matches_shows_what_is_there(tmp_path):
    with pytest.raises(SegdepthError, match=r"rgb holds files such as a\.png"):
        open_dataset(images(tmp_path, "rgb/a.png", images="rgb/{id}.jpg"))


@pytest.mark.parametrize("prefix", ["../read only/", "~/read only/", "{absolute}/read only/"])
def test_the_description_may_lie_elsewhere_under_any_name(tmp_path, monkeypatch, prefix):
    monkeypatch.setenv("HOME", str(tmp_path))
    examples = own(tmp_path / "read only")
    patterns = {key: prefix.format(absolute=tmp_path) + OWN[key] for key in ("images", "labels", "depth")}
    path = (describe(tmp_path / "mine", **OWN | patterns) / "dataset.toml").rename(tmp_path / "mine/other.toml")
    assert_holds(open_dataset(path).split(), examples)


def test_a_description_saved_on_windows(tmp_path):
    examples = own(tmp_path, name="Küche")
    text = (tmp_path / "dataset.toml").read_text("utf-8").replace("/", "\\").replace('"', "'")
    (tmp_path / "dataset.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert_holds(open_dataset(tmp_path).split(), examples)
    assert open_dataset(tmp_path).domain.name == "Küche"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffhall\\2\r\nhall\\10\r\n\r\nyard\\2",
        "# the test frames\r hall/2.png \r./hall/10.png\ryard/2.png\ryard/2\r",
        '"C:\\My data\\hall\\2.png"\n/data/hall/10.png\n"yard/2",day\n,,\n',
        "hall/2.png hall/2_mask.png\nhall/10.png\thall/10_mask.png\nyard/2;night\n",
    ],
)
def test_list_files_as_people_save_them(tmp_path, text):
    examples = own_mapped_list_and_npy(tmp_path)
    (tmp_path / "test.txt").write_bytes(text.encode())
    assert_holds(open_dataset(tmp_path).split(), examples)


@pytest.mark.parametrize(
    ("text", "message"),
    [("hall/2\nhall/3\nhall/2 b", r"test\.txt names 2 .*line 2: 'hall/3'; line 3"), ("\n", "has no frames")],
)
def test_a_wrong_list_is_refused(tmp_path, text, message):
    own_mapped_list_and_npy(tmp_path)
    (tmp_path / "test.txt").write_text(text)
    with pytest.raises(SegdepthError, match=message):
        open_dataset(tmp_path).split()


def test_splits_are_made_where_there_are_none_and_the_user_is_told(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    dataset = open_dataset(images(tmp_path, *(f"{n}.png" for n in range(1, 11)), images="{id}.png"))
    assert (len(dataset.split("train")), dataset.split().ids) == (8, ("9", "10"))
    assert "8 frames are train and 2 are test" in caplog.text
    assert len(open_dataset(describe(tmp_path, "splits = { test = 1 }", images="{id}.png")).split()) == 10


def test_made_splits_never_move():
    parts = divide([str(n) for n in range(400)], {"test": 0.1, "val": 0.1, "train": 0.8})
    assert parts["test"] == [str(n) for n in (*range(160, 180), *range(360, 380))]


@given(st.integers(1, 3000), st.lists(st.integers(1, 100), min_size=1, max_size=4))
def test_made_splits_share_out_every_frame_in_few_runs(total, weights):
    shares = {f"s{index}": weight / sum(weights) for index, weight in enumerate(weights)}
    ids = [str(n) for n in range(total)]
    parts = divide(ids, shares)
    assert parts == divide(ids[::-1], dict(reversed(shares.items())))
    assert sorted(int(id) for part in parts.values() for id in part) == list(range(total))
    for name, part in parts.items():
        assert abs(len(part) - total * shares[name]) <= len(shares)
        assert part or total < len(shares)
        assert (np.diff([int(id) for id in part]) != 1).sum() < 10


@pytest.mark.parametrize(
    ("keys", "extra", "message"),
    [
        ({"images": None}, "", "images is missing"),
        ({"colors": []}, "", r"colors is no setting \(did you mean colours"),
        ({"images": "rgb/*.png"}, "", r"images = 'rgb/\*.png': it needs \{id\}"),
        ({"images": "{city}/{id}.png"}, "", r"\{city\} means nothing"),
        ({"images": "**/{id}.png"}, "", "too many wildcards"),
        ({"images": "rgb\test/{id}.png"}, "", "single quotes"),
        ({"images": "rgb/{id}.png"}, "", r"needs \{split\}"),
        ({"labels": OWN["images"]}, "", "different files"),
        ({"classes": None}, "", "labels is set, but classes is not"),
        ({"classes": ["a", "a"]}, "", "'a' twice"),
        ({"classes": [str(n) for n in range(256)]}, "", "256 classes, void cannot default"),
        ({"classes": [str(n) for n in range(255)], "first_label": 1}, "", "void cannot default"),
        ({"classes": [str(n) for n in range(5000)], "void": []}, "", "the limit is 4096"),
        ({"void": [0]}, "", "void has 0, which is also the class 'floor'.*first_label"),
        ({"void": [70000]}, "", "70000"),
        ({"first_label": True}, "", "first_label = True"),
        ({"colours": ["#ff0000"]}, "", "1 entries for 3 classes"),
        ({"colours": ["red", [0, 0, 256], [-1, 0, 0]]}, "", "'red'.*256.*-1"),
        ({"depth_unit": "mm"}, "", "depth_unit = 'mm'"),
        ({"depth_unit": 0}, "", "depth_unit = 0"),
        ({"depth_range": [10, 1]}, "", r"depth_range = \[10, 1\]"),
        ({"depth_range": [0, 10**400]}, "", "depth_range"),
        ({}, "depth_range = [nan, 1]", "depth_range"),
        ({}, 'mapping = { 1 = "roof" }', "'roof', which is not in classes"),
        ({}, 'mapping = { floor = "1" }', "'floor'.*whole number"),
        ({"first_label": 1}, 'mapping = { 1 = "wall" }', "replaces first_label"),
        ({}, "splits = { test = 1 }", "both say how to split"),
        (dict.fromkeys(OWN) | {"images": "{id}.png"}, "splits = { train = 0.5, test = 0.2 }", "add up to 1"),
        (dict.fromkeys(OWN) | {"images": "{id}.png"}, "splits = { train = 80, test = 20 }", "splits.train = 80"),
    ],
)
def test_a_wrong_key_is_named_with_the_file(tmp_path, keys, extra, message):
    with pytest.raises(SegdepthError, match=rf"dataset\.toml: .*{message}"):
        open_dataset(describe(tmp_path, extra, **OWN | keys))


@pytest.mark.parametrize("form", ["{role}/{split}/a{suffix}.png", "data/{split}/{role}/a{suffix}.png"])
def test_an_unknown_folder_gets_a_description_that_works(tmp_path, form):
    examples = own(tmp_path / "source", ["a"])
    for folder, role, suffix in [("rgb", "JPEGImages", ""), ("masks", "annotations", "_m"), ("depth", "depth_img", "")]:
        for split in ("train", "test"):
            target = tmp_path / "mine" / form.format(role=role, split=split, suffix=suffix)
            target.parent.mkdir(parents=True)
            shutil.copy(tmp_path / "source" / folder / "test/a.png", target)
    with pytest.raises(SegdepthError, match=r"has no dataset\.toml") as error:
        open_dataset(tmp_path / "mine")
    proposed = tomllib.loads(str(error.value).split("\n\n")[1])
    describe(tmp_path / "mine", **proposed | {"classes": OWN["classes"], "depth_unit": 0.001})
    assert_holds(open_dataset(tmp_path / "mine").split(), examples)


def test_a_near_miss_points_to_the_dataset(tmp_path):
    own(tmp_path / "lab")
    for wrong in (tmp_path, tmp_path / "lab/rgb/test"):
        with pytest.raises(SegdepthError, match=r"Did you mean .*lab\?"):
            open_dataset(wrong)
    (tmp_path / "lab/dataset.toml").rename(tmp_path / "lab/dataset.toml.txt")
    for wrong, message in [("lab", "one ending too many"), ("no", "does not exist"), ("lab/rgb/test/f1.png", "a file")]:
        with pytest.raises(SegdepthError, match=message):
            open_dataset(tmp_path / wrong)


@pytest.mark.parametrize("keys", [{"images": "{id}.png"}, {"layout": "nyuv2"}])
def test_a_newer_format_is_refused_before_its_keys_are_judged(tmp_path, keys):
    own(tmp_path, format=1)
    assert len(open_dataset(tmp_path).split()) == 3
    with pytest.raises(SegdepthError, match=r"dataset\.toml has format 2.*Upgrade"):
        open_dataset(describe(tmp_path, format=2, later=True, **keys))


def listed(root, text):
    images(root, "rgb/1.png", "rgb/2.png", "rgb/x.png", images="rgb/{id}.png", extra='splits = { test = "l/t.txt" }')
    (root / "l").mkdir()
    (root / "l/t.txt").write_text(text.format(root=root))
    return open_dataset(root).split().ids


@pytest.mark.parametrize(
    "text", ["x.png", "rgb/x.png 2", "../rgb/x.png", "{root}/rgb/x.png", "D:\\set\\rgb\\x.png", "rgb/x.png,masks/1.png"]
)
def test_a_path_in_a_list_may_start_anywhere_above_its_image(tmp_path, text):
    assert listed(tmp_path, text) == ("x",)


@pytest.mark.parametrize(
    "text",
    ["1,2,x", "1\t2", '"1";"x"', "rgb/1.png rgb/2.png", "1.png,2.png", "/d/rgb/1.png /d/rgb/2.png", "1, rgb/x.png"],
)
def test_several_frames_in_one_row_are_refused(tmp_path, text):
    with pytest.raises(SegdepthError, match=r"Line 1 .* several frames"):
        listed(tmp_path, text)


@pytest.mark.parametrize("text", ["other/x.png", "other/rgb/x.png", "/data/other/x.png", "no.png rgb/x.png", "1 2 x"])
def test_a_path_to_another_file_is_not_taken_for_its_namesake(tmp_path, text):
    with pytest.raises(SegdepthError, match="without an image"):
        listed(tmp_path, text)


def test_copies_stay_in_one_split(tmp_path):
    images(tmp_path, *(f"{n}.png" for n in range(1, 11)), images="{id}.png")
    shutil.copy(tmp_path / "2.png", tmp_path / "9.png")
    dataset = open_dataset(tmp_path)
    assert dataset.split("test").ids == ("10",) and len(dataset.split("train")) == 9


@pytest.mark.parametrize(("ending", "remedy"), [(".heic", r"End that pattern with \.\*"), (".mov", "a video")])
def test_a_frame_is_not_skipped_for_its_ending(tmp_path, ending, remedy):
    own(tmp_path)
    (tmp_path / "rgb/test/f1.png").rename(tmp_path / f"rgb/test/f1{ending}")
    with pytest.raises(SegdepthError, match=f"f1{ending} has ground truth.*{remedy}"):
        open_dataset(tmp_path)
    assert len(open_dataset(describe(tmp_path, **OWN, accept="skipped_images")).split()) == 2


def test_media_without_truth_are_named_in_a_warning(tmp_path, caplog):
    own(tmp_path)
    (tmp_path / "rgb/test/walk.mp4").touch()
    (tmp_path / "rgb/test/f1.mov").touch()  # the video of a live photo
    assert len(open_dataset(tmp_path).split()) == 3
    assert "1 file(s)" in caplog.text and "walk.mp4" in caplog.text


def test_any_ending_leaves_a_file_to_the_pattern_that_names_its_ending(tmp_path):
    save(tmp_path / "test/a.pfm", truth(0).depth)
    images(tmp_path, "test/a.png", images="{split}/{id}.*", depth="{split}/{id}.pfm")
    assert open_dataset(tmp_path).split()[0].depth.max() > 1


def test_the_bits_of_a_camera_are_a_key(tmp_path):
    grey = truth(0).image[..., 0]
    save(tmp_path / "test/a.png", grey.astype(np.uint16) << 4)
    with pytest.raises(SegdepthError, match=r"dataset\.toml, as in bits = 12"):
        open_dataset(describe(tmp_path, images="{split}/{id}.png")).split()[0]
    split = open_dataset(describe(tmp_path, images="{split}/{id}.png", bits=12)).split()
    np.testing.assert_array_equal(split[0].image[..., 1], grey)
