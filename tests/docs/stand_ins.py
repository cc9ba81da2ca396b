"""Small stand-ins for the data, models and recipes that the docs name."""

import json
import shutil
from functools import cached_property
from pathlib import Path

import numpy as np
import tiny
import transformers
from docs.commands import parameters
from inference import videos
from PIL import Image

from segdepth.api import training
from segdepth.cli.app import main
from segdepth.data.streets import street_example
from segdepth.report.figures import Drawing, DrawnPanel
from segdepth.study.plan import read_plan
from segdepth.training.recipe import read_recipe

DESCRIPTION = """
images = "rgb/{split}/{id}.jpg"
labels = "masks/{split}/{id}.png"
classes = ["soil", "leaf", "fruit"]
depth = "depth/{split}/{id}.png"
depth_unit = 0.001
"""
# What a reader brings along, and what the reference pages take to be left from earlier commands.
BROUGHT = {
    "photo.jpg": "photo",
    "walk.mp4": "video",
    "holiday": "photos",
    "frames": "photos",
    "my-photos": "photos",
    "my-dataset": "dataset",
    "nyuv2": "dataset",
    "my-model": "checkpoint",
}
MADE_EARLIER = {
    "runs/mine": "model",
    "runs/ensemble": "model",
    "runs/a": "first",
    "runs/b": "second",
    "my-predictions": "predictions",
    "results/baseline": "result",
}
SMALL_PLAN = [
    "models=[joint]",
    "seeds=[0]",
    "methods.members=2",
    "methods.single_task_members=2",
    "methods.heads=0",
    "methods.mc_dropout=[]",
    "methods.curve=[]",
    "methods.student=false",
    "fog.simulated=[]",
    "rain.simulated=[]",
]


def run(*words):
    try:
        main([str(word) for word in words])
    except SystemExit as stopped:
        assert not stopped.code, f"segdepth {' '.join(map(str, words))} failed"


def as_flags(settings):
    return [f"{key}={json.dumps(value)}" for key, value in settings.items()]


def blank_drawing(chart, *_):
    """Drawing the charts would take half of the time, and it has tests of its own."""
    return Drawing(pdf=b"", svg="", panels=[DrawnPanel("blank", "0 0 1 1")] * len(chart.panels), legend={})


class StandIns:
    """Each is made when it is first asked for."""

    def __init__(self, folder, mit):
        self.folder, self.mit = folder, mit

    def provide(self, names, offered):
        """Puts into the working folder those that are on offer and not yet there."""
        for name in map(Path, names):
            for path in (name, *name.parents):
                if path.as_posix() in offered and not path.exists():
                    source = getattr(self, offered[path.as_posix()])
                    path.parent.mkdir(exist_ok=True)
                    (shutil.copytree if source.is_dir() else shutil.copy)(source, path)

    def shrunk(self, words):
        """The same command, with changes that make it take a moment."""
        given = parameters(words)
        if words[0] == "export" and "--size" not in words:
            return [*words, "--size=480x640"]  # tracing for any size takes a minute, and has tests of its own
        if words[0] == "train":
            recipe = read_recipe(given["recipe"], given["changes"] or ())
            changes = as_flags(self._small(recipe) | {"members": min(recipe.members, 2)})
        elif words[0] == "study":
            recipe = read_plan(given["plan"], given["changes"] or ())[1]
            changes = [*SMALL_PLAN, *(f"training.{change}" for change in as_flags(self._small(recipe)))]
        elif words[0] == "distill" and given["recipe"]:
            changes = as_flags(self._small(read_recipe(given["recipe"])))
        else:
            changes = []
        return [*words, *(f"--set={change}" for change in changes)]

    def train(self, recipe, data, settings=None, *arguments, **keywords):
        """`segdepth.train`, with settings that make it take a moment."""
        read = read_recipe(recipe, as_flags(settings or {}))
        settings = {**(settings or {}), **self._small(read), "members": min(read.members, 2)}
        return training.train(recipe, data, settings, *arguments, **keywords)

    def _small(self, recipe):
        settings = {"epochs": 1, "batch_size": 4, "workers": 0, "layers": [], "input.size": [56, 42]}
        if recipe.augment.crop:
            settings["augment.crop"] = [56, 42]
        if recipe.holdout.calibration:
            settings["holdout.calibration"] = 10
        if recipe.frozen:
            return settings | {"encoder": str(self.dinov2), "neck.width": 16}
        return settings | {"encoder": str(self.mit)}

    @cached_property
    def dinov2(self):
        tiny.checkpoint(self.folder / "dinov2", "Dinov2", "Model")
        return self.folder / "dinov2"

    @cached_property
    def dataset(self):
        """Three classes, portrait images of two sizes, and sparse depth."""
        root, random = self.folder / "dataset", np.random.default_rng(0)
        for index, split in enumerate(["train"] * 26 + ["test"] * 3 + ["val"] * 3):
            example = street_example(index, (64, 48) if index % 2 else (72, 48))
            millimetres = (100 * example.depth.numpy()).clip(0, 9999) * (random.random(example.depth.shape) < 0.2)
            for name, values in {
                f"rgb/{split}/{index}.jpg": example.image.numpy(),
                f"masks/{split}/{index}.png": (example.labels.numpy() % 3).astype(np.uint8),
                f"depth/{split}/{index}.png": millimetres.astype(np.uint16),
            }.items():
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(values).save(root / name)
        (root / "dataset.toml").write_text(DESCRIPTION)
        return root

    @cached_property
    def photos(self):
        (self.folder / "photos").mkdir()
        for index in range(2):
            Image.fromarray(tiny.images(seed=index)[0].numpy()).save(self.folder / "photos" / f"{index}.jpg")
        return self.folder / "photos"

    @cached_property
    def photo(self):
        Image.fromarray(tiny.images(1, 480, 640)[0].numpy()).save(self.folder / "photo.jpg")
        return self.folder / "photo.jpg"

    @cached_property
    def video(self):
        return videos.write(self.folder / "walk.mp4", videos.frames(3, 48, 64))

    @cached_property
    def checkpoint(self):
        folder = self.folder / "checkpoint"
        tiny.checkpoint(folder, task="ForSemanticSegmentation", num_labels=3)
        transformers.SegformerImageProcessor(size={"height": 64, "width": 64}).save_pretrained(folder)
        return folder

    @cached_property
    def model(self):
        return self._train("model")

    @cached_property
    def first(self):
        return self._train("first", "--set=members=1", "--set=seed=1")

    @cached_property
    def second(self):
        return self._train("second", "--set=members=1", "--set=seed=2")

    @cached_property
    def bundled(self):
        """A folder like the package's, with small models."""
        for name in ("indoor", "indoor-fast"):
            shutil.copytree(self.model, self.folder / "bundled" / name)
            (self.folder / "bundled" / name / "README.md").write_text("# A stand-in.\n")
        return self.folder / "bundled"

    @cached_property
    def predictions(self):
        out = self.folder / "predictions"
        run("predict", self.dataset / "rgb" / "test", "--model", self.first, "--out", out, "--arrays", "--no-overview")
        return out

    @cached_property
    def result(self):
        run("evaluate", self.second, "--data", self.dataset, "--out", self.folder / "result")
        return self.folder / "result"

    def _train(self, name, *more):
        run(*self.shrunk(["train", "own-data", f"--data={self.dataset}", f"--out={self.folder / name}", *more]))
        return self.folder / name
