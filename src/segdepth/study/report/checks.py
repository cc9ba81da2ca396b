"""How a claim is judged: by checks that each hold, fail, or lie within the noise."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from segdepth.evaluation.sections.lookup import better, label
from segdepth.report.blocks import Block, Details, Finding
from segdepth.report.labels import ARROWS, listing
from segdepth.report.table import Column, Heading, Row, Table, Value
from segdepth.study.report.readings import Reading

Change = Literal["better", "worse", "not better", "not worse"]
Verdict = Literal["held", "did not hold", "within noise", "partly held", "not tested"]


@dataclass(frozen=True)
class Check:
    """
    Attributes:
        score: Such as "class AUROC".
        what: What `value` is, such as "deep ensemble of 10 − single pass".
    """

    score: str
    what: str
    value: Value
    verdict: Verdict


@dataclass(frozen=True)
class ClaimPart:
    claim: str
    checks: Sequence[Check]

    @property
    def verdict(self) -> Verdict:
        counts = Counter(check.verdict for check in self.checks)
        yes, no = counts["held"], counts["did not hold"]
        if no and (not yes or 2 * no > counts.total()):
            return "did not hold"
        if yes:
            return "held" if not no and 2 * yes > counts.total() else "partly held"
        return "within noise" if counts else "not tested"

    @property
    def finding(self) -> Finding:
        kinds = {"held": "Yes", "did not hold": "No", "within noise": "Within the noise"}
        found = {word: [each.score for each in self.checks if each.verdict == kind] for kind, word in kinds.items()}
        answers = [f"{word} for {listing(scores)}." for word, scores in found.items() if scores]
        return Finding(f"{self.claim}.", " ".join(answers), self.verdict)


@dataclass(frozen=True)
class Conclusion:
    claim: str
    parts: Sequence[ClaimPart]

    @property
    def verdict(self) -> Verdict:
        counts = Counter(part.verdict for part in self.parts if part.checks)
        if len(counts) < 2:
            return next(iter(counts), "not tested")
        partly = (counts["held"] or counts["partly held"]) and 2 * counts["did not hold"] <= counts.total()
        return "partly held" if partly else "did not hold"

    @property
    def finding(self) -> Finding:
        limited = self.verdict == "held" and not all(part.checks for part in self.parts)
        return Finding(self.claim, "", self.verdict + " where tested" * limited, [part.finding for part in self.parts])


def score_name(key: str) -> str:
    name = label(key).removesuffix(" (m)")
    return name if name in ("mIoU", "ECE", "RMSE") else f"{'depth' if key.startswith('depth') else 'class'} {name}"


def gain_of(key: str, difference: Reading) -> int:
    """1 if a difference in that score is an improvement beyond the noise, −1 if the opposite, and otherwise 0."""
    return difference.side() * (1 if better(key) == "higher" else -1)


def expect(key: str, what: str, difference: Reading, change: Change, where: str = "") -> list[Check]:
    """No check if the difference is missing. A claim that there is no change holds unless one is shown."""
    if not difference:
        return []
    side = gain_of(key, difference) * (1 if change.endswith("better") else -1)
    verdict = judge(side)
    if change.startswith("not") and difference.interval:
        verdict = "did not hold" if side > 0 else "held"
    what = f"{score_name(key)}{ARROWS[better(key)]}{where}: {what}"
    return [Check(score_name(key) + where, what, difference.cell, verdict)]


def judge(side: int) -> Verdict:
    return "held" if side > 0 else "did not hold" if side < 0 else "within noise"


def checks_table(conclusions: Sequence[Conclusion]) -> list[Block]:
    rows: list[Row] = []
    for part in (part for conclusion in conclusions for part in conclusion.parts if part.checks):
        rows += [Heading(part.claim), *([check.what, check.value, check.verdict] for check in part.checks)]
    caption = (
        "A check holds if its paired 95 % interval lies on the side that the claim says, and does not if it lies on "
        "the other. A claim of no change holds unless a change is shown. Intervals are not widened for their number."
    )
    table = Table([Column("check"), Column("value", digits=4, signed=True), Column("verdict")], rows, caption, "checks")
    return [Details("Every check, with its figures", [table])] if rows else []
