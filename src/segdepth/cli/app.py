"""The `segdepth` program: its commands, and how it ends."""

import logging
import re
import sys

import typer

from segdepth.cli import (
    cache,
    calibrate,
    compare,
    console,
    data,
    demo,
    distill,
    evaluate,
    export,
    predict,
    score,
    show,
    study,
    train,
)
from segdepth.cli.memory import reuse_freed_memory
from segdepth.core.errors import SegdepthError
from segdepth.core.progress import watching

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(demo.demo)
app.command()(predict.predict)
app.command()(train.train)
app.command()(calibrate.calibrate)
app.command()(distill.distill)
app.command()(evaluate.evaluate)
app.command()(score.score)
app.command()(compare.compare)
app.command()(study.study)
app.command()(export.export)
app.command()(show.show)
app.add_typer(data.app, name="data")
app.add_typer(cache.app, name="cache")


@app.callback()
def _root() -> None:
    """A class, a depth and their uncertainties for every pixel of an image."""


def main(arguments: list[str] | None = None) -> None:
    """Runs one command. It always ends in SystemExit."""
    reuse_freed_memory()
    logger, handler = logging.getLogger("segdepth"), console.LogHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        with watching(console.show_progress):
            app(arguments, prog_name="segdepth")
    except (SegdepthError, OSError) as error:
        console.err.print(f"Error: {error}", style="red")
        sys.exit(1)
    except (MemoryError, RuntimeError) as error:
        if not re.search("out of memory|can't allocate memory", str(error)) and not isinstance(error, MemoryError):
            raise
        console.err.print("Error: Out of memory. Use smaller images or, in training, --set accumulate=2.", style="red")
        sys.exit(1)
    finally:
        logger.removeHandler(handler)
