"""The model card, in Markdown."""

import re
from typing import Any

import jinja2


def render(**facts: Any) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("cdnet.report"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters["text"] = _text
    return templates.get_template("model_card.md").render(facts)


def _text(text: str) -> str:
    """Users' text stays text: it makes no tag, link, emphasis or table cell."""
    return re.sub(r"[\\`*\[\]<>|&#~$]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))
