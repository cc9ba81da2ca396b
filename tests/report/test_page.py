"""The blocks, and the files that are written from them."""

import csv
import errno
import math
import re
import shutil
import subprocess
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from report.reading import HOSTILE, Document
from scipy.spatial.distance import pdist

from segdepth.core.domain import Domain, appearances
from segdepth.core.errors import SegdepthError
from segdepth.report.blocks import Caution, Chart, Details, Facts, Finding, Findings, Page, Panel, Section, Series
from segdepth.report.figures import styles_for
from segdepth.report.page import write_report
from segdepth.report.table import Column, Heading, Measured, Quoted, Table
from segdepth.storage.run_dir import open_run_dir


def write(folder, *blocks, word="Title"):
    with open_run_dir(folder, "test", {}) as out:
        write_report(Page(word, [Section(word, blocks), Section("Empty", [])], word), out)
    return Document(folder)


def files(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("[!.]*.*")}


def table_of(word, name="table"):
    rows = [
        Heading(word),
        [word, Measured(1.0, 0.1, (0.5, 1.5), word)],
        [word, Measured(0.2, interval=(0.1, 0.3))],
        Quoted([word, word]),
    ]
    return Table([Column(word), Column(word, word, "higher")], rows, word, name)


def chart_of(words):
    points = [Series(word, [1, 30], [0, 1], [(0, 1), None]) for word in words]
    bars = [Series(words[0], words, range(len(words)), quoted=True)]
    return Chart([Panel(words[0], words[1], words[2], points, "points", log_x=True), Panel("", "", "", bars, "bars")])


def line_chart(name="lines"):
    return Chart([Panel("", "x", "y", [Series("one", [0, 1, 2], [0, None, 1], [(0, 1), None, (0, 2)])])], name=name)


def cells_of(values, **settings):
    rows = [value if isinstance(value, Heading | Quoted) else [value] for value in values]
    return [line.cells[0] for line in Table([Column("", **settings)], rows).lines()]


@pytest.mark.parametrize("word", HOSTILE)
def test_a_users_words_stay_text_on_the_page_and_in_csv(tmp_path, word):
    def page(folder, word):
        blocks = [word, Findings([Finding(word, word, word)]), Caution(word, [word]), Facts({word: {word: [word]}})]
        return write(folder, *blocks, Details(word, [table_of(word)]), word=word)

    plain, odd = page(tmp_path / "plain", "PLAIN"), page(tmp_path / "odd", word)
    assert [(e.tag, e.text.replace("PLAIN", word)) for e in plain.elements] == [(e.tag, e.text) for e in odd.elements]
    (path,) = (tmp_path / "odd/tables").glob("*.csv")
    header, *lines = csv.reader(path.read_text().splitlines())
    assert header[1] == lines[0][0] == lines[0][1] == "'" * word.startswith("=") + word


def test_a_users_words_stay_text_in_a_chart(tmp_path):
    document = write(tmp_path, chart_of([*HOSTILE, "\0猫"]))
    for word in HOSTILE:
        assert word in document.texts("text") and word in document.text
    assert not document.all("b") and not document.all("i") and len(document.all("script")) == 1
    assert "_under" in document.texts("text")[-len(HOSTILE) - 2 :], "the legend of the PDF"
    assert files(tmp_path)["figures/figure.pdf"].startswith(b"%PDF")


def test_latex_has_no_command_of_the_users(tmp_path):
    write(tmp_path, table_of("\\input{x} <b>&_%\n$x$"))
    (latex,) = (path.read_text() for path in tmp_path.glob("tables/*.tex"))
    assert r"\textbackslash{}input\{x\} \textless{}b\textgreater{}\&\_\%" in latex and r"\$x\$" in latex
    assert r"\input" not in latex and r"{\bfseries 1.000 $\pm$ 0.100" in latex
    assert r"{\tiny 0.500 to 1.500}" in latex and "(paper)}" in latex


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_latex_compiles_and_fits_the_page_of_an_article(tmp_path):
    odd = [table_of(word, f"odd-{index}") for index, word in enumerate([*HOSTILE, "[1] #~^|δ−é", "*"])]
    titles = ["mIoU", "p(acc|cer)", "p(unc|inacc)", "ECE", "runs/a_long_name_without_a_space", "AUROC"]
    columns = [Column(title, group, "higher", 4, signed=True) for group in ("Classes", "Depth") for title in titles]
    cell = Measured(-10.123, interval=(-10.234, -0.012), remark="within noise")
    wide = Table(
        [Column("method"), *columns], [Heading("a part " * 20), *[["name " * 9, *[cell] * 12]] * 40], name="wide"
    )
    capitals = Table([Column("W" * 90)] * 2, [Heading("W" * 90), ["W" * 90] * 2], name="capitals")
    write(tmp_path, wide, capitals, *odd)
    tables = "\n\n".join(f"\\input{{tables/{path.name}}}" for path in tmp_path.glob("tables/*.tex"))
    source = f"\\documentclass{{article}}\\usepackage{{booktabs}}\\begin{{document}}{tables}\\end{{document}}"
    (tmp_path / "all.tex").write_text(source)
    finished = subprocess.run(["pdflatex", "-interaction=nonstopmode", "all.tex"], cwd=tmp_path, capture_output=True)
    assert finished.returncode == 0 and b"Overfull" not in finished.stdout, finished.stdout.decode(errors="replace")


def test_a_wide_latex_table_is_split_and_keeps_every_value_and_verdict(tmp_path):
    cells = [Measured(index + 0.5, interval=(index, index + 1.0), remark="worse") for index in range(12)]
    write(tmp_path, Table([Column("result"), *[Column("score")] * 12], [["ours", *cells]]))
    latex = (tmp_path / "tables/table.tex").read_text()
    assert latex.count("ours") == latex.count(r"\begin{tabular}") > 1 and latex.count("worse") == 12
    assert re.findall(r"\d+\.500", latex) == [f"{index}.500" for index in range(12)]


def test_names_without_glyphs_can_be_told_apart_in_a_pdf(tmp_path):
    def figure(folder, names):
        series = [Series(name, [0, 1], [0, 1]) for name in names]
        return write(folder, Chart([Panel("", "x", "y", series)]))

    page = figure(tmp_path / "chinese", ["基线", "集成"])
    figure(tmp_path / "latin", ["result 1 ", "result 2 "])
    assert "result 1 基线 result 2 集成" in page.text
    assert files(tmp_path / "chinese")["figures/figure.pdf"] == files(tmp_path / "latin")["figures/figure.pdf"]


def test_the_page_holds_its_own_downloads(tmp_path):
    downloads = write(tmp_path, line_chart(), table_of("é")).downloads()
    beside = {name.partition("/")[2]: content for name, content in files(tmp_path).items() if "/" in name}
    assert downloads == beside and len(beside) == 3


def test_csv_holds_unrounded_values_with_their_intervals_and_source(tmp_path):
    rows = [["ours", Measured(-1 / 3, interval=(-0.5, 0.25))], Quoted(["theirs", 0.5]), ["none", math.nan]]
    write(tmp_path, Table([Column("result"), Column("RMSE", "Depth")], rows))
    assert list(csv.reader((tmp_path / "tables/table.csv").read_text().splitlines())) == [
        ["result", "Depth: RMSE", "Depth: RMSE low", "Depth: RMSE high", "source", "format"],
        ["ours", str(-1 / 3), "-0.5", "0.25", "measured", "1"],
        ["theirs", "0.5", "", "", "paper", "1"],
        ["none", "", "", "", "measured", "1"],
    ]


def test_the_same_page_gives_the_same_bytes_whatever_matplotlibs_settings(tmp_path):
    document = write(tmp_path / "one", line_chart(), line_chart("more"), table_of("caf\udce9"))
    with matplotlib.rc_context({"text.usetex": True, "lines.markeredgewidth": 5}):
        write(tmp_path / "two", line_chart(), line_chart("more"), table_of("caf\udce9"))
        assert matplotlib.rcParams["text.usetex"] and matplotlib.rcParams["svg.hashsalt"] is None
    assert files(tmp_path / "one") == files(tmp_path / "two")

    ids = [element.attributes["id"] for element in document.elements if "id" in element.attributes]
    links = {value for e in document.elements for name, value in e.attributes.items() if name in ("src", "href")}
    assert len(set(ids)) == len(ids) and document.texts("h2") == ["Title"]
    assert {link for link in links if not link.startswith("data:")} <= {f"#{each}" for each in ids}
    assert {"name": "segdepth-format", "content": "1"} in [element.attributes for element in document.all("meta")]


def test_an_earlier_reports_files_go_and_a_users_stay(tmp_path):
    write(tmp_path, line_chart("old"), table_of("", "old"), table_of("", "kept"))
    (tmp_path / "tables/mine.csv").write_text("mine")
    write(tmp_path, table_of("", "kept"))
    assert set(files(tmp_path)) == {"report.html", "tables/kept.csv", "tables/kept.tex", "tables/mine.csv"}
    before = files(tmp_path)
    with pytest.raises(SegdepthError, match="was not written by segdepth"):
        write(tmp_path, table_of("changed", "kept"), table_of("", "mine"))
    assert files(tmp_path) == before


def test_a_full_disk_removes_nothing_of_the_earlier_report(tmp_path, monkeypatch):
    write(tmp_path, table_of("", "old"))
    before, replace = files(tmp_path), Path.replace

    def full_at_the_page(self, target):
        if target.name == "report.html":
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(self, target)

    monkeypatch.setattr(Path, "replace", full_at_the_page)
    with pytest.raises((OSError, SegdepthError), match="No space"):
        write(tmp_path, table_of("", "new"))
    assert before.items() <= files(tmp_path).items()


def around(value, reach=0.01):
    return Measured(value, interval=(value - reach, value + reach))


@pytest.mark.parametrize(
    ("values", "best"),
    [
        ([math.nan, around(0.2), None, "failed", around(0.1)], [4]),
        ([around(0.1), around(0.115), around(0.3)], []),
        ([around(0.1), around(0.2), around(0.3, reach=0.25)], []),
        ([Measured(5.0, 0.1), Measured(4.0, 0.1)], []),
        ([around(0.1), around(0.2), Measured(0.3)], []),
        ([around(0.2), None], []),
        ([around(0.3), around(0.2), Quoted([0.1])], [1]),
        ([around(0.1), around(0.2), Heading("other"), around(0.4), around(0.3)], [0, 3]),
    ],
)
def test_only_a_lead_beyond_the_noise_is_highlighted(values, best):
    assert [index for index, cell in enumerate(cells_of(values, better="lower")) if cell.best] == best


def test_how_values_read():
    cells = cells_of([12345, 0.126, -1.5, -0.001, None, math.nan, Measured(17.9, 0.3), "n/a"], digits=2)
    assert [cell.text for cell in cells] == ["12,345", "0.13", "−1.50", "0.00", "–", "–", "17.90 ± 0.30", "n/a"]
    assert cells_of([Measured(0.5, interval=(-1.0, 2.0))], digits=1, signed=True)[0][:2] == ("+0.5", "−1.0 to +2.0")


def test_a_method_looks_the_same_in_every_chart_and_differs_in_more_than_colour():
    styles = styles_for([chart_of(list("abc")), chart_of(list("cdefghijklmnop"))])
    assert list(styles) == list("abcdefghijklmnop")
    assert len({(style.marker, style.dashes) for style in styles.values()}) == len(styles)


def test_made_up_class_colours_stay_apart_with_any_vision_and_given_ones_are_kept():
    def nearest(colours):
        return min(pdist(seen).min() for seen in appearances(np.array(colours)))

    assert appearances(np.array([[255, 0, 0]]))[0, 0] == pytest.approx([53.2, 80.1, 67.2], abs=0.1)
    domain = Domain("", tuple(map(str, range(40))))
    assert nearest(domain.colours) > 8
    assert Domain("", ("a",), ((1, 2, 3),)).colours == ((1, 2, 3),)
