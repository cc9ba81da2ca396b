"""Lists and torch Datasets of dicts as data."""

import pickle

import numpy as np
import pytest
import torch
from data.builders import SIZE, assert_holds, own, truth
from PIL import Image

from segdepth import SegdepthError
from segdepth.core.domain import Domain
from segdepth.data.check import open_split

MODEL = Domain("model", ("a", "b", "c", "d"))
TRUTH = {str(index): truth(index) for index in range(3)}


def items(**changes):
    return [vars(each) | {"labels": each.labels.astype(np.uint8)} | changes for each in TRUTH.values()]


class Tensors(torch.utils.data.Dataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        each = TRUTH[str(index)]
        image, labels, depth = map(torch.tensor, (each.image, each.labels, each.depth))
        return {"image": image.permute(2, 0, 1) / 255, "labels": labels[None], "depth": depth[None], "note": "mine"}


@pytest.mark.parametrize(
    "data", [items(), Tensors(), [each | {"image": Image.fromarray(each["image"])} for each in items()]]
)
def test_every_form_gives_the_same_examples_and_hashes(data):
    split = open_split(data, "any name")
    assert_holds(pickle.loads(pickle.dumps(split)), TRUTH)
    assert split.domain.classes == ("0", "1", "2") and split.domain.has_depth
    assert split.content_hashes() == open_split(items()).content_hashes()


def test_ids_keep_their_order_and_the_model_names_the_classes():
    split = open_split([each | {"id": id} for each, id in zip(items(depth=None), "zay", strict=True)], domain=MODEL)
    assert (split.ids, split.domain.classes, split.domain.has_depth) == (("z", "a", "y"), MODEL.classes, False)


def test_a_list_of_examples_and_a_split_are_data_too(tmp_path):
    expected = own(tmp_path)
    split = open_split(tmp_path)
    assert open_split(split) is split
    assert_holds(open_split(list(split)), expected)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "no examples"),
        (iter(items()), "list_iterator"),
        ([(1, 2)], "Example 0: It is a tuple"),
        (items(id="x"), "Examples 0 and 1 both have the id 'x'"),
        ([{"image": truth(0).image, "label": truth(0).labels}], "'label', but not 'labels'"),
        (items(labels=np.zeros((2, 2))), r"\(2, 2\).*\(6, 10\)"),
        (items(labels=np.full(SIZE, 1 / 255)), "holds 0.0039"),
        (items(labels=np.full(SIZE, 4)), "value 4.*0 to 3"),
        (items(labels=np.resize([0, 255], SIZE)), "black and white.*// 255"),
        ([*items(labels=np.zeros(SIZE)) * 13, items(labels=np.resize([0, 255.0], SIZE))[0]], "black and white"),
        (items(depth=np.full(SIZE, 2500)), "millimetres.*divide it by 1000"),
        (items(depth=np.full(SIZE, 0.3)), "inverse depth.*in each example"),
        (items(image=np.full(SIZE, 1000, np.uint16)), "the key `bits`"),
    ],
)
def test_doubtful_examples_are_refused(data, message):
    with pytest.raises(SegdepthError, match=message):
        open_split(data, domain=MODEL)


def test_each_refusal_has_a_way_through():
    grey, labels = np.full(SIZE, 1000, np.uint16), np.resize([0, -1], SIZE)
    example = open_split(items(image=grey, bits=10, labels=labels, depth=np.full(SIZE, 0.3), depth_range=[0, 1]))[0]
    assert example.image.unique().tolist() == [250] and example.labels.tolist() == labels.tolist()
