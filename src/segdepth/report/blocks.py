"""What a page is made of, as plain data. Every string stays text."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from segdepth.report.chart import Chart
from segdepth.report.exhibits import ViewerExample
from segdepth.report.table import Table


@dataclass(frozen=True)
class Finding:
    """A claim in a few words, the figures behind it, and perhaps a `tag` such as "held" or "did not hold".

    Its `parts` are the smaller claims that it rests on.
    """

    claim: str
    evidence: str = ""
    tag: str = ""
    parts: Sequence["Finding"] = ()


@dataclass(frozen=True)
class Findings:
    items: Sequence[Finding]


@dataclass(frozen=True)
class Caution:
    """A warning box."""

    title: str
    lines: Sequence[str]


@dataclass(frozen=True)
class Facts:
    """Names and their values, such as settings. Nested mappings are flattened to dotted names."""

    entries: Mapping[str, object]

    def flat(self) -> Iterator[tuple[str, str]]:
        for name, value in self.entries.items():
            if isinstance(value, Mapping) and value:
                yield from ((f"{name}.{inner}", text) for inner, text in Facts(value).flat())
            else:
                yield name, _text(value)


@dataclass(frozen=True)
class Viewer:
    """The exhibits of each named result."""

    exhibits: Mapping[str, Sequence[ViewerExample]]


@dataclass(frozen=True)
class Details:
    """Blocks that are folded away under a `title`."""

    title: str
    blocks: Sequence["Block"]


# A string is a paragraph.
Block = str | Findings | Caution | Facts | Table | Chart | Viewer | Details


@dataclass(frozen=True)
class Section:
    """It is left out if it has no blocks."""

    title: str
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Page:
    title: str
    sections: Sequence[Section]
    subtitle: str = ""

    def blocks(self) -> Iterator[Block]:
        """In the order of reading, with those that are folded away."""
        return _unfolded([block for section in self.sections for block in section.blocks])


def _unfolded(blocks: Sequence[Block]) -> Iterator[Block]:
    for block in blocks:
        yield from _unfolded(block.blocks) if isinstance(block, Details) else [block]


def _text(value: object) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(_text, value)) or "–"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "–" if value is None or value in ("", {}) else str(value)
