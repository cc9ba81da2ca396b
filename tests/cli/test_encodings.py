"""Output to a pipe whose encoding is not UTF-8, as on Windows."""

import io
import sys
import tomllib

import pytest
from docs.commands import every_command
from evaluation import scenes

from segdepth.cli.app import main
from segdepth.storage.resources import shipped_plans, shipped_recipes


@pytest.fixture(params=["cp1252", "ascii"])
def piped(request, monkeypatch):
    """Run a command that must succeed, and return the bytes of its standard output."""

    def run(*arguments):
        pipe = io.TextIOWrapper(io.BytesIO(), encoding=request.param)
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as stopped:
            patch.setattr(sys, "stdout", pipe)
            main([str(argument) for argument in arguments])
        assert not stopped.value.code
        pipe.flush()
        return pipe.buffer.getvalue()

    return run


def test_every_help_is_printed(piped):
    for name in every_command():
        assert b"Show this message and exit" in piped(*name.split(), "--help")


def test_no_score_is_lost(piped, tmp_path):
    batch, out = scenes.frames(), tmp_path / "结果"
    data, saved = scenes.write_dataset(tmp_path / "data", batch), scenes.write_predictions(tmp_path / "saved", batch)
    printed = piped("score", saved, "--data", data, "--out", out, "--scores", "delta1", "--no-images")
    assert f"{scenes.read(out)['depth']['delta1']:.4f}".encode() in printed
    assert printed.rstrip().endswith(b"report.html")


def test_show_gives_the_very_file(piped):
    for kind, group in {"recipe": shipped_recipes(), "plan": shipped_plans()}.items():
        for name, file in group.items():
            printed = piped("show", f"{kind}/{name}")
            assert printed == file.read_bytes()
            assert tomllib.loads(printed.decode())
