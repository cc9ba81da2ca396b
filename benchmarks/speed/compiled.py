"""`fast=True` on CUDA. It is no part of `make bench`: compiling alone takes minutes."""

from collections.abc import Iterator
from functools import partial

import torch

from segdepth import Predictor
from segdepth.inference.cuda_graph import Capture, compile_whole
from segdepth.inference.engine import Engine
from segdepth.models.model import Model

from .measuring import Row, Work, in_turns
from .plain import Plain, predict
from .setting import Setting


def compiled(setting: Setting) -> Iterator[Row]:
    if setting.device.type != "cuda":
        raise SystemExit("The part `compiled` needs CUDA.")
    eager = partial(predict, [Plain(setting.network())], setting.images())
    works = [ours(setting, 1), ours(setting, setting.count), plain_alike(setting), eager]
    in_turns(works, 3, setting.device)
    one, many, alike, baseline = in_turns(works, 3 * setting.rounds, setting.device)
    yield Row("fast: one pass ÷ one plain pass", 0.15, "s", one, baseline)
    yield Row("fast: one pass ÷ the plain model compiled alike", 0.85, "s", one, alike)
    yield Row(f"fast: {setting.count} heads ÷ one plain pass", 0.45, "s", many, baseline)


def ours(setting: Setting, heads: int) -> Work:
    predictor = Predictor.from_engine(Engine([Model.of(setting.network(heads=heads))], fast=True))
    return partial(predictor.batch, setting.images())


@torch.no_grad()
def plain_alike(setting: Setting) -> Work:
    """The baseline in float16, through our compiler settings and our CUDA graph."""
    plain, images = Plain(setting.network()), setting.images()
    with torch.autocast("cuda", torch.float16, cache_enabled=False):
        function = compile_whole(partial(predict, [plain]), images.to(setting.device))
        return partial(Capture(function, images.to(setting.device), plain).predict, images)
