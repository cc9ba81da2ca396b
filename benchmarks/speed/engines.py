"""One pass by other means than the fast paths. It is no part of `make bench`: compiling alone takes minutes."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import onnxruntime
import torch
from torch import Tensor

from segdepth import Prediction, Predictor, export_onnx
from segdepth.core.fusion import fuse
from segdepth.core.sample import Sample
from segdepth.models.preprocess import to_pixels

from .measuring import Row, Work, in_turns
from .setting import Setting


def engines(setting: Setting) -> Iterator[Row]:
    network, images = setting.network(), setting.images()
    ours = partial(Predictor(network).batch, images)

    def heads(pixels: Tensor) -> tuple[Tensor, Tensor]:
        features = network.encoder(pixels)
        return network.class_heads[0](features), network.depth_heads[0](features)

    compiled = torch.compile(heads)

    @torch.no_grad()
    def after_compiling() -> Prediction:
        logits, depth = compiled(to_pixels(images.to(setting.device)))
        return fuse([Sample(logits, None, *depth.unbind(1), network.activation)], setting.size)

    works = {
        "torch.compile": after_compiling,
        "bfloat16": torch.autocast(setting.device.type, torch.bfloat16)(ours),
        "ONNX Runtime on the CPU": _onnx(setting, images),
    }
    for name, work in works.items():
        in_turns([work, ours], 1, setting.device)
        yield Row(f"{name} ÷ our one pass", None, "s", *in_turns([work, ours], setting.rounds, setting.device))


def _onnx(setting: Setting, images: Tensor) -> Work:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or its threads would slow the next turn
    with tempfile.TemporaryDirectory(prefix="segdepth-") as folder:
        file = Path(folder, "model.onnx")
        export_onnx(Predictor(setting.network()), file, size=setting.size)
        session = onnxruntime.InferenceSession(file, options)
    return partial(session.run, None, {"image": images.cpu().numpy()})
