"""The README and the pages under docs/, parsed."""

import re
import shlex
from functools import cached_property
from itertools import groupby
from pathlib import Path

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

ROOT = Path(__file__).parents[2]
_ENDS = set(";&|\n")


class Page:
    def __init__(self, path):
        self.path, self.name, self.text = path, path.name, path.read_text(encoding="utf-8")

    @cached_property
    def _nodes(self):
        return list(SyntaxTreeNode(MarkdownIt("commonmark").enable("table").parse(self.text)).walk())

    def nodes(self, *types):
        return [node for node in self._nodes if node.type in types]

    @property
    def blocks(self):
        """Each one's language and text. An indented block has no language."""
        return [(node.info, node.content) for node in self.nodes("fence", "code_block")]

    @property
    def spans(self):
        return [node.content for node in self.nodes("code_inline")]

    @property
    def links(self):
        return [node.attrs.get("href") or node.attrs["src"] for node in self.nodes("link", "image")]

    @property
    def anchors(self):
        titles = (heading.children[0].content.lower() for heading in self.nodes("heading"))
        return {re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles}

    @property
    def rows(self):
        """Of all its tables, each by its column's heading."""
        for table in self.nodes("table"):
            head, *body = ([cell.children[0].content for cell in row] for part in table for row in part)
            yield from (dict(zip(head, row, strict=True)) for row in body)


def commands(language, text):
    """A block's simple commands, each as its words."""
    if language == "console":
        text = "\n".join(re.findall(r"^\$ (.*)", text, re.MULTILINE))
    elif language != "sh":
        return
    words = shlex.shlex(re.sub(r"\\\n|\s+# .*", "", text), posix=True, punctuation_chars="".join(_ENDS))
    words.whitespace, words.whitespace_split, words.commenters = " ", True, ""
    for is_end, command in groupby(words, lambda word: bool(word) and set(word) <= _ENDS):
        if not is_end:
            yield list(command)


MANUAL = [Page(path) for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))]
CHANGELOG = Page(ROOT / "CHANGELOG.md")
