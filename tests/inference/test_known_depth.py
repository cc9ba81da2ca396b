"""Known depths: what they correct, what they leave, and what is trusted afterwards."""

import numpy as np
import pytest
import tiny
import torch
from inference.scenes import DEVIATION, SIZE, prediction_of, room, sampled, with_errors
from PIL import Image

import segdepth
from segdepth import Camera, Predictor, SegdepthError
from segdepth.inference.known_depth import apply_known_depth, read_known_depth

TRUTH = room()
ACCELERATORS = [name for name, there in (("cuda", torch.cuda), ("mps", torch.backends.mps)) if there.is_available()]


def log_error(prediction, where=...):
    return float((prediction.depth / TRUTH).log()[where].square().mean().sqrt())


def deviation(prediction):
    return prediction.depth_var.sqrt() / prediction.depth


def only(*index):
    known = torch.zeros(SIZE)
    known[index] = TRUTH[index]
    return known


def test_more_points_give_smaller_errors_and_intervals_still_cover():
    errors = []
    for count in (0, 1, 20, 200):
        squares, covered = [], []
        for seed in range(20):
            known = sampled(TRUTH, count, seed)
            after = apply_known_depth(prediction_of(with_errors(TRUTH, seed)), known)
            squares.append(log_error(after, known == 0) ** 2)
            covered.append(((after.depth_low <= TRUTH) & (after.depth_high >= TRUTH))[known == 0].float().mean())
        errors.append(np.mean(squares) ** 0.5)
        assert 0.83 < np.mean(covered) < 0.98
    assert errors == sorted(errors, reverse=True)
    assert errors[2] < 0.65 * errors[0] and errors[3] < 0.25 * errors[0]


def test_one_measurement_is_tight_nearby_and_changes_little_far_away():
    before = prediction_of(TRUTH * 1.15)
    after = apply_known_depth(before, only(22, 17))
    assert after.depth[22, 17] == pytest.approx(1.5, rel=0.005)
    assert deviation(after)[22, 17] == pytest.approx(0.01, rel=0.05)
    assert deviation(after)[23, 18] < DEVIATION / 3
    assert deviation(after)[-1, -1] == pytest.approx(DEVIATION, rel=0.15)
    assert after.depth[-1, -1] == pytest.approx(float(before.depth[-1, -1]), rel=0.05)
    torch.testing.assert_close(after.depth_var_epistemic, after.depth_var / 4)
    assert torch.equal(before.depth, TRUTH * 1.15)


@pytest.mark.parametrize("noise", [0, 0.05, DEVIATION, 0.3])
def test_a_measurement_is_weighed_against_the_model_by_its_noise(noise):
    after = apply_known_depth(prediction_of(TRUTH * 1.1), only(30, 60), noise)
    left = noise**2 / (noise**2 + DEVIATION**2)  # the product of two Gaussians
    assert after.depth[30, 60] == pytest.approx(float(TRUTH[30, 60]) * 1.1**left, rel=1e-3)
    assert deviation(after)[30, 60] == pytest.approx(DEVIATION * left**0.5, abs=2e-3)


@pytest.mark.parametrize("count", [20, 200, 4000])
def test_wild_points_are_outvoted(count):
    before, known = prediction_of(with_errors(TRUTH)), sampled(TRUTH, count)
    wild = known.clone()
    places = known.view(-1).nonzero()[:, 0][np.random.default_rng(0).choice(count, count // 10, replace=False)]
    wild.view(-1)[places] *= 3
    clean, after = apply_known_depth(before, known), apply_known_depth(before, wild)
    assert log_error(after, known == 0) < 1.3 * log_error(clean, known == 0) + 0.005
    assert ((after.depth / TRUTH).view(-1)[places] < 1.25).float().mean() > 0.98


def test_a_dense_map_is_kept_with_what_the_model_missed_and_its_hole_is_filled():
    before, known = prediction_of(with_errors(TRUTH)), TRUTH.clone()
    known[5:55, 48:51] = 0.8  # a pole that the model did not see
    known[:, 60:] = torch.nan
    after = apply_known_depth(before, known.numpy().astype(np.float64))
    torch.testing.assert_close(after.depth[8:52, :60], known[8:52, :60], rtol=0.025, atol=0)
    assert deviation(after)[8:52, :60].max() <= 0.0101
    assert log_error(after, np.s_[:, 60:70]) < log_error(before, np.s_[:, 60:70])
    assert deviation(after)[:, 61].mean() < deviation(after)[:, -1].mean()


def test_a_large_dense_map_is_thinned():
    truth = torch.linspace(2, 4, 1200).repeat(900, 1)  # a covariance of all its pixels would take terabytes
    known = truth.clone()
    known[400:500, 500:600] = 0
    torch.testing.assert_close(apply_known_depth(prediction_of(truth * 1.3), known).depth, truth, rtol=0.01, atol=0)


def test_an_unfamiliar_image_is_trusted_as_far_as_the_measurements_bear_it_out():
    before = prediction_of(with_errors(TRUTH) * 1.6, unfamiliar=True)
    assert not before.depth_trusted.any()
    after = apply_known_depth(before, sampled(TRUTH, 60))
    assert after.unfamiliar and after.depth_trusted.float().mean() > 0.8
    assert log_error(after, after.depth_trusted) < 0.06
    one = apply_known_depth(before, only(30, 60))
    assert one.depth_trusted[30, 60] and one.depth_trusted.float().mean() < 0.1


@pytest.mark.parametrize("pixels", [([30], [5]), ([30, 50], [5, 8])])
@pytest.mark.parametrize("scale_there", [1, 1.6])
def test_one_or_two_points_confirm_no_wrong_scale_where_the_model_is_sure(pixels, scale_there):
    depth, deviations = TRUTH * 1.6, torch.full(SIZE, 0.04)
    depth[:, :12], deviations[:, :12] = TRUTH[:, :12] * scale_there, 0.3
    after = apply_known_depth(prediction_of(depth, deviations, unfamiliar=True), only(*pixels))
    assert after.depth_trusted[pixels].all()
    assert (after.depth / TRUTH)[after.depth_trusted].max() < 1.25


@pytest.mark.parametrize("unfamiliar", [False, True])
def test_depth_that_the_measurements_contradict_loses_its_trust(unfamiliar):
    nonsense = TRUTH * torch.randn(SIZE, generator=torch.Generator().manual_seed(0)).mul(0.5).exp()
    before, known = prediction_of(torch.full(SIZE, 3.0), unfamiliar=unfamiliar), sampled(nonsense, 100)
    after = apply_known_depth(before, known)
    assert after.depth_trusted[known == 0].float().mean() < 0.05
    assert ((after.depth_low <= nonsense) & (nonsense <= after.depth_high)).float().mean() > 0.7


@pytest.mark.parametrize(("kind", "values"), [("relative", TRUTH * 1e-4), ("inverse", 700 / TRUTH - 90)])
def test_relative_depth_without_a_variance_gets_its_metres(kind, values):
    before = prediction_of(values, depth_kind=kind, depth_var=None, depth_var_epistemic=None, calibration=None)
    known = sampled(TRUTH, 20)
    known[0, 0] = 3 * TRUTH[0, 0]
    after = apply_known_depth(before, known)
    assert after.depth_kind == "metric" and log_error(after) < 0.01
    assert after.depth_var.min() > 0 and after.depth_trusted is None
    assert apply_known_depth(before, torch.zeros(SIZE)).depth_kind == kind


def test_one_point_scales_relative_depth_but_cannot_settle_inverse_depth():
    assert log_error(apply_known_depth(prediction_of(TRUTH * 7, depth_kind="relative"), only(3, 4))) < 1e-4
    with pytest.raises(SegdepthError, match="one near and one far"):
        apply_known_depth(prediction_of(1 / TRUTH, depth_kind="inverse"), only(3, 4))


@pytest.mark.parametrize(
    ("known", "noise", "message"),
    [
        (np.ones(SIZE, np.uint16), 0.01, "floats, in metres"),
        (TRUTH * 1000, 0.01, "probably not in metres.*millimetres"),
        (TRUTH * 100, 0.01, "probably not in metres.*centimetres"),
        (TRUTH.T, 0.01, r"shape \(80, 60\)"),
        (-TRUTH, 0.01, "negative"),
        ("depth.png", 0.01, "got str"),
        (TRUTH, float("nan"), "known_depth_noise"),
    ],
)
def test_bad_measurements_are_refused(known, noise, message):
    with pytest.raises(SegdepthError, match=message):
        apply_known_depth(prediction_of(TRUTH), known, noise)


def test_the_rotated_bits_of_sun_rgbd_are_not_taken_for_millimetres(tmp_path):
    millimetres = (TRUTH * 1000).numpy().astype(np.uint16)
    Image.fromarray(millimetres << 3).save(file := tmp_path / "depth.png")
    with pytest.raises(SegdepthError, match="SUN RGB-D"):
        read_known_depth(file, 0.001)
    torch.testing.assert_close(read_known_depth(file, 0.000125), TRUTH, rtol=0, atol=0.0011)


@pytest.mark.parametrize("size", [(1, 1), (1, 700), (700, 2)])
def test_any_image_shape_works(size):
    after = apply_known_depth(prediction_of(torch.full(size, 2.0)), torch.full(size, 2.2), noise=0)
    torch.testing.assert_close(after.depth, torch.full(size, 2.2))


def test_images_lists_batches_and_streams_agree(mit):
    predictor, images = Predictor(tiny.network(mit)), tiny.images(2, *SIZE)
    camera, known = Camera(140, width=160, height=120), torch.stack([sampled(TRUTH, 9), torch.zeros(SIZE)])
    singles = [predictor(image, camera=camera, known_depth=each) for image, each in zip(images, known, strict=True)]
    torch.testing.assert_close(singles[0].depth[known[0] > 0].median(), TRUTH[known[0] > 0].median(), rtol=0.05, atol=0)
    batch = predictor.batch(images, camera=camera, known_depth=known)
    listed = predictor(list(images), camera=camera, known_depth=[known[0], None])
    streamed = predictor.stream(iter(images), camera=camera, known_depth=iter(known))
    for others in ([batch[0], batch[1]], listed, streamed):
        for single, other in zip(singles, others, strict=True):
            assert other.camera == Camera(70, width=80, height=60)
            torch.testing.assert_close(other.depth, single.depth, rtol=1e-3, atol=1e-3)
            torch.testing.assert_close(other.depth_var, single.depth_var, rtol=1e-2, atol=1e-4)
    with pytest.raises(SegdepthError, match="each of the 2 images"):
        predictor(list(images), known_depth=known[0])
    with pytest.raises(SegdepthError, match="ended after 1"):
        list(predictor.stream(images, known_depth=[None]))


def test_the_camera_comes_from_the_argument_then_the_field_of_view_then_exif(mit, tmp_path):
    predictor, photo, exif = Predictor(tiny.network(mit)), tmp_path / "photo.jpg", Image.Exif()
    exif.get_ifd(0x8769)[0xA405] = 26  # the focal length on 35 mm film, whose diagonal is 43.27 mm
    Image.fromarray(tiny.images(1, *SIZE)[0].numpy()).save(photo, exif=exif)
    assert predictor(photo).camera.fx == pytest.approx(26 * 100 / 43.27, rel=1e-3)
    assert predictor(photo, fov=90).camera.fx == pytest.approx(40)
    assert predictor(photo, fov=90, camera=Camera(55, width=80, height=60)).camera.fx == 55
    assert predictor(tiny.images()[0]).camera is None


def test_a_wrapped_relative_model_gets_its_metres():
    predictor = segdepth.wrap(lambda images: images[:, 0] * 5 + 1, depth="relative")
    image = tiny.images(1, *SIZE)[0]
    truth = (image[..., 0] / 255 * 5 + 1) * 0.6
    with pytest.raises(SegdepthError, match="known_depth"):
        predictor(image, fov=60).points(trusted=False)
    after = predictor(image, fov=60, known_depth=sampled(truth, 5))
    torch.testing.assert_close(after.points(trusted=False).xyz[:, 2], truth.flatten(), rtol=1e-3, atol=0)


@pytest.mark.parametrize("device", ACCELERATORS)
@pytest.mark.parametrize("count", [1, 20, 3000])
def test_an_accelerator_gives_the_same(device, count):
    depth, known = with_errors(TRUTH), sampled(TRUTH, count)
    there = prediction_of(depth.to(device), unfamiliarity=torch.zeros((), device=device))
    expected, found = apply_known_depth(prediction_of(depth), known), apply_known_depth(there, known)
    assert found.depth.device.type == found.depth_trusted.device.type == device
    torch.testing.assert_close(found.depth.cpu(), expected.depth, rtol=1e-3, atol=0)
    torch.testing.assert_close(found.depth_var.cpu(), expected.depth_var, rtol=1e-2, atol=0)
    assert len(found.points()) == pytest.approx(len(expected.points()), rel=0.01)
