"""The loop that `evaluate` and `score` share."""

from dataclasses import replace
from importlib.metadata import version

import pytest
import torch
from evaluation.scenes import IDS, NAMES, frames, read, write_dataset
from metrics.made_up import assert_same, only, scores

from segdepth import SegdepthError
from segdepth.core.chunked_fusion import fuse
from segdepth.core.fusion import Sample
from segdepth.data.dataset import Split
from segdepth.data.layouts import open_dataset
from segdepth.evaluation import loop
from segdepth.evaluation.identity import result_fingerprint
from segdepth.metrics.settings import Scoring
from segdepth.storage.run_dir import open_run_dir

BATCH = frames()


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    return open_dataset(write_dataset(tmp_path_factory.mktemp("data"), BATCH)).split()


class Model:
    def __init__(self, dies_after=None, **changes):
        self.seen, self.dies_after, self.maps = [], dies_after, only(BATCH, "probs", "depth", "depth_var") | changes

    def __call__(self, scene):
        if len(self.seen) == self.dies_after:
            raise KeyboardInterrupt
        self.seen.append(scene.id)
        index = [IDS.index(scene.id)]
        maps = {key: torch.from_numpy(each[index]) for key, each in self.maps.items() if each is not None}
        return fuse([Sample(**maps)], (12, 16))[0]


def run(split, model, folder, **settings):
    scoring = Scoring(**settings)
    with open_run_dir(folder, "evaluate", result_fingerprint(split, scoring)) as out:
        return loop.score_split(split, model, scoring, out, {"timing": {"mean": 1.5}})


def test_a_stopped_run_resumes_to_the_scores_of_a_scorer(split, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_SECONDS_BETWEEN_SAVES", -1)
    for dies_after in (1, 2):
        with pytest.raises(KeyboardInterrupt):
            run(split, Model(dies_after), tmp_path)
    found = run(split, model := Model(), tmp_path)
    assert model.seen == list(split.ids[3:])
    expected = scores(BATCH | {"ids": IDS}, classes=NAMES)
    assert found["environment"]["versions"]["torch"] == version("torch")
    assert_same(
        found,
        expected
        | {"environment": found["environment"], "data": {"name": "Tiny", "split": "test"}, "timing": {"mean": 1.5}},
    )
    assert {path.name for path in tmp_path.glob("[!.]*")} == {"scores.json", "images.npz", "images.csv"}
    with open_run_dir(tmp_path, "evaluate", result_fingerprint(split, Scoring())) as out:
        out.file("state.npz").touch()  # as a kill just after scores.json leaves it
    assert run(split, Model(dies_after=0), tmp_path) == found == read(tmp_path)
    assert not (tmp_path / "state.npz").exists()


def test_seen_frames_are_counted_once_over_stops_and_no_scene_is_read_again(split, tmp_path, monkeypatch):
    uses = {split[0].digest(): "training"}  # all four have this image
    reads, read_scene = [], Split.__getitem__

    def counting(self, index):
        reads.extend(self.ids[index : index + 1])
        return read_scene(self, index)

    monkeypatch.setattr(Split, "__getitem__", counting)
    monkeypatch.setattr(loop, "_SECONDS_BETWEEN_SAVES", -1)
    with open_run_dir(tmp_path, "evaluate", {}) as out:
        with pytest.raises(KeyboardInterrupt):
            loop.score_split(split, Model(dies_after=2), Scoring(), out, {}, uses)
        assert loop.score_split(split, Model(), Scoring(), out, {}, uses)["seen"] == {"training": 4}
    assert reads == [*split.ids[:3], *split.ids[2:]]


def test_other_frames_are_not_resumed(split, tmp_path):
    run(split, Model(), tmp_path, scores=["rmse"])
    with pytest.raises(SegdepthError, match=r"data\.frames was"):
        run(split.subset([0, 1]), Model(), tmp_path, scores=["rmse"])


def without(monkeypatch, ids, truth):
    read_scene = Split.__getitem__
    monkeypatch.setattr(
        Split,
        "__getitem__",
        lambda self, index: replace(read_scene(self, index), **{truth: None} if self.ids[index] in ids else {}),
    )


def test_each_task_is_scored_where_it_has_truth(split, tmp_path, monkeypatch, caplog):
    without(monkeypatch, ["a"], "depth")
    found = run(split, Model(), tmp_path, scores=["miou", "rmse", "joint"])
    assert [found[part]["images"] for part in ("segmentation", "depth", "joint")] == [4, 3, 3]
    assert "Depth is scored on 3 of 4 frames" in caplog.text


def test_a_model_may_have_one_task_but_it_needs_truth(split, tmp_path, monkeypatch):
    assert run(split, Model(probs=None), tmp_path / "depth", scores=["miou", "rmse"])["segmentation"] is None
    without(monkeypatch, IDS, "depth")
    with pytest.raises(SegdepthError, match="No frame of the split 'test' has the truth"):
        run(split, Model(probs=None), tmp_path / "none")


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"probs": BATCH["probs"] * torch.nan}, "contains NaN"), ({"probs": BATCH["probs"][:, :4]}, "has 4 classes")],
)
def test_a_bad_prediction_names_its_frame(split, tmp_path, change, cause):
    with pytest.raises(SegdepthError, match=f"The prediction for frame .*{cause}"):
        run(split, Model(**change), tmp_path)
