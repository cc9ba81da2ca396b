"""The paper's own figures."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

from segdepth.core.files import read_toml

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
