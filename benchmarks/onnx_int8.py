"""What an int8 file loses on the model's own calibration frames, and its time beside Depth Anything V2 Small's.

python benchmarks/onnx_int8.py indoor-fast --data nyuv2

Times are CPU seconds on one thread, for a frame of the dataset. The baseline has random weights, predicts depth alone,
and is given its input at the model's working size. The targets: a ratio of at most 0.75 in the best runtime, and a loss
of at most 0.005 mIoU and 0.01 m.
"""

import argparse
import json
import statistics
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import onnxruntime
import torch
from transformers import DepthAnythingConfig, DepthAnythingForDepthEstimation

import segdepth
from segdepth.data.layouts import open_dataset


def runtimes(file, image):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file, options)
    works = {"onnxruntime": lambda: session.run(None, {"image": image})}
    if find_spec("openvino"):
        import openvino

        settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
        compiled = openvino.Core().compile_model(file, "CPU", settings)
        works["OpenVINO"] = lambda: compiled(image, share_outputs=True)
    return works, json.loads(session.get_modelmeta().custom_metadata_map["comparison"])


def cpu_seconds(work):
    began = time.process_time()
    work()
    return time.process_time() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--frames", type=int, default=40)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument(
        "--keep", type=Path, metavar="FILE.onnx", help="keep the file, and time it again if it is there"
    )
    arguments = parser.parse_args()

    predictor, train = segdepth.load(arguments.model, device="cpu"), open_dataset(arguments.data).split("train")
    [model] = predictor.engine.models
    held_out = [index for index, id in enumerate(train.ids) if id in model.frames.calibration]
    frames = train.subset(held_out[:: max(1, len(held_out) // arguments.frames)][: arguments.frames])
    image, camera = frames[0].image[None].numpy(), frames[0].camera
    data = [
        {"image": each.image, "labels": each.labels.where(each.labels >= 0, 255), "depth": each.depth}
        for each in frames
    ]
    with tempfile.TemporaryDirectory() as folder:
        file = arguments.keep or Path(folder, "model.onnx")
        segdepth.export_onnx(predictor, file, size=image.shape[1:3], camera=camera, precision="int8", data=data)
        works, comparison = runtimes(file, image)
    print(json.dumps(comparison, indent=1), flush=True)

    torch.set_num_threads(1)
    baseline = DepthAnythingForDepthEstimation(DepthAnythingConfig()).eval().requires_grad_(False)
    pixels = torch.rand(1, 3, *model.preprocess.working_size(*image.shape[1:3], baseline.config.patch_size))
    works = {"Depth Anything V2 Small": lambda: baseline(pixels)} | works
    rounds = [[cpu_seconds(work) for work in works.values()] for _ in range(1 + arguments.rounds)][1:]
    for index, name in enumerate(works):
        seconds = statistics.median(each[index] for each in rounds)
        print(f"{name}: {seconds:.3f} s, ratio {statistics.median(each[index] / each[0] for each in rounds):.2f}")


if __name__ == "__main__":
    main()
