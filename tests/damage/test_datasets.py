"""dataset.toml, list files, camera files, and pictures, PFM and NPY files as images, labels and depth."""

import tomllib
from functools import partial

import pytest
import torch
from damage import mutations
from data import builders

from segdepth.data.check import full_check
from segdepth.data.layouts import open_dataset

CAMERA = "camera/val/lindau/lindau_000003_000019_camera.json"
FILES = [
    (builders.own, "dataset.toml"),
    (builders.own, "rgb/test/f1.png"),
    (builders.own, "depth/test/f1.png"),
    (builders.own_palette_and_pfm, "masks/test/f1.png"),
    (builders.own_palette_and_pfm, "depth/test/f1.pfm"),
    (builders.own_colour_and_tiff, "dataset.toml"),
    (builders.own_colour_and_tiff, "depth/test/f1.tif"),
    (builders.own_mapped_list_and_npy, "dataset.toml"),
    (builders.own_mapped_list_and_npy, "test.txt"),
    (builders.own_mapped_list_and_npy, "hall/2.npy"),
    (builders.nyu_mtan, "val/image/0.npy"),
    (builders.nyu_mtan, "val/label/0.npy"),
]


def read(root):
    split = open_dataset(root).split()
    example = split[0]
    assert example.image.dtype == torch.uint8
    assert example.labels is None or -1 <= example.labels.min() <= example.labels.max() < len(split.domain.classes)
    assert example.depth is None or (example.depth.isfinite() & (example.depth >= 0)).all()


def check_and_read(root):
    dataset = open_dataset(root)
    full_check(dataset, dataset.splits[-1:])
    read(root)


@pytest.mark.parametrize(("build", "name"), FILES)
def test_bytes(withstands, tmp_path, build, name):
    build(tmp_path)
    withstands(partial(read, tmp_path), tmp_path / name, mutations.of_bytes((tmp_path / name).read_bytes(), 60))


@pytest.mark.parametrize("kind", ["JPEG", "TIFF", "WEBP", "BMP"])
def test_images(withstands, tmp_path, kind):
    example = builders.own(tmp_path, ["a"])["a"]
    file = builders.save(tmp_path / "rgb/test/a.png", example.image, format=kind)
    withstands(partial(read, tmp_path), file, mutations.of_bytes(file.read_bytes(), 60))


@pytest.mark.parametrize(
    ("build", "keys"),
    [
        (builders.own_mapped_list_and_npy, {"format": 1, "name": "n", "optional": ["depth"], "depth_range": [0, 9]}),
        (builders.own_colour_and_tiff, {"first_label": 0}),
        (builders.nyu_vainf, {"layout": "nyuv2", "root": ".", "classes": 13, "depth": "inpainted"}),
        (builders.cityscapes, {"layout": "cityscapes", "root": ".", "depth_range": [1, 80]}),
    ],
)
def test_the_keys_of_a_description(withstands, tmp_path, build, keys):
    build(tmp_path / "data")
    file = tmp_path / "data/dataset.toml"
    content = (tomllib.loads(file.read_text()) if file.exists() else {}) | keys
    file.write_bytes(mutations.as_toml(content))
    withstands(partial(check_and_read, file), file, mutations.of_structure(content, mutations.as_toml, 100))


def test_a_camera_file(withstands, tmp_path):
    builders.cityscapes(tmp_path)
    withstands(partial(read, tmp_path), tmp_path / CAMERA, mutations.of_json((tmp_path / CAMERA).read_bytes(), 100))
