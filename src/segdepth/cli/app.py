"""The `segdepth` program: its commands, its error handling and its exit status."""

import atexit
import ctypes
import gc
import logging
import platform
import re
import sys
from typing import Annotated, NoReturn

import typer

from segdepth import __version__
from segdepth.cli import cache, console, data, evaluate, predict, show, study, train
from segdepth.cli import evaluate as compare
from segdepth.cli import evaluate as score
from segdepth.cli import predict as export
from segdepth.cli import study as demo
from segdepth.cli import train as calibrate
from segdepth.cli import train as distill
from segdepth.core.errors import SegdepthError, command_line_wording
from segdepth.core.progress import watching
from segdepth.storage.files import explain

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # glibc's numbers for these settings


def reuse_freed_memory() -> None:
    """glibc hands every large tensor back to the system, and the next step then pays for its page faults again."""
    if platform.system() == "Linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(_MMAP_THRESHOLD, 2**27)
        libc.mallopt(_TRIM_THRESHOLD, 2**29)


app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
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


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"segdepth {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """A class, a depth and their uncertainties for every pixel of an image.

    Try it with: segdepth predict photo.jpg --out out
    """


def main(arguments: list[str] | None = None) -> None:
    """Runs one command. It always ends in SystemExit."""
    reuse_freed_memory()
    atexit.register(gc.freeze)  # or the exit spends most of a second collecting torch and transformers
    logger, handler = logging.getLogger("segdepth"), console.LogHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        with watching(console.show_progress), command_line_wording():
            app(arguments, prog_name="segdepth")
    except KeyboardInterrupt:  # typer sees to it only once it has built the commands
        sys.exit(130)
    except SegdepthError as error:
        _fail(str(error))
    except OSError as error:
        _fail(explain(error))
    except (MemoryError, RuntimeError) as error:
        if not re.search("out of memory|can't allocate memory", str(error)) and not isinstance(error, MemoryError):
            raise
        _fail("Out of memory. Use smaller images or, in training, --set accumulate=2.")
    finally:
        logger.removeHandler(handler)


def _fail(message: str) -> NoReturn:
    console.remark(f"Error: {message}", "red")
    sys.exit(1)
