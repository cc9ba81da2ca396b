"""What a study's report says first: its reservations, and which method is best."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import combinations
from typing import Any

from segdepth.evaluation.sections.compared_findings import IMAGE_NOISE, MAIN_SCORES, compared_findings
from segdepth.evaluation.sections.lookup import Times, better
from segdepth.evaluation.sections.provenance import cautions
from segdepth.report.blocks import Block, Caution, Finding, Findings
from segdepth.report.labels import listing
from segdepth.report.table import Measured
from segdepth.study.report.checks import gain_of
from segdepth.study.report.outcomes import Outcomes
from segdepth.study.report.readings import Reading
from segdepth.study.report.score_keys import KIND_LABELS


def reservations(outcomes: Outcomes) -> list[Block]:
    """Jobs that failed or are not done, and whatever else a reader must know first."""
    statuses, blocks = outcomes.statuses, list[Block]()
    states = Counter(status.state for status in statuses.values() if status.state != "done")
    if states:
        lines = [f"{name} failed: {each.reason}" for name, each in statuses.items() if each.state == "failed"]
        lines = [line.replace(f"{outcomes.study.out}{os.sep}", "") for line in lines]
        counts = listing([f"{count} {state}" for state, count in states.items()])
        lines.append(f"Of {len(statuses)} jobs, {states.total()} have no result ({counts}). The report has the rest.")
        blocks.append(Caution("Jobs have failed" if states["failed"] else "This study is not finished", lines))
    general = cautions({each.label: outcomes.first(each) for each in outcomes.subjects()})
    lines = [line for block in general if isinstance(block, Caution) for line in block.lines] + list(_limits(outcomes))
    return blocks + [Caution("Read with care", lines)] * bool(lines)


def best_methods(outcomes: Outcomes) -> list[Block]:
    """Of the main model."""
    subjects = outcomes.subjects()
    compared = {
        key: _compared(key, {each.label: reading for each in subjects if (reading := outcomes.reading(each, key))})
        for key in MAIN_SCORES
    }
    noise = IMAGE_NOISE if len(outcomes.study.plan.seeds) == 1 else "The noise is that of the images and of the seeds."
    blocks = compared_findings(compared, relative_times(outcomes), noise)
    items = [_capitalised(item) for block in blocks if isinstance(block, Findings) for item in block.items]
    about = f"These findings compare the methods of the model for {KIND_LABELS[outcomes.matrix.main].lower()}."
    return [about, Findings(items)] if items else []


def relative_times(outcomes: Outcomes) -> Times:
    """The main model's methods, in single passes."""
    times = {each.label: outcomes.time(each) for each in outcomes.subjects()}
    return {name: Measured(time["ratio"], time["ratio_std"]) for name, time in times.items() if time}


def _compared(key: str, readings: Mapping[str, Reading]) -> dict[str, Any]:
    """As an entry of comparison.json, but over all seeds."""
    pairs = []
    for baseline, name in combinations(readings, 2):
        difference = readings[name] - readings[baseline]
        ends = difference.interval if difference else None
        verdict = ends and ("within noise", "better", "worse")[gain_of(key, difference)]
        pair = {"result": name, "baseline": baseline, "difference": readings[name].value - readings[baseline].value}
        pairs.append(pair | {"interval": ends, "verdict": verdict})
    values = {name: {"value": reading.value} for name, reading in readings.items()}
    return {"better": better(key), "values": values, "differences": pairs}


def _capitalised(finding: Finding) -> Finding:
    """Here a sentence may begin with a method's name, which is ours and not a user's."""
    capitalise = partial(re.sub, r"(^|\. )[a-z]", lambda start: start[0].upper())
    return Finding(capitalise(finding.claim), capitalise(finding.evidence))


def _limits(outcomes: Outcomes) -> Iterator[str]:
    study = outcomes.study
    if len(study.plan.seeds) == 1:
        yield "Each model was trained once. Intervals show the noise of the choice of frames, and not that of training."
    if absent := [KIND_LABELS[kind].lower() for kind in study.plan.models if kind not in outcomes.matrix.kinds]:
        yield f"The data lacks a task, so the plan's models for {listing(absent)} are left out."
    if not outcomes.matrix.simulates and (study.plan.fog.simulated or study.plan.rain.simulated):
        yield "The data has no depth, so no fog or rain is simulated."
    if study.recipe.frozen:
        yield (
            "The encoder is frozen. All members share it, so they differ less and cost less than whole networks, and "
            "MC dropout drops only after it."
        )
    if study.plan.data.height:
        yield f"Frames are trained on and scored at a height of at most {study.plan.data.height} pixels."
    if simulated := dict.fromkeys(each.weather for each in outcomes.matrix.conditions() if each.shift):
        yield f"The study simulates {listing(list(simulated))}. A simulation is no measurement in real conditions."
