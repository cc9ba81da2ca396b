import math
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from segdepth.core.devices import derive_seed
from segdepth.core.errors import SegdepthError
from segdepth.core.example import VOID, image_digest
from segdepth.core.progress import watching
from segdepth.data.layouts import open_dataset
from segdepth.data.streets import DOMAIN, street_example, write_streets
from segdepth.data.streets.render import rasterise, surface_at
from segdepth.data.streets.world import CarCamera, Solid, Solids

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
ROAD, SKY = DOMAIN.classes.index("road"), DOMAIN.classes.index("sky")
GREY = (0.5, 0.5, 0.5)
SMALL = (12, 24)


@pytest.fixture(scope="module")
def examples():
    return [street_example(seed) for seed in range(24)]


def contains(solid, x, y, z):
    x, y, z = x - solid.base[0], y - solid.base[1], z - solid.base[2]
    x, z = x * math.cos(solid.turn) - z * math.sin(solid.turn), x * math.sin(solid.turn) + z * math.cos(solid.turn)
    x, y, z = 2 * x / solid.size[0], y / solid.size[1], 2 * z / solid.size[2]
    if solid.ellipsoid:
        return x**2 + (2 * y - 1) ** 2 + z**2 <= 1
    return (y >= 0) & (y <= 1) & (abs(x) <= 1 + y * (solid.taper[0] - 1)) & (abs(z) <= 1 + y * (solid.taper[1] - 1))


def march(solids, camera, size, step):
    """The first solid and its depth, found by walking along every ray."""
    focal = camera.focal * math.hypot(*size)
    row, column, depth = np.meshgrid(*map(np.arange, size), np.arange(step, 16, step), indexing="ij", sparse=True)
    right, up = depth * (column + 0.5 - size[1] / 2) / focal, depth * (camera.horizon * size[0] - row - 0.5) / focal
    cos, sin = math.cos(camera.yaw), math.sin(camera.yaw)
    points = (camera.x + cos * right + sin * depth, camera.height + up, cos * depth - sin * right)
    firsts = np.array([np.where(contains(solid, *points), depth, np.inf).min(2) for solid in solids])
    return np.where(np.isfinite(firsts.min(0)), firsts.argmin(0), -1), firsts.min(0)


@pytest.mark.parametrize("seed", range(6))
def test_the_rasteriser_agrees_with_marching_along_rays(seed):
    draw = np.random.default_rng(seed).uniform
    camera, size = CarCamera(draw(-1, 1), 1.5, draw(-0.3, 0.3), draw(0.4, 0.6), 0.6), (15, 22)
    solids = [Solid((0, -1, 0), (9, 1, 18), 0, GREY)]  # reaches behind the camera
    for index in range(6):
        base, taper = (draw(-4, 4), draw(0, 2), draw(5, 10)), draw(0.1, 1, 2)
        solids.append(Solid(base, draw(1, 3, 3), 0, GREY, ellipsoid=index % 2 == 0, taper=taper, turn=draw(0, 6)))

    owner, nearness = rasterise(Solids(solids), camera.view(size), size)
    true_owner, true_depth = march(solids, camera, size, step=0.005)
    assert len(np.unique(true_owner)) >= 5
    assert (owner != true_owner).sum() <= 1  # a ray can graze a corner between two steps
    both = (owner == true_owner) & (owner >= 0)
    np.testing.assert_allclose(1 / nearness[both], true_depth[both] - 0.0025, atol=0.0026)


def test_normals_are_those_of_a_pyramid_and_a_sphere():
    pyramid = Solid((0, 0, 0), (2, 1, 2), 0, GREY, taper=(0, 0))
    sphere = Solid((0, 0, 0), (2, 2, 2), 0, GREY, ellipsoid=True, turn=1.0)
    points = np.array([(0.5, 0.5, 0.1), (0.1, 0.5, -0.5), (0.6, 1.8, 0)], dtype=np.float32).T
    surface = surface_at(Solids([pyramid, sphere]), np.array([2, 1]), points, np.ones(3))
    slant = math.sqrt(0.5)
    np.testing.assert_allclose(surface.normal.T, [(slant, slant, 0), (0, slant, -slant), (0.6, 0.8, 0)], atol=1e-6)


def test_the_road_is_a_level_plane_at_a_car_camera_height(examples):
    for example in examples:
        rows, columns = np.nonzero(((example.labels == ROAD) & (example.depth > 0)).numpy())
        inverse = 1 / example.depth.numpy()[rows, columns]
        slope, offset = np.polyfit(rows, inverse, 1)
        np.testing.assert_allclose(slope * rows + offset, inverse, atol=1e-6)
        assert 0.4 < -offset / slope / 96 < 0.6  # the horizon
        assert 1.2 * 130 < 1 / slope < 2 * 160  # the camera's height times its focal length


def test_the_image_shows_what_the_labels_say(examples):
    images, labels = torch.stack([s.image for s in examples]).float(), torch.stack([s.labels for s in examples])
    colour = {name: images[labels == index].mean(0) for index, name in enumerate(DOMAIN.classes)}
    assert colour["sky"].argmax() == 2 and colour["sky"].sum() > 1.5 * colour["road"].sum()
    assert colour["grass"].argmax() == colour["tree"].argmax() == 1


def test_every_class_occurs_with_some_void_and_some_missing_depth(examples):
    labels, depth = torch.stack([s.labels for s in examples]), torch.stack([s.depth for s in examples])
    assert labels.unique().tolist() == [VOID, *range(len(DOMAIN.classes))]
    assert 0.001 < (labels == VOID).float().mean() < 0.05
    assert not depth[labels == SKY].any()
    assert 0.01 < (depth[labels != SKY] == 0).float().mean() < 0.15


def test_position_alone_is_a_poor_guess(examples):
    labels = torch.stack([example.labels for example in examples])
    assert (labels == labels.mode(0).values).float().mean() < 0.7


def test_a_seed_gives_the_same_street_at_every_size():
    small, again, large = street_example(5, (32, 64)), street_example(5, (32, 64)), street_example(5, (96, 192))
    assert torch.equal(small.image, again.image)
    # A third of the size has its pixel centres on those of every third pixel. Only the rims of trees differ.
    assert (small.labels == large.labels[1::3, 1::3]).float().mean() > 0.97
    depth = large.depth[1::3, 1::3]
    both = (small.depth > 0) & (depth > 0)
    assert torch.isclose(small.depth[both], depth[both], rtol=1e-3).float().mean() > 0.97


@given(st.integers(-(2**70), 2**70), st.integers(1, 40), st.integers(1, 40))
def test_any_seed_and_size_gives_a_well_formed_scene(seed, height, width):
    example = street_example(seed, (height, width))
    assert (example.image.shape, example.image.dtype) == ((height, width, 3), torch.uint8)
    assert (example.labels.shape, example.labels.dtype) == ((height, width), torch.int16)
    assert (example.depth.shape, example.depth.dtype) == ((height, width), torch.float32)
    assert example.depth.min() >= 0 and example.depth.max() <= 130


@pytest.mark.parametrize("size", [(0, 8), (8, -1), (8, 5000), (8.0, 8), (8,)])
def test_an_impossible_size_is_refused(size, tmp_path):
    with pytest.raises(SegdepthError, match=r"size = .* from 1 to 2048"):
        write_streets(tmp_path, train=1, test=1, size=size)
    assert not any(tmp_path.iterdir())


def test_a_negative_count_is_refused(tmp_path):
    with pytest.raises(SegdepthError, match="test = -1"):
        write_streets(tmp_path, train=1, test=-1)


def test_the_folder_reads_back_as_the_examples(tmp_path):
    write_streets(tmp_path, train=2, test=1, size=SMALL)
    expected = [street_example(derive_seed(0, *key), SMALL) for key in [("train", 0), ("train", 1), ("test", 0)]]

    dataset = open_dataset(tmp_path)
    assert dataset.domain == DOMAIN
    for read, made in zip([*dataset.split("train"), *dataset.split("test")], expected, strict=True):
        assert torch.equal(read.image, made.image) and torch.equal(read.labels, made.labels)
        torch.testing.assert_close(read.depth, made.depth, atol=0.00101, rtol=0)


def test_no_frame_recurs_across_splits_or_seeds(tmp_path):
    digests = set()
    for seed in (0, 1):
        write_streets(tmp_path / str(seed), train=2, test=2, size=SMALL, seed=seed)
        dataset = open_dataset(tmp_path / str(seed))
        digests |= {image_digest(example.image) for name in dataset.splits for example in dataset.split(name)}
    assert len(digests) == 8


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_an_interrupted_folder_is_no_dataset_until_a_rerun_finishes_it(tmp_path):
    write_streets(tmp_path / "whole", train=2, test=2, size=SMALL)

    def interrupt(amount=1, note=""):
        raise KeyboardInterrupt

    with watching(lambda *_: nullcontext(interrupt)), pytest.raises(KeyboardInterrupt):
        write_streets(tmp_path / "cut", train=2, test=2, size=SMALL)
    assert not (tmp_path / "cut" / "dataset.toml").exists()
    finished = {path: path.stat().st_ino for path in (tmp_path / "cut").rglob("*.png")}
    for _ in range(2):
        write_streets(tmp_path / "cut", train=2, test=2, size=SMALL)
    assert len(finished) == 3 and all(path.stat().st_ino == inode for path, inode in finished.items())
    assert contents(tmp_path / "cut") == contents(tmp_path / "whole")


def test_a_folder_with_other_content_is_left_alone(tmp_path):
    write_streets(tmp_path / "streets", train=1, test=1, size=SMALL)
    before = contents(tmp_path)
    with pytest.raises(SegdepthError, match="seed was 0 and is now 4"):
        write_streets(tmp_path / "streets", train=1, test=1, size=SMALL, seed=4)
    for taken in (tmp_path, tmp_path / "streets" / "dataset.toml"):
        with pytest.raises(SegdepthError, match="not an empty folder"):
            write_streets(taken, train=1, test=1, size=SMALL)
    assert contents(tmp_path) == before
