"""Splits that are not folders: list files, and shares of the frames."""

import posixpath
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from segdepth.core.errors import SegdepthError
from segdepth.data.listing import Pattern, natural_key, plain, require_file
from segdepth.storage.files import read_text

_FRAMES_PER_ROUND, _MOST_ROUNDS = 200, 10
_SHOWN = 5


def divide(ids: Collection[str], shares: Mapping[str, float]) -> dict[str, list[str]]:
    """Deals out runs of consecutive frames, since neighbours often show the same place."""
    ordered = sorted(ids, key=natural_key)
    counts = _counts(len(ordered), shares)
    rounds = min(max(len(ordered) // _FRAMES_PER_ROUND, 1), _MOST_ROUNDS)
    parts: dict[str, list[str]] = {name: [] for name in shares}
    start = 0
    for turn in range(1, rounds + 1):
        for name in _dealing_order(shares):
            length = counts[name] * turn // rounds - len(parts[name])
            parts[name] += ordered[start : start + length]
            start += length
    return parts


def _dealing_order(shares: Mapping[str, float]) -> list[str]:
    # The order of the keys in the file must not decide which frames are tested.
    return sorted(shares, key=lambda name: (-shares[name], name))


def _counts(total: int, shares: Mapping[str, float]) -> dict[str, int]:
    largest, *others = _dealing_order(shares)
    counts = {}
    for name in others:
        counts[name] = min(max(1, round(total * shares[name])), total)
    while sum(counts.values()) >= total and any(counts.values()):
        counts[max(counts, key=counts.__getitem__)] -= 1
    return counts | {largest: total - sum(counts.values())}


def read_list(path: Path, images: Pattern, files: Mapping[str, str]) -> set[str]:
    """The ids that a list file names, each by itself or by its image's path. `files` maps ids to image files."""
    require_file(path)
    by_file = {plain(name): id for id, name in files.items()}
    ids, unknown = set(), []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        entry = plain(line).strip()
        found = next((id for name in _readings(entry) if (id := _identify(name, files, by_file))), None)
        if found is not None:
            ids.add(found)
        elif entry.strip(",;") and not entry.startswith("#"):
            unknown.append(f"line {number}: {entry[:200]!r}")
    if unknown:
        raise SegdepthError(
            f"{path} names {len(unknown)} frame(s) without an image ({'; '.join(unknown[:_SHOWN])}). "
            f"Each line must be the {{id}} of a file {images.root / images.text}, such as {next(iter(files))!r}, "
            "or that file's path. Correct those lines, or start them with #."
        )
    return ids


def _readings(entry: str) -> Iterator[str]:
    yield entry
    if quoted := re.match(r'"([^"]+)"', entry):
        yield quoted[1]
    yield re.split(r"[\t,;]", entry)[0].strip()
    # A space parts columns only after a file's ending: "room 2" must never be read as the frame "room".
    if first := re.match(r"(.+?\.[A-Za-z]{3,4}) ", entry):
        yield first[1]


def _identify(name: str, ids: Collection[str], by_file: Mapping[str, str]) -> str | None:
    if name in ids:
        return name
    pieces: Sequence[str] = posixpath.normpath(name).split("/")
    tails = ("/".join(pieces[start:]) for start in range(max(0, len(pieces) - 32), len(pieces)))
    return next((by_file[tail] for tail in tails if tail in by_file), None)
