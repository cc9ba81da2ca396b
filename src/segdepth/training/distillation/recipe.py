"""A student's recipe: the teacher's or another, and the settings of the distillation."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, model_validator

from segdepth.core.config import Settings
from segdepth.core.errors import SegdepthError, argument, setting
from segdepth.models.folder import MODEL_FILE, first_encoder
from segdepth.models.model import Model
from segdepth.storage.defaults import parse_stored
from segdepth.training.recipe import Recipe, apply_changes, describe_source, recipe_content

_CROP = (512, 512)  # for a checkpoint that names no size
_ARCHITECTURE = ("encoder", "pretrained", "layers", "neck", "init")
_SINGLE_PASS = {"members": 1, "folds": 0, "heads": 1, "mc_dropout": 0}


class Distillation(Settings):
    """The table [distill]. The first four weights are EMUFormer's.

    Attributes:
        cross_entropy, depth: The weights of the terms against the truth; `depth` multiplies loss.depth_weight.
        kl, rmsle: The weights of the teacher's mean probabilities and of its total variance.
        mean: The weight of the teacher's mean depth in views that have no true depth; it too multiplies
            loss.depth_weight.
        jitter: The largest change of brightness, contrast, saturation and hue. Cached views have none.
        unlabelled: The largest share of a batch that goes to images without truth.
        start: Whether the first weights are the teacher's first member's, or what `train` would start from.
            `auto` is `teacher` if the recipe describes the teacher's network.
    """

    cross_entropy: NonNegativeFloat = 1
    depth: NonNegativeFloat = 1
    kl: NonNegativeFloat = 10
    rmsle: NonNegativeFloat = 1
    mean: NonNegativeFloat = 1
    jitter: float = Field(0.2, ge=0, le=0.5)
    unlabelled: float = Field(0.5, gt=0, lt=1)
    start: Literal["auto", "teacher", "recipe"] = "auto"


class StudentRecipe(Recipe):
    """A recipe with the table [distill], which docs/distillation.md describes."""

    distill: Distillation = Distillation()

    @model_validator(mode="after")
    def _check_single_pass(self) -> "StudentRecipe":
        for key, value in _SINGLE_PASS.items():
            if getattr(self, key) != value:
                raise ValueError(
                    f"{key} = {getattr(self, key)}, but a student is one network and one pass; leave it out"
                )
        return self


class RecordedRecipe(StudentRecipe):
    """A student's recipe as model.json records it. `student_of` is the teacher's name, method and digest."""

    student_of: dict[str, str]


def stored_recipe(model: Model) -> dict[str, Any]:
    """Return the recipe that a model records, or the first of joined ones, or else the paper's at the model's size."""
    recipe = model.recipe
    while recipe.get("joined"):
        recipe = recipe["joined"][0]
    if recipe:
        return dict(recipe)
    in_folder = model.source and (Path(model.source) / MODEL_FILE).exists()
    return {
        "encoder": first_encoder(Path(model.source)) if in_folder else model.source,
        "frozen": model.networks[0].encoder.frozen,
        "input": model.preprocess.model_dump(mode="json"),
        "augment": {"crop": model.preprocess.size or _CROP},
    }


def student_recipe(
    teacher_recipe: dict[str, Any], given: str | Path | Recipe | None, changes: Sequence[str]
) -> StudentRecipe:
    """Return the recipe given, or else the teacher's, for a single pass, with `distill.start` resolved."""
    own = {key: value for key, value in teacher_recipe.items() if key in Recipe.model_fields} | {"devices": 1}
    theirs = parse_stored(Recipe, own, "The teacher's recipe")
    if given is None:
        content, source = theirs.model_dump(mode="json"), "The teacher's recipe"
        content["init"] = _kept_init(theirs.init, changes)
    elif isinstance(given, Recipe):
        content, source = given.model_dump(mode="json"), "The student's recipe"
    else:
        content, source = recipe_content(given), f"The recipe {given}"
    content |= _SINGLE_PASS
    content.pop("samples", None)
    apply_changes(content, changes, source)
    recipe = parse_stored(StudentRecipe, content, describe_source(source, changes))
    if recipe.distill.start != "auto":
        return recipe
    same = all(getattr(recipe, key) == getattr(theirs, key) for key in _ARCHITECTURE)
    settings = recipe.distill.model_copy(update={"start": "teacher" if same else "recipe"})
    return recipe.model_copy(update={"distill": settings})


def _kept_init(init: str, changes: Sequence[str]) -> str:
    """Return the student's `init`. That of a fine-tuned teacher would override any change to the network."""
    keys = {change.partition("=")[0].partition(".")[0].strip() for change in changes}
    if "encoder" in keys:
        return ""
    if init and "init" not in keys and (unused := sorted(keys.intersection(_ARCHITECTURE))):
        raise SegdepthError(
            f"The teacher was fine-tuned from {init}, which gives the student its network, so {unused[0]} would not "
            f"be used. For another network, also pass {setting('encoder', 'NAME')}, or {argument('recipe', 'NAME')}."
        )
    return init
