"""The report and its examples in the folders of `evaluate`, `score` and `compare`."""

import base64
import csv
import io
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from evaluation import scenes
from metrics.made_up import predictions
from PIL import Image
from report.reading import Document

from segdepth import SegdepthError
from segdepth.core.domain import Domain
from segdepth.core.prediction import Prediction
from segdepth.data.layouts import open_dataset
from segdepth.evaluation.examples import ViewerExample, depth_view, stored_examples
from segdepth.metrics.counting import BatchCounter
from segdepth.metrics.results import read_result
from segdepth.metrics.settings import SCORES, Scoring
from segdepth.report.labels import score_name
from segdepth.report.results import viewer

pytestmark = pytest.mark.usefixtures("blank_charts")
IDS = [f"frame-{index}" for index in range(7)]
BATCH = predictions(images=len(IDS), size=(12, 16))


@pytest.fixture
def score(cli, tmp_path):
    data = scenes.write_dataset(tmp_path / "data", BATCH, IDS)
    saved = scenes.write_predictions(tmp_path / "saved", BATCH, IDS)

    def score(*arguments, out="out"):
        finished = cli("score", saved, "--data", data, "--out", tmp_path / out, *arguments)
        assert finished.code == 0 and "report.html" in finished.out, finished.err
        return tmp_path / out

    return score


def holds_frames(folder):
    return (folder / "exhibits.npz").exists(), bool(Document(folder).examples())


def test_examples_are_the_median_and_worst_frames_with_the_scorers_counts(score):
    out = score("--class-uncertainty", "confidence", "--depth-uncertainty", "relative")
    examples, rows = stored_examples(out), read_result(out).rows
    chosen = {reason: IDS.index(each.id) for each in examples for reason in each.reason.split(", ")}
    with (out / "images.csv").open() as file:
        lines = list(csv.DictReader(file))
    for noun, column, sign in (("classes", "segmentation/pixel_accuracy", 1), ("depth", "depth/rmse", -1)):
        order = np.argsort([sign * float(line[column]) for line in lines], kind="stable")
        assert [chosen[f"{word} {noun}"] for word in ("worst", "second worst", "typical")] == list(order[[0, 1, 3]])
    assert chosen["middle of the split"] == 3
    for example in examples:
        for task, view in zip(("segmentation", "depth"), example.views, strict=True):
            kept, wrong = rows[task]["certain"][IDS.index(example.id), 0, 0, 4:-1].T
            assert (view.kept, view.kept_right) == (kept.tolist(), (kept - wrong).tolist())


def test_counts_are_of_the_full_size_and_the_scored_window():
    truth = torch.ones(480, 640)
    depth = truth + (torch.arange(640) == 100)
    metrics = BatchCounter(Domain("", depth_range=(0.1, 10)), Scoring(eigen_crop=True))
    view = depth_view(metrics, Prediction(depth=depth, depth_var=depth), truth, (3, 4))
    assert (view.pixels, view.right, view.kept[99], view.kept_right[99]) == (426 * 560, *[426 * 559] * 3)


def test_a_rerun_rewrites_only_the_report_with_or_without_frames(score):
    out = score()
    first = {path: path.read_bytes() for path in out.rglob("[!.]*.*")}
    written = (out / "scores.json").stat().st_mtime_ns
    assert holds_frames(out) == (True, True)
    assert holds_frames(score("--no-images")) == (False, False)
    assert '"photo"' not in (out / "report.html").read_text()
    (out / "report.html").unlink()  # as after a kill
    score()
    assert {path: path.read_bytes() for path in out.rglob("[!.]*.*")} == first
    assert (out / "scores.json").stat().st_mtime_ns == written


def test_compare_shows_stored_frames_unless_told_not_to(score, cli, tmp_path):
    results = score(out="one"), score("--no-images", "--scores", "rmse", "--protocol", "paper", out="two")
    command = "compare", *results, "--protocol", "paper", "--out", tmp_path / "both"
    assert cli(*command).code == 0
    document = Document(tmp_path / "both")
    assert list(document.examples()) == ["one"] and "two against one: of the scores, 1 within noise." in document.text
    with (tmp_path / "both/tables/thresholds.csv").open() as file:
        shown = float(next(csv.DictReader(file))["Classes: PAvPU"])
    compared = scenes.read(tmp_path / "both", "comparison.json")
    assert compared["segmentation"] is None
    assert shown == scenes.read(score("--protocol", "paper"))["segmentation"]["thresholds"]["mean"]["pavpu"]

    (results[0] / "exhibits.npz").write_bytes(b"damaged")
    assert "exhibits.npz is truncated" in cli(*command).err
    assert cli(*command, "--no-images").code == 0 and holds_frames(tmp_path / "both") == (False, False)


def test_a_comparison_leads_with_every_score_that_differs(score, cli, tmp_path):
    # The labels and the depths stay, so only scores of the uncertainty differ.
    blurred = BATCH | {
        "probs": 0.5 * BATCH["probs"] + 0.5 / BATCH["probs"].shape[1],
        "depth_var": 50 * BATCH["depth_var"],
    }
    saved = scenes.write_predictions(tmp_path / "blurred", blurred, IDS)
    one, two, both = score("--no-images", out="one"), tmp_path / "two", tmp_path / "both"
    assert cli("score", saved, "--data", tmp_path / "data", "--no-images", "--out", two).code == 0
    assert cli("compare", one, two, "--out", both).code == 0
    comparison, document = scenes.read(both, "comparison.json"), Document(both)
    verdicts = {
        f"{task}/{name}": entry["differences"][0]["verdict"]
        for task in ("segmentation", "depth")
        for name, entry in comparison[task]["scores"].items()
    }
    counts, latex = Counter(verdicts.values()), (both / "tables/differences.tex").read_text()
    findings = document.text.partition("two against one")[2].partition("A score is better or worse")[0]
    assert counts["worse"] and findings.startswith(f": of the scores, {counts['worse']} worse")
    for key, verdict in verdicts.items():
        assert verdict is None or (f"{score_name(key)} " in findings) >= (verdict != "within noise"), key
    assert "mIoU" not in findings and latex.count("worse") == counts["worse"]


def test_any_one_score_makes_a_report(score):
    for name in sorted({name for names in SCORES.values() for name in names} - {"intervals", "delta2", "delta3"}):
        text = Document(score("--scores", name, "--no-images", out=name)).text
        assert "How this was measured" in text and "None" not in text and "nan" not in text.split(), name


def test_evaluate_shows_the_shifted_image_and_records_how_it_was_made(cli, trained, streets, tmp_path):
    finished = cli("evaluate", trained, "--data", streets, "--shift", "dark:5", "--device", "cpu", "--out", tmp_path)
    assert finished.code == 0, finished.err
    document, scores = Document(tmp_path), scenes.read(tmp_path)
    for part in ("generated scenes", "simulated darkness", "Recipe of pair", "optimizer.learning_rate 0.005"):
        assert part in document.text
    assert ("promises.csv" in document.downloads()) == ("calibrated" in scores["depth"])
    assert scores["environment"]["versions"]["numpy"] == np.__version__
    assert f"hardware.processor {' '.join(scores['environment']['hardware']['processor'].split())}" in document.text
    example, split = document.examples()["pair"][0], open_dataset(streets).split()
    shown = np.array(Image.open(io.BytesIO(base64.b64decode(example["photo"]))))
    assert shown.mean() < 0.7 * split[split.ids.index(example["id"])].image.float().mean()


def test_many_results_share_the_viewers_budget():
    large = ViewerExample("a", "worst", (1, 1), bytes(200_000), [])
    _, block = viewer({name: [large, replace(large, id="b")] * 3 for name in "abcde"} | {"none": []})
    assert {name: len(each) for name, each in block.examples.items()} == dict.fromkeys("abcde", 3)


def test_examples_of_a_later_release_are_refused(tmp_path):
    np.savez(tmp_path / "exhibits.npz", format=2)
    with pytest.raises(SegdepthError, match="Upgrade segdepth"):
        stored_examples(tmp_path)
