"""RGB-D as it is recorded, the dataset.toml that is proposed for a folder, and groups of frames."""

import tomllib

import numpy as np
import pytest
from data.builders import describe, millimetres, own, save, truth

from segdepth import SegdepthError
from segdepth.core.domain import Domain
from segdepth.data.check import open_split
from segdepth.data.dataset import ExampleFiles, MapFile
from segdepth.data.description import JoinKeys
from segdepth.data.images import read_image
from segdepth.data.layouts import open_dataset
from segdepth.data.layouts.joined import open_frames

FLAT = {"images": "{id}-color.png", "depth": "{id}-depth.png", "extra": "splits = { test = 1 }"}


def flat_frame(root, stored):
    save(root / "x-color.png", truth(0).image)
    save(root / "x-depth.png", stored.astype(np.uint16))


@pytest.mark.parametrize("unit", [None, 0.001, 0.0001])
def test_rotated_bits_are_refused_until_the_encoding_is_named(tmp_path, unit):
    depth = truth(1).depth
    flat_frame(tmp_path, millimetres(depth).astype(int) * 8 % 65536 + millimetres(depth) // 8192)
    with pytest.raises(SegdepthError, match='depth_encoding = "sunrgbd"'):
        open_split(describe(tmp_path, **FLAT, depth_unit=unit))
    split = open_split(describe(tmp_path, **FLAT, depth_encoding="sunrgbd"))
    assert depth.max() > 8.192
    np.testing.assert_allclose(split[0].depth, depth, rtol=1e-6)


@pytest.mark.parametrize(("step", "encoding"), [(1, None), (4, None), (10, None), (16, None), (8, "plain")])
def test_coarse_millimetres_are_not_taken_for_rotated_bits(tmp_path, step, encoding):
    stored = millimetres(truth(1).depth) // step * step
    flat_frame(tmp_path, stored)
    split = open_split(describe(tmp_path, **FLAT, depth_unit=0.001, depth_encoding=encoding))
    np.testing.assert_allclose(split[0].depth, stored / 1000, rtol=1e-6)


def test_a_real_sunrgbd_frame(tmp_path, real_data):
    keys = {
        role: f"{real_data}/exports/sunrgbd/{{id}}_{name}.*" for role, name in (("images", "color"), ("depth", "depth"))
    }
    with pytest.raises(SegdepthError, match="SUN RGB-D"):
        open_split(describe(tmp_path, **keys, depth_unit=0.001), "train")
    depth = open_split(describe(tmp_path, **keys, depth_encoding="sunrgbd"), "train")[0].depth
    assert depth[depth > 0].median() == pytest.approx(2.7, abs=0.05)


def tum(root, image_times, depth_times, header="# file: 'rgbd_dataset_freiburg2_desk.bag'"):
    """The depth maps hold 2 m, 3 m and so on."""
    for folder, times in (("rgb", image_times), ("depth", depth_times)):
        names = [f"{1305031102 + time:.6f}" for time in times]
        for index, name in enumerate(names):
            depth = np.full((6, 8), 5000 * (index + 2), np.uint16)
            save(root / folder / f"{name}.png", truth(index).image[:, :8] if folder == "rgb" else depth)
        (root / f"{folder}.txt").write_text("\n".join([header, *(f"{name} {folder}/{name}.png" for name in names)]))
    return root


def test_tum_pairs_frames_by_time_and_uses_no_depth_map_twice(tmp_path, caplog):
    dataset = open_dataset(tum(tmp_path, [0.0, 0.1, 0.115, 0.2, 0.3], [-0.1, 0.012, 0.11, 0.25, 0.29]))
    examples = [example for name in dataset.splits for example in open_split(dataset, name)]
    assert {example.id[10:]: example.depth.max() for example in examples} == {".000000": 3, ".115000": 4, ".300000": 6}
    assert "2 image(s)" in caplog.text
    assert examples[0].camera.fx == pytest.approx(520.9 / 80)


def test_tum_takes_options_and_assumes_no_camera_for_other_recordings(tmp_path):
    tum(tmp_path / "walk", [0.0], [0.05], header="# my robot")
    with pytest.raises(SegdepthError, match="max_time_difference"):
        open_dataset(tmp_path / "walk")
    describe(tmp_path, layout="tum", root="walk", max_time_difference=0.1, depth_unit=0.001)
    example = open_dataset(tmp_path).split("train")[0]
    assert (example.depth.max(), example.camera) == (10, None)
    (tmp_path / "walk/rgb.txt").write_text("rgb/1.png")
    with pytest.raises(SegdepthError, match=r"Line 1 of .*rgb\.txt"):
        open_dataset(tmp_path)


def proposal(root):
    with pytest.raises(SegdepthError, match=r"has no dataset\.toml") as error:
        open_dataset(root)
    return str(error.value).partition("\n\n")[2]


@pytest.mark.parametrize(
    ("image", "labels", "depth"),
    [
        ("{id}-color.png", "{id}-label.png", "{id}-depth.png"),
        ("frame-{id}.color.jpg", None, "frame-{id}.depth.png"),
        ("rgb_{id}.png", None, "depth_{id}.png"),
        ("color{id}.png", None, "depth{id}.png"),
        ("{id}.png", "{id}_mask.png", None),
        ("{split}/{id}.jpg", "{split}/{id}_gt.png", None),
        ("{split}/images/{id}.JPG", "{split}/masks/{id}.png", "{split}/depth_images/{id}.png"),
        ("data/img/{split}/img_{id}.png", "data/ann/{split}/m_{id}.png", None),
        ("scene{id}/image/a.jpg", None, "scene{id}/depth/b.png"),
        ("run{id}/{id}-color.png", None, "run{id}/{id}-depth.png"),
    ],
)
def test_the_proposed_description_opens_the_folder_once_the_unit_is_added(tmp_path, image, labels, depth):
    for id in range(6):
        frame, place = truth(id), {"id": f"{id:03}", "split": "valid" if id % 3 == 0 else "train"}
        for name, values in (
            (image, frame.image),
            (labels, frame.labels.astype(np.uint8)),
            (depth, millimetres(frame.depth)),
        ):
            if name:
                save(tmp_path / name.format(**place), values)
    text = proposal(tmp_path)
    assert not tomllib.loads(text).keys() & {"depth_unit", "void", "first_label"}
    (tmp_path / "dataset.toml").write_text(text + ("\ndepth_unit = 0.001" if depth else ""))
    dataset = open_dataset(tmp_path)
    examples = [example for name in dataset.splits for example in open_split(dataset, name)]
    assert len(examples) == 6
    assert ("valid" in dataset.splits) == ("{split}" in image)
    assert {(each.labels is None, each.depth is None) for each in examples} == {(labels is None, depth is None)}


def test_nothing_is_proposed_that_matches_no_file(tmp_path):
    assert not proposal(tmp_path)
    save(tmp_path / "rgb/1.5.png", truth(0).image)
    save(tmp_path / "depth/1.7.png", millimetres(truth(0).depth))
    save(tmp_path / "rgb/1.8.png", truth(1).image)
    assert tomllib.loads(proposal(tmp_path)) == {"images": "rgb/{id}.png"}
    assert "could not be paired" in proposal(tmp_path)


@pytest.mark.parametrize("stored", ["val", "valid", "validation"])
def test_the_names_of_the_validation_split_are_one(tmp_path, stored):
    own(tmp_path, split=stored)
    assert {open_split(tmp_path, name).name for name in ("val", "valid", "validation")} == {stored}


IDS = [f"walk_{walk}_{frame}" for walk in range(5) for frame in range(walk + 2)]


@pytest.mark.parametrize(("rule", "count"), [("{group}_*", 5), (3, 7)])
def test_shares_keep_each_group_in_one_split(tmp_path, rule, count):
    for seed, id in enumerate(IDS):
        save(tmp_path / f"{id}.png", truth(seed).image)
    dataset = open_dataset(describe(tmp_path, "splits = { train = 0.6, test = 0.4 }", images="{id}.png", groups=rule))
    train, test = dataset.split("train"), dataset.split("test")
    assert sorted(train.ids + test.ids) == IDS
    assert not set(train.groups) & set(test.groups)
    assert len(set(train.groups + test.groups)) == count
    assert train.subset([1, 0, 2]).groups == (train.groups[1], train.groups[0], train.groups[2])


@pytest.mark.parametrize(("rule", "message"), [("{group}-*", "does not match"), (0, "give a number"), (99, "too few")])
def test_groups_that_cannot_work_are_refused(tmp_path, rule, message):
    for seed, id in enumerate(IDS[:3]):
        save(tmp_path / f"{id}.png", truth(seed).image)
    with pytest.raises(SegdepthError, match=message):
        open_dataset(describe(tmp_path, images="{id}.png", groups=rule))


def test_examples_in_memory_may_name_groups():
    items = [{"image": truth(seed).image} for seed in range(3)]
    assert open_split(items).groups is None
    assert open_split([item | {"group": index // 2} for index, item in enumerate(items)]).groups == ("0", "0", "1")


def test_versions_of_a_photograph_stay_together_and_share_no_depth_map(tmp_path):
    frames = []
    for seed, id in enumerate(["a.1", "b.1", "c.1", "c.2", "c.3"]):
        image = MapFile(save(tmp_path / f"{id}.png", truth(seed).image), read_image)
        save(tmp_path / f"depth/{id[0]}.png", millimetres(truth(seed).depth))
        frames.append(ExampleFiles(id, image, original=id[0]))
    keys = JoinKeys(depth="depth/{id}.png", depth_unit=0.001)
    dataset = open_frames(tmp_path, Domain("export", (), (), None), {"": frames}, keys)
    assert dataset.split("test").groups == ("c", "c", "c")
    np.testing.assert_allclose(dataset.split("train")[1].depth, truth(1).depth, rtol=1e-6)
    with pytest.raises(SegdepthError, match=r"c\.1\.png is missing"):
        dataset.split("test")[0]


def test_blank_images_in_two_splits_are_no_leak(tmp_path, cli):
    for split in ("train", "test"):
        own(tmp_path / "data", split=split)
        save(tmp_path / f"data/rgb/{split}/f1.png", np.full((6, 10, 3), 128, np.uint8))
    assert len(open_split(tmp_path / "data")) == 3
    assert cli("data", "check", tmp_path / "data", "--out", tmp_path / "out").code == 0
