"""What calibrated models promise, and what they reach."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from segdepth.evaluation.sections.lookup import Results, find
from segdepth.evaluation.sections.tables import filled
from segdepth.metrics.settings import TASKS
from segdepth.report.blocks import Block, Finding
from segdepth.report.labels import COVERAGE_LABELS, TASK_LABELS
from segdepth.report.table import Column, Heading, Measured, Row, Table, percent

_CAPTION = (
    "A class set or a depth interval covers a pixel if it holds the truth. Coverage and the rate of false alarms are "
    "guaranteed in expectation over images like the calibration frames; the share of wrong pixels among the trusted is "
    "only estimated. On other images none of the promises need hold."
)


class _Outcome(NamedTuple):
    label: str
    reached: Measured
    relation: str = ""
    promised: float | None = None

    @property
    def verdict(self) -> str:
        if self.promised is None or self.reached.value is None:
            return ""
        sign = 1 if self.relation == "≥" else -1
        if sign * self.reached.value >= sign * self.promised:
            return "met"
        near = any(sign * end >= sign * self.promised for end in self.reached.interval or ())
        return "missed, within the noise" if near else "missed"


def coverage_table(results: Results) -> list[Block]:
    rows: list[Row] = []
    for name, result in results.items():
        lines: list[Row] = [
            [
                each.label,
                "" if each.promised is None else f"{each.relation} {each.promised:.3g}",
                each.reached,
                each.verdict,
            ]
            for each in _outcomes(result.scores).values()
        ]
        rows += [Heading(name), *lines] if lines and len(results) > 1 else lines
    return filled(Table([*map(Column, ("score", "promised", "reached", "verdict"))], rows, _CAPTION, "promises"))


def coverage_findings(scores: Mapping[str, Any]) -> Iterator[Finding]:
    outcomes = {key: each for key, each in _outcomes(scores).items() if each.reached.value is not None}
    values = {key: each.reached.value or 0.0 for key, each in outcomes.items()}
    for task, nouns, size, unit in (
        ("segmentation", "class sets", "set_size", "classes"),
        ("depth", "calibrated depth intervals", "interval_width", "m"),
    ):
        if (cover := outcomes.get(key := f"{task}/coverage_per_image")) and cover.promised:
            claim = f"The {nouns} hold the truth for {percent(values[key])} of an image's pixels."
            evidence = (
                f"Promised: {percent(cover.promised)}. On average they span {values[f'{task}/{size}']:.2f} {unit}."
            )
            yield Finding(claim, evidence, cover.verdict)
    for task, nouns in zip(TASKS, ("labels", "depths"), strict=True):
        if (risk := outcomes.get(key := f"{task}/risk")) and risk.promised:
            evidence = f"Target: {percent(risk.promised)}. {percent(values[f'{task}/kept'])} of the pixels are trusted."
            yield Finding(f"{percent(values[key])} of the trusted {nouns} are wrong.", evidence, risk.verdict)
        elif values.get(f"{task}/kept") == 0:
            yield Finding(f"None of the {nouns} is trusted.", "No pixel is certain enough for the target risk.")
    if (alarm := outcomes.get("unfamiliar")) and alarm.promised:
        evidence = f"Of frames like the calibration frames, at most {percent(alarm.promised)} should be."
        yield Finding(f"{percent(values['unfamiliar'])} of the frames are called unfamiliar.", evidence)


def _outcomes(scores: Mapping[str, Any]) -> dict[str, _Outcome]:
    outcomes = {}
    for task in TASKS:
        block = find(scores, f"{task}/calibrated") or {}
        for name, (label, relation, key) in COVERAGE_LABELS.items():
            if block.get(key) or block.get(name) is not None:
                reached = Measured(block[name], interval=find(block, f"intervals/{name}"))
                outcomes[f"{task}/{name}"] = _Outcome(
                    f"{TASK_LABELS[task]}: {label}", reached, relation, block.get(key)
                )
    if alarm := scores.get("unfamiliar"):
        reached = Measured(alarm["share"], interval=alarm["interval"])
        outcomes["unfamiliar"] = _Outcome("Share of unfamiliar frames", reached, "≤", alarm["false_alarms"])
    return outcomes
