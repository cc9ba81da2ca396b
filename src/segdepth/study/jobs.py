"""The jobs of a study: each makes one folder, with a model, a result, pictures or a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Protocol

import torch

from segdepth.core.chunked_fusion import fuse_growing
from segdepth.core.config import as_changes, parse
from segdepth.core.example import Example
from segdepth.core.prediction import Prediction
from segdepth.evaluation.examples import EXAMPLES_FILE, make_examples, write_examples
from segdepth.evaluation.loop import score_ensembles
from segdepth.evaluation.timing import describe_environment, time_in_turns
from segdepth.inference.cache import FeatureCache
from segdepth.inference.predictor import Predictor, describe, draw_samples, load, models_of, predict_batch
from segdepth.metrics.results import SCORES_FILE, read_result
from segdepth.models.folder import MODEL_FILE
from segdepth.models.model import frame_uses
from segdepth.storage.files import write_json
from segdepth.storage.fingerprint import fingerprint
from segdepth.storage.run_dir import open_run_dir
from segdepth.study.matrix import CLEAR, SINGLE, STUDENT, Condition, Entry, Method
from segdepth.study.study import Study
from segdepth.training.distillation.distill import distill
from segdepth.training.recipe import Recipe, apply_changes
from segdepth.training.train import train

TIME_FORMAT = 1
TIME_FILE = "time.json"


class Job(Protocol):
    """
    Attributes:
        name: Also its folder, below the study's.
        entry: What it serves; for a model that serves several, one of them.
        needs: The jobs whose results it reads.
        result: The file that it writes last.
    """

    result: ClassVar[str]

    @property
    def name(self) -> str: ...

    @property
    def entry(self) -> Entry: ...

    @property
    def needs(self) -> tuple["Job", ...]: ...

    def fingerprint(self, study: Study) -> dict[str, Any]:
        """As JSON, all that shapes the result besides `needs`. It follows the rule in `storage.fingerprint`."""

    def run(self, study: Study, out: Path) -> None:
        """Resumes what `out` holds."""


@dataclass(frozen=True)
class Train:
    name: str
    entry: Entry = field(compare=False)
    recipe: Recipe
    needs: tuple[Job, ...] = ()
    result: ClassVar[str] = MODEL_FILE

    def fingerprint(self, study: Study) -> dict[str, Any]:
        return {"recipe": self.recipe.fingerprint(), **study.sources.train.identity}

    def run(self, study: Study, out: Path) -> None:
        train(self.recipe, study.sources.train.split, out, device=study.device)


@dataclass(frozen=True)
class Distill:
    """The student of the deep ensemble whose members it `needs`."""

    name: str
    entry: Entry
    recipe: Recipe
    needs: tuple[Job, ...]
    result: ClassVar[str] = MODEL_FILE

    def fingerprint(self, study: Study) -> dict[str, Any]:
        return Train(self.name, self.entry, self.recipe).fingerprint(study) | {"changes": study.plan.student}

    def run(self, study: Study, out: Path) -> None:
        teachers, changes = [study.out / job.name for job in self.needs], list(as_changes(study.plan.student))
        distill(teachers, study.sources.train.split, out, recipe=self.recipe, changes=changes, device=study.device)


@dataclass(frozen=True)
class Score:
    """With several `sizes`, the entry's own is scored into the job's folder, and each other into members-N in it."""

    entry: Entry
    condition: Condition
    sizes: tuple[int, ...]
    needs: tuple[Job, ...]
    result: ClassVar[str] = SCORES_FILE

    @property
    def name(self) -> str:
        return "-".join(filter(None, (f"scores/{self.entry.name}", self.condition.name)))

    def part(self, size: int) -> str:
        """Where the result for that many members lies in the job's folder."""
        return "" if size == self.entry.method.members else f"members-{size:02}"

    def fingerprint(self, study: Study) -> dict[str, Any]:
        # A result holds the counts of both protocols.
        scoring = fingerprint(study.plan.scoring, without=["protocol"])
        sizes = {self.part(size): size for size in self.sizes}
        own = {"scoring": scoring, "sizes": sizes, "samples": self.entry.method.samples}
        return own | study.sources.test(self.condition).identity

    def run(self, study: Study, out: Path) -> None:
        source = study.sources.test(self.condition)
        predictor = _predictor(study, self.needs, self.entry.method)
        cache = FeatureCache(len(source.split))

        @torch.no_grad()
        def predict(scene: Example) -> Iterator[Prediction]:
            images = source.image(scene)[None]
            if len(self.sizes) == 1:
                yield predict_batch(predictor, images, cache)[0]
            else:
                samples = draw_samples(predictor, images, cache)
                yield from (each[0] for each in fuse_growing(samples, (images.shape[1], images.shape[2]), self.sizes))

        described = {size: describe(Predictor(*models_of(predictor)[:size])) for size in self.sizes}
        settings = self.fingerprint(study) | {"model": described[self.sizes[-1]]["digest"]}
        with open_run_dir(out, "study", settings) as folder:
            about = {"shift": source.identity["shift"], "height": study.plan.data.height or None}
            extras = {
                folder.inside(self.part(size)) if self.part(size) else folder: about | {"model": model}
                for size, model in described.items()
            }
            uses = frame_uses([model.frames for model in models_of(predictor)])
            score_ensembles(source.split, predict, study.plan.scoring, extras, uses)


@dataclass(frozen=True)
class Pictures:
    """The typical and the worst frames of a result, for the report's viewer."""

    score: Score
    result: ClassVar[str] = EXAMPLES_FILE

    @property
    def name(self) -> str:
        return self.score.name.replace("scores/", "pictures/", 1)

    @property
    def entry(self) -> Entry:
        return self.score.entry

    @property
    def needs(self) -> tuple[Job, ...]:
        return *self.score.needs, self.score

    def fingerprint(self, study: Study) -> dict[str, Any]:
        return {}

    def run(self, study: Study, out: Path) -> None:
        source, method = study.sources.test(self.score.condition), self.entry.method
        predictor = _predictor(study, self.score.needs[: method.members], method)
        result = read_result(study.out / self.score.name)
        with open_run_dir(out, "study", {}) as folder:
            exhibits = make_examples(source.split, lambda scene: predictor(source.image(scene)), result, source.shift)
            write_examples(folder.file(EXAMPLES_FILE), exhibits)


@dataclass(frozen=True)
class Time:
    """Times an entry in turns with the main model's single pass, so that the ratio holds whichever host ran it."""

    entry: Entry
    models: tuple[Job, ...]
    baseline: Job
    result: ClassVar[str] = TIME_FILE

    @property
    def name(self) -> str:
        return f"times/{self.entry.name}"

    @property
    def needs(self) -> tuple[Job, ...]:
        return *self.models, self.baseline

    def fingerprint(self, study: Study) -> dict[str, Any]:
        return {"samples": self.entry.method.samples} | study.sources.test(CLEAR).identity

    def run(self, study: Study, out: Path) -> None:
        predictors = [load(study.out / self.baseline.name, device=study.device)]
        if self.models != (self.baseline,) or self.entry.method.sampler:
            predictors.append(_predictor(study, self.models, self.entry.method))
        with open_run_dir(out, "study", {}) as folder:
            time = time_in_turns(predictors, study.sources.test(CLEAR).split)[-1]
            write_json(folder.file(TIME_FILE), {"format": TIME_FORMAT, **time, "environment": describe_environment()})


def _predictor(study: Study, models: Sequence[Job], method: Method) -> Predictor:
    return method.applied_to(
        load(*(study.out / job.name for job in models), device=study.device, samples=method.samples)
    )


def list_jobs(study: Study, pictures: bool = True) -> list[Job]:
    """Each job once, after those that it needs. Timing comes last, when a machine has nothing else to do."""
    matrix, jobs = study.matrix, list[Job]()
    for seed in study.plan.seeds:
        for entry in matrix.entries(seed):
            for condition in matrix.conditions(entry):
                sizes = matrix.sizes(entry, condition)
                models = _models(study, entry, sizes[-1])
                jobs += [*models, Score(entry, condition, sizes, models)]
    entries = matrix.entries(study.plan.seeds[0])
    scores = [job for job in jobs if isinstance(job, Score) and pictures]
    jobs += [Pictures(job) for job in scores if matrix.is_pictured(job.entry, job.condition)]
    (baseline,) = _models(study, entries[0], 1)
    jobs += [Time(entry, _models(study, entry, entry.method.members), baseline) for entry in entries]
    return list({job.name: job for job in jobs}.values())


def recipe_of(study: Study, entry: Entry, member: int = 0) -> Recipe:
    content = study.recipe.model_dump() | entry.recipe_keys(member)
    content["optimizer"]["catch_up"] &= entry.method.heads > 1  # it does nothing to the others, so they stay done
    apply_changes(content, entry.method.changes, entry.method.name)
    return parse(Recipe, content, f"The recipe of {entry.model(member)}")


def _models(study: Study, entry: Entry, members: int) -> tuple[Job, ...]:
    if entry.method.name == STUDENT:
        teachers = _models(study, replace(entry, method=Method(SINGLE, "")), study.plan.methods.members)
        return (Distill(entry.model(), entry, recipe_of(study, entry), teachers),)
    return tuple(Train(entry.model(member), entry, recipe_of(study, entry, member)) for member in range(members))
