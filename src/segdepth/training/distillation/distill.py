"""From a teacher and a dataset to a student's model folder."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import torch
from lightning_fabric import Fabric

from segdepth.core.devices import choose_device
from segdepth.core.domain import Domain, check_classes
from segdepth.core.errors import SegdepthError
from segdepth.core.progress import track
from segdepth.data.check import open_split
from segdepth.data.dataset import Split
from segdepth.inference.cache import FeatureCache, stop_filling
from segdepth.models.folder import MODEL_FILE, has_member, open_model
from segdepth.models.model import Model, frame_uses
from segdepth.models.network import Network
from segdepth.storage.run_dir import open_run_dir, require_apart
from segdepth.training.distillation.data import StudentDataset, find_unlabelled, student_parts, unlabelled_slots
from segdepth.training.distillation.losses import StudentObjective
from segdepth.training.distillation.recipe import RecordedRecipe, StudentRecipe, stored_recipe, student_recipe
from segdepth.training.distillation.teacher import AnswerCache, Teacher
from segdepth.training.distributed import choose_precision, launch, make_fabric
from segdepth.training.holdout import dataset_stats, warn_of_few_frames
from segdepth.training.log import require_tensorboard
from segdepth.training.losses import class_weights
from segdepth.training.model_factory import ModelFactory
from segdepth.training.recipe import Recipe, tasks_of, with_tasks
from segdepth.training.train import Run
from segdepth.training.trainer import Trainer

log = logging.getLogger(__name__)

_UNKNOWN_DEPTH = 1.0  # metres: where a new depth head starts if no frame has depth


def distill(
    teachers: Sequence[str | Path],
    data: Path | Split,
    out: Path,
    *,
    recipe: str | Path | Recipe | None = None,
    changes: Sequence[str] = (),
    split: str = "train",
    unlabelled: Sequence[Path] = (),
    samples: int | None = None,
    device: str = "auto",
    overwrite: bool = False,
) -> None:
    """On a dataset's `split`, or on the frames given. Resumes what `out` holds; a finished student stays.

    Args:
        teachers: Several make a deep ensemble.
        recipe: The student's. Default: the first teacher's.
        changes: To that recipe and to its table [distill], each `key=value`.
        unlabelled: Images, or folders of them.
        samples: Draws of a teacher with MC dropout.
    """
    target = choose_device(device)
    require_apart(out, [*teachers, *unlabelled])
    images, models = find_unlabelled(unlabelled, out), [open_model(name) for name in teachers]
    student = student_recipe(stored_recipe(teachers[0], models[0]), recipe, changes)
    require_apart(out, [student.init, student.encoder])
    fabric = make_fabric(student, target)
    if student.tensorboard:
        require_tensorboard()
    teacher = Teacher(teachers, samples, student.seed, models)
    frames = data if isinstance(data, Split) else open_split(data, split)
    domain, with_truth = _domains(student, teacher, frames.domain)
    inherits = student.distill.start == "teacher"
    start = ModelFactory(student.model_copy(update={"init": str(teachers[0])}) if inherits else student, domain)
    uses = frame_uses([model.frames for model in (*models, start.parent) if model])
    parts, without_truth = student_parts(frames, images, domain, student, uses)
    unlabelled_slots(student, len(parts.train) - without_truth, without_truth)  # refuses before --out is touched
    found = dataset_stats(parts, with_truth)
    weights = class_weights(student.loss, found.class_pixels or [1] * len(domain.classes))

    settings = student.fingerprint() | {
        "the teacher's digest": teacher.description["digest"],
        "the data's digest": found.digest,
        "the first weights' digest": start.digest(),
    }
    with open_run_dir(out, "distill", settings, overwrite=overwrite) as folder:
        if folder.has(MODEL_FILE):
            log.info("%s already holds this student.", out)
            return
        log.info("The student starts from %s.", "the teacher's first member" if inherits else "its recipe's weights")
        warn_of_few_frames(student, parts)
        recorded = RecordedRecipe(**dict(student.fitted_to(found.usual_size)), student_of=teacher.description)
        run = DistillRun(recorded, domain, parts, start, found, weights, folder, teacher, without_truth, uses)
        launch(fabric, student.devices, run.train_members)
        run.finish(target)


def _domains(recipe: Recipe, teacher: Teacher, data: Domain) -> tuple[Domain, Domain]:
    """The student's domain, and the part of it for which the dataset has truth."""
    taught, name = teacher.predictor.domain, teacher.description["name"]
    teaches = tasks_of(taught)
    tasks = recipe.tasks or teaches
    if not set(tasks) & set(teaches) or not set(tasks) <= {*teaches, *tasks_of(data)}:
        raise SegdepthError(
            f"The student's tasks are {' and '.join(tasks)}, but {name} predicts {taught.tasks}, and the dataset "
            f"{data.name} has {data.tasks or 'no truth'}. Pass --set 'tasks=[]' to learn the teacher's tasks."
        )
    taught, data = with_tasks(taught, tasks), with_tasks(data, tasks)
    if taught.classes and data.classes:
        remedy = "Fine-tune the teacher on this dataset first" + ", or pass --set 'tasks=[depth]'" * taught.has_depth
        check_classes(taught, name, data, remedy, same_names=True)
    named = data if data.classes else taught
    return Domain(data.name, named.classes, named.colours, data.depth_range or taught.depth_range), data


@dataclass(frozen=True)
class DistillRun(Run):
    recipe: StudentRecipe
    teacher: Teacher
    unlabelled: int
    uses: Mapping[str, str]

    def train_members(self, fabric: Fabric) -> None:
        if has_member(self.folder, 0):
            return
        recipe, teacher = self.recipe, self.teacher
        network = self.start.network(0, self.dataset_stats.mean_depth or _UNKNOWN_DEPTH).to(fabric.device)
        teacher.join(network, fabric.device)
        views = StudentDataset(self.parts.train, self.domain, recipe, network.encoder.multiple, self.unlabelled)
        objective = StudentObjective(network, recipe, self.class_weights, teacher)
        if not any(objective.terms.values()):
            raise SegdepthError("Every term of the loss has the weight 0. Raise one of those under [distill].")
        training = Trainer(fabric, objective, views, self.parts.validation, self.folder, 0)
        if recipe.augment.views:
            self._cache(objective, training)
        self._train(training)

    def _cache(self, objective: StudentObjective, training: Trainer) -> None:
        """The features and the teacher's answers, for every view that is still going to be trained on."""
        fabric, views = training.fabric, training.views
        picks = list(dict.fromkeys(chain.from_iterable(views.schedule(training.seed, training.state.step))))
        precision = choose_precision(self.recipe.precision, fabric.device)
        objective.cache = FeatureCache(len(picks), torch.float16, required=True)
        objective.stored = AnswerCache(self.teacher, len(picks), objective.network.encoder, precision)
        share = [[pick] for pick in picks[fabric.global_rank :: fabric.world_size]]
        with fabric.autocast():
            for batch in track(views.load(share, fabric.device), "Caching the teacher's answers", len(share)):
                objective.inputs(batch)
                stop_filling(objective.stored.shelf.has_grown)

    def _model(self, members: tuple[Network, ...]) -> Model:
        model, own = super()._model(members), self.dataset_stats.frames
        held = set(own.validation.values())
        shaped = (
            digest
            for digest, use in self.uses.items()
            if use == "training" or (use == "validation" and digest not in held)
        )
        return replace(model, frames=own.model_copy(update={"inherited": tuple(sorted(shaped))}))
