"""The loop that `evaluate`, `score` and studies share."""

import ctypes
import itertools
import time
from importlib.metadata import version

import pytest
import torch
from evaluation.scenes import IDS, NAMES, frames, write_dataset
from metrics.made_up import assert_same, only, scores

from segdepth import SegdepthError
from segdepth.core.fusion import fuse
from segdepth.core.progress import Stopped, follow_requests
from segdepth.core.sample import Sample
from segdepth.data.layouts import open_dataset
from segdepth.evaluation.loop import score_many, score_split
from segdepth.metrics.settings import Scoring

BATCH = frames()


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    return open_dataset(write_dataset(tmp_path_factory.mktemp("data"), BATCH)).split()


class Model:
    def __init__(self, dies_after=None, **changes):
        self.predicted, self.dies_after = [], dies_after
        self.maps = only(BATCH, "probs", "depth", "depth_var") | changes

    def __call__(self, examples):
        for example in examples:
            if len(self.predicted) == self.dies_after:
                raise KeyboardInterrupt
            self.predicted.append(example.id)
            index = [IDS.index(example.id)]
            maps = {key: torch.from_numpy(each[index]) for key, each in self.maps.items() if each is not None}
            yield [example], fuse([Sample(**maps)], (12, 16))


def test_an_interrupted_run_resumes_to_the_scores_of_a_scorer(split, tmp_path, monkeypatch):
    monkeypatch.setattr(time, "monotonic", itertools.count(step=60).__next__)
    options = {"state": tmp_path / "state.npz", "uses": {split[0].digest(): "training"}}  # all four have this image
    for dies_after in (1, 2):
        with pytest.raises(KeyboardInterrupt):
            score_split(split, Model(dies_after), Scoring(), **options)
    model = Model()
    found = score_split(split, model, Scoring(), **options).scores
    assert model.predicted == list(split.ids[3:])
    assert found.pop("environment")["versions"]["torch"] == version("torch")
    expected = scores(BATCH | {"ids": IDS}, classes=NAMES)
    assert_same(found, expected | {"data": {"name": "Tiny", "split": "test"}, "seen": {"training": 4}})


def test_a_request_to_stop_saves_the_counts(split, tmp_path):
    follow_requests(ctypes.c_bool(True))
    try:
        with pytest.raises(Stopped):
            score_split(split, Model(), Scoring(), state=tmp_path / "state.npz")
    finally:
        follow_requests(ctypes.c_bool(False))
    model = Model()
    assert score_split(split, model, Scoring(), state=tmp_path / "state.npz").scores["images"] == 4
    assert model.predicted == list(split.ids[1:])


def test_several_models_in_one_pass_score_as_each_alone(split):
    models, scoring = [Model(), Model(depth=1.1 * BATCH["depth"])], Scoring(scores=["rmse", "ece"])

    def predict(examples):
        for (example, first), (_, second) in zip(*(model(examples) for model in models), strict=True):
            yield example, [first, second]

    together = [result.scores for result in score_many(split, predict, scoring, [None, None])]
    assert together == [score_split(split, model, scoring).scores for model in models]
    assert together[0] != together[1]


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"probs": BATCH["probs"] * torch.nan}, "contains NaN"), ({"probs": BATCH["probs"][:, :4]}, "has 4 classes")],
)
def test_a_bad_prediction_names_its_frame(split, change, cause):
    with pytest.raises(SegdepthError, match=f"The prediction for frame .*{cause}"):
        score_split(split, Model(**change), Scoring())
