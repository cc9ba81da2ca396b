"""The report of a small study with two seeds."""

import csv
import shutil

import pytest
from report.reading import Document

from segdepth.report.figures import Drawing, DrawnPanel

PLAN = ["seeds=[0,1]", "models=[joint]", "methods.members=2", "methods.curve=[]", "methods.mc_dropout=[]"]
PLAN += ["methods.heads=0", "fog.simulated=[]", "rain.simulated=[]", "scoring.scores=[miou,rmse,intervals]"]


def test_the_page_names_the_paper_averages_seeds_and_judges_only_real_data(cli, streets, quick, tmp_path, monkeypatch):
    charts = {}

    def keep(chart, _):
        charts[chart.name] = chart
        return Drawing(b"", "", [DrawnPanel("", "")] * len(chart.panels), {})

    monkeypatch.setattr("segdepth.report.page.draw_chart", keep)
    data, out = shutil.copytree(streets, tmp_path / "data"), tmp_path / "out"
    changes = [f"--set={change}" for change in (*PLAN, *(f"training.{each}" for each in quick))]

    def run():
        finished = cli("study", "demo", "--data", data, "--out", out, "--device", "cpu", "--no-images", *changes)
        assert finished.code == 0, finished.err
        return finished.out, Document(out).text

    printed, page = run()
    assert "gives no verdict on the paper" in page and "Ensembles are best" not in printed + page
    assert "compared only on mIoU and depth RMSE." in page
    assert "Landgraf et al." in page and "The number of members Compare the paper's Figure 2." in page

    with (out / "tables/methods.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    points = charts["time"].panels[-1].series
    assert [point.y[0] for point in points] == pytest.approx([float(row["Depth: RMSE (m)"]) for row in rows])
    assert [point.x[0] for point in points] == pytest.approx([float(row["Time: × single pass"]) for row in rows])
    assert f"(single passes): {points[1].x[0]:.2f} ±" in page

    description = data / "dataset.toml"
    description.write_text(description.read_text().replace("Generated streets", "Our streets"))
    printed, page = run()
    assert "Ensembles are best" in printed and "Ensembles are best" in page and "margin of equivalence" in page
