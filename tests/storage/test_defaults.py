"""Stored work outlasts a release that adds settings."""

import pytest

from segdepth import SegdepthError
from segdepth.storage.fingerprint import fingerprint
from segdepth.storage.run_dir import open_run_dir
from segdepth.training.recipe import Optimizer, Recipe, read_recipe


class LaterOptimizer(Optimizer):
    momentum: float = 0.9


class LaterRecipe(Recipe):
    average: bool = False
    optimizer: LaterOptimizer = LaterOptimizer()


@pytest.mark.parametrize("name", ["tiny", "paper-nyuv2", "nyuv2-cpu"])
def test_new_keys_count_only_where_they_leave_their_default(name):
    recipe = read_recipe(name)
    assert LaterRecipe(**recipe.model_dump()).fingerprint() == recipe.fingerprint()
    assert LaterRecipe(**recipe.model_dump(), average=True).fingerprint() == recipe.fingerprint() | {"average": True}


def test_a_default_is_left_out_however_it_is_written():
    assert fingerprint(Optimizer(head_factor=10, clip=1.0, muon=False)) == {"clip": 1.0}
    given = Recipe(augment={"crop": [64, 64], "scale": [0.5, 2]}, optimizer={"power": 0.9}, workers=3)
    assert given.fingerprint() == {"augment": {"crop": [64, 64]}}


def test_a_claim_takes_none_for_a_setting_that_is_left_out(tmp_path):
    with open_run_dir(tmp_path, "train", {"rate": 1}) as folder:
        folder.file("result").touch()
    with open_run_dir(tmp_path, "train", {"rate": 1, "later": None}) as folder:
        assert folder.has("result")
    message = "rate was 1 and is now the default; later was the default and is now 2"
    with pytest.raises(SegdepthError, match=message), open_run_dir(tmp_path, "train", {"later": 2}):
        pass
