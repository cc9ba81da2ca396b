import tomllib
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from segdepth import SegdepthError
from segdepth.storage.resources import shipped_recipes
from segdepth.training.optimizer import learning_rate
from segdepth.training.recipe import Recipe, read_recipe


@pytest.mark.parametrize("name", shipped_recipes())
def test_a_shipped_recipe_is_complete_and_show_prints_it(cli, tmp_path, name):
    text = cli("show", name).out
    (tmp_path / "mine.toml").write_text(text, encoding="utf-8")
    recipe, written = read_recipe(tmp_path / "mine.toml"), tomllib.loads(text)
    assert recipe == read_recipe(name)
    assert written.keys() == recipe.model_dump(exclude_none=True).keys()
    for table in ("augment", "optimizer", "loss", "holdout"):
        assert written[table].keys() == getattr(recipe, table).model_dump(exclude_none=True).keys()
    assert name in cli("show").out


@pytest.mark.parametrize(
    ("name", "epochs", "crop"), [("paper-cityscapes", 250, (768, 768)), ("paper-nyuv2", 100, (480, 640))]
)
def test_the_papers_recipes_have_the_papers_settings(name, epochs, crop):
    recipe = read_recipe(name)
    assert (recipe.encoder, recipe.pretrained, recipe.frozen) == ("mit-b2", True, False)
    assert (recipe.epochs, recipe.batch_size, recipe.crop, recipe.input.mode) == (epochs, 8, crop, "whole")
    assert (recipe.augment.scale, recipe.augment.flip, recipe.augment.scale_depth) == ((0.5, 2), 0.5, False)
    assert (recipe.optimizer.head_factor, recipe.optimizer.weight_decay, recipe.optimizer.clip) == (10, 0.01, 0)
    assert (recipe.holdout.validation, recipe.holdout.calibration, recipe.keep) == (0, 0, "last")
    assert recipe.loss == type(recipe.loss)(depth_weight=1)
    rates = [learning_rate(recipe.optimizer, step, 100) for step in (0, 50, 99)]
    assert rates == pytest.approx([6e-5, 6e-5 * 0.5**0.9, 6e-5 * 0.01**0.9])


def test_set_takes_toml_and_bare_words():
    changes = ["members=3", "optimizer.learning_rate = 1e-4", "tasks=[depth]", "init=2024", "input.mode=whole"]
    recipe = read_recipe("tiny", changes)
    assert (recipe.members, recipe.optimizer.learning_rate, recipe.tasks) == (3, 1e-4, ("depth",))
    assert (recipe.init, recipe.input.mode) == ("2024", "whole")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("learning_rate=1", r"did you mean optimizer\.learning_rate"),
        ("epoch=1", "did you mean epochs"),
        ("epochs=0", "epochs = 0"),
        ("epochs", "key=value"),
        ("epochs.x=1", "epochs is a single value"),
        ("optimizer.learning_rate=nan", "finite"),
        ("devices=3", "multiple of devices × accumulate = 3"),
        ("samples=20000", "samples = 20000: input should be less"),
        ("samples=5", "mc_dropout = 0"),
        ("keep=best", r"needs frames in holdout\.validation"),
        ("augment.views=2", "needs frozen = true"),
        ("holdout.validation=2.5", "neither a count"),
        ("batch_size=10000000", "less than or equal to 4096"),
        ("augment.views=100000000", "less than or equal to 256"),
        ("members=1000000", "less than or equal to 256"),
        ("epochs=1000000000", "less than or equal to 100000"),
        ("workers=100000", "less than or equal to 64"),
        ("augment.scale=[1,1e9]", "less than or equal to 16"),
        ("format=2", "Upgrade segdepth"),
    ],
)
def test_a_wrong_setting_is_named(change, message):
    with pytest.raises(SegdepthError, match=message):
        read_recipe("tiny", [change])


def test_a_character_that_an_editor_does_not_show_is_quoted(tmp_path):
    (tmp_path / "recipe.toml").write_text("epochs = 1\nseed =\xa02\n", encoding="utf-8")
    with pytest.raises(SegdepthError, match=r"That line is 'seed =\\xa02'"):
        read_recipe(tmp_path / "recipe.toml")


def test_a_recipe_as_saved_on_windows(tmp_path):
    folder = tmp_path / "mes modèles [v2]"
    (folder / "runs" / "first").mkdir(parents=True)
    text = shipped_recipes()["tiny"].read_text(encoding="utf-8").replace('init = ""', r"init = 'runs\first'")
    (folder / "recipe.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_recipe(folder / "recipe.toml") == read_recipe("tiny", [f"init={folder / 'runs' / 'first'}"])


@given(
    st.sampled_from([*Recipe.model_fields, "input.size", "augment.scale", "loss.class_weights"]), st.text(max_size=12)
)
def test_any_change_gives_a_recipe_or_our_error(key, text):
    with suppress(SegdepthError):
        assert isinstance(read_recipe("tiny", [f"{key}={text}"]), Recipe)
