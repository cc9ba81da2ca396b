"""What every layout promises."""

import pickle

import pytest
import torch
from data import builders
from data.builders import assert_holds
from torch.utils.data import DataLoader

from segdepth.core.errors import SegdepthError
from segdepth.data.check import full_check, open_split
from segdepth.data.description import JoinKeys
from segdepth.data.layouts import LAYOUTS, open_dataset

READERS = {
    builders.own: None,
    builders.own_palette_and_pfm: None,
    builders.own_colour_and_tiff: None,
    builders.own_mapped_list_and_npy: None,
    builders.cityscapes: None,
    builders.foggy_cityscapes: "val-fog-0.01",
    builders.rain_cityscapes: "val-rain-2",
    builders.nyu_mat: None,
    builders.nyu_vainf: None,
    builders.nyu_mtan: None,
}


@pytest.fixture(params=READERS, ids=lambda build: build.__name__)
def built(request, tmp_path):
    root = tmp_path / "Mes données [v2] (copy) {id}"
    return root, READERS[request.param], request.param(root)


def test_examples_hold_the_truth_in_natural_order(built):
    root, name, examples = built
    assert_holds(open_dataset(root).split(name), examples)


def test_tensors_have_the_documented_types(built):
    root, name, _ = built
    split = open_dataset(root).split(name)
    example = split[-1]
    assert (example.image.dtype, example.labels.dtype, example.depth.dtype) == (torch.uint8, torch.int16, torch.float32)
    assert all(values.is_contiguous() for values in (example.image, example.labels, example.depth))
    assert example.labels.max() < len(split.domain.classes) == len(split.domain.colours)
    assert split.domain.depth_range is not None
    assert len(set(split.ids)) == len(split.image_names) == len(split)


def test_a_subset_survives_pickling(built):
    root, name, examples = built
    split = open_dataset(root).split(name)
    subset = pickle.loads(pickle.dumps(split.subset([1, 0])))
    assert_holds(subset, dict(list(examples.items())[1::-1]))
    assert subset.image_names == split.image_names[1::-1]
    assert (subset.name, subset.domain, split[1:].ids) == (split.name, split.domain, split.ids[1:])


def test_system_files_are_passed_over(built, caplog):
    root, name, examples = built
    for path in list(root.rglob("*")):
        if path.is_file():
            (path.parent / "__MACOSX").mkdir(exist_ok=True)
            for litter in (".DS_Store", "Thumbs.db", f"._{path.name}", f"__MACOSX/{path.name}"):
                (path.parent / litter).write_bytes(b"\0\5\x16\7")
    assert_holds(open_dataset(root).split(name), examples)
    assert "left out" not in caplog.text


def test_clean_files_pass_both_checks_and_stay_untouched(built):
    root, name, examples = built
    before = {path: path.stat().st_mtime_ns for path in root.rglob("*")}
    dataset = open_dataset(root)
    open_split(dataset, name)
    findings = full_check(dataset, dataset.splits)
    assert findings.problems == []
    assert findings.summaries[name or dataset.default_split].frames == len(examples)
    assert {path: path.stat().st_mtime_ns for path in root.rglob("*")} == before


@pytest.mark.parametrize("role", ["image", "labels", "depth"])
@pytest.mark.parametrize("harm", ["cut short", "removed"])
def test_a_harmed_file_is_named(built, role, harm):
    root, name, _ = built
    split = open_dataset(root).split(name)
    path = getattr(next(split.frames()), role).path
    if harm == "removed":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(SegdepthError) as error:
        split[0]
    assert str(path) in str(error.value)


def test_an_unknown_split_lists_the_others(built):
    dataset = open_dataset(built[0])
    with pytest.raises(SegdepthError, match=f"'tset'. It has: {', '.join(dataset.splits)}"):
        dataset.split("tset")


def test_every_layout_with_labels_and_depth_is_in_this_suite(tmp_path):
    for build in READERS:
        build(tmp_path / build.__name__)
    complete = [layout for layout in LAYOUTS if not issubclass(layout.options, JoinKeys)]
    assert all(any(map(layout.recognises, tmp_path.iterdir())) for layout in complete)


def test_a_worker_can_read_the_file_that_its_parent_has_read(tmp_path):
    examples = builders.nyu_mat(tmp_path)
    split = open_dataset(tmp_path).split()
    assert_holds(split, examples)
    images = [example.image.tolist() for example in DataLoader(split, batch_size=None, num_workers=1)]
    assert images == [example.image.tolist() for example in examples.values()]


def test_hashes_tell_frames_apart_and_survive_a_move(built):
    root, name, _ = built
    split = open_split(root, name)
    images, truth = split.content_hashes(), split.truth_hashes()
    moved = open_split(root.rename(root.with_name("moved")), name)
    assert len(set(images)) == len(split)
    assert (moved.content_hashes(), moved.truth_hashes()) == (images, truth)
