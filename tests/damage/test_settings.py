"""Recipes and plans."""

from functools import partial

from damage import mutations

from segdepth.storage.resources import shipped_plans, shipped_recipes
from segdepth.study.folder import open_study
from segdepth.study.jobs import list_jobs
from segdepth.study.plan import read_plan
from segdepth.training.recipe import read_recipe


def test_a_recipe(withstands, tmp_path):
    file, content = tmp_path / "recipe.toml", read_recipe("tiny").model_dump(mode="json")
    file.write_bytes(text := shipped_recipes()["tiny"].read_bytes())
    damages = mutations.of_bytes(text, 100), mutations.of_structure(content, mutations.as_toml, 300)
    withstands(partial(read_recipe, file), file, *damages)


def test_a_plan(withstands, tmp_path, streets):
    file, content = tmp_path / "plan.toml", read_plan("demo")[0].model_dump(mode="json")
    file.write_bytes(text := shipped_plans()["demo"].read_bytes())
    damages = mutations.of_bytes(text, 30), mutations.of_structure(content, mutations.as_toml, 100)
    withstands(lambda: list_jobs(open_study(str(file), streets, tmp_path / "out", (), "cpu")), file, *damages)
