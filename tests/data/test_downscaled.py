import pickle

import torch
import torch.nn.functional as F

from segdepth.data.check import open_split
from segdepth.data.dataset import DownscaledSplit


def test_truth_is_copied_and_the_frame_is_still_recognised(streets):
    split = open_split(streets)
    whole, small = split[1], DownscaledSplit.of(split, 20)[1:][0]
    for name in ("labels", "depth"):
        nearest = F.interpolate(getattr(whole, name)[None, None].float(), (20, 40), mode="nearest-exact")[0, 0]
        assert torch.equal(getattr(small, name).float(), nearest)
    assert small.image.shape == (20, 40, 3) and small.digest() == whole.digest()
    assert torch.equal(DownscaledSplit.of(split, 49)[1].image, whole.image)


def test_all_splits_share_one_budget(streets):
    splits = [DownscaledSplit.of(open_split(streets), 20, cached_pixels=5 * 20 * 40) for _ in range(2)]
    assert [len(list(split)) for split in splits] == [4, 4] and [len(split.cache) for split in splits] == [4, 1]


def test_examples_stay_in_memory_but_do_not_travel(streets):
    split = DownscaledSplit.of(open_split(streets), 20)
    assert split[2] is split[::2][1]
    sent = pickle.loads(pickle.dumps(split))
    assert not sent.cache and torch.equal(sent[2].image, split[2].image)
