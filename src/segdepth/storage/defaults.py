"""The defaults of format 1, which stay what they were whatever the settings classes say today."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, get_args

from pydantic_core import to_jsonable_python

from segdepth.core.config import S, Settings, parse
from segdepth.storage.files import read_toml

DEFAULTS_FILE = Path(__file__).with_name("defaults.toml")


def parse_stored(kind: type[S], content: Mapping[str, Any], source: object) -> S:
    """Validate settings from a file, as `parse` does. In format 1, a missing key has format 1's default."""
    if isinstance(content, Mapping) and content.get("format", 1) == 1:
        content = _with_format_1_defaults(kind, content)
    return parse(kind, content, source)


def format_1_defaults(kind: type[Settings]) -> dict[str, Any]:
    """Return the default of each optional key as JSON, and {} for a nested table. Unlisted keys have the class's."""
    defaults = _current_defaults(kind)
    for base in reversed(kind.__mro__):
        listed = _table().get(base.__name__) or _table().get(f"{base.__module__.rpartition('.')[2]}.{base.__name__}")
        defaults |= listed or {}
    return defaults


@cache
def _table() -> dict[str, dict[str, Any]]:
    """Read defaults.toml: format 1's defaults, by the name of their settings class."""
    tables = read_toml(DEFAULTS_FILE)
    return {name: dict.fromkeys(table.pop("null", ())) | table for name, table in tables.items()}


def _current_defaults(kind: type[Settings]) -> dict[str, Any]:
    defaults = {}
    for key, field in kind.model_fields.items():
        if not field.is_required():
            value = field.get_default(call_default_factory=True)
            defaults[key] = {} if isinstance(value, Settings) else to_jsonable_python(value)
    return defaults


def _with_format_1_defaults(kind: type[Settings], content: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in only the defaults that have changed, since some validators ask whether a key was given."""
    old, current = format_1_defaults(kind), _current_defaults(kind)
    filled = {key: value for key, value in old.items() if key not in current or value != current[key]} | dict(content)
    for key, field in kind.model_fields.items():
        table = filled.get(key, old.get(key))
        for option in get_args(field.annotation) or (field.annotation,):
            if isinstance(option, type) and issubclass(option, Settings) and isinstance(table, Mapping):
                nested = _with_format_1_defaults(option, table)
                if nested:
                    filled[key] = nested
    return filled
