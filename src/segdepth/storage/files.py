"""Atomic writes, and the text formats: JSON, TOML and CSV."""

import csv
import errno
import hashlib
import io
import json
import math
import os
import re
import tomllib
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from segdepth.core.errors import NewerFormatError, SegdepthError

CSV_FORMAT = 1
PARTIAL_PREFIX = ".partial-"
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_REMEDIES = {
    **dict.fromkeys(DISK_FULL, "Make room on that disk and run the same command again, or choose another place."),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "Get permission for that place, or choose another."),
}


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the same extension, and move it to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{_partial_stem(path)}{uuid.uuid4().hex[:12]}{path.suffix}")
    try:
        with writing(path, temporary):
            yield temporary
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            temporary.replace(path)
    finally:
        with suppress(OSError):  # it would hide the first error
            temporary.unlink()


@contextmanager
def writing(path: Path, temporary: Path | None = None) -> Iterator[None]:
    """Name `path` in an OSError that names only its temporary file, or no file, as with a full disk."""
    try:
        yield
    except OSError as error:
        if error.errno is None or (error.filename and str(error.filename) != str(temporary)):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error


def explain(error: OSError) -> str:
    """Return a message with the file, what went wrong, and the remedy if there is one."""
    if error.errno is None:
        return str(error)
    place = f"{error.filename}: " if error.filename else ""
    return f"{place}{error.strerror}. {_REMEDIES.get(error.errno, '')}".rstrip()


def remove_partial(path: Path) -> None:
    """Remove the temporary files that killed writers of `path` left. This lists the whole folder, which is slow."""
    for leftover in path.parent.glob(f"{_partial_stem(path)}*"):
        leftover.unlink(missing_ok=True)


def _partial_stem(path: Path) -> str:
    # A hash, since the name itself may already be as long as the file system allows.
    return f"{PARTIAL_PREFIX}{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:8]}-"


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically."""
    remove_partial(path)
    with atomic(path) as temporary:
        # The text may quote a file name that is not UTF-8.
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace", newline="\n")


def write_json(path: Path, content: Any) -> None:
    """Write strict JSON, which has no NaN, atomically."""
    write_text(path, json.dumps(content, indent=1, allow_nan=False) + "\n")


def read_text(path: Path) -> str:
    """Read UTF-8 text, with or without a byte order mark and with any line endings."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = None
    except OSError as error:
        raise SegdepthError(f"Cannot read {path}: {error.strerror}.") from error
    if text is None or "\0" in text:  # NUL characters come from UTF-16
        raise SegdepthError(f"{path} is not UTF-8 text. Save it with the encoding UTF-8.")
    return text


def read_toml(path: Path) -> dict[str, Any]:
    """Read a TOML file. The error for an invalid one quotes the line."""
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:  # a plain ValueError for a number of thousands of digits
        hint = " Write a path with / or in 'single quotes'." if "\\" in text else ""
        raise SegdepthError(f"{path} is not valid TOML: {error}.{_quoted_line(text, error)}{hint}") from error


def _quoted_line(text: str, error: Exception) -> str:
    """Quote the line that `error` names, with invisible characters such as a no-break space made visible."""
    number = re.search(r"at line (\d+)", str(error))
    lines = text.split("\n")
    return f" That line is {lines[int(number[1]) - 1]!r:.120}." if number else ""


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that holds a JSON object."""
    text = read_text(path)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SegdepthError(f"{path} is not valid JSON: {error}. Restore it or write it again.") from error
    if not isinstance(content, dict):
        raise SegdepthError(f"{path} must hold a JSON object, not a {type(content).__name__}.")
    return content


def read_versioned_json(path: Path, newest: int) -> dict[str, Any]:
    """Read one of our own JSON files, and refuse it if its `format` is above `newest`."""
    content = read_json(path)
    check_format(content.get("format"), newest, path)
    return content


def check_format(found: object, newest: int, source: object) -> None:
    """Refuse a format number that this release cannot read."""
    if not isinstance(found, int) or isinstance(found, bool) or found < 1:
        raise SegdepthError(f"{source} has the format {found!r}, which is no format number. Expected {newest}.")
    if found > newest:
        raise NewerFormatError(
            f"{source} has format {found}, and this segdepth reads up to {newest}. Upgrade segdepth."
        )


def write_csv(path: Path, header: Sequence[str], lines: Iterable[Sequence[object]]) -> None:
    """Write a CSV file atomically, one line at a time."""
    remove_partial(path)
    with atomic(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        _write_lines(file, header, lines)


def csv_text(header: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    """Return a CSV file's text."""
    text = io.StringIO()
    _write_lines(text, header, lines)
    return text.getvalue()


def _write_lines(file: TextIO, header: Sequence[str], lines: Iterable[Sequence[object]]) -> None:
    """Write CSV. Each line also gets the format number. None and NaN are left empty."""
    writer = csv.writer(file)
    writer.writerow([*map(_cell, header), "format"])
    writer.writerows([*map(_cell, line), CSV_FORMAT] for line in lines)


def _cell(value: object) -> object:
    """Prepare a value for CSV: NaN becomes empty, and text that looks like a formula is escaped."""
    if not isinstance(value, str):
        return None if isinstance(value, float) and math.isnan(value) else value
    text = value.encode(errors="backslashreplace").decode()  # a file name need not be valid Unicode
    # A spreadsheet would run these as formulas.
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r")) else text
