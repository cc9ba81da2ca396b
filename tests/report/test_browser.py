"""The report of `score`, in a real browser."""

import json

import numpy as np
import pytest
from evaluation import scenes
from report.browser import PROGRAM, Browser
from report.reading import HOSTILE

from segdepth.data.check import open_split
from segdepth.evaluation.comparison import compare_folders
from segdepth.evaluation.saved import score_saved
from segdepth.metrics.settings import Scoring
from segdepth.report.blocks import Page, Section
from segdepth.report.page import write_report
from segdepth.report.table import Column, Measured, Table
from segdepth.storage.run_dir import open_run_dir

pytestmark = pytest.mark.skipif(PROGRAM is None, reason="chromium is not on the PATH")

BATCH, IDS, CLASSES = scenes.frames(), ["<b>&_=1+1", "=1+1", "$x$", "long" * 30], HOSTILE[:5]
_HIDDEN = """[...document.querySelectorAll('canvas[aria-label=prediction]')].map((canvas) => {
  const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext('2d');
  copy.drawImage(canvas, 0, 0);
  const { data } = copy.getImageData(0, 0, canvas.width, canvas.height);
  return Array.from({ length: data.length / 4 }, (_, i) => data.slice(4 * i, 4 * i + 3).join() === '40,44,52');
})"""


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    root = tmp_path_factory.mktemp("reports")
    description = scenes.write_dataset(root / "data", BATCH, IDS) / "dataset.toml"
    description.write_text(description.read_text().replace(json.dumps(scenes.NAMES), json.dumps(CLASSES)))
    split = open_split(root / "data", None)
    for name, scoring in (("<b>&_=1+1", Scoring()), ("other", Scoring(scores=("rmse",)))):
        keys = scenes.PREDICTED if name != "other" else ["depth"]
        score_saved(scenes.write_predictions(root / "saved" / name, BATCH, IDS, keys), split, scoring, root / name)
    compare_folders([root / "<b>&_=1+1", root / "other"], root / "both")
    return root / "<b>&_=1+1/report.html", root / "both/report.html"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    browser = Browser(tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


def texts(browser, selector):
    return browser.run(f"[...document.querySelectorAll({selector!r})].map((each) => each.textContent)")


def shown_frame(browser):
    return IDS.index(browser.run("document.querySelector('[aria-pressed=true]').lastChild.data"))


def expected(index, hidden_percent):
    """For each task, the accuracy of the rest as it should read, and the map of hidden pixels."""
    frame = {key: values[index] for key, values in BATCH.items()}
    probs, depth, truth = frame["probs"].astype(float), frame["depth"], frame["true_depth"]
    classes = -(probs * np.log(probs)).sum(0), frame["labels"] != 255, probs.argmax(0) == frame["labels"]
    depths = frame["depth_var"], (truth >= 0.5) & (truth <= 60), (depth < 1.25 * truth) & (truth < 1.25 * depth)
    for uncertainty, valid, right in (classes, depths):
        hidden = uncertainty > np.percentile(uncertainty[valid], 100 - hidden_percent, method="lower")
        yield f"{100 * right[valid & ~hidden].mean() + 1e-9:.1f} %", hidden.ravel().tolist()


def test_the_keyboard_moves_the_slider_and_the_numbers_and_pixels_follow(browser, reports):
    browser.open(reports[0], 1300)
    first = shown_frame(browser)
    assert texts(browser, "output b") == [accuracy for accuracy, _ in expected(first, 0)]
    assert not np.any(browser.run(_HIDDEN))

    browser.run("document.querySelector('input').focus()")
    for _ in range(30):
        browser.press("ArrowRight", 39)
    assert texts(browser, ".slider label b") == ["30 %"]
    assert list(zip(texts(browser, "output b"), browser.run(_HIDDEN), strict=True)) == list(expected(first, 30))

    browser.run("document.querySelector('[aria-pressed=false]').click()")
    browser.settle()
    assert (second := shown_frame(browser)) != first
    assert list(zip(texts(browser, "output b"), browser.run(_HIDDEN), strict=True)) == list(expected(second, 30))
    assert not browser.errors()


def test_the_pointer_names_the_class_under_it(browser, reports):
    browser.open(reports[0], 1300)
    labels = BATCH["labels"][shown_frame(browser)]
    box = browser.run(
        "{ const it = document.querySelector('canvas'); it.scrollIntoView({ block: 'center' });"
        "it.getBoundingClientRect().toJSON() }"
    )
    for label, name in (*enumerate(CLASSES), (255, "no truth")):
        row, column = (np.argwhere(labels == label)[0] + 0.5) / labels.shape
        place = {"x": box["left"] + column * box["width"], "y": box["top"] + row * box["height"]}
        browser.call("Input.dispatchMouseEvent", type="mouseMoved", **place)
        assert texts(browser, ".layers figcaption b")[0] == name


@pytest.mark.parametrize("which", [0, 1])
def test_it_fits_a_phone_works_offline_and_keeps_names_as_text(browser, reports, which):
    browser.open(reports[which], 380)
    browser.run("document.querySelectorAll('details').forEach((each) => { each.open = true })")
    assert browser.run("document.documentElement.scrollWidth - document.documentElement.clientWidth") == 0
    assert min(browser.run("[...document.querySelectorAll('.panels use')].map((it) => it.getBBox().width)")) > 150
    requests = {each["request"]["url"] for each in browser.seen("Network.requestWillBeSent")}
    assert {url for url in requests if not url.startswith(("data:", "blob:"))} == {reports[which].as_uri()}
    assert not browser.errors()
    for place in ("th", "svg text", ".key span"):
        assert set(CLASSES) <= set(texts(browser, place))
    assert "<b>&_=1+1" in texts(browser, "option") and not browser.run("document.querySelector('b b, li > b > *')")


def test_the_widest_table_of_a_study_fits_a_laptop(browser, tmp_path):
    titles = ["mIoU", "p(acc|cer)", "p(unc|inacc)", "ECE", "NLL", "AUROC"] * 2
    columns = [Column("members"), *(Column(title, better="higher", signed=True) for title in titles)]
    table = Table(columns, [["10", *[Measured(-0.123, interval=(-10.234, -0.012))] * len(titles)]])
    with open_run_dir(tmp_path, "study", {}) as out:
        browser.open(write_report(Page("", [Section("", [table])]), out), 1366)
    assert browser.run("{ const it = document.querySelector('.scroll'); it.scrollWidth - it.clientWidth }") == 0


def test_a_comparison_switches_to_a_result_without_uncertainty(browser, reports):
    browser.open(reports[1], 1300)
    browser.run("document.querySelector('select').focus()")
    browser.press("ArrowDown", 40)
    browser.settle()
    (reading,) = texts(browser, "output")
    assert reading.startswith(f"Depth: {list(expected(shown_frame(browser), 0))[1][0]} of all pixels (no uncertainty")
    assert not browser.errors()
