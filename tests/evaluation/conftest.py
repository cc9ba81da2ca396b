import pytest

from segdepth.report.figures import Drawing, DrawnPanel


@pytest.fixture(autouse=True)
def _blank_charts(monkeypatch):
    """Drawing takes most of a small command's time, and tests/report covers it. The charts' data is still made."""
    monkeypatch.setattr(
        "segdepth.report.page.draw_chart",
        lambda chart, *_: Drawing(b"", "", [DrawnPanel("", "")] * len(chart.panels), {}),
    )
