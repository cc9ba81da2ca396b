"""Every format that segdepth writes, and where a file of each kind keeps its number."""

import csv
import json
import re
from pkgutil import resolve_name

import numpy as np
import onnx
import torch
from PIL import Image

# By the name that edition.json uses: the constant with each format's number, and an example file.
FORMATS = {
    "ledger": ("storage.manifest:FORMAT", "results/evaluated/.segdepth"),
    "dataset.toml": ("data.description:FORMAT", "streets/dataset.toml"),
    "generated dataset": ("data.streets.dataset:FORMAT", "streets/generated.json"),
    "recipe": ("training.recipe:FORMAT", "recipe.toml"),
    "model": ("models.folder:FORMAT", "models/ensemble/model.json"),
    "checkpoint": ("training.checkpoint:FORMAT", "unfinished/models/heads/checkpoint-0.pt"),
    "training log": ("training.log:FORMAT", "models/heads/log.csv"),
    "cached features": ("inference.cache:FORMAT", "cache/features/*/about.json"),
    "cached answers": ("training.distillation.teacher:CACHE_FORMAT", None),  # the number is part of the folder's name
    "predictions.json": ("storage.arrays:INDEX_FORMAT", "predictions/predictions.json"),
    "map": ("inference.writers:FORMAT", "predictions/*.png"),
    "point cloud": ("inference.points:FORMAT", "clouds/*.ply"),
    "video": ("inference.video_parts:FORMAT", "video/walk.overview.mp4"),
    "selection": ("selection.select:FORMAT", "selection/selection.json"),
    "pre-labels": ("data.layouts.exports.coco:PRELABELS_FORMAT", "selection/annotations.json"),
    "scan of a selection": ("selection.scan:FORMAT", None),  # the number is part of the files' names
    "saved prediction": ("storage.arrays:FORMAT", "predictions/*.npz"),
    "result": ("metrics.results:FORMAT", "results/evaluated/scores.json"),
    "state of scoring": ("evaluation.loop:STATE_FORMAT", "unfinished/results/evaluated/state.npz"),
    "exhibits": ("evaluation.examples:FORMAT", "results/evaluated/exhibits.npz"),
    "comparison": ("evaluation.comparison:FORMAT", "comparison/comparison.json"),
    "table": ("storage.files:CSV_FORMAT", "comparison/comparison.csv"),
    "LaTeX table": ("report.latex:FORMAT", "results/scored/tables/*.tex"),
    "report": ("report.page:FORMAT", "results/scored/report.html"),
    "ONNX file": ("export.metadata:FORMAT", "model.onnx"),
    "plan": ("study.plan:FORMAT", "plan.toml"),
    "job": ("study.state:FORMAT", "study/jobs/models/seed-0/joint-member-01.json"),
    "time": ("study.jobs:TIME_FORMAT", "study/times/seed-0/joint-single/time.json"),
}
_IN_TEXT = r'("format": |^format = |table, format |"segdepth-format" content=")(\d+)'


def current_numbers():
    return {name: resolve_name(f"segdepth.{constant}") for name, (constant, _) in FORMATS.items()}


def number_in(file):
    """Return a file's format number, read without segdepth."""
    if file.suffix == ".npz":
        return int(np.load(file)["format"])
    if file.suffix == ".pt":
        return torch.load(file, weights_only=True)["format"]
    if file.suffix == ".png":
        return int(Image.open(file).info["segdepth format"])
    if file.suffix == ".onnx":
        return next(json.loads(entry.value) for entry in onnx.load(file).metadata_props if entry.key == "format")
    if file.suffix in (".ply", ".mp4"):
        return int(re.search(rb"segdepth format (\d+)", file.read_bytes())[1])
    text = file.read_text(encoding="utf-8")
    if file.suffix == ".csv":
        return int(next(csv.DictReader(text.splitlines()))["format"])
    return int(re.search(_IN_TEXT, text, re.MULTILINE)[2])


def renumber(file, number):
    """Make a file of a format that segdepth reads look like a later release's."""
    if file.suffix == ".npz":
        np.savez(file, **dict(np.load(file)) | {"format": number})
    elif file.suffix == ".pt":
        torch.save(torch.load(file, weights_only=True) | {"format": number}, file)
    elif file.suffix == ".onnx":
        model = onnx.load(file)
        next(entry for entry in model.metadata_props if entry.key == "format").value = str(number)
        onnx.save(model, file)
    else:
        text = re.sub(_IN_TEXT, rf"\g<1>{number}", file.read_text(encoding="utf-8"), count=1, flags=re.MULTILINE)
        file.write_text(text, encoding="utf-8")
