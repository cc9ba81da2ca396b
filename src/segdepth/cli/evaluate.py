"""The commands that write a report: `evaluate`, `score` and `compare`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from segdepth.cli import console, options
from segdepth.cli import options as reports
from segdepth.cli import scores as shared
from segdepth.cli.scores import PROTOCOLS, TASKS, number, span
from segdepth.report.labels import ARROWS, LABELS, THRESHOLD_LABELS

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
    from segdepth.data.check import open_split
    from segdepth.data.shifts import make_shift
    from segdepth.evaluation.evaluate import evaluate as evaluate_predictor
    from segdepth.inference.predictor import load
    from segdepth.storage.run_dir import require_apart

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


_SHOWN_RULES = ("mean", "median")
_PROTOCOL_HELP = "For the threshold scores. Default: the results' own, which must then agree."


def compare(
    results: Annotated[list[Path], Argument(metavar="RESULTS", help="Two or more folders from evaluate or score.")],
    out: options.Out,
    protocol: Annotated[
        str | None, Option(metavar="masked|paper", help=_PROTOCOL_HELP, autocompletion=PROTOCOLS)
    ] = None,
    no_images: reports.NoImages = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Compare results on the same frames.

    Each difference gets a paired 95 % interval. The terminal shows each result against the first; the files hold
    every pair and every threshold.
    """
    from segdepth.evaluation.comparison import compare_folders

    comparison = compare_folders(results, out, protocol, images=not no_images, overwrite=overwrite)
    for task in TASKS:
        if comparison[task] is not None:
            _print_differences(task, comparison[task], comparison["protocol"])
    console.say(f"All pairs are in {out / 'comparison.json'} and comparison.csv")
    reports.announce(out)


def _print_differences(task: str, comparison: Mapping[str, Any], protocol: str) -> None:
    labels = LABELS | {
        f"thresholds/{rule}/{name}": f"{label}, {rule}"
        for rule in _SHOWN_RULES
        for name, label in THRESHOLD_LABELS.items()
    }
    shown = {label: comparison["scores"][name] for name, label in labels.items() if name in comparison["scores"]}
    baseline, *others = comparison["uncertainty"]
    for name in others:
        rows = [
            [
                label + ARROWS[entry["better"]],
                *(number(entry["values"][each]["value"]) for each in (baseline, name)),
                number(pair["difference"], "+"),
                span(pair["interval"], "+"),
                pair["verdict"] or "",
            ]
            for label, entry in shown.items()
            for pair in entry["differences"]
            if entry["better"] and (pair["baseline"], pair["result"]) == (baseline, name)
        ]
        console.say(f"{task.title()}: {name} against {baseline}, {comparison['images']} images, protocol: {protocol}")
        console.print_table(["score", baseline, name, "difference", "95 % interval", ""], rows)
