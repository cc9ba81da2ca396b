"""How results came about, and what a reader must know before trusting them."""

from collections.abc import Iterator, Mapping
from typing import Any

from segdepth.data.streets.classes import DOMAIN as GENERATED
from segdepth.evaluation.sections.lookup import Results, find, having, times_of
from segdepth.metrics.settings import TASKS
from segdepth.report.blocks import Block, Caution, Details, Facts

_FEW_FRAMES = 30
_PROTOCOLS = {
    "masked": "Protocol “masked”: pixels without truth count nowhere, and counts are pooled over the split.",
    "paper": (
        "Protocol “paper”, a reconstruction of the paper's: in the threshold scores, pixels without truth enter the "
        "threshold and count as inaccurate, and ratios are averaged over images. Elsewhere they count nowhere."
    ),
}
_INTERVALS = (
    "Intervals come from 1,000 resamplings of the images. They show how much a score depends on the choice of frames, "
    "and not how much it would change if a model were trained again."
)


def data_label(scores: Mapping[str, Any]) -> str:
    """Such as "NYUv2, test, with simulated rain, level 2"."""
    place = ", ".join(filter(None, (find(scores, "data/name"), find(scores, "data/split")))) or "unnamed data"
    return place + (f", with {label}" if (label := find(scores, "shift/label")) else "")


def cautions(results: Results) -> list[Block]:
    """Generated scenes, simulated shifts, frames that a model has seen, and whatever else weakens the figures."""
    lines = list(dict.fromkeys(_cautions(results)))
    return [Caution("Read with care", lines)] if lines else []


def provenance(results: Results, recipes: Mapping[str, Mapping[str, Any]] | None = None) -> list[Block]:
    """The protocol, then settings, recipes, versions and hardware. `recipes` add to those that the results record."""
    protocols = dict.fromkeys(result.scores["protocol"] for result in results.values())
    blocks: list[Block] = [" ".join([*(_PROTOCOLS[protocol] for protocol in protocols), _INTERVALS])]
    blocks += _folded("What was scored", {name: _subject(result.scores) for name, result in results.items()})
    blocks += _folded("Settings of the scores", having(results, "settings"))
    recorded = {
        f"{name}: {model}" if len(results) > 1 else model: recipe
        for name, each in having(results, "recipes").items()
        for model, recipe in each.items()
    }
    blocks += [Details(f"Recipe of {name}", [Facts(each)]) for name, each in {**recorded, **(recipes or {})}.items()]
    environments = {name: result.scores.get("environment") or {"recorded": False} for name, result in results.items()}
    return blocks + _folded("Versions and hardware", environments)


def _cautions(results: Results) -> Iterator[str]:
    if GENERATED.name in having(results, "data/name").values():
        yield "These are generated scenes, not real data. The scores say nothing of real images."
    for name, label in having(results, "shift/label").items():
        yield f"{name} is scored with {label}. A simulation is no measurement in real conditions."
    for name, seen in having(results, "seen").items():
        if seen:
            uses = ", ".join(f"{count} in {use}" for use, count in seen.items())
            yield f"{name} has seen {sum(seen.values())} of these frames ({uses}), so its scores are too good."
    if (fewest := min(having(results, "images").values(), default=_FEW_FRAMES)) < _FEW_FRAMES:
        yield f"Only {fewest} frame{'s are' if fewest > 1 else ' is'} scored, which is too few for reliable intervals."
    if having(results, "time") and not times_of(results):
        yield "The results were timed on different hardware or threads, so their times are not compared."
    for task in TASKS:
        if len(set((measures := having(results, f"{task}/uncertainty")).values())) > 1:
            listed = "; ".join(f"{name}: {measure}" for name, measure in measures.items())
            yield f"The results score different measures of {task} uncertainty ({listed})."


def _subject(scores: Mapping[str, Any]) -> dict[str, Any]:
    facts = {key: scores[key] for key in ("model", "predictions", "data", "height", "shift", "time") if scores.get(key)}
    if "time" in facts:
        facts["time"] = {key: round(it, 2) if isinstance(it, float) else it for key, it in facts["time"].items()}
    counts = ("images", "pixels", "uncertainty", "range")
    return facts | {
        task: {key: scores[task][key] for key in counts if key in scores[task]} for task in TASKS if scores[task]
    }


def _folded(title: str, facts: Mapping[str, Mapping[str, Any]]) -> list[Block]:
    """What several results share stands once."""
    groups: dict[str, list[str]] = {}
    for name, entries in facts.items():
        groups.setdefault(repr(entries), []).append(name)
    if len(groups) == 1:
        return [Details(title, [Facts(next(iter(facts.values())))])]
    parts: list[Block] = [Details(", ".join(names), [Facts(facts[names[0]])]) for names in groups.values()]
    return [Details(title, parts)] if parts else []
