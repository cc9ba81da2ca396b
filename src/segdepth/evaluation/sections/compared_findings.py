"""Which of several results is best at what cost, and which differences are within the noise."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from segdepth.evaluation.sections.lookup import Times
from segdepth.report.blocks import Block, Finding, Findings
from segdepth.report.labels import listing
from segdepth.report.table import written

# Each score with its name in a sentence, and what it is to be best at it.
MAIN_SCORES = {
    "segmentation/miou": ("mIoU", "has the best classes"),
    "depth/rmse": ("depth RMSE", "has the best depth"),
    "segmentation/ece": ("ECE", "has the best calibrated class confidence"),
    "depth/nll": ("depth NLL", "gives the true depth the highest likelihood"),
    "segmentation/auroc": ("class AUROC", "finds its wrong classes best"),
    "depth/auroc": ("depth AUROC", "finds its wrong depths best"),
}
_PAIRS_NAMED = 4
IMAGE_NOISE = "The noise is that of the choice of images. Training again with another seed would add to it."
Entry = Mapping[str, Any]


def compared_findings(compared: Mapping[str, Entry], times: Times, noise: str = IMAGE_NOISE) -> list[Block]:
    """From entries as comparison.json has them, by their score's key. `noise` says what their intervals hold.

    Only the ratios of the `times` matter.
    """
    entries = {key: entry for key in MAIN_SCORES if len((entry := compared.get(key, {})).get("values", ())) > 1}
    costs = {name: time.value for name, time in times.items() if time.value}
    items = [*_overall(entries, costs), *(_best(*MAIN_SCORES[key], entry, costs) for key, entry in entries.items())]
    items += _alike(entries, noise)
    return [Findings(items)] if items else []


def _ranking(entry: Entry) -> list[str]:
    sign = -1 if entry["better"] == "higher" else 1
    return sorted(entry["values"], key=lambda name: sign * entry["values"][name]["value"])


def _pair(entry: Entry, first: str, second: str) -> Entry:
    return next(pair for pair in entry["differences"] if {pair["result"], pair["baseline"]} == {first, second})


def _rivals(entry: Entry) -> list[str]:
    """Those that the leader is not shown to beat."""
    best, *others = _ranking(entry)
    return [name for name in others if _pair(entry, best, name)["verdict"] in ("within noise", None)]


def _cost(name: str, costs: Mapping[str, float]) -> str:
    if name not in costs or len(costs) < 2:
        return ""
    fastest = min(costs, key=costs.__getitem__)
    if name == fastest:
        return f" {name} is also the fastest."
    return f" {name} takes {costs[name] / costs[fastest]:.1f}× the time of the fastest, {fastest}."


def _overall(entries: Mapping[str, Entry], costs: Mapping[str, float]) -> Iterator[Finding]:
    wins = {MAIN_SCORES[key][0]: _ranking(entry)[0] for key, entry in entries.items() if not _rivals(entry)}
    if len(entries) < 2 or not wins:
        return
    counts = Counter(wins.values()).most_common()
    shares = "; ".join(
        f"{name} is clearly ahead in {listing([score for score in wins if wins[score] == name])}" for name, _ in counts
    )
    leader, most = counts[0]
    if 2 * most <= len(entries):
        yield Finding("No result is clearly best on most of the main scores.", f"{shares}.")
    else:
        claim = f"{leader} is clearly best on {most} of the {len(entries)} main scores."
        yield Finding(claim, f"{shares}.{_cost(leader, costs)}")


def _best(score: str, merit: str, entry: Entry, costs: Mapping[str, float]) -> Finding:
    best, second, *_ = _ranking(entry)
    pair, rivals = _pair(entry, best, second), _rivals(entry)
    values = [written(entry["values"][name]["value"], 4) for name in (best, second)]
    evidence = f"Its {score} is {values[0]}, against {values[1]} for {second}"
    if not pair["difference"]:
        return Finding(f"{best} and {second} are tied for the best {score}.", f"It is {values[0]} for both.")
    if pair["interval"] is None:
        return Finding(f"{best} comes first in {score}.", f"{evidence}. There is no interval to judge that by.")
    # The interval of the lead, whichever of the two was the baseline and whichever direction is better.
    sign = 1 if (pair["result"] == best) == (entry["better"] == "higher") else -1
    low, high = (written(end, 4) for end in sorted(sign * end for end in pair["interval"]))
    evidence += f"; the lead's 95 % interval is {low} to {high}."
    if not rivals:
        return Finding(f"{best} {merit}.", evidence + _cost(best, costs))
    timed = [name for name in (best, *rivals) if name in costs]
    cheapest = f" Of these, {min(timed, key=costs.__getitem__)} is the fastest." if len(timed) > 1 else ""
    return Finding(f"{best} leads in {score}, but within the noise of {listing(rivals)}.", evidence + cheapest)


def _alike(entries: Mapping[str, Entry], noise: str) -> Iterator[Finding]:
    noisy: dict[tuple[str, str], list[str]] = {}
    judged: Counter[tuple[str, str]] = Counter()
    for key, entry in entries.items():
        for pair in filter(lambda pair: pair["verdict"], entry["differences"]):
            judged[names := (pair["baseline"], pair["result"])] += 1
            if pair["verdict"] == "within noise":
                noisy.setdefault(names, []).append(MAIN_SCORES[key][0])
    if not judged:
        return
    claim = f"Within the noise: {sum(map(len, noisy.values()))} of the {judged.total()} differences in the main scores."
    closest = sorted(noisy, key=lambda names: -len(noisy[names]))[:_PAIRS_NAMED]
    named = [f"{second} against {first} in {listing(noisy[first, second])}" for first, second in closest]
    more = "Among them are " if len(noisy) > len(closest) else "They are "
    yield Finding(claim, f"{more}{'; '.join(named)}. {noise}" if named else noise)
