"""`segdepth select`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from segdepth.cli import console, options

_MODEL_HELP = f"{options.MODEL_HELP} Default: none, and diversity alone decides."
_LABELLED_HELP = "A folder of images that have labels already, besides those that the model has seen. Repeatable."
_SHOWN = 10


def select(
    images: Annotated[list[Path], Argument(metavar="IMAGES", help="Images, videos, or folders of them.")],
    count: Annotated[int, Option(metavar="N", min=1, help="How many frames to choose.")],
    out: options.Out,
    model: Annotated[
        list[str] | None,
        Option("--model", metavar="MODEL", help=_MODEL_HELP, autocompletion=options.complete_models),
    ] = None,
    labelled: Annotated[list[Path] | None, Option(metavar="DIR", help=_LABELLED_HELP)] = None,
    every: Annotated[int, Option(metavar="N", min=1, help="Look only at every N-th frame of a video.")] = 1,
    bits: options.Bits = None,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
) -> None:
    """Choose the frames to label next (active learning).

    It ranks them by the model's uncertainty and by diversity. It writes the chosen images, their trusted regions as
    COCO pre-labels in annotations.json, the ranking with its reasons, and a contact sheet. The same command resumes.
    """
    from segdepth.api.selection import select as select_frames
    from segdepth.inference.predictor import load
    from segdepth.selection.select import SHEET_FILE
    from segdepth.storage.run_dir import require_apart

    require_apart(out, model or ())
    selection = select_frames(
        images,
        load(*model, device=device) if model else None,
        count=count,
        out=out,
        labelled=labelled or (),
        every=every,
        bits=bits,
        device=device,
        overwrite=overwrite,
    )
    ranking, counts = selection["ranking"], selection["counts"]
    for frame in ranking[:_SHOWN]:
        console.say(f"{frame['rank']}. {frame['id']}: {frame['reason']}")
    passed_over = {"labelled already": counts["seen"], "copies": counts["copies"], "files failed": counts["failed"]}
    notes = "".join(f", {number} {what}" for what, number in passed_over.items() if number)
    console.say(f"{out}: {len(ranking)} of {counts['frames']} frames chosen{notes}. See {out / SHEET_FILE}")
    if counts["failed"]:
        raise Exit(1)
