import io
import os
import subprocess
import sys

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from data.builders import palette_picture, png, save, truth
from PIL import Image

from segdepth.core.errors import SegdepthError
from segdepth.data.images import find_images, read_image

RGB = truth(0).image
GREY = RGB[..., :1].repeat(3, 2)
# How a camera stores the upright picture under each EXIF orientation.
STORED = {
    1: RGB,
    2: RGB[:, ::-1],
    3: RGB[::-1, ::-1],
    4: RGB[::-1],
    5: RGB.transpose(1, 0, 2),
    6: np.rot90(RGB),
    7: RGB[::-1, ::-1].transpose(1, 0, 2),
    8: np.rot90(RGB, -1),
}


def orientation(value):
    exif = Image.Exif()
    exif[0x0112] = value
    return exif


@pytest.mark.parametrize("value", STORED)
@pytest.mark.parametrize("ending", [".png", ".tif", ".webp"])
def test_exif_orientation_is_applied_once(tmp_path, value, ending):
    path = save(tmp_path / f"photo{ending}", STORED[value], exif=orientation(value), lossless=True)
    np.testing.assert_array_equal(read_image(path), RGB)
    with Image.open(path) as picture:
        np.testing.assert_array_equal(read_image(picture), RGB)


def test_a_phone_photo(tmp_path):
    upright = np.zeros((32, 16, 3), np.uint8)
    upright[:16] = (200, 30, 30)
    path = save(tmp_path / "IMG_1.JPG", np.rot90(upright), exif=orientation(6), quality=98, subsampling=0)
    np.testing.assert_allclose(read_image(str(path)).int(), upright, atol=3)


@pytest.mark.parametrize(
    ("name", "stored", "expected"),
    [
        ("grey.png", GREY[..., 0], GREY),
        ("grey-alpha.png", RGB[..., :2], GREY),
        ("rgba.png", np.dstack([RGB, RGB[..., 1]]), RGB),
        ("cmyk.tif", Image.fromarray(RGB).convert("CMYK"), RGB),
        ("16-bit.png", GREY[..., 0].astype(np.uint16) * 257, GREY),
        ("16-bit-shifted.png", GREY[..., 0].astype(np.uint16) * 256, GREY),
        ("16-bit-big-endian.tif", (GREY[..., 0].astype(np.uint16) * 257).astype(">u2"), GREY),
        ("float.tif", GREY[..., 0] / np.float32(255), GREY),
        ("palette.png", palette_picture(np.arange(60).reshape(6, 10), RGB), RGB),
        ("1-bit.png", GREY[..., 0] > 99, (GREY > 99) * 255),
        ("windows.bmp", RGB, RGB),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_mode_gives_the_plain_image(tmp_path, name, stored, expected):
    image = read_image(save(tmp_path / name, stored))
    assert image.dtype == torch.uint8
    np.testing.assert_array_equal(image, expected)


def test_16_bit_colour(tmp_path):
    rows = b"".join(b"\0" + (row.astype(np.uint16) * 257).astype(">u2").tobytes() for row in RGB)
    (tmp_path / "a.png").write_bytes(png(10, 6, bits=16, rows=rows))
    np.testing.assert_array_equal(read_image(tmp_path / "a.png"), RGB)


def test_the_content_decides_and_not_the_ending(tmp_path):
    np.testing.assert_array_equal(read_image(save(tmp_path / "a.jpg", RGB, format="PNG")), RGB)
    np.testing.assert_array_equal(read_image(save(tmp_path / "b.png", RGB, format="GIF")), RGB)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("array", [RGB[..., ::-1], np.asarray(Image.fromarray(RGB)), torch.tensor(RGB), RGB[:1][::-1]])
def test_arrays_of_any_strides_are_taken(array):
    assert read_image(array).tolist() == array.tolist()


@pytest.mark.parametrize("array", [RGB.astype(int), RGB[..., :2], RGB[0, 0], RGB[:0], RGB[None]])
def test_other_arrays_are_refused_with_their_shape(array):
    with pytest.raises(SegdepthError) as error:
        read_image(array)
    assert str(array.shape) in str(error.value)


def test_floats_beyond_white_are_refused(tmp_path):
    with pytest.raises(SegdepthError, match=r"a\.tif holds values from 300 to 300"):
        read_image(save(tmp_path / "a.tif", np.full((2, 2), 300, np.float32)))


@pytest.mark.parametrize("side", [12_500, 60_000])
def test_the_pixel_limit_is_found_in_the_header(tmp_path, side):
    (tmp_path / "huge.png").write_bytes(png(side, side))
    with pytest.raises(SegdepthError, match=r"huge\.png .*150 megapixels"):
        read_image(tmp_path / "huge.png")


@pytest.mark.filterwarnings("ignore:Image size")
def test_a_hundred_megapixels_are_read(tmp_path):
    (tmp_path / "large.png").write_bytes(png(10_000, 10_000, bits=1, colour_type=0, rows=bytes(1251 * 10_000)))
    assert read_image(tmp_path / "large.png").shape == (10_000, 10_000, 3)


def test_what_is_no_file_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe.png")
    for source, message in [(tmp_path / "pipe.png", "not a file"), (tmp_path / "no.png", "does not exist"), (7, "int")]:
        with pytest.raises(SegdepthError, match=message):
            read_image(source)


def test_images_are_found_in_order_without_system_files(tmp_path):
    wanted = ["a2.JPG", "a10.jpeg", "b [1]/c.Tiff", "b [1]/d/é.webp"]
    for name in [*wanted, "._a2.JPG", ".DS_Store", "Thumbs.db", "__MACOSX/a.png", ".thumbnails/a.png", "notes.txt"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert find_images(tmp_path) == [tmp_path / name for name in wanted]


def test_links_are_followed_but_not_in_circles(tmp_path):
    save(tmp_path / "elsewhere/a.png", RGB)
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "photos/loop").symlink_to(tmp_path / "photos")
    assert find_images(tmp_path / "photos") == [tmp_path / "photos/link/a.png"]


@pytest.mark.parametrize(
    "source",
    [RGB.transpose(2, 0, 1), torch.tensor(RGB).permute(2, 0, 1), torch.tensor(RGB).permute(2, 0, 1) / 255, RGB / 255],
)
def test_channels_may_come_first_and_floats_run_to_1(source):
    np.testing.assert_array_equal(read_image(source), RGB)


def test_grey_arrays_and_open_files(tmp_path):
    for grey in (GREY[..., 0], GREY[..., :1], torch.tensor(GREY[None, ..., 0])):
        np.testing.assert_array_equal(read_image(grey), GREY)
    with save(tmp_path / "a.tif", RGB).open("rb") as file:
        np.testing.assert_array_equal(read_image(file), RGB)
        assert not file.closed
    np.testing.assert_array_equal(read_image(io.BytesIO(save(tmp_path / "a.png", RGB).read_bytes())), RGB)


@pytest.mark.parametrize("ending", [".jfif", ".avif", ".ppm", ".tga", ".jp2", ".gif", ".heic"])
def test_whatever_pillow_reads_is_found_and_read(tmp_path, ending):
    image = np.full((16, 16, 3), (200, 90, 30), np.uint8)
    if ending == ".heic":
        pytest.importorskip("pillow_heif").from_pillow(Image.fromarray(image)).save(tmp_path / "a.heic")
    else:
        save(tmp_path / f"a{ending}", image)
    (found,) = find_images(tmp_path)
    np.testing.assert_allclose(read_image(found).int(), image, atol=4)


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.MP4", "a video"), ("a.dng", "camera raw"), ("a.exr", "OpenEXR"), ("a.heic", r"segdepth\[heic\]")],
)
def test_other_media_are_found_and_named(tmp_path, monkeypatch, name, message):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    (tmp_path / name).write_bytes(bytes(99))
    with pytest.raises(SegdepthError, match=f"{name} is .*{message}"):
        read_image(*find_images(tmp_path))


def test_postscript_is_never_run(tmp_path):
    with pytest.raises(SegdepthError, match=r"a\.png has the format EPS"):
        read_image(save(tmp_path / "a.png", RGB, format="EPS"))


@pytest.mark.parametrize("ending", [".tif", ".gif", ".png", ".webp"])
def test_several_pages_are_refused(tmp_path, ending):
    with pytest.raises(SegdepthError, match="has 2 pages"):
        read_image(save(tmp_path / f"a{ending}", RGB, save_all=True, append_images=[Image.fromarray(GREY)]))


def test_previews_are_no_pages(tmp_path):
    photo = save(tmp_path / "a.jpg", RGB, format="MPO", save_all=True, append_images=[Image.fromarray(RGB[:2])])
    assert read_image(photo).shape == RGB.shape
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        tiff.write(RGB)
        tiff.write(RGB[::2, ::2], subfiletype=1)
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), RGB)


@pytest.mark.parametrize("value", STORED)
def test_a_planar_16_bit_tiff_in_any_orientation(tmp_path, value):
    planes = STORED[value].transpose(2, 0, 1).astype(np.uint16) * 257
    tags = [(0x0112, "H", 1, value)]
    tifffile.imwrite(tmp_path / "a.tif", planes, photometric="rgb", planarconfig="separate", extratags=tags)
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), RGB)


@pytest.mark.parametrize("bits", [8, 10, 12, 14])
@pytest.mark.parametrize("form", ["grey.png", "colour.png", "colour.tif", "array"])
def test_fewer_bits_stored_in_16_must_be_given(tmp_path, bits, form):
    expected = GREY if form == "grey.png" else RGB
    values, source = expected.astype(np.uint16) << (bits - 8), tmp_path / form
    if form == "array":
        source = values
    else:
        imagecodecs.imwrite(source, values[..., 0].copy() if form == "grey.png" else values)
    with pytest.raises(SegdepthError, match=f"bits={bits}"):
        read_image(source)
    np.testing.assert_array_equal(read_image(source, bits=bits), expected)
    assert read_image(source, bits=16).max() < 64


def test_too_few_bits_are_refused_and_a_header_may_give_them(tmp_path):
    values = GREY[..., 0].astype(np.uint16) << 4
    with pytest.raises(SegdepthError, match="do not fit 10 bits"):
        read_image(values, bits=10)
    (tmp_path / "a.pgm").write_bytes(b"P5 10 6 4095\n" + values.astype(">u2").tobytes())
    np.testing.assert_allclose(read_image(tmp_path / "a.pgm").int(), GREY, atol=1)


def test_a_plain_image_needs_no_further_decoder(tmp_path):
    script = (
        "import sys; from segdepth.data.images import read_image; read_image(sys.argv[1]);"
        "sys.exit(bool({'tifffile', 'imagecodecs', 'pillow_heif'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", script, save(tmp_path / "a.png", RGB)], check=True)
