import io
import json
import math
import pickle

import numpy as np
import pytest
import torch
from data import builders
from PIL import Image

from segdepth import Camera, SegdepthError
from segdepth.core.domain import Domain
from segdepth.data.cameras import CameraChoice
from segdepth.data.check import open_split
from segdepth.data.dataset import DownscaledSplit, match_classes
from segdepth.data.images import read_photo
from segdepth.data.layouts import open_dataset
from segdepth.data.shifts import make_shift
from segdepth.data.streets import street_example, write_streets

EXPECTED = Camera(520.5, 521.5, 325.25, 249.75, width=640, height=480)
K = [520.5, 0, 325.25, 0, 521.5, 249.75, 0, 0, 1]
P = [480, 0, 322, -40, 0, 481, 244, 0, 0, 0, 1, 0]
RECTIFIED = Camera(480, 481, 322, 244, width=640, height=480)


def ros(distortion=(0, 0, 0, 0, 0), model="plumb_bob", projection=None):
    text = f"""image_width: 640
image_height: 480
camera_name: head
camera_matrix:
  rows: 3
  cols: 3
  data: {K}
distortion_model: {model}
distortion_coefficients:
  rows: 1
  cols: {len(distortion)}
  data: {list(distortion)}
"""
    return text + (f"projection_matrix:\n  rows: 3\n  cols: 4\n  data: {projection}\n" if projection else "")


OPENCV = """%YAML:1.0
---
calibration_time: "Mon 12:30:01"
image_width: 640
image_height: 480
# flags: +fix_aspectRatio
cameraMatrix: !!opencv-matrix
   rows: 3
   cols: 3
   dt: d
   data: [ 5.2050000000000000e+02, 0., 3.2525e+02, 0.,
       5.215e+02, 249.75, 0., 0., 1. ]
distCoeffs: !!opencv-matrix
   rows: 5
   cols: 1
   dt: d
   data: [ 1e-3, 0., 0., 0., 0. ]
"""
XML = f"""<?xml version="1.0"?>
<opencv_storage><image_Width>640</image_Width><image_Height>480</image_Height>
<Camera_Matrix type_id="opencv-matrix"><rows>3</rows><cols>3</cols><data>{" ".join(map(str, K))}</data></Camera_Matrix>
<Distortion_Coefficients type_id="opencv-matrix"><data>0. 0. 0. 0. 0.</data></Distortion_Coefficients>
</opencv_storage>"""
FILES = {
    "ros": ros(),
    "windows": "\ufeff" + ros().replace("\n", "\r\n"),
    "message": f"header:\n  seq: 1\nheight: 480\nwidth: 640\nD: []\nK: {K}\nroi:\n  height: 0\n  width: 0\n---\nK: [",
    "opencv": OPENCV,
    "opencv xml": XML,
    "opencv json": json.dumps({"image_size": [640, 480], "K": {"type_id": "opencv-matrix", "data": K}}, indent="\t"),
    "open3d": json.dumps({"width": 640, "height": 480, "intrinsic_matrix": np.reshape(K, (3, 3)).T.ravel().tolist()}),
    "our own": json.dumps(EXPECTED.to_json(), separators=(",", ":")),
    "kalibr": "cam0:\n  camera_model: pinhole\n  intrinsics: [520.5, 521.5, 325.25, 249.75]\n  resolution: [640, 480]",
    "matrix": "# K: by rows\n520.5 0 325.25\n0 521.5 249.75\n0 0 1\n",
    "csv": "520.5,0,325.25\n0,521.5,249.75\n0,0,1",
    "printed": str(np.reshape(K, (3, 3))),
    "padded": "520.5 0 325.25 0\n0 521.5 249.75 0\n0 0 1 0\n0 0 0 1",
}


def read(tmp_path, text, **size):
    (tmp_path / "camera").write_text(text, encoding="utf-8", newline="")
    return Camera.read(tmp_path / "camera", **size)


@pytest.mark.parametrize("form", FILES)
def test_every_form_of_file_gives_the_same_camera(tmp_path, form):
    assert read(tmp_path, FILES[form]).for_image(480, 640) == EXPECTED


def test_a_matrix_may_be_an_array_a_tensor_a_list_or_a_numpy_file(tmp_path):
    matrix = np.reshape(K, (3, 3))
    np.save(tmp_path / "k.npy", matrix)
    np.savez(tmp_path / "k.npz", mtx=matrix, dist=np.zeros((1, 5)))
    for camera in (matrix, torch.tensor(matrix), matrix.tolist(), tmp_path / "k.npy", str(tmp_path / "k.npz")):
        assert CameraChoice(camera).for_image(480, 640) == EXPECTED
    np.testing.assert_array_equal(EXPECTED.matrix, matrix)


@pytest.mark.parametrize("size", [(240, 320), (960, 1280), (360, 640), (640, 480), (600, 800)])
def test_a_bare_matrix_is_refused_for_an_image_of_another_size(tmp_path, size):
    with pytest.raises(SegdepthError, match="probably for another size"):
        read(tmp_path, FILES["matrix"]).for_image(*size)
    assert read(tmp_path, FILES["matrix"], width=640, height=480) == EXPECTED


def test_a_scaled_copy_keeps_each_pixels_ray_and_another_shape_is_refused():
    half = EXPECTED.for_image(240, 320)
    assert (half.fx, half.cx, half.cy) == (260.25, 162.375, 124.625)
    assert EXPECTED.for_image(250, 333).fov == pytest.approx(EXPECTED.fov)
    assert EXPECTED.for_image(250, 333).for_image(3000, 4000).fov == pytest.approx(EXPECTED.fov)
    for size, message in (((360, 640), "another shape"), ((640, 480), "turned"), ((470, 640), "another shape")):
        with pytest.raises(SegdepthError, match=message):
            EXPECTED.for_image(*size)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"fx": math.nan}, "finite"),
        ({"cy": math.inf}, "finite"),
        ({"fx": "500"}, "finite"),
        ({"fx": 0}, "positive"),
        ({"fy": -500}, "positive"),
        ({"fx": 26}, "in pixels: millimetres"),
        ({"fx": 0.81}, "in pixels"),
        ({"fx": 1e9}, "limits"),
        ({"fy": 5000}, "nearly equal"),
        ({"cx": 1e12}, "principal point"),
        ({"width": 0}, "whole number"),
        ({"height": 480.5}, "whole number"),
    ],
)
def test_an_impossible_camera_is_refused(changes, message):
    with pytest.raises(SegdepthError, match=message):
        Camera(**{"fx": 500, "width": 640, "height": 480} | changes)


def test_a_crop_may_have_its_principal_point_outside():
    assert Camera(500, cx=-80, cy=900, width=64, height=48).cx == -80


def test_the_field_of_view_is_in_degrees_across():
    assert CameraChoice(fov=90).for_image(100, 200, EXPECTED).fx == pytest.approx(100)
    for degrees in (0, -60, 1.1, 180, math.nan):
        with pytest.raises(SegdepthError, match="field of view"):
            CameraChoice(fov=degrees)


def test_the_order_is_camera_then_field_of_view_then_the_images_own():
    own = Camera(900, width=640, height=480, source="EXIF")
    choices = (CameraChoice(EXPECTED, 70), CameraChoice(fov=70), CameraChoice())
    assert [choice.for_image(480, 640, own).source for choice in choices] == ["argument", "fov", "EXIF"]
    assert CameraChoice().for_image(480, 640) is None


@pytest.mark.parametrize(
    "text",
    [
        ros((-0.3, 0.08, 0, 0, 0), projection=P),
        ros((0.3, 0, 0, 0, 0)),
        ros((0, 0, 0.05, 0.05, 0)),
        ros((0, 0, 0, 0), "equidistant"),
        ros((0, 0, 0, 0, 0, 0.5, 0, 0), "rational_polynomial"),
        OPENCV.replace("1e-3", "-0.35"),
        OPENCV + "fisheye_model: 1\n",
        f"K: {K}\nRadialDistortion: [-0.3, 0.05]\n",
        f"K: {K}\ndistortion:\n  k2: 0.0\n  k1: -0.3\n",
        "%YAML:1.0\nCamera.fx: 520.5\nCamera.fy: 521.5\nCamera.cx: 325.25\nCamera.cy: 249.75\nCamera.k1: -0.3\n",
    ],
)
def test_strong_distortion_is_refused_until_the_images_are_said_to_be_rectified(tmp_path, text):
    with pytest.raises(SegdepthError, match=r"lens distortion moves pixels by .* `rectified: true`"):
        read(tmp_path, text)
    camera = read(tmp_path, text + "rectified: true\n").for_image(480, 640)
    assert camera == (RECTIFIED if "projection" in text else EXPECTED)


def test_mild_distortion_is_reported_and_raw_images_use_the_camera_matrix(tmp_path, caplog):
    assert read(tmp_path, ros((0.23, -0.78, -0.003, 0, 0.92), projection=P)) == EXPECTED
    assert "mild lens distortion" in caplog.text
    assert read(tmp_path, ros(projection=P)) == RECTIFIED
    assert read(tmp_path, ros(projection=P) + "rectified: false") == EXPECTED


def test_a_region_of_interest_crops_the_camera(tmp_path):
    roi = "roi:\n  x_offset: 100\n  y_offset: 40\n  height: 200\n  width: 300\n"
    assert read(tmp_path, ros() + roi) == Camera(520.5, 521.5, 225.25, 209.75, width=300, height=200)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "0 numbers"),
        ("name: x", "no camera_matrix"),
        ("{'a': [", "not valid YAML or JSON in line 1"),
        ("1 2 3\n4 5 6\n7 8 9", "of the form"),
        ("520,5 0 325,25\n0 521,5 249,75\n0 0 1", "13 numbers"),
        ("0.8 0 0.5\n0 1.1 0.5\n0 0 1", "no image size"),
        (ros().replace("520.5", ".nan"), "not made of numbers"),
        (ros().replace("520.5", "!!python/object/apply:os.getpid []"), "8 numbers"),
        (ros().replace("image_height: 480\n", ""), "height"),
        (ros(model="double_sphere"), "lens model"),
        (ros((0.01, 0, 0, 0), ""), "may be a fisheye"),
        (f"left:\n  K: {K}\nright:\n  K: {K}", "2 cameras"),
        ("a: &a [1, 1]\nK: [*a, *a]", "aliases"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, text, message):
    with pytest.raises(SegdepthError, match=f"camera: .*{message}"):
        read(tmp_path, text)


def photo(size=(64, 48), recorded=(4000, 3000), focal=26, orientation=1, zoom=1.0, make="Acme", format="JPEG"):
    exif = Image.Exif()
    exif[0x0112], exif[0x010F] = orientation, make
    exif.get_ifd(0x8769).update({0xA405: focal, 0xA404: zoom, 0xA002: recorded[0], 0xA003: recorded[1]})
    file = io.BytesIO()
    Image.new("RGB", size, (9, 99, 199)).save(file, format, exif=exif.tobytes())
    return file


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF"])
@pytest.mark.parametrize("orientation", [1, 6])
def test_exif_gives_the_camera_of_the_upright_photo(tmp_path, format, orientation):
    if format == "HEIF":
        pytest.importorskip("pillow_heif").register_heif_opener()
    file = photo(orientation=orientation, format=format)
    (tmp_path / "photo").write_bytes(file.getvalue())
    for source in (tmp_path / "photo", file, Image.open(io.BytesIO(file.getvalue()))):
        image, camera = read_photo(source)
        assert image.shape[:2] == (camera.height, camera.width) == ((48, 64) if orientation == 1 else (64, 48))
        assert camera.fx == pytest.approx(26 * 80 / math.hypot(36, 24), rel=1e-3)
        assert camera.source == "EXIF"


@pytest.mark.parametrize(
    "tags",
    [{"focal": 0}, {"focal": 1}, {"size": (64, 36)}, {"size": (90, 30), "recorded": (90, 30)}, {"zoom": 2.0}],
)
def test_exif_that_cannot_be_believed_gives_no_camera(tags):
    assert read_photo(photo(**tags))[1] is None


def test_apple_counts_digital_zoom_in_the_focal_length():
    assert read_photo(photo(focal=52, zoom=2.0, make="Apple"))[1].fx == pytest.approx(52 * 80 / 43.27)


OWN = Camera(90, cx=52, cy=31, width=100, height=60)


@pytest.mark.parametrize(
    "key",
    [
        "",
        'camera = "lens.json"',
        'camera = "lenses/{split}/{id}.*"',
        "camera = { fx = 90, cx = 52, cy = 31, width = 100, height = 60 }",
    ],
)
def test_a_datasets_camera_reaches_every_form_of_its_split(tmp_path, key):
    examples = builders.own(tmp_path, extra=key)
    (tmp_path / "lenses/test").mkdir(parents=True)
    for name in ("lens.json", *(f"lenses/test/{id}.json" for id in examples)):
        (tmp_path / name).write_text(json.dumps(OWN.to_json()))
    (tmp_path / "camera.yaml").write_text(ros() if key else json.dumps(OWN.to_json()))

    split, expected = open_split(tmp_path), OWN.for_image(6, 10)
    matched = match_classes(split, Domain("model", ("robot", "wall", "floor"), (), None), "model")
    assert split[0].camera == pickle.loads(pickle.dumps(matched))[1].camera == expected
    assert make_shift("dark:1", split, 0)(split[2]).camera == expected
    small = DownscaledSplit.of(matched, 3)
    assert small[0].camera.matrix == pytest.approx(OWN.for_image(3, 5).matrix)
    chosen = small.with_camera(CameraChoice(fov=90))
    assert chosen[0].camera.fx == pytest.approx(2.5)
    assert "" != chosen.camera_fingerprint() != split.camera_fingerprint() == small.camera_fingerprint()


@pytest.mark.parametrize(("text", "message"), [(ros(), "another shape"), (ros((-0.4, 0, 0, 0, 0)), "distortion")])
def test_a_camera_that_does_not_suit_the_dataset_is_refused_or_switched_off(tmp_path, text, message):
    builders.own(tmp_path)
    (tmp_path / "camera.yaml").write_text(text)
    with pytest.raises(SegdepthError, match=f"{message}.*camera = false"):
        open_split(tmp_path)
    builders.own(tmp_path, camera=False)
    assert open_split(tmp_path)[0].camera is None


@pytest.mark.parametrize(
    "key", ["true", "500", "{ fx = 26, width = 640, height = 480 }", "{ fov = 60, fx = 9 }", "{ f = 1 }"]
)
def test_a_bad_camera_key_is_refused(tmp_path, key):
    builders.own(tmp_path, extra=f"camera = {key}")
    with pytest.raises(SegdepthError, match=r"dataset\.toml: camera"):
        open_dataset(tmp_path)


def test_photos_bring_their_own_camera_to_a_dataset_that_names_none(tmp_path, cli):
    root = builders.describe(tmp_path / "data", images="{id}.jpg", splits=None, extra="splits = { test = 1 }")
    for id, focal in enumerate((26, 52, 0)):
        (root / f"{id}.jpg").write_bytes(photo(focal=focal).getvalue())
    split = open_split(root)
    assert [example.camera and round(example.camera.fx) for example in split] == [48, 96, None]
    assert split.camera_fingerprint() == ""
    printed = " ".join(cli("data", "check", root, "--out", tmp_path / "out").out.split())
    assert "Camera of test: 36.8° across" in printed
    assert "(EXIF); unknown in 1 frame(s)" in printed


def test_examples_in_memory_take_a_camera():
    image = np.zeros((48, 64, 3), np.uint8)
    items = [{"image": image, "camera": EXPECTED}, {"image": Image.open(photo())}, {"image": image}]
    cameras = [example.camera for example in open_split(items)]
    assert (cameras[0], cameras[1].source, cameras[2]) == (EXPECTED.for_image(48, 64), "EXIF", None)
    with pytest.raises(SegdepthError, match=r"Example 0: .*another shape"):
        open_split([{"image": image[:30], "camera": EXPECTED}])


@pytest.mark.parametrize("write", [builders.nyu_mat, builders.nyu_vainf, builders.nyu_mtan])
def test_nyuv2_knows_its_camera_unless_it_was_cropped(tmp_path, monkeypatch, write):
    write(tmp_path / "cropped")
    assert open_dataset(tmp_path / "cropped").split()[0].camera is None
    monkeypatch.setattr(builders, "SIZE", (6, 8))
    write(tmp_path / "scaled")
    assert open_dataset(tmp_path / "scaled").split()[0].camera.fov == pytest.approx(63.3, abs=0.05)


@pytest.mark.parametrize("scale", [1, 12 / 2048])
def test_each_frame_of_cityscapes_has_its_own_camera_also_in_fog(tmp_path, monkeypatch, scale):
    monkeypatch.setattr(builders, "SIZE", (6, 12))
    builders.foggy_cityscapes(tmp_path)
    for path, fx in zip(sorted(tmp_path.glob("camera/val/*/*.json")), (2200, 2300), strict=True):
        intrinsic = {"fx": fx * scale, "fy": 2265 * scale, "u0": 1024 * scale, "v0": 480 * scale}
        path.write_text(json.dumps({"extrinsic": {"baseline": 0.2}, "intrinsic": intrinsic}))
    for name in ("val", "val-fog-0.01"):
        focals = [example.camera.fx for example in open_dataset(tmp_path).split(name)]
        assert focals == pytest.approx([2200 * 12 / 2048, 2300 * 12 / 2048])


def test_a_generated_streets_camera_puts_the_road_in_a_level_plane(tmp_path):
    write_streets(tmp_path, train=0, test=1, size=(48, 96))
    for example in (street_example(3, (48, 96)), open_dataset(tmp_path).split()[0]):
        rows, columns = torch.nonzero((example.labels == 0) & (example.depth > 0), as_tuple=True)
        below_camera = (rows - example.camera.cy) / example.camera.fy * example.depth[rows, columns]
        assert 1.3 <= below_camera.median() <= 1.9
        assert below_camera.std() < 0.01
