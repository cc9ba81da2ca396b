"""From an image to its fused prediction, by each method."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from transformers import DepthAnythingConfig, DepthAnythingForDepthEstimation, Dinov2Config

import segdepth
from segdepth import Prediction, Predictor
from segdepth.models.preprocess import to_pixels

from .measuring import Row, Work, apart, in_turns, peak_gigabytes, product_gigaflops
from .plain import Plain, predict
from .setting import Setting

TOLERANCE = 1e-4


def passes(setting: Setting) -> Iterator[Row]:
    network, images = setting.network(), setting.images()
    single, heads = (partial(Predictor(one).batch, images) for one in (network, setting.network(heads=setting.count)))
    plain = partial(predict, [Plain(network)], images)
    _warm_up(setting, single, heads)
    difference = _difference(single(), plain())
    one, many, baseline = in_turns([single, heads, plain], 3 * setting.rounds, setting.device)
    details = {"difference": difference, "gigaflops": _gigaflops(setting, single)}
    yield Row("one pass ÷ one plain pass", setting.target(0.3, 0.5), "s", one, baseline, details)
    details = {"gigaflops": _gigaflops(setting, heads)}
    yield Row(f"{setting.count} heads ÷ one plain pass", setting.target(0.8, 1.5), "s", many, baseline, details)


def members(setting: Setting) -> Iterator[Row]:
    networks, images = [setting.network(seed) for seed in range(setting.count)], setting.images()
    ours, plain = partial(Predictor(*networks).batch, images), partial(predict, list(map(Plain, networks)), images)
    _warm_up(setting, ours)
    details = {"difference": _difference(ours(), plain()), "gigaflops": _gigaflops(setting, ours)}
    times = in_turns([ours, plain], setting.rounds, setting.device)
    yield Row(f"{setting.count} members ÷ as many plain passes", setting.target(0.3, 0.45), "s", *times, details)


def dropout(setting: Setting) -> Iterator[Row]:
    network, images = setting.network(mc_dropout=0.2), setting.images()
    ours, plain = partial(Predictor(network, samples=setting.count).batch, images), Plain(network).sampling()
    _warm_up(setting, ours)
    details = {"gigaflops": _gigaflops(setting, ours)}
    predict([plain], images)
    times = in_turns([ours, partial(predict, [plain] * setting.count, images)], setting.rounds, setting.device)
    yield Row(
        f"{setting.count} MC dropout samples ÷ as many plain passes", setting.target(0.55, 0.35), "s", *times, details
    )


def bundled(setting: Setting) -> Iterator[Row]:
    """`indoor-fast` with all its maps, against Depth Anything V2 Small with random weights at the same working size."""
    predictor, images = segdepth.load("indoor-fast", device=setting.device), setting.images()
    size = predictor.engine.models[0].preprocess.working_size(*setting.size, multiple=14)
    backbone = Dinov2Config(
        hidden_size=384, num_attention_heads=6, image_size=518, out_indices=[3, 6, 9, 12], reshape_hidden_states=False
    )
    model = DepthAnythingForDepthEstimation(DepthAnythingConfig(backbone_config=backbone)).to(setting.device).eval()

    def ours() -> object:
        found = predictor.batch(images)
        return found.labels_trusted, found.depth_trusted, found.set_size, found.depth_low, found.unfamiliar

    @torch.no_grad()
    def theirs() -> object:
        pixels = F.interpolate(to_pixels(images.to(setting.device)), size, mode="bilinear", antialias=True)
        return F.interpolate(model(pixels.contiguous()).predicted_depth[:, None], setting.size, mode="bilinear")

    in_turns([ours, theirs], 2, setting.device)
    times = in_turns([ours, theirs], 3 * setting.rounds, setting.device)
    yield Row("indoor-fast with all its maps ÷ Depth Anything V2 Small", setting.target(1, None), "s", *times)


def memory(setting: Setting) -> Iterator[Row]:
    height, width = setting.large
    for count in (setting.count, 2 * setting.count):
        work = f"{count} members on {height}×{width}: GB beyond their weights"
        yield Row(work, 3, "GB", [apart(_beyond_weights, setting, count)])


def _beyond_weights(setting: Setting, count: int) -> float:
    images = setting.images(large=True)
    predictor = Predictor(*map(setting.network, range(count)))
    before = peak_gigabytes(setting.device)
    assert predictor.batch(images).probs is not None
    return peak_gigabytes(setting.device) - before


def _warm_up(setting: Setting, *works: Work) -> None:
    """On CUDA, the second call captures the graph that later ones replay."""
    in_turns(list(works), 2 if setting.device.type == "cuda" else 1, setting.device)


def _gigaflops(setting: Setting, work: Work) -> float:
    """0 on CUDA, where the counter cannot see into a replay."""
    return 0 if setting.device.type == "cuda" else product_gigaflops(work)


def _difference(ours: Prediction, plain: dict) -> float:
    """The largest in any map, relative where a value exceeds 1. A faster path that answers otherwise ends the run."""
    maps = {name: values for name, values in plain.items() if name != "labels"}
    gaps = {name: ((getattr(ours, name) - v).abs() / v.abs().clamp(min=1)).max().item() for name, v in maps.items()}
    if not all(gap <= TOLERANCE for gap in gaps.values()):
        raise SystemExit(f"Our prediction differs from the baseline's: {gaps}")
    return max(gaps.values())
