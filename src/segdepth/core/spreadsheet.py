"""CSV files in which text stays text."""

import csv
import io
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from segdepth.core.files import write_text

CSV_FORMAT = 1


def write_csv(path: Path, header: Sequence[str], lines: Iterable[Sequence[object]]) -> None:
    """Each line also gets the format number. None and NaN are left empty."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*map(_cell, header), "format"])
    writer.writerows([*map(_cell, line), CSV_FORMAT] for line in lines)
    write_text(path, text.getvalue())


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return None if isinstance(value, float) and math.isnan(value) else value
    text = value.encode(errors="backslashreplace").decode()  # a file name need not be valid Unicode
    # A spreadsheet would run these as formulas.
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r")) else text
