"""Kills commands at seeded random moments, runs them again, and compares every file with an unbroken run's.

    python benchmarks/kills.py 20
    python benchmarks/kills.py 8 --mishap full --commands predict export

Half the moments are drawn from a command's processor time, and half from its changes to files. The data is generated,
and `fetch` downloads from a server on the loopback address.
"""

import argparse
import hashlib
import json
import os
import random
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, HTTPServer
from io import StringIO
from pathlib import Path
from typing import get_args
from unittest.mock import patch
from zipfile import ZipFile

import torch
from mishaps import Ending, Kind, Mishap, run
from transformers import SegformerConfig, SegformerModel

from segdepth.cli.app import main as segdepth
from segdepth.core.devices import seeded
from segdepth.data.fetch import DOWNLOADS, Download
from segdepth.data.streets import write_streets
from segdepth.models.hub import quiet

_DOWNLOAD = random.Random(0).randbytes(10_000_019) * 4
_ROOMS = (0, 100, 5000)  # bytes: with the last, the small files still fit, and a large one is cut
# They hold times, or the order of the work, so only their presence is compared.
_UNREPEATABLE = (".segdepth", "report.html", "tables/*", "figures/*", "time.json")
# Work this small would otherwise end before its first save.
_HASTE = {
    "segdepth.training.checkpoint.State.is_due": lambda state: state.step % 2 == 0,
    "segdepth.evaluation.loop._SECONDS_BETWEEN_SAVES": 0,
}


@dataclass
class Trial:
    """A command, and the folder that holds its output, its cache and its temporary files."""

    arguments: list[object]
    place: Path

    def __post_init__(self) -> None:
        self.clear()
        _run_here(self.arguments)  # so that the forks import nothing
        self.clear()
        self.unbroken, self.files = run(self.arguments), self._files()
        assert self.unbroken.code == 0, self.unbroken.output

    def clear(self) -> None:
        shutil.rmtree(self.place, ignore_errors=True)
        (self.place / "temporary").mkdir(parents=True)

    def mishaps(self, kind: Kind, seed: int) -> Iterator[Mishap]:
        chance, whole = random.Random(seed), self.unbroken
        while True:
            yield Mishap(kind, change=chance.randint(1, whole.changes), room=chance.choice(_ROOMS))
            if kind != "full":
                yield Mishap(kind, seconds=chance.uniform(0.02, 1) * whole.seconds)

    def suffer(self, mishap: Mishap) -> Ending:
        self.clear()
        return run(self.arguments, mishap)

    def rerun(self, *options: str) -> list[str]:
        """Run the command once more, and return how its files differ from an unbroken run's."""
        if (ending := run([*self.arguments, *options])).code:
            return [f"the rerun failed: {ending.output[-500:]}"]
        found, expected = self._files(), self.files
        faults = {"stays behind": found.keys() - expected.keys(), "is missing": expected.keys() - found.keys()}
        faults["differs"] = {name for name in found.keys() & expected.keys() if found[name] != expected[name]}
        return [f"{name} {fault}" for fault, names in faults.items() for name in sorted(names)]

    def _files(self) -> dict[str, object]:
        files = (file for file in self.place.rglob("*") if file.is_file())
        return {str(file.relative_to(self.place)): _content(file) for file in files}


def _content(file: Path) -> object:
    if any(map(file.match, _UNREPEATABLE)):
        return None
    if file.suffix == ".json":
        return {key: value for key, value in json.loads(file.read_bytes()).items() if key not in ("time", "seconds")}
    if file.name == "images.npz":  # its seal covers the time in scores.json
        with ZipFile(file) as arrays:
            return {name: arrays.read(name) for name in arrays.namelist() if name != "seal.npy"}
    return hashlib.sha256(file.read_bytes()).hexdigest()


def message_faults(ending: Ending, mishap: Mishap) -> list[str]:
    """Return what is wrong with the output: a full disk must end in one message with a remedy, Ctrl-C in none."""
    errors = [line for line in ending.output.splitlines() if line.startswith("Error: ")]
    is_clear = len(errors) == 1 and "File too large. " in errors[0]
    if "Traceback" in ending.output or not (is_clear if mishap.kind == "full" else not errors):
        return [f"it said: {ending.output[-500:]}"]
    return []


class Bench:
    """Tiny data and models, and each command that writes."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.place, self.out = folder, folder / "trial", folder / "trial" / "out"
        self.data, self.encoder = folder / "streets", folder / "encoder"
        write_streets(self.data, train=8, test=3, size=(32, 64))
        sizes = {"hidden_sizes": [8] * 4, "depths": [1] * 4, "num_attention_heads": [1] * 4, "decoder_hidden_size": 8}
        with seeded(0), quiet():
            SegformerModel(SegformerConfig(**sizes)).save_pretrained(self.encoder)
        self.recipe = [f"encoder={self.encoder}", "pretrained=true", "epochs=2", "input.size=[32,64]"]
        self.recipe += ["augment.crop=[32,64]", "holdout.validation=1", "validate_every=1", "keep=best"]
        self.model = self.made("model", *self._train("holdout.calibration=2"))

    def trial(self, name: str) -> Trial:
        out = self.out / "model.onnx" if name == "export" else self.out
        return Trial([*self.command(name), "--out", out], self.place)

    def command(self, name: str) -> list[object]:
        """Return a command's arguments, without its --out."""
        data, images = ["--data", self.data], self.data / "image" / "test"
        if name == "score":
            return ["score", self.made("arrays", "predict", images, "--model", self.model, "--arrays"), *data]
        if name == "compare":
            evaluate = self.command("evaluate")
            return ["compare", self.made("clear", *evaluate), self.made("blind", *evaluate, "--no-images")]
        plan = ["models=[joint]", "data.generate=[5,2]", "data.height=32", "rain.simulated=[]", "methods.heads=0"]
        plan += ["methods.mc_dropout=[]", "methods.members=2", "methods.curve=[]"]
        return {
            "train": self._train("members=2", "epochs=3"),
            "cache": self._train("frozen=true", "augment.views=6", "epochs=1"),
            "study": ["study", "demo", *_sets(*plan, *(f"training.{change}" for change in self.recipe))],
            "fetch": ["data", "fetch", "nyuv2"],
            "check": ["data", "check", self.data],
            "predict": ["predict", images, "--model", self.model, "--arrays"],
            "evaluate": ["evaluate", self.model, *data],
            "calibrate": ["calibrate", self.model, *data],
            "distill": ["distill", self.model, *data],
            "export": ["export", self.model, "--size", "32x64"],
        }[name]

    def _train(self, *changes: str) -> list[object]:
        return ["train", "tiny", "--data", self.data, *_sets(*self.recipe, *changes)]

    def made(self, name: str, *arguments: object) -> Path:
        """Return the output folder `name` of a command, which runs only the first time."""
        if not (self.folder / name).exists():
            _run_here([*arguments, "--out", self.folder / name])
        return self.folder / name


def _sets(*changes: str) -> list[str]:
    return [f"--set={change}" for change in changes]


def _run_here(arguments: list[object]) -> None:
    with redirect_stdout(said := StringIO()), redirect_stderr(said):
        try:
            segdepth([str(each) for each in arguments])
        except SystemExit as stop:
            assert not stop.code, said.getvalue()


class _Download(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        with suppress(ConnectionError):
            self.send_response(206 if start else 200)
            self.end_headers()
            self.wfile.write(_DOWNLOAD[start:])

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def open_bench() -> Iterator[Bench]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = stack.enter_context(HTTPServer(("127.0.0.1", 0), _Download))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        stack.callback(server.shutdown)
        url = f"http://127.0.0.1:{server.server_port}/frames.mat"
        download = Download(url, len(_DOWNLOAD), hashlib.sha256(_DOWNLOAD).hexdigest())
        stack.enter_context(patch.dict(DOWNLOADS, nyuv2=download))
        stack.enter_context(patch.dict(os.environ, no_proxy="127.0.0.1", SEGDEPTH_CACHE=str(folder / "trial/cache")))
        for name, value in _HASTE.items():
            stack.enter_context(patch(name, value))
        (folder / "trial" / "temporary").mkdir(parents=True)
        stack.enter_context(patch("tempfile.tempdir", str(folder / "trial" / "temporary")))
        yield Bench(folder)


def faults_after(trial: Trial, kind: Kind, count: int, seed: int = 0) -> list[str]:
    """Return the faults found after `count` mishaps. One that came too late to end the command is drawn again."""
    faults, mishaps = [], trial.mishaps(kind, seed)
    while count:
        ending = trial.suffer(mishap := next(mishaps))
        found = [*(message_faults(ending, mishap) if ending.code else ()), *trial.rerun()]
        faults += [f"{mishap}: {fault}" for fault in found]
        count -= bool(ending.code)
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("count", type=int)
    parser.add_argument("--commands", nargs="+", default=["train", "cache", "study", "fetch"])
    parser.add_argument("--mishap", nargs="+", choices=get_args(Kind), default=["kill"])
    parser.add_argument("--seed", type=int, default=0)
    options, failed = parser.parse_args(), False
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    with open_bench() as bench:
        for name in options.commands:
            trial = bench.trial(name)
            size = f"{trial.unbroken.seconds:.1f} s, {trial.unbroken.changes} changes, {len(trial.files)} files"
            for kind in options.mishap:
                faults = faults_after(trial, kind, options.count, options.seed)
                print(
                    f"{name} ({size}), {options.count} × {kind}: {len(faults)} faults", *faults, sep="\n  ", flush=True
                )
                failed |= bool(faults)
    sys.exit(failed)


if __name__ == "__main__":
    main()
