import shutil
import sys

import h5py
import numpy as np
import pytest
import torch
from data.builders import assert_holds, describe, nyu_mat, nyu_mtan, nyu_vainf, save, write_mat
from PIL import Image
from scipy.io import loadmat

from segdepth import Scorer
from segdepth.core.errors import SegdepthError
from segdepth.core.example import VOID
from segdepth.data.layouts import open_dataset

MAT = "nyu_depth_v2_labeled.mat"


@pytest.fixture(scope="module")
def every_id(tmp_path_factory):
    """A file of 1,449 frames, each one row with every raw id."""
    root = tmp_path_factory.mktemp("official")
    labels = np.broadcast_to(np.arange(895), (1449, 1, 895))
    write_mat(root, np.zeros((1449, 1, 895, 3), np.uint8), labels, np.ones(labels.shape))
    return root


def read_labels(every_id, tmp_path, classes):
    split = open_dataset(describe(tmp_path, layout="nyuv2", root=str(every_id), classes=classes)).split()
    return split.domain.classes, split[0].labels[0].numpy()


def test_the_split_and_the_classes_have_their_published_sums(every_id, tmp_path):
    dataset = open_dataset(every_id)
    found = [(len(split), sum(map(int, split.ids))) for split in map(dataset.split, dataset.splits)]
    assert found == [(795, 551_687), (654, 498_838)]
    assert (read_labels(every_id, tmp_path, 40)[1] + 1).sum() == 34_765


def test_the_tables_equal_the_published_files(every_id, tmp_path, nyuv2):
    test = loadmat(nyuv2 / "meta/splits.mat")["testNdxs"][:, 0]
    assert open_dataset(every_id).split().ids == tuple(f"{number:05d}" for number in test)
    forty = loadmat(nyuv2 / "meta/classMapping40.mat", simplify_cells=True)
    thirteen = loadmat(nyuv2 / "meta/class13Mapping.mat", simplify_cells=True)["classMapping13"]
    for count, names, table in [
        (40, forty["className"], forty["mapClass"]),
        (13, thirteen["classNames"], thirteen["labels13"][forty["mapClass"] - 1]),
    ]:
        classes, labels = read_labels(every_id, tmp_path, count)
        assert classes == tuple(names)
        assert labels.tolist() == [VOID, *(table - 1)]


def scores(split):
    scorer, random = Scorer(classes=40, depth_range=split.domain.depth_range, void=VOID), torch.Generator()
    for example in split:
        # The answer depends on the image, so that a turned or recoloured one would change the scores.
        pixels = example.image.permute(2, 0, 1)[None, :, ::8, ::8] / 255
        logits = torch.einsum("kc,bchw->bkhw", torch.randn(40, 3, generator=random), pixels)
        truths = {"labels": example.labels[None, ::8, ::8], "true_depth": example.depth[None, ::8, ::8]}
        scorer.update(logits=logits, depth=1 + 3 * pixels[:, 0], depth_var=pixels[:, 1] + 0.1, **truths)
    return scorer.compute()


def test_the_mat_file_and_the_folders_give_the_same_scores(tmp_path, nyuv2):
    def frames(folder):
        return np.array([Image.open(next(nyuv2.glob(f"{folder}/*/{number:05d}.*"))) for number in (1, 2, 3)])

    classes = loadmat(nyuv2 / "meta/classMapping40.mat")["mapClass"][0].tolist()
    raw_ids = np.array([0, *(classes.index(label) + 1 for label in range(1, 41))])
    write_mat(tmp_path, frames("image"), raw_ids[frames("seg40")], frames("depth") / 1000)
    from_mat, from_folders = open_dataset(tmp_path).split(), open_dataset(nyuv2).split()[:2]
    assert (from_mat.ids, from_mat.image_names) == (from_folders.ids, from_folders.image_names)
    assert from_mat.domain == from_folders.domain
    assert scores(from_mat) == scores(from_folders)


@pytest.mark.parametrize("build", [nyu_mat, nyu_vainf])
def test_13_classes(tmp_path, build):
    examples = build(tmp_path, classes=13)
    split = open_dataset(describe(tmp_path, layout="NYUv2", classes=13)).split()
    assert_holds(split, examples)
    assert (split.domain.name, split.domain.classes[11]) == ("NYUv2 (13 classes)", "wall")


@pytest.mark.parametrize(("absent", "classes"), [("seg13", 13), ("seg40", None)])
def test_13_classes_from_either_of_the_toolkits_folders(tmp_path, absent, classes):
    examples = nyu_vainf(tmp_path, classes=13)
    shutil.rmtree(tmp_path / absent)
    assert_holds(open_dataset(describe(tmp_path, layout="nyuv2", classes=classes)).split(), examples)


def test_raw_depth_keeps_its_holes(tmp_path):
    examples = nyu_mat(tmp_path)
    for example in examples.values():
        example.depth[example.depth >= 5] = 0
    assert_holds(open_dataset(describe(tmp_path, layout="nyuv2", depth="raw")).split(), examples)


def test_the_file_itself_can_be_named(tmp_path):
    examples = nyu_mat(tmp_path)
    assert_holds(open_dataset((tmp_path / MAT).rename(tmp_path / "labelled.mat")).split(), examples)


@pytest.mark.parametrize(
    ("build", "options"), [(nyu_vainf, {"depth": "raw"}), (nyu_mtan, {"depth": "raw"}), (nyu_mtan, {"classes": 40})]
)
def test_what_a_copy_lacks_is_refused(tmp_path, build, options):
    build(tmp_path)
    with pytest.raises(SegdepthError, match=r"official \.mat file"):
        open_dataset(describe(tmp_path, layout="nyuv2", **options))


def test_a_copy_that_counts_from_one_is_noticed(tmp_path):
    examples = nyu_vainf(tmp_path)
    save(tmp_path / "seg40/test/00001.png", (examples["00001"].labels + 1).astype(np.uint8))
    with pytest.raises(SegdepthError, match=r"value 40.*first_label = 1"):
        open_dataset(tmp_path).split()[0]


def test_mtan_images_of_another_range_are_refused(tmp_path):
    save(tmp_path / "val/image/0.npy", nyu_mtan(tmp_path)["0"].image / 127.5 - 1)
    with pytest.raises(SegdepthError, match=r"0\.npy .*not RGB from 0 to 1"):
        open_dataset(tmp_path).split()[0]


def test_another_mat_file_is_refused(tmp_path):
    nyu_mat(tmp_path)
    with h5py.File(tmp_path / MAT, "r+") as file:
        del file["labels"]
    with pytest.raises(SegdepthError, match="does not hold the labelled frames"):
        open_dataset(tmp_path)


def test_without_h5py_the_remedy_is_named(tmp_path, monkeypatch):
    nyu_mat(tmp_path)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(SegdepthError, match="pip install h5py"):
        open_dataset(tmp_path)
