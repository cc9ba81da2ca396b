"""Data that would give confident nonsense is refused by every command, and the remedy that is named works."""

import numpy as np
import pytest
import tiny
from evaluation.scenes import read
from PIL import Image

import segdepth

SIZE = (32, 32)
FILES = """
images = "rgb/{split}/{id}.png"
labels = "mask/{split}/{id}.png"
depth = "depth/{split}/{id}.png"
classes = ["background", "crack"]
depth_range = [0.1, 10]
"""
MAPPING = '[mapping]\n0 = "background"\n255 = "crack"\n'
FAULTS = {
    "black and white masks": (FILES + "depth_unit = 0.001\n", "mapping"),
    "a unit ten times too large": (FILES + "depth_unit = 0.01\n" + MAPPING, "depth_unit"),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory, mit):
    """A dataset, a model for it, and saved predictions that never find the crack."""
    root, random = tmp_path_factory.mktemp("cracks"), np.random.default_rng(0)
    (root / "saved").mkdir()
    for index, split in enumerate(["train"] * 12 + ["test"] * 4):
        millimetres = random.uniform(400, 2600, SIZE).astype(np.uint16)
        maps = {
            "rgb": tiny.images(1, *SIZE, seed=index)[0].numpy(),
            "mask": np.where(random.random(SIZE) < 0.1, 255, 0).astype(np.uint8),
            "depth": millimetres,
        }
        for name, values in maps.items():
            (root / name / split).mkdir(parents=True, exist_ok=True)
            Image.fromarray(values).save(root / name / split / f"{index}.png")
        np.savez(root / f"saved/{index}.npz", probs=np.stack([np.ones(SIZE), np.zeros(SIZE)]), depth=millimetres / 1000)
    segdepth.Predictor(tiny.network(mit, classes=2)).save(root / "model")
    return root


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("command", ["train", "evaluate", "score", "calibrate", "study"])
def test_every_command_refuses(cli, root, quick, tmp_path, command, fault):
    description, key = FAULTS[fault]
    (root / "dataset.toml").write_text(description)
    arguments = {
        "train": ["tiny", *(f"--set={change}" for change in quick)],
        "evaluate": [root / "model"],
        "score": [root / "saved"],
        "calibrate": [root / "model", "--split", "test"],
        "study": ["nyuv2-cpu-study"],
    }
    finished = cli(command, *arguments[command], "--data", root, "--out", tmp_path / "out")
    assert finished.code == 1
    assert key in finished.err
    assert not list(tmp_path.glob("out/[!.]*"))


def test_the_mended_description_gives_the_right_scores(cli, root, tmp_path):
    (root / "dataset.toml").write_text(FILES + "depth_unit = 0.001\n" + MAPPING)
    assert cli("score", root / "saved", "--data", root, "--out", tmp_path, "--scores", "miou,rmse").code == 0
    scores = read(tmp_path)
    assert scores["segmentation"]["miou"] == pytest.approx(0.45, abs=0.01)
    assert scores["depth"]["rmse"] == pytest.approx(0, abs=1e-6)
