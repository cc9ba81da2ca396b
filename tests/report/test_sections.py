"""What a report says of given results."""

import re
from dataclasses import replace

import numpy as np
import pytest
from metrics.made_up import assert_same, only, predictions, scorer
from scipy.special import softmax

from segdepth.evaluation.comparison import compare
from segdepth.metrics.results import Result, read_result
from segdepth.report.curves import percentile_curves
from segdepth.report.findings import difference_findings, result_findings
from segdepth.report.lookup import differences_in, times_of, with_protocol
from segdepth.report.paper import paper_results, quotes_for
from segdepth.report.results import caution_box
from segdepth.report.table import Measured
from segdepth.report.tables import coverage_table, headline_table, per_class, threshold_table

BATCH = predictions(images=12, size=(16, 20)) | {"ids": np.arange(12)}
NYU = {"name": "NYUv2", "split": "test"}


@pytest.fixture
def result_of(tmp_path_factory, blank_charts):
    def result_of(batch, **settings):
        counting, folder = scorer(**settings), tmp_path_factory.mktemp("result")
        counting.update(**batch)
        counting.save(folder)
        return read_result(folder)

    return result_of


@pytest.fixture
def base(result_of):
    return result_of(BATCH)


def about(result, **changes):
    return replace(result, scores=result.scores | changes)


def words(blocks):
    return [f"{item.claim} {item.evidence}" for item in blocks[0].items]


def test_one_results_findings_hold_its_figures(base):
    said, valid = " ".join(words(result_findings(base))), BATCH["labels"] != 255
    right = (BATCH["probs"].argmax(1) == BATCH["labels"])[valid]
    order = np.argsort((BATCH["probs"] * -np.log(BATCH["probs"])).sum(1)[valid])
    before, after = map(float, re.search(r"raises the accuracy from (\S+) % to (\S+) %", said).groups())
    assert (before, after) == pytest.approx(
        (100 * right.mean(), 100 * right[order[: -len(order) // 5]].mean()), abs=0.1
    )
    classes = base.scores["segmentation"]["per_class"]
    assert f"weakest classes are {classes['name'][np.argmin(classes['iou'])]} and" in said


@pytest.mark.parametrize(("sharpen", "verdict", "other"), [(3, "over", "under"), (0.2, "under", "over")])
def test_overconfidence_is_told_from_underconfidence(result_of, sharpen, verdict, other):
    changes = {"probs": softmax(sharpen * np.log(BATCH["probs"]), 1), "depth_var": BATCH["depth_var"] / sharpen**2}
    said = " ".join(words(result_findings(result_of(BATCH | changes, scores=["ece", "coverage"]))))
    assert said.count(f"{verdict}confident") == 2 and f"{other}confident" not in said


def test_an_uncertainty_that_points_the_wrong_way_is_not_praised(result_of):
    result = result_of(BATCH | {"depth_uncertainty": -BATCH["depth_var"]}, scores=["depth.aurc"])
    (said,) = words(result_findings(result))
    assert "is not shown to find the errors" in said and "lowers δ1" in said


def test_each_pair_gets_its_verdicts_and_its_times_without_a_judgement(result_of):
    errors = BATCH["depth"] - BATCH["true_depth"]
    factors = {"good": 1, "twin": 1 + np.resize([0.02, -0.02], 12)[:, None, None], "bad": 11}
    results = {
        name: result_of(
            only(BATCH, "true_depth", "ids") | {"depth": BATCH["true_depth"] + factors[name] * errors},
            scores=["rmse", "intervals"],
        )
        for name in factors
    }
    times = {"good": Measured(30.0, 2.0), "twin": Measured(29.0, 3.0)}
    (findings,) = difference_findings(differences_in(compare(results)), times)
    twin, bad, _ = findings.items
    assert (twin.claim, twin.parts) == ("twin against good: of the scores, 1 within noise.", [])
    assert twin.evidence == "Time per image (ms): 29.00 ± 3.00 against 30.00 ± 2.00."
    rmse = results["good"].scores["depth"]["rmse"]
    assert [(part.tag, part.claim) for part in bad.parts] == [("worse", f"depth RMSE +{10 * rmse:.3f}")]

    (table,) = headline_table({name: results[name] for name in times}, times)
    assert not any(cell.best for line in table.lines() for cell in line.cells) and "bold" not in table.caption
    (table,) = headline_table({name: results[name] for name in ("good", "bad")}, times)
    assert [cell.best for cell in table.lines()[0].cells] == [False, True, False] and "bold" in table.caption


def test_classes_are_aligned_by_name_and_numbered_where_a_figure_cannot_tell_them_apart():
    def result(names, ious):
        return Result({"segmentation": {"per_class": {"name": names, "pixels": [9] * 3, "iou": ious}}}, {})

    results = {
        "a": result(["道路", "建筑", "car"], [0.1, 0.2, 0.3]),
        "b": result(["car", "道路", "建筑"], [0.3, 0.1, 0.2]),
    }
    first, second = per_class(results)[0].panels[0].series
    assert first.x == second.x == ["class 0 道路", "class 1 建筑", "car"] and first.y == second.y


def test_a_result_under_the_other_protocol_is_what_scoring_under_it_gives(base, result_of):
    assert_same(with_protocol(base, "paper").scores, result_of(BATCH, protocol="paper").scores | {"joint": None})


def test_bands_and_areas_agree_with_the_scorers_own_intervals(base):
    chart, areas = percentile_curves({"base": base})
    (series,) = chart.panels[0].series
    median = base.scores["segmentation"]["intervals"]["thresholds/median/p_accurate_certain"]
    assert series.intervals[50] == pytest.approx(median)
    assert all(area.interval[0] < area.value < area.interval[1] for area in areas.rows[0][1:])


def test_the_papers_figures_stand_only_beside_the_same_data_and_protocol(base):
    def quoted(section):
        return [list(line.values) for line in section[0].lines() if line.quoted]

    classes = base.scores["segmentation"] | {"per_class": {"name": list(map(str, range(40)))}}
    ours = about(base, data=NYU, segmentation=classes)
    assert quoted(headline_table({"ours": ours}, {}))[-1][:5] == ["deep ensemble", 0.481, 0.122, None, 0.552]
    assert "scored on 12 frames, and the split has 654" in headline_table({"ours": ours}, {})[0].caption
    assert quoted(headline_table({"ours": about(ours, segmentation=None)}, {}))[0][:2] == ["single pass", 0.554]
    assert not quoted(threshold_table({"ours": ours}))
    assert quoted(threshold_table({"ours": with_protocol(ours, "paper")}))[2][:4] == [
        "single pass",
        0.810,
        0.783,
        0.698,
    ]
    for other in (
        base,
        about(base, data=NYU),
        about(ours, shift={"kind": "fog"}),
        about(ours, data=NYU | {"split": "x"}),
    ):
        assert not quotes_for([ours, other], "methods")


def test_the_papers_tables_agree_where_they_overlap():
    def quotes(*place):
        return list(paper_results(*place))

    counts = [len(quotes("Cityscapes", split, "methods")) for split in ("val", "val-fog-0.02", "val-rain-3")]
    assert counts == [15, 2, 2] and len(quotes("Cityscapes", "val-rain-3", "areas")) == 2
    for place in (("NYUv2", "test"), ("Cityscapes", "val")):
        main = {quote.method: quote.values for quote in quotes(*place, "methods") if quote.model == "SegDepthFormer"}
        for quote in quotes(*place, "thresholds"):
            shared = [key for key in quote.values if key in main[quote.method]]
            assert len(shared) == 6
            assert all(abs(quote.values[key] - main[quote.method][key]) < 0.0011 for key in shared)


def test_what_weakens_the_figures_is_said(base):
    time = {"mean_ms": 1.0, "std_ms": 0.1, "device": "cpu", "threads": 1}
    one = about(base, data={"name": "Generated streets"}, shift={"label": "simulated fog"}, time=time)
    results = {
        "one": one,
        "two": about(
            base, seen={"training": 3}, unseen={"depth": {"images": 9, "rmse": 1.5}}, time=time | {"device": "A100"}
        ),
    }
    said = " ".join(caution_box(results)[0].lines)
    for part in (
        "generated scenes",
        "one is scored with simulated fog",
        "two has seen 3",
        "On the 9 that it has not seen, the RMSE (m) of two is 1.500",
        "Only 12",
        "different hardware",
    ):
        assert part in said
    assert not times_of(results) and len(times_of({"a": one, "b": one})) == 2
    assert not caution_box({"plain": about(base, images=100, seen={})})


def test_a_calibrated_models_targets_are_judged_by_their_intervals(base):
    def block(coverage, risk):
        ends = {"coverage_per_image": [coverage - 0.02, coverage + 0.02]}
        reached = {"coverage_per_image": coverage, "set_size": 1.5, "interval_width": 2, "risk": risk}
        return {
            "calibrated": {"level": 0.9, "target_risk": 0.1, "kept": 0.5 * bool(risk), "intervals": ends, **reached}
        }

    scores = {"segmentation": block(0.89, 0.05), "depth": block(0.8, None)}
    findings = result_findings(Result(scores, {}))[0].items
    assert [finding.tag for finding in findings] == ["missed, within the noise", "missed", "met", ""]
    assert findings[-1].claim == "None of the depths is trusted."
    assert coverage_table({"one": Result(scores, {})})[0].rows[0][1:] == [
        "≥ 0.9",
        Measured(0.89, interval=[0.87, 0.91]),
        "missed, within the noise",
    ]
    assert not coverage_table({"base": base})
