"""The scores of one model on one dataset, and saving them with their report."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from segdepth.core.errors import SegdepthError, argument
from segdepth.metrics.results import SCORES_FILE, Result, depth_conditions, flat_scores
from segdepth.storage.files import read_json
from segdepth.storage.fingerprint import json_digest
from segdepth.storage.run_dir import open_run_dir

if TYPE_CHECKING:
    from segdepth.evaluation.examples import ViewerExample

_IN_REPR = ("segmentation/miou", "segmentation/ece", "depth/rmse", "depth/delta1")


class EvaluationResult:
    """The scores of a model on a dataset, as `segdepth.evaluate` returns them.

    Attributes:
        name: The model's name, or that of the folder of predictions.
        scores: The content of scores.json.
    """

    def __init__(self, result: Result, name: str = "predictions", examples: Sequence["ViewerExample"] = ()) -> None:
        self.name, self._result, self._examples = name, result, list(examples)

    @property
    def scores(self) -> dict[str, Any]:
        return self._result.scores

    def flat(self) -> dict[str, float]:
        """Return the scores as floats by names such as "segmentation/miou", for a logger."""
        return flat_scores(self.scores)

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write scores.json, the scores of each image and report.html. `segdepth compare` reads the folder."""
        # These import matplotlib, which is slow, and which scoring alone does not need.
        from segdepth.evaluation.examples import EXAMPLES_FILE, REPORT_FILE, write_examples
        from segdepth.report.results import write_result_report

        out = Path(folder)
        if (out / SCORES_FILE).is_file() and not overwrite:
            if read_json(out / SCORES_FILE) != self.scores:
                raise SegdepthError(
                    f"{out} already holds a result. Choose another folder, or pass {argument('overwrite', True)}."
                )
            if (out / REPORT_FILE).is_file():
                return
        command = "evaluate" if "model" in self.scores else "score"
        with open_run_dir(out, command, {"scores": json_digest(self.scores)}, overwrite=overwrite) as run_dir:
            self._result.write(run_dir)
            if self._examples:
                write_examples(run_dir.file(EXAMPLES_FILE), self._examples)
            write_result_report(self.name, self._result, self._examples, run_dir)

    def __repr__(self) -> str:
        flat = self.flat()
        shown = [f"{name.partition('/')[2]}={flat[name]:.4g}" for name in _IN_REPR if name in flat]
        shown += [f"{name}={value!r}" for name, value in depth_conditions(self.scores["depth"]).items()]
        parts = [repr(self.name), f"images={self.scores['images']}", *shown]
        return f"EvaluationResult({', '.join(parts)})"
