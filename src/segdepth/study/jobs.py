"""The jobs of a study. Each writes one folder, with a model, a result, pictures or an inference time."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from safetensors import SafetensorError, safe_open

from segdepth.core.batch import Batch
from segdepth.core.config import as_changes, parse
from segdepth.core.errors import SegdepthError
from segdepth.core.example import Example
from segdepth.core.fusion import fuse_growing
from segdepth.core.prediction import Prediction
from segdepth.data.dataset import Split
from segdepth.data.loader import read_ahead
from segdepth.evaluation.evaluate import shifted
from segdepth.evaluation.examples import EXAMPLES_FILE, make_examples, read_examples, write_examples
from segdepth.evaluation.identity import migrate_settings
from segdepth.evaluation.loop import STATE_FILE, annotate, score_many
from segdepth.evaluation.timing import describe_environment, time_in_turns
from segdepth.inference.cache import FeatureCache
from segdepth.inference.engine import Engine, open_engine
from segdepth.metrics.results import SCORES_FILE, read_result
from segdepth.models import folder as model_folder
from segdepth.models.hub import CONFIG
from segdepth.models.model import frame_uses
from segdepth.storage.defaults import parse_stored
from segdepth.storage.files import read_json, read_versioned_json, write_json
from segdepth.storage.fingerprint import fingerprint
from segdepth.storage.run_dir import RunDir, open_run_dir
from segdepth.study.matrix import CLEAR, SINGLE, STUDENT, Condition, Entry, Method
from segdepth.study.study import Source, Study
from segdepth.training.distillation.distill import distill
from segdepth.training.recipe import Recipe, apply_changes
from segdepth.training.train import train

TIME_FORMAT = 1
TIME_FILE = "time.json"


@dataclass(frozen=True)
class Job(ABC):
    """A resumable unit of work.

    Attributes:
        name: Also the path of its folder within the study's.
        entry: The entry that it is for. A model that several entries share has one of them.
        needs: The jobs whose results it reads.
        result: The file that it writes last.
    """

    name: str
    entry: Entry = field(compare=False)
    needs: tuple["Job", ...]
    result: ClassVar[str]

    def settings(self, study: Study) -> dict[str, Any]:
        """Return, as JSON, all that shapes the result besides `source` and `needs`."""
        return {}

    def source(self, study: Study) -> Source | None:
        """Return the data that the result depends on."""
        return None

    @abstractmethod
    def run(self, study: Study, out: Path, overwrite: bool) -> None:
        """Do the work in `out`, or resume it. With `overwrite`, earlier work is replaced once the new is complete."""

    @abstractmethod
    def verify(self, out: Path) -> None:
        """Raise a `SegdepthError` if the finished work in `out` cannot be read."""


@dataclass(frozen=True)
class Train(Job):
    """Trains one model."""

    recipe: Recipe
    result = model_folder.MODEL_FILE

    def settings(self, study: Study) -> dict[str, Any]:
        return {"recipe": self.recipe.fingerprint()} | _camera_settings([self], self.source(study))

    def source(self, study: Study) -> Source:
        return study.sources.train

    def run(self, study: Study, out: Path, overwrite: bool) -> None:
        train(self.recipe, self.source(study).split, out, device=study.device, overwrite=overwrite)

    def verify(self, out: Path) -> None:
        # Loading the model would be slow, and would blame the folder for a frozen encoder that cannot be fetched.
        file = out / self.result
        stored = parse_stored(model_folder.StoredModel, read_versioned_json(file, model_folder.FORMAT), file)
        for index in range(stored.members):
            file = out / f"member-{index}.json"
            encoder = parse_stored(model_folder.StoredMember, read_json(file), file).encoder.weights
            _verify_weights(file.with_suffix(".safetensors"))
            if isinstance(encoder, str):
                read_json(out / encoder / CONFIG)
                for weights in (out / encoder).glob("*.safetensors"):
                    _verify_weights(weights)


@dataclass(frozen=True)
class Distill(Train):
    """Trains the student of the deep ensemble whose members it `needs`."""

    def settings(self, study: Study) -> dict[str, Any]:
        return super().settings(study) | {"changes": study.plan.student}

    def run(self, study: Study, out: Path, overwrite: bool) -> None:
        teachers, split = [study.out / job.name for job in self.needs], self.source(study).split
        changes = list(as_changes(study.plan.student))
        distill(teachers, split, out, recipe=self.recipe, changes=changes, device=study.device, overwrite=overwrite)


@dataclass(frozen=True)
class Score(Job):
    """Scores the models that it `needs` as an ensemble of each of the `sizes`, in one pass over the data."""

    condition: Condition
    sizes: tuple[int, ...]
    result = SCORES_FILE

    def part(self, size: int) -> str:
        """Return the subfolder of the result for that many members. It is empty for the entry's own size."""
        return "" if size == self.entry.method.members else f"members-{size:02}"

    def settings(self, study: Study) -> dict[str, Any]:
        source = self.source(study)
        settings = {
            "scoring": fingerprint(study.plan.scoring, without=["protocol"]),  # a result has the counts of both
            "sizes": {self.part(size): size for size in self.sizes},
            "samples": self.entry.method.samples,
        }
        return settings | source.grouping | _camera_settings(self.needs, source)

    def source(self, study: Study) -> Source:
        return study.sources.test(self.condition)

    def run(self, study: Study, out: Path, overwrite: bool) -> None:
        source, engine = self.source(study), _open_engine(study, self.needs, self.entry.method)
        models = [Engine(engine.models[:size]).describe() for size in self.sizes]
        settings = self.settings(study) | source.fingerprint | {"model": models[-1]["digest"]}
        migrate = partial(migrate_settings, source.split)
        with open_run_dir(out, "study", settings, overwrite=overwrite, migrate=migrate) as root:
            folders = [root.inside(part) if part else root for part in map(self.part, self.sizes)]
            if not all(folder.has(SCORES_FILE) for folder in folders):
                self._score(study, engine, folders, models)
            for folder in folders:
                folder.file(STATE_FILE).unlink(missing_ok=True)

    def verify(self, out: Path) -> None:
        for size in self.sizes:
            read_result(out / self.part(size))

    def _score(self, study: Study, engine: Engine, folders: Sequence[RunDir], models: Sequence[dict[str, str]]) -> None:
        source = self.source(study)
        cache = FeatureCache(len(source.split))

        def predict(split: Split) -> Iterator[tuple[Sequence[Example], Iterable[Prediction]]]:
            examples = shifted(split, source.shift)
            if len(self.sizes) == 1:
                yield from ((batch.examples, [each]) for batch, each in engine.predict_batches(examples, cache))
                return
            for example in read_ahead(examples.__getitem__, range(len(examples))):
                samples = engine.samples(Batch.of([example]), cache)
                size = example.image.shape[0], example.image.shape[1]
                yield [example], fuse_growing(samples, size, self.sizes)

        states = [folder.file(STATE_FILE) for folder in folders]
        uses = frame_uses([model.frames for model in engine.models])
        results = score_many(source.split, predict, study.plan.scoring, states, uses=uses, check=False)
        details = {"shift": source.fingerprint["shift"], "height": study.plan.data.height or None}
        for folder, result, model in zip(folders, results, models, strict=True):
            annotate(result, details | {"model": model}).write(folder)


@dataclass(frozen=True)
class Pictures(Job):
    """Draws the typical and the worst frames of a result, for the report's viewer."""

    score: Score
    result = EXAMPLES_FILE

    def run(self, study: Study, out: Path, overwrite: bool) -> None:
        source, method = self.score.source(study), self.entry.method
        engine = _open_engine(study, self.score.needs[: method.members], method)

        def predict(example: Example) -> Prediction:
            shown = source.shift(example) if source.shift else example
            return engine.predict(Batch.of([shown]))[0]

        with open_run_dir(out, "study", {}, overwrite=overwrite) as folder:
            examples = make_examples(source.split, predict, read_result(study.out / self.score.name), source.shift)
            write_examples(folder.file(EXAMPLES_FILE), examples)

    def verify(self, out: Path) -> None:
        read_examples(out / self.result)


@dataclass(frozen=True)
class Time(Job):
    """Times an entry in turns with the main model's single pass, so that their ratio holds on any host.

    It `needs` the entry's models, and last that single model.
    """

    result = TIME_FILE

    def settings(self, study: Study) -> dict[str, Any]:
        return {"samples": self.entry.method.samples}

    def source(self, study: Study) -> Source:
        return study.sources.test(CLEAR)

    def run(self, study: Study, out: Path, overwrite: bool) -> None:
        *models, baseline = self.needs
        engines = [open_engine([study.out / baseline.name], device=study.device)]
        if models != [baseline] or self.entry.method.augmentation:
            engines.append(_open_engine(study, models, self.entry.method))
        with open_run_dir(out, "study", {}, overwrite=overwrite) as folder:
            time = time_in_turns(engines, self.source(study).split)[-1]
            write_json(folder.file(TIME_FILE), {"format": TIME_FORMAT, **time, "environment": describe_environment()})

    def verify(self, out: Path) -> None:
        read_versioned_json(out / self.result, TIME_FORMAT)


def list_jobs(study: Study, pictures: bool = True) -> list[Job]:
    """Return each job once, after those that it needs. Timing comes last, when the machine has nothing else to do."""
    matrix, jobs = study.matrix, list[Job]()
    for seed in study.plan.seeds:
        for entry in matrix.entries(seed):
            for condition in matrix.conditions(entry):
                sizes = matrix.sizes(entry, condition)
                models = _model_jobs(study, entry, sizes[-1])
                jobs += [*models, Score(entry.score(condition), entry, models, condition, sizes)]
    for score in [job for job in jobs if isinstance(job, Score)]:
        if pictures and matrix.is_pictured(score.entry, score.condition):
            name = score.name.replace("scores/", "pictures/", 1)
            jobs.append(Pictures(name, score.entry, (*score.needs, score), score))
    entries = matrix.entries(study.plan.seeds[0])
    baseline = _model_jobs(study, entries[0], 1)
    for entry in entries:
        jobs.append(Time(f"times/{entry.name}", entry, _model_jobs(study, entry, entry.method.members) + baseline))
    return list({job.name: job for job in jobs}.values())


def recipe_of(study: Study, entry: Entry, member: int = 0) -> Recipe:
    """Return the recipe of one of an entry's models."""
    recipe = study.other_recipes[entry.method.recipe] if entry.method.recipe else study.recipe
    content = recipe.model_dump() | entry.recipe_keys(member)
    if content["heads"] == 1:
        content["optimizer"]["catch_up"] = False  # it has no effect here, so changing it must not retrain the model
    apply_changes(content, entry.method.changes, entry.method.name)
    return parse(Recipe, content, f"The recipe of {entry.model(member)}")


def _model_jobs(study: Study, entry: Entry, members: int) -> tuple[Job, ...]:
    if entry.method.name == STUDENT:
        teachers = _model_jobs(study, replace(entry, method=Method(SINGLE, "")), study.plan.methods.members)
        return (Distill(entry.model(), entry, teachers, recipe_of(study, entry)),)
    return tuple(Train(entry.model(member), entry, (), recipe_of(study, entry, member)) for member in range(members))


def _camera_settings(models: Sequence[Job], source: Source) -> dict[str, str]:
    """Return a hash of the cameras that the dataset names, or nothing if it names none or the models use none."""
    uses_camera = any(isinstance(job, Train) and job.recipe.augment.zoom > 1 for job in models)
    return {"cameras": source.cameras} if uses_camera and source.cameras else {}


def _open_engine(study: Study, models: Sequence[Job], method: Method) -> Engine:
    folders = [study.out / job.name for job in models]
    augmentation = method.augmentation.model_dump() if method.augmentation else {}
    return open_engine(folders, device=study.device, samples=method.samples, **augmentation)


def _verify_weights(file: Path) -> None:
    try:
        with safe_open(file, "pt"):
            pass
    except (SafetensorError, FileNotFoundError) as error:
        raise SegdepthError(f"{file} is missing or cut short.") from error
