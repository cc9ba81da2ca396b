"""The paper's Figure 2: scores against the number of members."""

from segdepth.evaluation.sections.lookup import column, label
from segdepth.report.blocks import Block, Details
from segdepth.report.chart import Chart, Panel, Series
from segdepth.report.table import Column, Table
from segdepth.study.methods import DEEP_ENSEMBLE
from segdepth.study.report.outcomes import Outcomes
from segdepth.study.report.quoting import Quoting
from segdepth.study.report.score_keys import ECE, triple
from segdepth.study.report.tables import intervals_note

_KEYS = (
    *("segmentation/miou", *triple("segmentation")[:2], ECE, "segmentation/nll", "segmentation/auroc"),
    *("depth/rmse", *triple("depth")[:2], "depth/nll", "depth/auroc", "depth/ause"),
)


def member_curves(outcomes: Outcomes) -> list[Block]:
    subjects = outcomes.by_size()
    if len(subjects) < 2:
        return []
    quoting, name = Quoting(outcomes, outcomes.protocol), outcomes.subject(DEEP_ENSEMBLE).label
    quotes, sizes, panels = quoting.beside(subjects[-1], "members"), [subject.size for subject in subjects], []
    for key in _KEYS:
        readings = [outcomes.reading(subject, key) for subject in subjects]
        if not all(readings):
            continue
        # The images' own noise is the same at every size, and would hide the curve.
        gains = [(reading - readings[0]).interval for reading in readings]
        bands = [ends and [readings[0].value + end for end in ends] for ends in gains]
        series = [Series(name, sizes, [reading.value for reading in readings], bands)]
        if points := {quote.values["members"]: quote.values[key] for quote in quotes if key in quote.values}:
            series.append(Series(name, list(points), list(points.values()), quoted=True))
        panels.append(Panel(f"{column(key).group}: {label(key)}", "members", label(key), series))
    caption = (
        "Each ensemble is made of the first so many members. Bands are paired 95 % intervals of the change since "
        f"the first point. Thresholds are each image's mean.{quoting.note}"
    )
    rows = [[str(subject.size), *(outcomes.reading(subject, key).cell for key in _KEYS)] for subject in subjects]
    table = Table([Column("members"), *map(column, _KEYS)], rows, intervals_note(outcomes), "members")
    return [Chart(panels, caption, "members"), Details("The table", [table.without_empty_columns()])] if panels else []
