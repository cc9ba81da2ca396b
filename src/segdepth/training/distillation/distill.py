"""`distill`: from a teacher and a dataset to a student."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import torch
from lightning_fabric import Fabric

from segdepth.core.devices import choose_device
from segdepth.core.domain import Domain
from segdepth.core.errors import SegdepthError, argument, setting
from segdepth.core.progress import track
from segdepth.data.check import open_split
from segdepth.data.dataset import match_classes
from segdepth.data.layouts import Data
from segdepth.inference.cache import FeatureCache, stop_filling
from segdepth.models.folder import open_model
from segdepth.models.model import Model, SeenFrames, frame_uses
from segdepth.storage.run_dir import require_apart
from segdepth.training.distillation.data import StudentDataset, find_unlabelled, student_parts, unlabelled_slots
from segdepth.training.distillation.losses import StudentObjective
from segdepth.training.distillation.recipe import RecordedRecipe, StudentRecipe, stored_recipe, student_recipe
from segdepth.training.distillation.teacher import TargetCache, Teacher, is_ours
from segdepth.training.distributed import choose_precision
from segdepth.training.losses import class_weights
from segdepth.training.model_factory import ModelFactory
from segdepth.training.recipe import Recipe, tasks_of, with_tasks
from segdepth.training.run import Run, camera_settings, prepare
from segdepth.training.stats import DatasetStats, read_frames
from segdepth.training.trainer import Trainer

log = logging.getLogger(__name__)


def distill(
    teachers: Sequence[str | Path | Model],
    data: Data,
    out: Path | None = None,
    *,
    recipe: str | Path | Recipe | None = None,
    changes: Sequence[str] = (),
    split: str = "train",
    unlabelled: Sequence[Path] = (),
    device: str | torch.device = "auto",
    overwrite: bool = False,
) -> Model:
    """Train a student. With `out`, store it there, resume unfinished work, and return a finished student as it is.

    Args:
        teachers: Models or their names; several make a deep ensemble. They are not changed.
        recipe: The student's. Default: the first teacher's.
        changes: To that recipe and to its table [distill], each `key=value`.
        unlabelled: Further images, or folders of them.
    """
    models = [each if isinstance(each, Model) else open_model(each) for each in teachers]
    if out:
        require_apart(out, [*(model.source for model in models), *unlabelled])
    images = find_unlabelled(unlabelled)
    if is_ours(models[0]):
        student = student_recipe(stored_recipe(models[0]), recipe, changes)
    elif recipe is None:
        raise SegdepthError(
            f"{models[0].name} was not built by segdepth, so the student needs a recipe of its own. "
            f"Pass one, such as {argument('recipe', 'own-data')}."
        )
    else:
        student = student_recipe({"input": {"size": (512, 512)}}, recipe, ["distill.start=recipe", *changes])
    fabric = prepare(student, choose_device(device), out)
    _require_sources(student, models)
    teacher = Teacher(models, student.seed)

    frames = open_split(data, split, domain=teacher.domain)
    if "segmentation" in (student.tasks or tasks_of(teacher.domain)):
        frames = match_classes(frames, teacher.domain, teacher.description["name"])
    domain, data_domain = _domains(student, teacher, frames.domain)
    if student.distill.start == "teacher":
        factory = ModelFactory(student.model_copy(update={"init": models[0].source}), domain, teacher.models[0])
    else:
        factory = ModelFactory(student, domain)
    uses = frame_uses([model.frames for model in (*models, factory.parent) if model])
    parts, without_truth = student_parts(frames, images, domain, student, uses)
    unlabelled_slots(student, len(parts.train) - without_truth, without_truth)  # refuses before `out` is touched
    frame_stats, data_digest = read_frames(parts, data_domain)
    stats = DatasetStats.of(parts, frame_stats)
    if untaught := set(tasks_of(domain)) - stats.tasks - set(tasks_of(teacher.domain)):
        raise SegdepthError(
            f"Neither the teacher nor any frame to train on has {untaught.pop()}. Pass {setting('tasks', [])}."
        )
    class_pixels = stats.class_pixels if any(stats.class_pixels) else [1] * len(domain.classes)
    weights = class_weights(student.loss, class_pixels)

    settings = student.fingerprint() | {
        "the teacher's digest": teacher.description["digest"],
        "the data's digest": data_digest,
        "the first weights' digest": factory.digest(),
        **camera_settings(student, frame_stats),
    }
    start = "the teacher's first member" if student.distill.start == "teacher" else "its recipe's weights"
    log.info("The student starts from %s.", start)
    student_of = {key: teacher.description[key] for key in ("name", "method", "digest")}
    recorded = RecordedRecipe(**dict(student.fitted_to(stats.median_size)), student_of=student_of)
    run = DistillRun(recorded, domain, parts, factory, stats, weights, teacher, without_truth, uses)
    return run.execute(fabric, out, "distill", settings, overwrite)


def _require_sources(student: StudentRecipe, models: Sequence[Model]) -> None:
    """Refuse what would have to be read from disk, for a teacher that exists only in memory."""
    remedy = "Save the teacher with predictor.save, and load it again."
    if student.devices > 1 and not all(model.source for model in models):
        raise SegdepthError(f"With devices = {student.devices}, each process reads the teacher from disk. {remedy}")
    if student.distill.start == "recipe" and not (student.encoder or student.init):
        raise SegdepthError(f"The student's recipe names no encoder. Pass {setting('encoder', 'NAME')}.")


def _domains(recipe: Recipe, teacher: Teacher, data: Domain) -> tuple[Domain, Domain]:
    """Return the student's domain, and the part of it that the dataset has."""
    name, teacher_tasks = teacher.description["name"], set(tasks_of(teacher.domain))
    tasks = recipe.tasks or tasks_of(teacher.domain)
    if teacher_tasks.isdisjoint(tasks) or not teacher_tasks.union(tasks_of(data)).issuperset(tasks):
        raise SegdepthError(
            f"The student's tasks are {' and '.join(tasks)}, but {name} predicts {teacher.domain.tasks}, and the "
            f"dataset {data.name} has {data.tasks or 'no truth'}. Pass {setting('tasks', [])} for the teacher's tasks."
        )
    taught, data = with_tasks(teacher.domain, tasks), with_tasks(data, tasks)
    named = data if data.classes else taught
    return Domain(data.name, named.classes, named.colours, data.depth_range or taught.depth_range), data


@dataclass(frozen=True)
class DistillRun(Run):
    """The training run of a student.

    Attributes:
        unlabelled: How many frames at the end of the training part have no ground truth.
        uses: How the teacher used each frame that it has seen, by digest.
    """

    recipe: StudentRecipe
    teacher: Teacher
    unlabelled: int
    uses: Mapping[str, str]

    def make_trainer(self, fabric: Fabric, member: int) -> Trainer:
        """Return the student's trainer, with the features and the teacher's targets of fixed views cached."""
        network = self.initial_network(member).to(fabric.device)
        self.teacher.attach(network, fabric.device)
        dataset = StudentDataset(
            self.parts.train,
            self.domain,
            self.recipe,
            network.encoder.multiple,
            self.unlabelled,
            focal_range=network.focal_range,
        )
        objective = StudentObjective(network, self.recipe, self.class_weights, self.teacher)
        if not any(objective.terms.values()):
            raise SegdepthError("Every term of the loss has the weight 0. Raise one of those under [distill].")
        trainer = Trainer(fabric, objective, dataset, self.parts.validation, member, self.folder)
        if self.recipe.augment.views:
            self._fill_caches(objective, trainer)
        return trainer

    def seen_frames(self) -> SeenFrames:
        """Return the frames that the student has seen, including the teacher's training and validation frames."""
        validation = set(self.stats.frames.validation.values())
        inherited = [
            digest
            for digest, use in self.uses.items()
            if use == "training" or (use == "validation" and digest not in validation)
        ]
        return self.stats.frames.model_copy(update={"inherited": tuple(sorted(inherited))})

    def _fill_caches(self, objective: StudentObjective, trainer: Trainer) -> None:
        fabric, dataset = trainer.fabric, trainer.dataset
        views = list(dict.fromkeys(chain.from_iterable(dataset.schedule(trainer.seed, trainer.state.step))))
        precision = choose_precision(self.recipe.precision, fabric.device)
        objective.cache = FeatureCache(len(views), torch.float16, required=True)
        objective.target_cache = TargetCache(self.teacher, len(views), objective.network.encoder, precision)
        share = [[view] for view in views[fabric.global_rank :: fabric.world_size]]
        with fabric.autocast():
            for batch in track(dataset.load(share, fabric.device), "Caching the teacher's predictions", len(share)):
                objective.inputs(batch)
                stop_filling(objective.target_cache.files.has_grown)
