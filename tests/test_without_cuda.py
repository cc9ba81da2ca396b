"""On a machine with CUDA, the tests that fork run in a process that cannot see it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.skipif(not torch.cuda.is_available(), reason="without CUDA they run directly")
def test_mishaps():
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("test_mishaps.py")]
    ended = subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout
