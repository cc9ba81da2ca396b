"""What is scored, and by which conventions."""

import difflib
from typing import Any, Literal

from pydantic import Field, PositiveFloat, field_validator

from segdepth.core.config import Settings, parse
from segdepth.core.errors import SegdepthError
from segdepth.metrics import depth, segmentation
from segdepth.metrics.score import Score

Protocol = Literal["masked", "paper"]
Alignment = Literal["scale", "affine", "inverse-affine"]
ClassMeasure = Literal["auto", "total", "aleatoric", "epistemic", "confidence", "own"]
DepthMeasure = Literal["auto", "total", "aleatoric", "epistemic", "relative", "own"]

PROTOCOLS: tuple[Protocol, ...] = ("masked", "paper")
TASKS = ("segmentation", "depth")
THRESHOLDED = ("thresholds", "patches", "percentiles")
BY_TASK: dict[str, tuple[Score[Any], ...]] = {"segmentation": segmentation.SCORES, "depth": depth.SCORES}
# A name that both tasks have has one formula.
BY_NAME = {score.name: score for scores in BY_TASK.values() for score in scores}
# The names that `scores` takes, for each part of scores.json.
SCORES = {task: (*(score.name for score in BY_TASK[task]), *THRESHOLDED, "intervals") for task in TASKS} | {
    "joint": ("joint",)
}
_EIGEN_SIZE, _EIGEN_WINDOW = (480, 640), (slice(45, 471), slice(41, 601))


class Scoring(Settings):
    """The settings of a scoring run. `Scorer` documents each of them."""

    protocol: Protocol = "masked"
    scores: tuple[str, ...] | None = None
    class_uncertainty: ClassMeasure = "auto"
    depth_uncertainty: DepthMeasure = "auto"
    robust_factors: tuple[float, ...] = Field((), max_length=100)
    class_threshold: float | None = None
    depth_threshold: float | None = None
    bins: int = Field(15, ge=1, le=1000)
    depth_bands: tuple[PositiveFloat, ...] = Field((1.0, 2.0, 5.0, 10.0, 20.0, 50.0), max_length=1000)
    eigen_crop: bool = False
    align: Alignment | None = None

    @field_validator("scores")
    @classmethod
    def _known(cls, scores: tuple[str, ...] | None) -> tuple[str, ...] | None:
        plain = list(dict.fromkeys(name for names in SCORES.values() for name in names))
        known = plain + [f"{task}.{name}" for task in TASKS for name in SCORES[task]]
        for name in scores or ():
            if name not in known:
                close = difflib.get_close_matches(name.lower(), known, n=1)
                hint = f"did you mean {close[0]}?" if close else f"choose from {', '.join(plain)}"
                raise ValueError(f"{name!r} is no score ({hint})")
        if scores == ():
            raise ValueError("name at least one score, or leave the setting out to get all")
        return scores

    @field_validator("robust_factors", "depth_bands")
    @classmethod
    def _ascending(cls, values: tuple[float, ...]) -> tuple[float, ...]:
        return tuple(sorted(set(values)))

    def under(self, protocol: str | None) -> "Scoring":
        """Return the same settings with that protocol, if one is given."""
        return self if protocol is None else parse(Scoring, self.model_dump() | {"protocol": protocol}, "Scoring")

    def wanted(self, part: str) -> frozenset[str]:
        """Return the names of the scores to compute for "segmentation", "depth" or "joint"."""
        asked = self.scores or SCORES[part]
        return frozenset(name for name in SCORES[part] if name in asked or f"{part}.{name}" in asked)

    def chosen(self, task: str) -> list[Score[Any]]:
        """Return the wanted scores of "segmentation" or "depth"."""
        wanted = self.wanted(task)
        return [score for score in BY_TASK[task] if score.name in wanted]

    def needs(self, task: str) -> bool:
        """Return whether any wanted score needs the predictions for "segmentation" or "depth"."""
        return bool(self.wanted(task) - {"intervals"} or self.wanted("joint"))

    def band_edges(self, depth_range: tuple[float, float]) -> tuple[float, ...]:
        """Return the edges of the distance bands in metres, from one end of the range to the other."""
        low, high = depth_range
        return (low, *(edge for edge in self.depth_bands if low < edge < high), high)

    def factors(self) -> dict[str, float]:
        """Return the factor of each robust rule, by the rule's name."""
        return {f"robust{factor:g}": factor for factor in (1.0, 2.0, *self.robust_factors)}

    def depth_window(self, size: tuple[int, ...], source: str) -> tuple[slice, slice]:
        """Return the rows and columns in which depth is scored, for an image of that (height, width)."""
        if not self.eigen_crop:
            return slice(None), slice(None)
        if size != _EIGEN_SIZE:
            raise SegdepthError(
                f"The Eigen crop is defined for NYUv2's 640×480 pixels, and the truth for {source} has "
                f"{size[1]}×{size[0]}. Score without it."
            )
        return _EIGEN_WINDOW

    def fixed(self, task: str) -> float | None:
        """Return the task's threshold for the rule "fixed", if one is set."""
        return self.class_threshold if task == "segmentation" else self.depth_threshold

    def rules(self, part: str) -> list[str]:
        """Return the names of the threshold rules, in the order in which they are counted."""
        has_fixed = all(self.fixed(task) is not None for task in (TASKS if part == "joint" else (part,)))
        return ["mean", "median", *self.factors(), *(["fixed"] if has_fixed else [])]
