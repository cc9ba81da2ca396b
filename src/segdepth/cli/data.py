"""`segdepth data`: check a dataset, or download one."""

import logging
import math
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from segdepth.cli import console, options

if TYPE_CHECKING:
    from segdepth.core.domain import Domain
    from segdepth.data.check import Findings
    from segdepth.data.summary import Summary
    from segdepth.storage.run_dir import RunDir

app = Typer(no_args_is_help=True, rich_markup_mode=None, help="Check a dataset, or download one.")
_SHEET, _PROBLEMS = "contact-sheet.png", "problems.txt"
_COLUMNS = 4
_FETCH_HELP = "nyuv2: the official labelled file, 3 GB."


@app.command()
def check(
    data: Annotated[Path, Argument(metavar="DIR", help=options.DATA_HELP)],
    split: Annotated[str | None, Option(metavar="NAME", help="Check only this split. Default: all.")] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="For the contact sheet. Default: a temporary one.")] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Read every file and report all that is wrong.

    Also prints the counts, the camera, the class shares and the range of depths, and draws a contact sheet. For a
    folder without a dataset.toml, it prints one to start from.
    """
    from segdepth.data.check import full_check, refusal
    from segdepth.data.layouts import open_dataset
    from segdepth.storage.run_dir import open_run_dir

    with _recording_warnings() as warnings:
        dataset = open_dataset(data)
        names = dataset.splits if split is None else [dataset.split(split).name]
        out = out or Path(tempfile.mkdtemp(prefix="segdepth-"))
        with open_run_dir(out, "data check", {}, overwrite=overwrite) as folder:
            findings = full_check(dataset, names)
            _print_summaries(dataset.domain, {name: each for name, each in findings.summaries.items() if each.frames})
            _write(findings, dataset.domain, folder)
    if findings.problems:
        raise refusal(dataset, findings.problems)
    console.say("The data can be used, but read the warnings above." if warnings else "No problems found.")


@app.command()
def fetch(
    name: Annotated[str, Argument(metavar="NAME", help=_FETCH_HELP, autocompletion=options.among("nyuv2"))],
    out: options.Out,
    overwrite: options.Overwrite = False,
) -> None:
    """Download a dataset. The same command resumes a download that was cut off."""
    from segdepth.data.fetch import fetch as fetch_file

    console.say(f"{fetch_file(name, out, overwrite=overwrite)} is complete. Use it with --data {out}")


@contextmanager
def _recording_warnings() -> Iterator[list[logging.LogRecord]]:
    logger, handler = logging.getLogger("segdepth"), BufferingHandler(capacity=sys.maxsize)
    handler.setLevel(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)


def _write(findings: "Findings", domain: "Domain", folder: "RunDir") -> None:
    """Write the contact sheet and the problems. What an earlier check left is removed last."""
    from segdepth.storage.files import atomic, write_text
    from segdepth.viz.contact_sheet import draw_contact_sheet

    if findings.examples:
        with atomic(folder.file(_SHEET)) as temporary:
            draw_contact_sheet(findings.examples, domain).save(temporary)
        console.say(f"Contact sheet: {folder.destination / _SHEET}")
    if findings.problems:
        write_text(folder.file(_PROBLEMS), "\n".join(findings.problems) + "\n")
        console.say(f"Every problem: {folder.destination / _PROBLEMS}")
    for name, content in ((_SHEET, findings.examples), (_PROBLEMS, findings.problems)):
        if not content and folder.has(name):
            folder.file(name).unlink()


def _print_summaries(domain: "Domain", summaries: Mapping[str, "Summary"]) -> None:
    rows = [
        [name, str(summary.frames), str(summary.with_labels), str(summary.with_depth), _sizes(summary)]
        for name, summary in summaries.items()
    ]
    console.print_table(["split", "frames read", "with labels", "with depth", "width×height"], rows, domain.name)
    for name, summary in summaries.items():
        console.say(f"Camera of {name}: {_cameras(summary)}")
        if summary.groups:
            console.say(f"Groups of frames in {name}: {summary.groups}")
    if rows := [[name, *_depths(summary)] for name, summary in summaries.items() if summary.known_depths]:
        near, far = domain.depth_range or (0, math.inf)
        title = f"Depth in metres (valid: {near:g} to {far:g})" if far < math.inf else "Depth in metres"
        console.print_table(["split", "nearest", "median", "farthest", "valid pixels"], rows, title)
    shares = {name: (s.label_counts / s.label_counts.sum()).tolist() for name, s in summaries.items() if s.with_labels}
    # Cityscapes with fog and rain has 16 labelled splits, more than fit side by side.
    for start in range(0, len(shares), _COLUMNS):
        names = list(shares)[start : start + _COLUMNS]
        labels = enumerate(["(void)", *domain.classes])
        rows = [[label, *(_share(shares[name][index]) for name in names)] for index, label in labels]
        console.print_table(["class", *names], rows, "Share of pixels")


def _sizes(summary: "Summary") -> str:
    return " to ".join(f"{width}×{height}" for height, width in dict.fromkeys(summary.sizes))


def _cameras(summary: "Summary") -> str:
    """Describe a split's cameras for the summary table."""
    if not summary.cameras:
        return "unknown"
    text = " to ".join(dict.fromkeys(camera.describe() for camera in summary.cameras))
    unknown = summary.frames - summary.with_camera
    return f"{text}; unknown in {unknown} frame(s)" if unknown else text


def _depths(summary: "Summary") -> list[str]:
    """Format a split's nearest, median and farthest depth, and its share of valid depths."""
    metres = (summary.nearest, summary.median_depth, summary.farthest)
    return [*(f"{value:.3f}" for value in metres), _share(summary.valid_depths / summary.depth_pixels)]


def _share(share: float) -> str:
    """Format a share as a percentage."""
    if share == 0:
        return "none"
    return "<0.01%" if share < 1e-4 else f"{share:.2%}"
