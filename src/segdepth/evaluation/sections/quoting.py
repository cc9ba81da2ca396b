"""When the paper's figures may stand beside ours."""

from collections.abc import Sequence

from segdepth.evaluation.sections.lookup import Results, find, having
from segdepth.metrics.results import Result
from segdepth.report.paper import PaperResult, Topic, quotes
from segdepth.report.table import Quoted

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
