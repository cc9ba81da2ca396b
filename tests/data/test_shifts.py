import json
import math
import pickle
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from segdepth.core.domain import Domain
from segdepth.core.errors import SegdepthError
from segdepth.core.example import Example
from segdepth.data.dataset import ExampleFiles, MapFile, Split
from segdepth.data.shifts import make_shift
from segdepth.data.streets import DOMAIN, street_example
from segdepth.data.weather import dense_depth, streaks

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
OUTSIDE = Domain("Outside", ("ground", "Sky"), depth_range=(0.1, 100))
LADDERS = [
    ["fog:0.125", "fog:0.25", "fog:0.5", "fog:1.5"],
    ["rain:1", "rain:2", "rain:3"],
    *([f"{kind}:{level}" for level in range(1, 6)] for kind in ("noise", "blur", "dark", "jpeg")),
]
KINDS = [ladder[-1] for ladder in LADDERS]


def split_of(examples, domain=OUTSIDE, reads=None):
    """A split over examples in memory. `reads` collects the id of each that is read."""
    by_id = {example.id: example for example in examples}

    def part(name, role):
        def read(path):
            if reads is not None:
                reads.add(name)
            return getattr(by_id[name], role)

        return None if getattr(by_id[name], role) is None else MapFile(Path(__file__), read)

    def locate(name):
        return ExampleFiles(name, *(part(name, role) for role in ("image", "labels", "depth")))

    return Split("test", domain, tuple(by_id), locate)


def wall(depth, grey=0, size=(48, 64), name="wall"):
    image = torch.full((*size, 3), grey, dtype=torch.uint8)
    return Example(name, image, torch.zeros(size, dtype=torch.int16), torch.ones(size) * depth)


def shifted(text, example, domain=OUTSIDE):
    return make_shift(text, split_of([example], domain), 0)(example).image.numpy().astype(float)


@pytest.fixture(scope="module")
def streets():
    return split_of([street_example(seed) for seed in range(3)], DOMAIN)


def test_fog_follows_the_optical_model_and_hides_the_sky():
    example = wall(torch.linspace(1, 150, 64))
    example.image[:] = torch.randint(0, 256, example.image.shape, generator=torch.Generator().manual_seed(0))
    example.labels[:8] = 1
    foggy = shifted("fog:beta=0.02", example)

    light = foggy[0, 0]
    assert (foggy[:8] == light).all() and light.min() > 140
    transmission = np.exp(-0.02 * example.depth.numpy())[8:, :, None]
    np.testing.assert_allclose(foggy[8:], example.image.numpy()[8:] * transmission + light * (1 - transmission), atol=1)


def test_fog_takes_its_brightness_from_the_palest_patch_and_not_from_a_white_border_or_speck():
    example = wall(50, grey=255)
    example.image[2:-2, 2:-2], example.image[10:20, 10:20], example.image[30, 30] = 40, 190, 255
    assert (shifted("fog:100", example) == 190).all()


@pytest.mark.parametrize("text", ["fog:0.5", "rain:2"])
def test_a_grade_does_to_a_room_what_it_does_to_a_street(text):
    ramp = torch.linspace(0.2, 1.8, 64)
    np.testing.assert_allclose(shifted(text, wall(2.5 * ramp)), shifted(text, wall(25 * ramp)), atol=1)


def test_on_a_street_the_grades_are_the_papers_values():
    street, room = split_of([wall(25)]), split_of([wall(2.5)])
    assert [make_shift(f"fog:{g}", street, 0).settings["beta"] for g in (0.125, 0.25, 0.5)] == [0.005, 0.01, 0.02]
    for level, expected in enumerate([(0.01, 0.005), (0.02, 0.01), (0.03, 0.015)], 1):
        for shift in (make_shift(f"rain:{level}", street, 0), make_shift(f"rain:paper={level}", room, 0)):
            assert (shift.settings["alpha"], shift.settings["beta"]) == expected


def test_the_median_is_of_valid_depth_in_a_bounded_sample_whatever_the_order():
    examples = [wall(torch.tensor([1 + i / 100, 0, 500, math.nan]), size=(2, 4), name=f"{i:03}") for i in range(401)]
    reads = set()
    settings = make_shift("fog:1", split_of(examples, reads=reads), 0).settings
    assert settings["median_depth"] == pytest.approx(3, abs=0.05)
    assert len(reads) == 32
    assert make_shift("fog:1", split_of(examples[7:] + examples[:7]), 0).settings == settings


def test_a_hole_beside_an_object_gets_the_depth_of_what_it_looks_like():
    example = wall(40, grey=200, size=(300, 400))
    example.image[:, 200:], example.depth[:, 200:], example.depth[:, 192:200] = 30, 5, 0
    np.testing.assert_allclose(dense_depth(example, 1, 20)[:, 192:200], 40, rtol=0.01)
    assert not example.depth[:, 192:200].any()


def test_sparse_depth_of_a_road_is_completed():
    truth = (300 / torch.linspace(10, 60, 96))[:, None].expand(96, 128)
    measured = torch.rand(96, 128, generator=torch.Generator().manual_seed(0)) < 0.05
    filled = dense_depth(wall(truth * measured, size=(96, 128)), 1, 10)
    assert np.array_equal(filled[measured], truth[measured])
    assert np.abs(filled / truth.numpy() - 1).mean() < 0.02


def test_without_labels_a_bright_hole_at_the_top_is_sky_but_only_outdoors():
    example = replace(wall(20, grey=90), labels=None)
    example.image[:10, :30], example.image[:10, 40:], example.image[30:35] = 220, 20, 220
    example.depth[:10, :30] = example.depth[:10, 40:] = example.depth[30:35] = 0
    expected = np.full((48, 64), 20.0)
    np.testing.assert_allclose(dense_depth(example, None, median=3), expected)
    expected[:10, :30] = np.inf
    np.testing.assert_allclose(dense_depth(example, None, median=20), expected)


def test_a_frame_with_no_measurement_lies_at_the_median():
    shift = make_shift("fog:0.5", split_of([wall(7)]), 0)
    assert torch.equal(shift(wall(0)).image, shift(wall(7)).image)


def test_rain_is_a_veil_with_streaks_that_fade_with_depth():
    light, opacities = shifted("fog:100", wall(1)).mean(), []
    for depth in (5, 45):
        veil, rainy = light * (1 - math.exp(-0.015 * depth)), shifted("rain:paper=3", wall(depth, size=(200, 300)))
        assert rainy.min() == round(veil)
        opacities.append((rainy - veil) / (255 - veil))
    near, far = opacities
    clear_streaks = near > 0.2  # rounding to bytes distorts the faint ones
    assert far[clear_streaks].sum() / near[clear_streaks].sum() == pytest.approx(math.exp(-0.03 * (45 - 9)), rel=0.02)


@pytest.mark.parametrize("size", [(96, 192), (480, 640), (1800, 300)])
def test_streaks_fall_downwards_and_cover_the_same_share_at_any_size(size):
    pattern = streaks(size, 0.05, np.random.default_rng(0))
    assert pattern.mean() == pytest.approx(0.05, rel=0.15)
    assert np.abs(np.diff(pattern, axis=1)).mean() > 2 * np.abs(np.diff(pattern, axis=0)).mean()


def test_camera_faults_have_their_stated_strength():
    assert shifted("noise:3", wall(1, grey=128)).std() == pytest.approx(0.08 * 255, rel=0.03)
    assert (shifted("dark:2", wall(1, grey=200)) / 200) ** 2.2 == pytest.approx(1 / 8, rel=0.02)
    edge = wall(1, size=(300, 400))
    edge.image[:, 200:] = 255
    expected = ndimage.gaussian_filter1d(edge.image.numpy().astype(float), 0.008 * 500, axis=1)
    np.testing.assert_allclose(shifted("blur:4", edge), expected, atol=4)


@pytest.mark.parametrize("ladder", LADDERS, ids=KINDS)
def test_each_level_changes_the_image_more(ladder, streets):
    example = streets[0]
    changes = [(make_shift(text, streets, 0)(example).image.float() - example.image).abs().mean() for text in ladder]
    assert all(weaker < stronger for weaker, stronger in pairwise([0, *changes]))


@pytest.mark.parametrize("text", KINDS)
def test_only_the_image_changes_and_the_record_says_simulated(text, streets):
    shift, example = make_shift(text, streets, 3), street_example(0)
    result = pickle.loads(pickle.dumps(shift))(example)
    for role in ("image", "labels", "depth"):
        assert torch.equal(getattr(example, role), getattr(streets[0], role))
    assert (result.id, result.labels, result.depth) == (example.id, example.labels, example.depth)
    assert shift.label.startswith("simulated ")
    assert json.loads(json.dumps(shift.settings, allow_nan=False)) == shift.settings
    assert shift.settings["simulated"] is True


@pytest.mark.parametrize("text", ["rain:2", "noise:2"])
def test_randomness_depends_on_the_seed_and_the_id_and_not_on_the_order(text, streets):
    shift, example = make_shift(text, streets, 0), streets[0]
    first = shift(example).image
    assert not torch.equal(shift(replace(example, id="other")).image, first)
    assert not torch.equal(make_shift(text, streets, 1)(example).image, first)
    assert torch.equal(shift(example).image, first)


@given(st.integers(1, 20), st.integers(1, 20), st.integers(0, 2**32), st.booleans())
def test_any_size_and_any_holes_give_an_image(height, width, seed, labelled):
    rng, size = np.random.default_rng(seed), (height, width)
    image = torch.from_numpy(rng.integers(0, 256, (*size, 3), dtype=np.uint8))
    labels = torch.from_numpy(rng.integers(-1, 2, size, dtype=np.int16)) if labelled else None
    depth = torch.from_numpy(rng.choice([0, -1, np.nan, np.inf, 1e-3, 5, 1e6], size).astype(np.float32))
    for text in KINDS:
        result = make_shift(text, split_of([wall(20)]), -seed)(Example("any", image, labels, depth)).image
        assert (result.shape, result.dtype) == (image.shape, torch.uint8)


@pytest.mark.parametrize(
    "text",
    [
        *("", "snow:1", "fog", "fog:", "fog:thick", "fog:0", "fog:-1", "fog:nan", "fog:inf", "fog:alpha=1"),
        *("fog:beta=", "fog:1:2", "rain:0", "rain:4", "rain:1.5", "rain:beta=1", "noise:6", "blur:0", "dark:paper=1"),
    ],
)
def test_a_wrong_text_is_named_and_the_choices_are_listed(text, streets):
    with pytest.raises(SegdepthError) as raised:
        make_shift(text, streets, 0)
    assert all(word in str(raised.value) for word in (f'shift="{text}"', "fog:beta=", "rain:", "noise", "blur", "jpeg"))


def test_case_and_spaces_do_not_matter(streets):
    assert make_shift(" Fog: Beta = 1e-2 ", streets, 0) == make_shift("fog:beta=0.01", streets, 0)


@pytest.mark.parametrize("text", ["fog:beta=0.01", "rain:1"])
def test_weather_without_depth_is_refused_before_any_work(text):
    flat = replace(wall(1, name="flat"), depth=None)
    for split, message in [
        (split_of([flat], Domain("Pets", ("cat",))), "Pets has none"),
        (split_of([wall(1), flat]), "1 of its 2 frames, such as flat"),
        (split_of([wall(3000)]), "none in depth_range"),
    ]:
        with pytest.raises(SegdepthError, match=f"Simulated {text[:3]}.*{message}.*noise, blur"):
            make_shift(text, split, 0)
    with pytest.raises(SegdepthError, match="the frame flat has none"):
        make_shift(text, split_of([wall(1)]), 0)(flat)


def test_camera_faults_read_no_frame_and_need_no_truth():
    reads, bare = set(), Example("bare", wall(1, grey=100).image)
    assert make_shift("dark:1", split_of([bare], Domain("Pets"), reads), 0)(bare).image.max() < 100
    assert not reads


def test_an_image_too_wide_for_jpeg_is_refused():
    with pytest.raises(SegdepthError, match="wall has a side of 70000 pixels"):
        shifted("jpeg:1", wall(1, size=(1, 70_000)))
