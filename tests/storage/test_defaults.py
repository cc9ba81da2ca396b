"""Stored settings and fingerprints keep their meaning when a later release changes a default or adds a setting."""

import tomllib
from importlib import import_module
from pkgutil import walk_packages

import pytest
from PIL import Image

import segdepth
from segdepth import SegdepthError
from segdepth.core.config import Settings, parse
from segdepth.data.description import Description
from segdepth.data.layouts import open_dataset
from segdepth.storage.defaults import DEFAULTS_FILE, parse_stored
from segdepth.storage.fingerprint import fingerprint
from segdepth.storage.run_dir import open_run_dir
from segdepth.study.plan import Plan, read_plan
from segdepth.training.recipe import Optimizer, Recipe, read_recipe


class LaterOptimizer(Optimizer):
    learning_rate: float = 1e-3
    momentum: float = 0.9


class LaterRecipe(Recipe):
    """With a changed default and a new key, both at the top and in a table."""

    epochs: int = 50
    average: bool = False
    optimizer: LaterOptimizer = LaterOptimizer()


def subclasses(kind):
    for each in kind.__subclasses__():
        yield each
        yield from subclasses(each)


def test_the_table_lists_exactly_the_optional_keys_of_its_classes():
    for module in walk_packages(segdepth.__path__, "segdepth."):
        if not module.name.endswith("__main__"):
            import_module(module.name)
    for name, table in tomllib.loads(DEFAULTS_FILE.read_text(encoding="utf-8")).items():
        kinds = [each for each in subclasses(Settings) if f"{each.__module__}.{each.__name__}".endswith(f".{name}")]
        assert len(kinds) == 1, f"Rename [{name}] in {DEFAULTS_FILE} along with its class."
        inherited = {key: field.default for key, field in kinds[0].__base__.model_fields.items()}
        own = [key for key, field in kinds[0].model_fields.items() if (key, field.default) not in inherited.items()]
        optional = {key for key in own if not kinds[0].model_fields[key].is_required()}
        assert {*table.pop("null", ()), *table} == optional, f"Add each new key to [{name}] in {DEFAULTS_FILE}."


@pytest.mark.parametrize("stored", [{}, {"epochs": 50}, {"optimizer": {"learning_rate": 1e-3, "clip": 1}}])
def test_a_stored_recipe_and_its_fingerprint_outlast_changed_defaults(stored):
    stored = stored | {"augment": {"crop": [64, 64]}}
    later = parse_stored(LaterRecipe, stored, "recipe.toml")
    assert later.epochs == stored.get("epochs", 100)
    assert later.optimizer.learning_rate == stored.get("optimizer", {}).get("learning_rate", 6e-5)
    assert later.fingerprint() == stored


def test_new_work_gets_the_new_defaults_and_another_fingerprint():
    given = {"augment": {"crop": [64, 64]}}
    for later in (parse(LaterRecipe, given, "arguments"), parse_stored(LaterRecipe, given | {"format": 2}, "a file")):
        assert later.fingerprint() == given | {"epochs": 50, "optimizer": {"learning_rate": 1e-3}}


@pytest.mark.parametrize("name", ["tiny", "paper-nyuv2", "nyuv2-cpu"])
def test_new_keys_count_only_where_they_leave_their_default(name):
    recipe = read_recipe(name)
    assert LaterRecipe(**recipe.model_dump()).fingerprint() == recipe.fingerprint()
    assert LaterRecipe(**recipe.model_dump(), average=True).fingerprint() == recipe.fingerprint() | {"average": True}


def test_a_default_is_left_out_however_it_is_written():
    assert fingerprint(Optimizer(head_factor=10, clip=1.0, muon=False)) == {"clip": 1.0}
    given = Recipe(augment={"crop": [64, 64], "scale": [0.5, 2]}, optimizer={"power": 0.9}, workers=3)
    assert given.fingerprint() == {"augment": {"crop": [64, 64]}}


def test_none_counts_as_a_setting_that_is_left_out(tmp_path):
    with open_run_dir(tmp_path, "train", {"rate": 1}) as folder:
        folder.file("result").touch()
    with open_run_dir(tmp_path, "train", {"rate": 1, "later": None}) as folder:
        assert folder.has("result")
    message = "rate was 1 and is now the default; later was the default and is now 2"
    with pytest.raises(SegdepthError, match=message), open_run_dir(tmp_path, "train", {"later": 2}):
        pass


@pytest.fixture
def change_default():
    """Changes the default of a real settings class, as a later release might."""
    changed = []

    def rebuild():
        for kind, _, _ in changed:
            kind.model_rebuild(force=True)

    def change(kind, key, value):
        changed.append((kind, key, kind.model_fields[key].default))
        kind.model_fields[key].default = value
        rebuild()

    yield change
    for kind, key, value in changed:
        kind.model_fields[key].default = value
    rebuild()


def test_the_readers_of_recipes_plans_and_descriptions_use_the_table(change_default, tmp_path):
    (tmp_path / "recipe.toml").write_text("[augment]\ncrop = [64, 64]\n")
    (tmp_path / "plan.toml").write_text('recipe = "recipe.toml"\n')
    (tmp_path / "dataset.toml").write_text('images = "{id}.png"\nlabels = "{id}.mask.png"\nclasses = ["a", "b", "c"]\n')
    Image.new("RGB", (8, 8)).save(tmp_path / "x.png")
    Image.new("L", (8, 8), 1).save(tmp_path / "x.mask.png")
    change_default(Recipe, "epochs", 50)
    change_default(Plan, "seeds", (0, 1, 2))
    change_default(Description, "first_label", 1)
    assert Recipe(augment={"crop": [64, 64]}).epochs == 50

    assert read_recipe(tmp_path / "recipe.toml").epochs == 100
    plan, recipe = read_plan(tmp_path / "plan.toml")
    assert plan.seeds == (0,) and recipe.fingerprint() == {"augment": {"crop": [64, 64]}}
    dataset = open_dataset(tmp_path)
    assert dataset.split(dataset.splits[0])[0].labels.unique().tolist() == [1]
