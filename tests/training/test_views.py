from itertools import islice

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from segdepth import SegdepthError
from segdepth.core.example import VOID, Example
from segdepth.data.dataset import Split
from segdepth.data.layouts import open_dataset
from segdepth.training.data import TrainDataset, View, augment_example
from segdepth.training.holdout import divide
from segdepth.training.recipe import Holdout, read_recipe

ROWS, COLUMNS = torch.meshgrid(torch.arange(60), torch.arange(90), indexing="ij")
# Every map tells where each of its pixels came from.
SCENE = Example(
    "grid",
    torch.stack([4 * ROWS, 2 * COLUMNS, ROWS * 0 + 255], -1).to(torch.uint8),
    (ROWS * 90 + COLUMNS).short(),
    torch.where((ROWS + COLUMNS) % 3 == 0, ROWS * 90.0 + COLUMNS + 1, 0),
)


@given(st.integers(0, 2**32), st.sampled_from([(32, 32), (60, 90), (100, 40)]))
def test_image_labels_and_sparse_depth_stay_aligned(seed, crop):
    view = augment_example(SCENE, View.draw(seed, (0.5, 2), 0.5), (60, 90), crop)
    shown = view.labels != VOID
    source = view.labels[shown].long()
    assert view.image.shape == (*crop, 3)
    assert torch.equal(shown, view.image[..., 2] == 255)
    assert (view.image[shown][:, 0] / 4 - source // 90).abs().max() <= 0.8
    assert (view.image[shown][:, 1] / 2 - source % 90).abs().max() <= 0.9
    assert torch.equal(view.depth[shown], SCENE.depth.flatten()[source])
    assert not view.depth[~shown].any()


def test_the_plain_view_is_the_scene_and_a_flip_mirrors_it():
    plain, flipped = (augment_example(SCENE, View(flip=flip), (60, 90), (60, 90)) for flip in (False, True))
    for name in ("image", "labels", "depth"):
        assert torch.equal(getattr(plain, name), getattr(SCENE, name))
        assert torch.equal(getattr(flipped, name), getattr(SCENE, name).flip(1))


def test_depth_is_divided_by_the_scale_only_on_request():
    kept, scaled = (
        augment_example(SCENE, View(scale=2), (60, 90), (60, 90), scale_depth) for scale_depth in (False, True)
    )
    assert torch.equal(scaled.depth * 2, kept.depth)


def test_each_epoch_has_every_frame_in_an_order_of_the_members_own(streets):
    dataset = open_dataset(streets)
    views = TrainDataset(dataset.split("train"), dataset.domain, read_recipe("tiny", ["batch_size=5", "epochs=3"]), 1)
    steps = list(views.schedule(1, 0))
    epochs = [[frame for picks in steps[start : start + 3] for frame, _ in picks] for start in (0, 3, 6)]
    assert all(sorted(epoch[:12]) == list(range(12)) for epoch in epochs)
    assert epochs[0] != epochs[1]
    assert len({view for picks in steps for _, view in picks}) == 45
    assert list(views.schedule(1, 4)) == steps[4:]
    assert list(islice(views.schedule(2, 0), 3)) != steps[:3]


def numbered(count):
    return Split("train", None, tuple(range(count)), None)


@given(st.integers(1, 300), st.data())
def test_the_parts_are_disjoint_and_as_large_as_asked(frames, data):
    calibration = data.draw(st.integers(0, frames - 1))
    validation = data.draw(st.integers(0, frames - 1 - calibration))
    parts = divide(numbered(frames), Holdout(validation=validation, calibration=calibration))
    assert (len(parts.validation), len(parts.calibration)) == (validation, calibration)
    assert sorted(parts.train.ids + parts.validation.ids + parts.calibration.ids) == list(range(frames))


def test_frames_are_held_out_in_runs_over_the_whole_split():
    parts = divide(numbered(800), Holdout(validation=0.05, calibration=20))
    assert parts.calibration.ids == (*range(97, 107), *range(497, 507))
    assert len([frame for frame in parts.validation.ids if frame - 1 not in parts.validation.ids]) == 4
    assert divide(numbered(800), Holdout(calibration=20)).calibration.ids == parts.calibration.ids


def test_holding_out_everything_is_refused():
    with pytest.raises(SegdepthError, match="take 12 frames, and the split 'train' has 12"):
        divide(numbered(12), Holdout(validation=6, calibration=6))
