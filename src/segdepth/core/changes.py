"""`--set key=value`, applied to the content of a TOML file."""

import json
import tomllib
from collections.abc import Container, Iterator, Mapping
from typing import Any

from segdepth.core.errors import SegdepthError


def apply_change(content: dict[str, Any], change: str, texts: Container[str] = ()) -> None:
    """The key has dots for tables, and the value is TOML. Keys in `texts` take a value such as 2024 as a name."""
    key, equals, text = (part.strip() for part in change.partition("="))
    if not equals or not key:
        raise SegdepthError(f"--set {change} must have the form key=value, with a dot between a table and its key.")
    *tables, last = key.split(".")
    for table in tables:
        content = content.setdefault(table, {})
        if not isinstance(content, dict):
            raise SegdepthError(f"--set {change}: {table} is a single value, not a table with keys.")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        # A shell eats quotes, so words may come bare, also in a list.
        words = [word.strip() for word in text[1:-1].split(",")]
        value = words if text.startswith("[") and text.endswith("]") else text
    content[last] = text if key in texts and not isinstance(value, str) else value


def as_changes(table: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """The changes that set every key of a nested table."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from as_changes(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}={json.dumps(value, ensure_ascii=False, default=str)}"
