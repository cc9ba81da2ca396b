"""Intervals for frames that are not independent."""

import numpy as np
import pytest
from metrics.made_up import assert_same, only, part, predictions, scorer, scores
from pytest import approx

from segdepth import SegdepthError

SCENES = only(predictions(images=10, size=(6, 8)), "depth", "true_depth")
OF_FRAME = np.arange(10).repeat(8)
FRAMES = part(SCENES, OF_FRAME) | {"ids": np.arange(80)}
WANTED = {"scores": ["rmse", "intervals"]}


def width(found):
    low, high = found["depth"]["intervals"]["rmse"]
    return high - low


def test_copies_in_a_group_add_no_certainty():
    distinct, grouped = scores(SCENES, **WANTED), scores(FRAMES | {"groups": OF_FRAME}, **WANTED)
    assert grouped["resampled"] == {"unit": "groups", "count": 10}
    assert width(grouped) == approx(width(distinct), rel=0.15)
    ungrouped = scores(FRAMES, **WANTED)
    assert ungrouped["resampled"] == {"unit": "images", "count": 80}
    assert width(ungrouped) < width(grouped) / 2


@pytest.mark.parametrize("named", [True, False])
def test_one_video_is_cut_into_blocks_of_consecutive_frames(named):
    found = scores(FRAMES | {"groups": ["walk"] * 80, "ids": FRAMES["ids"] if named else None}, **WANTED)
    assert found["resampled"] == {"unit": "blocks", "count": 10}
    assert width(found) == approx(width(scores(SCENES, **WANTED)), rel=0.15)


def test_groups_survive_a_merge():
    batch, first, second = FRAMES | {"groups": OF_FRAME}, scorer(**WANTED), scorer(**WANTED)
    first.update(**part(batch, slice(1, None, 2)))
    second.update(**part(batch, slice(0, None, 2)))
    first.merge(second)
    assert_same(first.compute(), scores(batch, **WANTED))


def test_each_image_needs_one_group():
    with pytest.raises(SegdepthError, match="groups has 2 entries, and the batch 80"):
        scores(FRAMES | {"groups": ["a", "b"]})
