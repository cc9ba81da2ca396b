"""`segdepth score`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context

from segdepth.cli import console, options, reports
from segdepth.cli import scores as shared


def score(
    context: Context,
    predictions: Annotated[Path, Argument(metavar="PREDICTIONS", help="A folder with one <id>.npz per frame.")],
    data: options.Data,
    out: options.Out,
    split: options.Split = None,
    protocol: shared.Protocol = "masked",
    scores: shared.Scores = None,
    class_uncertainty: shared.ClassUncertainty = "auto",
    depth_uncertainty: shared.DepthUncertainty = "auto",
    robust_factors: shared.RobustFactors = None,
    class_threshold: shared.ClassThreshold = None,
    depth_threshold: shared.DepthThreshold = None,
    eigen_crop: shared.EigenCrop = False,
    no_images: reports.NoImages = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Score the saved predictions of any model.

    Each file holds probs or logits (C, H, W), depth in metres (H, W) with or without depth_var, or both tasks.
    A further axis in front holds samples. Writes scores.json and report.html to --out.
    """
    scoring = shared.scoring(context.params)
    from segdepth.data.check import open_split
    from segdepth.evaluation.saved import score_saved

    shared.print_scores(
        score_saved(predictions, open_split(data, split), scoring, out, images=not no_images, overwrite=overwrite)
    )
    console.say(f"All scores are in {out / 'scores.json'}")
    reports.announce(out)
