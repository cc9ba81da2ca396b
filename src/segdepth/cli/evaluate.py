"""The commands that write a report: `evaluate`, `score` and `compare`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from segdepth.cli import console, options
from segdepth.report.labels import (
    ARROWS,
    COVERAGE_LABELS,
    LABELS,
    THRESHOLD_LABELS,
    depth_notes,
    resampling_label,
    scale_bias,
)

_TASKS = ("segmentation", "depth")
_SHOWN_RULES = ("mean", "median")
_PROTOCOL_HELP = "For the threshold scores. Default: the results' own, which must then agree."
_SHIFT_HELP = (
    "Simulate a condition: fog:0.5 (1.5 is dense), fog:beta=0.01 (in 1/m), rain:1 to rain:3, "
    "or noise, blur, dark or jpeg with :1 to :5."
)
_KNOWN_POINTS_HELP = "Correct each frame's depth with so many random pixels of its truth, which are not scored."
_DEPTH_UNIT_HELP = "What a stored 1 means in .npy and PNG files of depth, such as 0.001 for millimetres."
_SHOWN_CLASSES = 3

Align = Annotated[
    str | None,
    Option(
        metavar="KIND",
        help="Fit relative depth to each image's truth first: scale, affine (scale and shift) or inverse-affine.",
        autocompletion=options.among("scale", "affine", "inverse-affine"),
    ),
]


def evaluate(
    context: Context,
    data: options.Data,
    out: options.Out,
    models: options.OptionalModels = None,
    split: options.Split = None,
    protocol: options.Protocol = "masked",
    shift: Annotated[str | None, Option(metavar="KIND:STRENGTH", help=_SHIFT_HELP)] = None,
    camera: options.CameraFile = None,
    fov: options.Fov = None,
    known_points: Annotated[int, Option(metavar="N", min=0, help=_KNOWN_POINTS_HELP)] = 0,
    scores: options.Scores = None,
    class_uncertainty: options.ClassUncertainty = "auto",
    depth_uncertainty: options.DepthUncertainty = "auto",
    robust_factors: options.RobustFactors = None,
    class_threshold: options.ClassThreshold = None,
    depth_threshold: options.DepthThreshold = None,
    eigen_crop: options.EigenCrop = False,
    align: Align = None,
    no_check: options.NoCheck = False,
    no_cache: options.NoCache = False,
    device: options.Device = "auto",
    fast: options.Fast = False,
    size: options.Size = None,
    samples: options.Samples = None,
    flips: options.Flips = False,
    scales: options.Scales = None,
    seed: options.Seed = 0,
    no_images: options.NoImages = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Score a model or an ensemble on a dataset, and time it.

    Writes scores.json and report.html to --out. The same command resumes it.
    """
    from segdepth.api import evaluation
    from segdepth.inference.predictor import load
    from segdepth.storage.run_dir import require_apart

    require_apart(out, models or ())
    predictor = load(
        *models or (),
        device=device,
        fast=fast,
        samples=samples,
        seed=seed,
        size=options.parse_size(size),
        flips=flips or None,
        scales=options.parse_scales(scales),
    )
    result = evaluation.evaluate(
        predictor,
        data,
        split,
        out,
        camera=camera,
        fov=fov,
        shift=shift,
        known_points=known_points,
        seed=seed,
        cache=not no_cache,
        check=not no_check,
        images=not no_images,
        overwrite=overwrite,
        **_scoring_options(context),
    )
    _print_model(result.scores)
    _print_result(result.scores, out)


def score(
    context: Context,
    predictions: Annotated[Path, Argument(metavar="PREDICTIONS", help="A folder of .npz, .npy or PNG files.")],
    data: options.Data,
    out: options.Out,
    split: options.Split = None,
    depth_unit: Annotated[float | None, Option(metavar="METRES", help=_DEPTH_UNIT_HELP)] = None,
    protocol: options.Protocol = "masked",
    scores: options.Scores = None,
    class_uncertainty: options.ClassUncertainty = "auto",
    depth_uncertainty: options.DepthUncertainty = "auto",
    robust_factors: options.RobustFactors = None,
    class_threshold: options.ClassThreshold = None,
    depth_threshold: options.DepthThreshold = None,
    eigen_crop: options.EigenCrop = False,
    align: Align = None,
    no_check: options.NoCheck = False,
    no_images: options.NoImages = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Score the saved predictions of any model.

    Each <id>.npz holds probs or logits (C, H, W), depth in metres (H, W) with or without depth_var, or both tasks.
    A further axis in front holds samples. Or each map is a file, such as <id>.labels.png or <id>.depth.npy.
    Writes scores.json and report.html to --out.
    """
    from segdepth.api import evaluation

    scoring = _scoring_options(context)
    result = evaluation.score(
        predictions,
        data,
        split,
        out,
        depth_unit=depth_unit,
        check=not no_check,
        images=not no_images,
        overwrite=overwrite,
        **scoring,
    )
    _print_result(result.scores, out)


def compare(
    results: Annotated[list[Path], Argument(metavar="RESULTS", help="Two or more folders from evaluate or score.")],
    out: options.Out,
    protocol: Annotated[
        str | None, Option(metavar="masked|paper", help=_PROTOCOL_HELP, autocompletion=options.PROTOCOLS)
    ] = None,
    no_images: options.NoImages = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Compare results on the same frames.

    Each difference gets a paired 95 % interval. The terminal shows each result against the first; the files hold
    every pair and every threshold.
    """
    from segdepth.api import evaluation

    comparison = evaluation.compare(results, out, protocol, images=not no_images, overwrite=overwrite)
    for task in _TASKS:
        if comparison[task] is not None:
            _print_differences(task, comparison[task], comparison["protocol"])
    console.say(f"All pairs are in {out / 'comparison.json'} and comparison.csv")
    options.announce(out)


def _scoring_options(context: Context) -> dict[str, Any]:
    from segdepth.metrics.settings import Scoring

    return {name: value for name, value in context.params.items() if name in Scoring.model_fields}


def _print_model(scores: Mapping[str, Any]) -> None:
    model, data = scores["model"], scores["data"]
    shift = f", with {scores['shift']['label']}" if scores["shift"] else ""
    console.say(f"{model['name']} ({model['method']}) on {data['name']}, {data['split']}{shift}")
    if "input" in model:  # results of the first release do not record it
        console.say(f"Working size: {model['input']}")
    if "camera" in scores:
        console.say(f"Camera: {scores['camera']['description']}")
    console.say("Inference time: {mean_ms:.1f} ± {std_ms:.1f} ms on {device} ({runs} runs)".format_map(scores["time"]))


def _print_result(scores: Mapping[str, Any], out: Path) -> None:
    for task in _TASKS:
        if scores[task] is not None:
            _print_task(task, scores[task], scores.get("unseen", {}).get(task))
    for sentence in filter(None, [*depth_notes(scores["depth"]), scale_bias(scores["depth"])]):
        console.say(sentence)
    _print_thresholds(scores)
    _print_coverage(scores)
    _print_weakest_classes(scores["segmentation"] or {})
    if "resampled" in scores:
        console.say(f"Intervals resample {resampling_label(scores['resampled'])}")
    console.say(f"All scores are in {out / 'scores.json'}")
    options.announce(out)


def _print_task(task: str, scores: Mapping[str, Any], unseen: Mapping[str, Any] | None) -> None:
    from segdepth.metrics.summary import direction

    header, rows = ["score", "value", "95 % interval"], []
    if unseen:
        header.append(f"on {unseen['images']} unseen images")
    for name, label in LABELS.items():
        if name in scores and (scores[name] is not None or not scores.get("only_labels")):
            row = [label + ARROWS[direction(name)], _number(scores[name]), _span(scores.get("intervals", {}).get(name))]
            rows.append([*row, _number(unseen.get(name))] if unseen else row)
    if rows:
        counts = f"{scores['images']} images, {scores['pixels']:,} pixels"
        console.say(f"{task.title()}: {counts}, uncertainty: {scores['uncertainty'] or 'none'}")
        console.print_table(header, rows)


def _print_coverage(scores: Mapping[str, Any]) -> None:
    rows = []
    for task in _TASKS:
        block = (scores[task] or {}).get("calibrated", {})
        for name, (label, relation, key) in COVERAGE_LABELS.items():
            target = f"{relation} {block[key]:g}" if block.get(key) else ""
            if target or block.get(name) is not None:
                reached = _number(block[name]), _span(block.get("intervals", {}).get(name))
                rows.append([f"{task}, {label}", target, *reached])
    if alarm := scores.get("unfamiliar"):
        target = f"≤ {alarm['false_alarms']:.3g}"
        rows.append(["share of unfamiliar frames", target, _number(alarm["share"]), _span(alarm["interval"])])
    if rows:
        console.say("Calibration, whose targets are only for images like the calibration frames")
        console.print_table(["score", "target", "reached", "95 % interval"], rows)


def _print_weakest_classes(scores: Mapping[str, Any]) -> None:
    by_class = scores.get("calibrated", {}).get("per_class", {})
    for key, title, sign in (
        ("risk", "Highest risk by predicted class", -1),
        ("coverage", "Lowest coverage by true class", 1),
    ):
        defined = [index for index, value in enumerate(by_class.get(key, ())) if value is not None]
        entries = []
        for index in sorted(defined, key=lambda index: sign * by_class[key][index])[:_SHOWN_CLASSES]:
            kept = f" ({by_class['kept'][index]:.0%} trusted)" if key == "risk" else ""
            entries.append(f"{scores['per_class']['name'][index]} {by_class[key][index]:.3f}{kept}")
        if entries:
            console.say(f"{title}: {', '.join(entries)}")


def _print_thresholds(scores: Mapping[str, Any]) -> None:
    rows = [
        [f"{part}, {rule}", *(_number(values[name]) for name in THRESHOLD_LABELS)]
        for part in (*_TASKS, "joint")
        for rule, values in (scores[part] or {}).get("thresholds", {}).items()
        if values["pavpu"] is not None
    ]
    if rows:
        console.say(f"Thresholds, protocol: {scores['protocol']}")
        console.print_table(["task, threshold", *THRESHOLD_LABELS.values()], rows)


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
                *(_number(entry["values"][each]["value"]) for each in (baseline, name)),
                _number(pair["difference"], "+"),
                _span(pair["interval"], "+"),
                pair["verdict"] or "",
            ]
            for label, entry in shown.items()
            for pair in entry["differences"]
            if entry["better"] and (pair["baseline"], pair["result"]) == (baseline, name)
        ]
        console.say(f"{task.title()}: {name} against {baseline}, {comparison['images']} images, protocol: {protocol}")
        console.print_table(["score", baseline, name, "difference", "95 % interval", ""], rows)
    for note in depth_notes(comparison):
        console.say(note)
    console.say(f"Intervals resample {resampling_label(comparison['resampled'])}")


def _number(value: float | None, sign: str = "") -> str:
    return "-" if value is None else f"{value:{sign}.4f}"


def _span(interval: list[float] | None, sign: str = "") -> str:
    return "" if interval is None else f"{_number(interval[0], sign)} to {_number(interval[1], sign)}"
