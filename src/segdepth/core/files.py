"""Writing files whole or not at all, and reading the text formats."""

import json
import os
import tomllib
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from segdepth.core.errors import NewerFormatError, SegdepthError

PARTIAL_PREFIX = ".partial-"


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a temporary path with the same ending, and moves it to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex[:12]}{path.suffix}")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as temporary:
        # The text may quote a file name that is not UTF-8.
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace", newline="\n")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=1, allow_nan=False) + "\n")


def read_text(path: Path) -> str:
    """UTF-8 with or without a byte order mark, and with any line endings."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    except OSError as error:
        raise SegdepthError(f"Cannot read {path}: {error.strerror}.") from error
    if "\0" in text:
        raise SegdepthError(f"{path} is not UTF-8 text. Save it with the encoding UTF-8.")
    return text


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        hint = " Write a path with / or in 'single quotes'." if "\\" in text else ""
        raise SegdepthError(f"{path} is not valid TOML: {error}.{hint}") from error


def read_json(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SegdepthError(f"{path} is not valid JSON: {error}. Restore it or write it again.") from error
    if not isinstance(content, dict):
        raise SegdepthError(f"{path} must hold a JSON object, not a {type(content).__name__}.")
    return content


def check_format(found: object, newest: int, source: object) -> None:
    """Refuses a format number that this release cannot read."""
    if not isinstance(found, int) or isinstance(found, bool) or found < 1:
        raise SegdepthError(f"{source} has the format {found!r}, which is no format number. Expected {newest}.")
    if found > newest:
        raise NewerFormatError(
            f"{source} has format {found}, and this segdepth reads up to {newest}. Upgrade segdepth."
        )
