import pytest

from segdepth.report.figures import Drawing, DrawnPanel


@pytest.fixture
def blank_charts(monkeypatch):
    """Skip drawing, which takes most of a small report's time. The charts' data is still made."""
    monkeypatch.setattr(
        "segdepth.report.page.draw_chart",
        lambda chart, *_: Drawing(b"", "", [DrawnPanel("", "")] * len(chart.panels), {}),
    )
