import os
import shutil

import pytest
from study.stand_ins import HOSTILE, Cluster

from segdepth.report.study import page
from segdepth.report.table import Table
from segdepth.study.folder import open_study
from segdepth.study.run import Selection, run_study


@pytest.fixture(scope="session")
def data(streets, tmp_path_factory):
    folder = shutil.copytree(streets, tmp_path_factory.mktemp("data") / "streets")
    described = (folder / "dataset.toml").read_text()
    (folder / "dataset.toml").write_text(described.replace('"road"', f'"{HOSTILE}"'))
    return folder


@pytest.fixture(scope="session")
def changes(quick):
    plan = ["models=[segmentation, joint]", "methods.mc_dropout=[]", "methods.heads=0", "methods.curve=[2]"]
    return [*plan, "rain.simulated=[]", "fog.every=2", *(f"training.{change}" for change in quick)]


@pytest.fixture(scope="session")
def finished(data, changes, tmp_path_factory):
    study = open_study("demo", data, tmp_path_factory.mktemp("study"), changes, "cpu")
    statuses, _ = run_study(study, Selection(), page.write_study_report)
    assert {status.state for status in statuses.values()} == {"done"}
    return study


@pytest.fixture
def again(finished, data, changes, tmp_path):
    """Opens a copy of the finished study, with further changes."""
    shutil.copytree(finished.out, tmp_path / "out")
    return lambda *more: open_study("demo", data, tmp_path / "out", [*changes, *more], "cpu")


@pytest.fixture
def tables(monkeypatch):
    """Those of the last report, by name. It is computed but not drawn, which would take most of a test's time."""
    found = {}

    def keep(report, *_):
        found.clear()
        found.update({block.name: block for block in report.blocks() if isinstance(block, Table)})

    monkeypatch.setattr(page, "write_report", keep)
    return found


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr(page, "write_study_report", lambda *_: [])


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "cluster" / "bin"), prepend=os.pathsep)
    return Cluster(tmp_path / "cluster")
