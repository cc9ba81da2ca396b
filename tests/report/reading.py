"""A report's HTML as a list of elements."""

import base64
import json
from dataclasses import dataclass
from html.parser import HTMLParser

HOSTILE = ["<b>&_=1+1", "=1+1", "$x$", "</script>", r"\input{x}", "_under", '"><i a="', "{{ 7 * 7 }} $\\frac$"]


@dataclass
class Element:
    tag: str
    attributes: dict
    text: str = ""


class Document(HTMLParser):
    """Each element with the text from its start to the next tag."""

    def __init__(self, folder):
        super().__init__()
        self.elements, self.open, self.words = [], False, []
        self.feed((folder / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.elements.append(Element(tag, dict(attributes)))
        self.open = True

    def handle_endtag(self, tag):
        self.open = False

    def handle_data(self, data):
        if self.open:
            self.elements[-1].text += data.strip()
        if not self.open or self.elements[-1].tag not in ("script", "style"):
            self.words += data.split()

    @property
    def text(self):
        return " ".join(self.words)

    def all(self, tag):
        return [element for element in self.elements if element.tag == tag]

    def texts(self, tag):
        return [element.text for element in self.all(tag)]

    def downloads(self):
        """Return the content of each embedded file by its name."""
        links = [each.attributes for each in self.all("a") if "download" in each.attributes]
        return {link["download"]: base64.b64decode(link["href"].partition(";base64,")[2]) for link in links}

    def examples(self):
        """Return the viewer's examples by result."""
        return dict(pair for each in self.all("script") if each.attributes for pair in json.loads(each.text))
