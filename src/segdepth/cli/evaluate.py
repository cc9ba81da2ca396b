"""`segdepth evaluate`."""

from typing import Annotated

from typer import Context, Option

from segdepth.cli import console, options, reports
from segdepth.cli import scores as shared

_SHIFT_HELP = (
    "Simulate a condition: fog:0.5 (1.5 is dense), fog:beta=0.01 (in 1/m), rain:1 to rain:3, "
    "or noise, blur, dark or jpeg with :1 to :5."
)


def evaluate(
    context: Context,
    data: options.Data,
    out: options.Out,
    models: options.OptionalModels = None,
    split: options.Split = None,
    protocol: shared.Protocol = "masked",
    shift: Annotated[str | None, Option(metavar="KIND:STRENGTH", help=_SHIFT_HELP)] = None,
    scores: shared.Scores = None,
    class_uncertainty: shared.ClassUncertainty = "auto",
    depth_uncertainty: shared.DepthUncertainty = "auto",
    robust_factors: shared.RobustFactors = None,
    class_threshold: shared.ClassThreshold = None,
    depth_threshold: shared.DepthThreshold = None,
    eigen_crop: shared.EigenCrop = False,
    no_cache: options.NoCache = False,
    device: options.Device = "auto",
    samples: options.Samples = None,
    seed: options.Seed = 0,
    no_images: reports.NoImages = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Score a model or an ensemble on a dataset, and time it.

    Writes scores.json and report.html to --out. The same command resumes it.
    """
    scoring = shared.scoring(context.params)
    from segdepth.core.output import require_apart
    from segdepth.data.check import open_split
    from segdepth.data.shifts import make_shift
    from segdepth.evaluation.evaluate import evaluate as evaluate_predictor
    from segdepth.inference.predictor import load

    require_apart(out, models or ())
    frames = open_split(data, split)
    simulated = None if shift is None else make_shift(shift, frames, seed)
    predictor = load(*models or (), device=device, samples=samples, seed=seed)
    result = evaluate_predictor(
        predictor, frames, scoring, out, shift=simulated, cache=not no_cache, images=not no_images, overwrite=overwrite
    )

    conditions = f", with {simulated.label}" if simulated else ""
    console.say(
        "{name} ({method})".format_map(result["model"]) + f" on {frames.domain.name}, {frames.name}{conditions}"
    )
    shared.print_scores(result)
    console.say("Inference time: {mean_ms:.1f} ± {std_ms:.1f} ms on {device} ({runs} runs)".format_map(result["time"]))
    console.say(f"All scores are in {out / 'scores.json'}")
    reports.announce(out)
