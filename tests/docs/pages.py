"""The Markdown pages of the project: their fenced blocks, links and headings."""

import re
import shlex
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted(page.relative_to(ROOT).as_posix() for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


@dataclass(frozen=True)
class Block:
    """`excuse` is the reason in a comment `<!-- not run: REASON -->` just above the fence."""

    place: str
    language: str
    code: str
    excuse: str = ""

    def commands(self):
        """The words of each line of a shell block."""
        lines = self.code.replace("\\\n", " ").splitlines()
        return [words for line in lines if (words := shlex.split(line, comments=True))]


@cache
def tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text(encoding="utf-8"))


def blocks(page):
    found, excuse = [], None
    for token in tokens(page):
        if token.type in ("fence", "code_block"):
            found.append(Block(f"{page}:{token.map[0] + 1}", token.info, token.content, excuse[1] if excuse else ""))
        excuse = token.type == "html_block" and re.fullmatch(r"<!-- not run: (\S.*) -->", token.content.strip())
    return found


def spans(page, *types):
    return [child for token in tokens(page) for child in token.children or () if child.type in types]


def links(page):
    return [span.attrGet("href") or span.attrGet("src") for span in spans(page, "link_open", "image")]


def anchors(page):
    """As GitHub makes them, but for the numbers that it gives to repeated headings."""
    titles = [token for before, token in pairwise(tokens(page)) if before.type == "heading_open"]
    texts = ["".join(child.content for child in title.children) for title in titles]
    return {re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in texts}
