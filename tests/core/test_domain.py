"""Matching a dataset's classes to a model's."""

import pickle

import numpy as np
import pytest
from data.builders import own

from segdepth import SegdepthError
from segdepth.core.domain import Domain, class_order
from segdepth.data.check import open_split
from segdepth.data.dataset import DownscaledSplit, match_classes

MODEL = Domain("", ("road", "traffic light", "car"))


def order(*classes):
    return class_order(MODEL, "net", Domain("town", classes))


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        (("road",), "net predicts 3 classes, and town has 1"),
        (("traffic light", "road", "vehicle"), "cannot be matched by name"),
        (("road", "cat", "dog"), "'traffic light' in net and 'cat' in town"),
    ],
)
def test_classes_that_cannot_be_the_models_are_refused(classes, message):
    with pytest.raises(SegdepthError, match=f"{message}.*mapping.*road, traffic light, car"):
        order(*classes)


def test_spelling_and_numbered_classes_match_and_one_other_name_is_warned_of(caplog):
    assert order("Car", "Road", "traffic_light") == (2, 0, 1)
    assert order("0", "LABEL_1", "2") == (0, 1, 2)
    assert not caplog.text
    assert order("road", "signal", "car") == (0, 1, 2)
    assert "Class 1 is 'traffic light' in net and 'signal' in town" in caplog.text


def test_labels_are_brought_into_the_models_order(tmp_path):
    stored = own(tmp_path, classes=["car", "road", "traffic light"])["f2"].labels
    split = open_split(tmp_path)
    matched = match_classes(split, MODEL, "net")
    assert matched.domain.classes == MODEL.classes and matched.domain.colours[2] == split.domain.colours[0]
    for each in (matched, pickle.loads(pickle.dumps(matched)), DownscaledSplit.of(matched, 99)):
        np.testing.assert_array_equal(each[1:][0].labels, np.array([2, 0, 1, -1])[stored])
    np.testing.assert_array_equal(match_classes(matched, split.domain, "back")[1].labels, stored)
    assert match_classes(matched, MODEL, "net") is matched
