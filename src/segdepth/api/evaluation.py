"""Evaluating a model, scoring saved predictions, and comparing results."""

import logging
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from segdepth.api.result import EvaluationResult
from segdepth.core.config import parse
from segdepth.core.errors import SegdepthError, argument
from segdepth.core.example import Example
from segdepth.core.prediction import Prediction
from segdepth.data.cameras import CameraChoice, CameraLike
from segdepth.data.check import open_split
from segdepth.data.layouts import Data
from segdepth.evaluation import comparison
from segdepth.evaluation.examples import EXAMPLES_FILE, ViewerExample, make_examples, stored_examples, write_examples
from segdepth.evaluation.identity import migrate_settings, result_fingerprint
from segdepth.evaluation.loop import STATE_FILE
from segdepth.evaluation.saved import SavedEvaluation
from segdepth.metrics.results import SCORES_FILE, Result, read_result
from segdepth.metrics.settings import Scoring
from segdepth.report.results import write_comparison_report, write_result_report
from segdepth.storage.files import write_csv, write_json
from segdepth.storage.fingerprint import json_digest
from segdepth.storage.run_dir import RunDir, open_run_dir, require_apart

if TYPE_CHECKING:  # these import transformers, which `score` and `compare` do not need
    from segdepth.evaluation.evaluate import ModelEvaluation
    from segdepth.inference.predictor import Predictor

    Evaluation = ModelEvaluation | SavedEvaluation

log = logging.getLogger(__name__)


def evaluate(
    predictor: "Predictor",
    data: Data,
    split: str | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    camera: CameraLike | None = None,
    fov: float | None = None,
    shift: str | None = None,
    known_points: int = 0,
    seed: int = 0,
    cache: bool = True,
    check: bool = True,
    images: bool = True,
    overwrite: bool = False,
    **scoring: Any,
) -> EvaluationResult:
    """Score a predictor on a dataset, and time it.

    Args:
        data: A dataset's folder or TOML file, or a sequence of dicts with `image` and any of `labels` (void is 255),
            `depth` (metres), `camera`, `id` and `group`.
        split: The split of a dataset on disk. Default: val for Cityscapes, and test elsewhere.
        out: A folder for the scores and the report. The same call then resumes, or returns the finished result.
            Without it, only the feature cache is written to.
        camera, fov: A camera or its file, or a horizontal field of view in degrees, in place of the dataset's own.
        shift: A simulated condition, such as "fog:0.5", "rain:2" or "noise:3".
        known_points: Correct each frame's depth with so many random pixels of its truth, which are not scored.
        seed: For the shift and the known points.
        cache: False keeps no features of a frozen encoder on disk.
        check: False scores predicted depth even if it is clearly not in metres.
        images: False keeps every frame out of the result and its report.
        overwrite: Replace another result in `out`, once the new one is complete.
        **scoring: The settings of the scores, as `Scorer` takes them: `protocol`, `scores`, `class_uncertainty`,
            `depth_uncertainty`, `robust_factors`, `class_threshold`, `depth_threshold`, `bins`, `depth_bands`,
            `eigen_crop` and `align`.
    """
    from segdepth.evaluation.evaluate import ModelEvaluation
    from segdepth.inference.predictor import Predictor

    if not isinstance(predictor, Predictor):
        raise SegdepthError(
            f"evaluate takes a Predictor from segdepth.load or segdepth.wrap, and got a {type(predictor).__name__}."
        )
    settings = _parse_scoring(scoring)
    examples = open_split(data, split, domain=predictor.domain).with_camera(CameraChoice(camera, fov))
    evaluation = ModelEvaluation(
        predictor.engine, examples, settings, shift=shift, known_points=known_points, seed=seed, cache=cache
    )
    result = _run(evaluation, "evaluate", out, check=check, images=images, overwrite=overwrite)
    _warn_of_seen_frames(result)
    return result


def score(
    predictions: Path,
    data: Data,
    split: str | None = None,
    out: Path | None = None,
    *,
    depth_unit: float | None = None,
    check: bool = True,
    images: bool = True,
    overwrite: bool = False,
    **scoring: Any,
) -> EvaluationResult:
    """Score a folder of .npz, .npy or PNG files. The other arguments are those of `evaluate`.

    Args:
        depth_unit: The metres of a stored 1 in .npy and PNG files of depth.
    """
    settings = _parse_scoring(scoring)
    if out is not None:
        require_apart(out, [predictions])
    evaluation = SavedEvaluation(predictions, open_split(data, split), settings, depth_unit)
    return _run(evaluation, "score", out, check=check, images=images, overwrite=overwrite)


def compare(
    paths: Sequence[Path], out: Path, protocol: str | None = None, *, images: bool = True, overwrite: bool = False
) -> dict[str, Any]:
    """Compare result folders, and write the comparison and its report to `out`. Return comparison.json's content."""
    folders = [path.parent if path.name == SCORES_FILE else path for path in paths]
    require_apart(out, folders)
    named = dict(zip(_short_names(folders), folders, strict=True))
    results = {name: read_result(folder) for name, folder in named.items()}
    examples = {name: stored_examples(folder) for name, folder in named.items()} if images else {}
    compared = comparison.compare(results, protocol)
    digests = {name: json_digest(result.scores) for name, result in results.items()}
    settings = {"results": digests, "order": list(results), "protocol": compared["protocol"]}
    with open_run_dir(out, "compare", settings, overwrite=overwrite) as folder:
        write_csv(folder.file("comparison.csv"), *comparison.csv_table(compared))
        write_json(folder.file("comparison.json"), compared)
        write_comparison_report(results, compared, examples, folder)
    return compared


def _run(
    evaluation: "Evaluation",
    command: str,
    out: str | os.PathLike[str] | None,
    *,
    check: bool,
    images: bool,
    overwrite: bool,
) -> EvaluationResult:
    """Score, in memory or else resumably in the folder `out`, with the report."""
    if out is None:
        result = evaluation.score(check=check)
        return EvaluationResult(result, evaluation.name, _examples(evaluation, result) if images else [])
    settings = evaluation.identity | result_fingerprint(evaluation.split, evaluation.scoring)
    migrate = partial(migrate_settings, evaluation.split)
    with open_run_dir(Path(out), command, settings, overwrite=overwrite, migrate=migrate) as folder:
        if folder.has(SCORES_FILE):
            log.info("%s is finished already. Pass %s to score again.", out, argument("overwrite", True))
            result = read_result(folder.path)
        else:
            result = evaluation.score(folder.file(STATE_FILE), check)
            result.write(folder)
        if folder.has(STATE_FILE):
            folder.file(STATE_FILE).unlink()
        examples = _kept_examples(evaluation, result, folder) if images else []
        write_result_report(evaluation.name, result, examples, folder)
        if not images and folder.has(EXAMPLES_FILE):
            folder.file(EXAMPLES_FILE).unlink()
    return EvaluationResult(result, evaluation.name, examples)


def _kept_examples(evaluation: "Evaluation", result: Result, folder: RunDir) -> list[ViewerExample]:
    """Return the example frames stored in the folder, creating them first if there are none."""
    if folder.has(EXAMPLES_FILE):
        return stored_examples(folder.path)
    examples = _examples(evaluation, result)
    write_examples(folder.file(EXAMPLES_FILE), examples)
    return examples


def _examples(evaluation: "Evaluation", result: Result) -> list[ViewerExample]:
    """Return the typical and the worst frames of a result, for its report."""

    def predict(example: Example) -> Prediction:
        _, batch = next(evaluation.predict([example]))
        return batch[0]

    return make_examples(evaluation.split, predict, result, evaluation.as_scored)


def _parse_scoring(settings: Mapping[str, Any]) -> Scoring:
    given = {name: value for name, value in settings.items() if value is not None}
    if isinstance(given.get("scores"), str):
        given["scores"] = [name.strip() for name in given["scores"].split(",")]
    return parse(Scoring, given, "The scoring options")


def _warn_of_seen_frames(result: EvaluationResult) -> None:
    if not (seen := result.scores["seen"]):
        return
    uses = ", ".join(f"{count} in {use}" for use, count in seen.items())
    remedy = 'The scores on the others are under "unseen"' if "unseen" in result.scores else "Evaluate on another split"
    log.warning(
        "%s has seen %d of these %d frames (%s), so its scores on them are too good. %s.",
        result.name,
        sum(seen.values()),
        result.scores["images"],
        uses,
        remedy,
    )


def _short_names(folders: Sequence[Path]) -> list[str]:
    """Return the shortest ends of the paths that tell the folders apart. A folder that comes again is numbered."""
    paths = [folder.resolve().parts for folder in folders]
    length = 1
    while len({path[-length:] for path in paths}) < len(set(paths)):
        length += 1
    counts: Counter[str] = Counter()
    names = []
    for path in paths:
        name = Path(*path[-length:]).as_posix()
        counts[name] += 1
        names.append(name if counts[name] == 1 else f"{name} ({counts[name]})")
    return names
