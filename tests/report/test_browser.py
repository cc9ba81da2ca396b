"""The report of `score`, in a real browser."""

import json
from dataclasses import replace

import numpy as np
import pytest
from evaluation import scenes
from report.browser import PROGRAM, Browser
from report.reading import HOSTILE

from segdepth.api.evaluation import compare, score
from segdepth.evaluation.examples import stored_examples
from segdepth.report.blocks import Finding, Findings, Page, Section, Viewer
from segdepth.report.page import write_report
from segdepth.report.table import Column, Measured, Table
from segdepth.storage.run_dir import open_run_dir

pytestmark = pytest.mark.skipif(PROGRAM is None, reason="neither google-chrome nor chromium is on the PATH")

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
    for name, keys, scoring in (("<b>&_=1+1", scenes.PREDICTED, {}), ("other", ["depth"], {"scores": ["rmse"]})):
        saved = scenes.write_predictions(root / "saved" / name, BATCH, IDS, keys)
        score(saved, root / "data", out=root / name, **scoring)
    compare([root / "<b>&_=1+1", root / "other"], root / "both")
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


def test_the_arrow_keys_read_pixels_and_rounded_values_say_so(browser, reports):
    browser.open(reports[0], 1300)
    frame = shown_frame(browser)
    row, column = (side // 2 for side in BATCH["labels"][frame].shape)
    browser.run("document.querySelector('input').focus()")
    browser.press("Tab", 9)
    for step in range(1, 4):
        browser.press("ArrowRight", 39)
        label, depth = (BATCH[key][frame, row, column + step] for key in ("labels", "depth"))
        values = texts(browser, ".layers figcaption b")
        assert (
            values[0] == ("no truth" if label == 255 else CLASSES[label]) and values[0] in texts(browser, ".pixel")[0]
        )
        assert values[5][0] in "≈≤≥" and float(values[5].split()[1]) == pytest.approx(depth, rel=0.1)


def open_page(browser, folder, width, *blocks):
    with open_run_dir(folder, "study", {}) as out:
        browser.open(write_report(Page("", [Section("", blocks)]), out), width)


@pytest.mark.parametrize(
    ("width", "media", "cut"), [(1366, "screen", False), (390, "screen", True), (680, "print", False)]
)
def test_the_widest_table_fits_or_says_that_more_follows(browser, tmp_path, width, media, cut):
    titles = ["mIoU", "p(acc|cer)", "p(unc|inacc)", "ECE", "NLL", "AUROC"] * 2
    columns = [Column("members"), *(Column(title, better="higher", signed=True) for title in titles)]
    browser.call("Emulation.setEmulatedMedia", media=media)
    open_page(browser, tmp_path, width, Table(columns, [["10", *[Measured(-0.123, interval=(-10.234, -0.012))] * 12]]))
    browser.run("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    right = browser.run("document.querySelector('table').getBoundingClientRect().right")
    hint = browser.run("document.querySelector('.more').checkVisibility()")
    browser.call("Emulation.setEmulatedMedia", media="")
    assert (right > width, hint) == (cut, cut)


def test_worse_stands_out(browser, tmp_path):
    open_page(browser, tmp_path, 1300, Findings([Finding("", tag=tag) for tag in ("worse", "better", "within noise")]))
    grounds = browser.run("[...document.querySelectorAll('.tag')].map((tag) => getComputedStyle(tag).backgroundColor)")
    assert grounds[0] != grounds[1] == grounds[2]


def test_switching_the_result_keeps_the_frame(browser, reports, tmp_path):
    a, b, c = (replace(stored_examples(reports[0].parent)[0], id=name) for name in IDS[:3])
    open_page(browser, tmp_path, 1300, Viewer({"one": [a, b], "two": [c, b]}))

    def switch(key, code):
        browser.run("document.querySelector('select').focus()")
        browser.press(key, code)
        browser.settle()
        return shown_frame(browser), len(texts(browser, "canvas"))

    assert switch("ArrowDown", 40) == (0, 0) and texts(browser, ".views p")[0].endswith("only for: one.")
    assert switch("ArrowUp", 38) == (0, 8)
    browser.run("document.querySelectorAll('.frames button')[1].click()")
    assert switch("ArrowDown", 40) == (1, 8) and not browser.errors()


def test_a_comparison_switches_to_a_result_without_uncertainty(browser, reports):
    browser.open(reports[1], 1300)
    browser.run("document.querySelector('select').focus()")
    browser.press("ArrowDown", 40)
    browser.settle()
    (reading,) = texts(browser, "output")
    assert reading.startswith(f"Depth: {list(expected(shown_frame(browser), 0))[1][0]} of all pixels (no uncertainty")
    assert not browser.errors()
