"""Made-up scores in which each of the paper's conclusions is true, or the opposite of true."""

from pathlib import Path

import numpy as np
import pytest

from segdepth.report.lookup import better
from segdepth.report.study.conclusions import Check, Claim, Conclusion, conclusions
from segdepth.report.study.results import BootstrapScore, StudyResults
from segdepth.study.folder import open_study
from segdepth.study.jobs import list_jobs

ACCURACY = {"single": 0, "mc-dropout-20": -1, "mc-dropout-50": -2, "sub-ensemble": 0.5, "deep-ensemble": 0}
UNCERTAINTY = ACCURACY | {"mc-dropout-20": 1, "mc-dropout-50": 1}


class MadeUp(StudyResults):
    def __init__(self, study, sign, noise=0.001):
        super().__init__(study, list_jobs(study))
        self._done, self.sign, self.noise = list_jobs(study), sign, noise

    def by_seed(self, variant):
        return {job.entry.seed: None for job in self._score_jobs(variant) if variant.size in job.sizes}

    def time(self, variant):
        return {"ratio": 20 + self.sign * variant.size, "ratio_std": 0.1, "runs": 20} if self.by_seed(variant) else {}

    def gain(self, members):
        return 1 - 1 / members

    def merit(self, variant, key):
        accuracy = key.endswith(("miou", "rmse"))
        merit = (ACCURACY if accuracy else UNCERTAINTY)[variant.method.name]
        merit += self.gain(variant.size) * (4 if variant.condition.clear else 8)
        if variant.kind == "joint":
            merit += 0.3 if key.startswith("segmentation") and not accuracy else -0.3
        rule = "median" if key.endswith("equal_share") else key.split("/")[-2]
        return merit + {"median": 1, "robust1": -0.2, "robust2": -0.4}.get(rule, 0)

    def score(self, variant, key, protocol=None):
        if not self.by_seed(variant):
            return BootstrapScore()
        value = self.sign * self.merit(variant, key) * (1 if better(key) == "higher" else -1)
        chance = np.random.default_rng([*f"{variant}{key}".encode()])
        return BootstrapScore({0: value + self.noise * np.append(0, chance.normal(size=1000))})


def judged(streets, sign, *changes, noise=0.001):
    study = open_study("paper-nyuv2", streets, Path("unused"), changes, "cpu")
    return conclusions(MadeUp(study, sign, noise))


def test_all_conclusions_hold_where_they_are_true(streets):
    assert {
        part.claim: part.verdict for each in judged(streets, 1) for part in each.parts if part.verdict != "held"
    } == {}


def test_they_fail_where_the_opposite_is_true(streets):
    ensembles, *others = judged(streets, -1)
    assert [part.verdict for part in ensembles.parts] == ["did not hold"] * 4 + ["not tested"]
    held = [part.claim for each in others for part in each.parts if part.verdict != "did not hold"]
    assert held == ["Every method puts the four rules in the same order"]


def test_gains_that_go_on_do_not_end_near_ten(streets, monkeypatch):
    monkeypatch.setattr(MadeUp, "gain", lambda self, members: members / 10)
    ensembles = judged(streets, 1)[0]
    assert (ensembles.verdict, ensembles.parts[4].verdict) == ("partly held", "did not hold")
    assert ensembles.parts[4].checks[0].value.value == pytest.approx(10 / 19)


def test_the_claims_out_of_domain_follow_the_plans_shifts(streets):
    shifts = ["fog={}", "rain={}", "shifts.dark.simulated=[1, 5]", "shifts.city.splits=[train]"]
    best, grows = judged(streets, 1, *shifts, "shifted=all")[0].parts[2:4]
    assert best.verdict == grows.verdict == "held" and "MC dropout" in best.checks[2].what
    assert [check.score for check in grows.checks if "mIoU" in check.score] == ["mIoU under dark", "mIoU under city"]
    assert ["unpaired" in check.what for check in grows.checks] == [False] * 3 + [True] * 3
    assert "level 5" in grows.checks[0].what
    assert {part.verdict for part in judged(streets, 1, *shifts[:2])[0].parts[2:4]} == {"not tested"}


def test_methods_beyond_the_papers_change_no_verdict(streets):
    class Contrary(MadeUp):
        def merit(self, variant, key):
            if variant.method.name in ACCURACY:
                return super().merit(variant, key)
            return 100 + {"mean": 1, "robust1": 2, "robust2": 3}.get(key.split("/")[-2], 0)

    others = ["shifted=all", "methods.flips=true", "methods.student=true", "methods.recipes.other.recipe=own-data"]
    results = Contrary(open_study("paper-nyuv2", streets, Path("unused"), others, "cpu"), 1)
    assert len(results.variants()) == len(ACCURACY) + 3
    assert {each.verdict for each in conclusions(results)} == {"held"}


def test_a_conclusion_fails_with_most_of_its_claims():
    yes, no = (Claim("", [Check("", "", None, verdict)]) for verdict in ("held", "did not hold"))
    assert [Conclusion("", parts).verdict for parts in ([yes, no, no], [yes, no])] == ["did not hold", "partly held"]


def test_noise_decides_nothing(streets):
    parts = [part for each in judged(streets, 1, noise=100) for part in each.parts]
    assert [part.claim for part in parts if part.verdict not in ("undecided", "not tested")] == [
        "The sub-ensemble is faster than the deep ensemble"
    ]


@pytest.mark.parametrize(
    ("rmse", "reach", "verdict"),
    [(14.9, 2.0, "undecided"), (13.2, 1.0, "undecided"), (13.3, 0.15, "held"), (14.9, 1.0, "did not hold")],
)
def test_no_loss_holds_only_within_the_margin_of_equivalence(streets, rmse, reach, verdict):
    class Noisy(MadeUp):
        def score(self, variant, key, protocol=None):
            if variant.method.name == "sub-ensemble":
                return BootstrapScore({0: np.append(rmse, rmse + np.linspace(-reach, reach, 1000))})
            return BootstrapScore({0: np.full(1001, 13.2)})

    study = open_study("paper-nyuv2", streets, Path("unused"), [], "cpu")
    check = conclusions(Noisy(study, 1))[1].parts[1].checks[1]
    assert (check.score, check.verdict) == ("depth RMSE", verdict) and "margin 0.26" in check.what


@pytest.mark.parametrize(
    ("change", "index"), [("methods.mc_dropout=[]", 2), ("models=[joint]", 3), ("methods.heads=0", 1)]
)
def test_what_a_plan_leaves_out_is_not_tested(streets, change, index):
    assert [each.verdict == "not tested" for each in judged(streets, 1, change)] == [n == index for n in range(5)]


@pytest.mark.parametrize(
    ("yes", "no", "noise", "verdict"),
    [
        (2, 0, 0, "held"),
        (1, 0, 1, "partly held"),
        (8, 1, 0, "partly held"),
        (1, 2, 0, "did not hold"),
        (0, 1, 5, "did not hold"),
        (0, 0, 2, "undecided"),
    ],
)
def test_a_claim_follows_its_checks(yes, no, noise, verdict):
    verdicts = ["held"] * yes + ["did not hold"] * no + ["undecided"] * noise
    assert Claim("", [Check("", "", None, each) for each in verdicts]).verdict == verdict
