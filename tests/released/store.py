"""Store an edition: a small project with an example of every format, made by this version of segdepth.

    python -m tests.released.store

Run it for each release that stores anything differently. An edition never changes once it has been released.
The networks are tiny and the images are generated. edition.json has the commands, which the tests run again.
"""

import contextlib
import io
import json
import os
import shlex
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import av
import transformers
from huggingface_hub import constants
from PIL import Image

import segdepth
from segdepth.cli.app import main
from segdepth.core.devices import seeded
from segdepth.data.streets import write_streets
from segdepth.models.hub import quiet

from .formats import FORMATS, current_numbers

EDITIONS = Path(__file__).with_name("editions")
IMAGE = "streets/image/test/test-00000.png"
_ENCODER = "example/tiny-mit"  # found in the edition's own copy of the hub's cache
_MAPS = (
    "labels probs entropy entropy_epistemic depth depth_var depth_var_epistemic unfamiliarity "
    "labels_trusted depth_trusted set_size depth_low depth_high"
)


def _set(changes, prefix=""):
    return " ".join(f"--set {prefix}{change}" for change in changes.split())


_SMALL = f"encoder={_ENCODER} pretrained=true epochs=3 input.size=[32,32] augment.crop=[32,32]"
_TRAIN = f"train recipe.toml --data streets {_set(_SMALL)}"
_HELD_OUT = "holdout.calibration=4 calibration.level=0.7 calibration.false_alarms=0.25"
_RISKS = "calibration.class_risk=0.75 calibration.depth_risk=0.95"
# Nothing drops out here, so a resumed run does not depend on how a release draws its masks.
_NECK = "neck.width=8 neck.stages=0 neck.dropout=0 neck.upsample=2"
_LENSES = "input.mode=resize augment.scale=[1,1] augment.scale_depth=false augment.zoom=2"
_STUDENT = "frozen=true augment.views=1 neck.width=32 neck.upsample=1 optimizer.muon=true keep=last"
_PLAN = "models=[joint] methods.mc_dropout=[] methods.heads=0 methods.members=2 methods.curve=[] rain.simulated=[]"
_BEST = "holdout.validation=1 keep=best validate_every=1 holdout.calibration=4"
# By their --out, in the order in which they run.
COMMANDS = {
    "models/ensemble": f"{_TRAIN} {_set(f'members=2 epochs=20 calibrate=true {_HELD_OUT} {_RISKS}')}",
    "models/heads": f"{_TRAIN} {_set(f'heads=2 optimizer.learning_rate=0.01 {_NECK} {_BEST}')}",
    "models/dropout": f"{_TRAIN} {_set('frozen=true epochs=20 mc_dropout=0.2 samples=100')}",
    "models/student": f"distill models/heads --data streets {_set(_STUDENT)}",
    "models/calibrated": "calibrate models/student --data streets --level 0.7 --false-alarms 0.25 --risk 0.95",
    "models/camera": f"{_TRAIN} {_set(f'{_NECK} {_LENSES} calibrate=true {_HELD_OUT} {_RISKS}')}",
    "clouds": f"predict {IMAGE} --model models/camera --fov 60 --all-points --regions --no-overview",
    "video": "predict walk.mp4 --model models/camera",
    "selection": "select streets/image/test --model models/ensemble --count 1",
    "predictions": "predict streets/image/test --model models/ensemble --arrays --no-overview",
    "results/evaluated": "evaluate models/calibrated --data streets",
    "results/scored": "score predictions --data streets --scores miou,rmse --no-images",
    "comparison": "compare results/evaluated results/scored",
    "model.onnx": "export models/calibrated --size 32x32",
    "study": f"study plan.toml --data streets {_set(_SMALL, 'training.')} {_set(_PLAN)} "
    + _set("scoring.scores=[miou,ece,rmse]"),
}
# How many steps or frames each gets before it is stopped, below unfinished/.
STOPPED = {"models/heads": 3, "models/student": 3, "results/evaluated": 1}


def editions():
    return sorted((file.parent for file in EDITIONS.glob("*/edition.json")), key=lambda folder: int(folder.name))


def about(edition):
    return json.loads((edition / "edition.json").read_text())


@contextlib.contextmanager
def inside(project):
    """Make `project` the working folder, with its own caches and without the network."""
    with (
        contextlib.chdir(project),
        mock.patch.dict(os.environ, SEGDEPTH_CACHE=str(project / "cache")),
        mock.patch.multiple(constants, HF_HUB_CACHE=str(project / "hub"), HF_HUB_OFFLINE=True),
    ):
        yield


def answers(model):
    """Return each map of the model's prediction for `IMAGE`, at nine pixels."""
    prediction = segdepth.load(model, device="cpu")(IMAGE)
    return {name: picked(each) for name in _MAPS.split() if (each := getattr(prediction, name)) is not None}


def wrapped_model(images):
    """Metres from brightness: a model that segdepth did not build."""
    return 2 + 20 * images.mean(1, keepdim=True).cumsum(-1) / images.shape[-1]


def wrapped_answers():
    prediction = segdepth.wrap(wrapped_model, calibration="calibration", device="cpu")(IMAGE)
    return {name: picked(getattr(prediction, name)) for name in ("depth", "depth_var", "depth_low", "depth_high")}


def picked(maps):
    values = maps[..., 2::13, 2::13] if maps.ndim else maps
    return [float(f"{value:.6g}") for value in values.flatten().tolist()]


def _run(command, code=0):
    printed = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True)
    try:
        with contextlib.redirect_stdout(printed):
            main(shlex.split(command))
    except SystemExit as ended:
        assert (ended.code or 0) == code, command
    return printed.buffer.getvalue().decode()


def _write_inputs():
    write_streets(Path("streets"), train=10, test=2, size=(32, 32))
    with av.open("walk.mp4", "w") as video:
        stream = video.add_stream("h264", rate=10, width=32, height=32)
        for file in sorted(Path("streets/image/test").glob("*.png")):
            video.mux(stream.encode(av.VideoFrame.from_image(Image.open(file))))
        video.mux(stream.encode())
    Path("recipe.toml").write_text(_run("show recipe/tiny"), encoding="utf-8")
    Path("plan.toml").write_text(_run("show plan/demo"), encoding="utf-8")
    repository, revision = Path("hub", f"models--{_ENCODER.replace('/', '--')}"), "0" * 40
    stages = {"hidden_sizes": [8, 8], "depths": [1, 1], "sr_ratios": [2, 1], "mlp_ratios": [1, 1], "strides": [4, 2]}
    stages |= {"patch_sizes": [5, 3], "num_attention_heads": [1, 2]}
    config = transformers.SegformerConfig(num_encoder_blocks=2, decoder_hidden_size=8, drop_path_rate=0.0, **stages)
    with seeded(0), quiet():
        transformers.SegformerModel(config).save_pretrained(snapshot := repository / "snapshots" / revision)
    (snapshot / "preprocessor_config.json").write_text("{}")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)


def _write_project():
    _write_inputs()
    for out, command in COMMANDS.items():
        _run(f"{command} --out {out}")
    for out, steps in STOPPED.items():
        with mock.patch("segdepth.core.progress._stop_flag", mock.Mock(value=True)):
            for _ in range(steps):
                _run(f"{COMMANDS[out]} --out unfinished/{out}", code=1)
    wrapped = segdepth.wrap(wrapped_model, depth=True, flips=True, device="cpu")
    segdepth.calibrate(wrapped, "streets", split="train", level=0.7).save("calibration")
    numbers = current_numbers()
    content = {
        "formats": {name: {"number": numbers[name], "file": file} for name, (_, file) in FORMATS.items()},
        "commands": COMMANDS,
        "answers": {out: answers(out) for out in COMMANDS if out.startswith("models/")},
        "wrapped": wrapped_answers(),
    }
    Path("edition.json").write_text(json.dumps(content) + "\n")


def _trim(project):
    """Remove all reports but one: every run writes them anew, and none reads them."""
    for folder in ("results/evaluated", "comparison", "study"):
        (project / folder / "report.html").unlink()
        shutil.rmtree(project / folder / "tables")
    for folder in list(project.rglob("figures")):
        shutil.rmtree(folder)


def store(target):
    with tempfile.TemporaryDirectory() as scratch:
        project = Path(scratch).resolve()
        with inside(project):
            _write_project()
        _trim(project)
        return shutil.copytree(project, target)


if __name__ == "__main__":
    print(f"Stored {store(EDITIONS / str(len(editions()) + 1))}")  # noqa: T201
