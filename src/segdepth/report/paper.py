"""The paper's own figures, and when they may stand beside ours."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

from segdepth.metrics.results import Result
from segdepth.report.lookup import Results, find, having
from segdepth.report.table import Quoted
from segdepth.storage.files import read_toml

Topic = Literal["methods", "thresholds", "members", "areas"]
MODELS = {"segmentation": "SegFormer", "depth": "DepthFormer", "joint": "SegDepthFormer"}


@dataclass(frozen=True)
class PaperResult:
    """
    Attributes:
        source: Such as "Table 2".
        model: One of `MODELS`.
        method: "single pass", "MC dropout 20 %", "MC dropout 50 %", "sub-ensemble" or "deep ensemble".
        values: By their places in scores.json, such as "depth/thresholds/mean/pavpu"; in Figure 2 also "members".
    """

    source: str
    model: str
    method: str
    values: dict[str, float]


def quotes(dataset: str, split: str, topic: Topic) -> list[PaperResult]:
    """In the paper's order. "methods" are Tables 1, 2, 5 and 6, "thresholds" 3 and 4, the others Figures 2 and 3."""
    return [
        quote
        for source in _sources()
        if (source["dataset"], source["topic"]) == (dataset, topic)
        for quote in _of_split(source, split)
    ]


def _of_split(source: dict[str, Any], wanted: str) -> Iterator[PaperResult]:
    for split, model, method, *numbers in source["rows"]:
        if split == wanted:
            values = zip(source["columns"], numbers, strict=True)
            yield PaperResult(
                source["name"], model, method, {key: value for key, value in values if not math.isnan(value)}
            )


@cache
def _sources() -> Sequence[dict[str, Any]]:
    return read_toml(Path(__file__).with_suffix(".toml"))["sources"]


# The paper's datasets by name: their classes, and the frames of the split that it scores.
QUOTED_SPLITS = {"NYUv2": (40, 654), "Cityscapes": (19, 500)}


def quotes_beside(results: Results, topic: Topic) -> list[PaperResult]:
    """The paper's figures if every result is for their dataset, classes and split, with nothing simulated.

    Threshold scores are left out unless all results are reported under the protocol `paper`.
    """
    places = {_place(result) for result in results.values()}
    if len(places) != 1 or (place := places.pop()) is None:
        return []
    comparable = all(result.scores["protocol"] == "paper" for result in results.values())
    kept = []
    for quote in quotes(*place, topic):
        values = {key: value for key, value in quote.values.items() if comparable or not _needs_protocol(key)}
        kept += [PaperResult(quote.source, quote.model, quote.method, values)] if values else []
    return kept


def quoted_row(name: str, quote: PaperResult, keys: Sequence[str]) -> Quoted:
    return Quoted([name, *map(quote.values.get, keys)])


def quotation_note(results: Results, shown: Sequence[PaperResult]) -> str:
    """For a caption: where the quoted figures come from, and how our frames differ from theirs."""
    if not shown:
        return ""
    sources = " and ".join(dict.fromkeys(quote.source for quote in shown))
    note = f" What is marked “paper” is quoted from its {sources}: other models, with the encoder MiT-B2."
    scores = next(iter(results.values())).scores
    _, whole = QUOTED_SPLITS[scores["data"]["name"]]
    if scores["images"] != whole and "rain" not in scores["data"]["split"]:
        note += f" Ours are scored on {scores['images']} frames, and the split has {whole}."
    return note + " Ours are scored at a lower resolution." * bool(having(results, "height"))


def _place(result: Result) -> tuple[str, str] | None:
    dataset, classes = find(result.scores, "data/name"), find(result.scores, "segmentation/per_class/name")
    if dataset not in QUOTED_SPLITS or result.scores.get("shift"):
        return None
    return None if classes and len(classes) != QUOTED_SPLITS[dataset][0] else (dataset, result.scores["data"]["split"])


def _needs_protocol(key: str) -> bool:
    return "/thresholds/" in key or "/percentiles/" in key
