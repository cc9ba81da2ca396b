from itertools import islice

import torch
from hypothesis import given
from hypothesis import strategies as st

from segdepth.core.example import VOID, Example
from segdepth.data.layouts import open_dataset
from segdepth.training.data import TrainDataset, View
from segdepth.training.recipe import read_recipe

ROWS, COLUMNS = torch.meshgrid(torch.arange(60), torch.arange(90), indexing="ij")
# Every map tells where each of its pixels came from.
GRID = Example(
    "grid",
    torch.stack([4 * ROWS, 2 * COLUMNS, ROWS * 0 + 255], -1).to(torch.uint8),
    (ROWS * 90 + COLUMNS).short(),
    torch.where((ROWS + COLUMNS) % 3 == 0, ROWS * 90.0 + COLUMNS + 1, 0),
)


@given(st.integers(0, 2**32), st.sampled_from([(32, 32), (60, 90), (100, 40)]))
def test_image_labels_and_sparse_depth_stay_aligned(seed, crop):
    view = View.draw(seed, (0.5, 2), 0.5).transform((60, 90), (60, 90), crop)(GRID)
    shown = view.labels != VOID
    source = view.labels[shown].long()
    assert view.image.shape == (*crop, 3)
    assert torch.equal(shown, view.image[..., 2] == 255)
    assert (view.image[shown][:, 0] / 4 - source // 90).abs().max() <= 0.8
    assert (view.image[shown][:, 1] / 2 - source % 90).abs().max() <= 0.9
    assert torch.equal(view.depth[shown], GRID.depth.flatten()[source])
    assert not view.depth[~shown].any()


def test_the_plain_view_is_the_example_and_a_flip_mirrors_it():
    plain, flipped = (View(flip=flip).transform((60, 90), (60, 90), (60, 90))(GRID) for flip in (False, True))
    for name in ("image", "labels", "depth"):
        assert torch.equal(getattr(plain, name), getattr(GRID, name))
        assert torch.equal(getattr(flipped, name), getattr(GRID, name).flip(1))


@given(st.integers(0, 2**32))
def test_scale_offset_and_flip_say_where_each_pixel_came_from(seed):
    transform = View.draw(seed, (0.5, 2), 0.5).transform((60, 90), (50, 80), (64, 48))
    labels = transform(GRID).labels
    assert (labels[transform.content] != VOID).sum() == (labels != VOID).sum() == labels[transform.content].numel()
    rows, columns = (labels != VOID).nonzero().T
    source = labels[rows, columns].long()
    positions = rows + 0.5, 47.5 - columns if transform.flip else columns + 0.5
    for axis, centres in enumerate((source // 90 + 0.5, source % 90 + 0.5)):
        assert ((positions[axis] - transform.offset[axis]) / transform.scale[axis] - centres).abs().max() <= 0.501


def test_depth_is_divided_by_the_scale_only_on_request(streets):
    split = open_dataset(streets).split("train")
    recipes = read_recipe("tiny"), read_recipe("tiny", ["augment.scale_depth=true"])
    kept, scaled = (TrainDataset(split, split.domain, recipe, 1)[0, View(scale=2)] for recipe in recipes)
    assert kept.depth.any()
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
