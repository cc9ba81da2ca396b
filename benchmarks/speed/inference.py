"""From an image to its fused prediction, by each method."""

from collections.abc import Iterator
from functools import partial

from segdepth import Prediction, Predictor

from .measuring import Row, apart, in_turns, peak_gigabytes, product_gigaflops
from .plain import Plain, predict
from .setting import Setting

TOLERANCE = 1e-4


def passes(setting: Setting) -> Iterator[Row]:
    network, images = setting.network(), setting.images()
    single, heads = (partial(Predictor(one).batch, images) for one in (network, setting.network(heads=setting.count)))
    plain = partial(predict, [Plain(network)], images)
    difference = _difference(single(), plain())
    heads()
    one, many, baseline = in_turns([single, heads, plain], 3 * setting.rounds, setting.device)
    details = {"difference": difference, "gigaflops": product_gigaflops(single)}
    yield Row("one pass ÷ one plain pass", 0.3, "s", one, baseline, details)
    details = {"gigaflops": product_gigaflops(heads)}
    yield Row(f"{setting.count} heads ÷ one plain pass", 0.8, "s", many, baseline, details)


def members(setting: Setting) -> Iterator[Row]:
    networks, images = [setting.network(seed) for seed in range(setting.count)], setting.images()
    ours, plain = partial(Predictor(*networks).batch, images), partial(predict, list(map(Plain, networks)), images)
    details = {"difference": _difference(ours(), plain()), "gigaflops": product_gigaflops(ours)}
    times = in_turns([ours, plain], setting.rounds, setting.device)
    yield Row(f"{setting.count} members ÷ as many plain passes", 0.3, "s", *times, details)


def dropout(setting: Setting) -> Iterator[Row]:
    network, images = setting.network(mc_dropout=0.2), setting.images()
    ours, plain = partial(Predictor(network, samples=setting.count).batch, images), Plain(network).sampling()
    details = {"gigaflops": product_gigaflops(ours)}
    predict([plain], images)
    times = in_turns([ours, partial(predict, [plain] * setting.count, images)], setting.rounds, setting.device)
    yield Row(f"{setting.count} MC dropout samples ÷ as many plain passes", 0.55, "s", *times, details)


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


def _difference(ours: Prediction, plain: dict) -> float:
    """The largest in any map, relative where a value exceeds 1. A faster path that answers otherwise ends the run."""
    maps = {name: values for name, values in plain.items() if name != "labels"}
    gaps = {name: ((getattr(ours, name) - v).abs() / v.abs().clamp(min=1)).max().item() for name, v in maps.items()}
    if not all(gap <= TOLERANCE for gap in gaps.values()):
        raise SystemExit(f"Our prediction differs from the baseline's: {gaps}")
    return max(gaps.values())
