"""Markdown: escaping users' text, and rendering the model card."""

import re
from typing import Any

import jinja2

from cdnet.statistics.estimate import TITLES


def escape(text: str) -> str:
    """Escapes text so that it cannot form a tag, link, emphasis or table cell."""
    return re.sub(r"[\\`*\[\]<>|&#~$]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))


def render_model_card(**facts: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("cdnet.report"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["text"] = escape
    return environment.get_template("model_card.md").render(facts, titles=TITLES)
