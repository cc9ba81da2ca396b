"""The paper's own figures, and when they may stand beside ours."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

from segdepth.metrics.results import Result
from segdepth.report.lookup import find
from segdepth.report.table import Quoted
from segdepth.storage.files import read_toml

PAPER = (
    "Landgraf et al., “A Comparative Study on Multi-task Uncertainty Quantification in Semantic Segmentation and "
    "Monocular Depth Estimation” (arXiv:2405.17097, version 2)"
)
MODELS = {"segmentation": "SegFormer", "depth": "DepthFormer", "joint": "SegDepthFormer"}
# Tables 1, 2, 5 and 6; Tables 3 and 4; Figure 2; Figure 3.
Topic = Literal["methods", "thresholds", "members", "areas"]
# The number of classes in each of the paper's datasets, and of frames in the split that it scores.
_CLASSES = {"NYUv2": 40, "Cityscapes": 19}
_FRAMES = {"NYUv2": 654, "Cityscapes": 500}


@dataclass(frozen=True)
class PaperResult:
    """A row of one of the paper's tables, or a point of one of its figures.

    Attributes:
        source: Such as "Table 2".
        model: One of `MODELS`.
        method: "single pass", "MC dropout 20 %", "MC dropout 50 %", "sub-ensemble" or "deep ensemble".
        values: By their keys in scores.json, such as "depth/thresholds/mean/pavpu"; in Figure 2 also "members".
        caveat: How the frames of the results beside it differ from the paper's.
    """

    source: str
    model: str
    method: str
    values: dict[str, float]
    caveat: str = ""

    def row(self, keys: Sequence[str], name: str = "") -> Quoted:
        """Return the values at `keys` as a table's row, by default under the method's name."""
        return Quoted([name or self.method, *map(self.values.get, keys)])


def paper_results(dataset: str, split: str, topic: Topic) -> Iterator[PaperResult]:
    """Yield the paper's figures for a split, in the paper's order."""
    for source in _sources():
        if (source["dataset"], source["topic"]) != (dataset, topic):
            continue
        for row_split, model, method, *numbers in source["rows"]:
            if row_split == split:
                pairs = zip(source["columns"], numbers, strict=True)
                values = {key: value for key, value in pairs if not math.isnan(value)}
                yield PaperResult(source["name"], model, method, values)


def quotes_for(results: Sequence[Result], topic: Topic, kind: str = "", protocol: str = "") -> list[PaperResult]:
    """Return the paper's figures if every result is for its dataset, classes and split, with nothing simulated.

    Args:
        kind: A key of `MODELS`, to quote that model alone.
        protocol: The one that the results are shown under, by default their own. Threshold scores are quoted only
            under the protocol `paper`.
    """
    splits = {_paper_split(result) for result in results}
    if len(splits) != 1 or (split := splits.pop()) is None:
        return []
    same_protocol = all((protocol or result.scores["protocol"]) == "paper" for result in results)
    quotes = []
    for quote in paper_results(*split, topic):
        values = {key: value for key, value in quote.values.items() if same_protocol or not _needs_protocol(key)}
        if values and (not kind or quote.model == MODELS[kind]):
            quotes.append(replace(quote, values=values, caveat=_caveat(results)))
    return quotes


def quotation_note(quotes: Sequence[PaperResult]) -> str:
    """Return the end of a caption: where the quoted figures come from, and how our frames differ from the paper's."""
    if not quotes:
        return ""
    sources = " and ".join(dict.fromkeys(quote.source for quote in quotes))
    caveats = "".join(dict.fromkeys(quote.caveat for quote in quotes))
    return f" What is marked “paper” is from {sources} of {PAPER}: other models, with the encoder MiT-B2.{caveats}"


@cache
def _sources() -> Sequence[dict[str, Any]]:
    return read_toml(Path(__file__).with_suffix(".toml"))["sources"]


def _paper_split(result: Result) -> tuple[str, str] | None:
    dataset, classes = find(result.scores, "data/name"), find(result.scores, "segmentation/per_class/name")
    if dataset not in _CLASSES or result.scores.get("shift") or (classes and len(classes) != _CLASSES[dataset]):
        return None
    return dataset, result.scores["data"]["split"]


def _caveat(results: Sequence[Result]) -> str:
    """Return the sentences on how the scored frames differ from the paper's, or ""."""
    scores, caveat = results[0].scores, ""
    frames = _FRAMES[scores["data"]["name"]]
    if scores["images"] != frames and "rain" not in scores["data"]["split"]:
        caveat += f" Ours are scored on {scores['images']} frames, and the split has {frames}."
    if any(result.scores.get("height") for result in results):
        caveat += " Ours are scored at a lower resolution."
    return caveat


def _needs_protocol(key: str) -> bool:
    return "/thresholds/" in key or "/percentiles/" in key
