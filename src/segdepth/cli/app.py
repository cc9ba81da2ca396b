"""The `segdepth` program: its commands, its error handling and its exit status."""

import atexit
import ctypes
import gc
import io
import logging
import platform
import re
import sys
from typing import Annotated, NoReturn

import typer

from segdepth import __version__
from segdepth.cli import cache, console, data, evaluate, export, predict, select, show, study, train
from segdepth.core.errors import SegdepthError, command_line_wording
from segdepth.core.progress import watching
from segdepth.storage.files import explain

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # glibc's numbers for these settings
_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory|not enough memory|bad_alloc")
_SMALLER_SIZE = "Give the network a smaller --size, such as 480x640"
_MEMORY_ADVICE = {
    "train": "Split each batch with --set accumulate=2 or more, or lower batch_size.",
    "distill": "Split each batch with --set accumulate=2 or more, or lower batch_size.",
    "study": "Split each batch with --set training.accumulate=2 or more.",
    "predict": f"{_SMALLER_SIZE}, or leave out --arrays.",
    "evaluate": f"{_SMALLER_SIZE}, or ask for fewer --scores.",
    "score": "Save the predictions at a lower resolution or with their samples fused, or ask for fewer --scores.",
    "calibrate": "Use smaller images or, if the GPU is full, --device cpu.",
}

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
app.command()(study.demo)
app.command()(predict.predict)
app.command()(train.train)
app.command()(train.calibrate)
app.command()(train.distill)
app.command()(select.select)
app.command()(evaluate.evaluate)
app.command()(evaluate.score)
app.command()(evaluate.compare)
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
    """Run one command. It always ends in SystemExit."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe's encoding may lack a character; stderr escapes it already
        sys.stdout.reconfigure(errors="backslashreplace")
    reuse_freed_memory()
    atexit.register(gc.freeze)  # or the exit spends most of a second collecting torch and transformers
    logger, handler = logging.getLogger("segdepth"), console.LogHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        with watching(console.show_progress), command_line_wording():
            app(arguments, prog_name="segdepth")
    except KeyboardInterrupt:  # typer handles it only once it has built the commands
        sys.exit(130)
    except (SegdepthError, OSError, MemoryError, RuntimeError) as error:
        if _is_out_of_memory(error):
            command = (arguments or sys.argv[1:])[0]
            _fail(f"Out of memory. {_MEMORY_ADVICE.get(command, 'Free some, and run the same command again.')}")
        if isinstance(error, RuntimeError):
            raise
        _fail(explain(error) if isinstance(error, OSError) else str(error))
    finally:
        logger.removeHandler(handler)


def reuse_freed_memory() -> None:
    """Make glibc keep freed tensors' memory. It would hand it back, and the next step would pay for page faults."""
    if platform.system() == "Linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(_MMAP_THRESHOLD, 2**27)
        libc.mallopt(_TRIM_THRESHOLD, 2**29)


def _is_out_of_memory(error: BaseException | None) -> bool:
    """Return whether an error or one of its causes is a lack of memory. A reader may have blamed its file for it."""
    if error is None:
        return False
    if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error))):
        return True
    return _is_out_of_memory(error.__cause__)


def _fail(message: str) -> NoReturn:
    console.remark(f"Error: {message}", "red")
    sys.exit(1)
