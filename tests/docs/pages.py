"""Runs the code on a page of the docs, as it is written there. It imports no framework."""

import re
import shlex
import textwrap
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace

from tests.support import ROOT

PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]
_HEADING_OR_BLOCK = re.compile(r"^#+ ([^\n]*)|^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Block:
    heading: str  # the nearest above it
    language: str
    line: int
    text: str


def text(page):
    return (ROOT / page).read_text()


def blocks(page):
    whole, heading, found = text(page), "", []
    for match in _HEADING_OR_BLOCK.finditer(whole):
        if match[1]:
            heading = match[1]
        else:
            found.append(Block(heading, match[2], whole.count("\n", 0, match.start(3)), textwrap.dedent(match[3])))
    return found


def code(page, *headings):
    """The Python blocks under these headings, or all of the page's."""
    found = [block for block in blocks(page) if block.language == "python"]
    assert found and set(headings) <= {block.heading for block in found}, f"{page} has no code under {headings}"
    return [block for block in found if not headings or block.heading in headings]


def run(page, /, *headings, **given):
    """Runs `code(page, *headings)` as one script, in the current folder, and returns the names that it leaves.

    `given` is what the page says that the reader has. Write the page and the headings as literals, since
    test_pages.py reads these calls to find code that no test runs.
    """
    assert not any(isinstance(each, ModuleType) for each in given.values()), "a page makes its own imports"
    names = {"__name__": "__main__", **given}
    for block in code(page, *headings):
        exec(compile("\n" * block.line + block.text, ROOT / page, "exec"), names)
    return SimpleNamespace(**names)


def commands(page):
    """The words of each command in the page's shell blocks."""
    found = []
    for block in blocks(page):
        prompt = {"sh": "", "console": r"\$ "}.get(block.language)
        if prompt is not None:  # a line goes on after a backslash, or within single quotes
            lines = re.findall(rf"^{prompt}((?:#.*|'[^']*'|.)+)", block.text.replace("\\\n", " "), re.MULTILINE)
            found += filter(None, (shlex.split(line, comments=True) for line in lines))
    return found
