"""Reading the manual's pages, for the tests that run their examples and check their tables."""

import re

from harness import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
_FENCED = r"^```.*?^```"


def page(name):
    """Return the text of the one page with this file name, in whichever folder it is."""
    (path,) = [path for path in PAGES if path.name == name]
    return path.read_text()


def headings(text):
    """Return a match for each heading, with the groups `marks` and `title`. A comment in an example is none."""
    found = re.finditer(rf"{_FENCED}|^(?P<marks>#+) (?P<title>[^\n]+)", text, re.MULTILINE | re.DOTALL)
    return [match for match in found if match["title"]]


def section(name, title):
    """Return the text under a page's heading, with that of its subsections."""
    text = page(name)
    (own,) = [match for match in headings(text) if match["title"] == title]
    later = [match for match in headings(text) if match.start() > own.start()]
    end = next((match.start() for match in later if len(match["marks"]) <= len(own["marks"])), len(text))
    return text[own.end() : end]


def examples(name, title=None, language="python"):
    """Return the code of each example on a page, or in one of its sections."""
    text = page(name) if title is None else section(name, title)
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)
