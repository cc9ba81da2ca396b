"""A name for the weights that a recipe starts from, which stays the same wherever their folder lies."""

import os
from functools import cache
from pathlib import Path

from segdepth.core.digests import file_digest, json_digest

_ENDINGS = (".json", ".safetensors", ".bin")


def weights_fingerprint(name: str) -> str:
    """For a folder, a digest of its settings and tensors. Any other name, such as one on the hub, stands for itself."""
    if not os.path.isdir(name):  # noqa: PTH112 (any length)
        return name
    found = [*Path(name).glob("[!.]*"), *Path(name).glob("encoder-*/[!.]*")]
    files = [file.resolve() for file in found if file.suffix in _ENDINGS and file.is_file()]
    digests = sorted(_digest(file, file.stat().st_size, file.stat().st_mtime_ns) for file in files)
    return f"a folder with the digest {json_digest(digests)}"


@cache
def _digest(file: Path, size: int, modified: int) -> str:
    """A study asks for every job, again and again. `size` and `modified` tell when to read anew."""
    return file_digest(file)
