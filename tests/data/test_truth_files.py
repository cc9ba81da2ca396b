"""Masks and depth maps in each form that a dataset.toml can describe."""

import struct

import numpy as np
import pytest
import tifffile
from data.builders import COLOURS, SIZE, describe, own, palette_picture, png, save

from segdepth.core.errors import SegdepthError
from segdepth.core.example import valid_depth
from segdepth.data.layouts import open_dataset
from segdepth.data.truth import read_depth

RED, BLACK, DARK = COLOURS


@pytest.fixture
def labels_of(tmp_path):
    """Reads one row of stored labels through a dataset.toml."""

    def read(stored, extra="", *, name="mask.png", classes=3, **keys):
        stored = np.array([stored], np.uint8) if isinstance(stored, list) else stored
        save(tmp_path / "labels/test" / name, stored)
        save(tmp_path / "images/test/mask.png", np.zeros((1, np.asarray(stored).shape[1], 3), np.uint8))
        patterns = {"images": "images/{split}/{id}.png", "labels": "labels/{split}/{id}.*"}
        describe(tmp_path, extra, **{"classes": [f"c{index}" for index in range(classes)]} | patterns | keys)
        return open_dataset(tmp_path).split()[0].labels[0].tolist()

    return read


def test_raw_ids_are_named_with_their_file(labels_of):
    with pytest.raises(SegdepthError, match=r"mask\.png holds the values 26, 33, .* 0 to 18"):
        labels_of([0, 26, 33, 255], classes=19)


def test_raw_ids_can_be_mapped(labels_of):
    assert labels_of([26, 33, 7, 255], '[mapping]\n26 = "c2"\n33 = "c0"\n7 = "c2"') == [2, 0, 2, -1]


def test_a_mapping_can_give_255_a_class(labels_of):
    assert labels_of([0, 255], 'mapping = { 0 = "c0", 255 = "c1" }', classes=2) == [0, 1]


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.npy"])
def test_16_bit_depth_is_exact(tmp_path, name):
    values = [[255, 256, 32768, 65535]]
    assert read_depth(save(tmp_path / name, np.array(values, np.uint16)), 1.0, void=[]).tolist() == values


def test_16_bit_labels_are_exact(labels_of):
    stored = np.array([[255, 256, 999, 32768, 65535]], np.uint16)
    assert labels_of(stored, classes=1000, void=[32768, 65535]) == [255, 256, 999, -1, -1]


def test_many_classes_need_16_bits(labels_of):
    with pytest.raises(SegdepthError, match=r"mask\.png has 8 bits"):
        labels_of([0, 255], classes=300, void=[65535])


@pytest.mark.parametrize("colours", [None, COLOURS])
def test_a_palette_gives_its_indices(labels_of, colours):
    palette = np.arange(768).reshape(256, 3)[::-1] % 199
    assert labels_of(palette_picture([[0, 1, 255]], palette), colours=colours) == [0, 1, -1]


def test_labels_are_shifted_exactly_once(labels_of):
    assert labels_of([0, 1, 40], classes=40, first_label=1, void=[0]) == [-1, 0, 39]


@pytest.mark.parametrize(
    "stored",
    [
        [[0] * 3, [2] * 3, [255] * 3],
        [[0, 0, 0, 255], [2, 2, 2, 255], [255] * 4],
        [[0, 255], [2, 255], [255, 255]],
    ],
)
def test_indices_saved_with_more_channels(labels_of, stored):
    assert labels_of(stored) == [0, 2, -1]


def test_a_1_bit_mask(labels_of):
    assert labels_of(np.array([[False, True]])) == [0, 1]


@pytest.mark.parametrize("kind", [np.int8, np.int64, np.float32])
def test_arrays_may_use_negative_void(labels_of, kind):
    assert labels_of(np.array([[-1, -100, 2]], kind), name="mask.npy", void=[-1, -100]) == [-1, -1, 2]


@pytest.mark.parametrize("value", [0.5, np.nan, 2**32 + 1, -98304, 65536])
def test_no_value_is_rounded_or_wrapped_into_a_class(labels_of, value):
    with pytest.raises(SegdepthError, match=f"value {value}"):
        labels_of(np.array([[1, value]]), name="mask.npy")


@pytest.mark.parametrize(
    "stored",
    [
        [DARK, RED, BLACK],
        [[*DARK, 255], [*RED, 128], [*BLACK, 0]],
        palette_picture([[0, 1, 2]], [DARK, RED, BLACK]),
    ],
)
def test_mapped_colours_however_they_are_saved(labels_of, stored):
    assert labels_of(stored, '[mapping]\n"#0A141e" = "c2"\n"#c80000" = "c0"', void=[BLACK]) == [2, 0, -1]


def test_a_colour_mask_that_was_saved_as_grey(labels_of):
    assert labels_of([0, 255], '[mapping]\n"#000000" = "c1"\n"#ffffff" = "c2"') == [1, 2]


def test_a_colour_mask_that_happens_to_be_grey_is_read_by_colour(labels_of):
    assert labels_of([BLACK, BLACK], colours=COLOURS) == [1, 1]


def test_a_palette_that_contradicts_the_colours_is_refused(labels_of):
    assert labels_of(palette_picture([[0, 2]], COLOURS), colours=COLOURS) == [0, 2]
    with pytest.raises(SegdepthError, match=r"mask\.png is a palette picture .*\[mapping\]"):
        labels_of(palette_picture([[0, 1]], [DARK, RED]), colours=COLOURS)


def test_a_colour_of_two_classes_is_not_guessed(labels_of):
    with pytest.raises(SegdepthError, match="colour #c80000"):
        labels_of([RED, DARK], colours=[RED, RED, DARK])


def test_smoothed_colours_are_explained(labels_of):
    with pytest.raises(SegdepthError, match=r"colours #010000, .* and 93 more, .*resized"):
        labels_of([[red, 0, 0] for red in range(100)], colours=COLOURS)


def test_a_jpeg_is_no_mask(labels_of):
    with pytest.raises(SegdepthError, match=r"mask\.jpg is a JPEG"):
        labels_of([0, 0], name="mask.jpg", labels="labels/{split}/{id}.jpg")


def test_16_bit_channels_are_not_cut_to_8(tmp_path):
    (tmp_path / "a.png").write_bytes(png(1, 1, bits=16, rows=b"\0" + b"\0\2" * 3))
    assert read_depth(tmp_path / "a.png", 1.0).tolist() == [[2]]


@pytest.mark.parametrize(
    ("header", "order", "channels"),
    [
        (b"Pf\n2 2\n-1.0\n", "<", 1),
        (b"Pf\n2 2\n1\n", ">", 1),
    ],
)
def test_pfm_starts_with_the_bottom_row(tmp_path, header, order, channels):
    values = np.repeat([3, 4, 1, 2.5], channels)
    (tmp_path / "a.pfm").write_bytes(header + struct.pack(f"{order}{len(values)}f", *values))
    assert read_depth(tmp_path / "a.pfm", None).tolist() == [[1, 2.5], [3, 4]]


@pytest.mark.filterwarnings("error")
def test_unknown_depth_becomes_zero(tmp_path):
    stored = np.asfortranarray([[np.nan, np.inf, -np.inf], [-2, 1e300, 2]], ">f8")
    assert read_depth(save(tmp_path / "a.npy", stored), None).tolist() == [[0, 0, 0], [0, 0, 2]]


def test_the_ends_of_a_range_survive_the_unit(tmp_path):
    depth = read_depth(save(tmp_path / "a.png", np.array([[0, 1, 10_000, 10_001]], np.uint16)), 0.001)
    assert valid_depth(depth, (0.001, 10)).tolist() == [[False, True, True, False]]


@pytest.mark.parametrize(
    ("name", "stored", "message"),
    [
        ("a.png", np.array([[4321]], np.uint16), "up to 4321.*depth_unit"),
        ("a.png", np.array([[0, 255]], np.uint8), "8 bits .*stretched per image"),
        ("a.png", np.array([[[68, 1, 84]]], np.uint8), "8 bits .*picture of depth"),
        ("a.npy", np.arange(12.0).reshape(2, 2, 3), "three channels that differ"),
        ("a.npy", np.ones((2, 4, 4)), r"\(2, 4, 4\)"),
        ("a.npy", np.array([["near"]]), "<U4"),
    ],
)
def test_unusable_depth_names_its_cause(tmp_path, name, stored, message):
    with pytest.raises(SegdepthError, match=f"{name}.*{message}"):
        read_depth(save(tmp_path / name, stored), None)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize("name", ["a.npy", "a.npz"])
def test_a_pickle_is_never_loaded(tmp_path, name):
    with pytest.raises(SegdepthError, match="as NPY"):
        read_depth(save(tmp_path / name, np.array([[Trap(tmp_path / "ran")]])), None)
    assert not (tmp_path / "ran").exists()


def test_the_pixel_limit_holds_for_pfm(tmp_path):
    (tmp_path / "a.pfm").write_bytes(b"Pf\n90000 90000\n-1\n")
    with pytest.raises(SegdepthError, match="150 megapixels"):
        read_depth(tmp_path / "a.pfm", None)


@pytest.mark.parametrize("kind", ["f2", "f4", "f8", "u2", "i4"])
@pytest.mark.parametrize("order", "<>")
def test_compressed_tiff_of_any_type_and_byte_order(tmp_path, kind, order):
    values = np.array([[1, 300], [2000, 7]], kind)
    tifffile.imwrite(tmp_path / "a.tif", values, byteorder=order, compression="deflate", predictor=True)
    assert read_depth(tmp_path / "a.tif", 1.0).tolist() == values.tolist()


@pytest.mark.parametrize("maximum", [4095, 10_000, 65535])
def test_pgm_keeps_its_values_whatever_its_maximum(tmp_path, maximum):
    (tmp_path / "a.pgm").write_bytes(b"P5 3 1 %d\n" % maximum + struct.pack(">3H", 1, 256, 4094))
    assert read_depth(tmp_path / "a.pgm", 1.0).tolist() == [[1, 256, 4094]]


def test_npz_must_hold_one_array(tmp_path):
    assert read_depth(save(tmp_path / "a.npz", np.array([[1.5, 2]])), None).tolist() == [[1.5, 2]]
    np.savez(tmp_path / "a.npz", depth=np.ones((2, 2)), confidence=np.ones((2, 2)))
    with pytest.raises(SegdepthError, match=r"\['depth', 'confidence'\]"):
        read_depth(tmp_path / "a.npz", None)


def test_a_pfm_that_would_be_read_one_byte_off_is_refused(tmp_path):
    (tmp_path / "a.pfm").write_bytes(b"Pf\r\n1 1\r\n-1\r\n" + struct.pack("<f", 2))
    with pytest.raises(SegdepthError, match="length does not fit"):
        read_depth(tmp_path / "a.pfm", None)


def test_exr_is_named_and_not_called_missing(tmp_path):
    own(tmp_path, ["a"], depth="depth/{split}/{id}.*")
    (tmp_path / "depth/test/a.png").rename(tmp_path / "depth/test/a.exr")
    with pytest.raises(SegdepthError, match=r"a\.exr is an OpenEXR file.*TIFF"):
        open_dataset(tmp_path).split()[0]


@pytest.mark.parametrize(
    ("kind", "top"), [("u2", 65535), ("i2", 32767), ("i4", 65535), ("f4", 65535), ("f2", 65504), ("f4", 3.4028235e38)]
)
def test_the_top_value_means_unknown(tmp_path, kind, top):
    assert read_depth(save(tmp_path / "a.npy", np.array([[top, 2000]], kind)), 0.001).tolist() == [[0, 2]]


@pytest.mark.parametrize(("void", "expected"), [(None, [0, 9.999]), ([], [65.535, 9.999]), ([9999], [65.535, 0])])
def test_a_dataset_can_name_its_own_depth_markers(tmp_path, void, expected):
    own(tmp_path, ["a"], depth_void=void)
    save(tmp_path / "depth/test/a.png", np.resize(np.uint16([65535, 9999]), SIZE))
    assert open_dataset(tmp_path).split()[0].depth[0, :2].tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "lossy", "lossless", "message"),
    [
        ("a.webp", {}, {"lossless": True}, "lossy WebP"),
        ("a.tif", {"compression": "jpeg"}, {"compression": "tiff_lzw"}, "TIFF with JPEG"),
        ("a.png", {"format": "AVIF"}, {}, "AVIF"),
    ],
)
def test_lossy_masks_are_refused(tmp_path, name, lossy, lossless, message):
    own(tmp_path, ["a"], labels="m/{id}.*")
    mask = np.resize(np.uint8([0, 1]), SIZE)
    save(tmp_path / "m" / name, mask, **lossy)
    with pytest.raises(SegdepthError, match=message):
        open_dataset(tmp_path).split()[0]
    save(tmp_path / "m" / name, mask, **lossless)
    assert open_dataset(tmp_path).split()[0].labels.tolist() == mask.tolist()


def test_transparent_pixels_are_void_whatever_lies_under_them(labels_of):
    assert labels_of([[1, 255], [0, 0], [77, 0]]) == [1, -1, -1]
    assert labels_of([[*RED, 255], [*BLACK, 0], [1, 2, 3, 0]], colours=COLOURS) == [0, -1, -1]
    palette = palette_picture([[0, 1, 2]], COLOURS)
    palette.info["transparency"] = 0
    assert labels_of(palette) == [-1, 1, 2]


def test_values_saved_as_rgb_are_read_although_colours_is_set(labels_of):
    assert labels_of([[0] * 3, [2] * 3, [255] * 3], colours=COLOURS) == [0, 2, -1]
