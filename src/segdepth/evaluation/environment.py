"""The software and the hardware that a result was made with."""

import os
import platform
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

_PACKAGES = ("segdepth", "torch", "transformers", "numpy", "pillow")


def describe_environment() -> dict[str, Any]:
    """As JSON. It names neither the host nor the user, since reports are passed on."""
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    hardware = {
        "system": f"{platform.system()} {platform.machine()}",
        "processor": _processor(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
    }
    # Asking for a GPU's name would wake one that the work did not use.
    if torch.cuda.is_initialized():
        used = [index for index in range(torch.cuda.device_count()) if torch.cuda.max_memory_allocated(index)]
        hardware["gpu"] = ", ".join(map(torch.cuda.get_device_name, used))
        versions["cuda"] = str(torch.version.cuda)
    return {"versions": versions, "hardware": hardware}


def _processor() -> str:
    with suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(errors="replace"), re.MULTILINE):
            return found[1]
    return platform.processor() or platform.machine()
