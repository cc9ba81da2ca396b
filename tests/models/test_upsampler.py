import torch
import torch.nn.functional as F
from scipy.ndimage import gaussian_filter

from segdepth.models.upsampler import Smoothing, Upsampler


def test_each_pixel_is_the_weighted_mean_of_the_cells_around_its_own():
    torch.manual_seed(0)
    upsampler, maps = Upsampler(6, 3), torch.randn(2, 5, 4, 7)
    weights = upsampler(torch.randn(2, 4, 7, 6), torch.rand(2, 3, 56, 98))
    assert weights.min() >= 0
    torch.testing.assert_close(weights.sum(-1), torch.ones(2, 4, 7, 9))
    around = F.unfold(F.pad(maps, (1, 1, 1, 1), mode="replicate"), 3).view(2, 5, 9, 4, 7)
    expected = F.pixel_shuffle(torch.einsum("bcnhw,bhwpn->bcphw", around, weights).flatten(1, 2), 3)
    torch.testing.assert_close(upsampler.mix(maps, weights), expected)


def test_it_starts_as_a_smooth_enlargement():
    torch.manual_seed(0)
    upsampler, ramp = Upsampler(6, 4), torch.arange(8.0).expand(1, 1, 8, 8)
    upsampler.guide[2].weight.data.zero_()
    enlarged = upsampler.mix(ramp, upsampler(torch.randn(1, 8, 8, 6), torch.rand(1, 3, 64, 64)))
    torch.testing.assert_close(enlarged, F.interpolate(ramp, scale_factor=4, mode="bilinear"), atol=0.15, rtol=0)


def test_smoothing_is_a_gaussian_blur_on_a_plain_surface():
    maps = torch.randn(2, 3, 9, 11, generator=torch.Generator().manual_seed(0))
    smoothed = Smoothing(torch.full((2, 3, 36, 44), 0.3), (9, 11), radius=2)(maps)
    torch.testing.assert_close(smoothed.numpy(), gaussian_filter(maps, 2, mode="nearest", radius=2, axes=(2, 3)))


def test_smoothing_keeps_a_step_where_the_image_has_an_edge():
    step = (torch.arange(12) >= 5).float().expand(1, 3, 8, 12)
    torch.testing.assert_close(Smoothing(0.3 * step, (8, 12), radius=2)(step), step)
