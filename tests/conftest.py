import os
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from hypothesis import settings as hypothesis_settings

from segdepth.cli.app import main

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
hypothesis_settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SEGDEPTH_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("OMP_NUM_THREADS", "1")
        # Many tests expect equal bits, or the feature cache. Those that are about a GPU name it.
        patch.setenv("SEGDEPTH_DEVICE", os.environ.get("SEGDEPTH_DEVICE", "cpu"))
        yield


@pytest.fixture(scope="session")
def nyuv2():
    """The real NYUv2 frames, as a folder with a dataset.toml."""
    if not os.environ.get("SEGDEPTH_NYUV2"):
        pytest.skip("SEGDEPTH_NYUV2 does not name a copy of NYUv2")
    return Path(os.environ["SEGDEPTH_NYUV2"])


@pytest.fixture(scope="session")
def real_data():
    """A folder of real datasets, such as camvid/, hololens/ and exports/."""
    if not os.environ.get("SEGDEPTH_DATA"):
        pytest.skip("SEGDEPTH_DATA does not name a folder of real datasets")
    return Path(os.environ["SEGDEPTH_DATA"])


@dataclass
class Finished:
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Run the command line in this process."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        return Finished(stopped.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def mit(tmp_path_factory):
    """The folder of a very small MiT classifier, as transformers saves one."""
    import tiny

    folder = tmp_path_factory.mktemp("mit")
    tiny.checkpoint(folder)
    return folder


@pytest.fixture(scope="session")
def streets(tmp_path_factory):
    """A small generated dataset. Tests must not change it."""
    from segdepth.data.streets import write_streets

    folder = tmp_path_factory.mktemp("streets")
    write_streets(folder, train=12, test=4, size=(48, 96))
    return folder


@pytest.fixture(scope="session")
def quick(mit):
    """Changes that make the recipe `tiny` take a second."""
    return [f"encoder={mit}", "epochs=2", "batch_size=4", "input.size=[32,64]", "augment.crop=[32,64]"]


@pytest.fixture(scope="session")
def settings(mit):
    """The same for `segdepth.train`, with one epoch."""
    return {"encoder": mit, "epochs": 1, "input": {"size": (32, 64)}, "augment.crop": [32, 64]}


@pytest.fixture(scope="session")
def trained(streets, quick, tmp_path_factory):
    """A model folder with two members. Tests must not change it."""
    from segdepth.training.recipe import read_recipe
    from segdepth.training.train import train

    folder = tmp_path_factory.mktemp("models") / "pair"
    changes = ["members=2", "epochs=6", "optimizer.learning_rate=5e-3", "holdout.calibration=2", "calibrate=true"]
    train(read_recipe("tiny", [*quick, *changes]), streets, folder)
    return folder
