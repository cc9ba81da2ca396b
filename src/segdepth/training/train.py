"""`train`: from a recipe and a dataset to a model."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from segdepth.core.devices import choose_device
from segdepth.core.domain import Domain
from segdepth.core.errors import SegdepthError, argument, setting
from segdepth.data.check import open_split
from segdepth.data.dataset import Split
from segdepth.data.layouts import Data
from segdepth.models.folder import open_model
from segdepth.models.model import Model
from segdepth.storage.fingerprint import json_digest
from segdepth.training.holdout import divide, divide_by_position, photograph_digests
from segdepth.training.losses import class_weights
from segdepth.training.model_factory import ModelFactory
from segdepth.training.recipe import Recipe, Task, tasks_of, with_tasks
from segdepth.training.run import Run, camera_settings, holds_model, prepare
from segdepth.training.stats import DatasetStats, read_frames

log = logging.getLogger(__name__)

_TRUTH_NAMES = {"segmentation": "label", "depth": "depth"}


def train(
    recipe: Recipe,
    data: Data,
    out: Path | None = None,
    *,
    split: str = "train",
    classes: Sequence[str] = (),
    device: str | torch.device = "auto",
    overwrite: bool = False,
    on_step: Callable[[], None] | None = None,
) -> Model:
    """Train a model. With `out`, store it there, resume unfinished work, and return a finished model as it is.

    Args:
        classes: The names of the classes of a sequence. Default: those of the `init` model, or else numbers.
        on_step: Called after each optimiser step.
    """
    fabric = prepare(recipe, choose_device(device), out)
    parent = open_model(recipe.init) if recipe.init else None
    frames = _open_frames(data, split, classes, parent)
    wanted = _wanted_tasks(recipe, frames.domain, parent)
    data_domain = with_tasks(frames.domain, wanted)
    by_position = divide_by_position(frames, recipe.holdout)
    frame_stats, data_digest = read_frames(by_position, data_domain)
    factory = ModelFactory(recipe, data_domain, parent)
    settings = recipe.fingerprint() | {"the data's digest": data_digest, "the first weights' digest": factory.digest()}
    settings |= camera_settings(recipe, frame_stats)
    # Asked before the keys below are added: a model that segdepth 0.1 stored has none of them, and counts as done.
    if out and not overwrite and holds_model(out, "train", settings):
        return open_model(out)

    digests = photograph_digests(frames, [frame_stats[id].digest for id in frames.ids])
    parts = divide(frames, recipe.holdout, recipe.calibration, digests)
    if (ids := [part.ids for part in parts]) != [part.ids for part in by_position]:
        settings["the parts' digest"] = json_digest(ids)
    stats = DatasetStats.of(parts, frame_stats)
    domain = with_tasks(data_domain, stats.tasks)
    weights = class_weights(recipe.loss, stats.class_pixels if domain.classes else ())
    if kept_task := _task_without_truth(wanted, stats, parent):
        assert parent is not None
        settings["the kept task"] = kept_task
        recipe = _sampled_like(recipe, parent, kept_task)
        factory = ModelFactory(recipe, _with_task_of(domain, parent.domain, kept_task), parent, kept_task)
        if kept_task == "segmentation":
            weights = torch.ones(len(parent.domain.classes))
    run = Run(recipe.fitted_to(stats.median_size), domain, parts, factory, stats, weights, on_step=on_step)
    return run.execute(fabric, out, "train", settings, overwrite)


def _open_frames(data: Data, split: str, classes: Sequence[str], parent: Model | None) -> Split:
    if not classes:
        return open_split(data, split, domain=parent.domain if parent else None)
    frames = open_split(data, split, domain=Domain("", tuple(classes)))
    if frames.domain.classes != tuple(classes):
        raise SegdepthError(
            f"{argument('classes')} names the labels of a sequence of examples, but {frames.domain.name} has "
            f"{'class names of its own' if frames.domain.classes else 'no labels'}. Leave it out."
        )
    return frames


def _wanted_tasks(recipe: Recipe, data: Domain, parent: Model | None) -> set[Task]:
    """Return the recipe's tasks, or else all that the data or the model to fine-tune has."""
    available = {*tasks_of(data), *(tasks_of(parent.domain) if parent else ())}
    for task in recipe.tasks:
        if task not in available:
            raise SegdepthError(
                f"The recipe's tasks include {task}, but the dataset {data.name} has only {data.tasks or 'images'}. "
                f"Pass {setting('tasks', [])} to train on what it has."
            )
    return set(recipe.tasks) or available


def _task_without_truth(wanted: set[Task], stats: DatasetStats, parent: Model | None) -> Task | None:
    """Return the task that has to be kept from the model to fine-tune, and refuse one that cannot be."""
    frames = f"None of the {len(stats.frames.train)} frames to train on"
    if not stats.tasks:
        truths = " or ".join(sorted(_TRUTH_NAMES[task] for task in wanted or _TRUTH_NAMES))
        raise SegdepthError(f"{frames} has a valid {truths}. Run `segdepth data check`, or train on other data.")
    missing = next(iter(wanted - stats.tasks), None)
    if missing and not (parent and missing in tasks_of(parent.domain)):
        raise SegdepthError(
            f"{frames} has a valid {_TRUTH_NAMES[missing]}. Run `segdepth data check`, "
            f"or pass {setting('tasks', list(stats.tasks))}."
        )
    return missing


def _with_task_of(domain: Domain, parent: Domain, task: Task) -> Domain:
    if task == "depth":
        return replace(domain, depth_range=parent.depth_range)
    return replace(domain, classes=parent.classes, colours=parent.colours)


def _sampled_like(recipe: Recipe, parent: Model, kept_task: Task) -> Recipe:
    """Return the recipe with the parent's value of every key that would change the predictions of the kept task."""
    first = parent.networks[0].architecture
    keys: dict[str, Any] = {
        "members": len(parent.members),
        "heads": first.heads,
        "mc_dropout": first.mc_dropout,
        "samples": parent.samples,
        "frozen": all(network.encoder.frozen for network in parent.networks),
        "input": parent.preprocess,
    }
    augment: dict[str, Any] = {} if keys["frozen"] else {"views": 0}
    if not parent.uses_camera:
        augment["zoom"] = 1
    if parent.preprocess != recipe.input:
        augment["crop"] = None if parent.preprocess.size else recipe.crop
    trained_task = "depth" if kept_task == "segmentation" else "segmentation"
    replaced = [key for key, value in keys.items() if getattr(recipe, key) != value]
    log.info(
        "The data has no truth for %s, so the model keeps that task of %s unchanged, and only the %s heads are "
        "trained%s. To drop it and train all layers, pass %s.",
        kept_task,
        parent.name,
        trained_task,
        f", with its own {', '.join(replaced)}" if replaced else "",
        setting("tasks", [trained_task]),
    )
    return recipe.model_copy(update=keys | {"augment": recipe.augment.model_copy(update=augment)})
