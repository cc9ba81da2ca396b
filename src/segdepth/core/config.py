"""Validated settings, and overrides of them by dotted keys."""

import difflib
import json
import tomllib
from collections.abc import Container, Iterator, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, JsonValue, ValidationError

from segdepth.core.errors import SegdepthError, on_command_line


class Settings(BaseModel):
    """Base class of validated settings. They are immutable, and an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, validate_default=True)


S = TypeVar("S", bound=Settings)
Record = dict[str, JsonValue]  # any content that can be written as JSON again: finite, and not nested without end


def parse(kind: type[S], content: Mapping[str, Any], source: object) -> S:
    """Validate `content`. The error names `source` and every wrong key with its value."""
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        problems = dict.fromkeys(_describe_problem(kind, problem) for problem in error.errors())
        raise SegdepthError(f"{source}: " + "; ".join(problems) + ".") from None


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Return one line for each dotted key whose value differs between two nested mappings."""
    before, after = dict(_flatten(old)), dict(_flatten(new))
    changed = [key for key in before | after if before.get(key) != after.get(key)]
    return [f"{key} was {before.get(key)!r} and is now {after.get(key)!r}" for key in changed]


def _flatten(content: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in content.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _describe_problem(kind: type[Settings], problem: Mapping[str, Any]) -> str:
    key = ".".join(str(part) for part in problem["loc"])
    if problem["type"] == "missing":
        return f"{key} is missing"
    if problem["type"] == "extra_forbidden":
        known = list(_dotted_keys(kind))
        elsewhere = [name for name in known if name.rpartition(".")[2] == problem["loc"][-1]]
        close = elsewhere or difflib.get_close_matches(key, known, n=1)
        return f"{key} is no setting" + (f" (did you mean {close[0]}?)" if close else "")
    message = problem["msg"].removeprefix("Value error, ")
    if not key or isinstance(problem["input"], Mapping):
        return f"{key}: {message}" if key else message
    return f"{key} = {problem['input']!r:.80}: {message[0].lower()}{message[1:]}"


def _dotted_keys(kind: type[Settings], prefix: str = "") -> Iterator[str]:
    for name, field in kind.model_fields.items():
        yield prefix + name
        for option in getattr(field.annotation, "__args__", (field.annotation,)):
            if isinstance(option, type) and issubclass(option, Settings):
                yield from _dotted_keys(option, f"{prefix}{name}.")


def apply_change(content: dict[str, Any], change: str, texts: Container[str] = ()) -> None:
    """Apply one `key=value` to `content`, in place. The key has dots for tables, and the value is TOML.

    The keys in `texts` keep a value such as 2024 as a string.
    """
    key, equals, text = (part.strip() for part in change.partition("="))
    if not equals or not key:
        raise SegdepthError(f"--set {change} must have the form key=value, with a dot between a table and its key.")
    *tables, last = key.split(".")
    for table in tables:
        content = content.setdefault(table, {})
        if not isinstance(content, dict):
            source = f"--set {change}" if on_command_line() else f"The setting {key}"
            raise SegdepthError(f"{source}: {table} is a single value, not a table with keys.")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        # A shell removes quotes, so strings may come without them, also in a list.
        words = [word.strip() for word in text[1:-1].split(",")]
        value = words if text.startswith("[") and text.endswith("]") else text
    content[last] = text if key in texts and not isinstance(value, str) else value


def as_changes(table: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """Yield a `key=value` for every key of a nested table."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from as_changes(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}={json.dumps(value, ensure_ascii=False, default=str)}"
