"""The exception for bad input, and the wording of remedies for Python and for the command line."""

import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager

_command_line = False  # one value for the process, since errors are also raised in loader threads


class SegdepthError(ValueError):
    """Bad input. The message names the file or setting, the value and the remedy."""


class NewerFormatError(SegdepthError):
    """A file is intact, but was written by a later release."""


def first_line(error: Exception) -> str:
    """Return the first line of a library's error, short enough to quote in a message."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")[:200]


@contextmanager
def command_line_wording(enabled: bool = True) -> Iterator[None]:
    """Make `argument`, `setting` and `command` name flags instead of Python's arguments."""
    global _command_line
    earlier, _command_line = _command_line, enabled
    try:
        yield
    finally:
        _command_line = earlier


def on_command_line() -> bool:
    """Return whether messages are worded for the command line."""
    return _command_line


def argument(name: str, value: object = None) -> str:
    """Name an argument as the caller would type it: `split="val"` in Python, `--split val` on the command line."""
    if not _command_line:
        shown = value if isinstance(value, int | float | tuple) else json.dumps(str(value), ensure_ascii=False)
        return f"{name}=" if value is None else f"{name}={shown}"
    flag = f"--{name.replace('_', '-')}"
    return flag if value is None or value is True else f"{flag} {shlex.quote(str(value))}"


def setting(key: str, value: object) -> str:
    """Show how to override a key of a recipe: `settings={"epochs": 2}` in Python, `--set epochs=2` otherwise."""
    if not _command_line:
        return f'settings={{"{key}": {value!r}}}'
    return f"--set {shlex.quote(f'{key}={value if isinstance(value, str) else json.dumps(value)}')}"


def command(name: str) -> str:
    """Name an operation that exists in both forms: `segdepth.distill` in Python, `segdepth distill` otherwise."""
    return f"`segdepth{' ' if _command_line else '.'}{name}`"
