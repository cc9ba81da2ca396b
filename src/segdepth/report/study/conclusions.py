"""The paper's five conclusions, each tested on this study's results."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Literal

from scipy.stats import t as student

from segdepth.metrics.settings import TASKS
from segdepth.report.blocks import Block, Details, Finding
from segdepth.report.labels import ARROWS, listing, rule_label, score_name
from segdepth.report.lookup import better
from segdepth.report.study.results import (
    ACCURACY,
    ALL_METHODS,
    ECE,
    EQUAL_SHARE,
    ERROR_DETECTION,
    RULES,
    UNCERTAINTY,
    BootstrapScore,
    StudyResults,
    Variant,
    change_under_shift,
    joint_against_single_task,
    paper_keys,
)
from segdepth.report.table import Column, Heading, Measured, Row, Table, Value
from segdepth.study.matrix import CLEAR, DEEP_ENSEMBLE, SINGLE, STUDENT, SUB_ENSEMBLE, Condition

Change = Literal["better", "worse", "not better", "not worse"]
Verdict = Literal["held", "did not hold", "undecided", "partly held", "not tested"]

# The margins of equivalence, within which a score counts as unchanged.
_MARGIN, _RELATIVE_RMSE_MARGIN = 0.01, 0.02
_NEAR_TEN = range(8, 13)
_LITTLE_LEFT = 0.1  # of the whole gain
RULES_OF_JUDGING = (
    "Flips, scales, the student and other recipes are not among the paper's methods, and take no part in these checks. "
    "A check holds if its 95 % interval lies on the side that the claim says, does not hold if it lies on the "
    "other, and is otherwise undecided. A claim of no loss or no gain holds only if the interval also rules out a "
    f"change of {_MARGIN:g}, or of {100 * _RELATIVE_RMSE_MARGIN:g} % in RMSE: the margin of equivalence. A claim holds "
    "if all its checks do. Intervals are paired unless a check says otherwise, and are not widened for their number."
)


@dataclass(frozen=True)
class Check:
    """The test of a claim on one score.

    Attributes:
        score: Such as "class AUROC".
        what: What `value` is, such as "deep ensemble of 10 − single pass".
    """

    score: str
    what: str
    value: Value
    verdict: Verdict


@dataclass(frozen=True)
class Claim:
    """One of the claims that a conclusion makes."""

    claim: str
    checks: Sequence[Check]

    @property
    def verdict(self) -> Verdict:
        return _combined([check.verdict for check in self.checks])

    @property
    def finding(self) -> Finding:
        answers = []
        for verdict, answer in (("held", "Yes"), ("did not hold", "No"), ("undecided", "Undecided")):
            if scores := [check.score for check in self.checks if check.verdict == verdict]:
                answers.append(f"{answer} for {listing(scores)}.")
        return Finding(f"{self.claim}.", " ".join(answers), self.verdict)


@dataclass(frozen=True)
class Conclusion:
    """One of the paper's conclusions, with the claims that it is split into."""

    claim: str
    parts: Sequence[Claim]

    @property
    def verdict(self) -> Verdict:
        return _combined([part.verdict for part in self.parts if part.checks])

    @property
    def finding(self) -> Finding:
        limited = self.verdict == "held" and not all(part.checks for part in self.parts)
        tag = "held where tested" if limited else self.verdict
        return Finding(self.claim, "", tag, [part.finding for part in self.parts])


def checks_table(conclusions: Sequence[Conclusion]) -> list[Block]:
    """Return a collapsed table of every check."""
    rows: list[Row] = []
    for part in (part for conclusion in conclusions for part in conclusion.parts if part.checks):
        rows += [Heading(part.claim), *([check.what, check.value, check.verdict] for check in part.checks)]
    columns = [Column("check"), Column("value", digits=4, signed=True), Column("verdict")]
    return [Details("Every check, with its figures", [Table(columns, rows, name="checks")])] if rows else []


def _combined(verdicts: Sequence[Verdict]) -> Verdict:
    """Combine the verdicts of several checks or claims into one."""
    counts = Counter(verdicts)
    supported, failed = counts["held"] + counts["partly held"], counts["did not hold"]
    if not verdicts:
        return "not tested"
    if counts["held"] == len(verdicts):
        return "held"
    if failed and (not supported or 2 * failed > len(verdicts)):
        return "did not hold"
    return "partly held" if supported else "undecided"


def _verdict(side: int) -> Verdict:
    return "held" if side > 0 else "did not hold" if side < 0 else "undecided"


def _sign(key: str) -> int:
    """Return 1 for a score that is better when higher, and −1 for the others."""
    return 1 if better(key) == "higher" else -1


def _check(
    key: str, what: str, difference: BootstrapScore, change: Change, where: str = "", margin: float = _MARGIN
) -> list[Check]:
    """Return the check that `difference` shows `change`, or nothing if the difference is missing."""
    if not difference:
        return []
    direction = _sign(key) if change.endswith("better") else -_sign(key)
    verdict = _verdict(direction * difference.side())
    if change.startswith("not"):
        within_margin = direction * difference.side(of=direction * margin) < 0
        verdict = "did not hold" if verdict == "held" else "held" if within_margin else "undecided"
        what += f" (margin {margin:.2g})"
    name = score_name(key)
    return [Check(name + where, f"{name}{ARROWS[better(key)]}{where}: {what}", difference.cell, verdict)]


def conclusions(results: StudyResults) -> list[Conclusion]:
    """Return the five conclusions with their verdicts."""
    return [test(results) for test in (_ensembles, _sub_ensembles, _mc_dropout, _multi_task, _thresholds)]


def _ensembles(results: StudyResults) -> Conclusion:
    """Test the paper's conclusion on deep ensembles."""
    parts = [
        Claim("The deep ensemble is the paper's most accurate method", _against_the_best_rival(results, ACCURACY)),
        Claim("It has the best uncertainty of them", _against_the_best_rival(results, UNCERTAINTY)),
        Claim("It is the best of those that were scored out of domain", list(_best_out_of_domain(results))),
        Claim("Its lead over one model grows out of domain", list(_growing_lead(results))),
        Claim("It gains little after about ten members", list(_near_ten(results))),
    ]
    return Conclusion("Ensembles are best, most of all out of domain, and the gains end near ten members.", parts)


def _sub_ensembles(results: StudyResults) -> Conclusion:
    """Test the paper's conclusion on sub-ensembles."""
    heads, single = results.variant(SUB_ENSEMBLE), results.variant(SINGLE)
    parts = [
        Claim("The sub-ensemble is faster than the deep ensemble", list(_faster(results, heads))),
        Claim("It is no less accurate than one model", _against(results, heads, single, ACCURACY, "not worse")),
        Claim("Its uncertainty is better than one model's", _against(results, heads, single, UNCERTAINTY, "better")),
    ]
    return Conclusion("Sub-ensembles are the cheap alternative.", parts)


def _mc_dropout(results: StudyResults) -> Conclusion:
    """Test the paper's conclusion on MC dropout."""
    rates, single = [each for each in results.variants() if each.method.rate], results.variant(SINGLE)

    def at_each_rate(keys: Sequence[str], change: Change) -> list[Check]:
        checks = (_against(results, each, single, keys, change, f" at {100 * each.method.rate:g} %") for each in rates)
        return [check for each in checks for check in each]

    rising = _against(results, rates[-1], rates[0], ACCURACY, "worse") if len(rates) > 1 else []
    parts = [
        Claim("It is better calibrated than a single pass", at_each_rate([ECE], "better")),
        Claim("It is less accurate", at_each_rate(ACCURACY, "worse")),
        Claim("The highest rate is less accurate than the lowest", rising),
    ]
    return Conclusion("MC dropout calibrates well but costs accuracy, most at 50 %.", parts)


def _multi_task(results: StudyResults) -> Conclusion:
    """Test the paper's conclusion on multi-task learning."""

    def checks(keys: Sequence[str], change: Change) -> list[Check]:
        differences = {key: joint_against_single_task(results, key).get(ALL_METHODS, BootstrapScore()) for key in keys}
        what = "both tasks − one, over the methods"
        return [check for key, each in differences.items() for check in _check(key, what, each, change)]

    parts = [
        Claim("It improves the uncertainty of the classes", checks((ECE, *ERROR_DETECTION["segmentation"]), "better")),
        Claim("It does not improve that of the depth", checks(ERROR_DETECTION["depth"], "not better")),
        Claim("It costs accuracy", checks(ACCURACY, "worse")),
    ]
    claim = (
        "Multi-task learning improves the uncertainty of segmentation but not of depth, and costs a little accuracy."
    )
    return Conclusion(claim, parts)


def _thresholds(results: StudyResults) -> Conclusion:
    """Test the paper's conclusion on the choice of threshold."""
    parts = [
        Claim("Every method puts the four rules in the same order", list(_same_order(results))),
        Claim("The median scores highest", list(_median_highest(results))),
        Claim("A threshold of its kind is still better at an equal share kept", list(_at_equal_share(results))),
    ]
    return Conclusion("The threshold affects every method alike, and the median is the best default.", parts)


def _against(
    results: StudyResults, first: Variant, second: Variant, keys: Sequence[str], change: Change, where: str = ""
) -> list[Check]:
    """Check, for each score in `keys`, that `first` differs from `second` as `change` claims."""
    checks = []
    for key in keys:
        if baseline := results.score(second, key):
            margin = _RELATIVE_RMSE_MARGIN * baseline.value if key == "depth/rmse" else _MARGIN
            difference = results.score(first, key) - baseline
            checks += _check(key, f"{first.label} − {second.label}", difference, change, where, margin)
    return checks


def _against_the_best_rival(results: StudyResults, keys: Sequence[str], condition: Condition = CLEAR) -> list[Check]:
    checks, ensemble = [], results.variant(DEEP_ENSEMBLE, condition)
    where = f" under {condition.table}" if condition.table else ""
    others = _trained_apart(results, condition)
    for key in keys:
        if values := {each: _sign(key) * score.value for each in others if (score := results.score(each, key))}:
            rival = max(values, key=values.__getitem__)
            checks += _against(results, ensemble, rival, [key], "better", where)
    return checks


def _best_out_of_domain(results: StudyResults) -> Iterator[Check]:
    for condition in filter(None, map(results.heaviest, results.shifts())):
        yield from _against_the_best_rival(results, (*ACCURACY, *UNCERTAINTY), condition)


def _growing_lead(results: StudyResults) -> Iterator[Check]:
    for condition in filter(None, map(results.heaviest, results.shifts())):
        ensemble, single = (results.variant(name, condition) for name in (DEEP_ENSEMBLE, SINGLE))
        what = f"ensemble − single pass ({results.condition_label(condition)}), less the same in domain"
        if not results.is_paired(condition):
            what += " (other frames, unpaired)"
        for key in (*ACCURACY, ECE):
            growth = change_under_shift(results, ensemble, key) - change_under_shift(results, single, key)
            yield from _check(key, what, growth, "better", f" under {condition.table}")


def _near_ten(results: StudyResults) -> Iterator[Check]:
    """Check, for each score that gains at all, that less than a tenth of the gain comes after about ten members."""
    variants = results.by_size()
    candidates = [each for each in variants[:-1] if each.size in _NEAR_TEN]
    if not candidates or variants[0].size != 1:
        return
    near = min(candidates, key=lambda each: abs(each.size - 10))
    for key in (*ACCURACY, *(key for task in TASKS for key in (f"{task}/nll", *paper_keys(task)[:2]))):
        one, ten, most = (results.score(each, key) for each in (variants[0], near, variants[-1]))
        if (gain := most - one) and gain.side() == _sign(key) and (left := (most - ten) / gain):
            what = (
                f"{score_name(key)}: the share of the gain from 1 to {variants[-1].size} that comes after {near.size}"
                f" (margin {_LITTLE_LEFT:g})"
            )
            yield Check(score_name(key), what, left.cell, _verdict(-left.side(_LITTLE_LEFT)))


def _faster(results: StudyResults, variant: Variant) -> Iterator[Check]:
    """Check that a method is faster than the deep ensemble, by a 95 % t interval."""
    ensemble = results.variant(DEEP_ENSEMBLE)
    if (own := results.time(variant)) and (other := results.time(ensemble)):
        saved = other["ratio"] - own["ratio"]
        error = sum(each["ratio_std"] ** 2 / each["runs"] for each in (own, other)) ** 0.5
        reach = student.ppf(0.975, min(own["runs"], other["runs"]) - 1) * error
        what = f"time ↓, in single passes: {variant.label} − {ensemble.label}"
        cell = Measured(-saved, interval=(-saved - reach, -saved + reach))
        yield Check("time", what, cell, _verdict(int(saved > reach) - int(saved < -reach)))


def _same_order(results: StudyResults) -> Iterator[Check]:
    """Check that all methods order each pair of rules the same way, beyond the noise."""
    variants = _comparable(results)
    for task in TASKS:
        for keys in zip(*(paper_keys(task, rule) for rule in RULES), strict=True):
            scores = [[results.score(variant, key) for key in keys] for variant in variants]
            if len(variants) > 1 and all(map(all, scores)):
                pairs = combinations(range(len(keys)), 2)
                orders = [{(each[i] - each[j]).side() for each in scores} for i, j in pairs]
                swaps = sum({1, -1} <= sides for sides in orders)
                side = -1 if swaps else int(not any(0 in sides for sides in orders))
                name = score_name(keys[0]).removesuffix(" (mean)")
                yield Check(name, f"{name}: pairs of rules that two methods order differently", swaps, _verdict(side))


def _median_highest(results: StudyResults) -> Iterator[Check]:
    for task in TASKS:
        for place, key in enumerate(paper_keys(task, "median")[:2]):
            others = {rule: _over_methods(results, paper_keys(task, rule)[place]) for rule in RULES if rule != "median"}
            if all(others.values()):
                rival = max(others, key=lambda rule: others[rule].value)
                difference = _over_methods(results, key) - others[rival]
                yield from _check(key, f"median − {rule_label(rival)}, over the methods", difference, "better")


def _at_equal_share(results: StudyResults) -> Iterator[Check]:
    for task in TASKS:
        for rule in (rule for rule in RULES if rule != "median"):
            key, name = paper_keys(task, rule)[1], rule_label(rule)
            even = f"{task}/thresholds/{rule}/{EQUAL_SHARE}"
            difference = _over_methods(results, even) - _over_methods(results, key)
            for check in _check(key, f"a percentile − {name}, over the methods", difference, "better"):
                yield replace(check, score=f"{'depth' if task == 'depth' else 'classes'} against “{name}”")


def _over_methods(results: StudyResults, key: str) -> BootstrapScore:
    return BootstrapScore.pooled(results.score(variant, key) for variant in _trained_apart(results))


def _comparable(results: StudyResults, condition: Condition = CLEAR) -> list[Variant]:
    """Return the methods that the verdicts compare: all but test-time augmentation, the student and other recipes."""
    return [
        each
        for each in results.variants(condition=condition)
        if not (each.method.recipe or each.method.augmentation or each.method.name == STUDENT)
    ]


def _trained_apart(results: StudyResults, condition: Condition = CLEAR) -> list[Variant]:
    """Return the methods that are independent repeats of one network. The deep ensemble holds the single model."""
    comparable = _comparable(results, condition)
    return [each for each in comparable if each.method.name == SINGLE or each.method.has_own_models]
