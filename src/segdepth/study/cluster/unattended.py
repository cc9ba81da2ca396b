"""Progress as log lines, for processes that have no terminal to themselves."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from segdepth.core.progress import Advance

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 30


@contextmanager
def log_progress(description: str, total: int | None, done: int) -> Iterator[Advance]:
    began = logged = time.monotonic()
    count = done

    def advance(amount: int = 1, note: str = "") -> None:
        nonlocal count, logged
        count += amount
        if count > done and (now := time.monotonic()) - logged > _SECONDS_BETWEEN_LINES:
            logged = now
            left = (
                f", {timedelta(seconds=round((total - count) * (now - began) / (count - done)))} left" if total else ""
            )
            log.info("%s", f"{description}: {count} of {total or '?'}{left} {note}".rstrip())

    yield advance
