"""A score that is only named in the list of scores reaches every output."""

import csv

import numpy as np
import pytest
from metrics import brute_force
from metrics.made_up import DEPTH_RANGE, part, predictions, scorer
from pytest import approx

from segdepth.evaluation.comparison import compare
from segdepth.metrics import settings
from segdepth.metrics.results import read_result
from segdepth.metrics.score import Score, per_pixel

BATCH = predictions(images=6, size=(9, 14)) | {"ids": np.array(list("abcdef"))}
MAE = Score(
    "mae", "lower", lambda pixels, counts: counts.add("mae", pixels.total(pixels.error)), formula=per_pixel("mae")
)


@pytest.fixture
def add_score(monkeypatch):
    def add():
        monkeypatch.setitem(settings.BY_TASK, "depth", (*settings.BY_TASK["depth"], MAE))
        monkeypatch.setitem(settings.BY_NAME, "mae", MAE)
        monkeypatch.setitem(settings.SCORES, "depth", (*settings.SCORES["depth"], "mae"))

    return add


def saved(folder, batch, name="mae"):
    counting = scorer(scores=[name, "intervals"])
    counting.update(**batch)
    counting.save(folder)
    return read_result(folder)


def test_it_gets_a_value_an_interval_a_column_and_a_verdict(add_score, tmp_path):
    earlier = saved(tmp_path / "earlier", BATCH, "rmse")
    add_score()
    first, second = saved(tmp_path / "first", BATCH), saved(tmp_path / "second", BATCH | {"depth": BATCH["depth"] * 3})

    valid, error = brute_force.depth(BATCH, DEPTH_RANGE)[1], np.abs(BATCH["depth"] - BATCH["true_depth"])
    low, high = first.scores["depth"]["intervals"]["mae"]
    assert low < first.scores["depth"]["mae"] == approx(error[valid].mean()) and error[valid].mean() < high
    lines = list(csv.DictReader((tmp_path / "first" / "images.csv").read_text().splitlines()))
    assert float(lines[2]["depth/mae"]) == approx(error[2][valid[2]].mean())
    compared = compare({"earlier": earlier, "first": first, "second": second})["depth"]["scores"]["mae"]
    assert [(pair["result"], pair["verdict"]) for pair in compared["differences"]] == [("second", "worse")]


def test_it_is_null_if_some_images_were_counted_before_it_existed(add_score):
    counting = scorer()
    counting.update(**part(BATCH, slice(3, 6)))
    add_score()
    counting.update(**part(BATCH, slice(3)))
    found = counting.compute()["depth"]
    assert (found["images"], found["mae"], found["intervals"]["mae"]) == (6, None, None)


def test_a_name_that_both_tasks_have_means_the_same_in_each():
    for task_scores in settings.BY_TASK.values():
        for score in task_scores:
            named = settings.BY_NAME[score.name]
            assert score.better == named.better
            assert (score.formula and score.formula.column) == (named.formula and named.formula.column)
