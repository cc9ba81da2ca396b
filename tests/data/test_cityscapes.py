import shutil

import numpy as np
import pytest
from data import builders
from data.builders import RAIN, assert_holds, cityscapes, cityscapes_frame, describe, save, weather

from segdepth.core.errors import SegdepthError
from segdepth.core.example import valid_depth
from segdepth.data.check import open_split
from segdepth.data.layouts import open_dataset

FRAME = "lindau_000003_000019"
STEM = f"val/lindau/{FRAME}"


def test_disparity_becomes_depth_by_each_frames_camera(tmp_path):
    cityscapes(tmp_path)
    for path in tmp_path.glob("disparity/val/*/*"):
        save(path, np.resize(np.array([0, 1, 2, 12801], np.uint16), builders.SIZE))
    split = open_dataset(tmp_path).split()
    assert (split.name, split.domain.depth_range) == ("val", (0.001, 100))
    for example, expected in zip(split, (0.209313 * 2262.52 / 50, 0.222126 * 2268.36 / 50), strict=True):
        assert valid_depth(example.depth[0, :4], split.domain.depth_range).tolist() == [False, False, False, True]
        assert example.depth[0, :4].tolist() == pytest.approx([0, 0, expected * 12800, expected])


def test_every_label_id_has_its_train_id(tmp_path):
    cityscapes(tmp_path)
    save(tmp_path / f"gtFine/{STEM}_gtFine_labelIds.png", np.resize(np.arange(34, dtype=np.uint8), builders.SIZE))
    split = open_dataset(tmp_path).split()
    expected = [-1] * 7 + [0, 1, -1, -1, 2, 3, 4, -1, -1, -1, 5, -1, *range(6, 16), -1, -1, 16, 17, 18]
    assert split[0].labels.flatten()[:34].tolist() == expected
    assert (split.domain.classes[13], split.domain.colours[13]) == ("car", (0, 0, 142))
    assert split.image_names[0] == f"{FRAME}_leftImg8bit"


def test_train_ids_are_not_mapped_again(tmp_path):
    cityscapes(tmp_path)
    save(tmp_path / f"gtFine/{STEM}_gtFine_labelIds.png", np.resize(np.array([0, 13, 255], np.uint8), builders.SIZE))
    with pytest.raises(SegdepthError, match=r"labelIds\.png holds the value 255.*train ids"):
        open_dataset(tmp_path).split()[0]


def test_test_has_depth_but_no_labels(tmp_path):
    example = cityscapes_frame(tmp_path, "berlin_000000_000019", "test")
    example.labels = None
    assert_holds(open_dataset(tmp_path).split("test"), {"berlin_000000_000019": example})


@pytest.mark.parametrize("package", ["leftImg8bit", "gtFine", "camera"])
def test_a_missing_package_is_named_by_its_zip(tmp_path, package):
    cityscapes(tmp_path)
    shutil.rmtree(tmp_path / package)
    with pytest.raises(SegdepthError, match=rf"Get {package}_trainvaltest\.zip"):
        open_dataset(tmp_path)


def test_zips_must_be_unzipped(tmp_path):
    (tmp_path / "gtFine_trainvaltest.zip").touch()
    with pytest.raises(SegdepthError, match="unzip it there"):
        open_dataset(tmp_path)


def test_a_missing_camera_file_is_found_before_training(tmp_path):
    cityscapes(tmp_path)
    (tmp_path / f"camera/{STEM}_camera.json").unlink()
    with pytest.raises(SegdepthError, match=rf"{FRAME}_camera\.json is missing.*camera_trainvaltest\.zip"):
        open_split(open_dataset(tmp_path), "val")


def test_segmentation_needs_no_disparity(tmp_path, caplog):
    examples = cityscapes(tmp_path)
    for package in ("disparity", "camera"):
        shutil.rmtree(tmp_path / package)
    for example in examples.values():
        example.depth = None
    split = open_dataset(tmp_path).split()
    assert_holds(split, examples)
    assert split.domain.depth_range is None
    assert "disparity_trainvaltest.zip and camera_trainvaltest.zip" in caplog.text


def test_each_zip_may_have_its_own_folder(tmp_path):
    examples = cityscapes(tmp_path)
    for package in list(tmp_path.iterdir()):
        (tmp_path / f"{package.name}_trainvaltest").mkdir()
        package.rename(tmp_path / f"{package.name}_trainvaltest" / package.name)
    assert_holds(open_dataset(tmp_path).split(), examples)


def test_a_camera_folder_alone_is_not_cityscapes(tmp_path):
    save(tmp_path / "camera/train/a.png", builders.truth(0).image)
    with pytest.raises(SegdepthError, match=r"has no dataset\.toml"):
        open_dataset(tmp_path)


@pytest.mark.parametrize("fx", ["0", "-1", "NaN", "1e999", '"2262"', "true", "null", "[1]"])
def test_a_wrong_camera_value_is_named(tmp_path, fx):
    cityscapes(tmp_path)
    (tmp_path / f"camera/{STEM}_camera.json").write_text(
        f'{{"extrinsic": {{"baseline": 1}}, "intrinsic": {{"fx": {fx}}}}}'
    )
    with pytest.raises(SegdepthError, match=r"camera\.json: intrinsic\.fx is"):
        open_dataset(tmp_path).split()[0]


def test_weather_adds_splits(tmp_path):
    builders.foggy_cityscapes(tmp_path)
    builders.rain_cityscapes(tmp_path)
    fog, rain = [f"val-fog-{beta}" for beta in (0.005, 0.01, 0.02)], [f"val-rain-{n}" for n in (1, 2, 3, "clear")]
    assert open_dataset(tmp_path).splits == ("train", "val", *fog, *rain)


def test_the_baseline_of_rain_is_its_own_frames_once(tmp_path):
    builders.rain_cityscapes(tmp_path)
    assert_holds(open_dataset(tmp_path).split("val-rain-clear"), {FRAME: cityscapes(tmp_path)[FRAME]})


def test_rain_under_its_authors_names(tmp_path):
    id = f"{FRAME}_rain_{RAIN[3]}_pattern_7"
    example = weather(tmp_path, id, cityscapes(tmp_path)[FRAME], split="test")
    assert_holds(open_dataset(tmp_path).split("val-rain-3"), {id: example})


def test_unknown_names_are_reported(tmp_path, caplog):
    weather(tmp_path, f"{FRAME}_rain_alpha_0.5_beta_0.5_dropsize_1_pattern_1", cityscapes(tmp_path)[FRAME])
    assert open_dataset(tmp_path).splits == ("train", "val")
    assert "alpha_0.5" in caplog.text


def test_fog_in_a_folder_of_its_own(tmp_path):
    examples = builders.foggy_cityscapes(tmp_path / "clear")
    (tmp_path / "fog").mkdir()
    (tmp_path / "clear/leftImg8bit_foggy").rename(tmp_path / "fog/leftImg8bit_foggy")
    with pytest.raises(SegdepthError, match=r"gtFine_trainvaltest\.zip.*root"):
        open_dataset(tmp_path / "fog")
    dataset = open_dataset(describe(tmp_path / "fog", layout="cityscapes", root="..\\clear", depth_range=[1, 80]))
    assert_holds(dataset.split("val-fog-0.01"), examples)
    assert dataset.domain.depth_range == (1, 80)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"layout": "kitti"}, "'kitti' is unknown. Use 'cityscapes' or 'nyuv2'"),
        ({"layout": "nyuv2"}, "does not hold the layout 'nyuv2'"),
        ({"layout": "cityscapes", "root": "typo"}, "typo does not hold"),
        ({"layout": "cityscapes", "classes": 13}, "classes is no setting"),
    ],
)
def test_wrong_options(tmp_path, keys, message):
    cityscapes(tmp_path)
    with pytest.raises(SegdepthError, match=rf"dataset\.toml: .*{message}"):
        open_dataset(describe(tmp_path, **keys))
