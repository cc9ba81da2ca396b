"""The speed benchmark at tiny sizes: that it runs and writes its table, and never how fast."""

import json
import subprocess
import sys
from pathlib import Path


def test_the_benchmark_compares_equal_answers_and_writes_its_rows(tmp_path):
    out, parts = tmp_path / "bench.json", ["passes", "members", "dropout", "scores", "start"]
    command = [sys.executable, "-m", "benchmarks.speed", "--small", "--rounds", "1", "--out", out, "--only", *parts]
    printed = subprocess.run(command, cwd=Path(__file__).parents[1], check=True, capture_output=True, text=True).stdout
    rows = json.loads(out.read_text())["rows"]
    assert len(rows) == 7
    assert all(row["work"] in printed and row["median"] > 0 for row in rows)
    differences = [row["details"]["difference"] for row in rows if "difference" in row["details"]]
    assert len(differences) == 3
    assert 0 < max(differences) < 1e-4
