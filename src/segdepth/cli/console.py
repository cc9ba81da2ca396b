"""What the terminal shows: messages, progress and tables. Help and completion need none of it, so rich loads late."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING

from segdepth.core.progress import Advance

if TYPE_CHECKING:
    from rich.console import Console

_SECONDS_BETWEEN_LINES = 20


def say(text: str) -> None:
    """Print a result to standard output."""
    _console(stderr=False).print(text)


def remark(text: str, colour: str | None = None) -> None:
    """Print a warning, an error or progress to standard error."""
    _console(stderr=True).print(text, style=colour)


class LogHandler(logging.Handler):
    """Prints the library's log records to standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            remark(f"{record.levelname.capitalize()}: {record.getMessage()}", "yellow")
        else:
            remark(record.getMessage())


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], title: str = "") -> None:
    """Print a table. The first column names the row, and the others hold numbers."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, name in enumerate(header):
        table.add_column(Text(name), justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    if title:
        say(title)
    out = _console(stderr=False)
    (out if out.is_terminal else Console(width=200)).print(table, soft_wrap=False)


@contextmanager
def show_progress(description: str, total: int | None, done: int) -> Iterator[Advance]:
    """Show a bar in a terminal, or print a line now and then to a log file."""
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    err = _console(stderr=True)
    label, note_column = TextColumn("{task.description}", markup=False), TextColumn("{task.fields[note]}", markup=False)
    columns = (label, BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), note_column)
    with Progress(*columns, console=err, transient=True, disable=not err.is_terminal) as progress:
        task = progress.add_task(description, total=total, completed=done, note="")
        state, printed = progress.tasks[0], time.monotonic()

        def advance(amount: int = 1, note: str = "") -> None:
            nonlocal printed
            progress.update(task, advance=amount, note=note)
            if not err.is_terminal and time.monotonic() - printed > _SECONDS_BETWEEN_LINES:
                printed = time.monotonic()
                left = "" if state.time_remaining is None else f", {timedelta(seconds=state.time_remaining)} left"
                remark(f"{description}: {state.completed:.0f} of {total or '?'}{left} {note}".rstrip())

        yield advance


@cache
def _console(*, stderr: bool) -> "Console":
    from rich.console import Console

    # Markup is off because file and class names are the user's text.
    return Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=stderr)
