import threading

import pytest
import torch

from segdepth.core.example import Example
from segdepth.data.loader import batches, read_ahead


def test_items_come_in_order_and_an_error_comes_in_its_turn():
    items = read_ahead(lambda number: 12 // (5 - number), range(9))
    assert [next(items) for _ in range(5)] == [2, 3, 4, 6, 12]
    with pytest.raises(ZeroDivisionError):
        next(items)


@pytest.mark.parametrize(("size", "most"), [(10, 5), (2**27, 2)])
def test_the_next_item_is_read_meanwhile_and_fewer_are_if_they_are_large(size, most):
    read, second = [], threading.Event()

    def load(key):
        read.append(key)
        if key == 1:
            second.set()
        return torch.empty(size, dtype=torch.uint8, device="meta")

    items = read_ahead(load, range(1000))
    next(items)
    assert second.wait(60)
    items.close()
    assert len(read) <= most


@pytest.mark.parametrize(("device", "expected"), [("cpu", [1] * 14), ("cuda", [8, 2, 1, 1, 1, 1])])
def test_consecutive_images_of_one_size_share_a_batch(device, expected):
    sizes = [(48, 64)] * 10 + [(64, 48), (48, 64), (3000, 4000), (3000, 4000)]
    examples = [Example(str(index), torch.empty(*size, 3, device="meta")) for index, size in enumerate(sizes)]
    found = list(batches(examples, torch.device(device)))
    assert [len(batch.images) for batch in found] == expected
    assert [example.id for batch in found for example in batch.examples] == [example.id for example in examples]
