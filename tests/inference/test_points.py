"""Point clouds and regions, against the geometry that made the scene."""

import csv
from dataclasses import replace
from random import Random

import numpy as np
import pytest
import torch
from inference.scenes import SIZE, prediction_of, room
from scipy import ndimage

from segdepth import Camera, SegdepthError
from segdepth.data.streets import street_example, world
from segdepth.data.streets.render import draw_weather


def read_ply(path):
    """The vertices of a binary PLY file, read as its specification says."""
    header, body = path.read_bytes().split(b"\nend_header\n", 1)
    lines = [line.split() for line in header.decode("ascii").split("\n") if not line.startswith("comment ")]
    assert lines[:2] == [["ply"], ["format", "binary_little_endian", "1.0"]] and lines[2][:2] == ["element", "vertex"]
    types = {"float": "<f4", "int": "<i4", "uchar": "u1"}
    vertices = np.frombuffer(body, [(name, types[kind]) for _, kind, name in lines[3:]])
    assert len(vertices) == int(lines[2][2])
    return vertices


def labelled_room(**changes):
    labels = (room() == 1.5).long()
    return prediction_of(room(), **{"labels": labels, "entropy": torch.linspace(0, 1, 80).repeat(60, 1)} | changes)


def test_the_file_has_every_pixel_in_row_order_with_its_fields(tmp_path):
    prediction = labelled_room(camera=Camera(90, 70, 30.5, 33, width=80, height=60))
    prediction.points(trusted=False).save(tmp_path / "room.ply")
    found = read_ply(tmp_path / "room.ply").reshape(SIZE)
    rows, columns = np.indices(SIZE)
    np.testing.assert_allclose(found["x"] / found["z"] * 90 + 30.5, columns, atol=1e-4)
    np.testing.assert_allclose(found["y"] / found["z"] * 70 + 33, rows, atol=1e-4)
    np.testing.assert_array_equal(np.stack([found["red"], found["green"], found["blue"]], -1), prediction.image)
    expected = {
        "z": prediction.depth,
        "scalar_class": prediction.labels,
        "scalar_entropy": prediction.entropy,
        "scalar_depth_std": prediction.depth_var.sqrt(),
        "scalar_class_trusted": prediction.entropy <= 0.5,
    }
    for name, values in expected.items():
        np.testing.assert_array_equal(found[name], values)


@pytest.mark.parametrize("seed", range(3))
def test_a_streets_points_lie_on_its_surfaces(seed):
    example, random = street_example(seed, (192, 384)), Random(f"street {seed}")
    street, _ = world.plan_street(random), draw_weather(random)
    car = world.place_camera(random, street)
    cloud = prediction_of(example.depth, labels=example.labels, camera=example.camera).points()
    road = cloud.xyz[cloud.labels == world.ROAD]
    np.testing.assert_allclose(road[:, 1], car.height, atol=1e-3)
    # Seen at a grazing angle, the far road is as steep as a depth edge, and stays.
    assert len(road) > 0.98 * ((example.labels == world.ROAD) & (example.depth > 0)).sum()
    # In the street's own frame, every point of a building is on a face of one of the street's solids.
    x, y, z = cloud.xyz[cloud.labels == world.BUILDING][::40].double().numpy().T
    cos, sin = np.cos(car.yaw), np.sin(car.yaw)
    points = np.stack([car.x + cos * x + sin * z, car.height - y, cos * z - sin * x], 1)
    solids = [solid for solid in world.build_solids(random, street) if solid.label == world.BUILDING]
    boxes = world.Solids(solids)
    local = np.c_[points, np.ones(len(points))] @ np.linalg.inv(boxes.to_world).swapaxes(1, 2)
    outside = (local @ boxes.planes.swapaxes(1, 2)).max(2)
    assert len(points) > 20 and np.abs(outside).min(0).max() < 1e-3


def test_only_trusted_pixels_give_points():
    deviation = torch.full(SIZE, 0.05)
    deviation[:, 50:] = 0.5
    cloud = prediction_of(room(), deviation).points()
    assert torch.equal(cloud.mask, deviation < 0.1)
    assert torch.equal(cloud.xyz[:, 2], room()[:, :50].flatten())


def test_an_unfamiliar_image_gives_a_valid_empty_file(tmp_path):
    labelled_room(unfamiliar=True).points().save(tmp_path / "none.ply")
    assert len(read_ply(tmp_path / "none.ply")) == 0


@pytest.mark.parametrize(("size", "blur"), [((60, 80), 0.6), ((240, 320), 2), ((480, 640), 4)])
def test_no_points_fly_between_a_box_and_the_wall(size, blur):
    sharp = np.full(size, 4, np.float32)
    sharp[size[0] // 3 : -size[0] // 3, size[1] // 3 : -size[1] // 3] = 2
    prediction = prediction_of(torch.from_numpy(ndimage.gaussian_filter(sharp, blur)))

    def flying(cloud):
        return int(((cloud.xyz[:, 2] > 2.3) & (cloud.xyz[:, 2] < 3.6)).sum())

    assert flying(prediction.points()) <= 0.02 * flying(prediction.points(trusted=False))
    assert len(prediction.points()) > 0.9 * sharp.size


def test_a_sensors_noise_is_not_taken_for_edges():
    wall = 3 + 0.03 * torch.randn(480, 640, generator=torch.Generator().manual_seed(0))
    assert len(prediction_of(wall).points()) > 0.999 * wall.numel()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"camera": None}, "camera=.*fov="),
        ({"depth_kind": "inverse"}, "inverse depth.*known_depth="),
        ({"calibration": None}, "trusted=False"),
        ({"depth": None}, "predicts depth"),
        ({"depth": torch.ones(2, *SIZE)}, r"prediction\[i\]"),
    ],
)
def test_points_that_cannot_be_made_say_what_to_do(changes, message):
    with pytest.raises(SegdepthError, match=message):
        replace(prediction_of(room()), **changes).points()


@pytest.mark.parametrize(("kind", "name"), [("points", "scan.ply"), ("regions", "notes.csv")])
def test_only_our_own_files_are_replaced(tmp_path, kind, name):
    result, path = getattr(labelled_room(), kind)(), tmp_path / name
    path.write_text("ply\nthe user's own")
    with pytest.raises(SegdepthError, match="overwrite=True"):
        result.save(path)
    assert path.read_text() == "ply\nthe user's own"
    result.save(path, overwrite=True)
    result.save(path)
    assert path.stat().st_size > 100


def test_each_connected_region_has_a_row(tmp_path):
    labels = (room() == 1.5).long()
    labels[:4, 70:], labels[55, 60] = 1, 1  # a second box, and a speck
    prediction = labelled_room(labels=labels)
    wall, box, second = prediction.regions()
    assert (wall.name, wall.pixels, second.pixels, second.labels_trusted) == ("wall", 4800 - 625 - 41, 40, 0)
    assert (box.left, box.top, box.width, box.height, box.share) == (15, 20, 25, 25, pytest.approx(625 / 4800))
    factor = np.exp(1.645 * 0.12)
    assert (box.distance_low, box.distance, box.distance_high) == pytest.approx((1.5 / factor, 1.5, 1.5 * factor), 1e-3)
    assert (box.labels_trusted, box.depth_trusted) == (1, 1)
    assert len(prediction.regions(min_share=0)) == 4
    prediction.regions().save(tmp_path / "regions.csv")
    row = list(csv.DictReader((tmp_path / "regions.csv").read_text().splitlines()))[1]
    assert (row["name"], row["distance"], row["format"]) == ("'=box", "1.5", "1")


def test_regions_give_no_metres_for_relative_depth():
    box = labelled_room(depth_kind="relative", calibration=None).regions()[1]
    assert (box.pixels, box.distance, box.distance_low, box.depth_trusted) == (625, None, None, None)
