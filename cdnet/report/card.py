"""The model card, in Markdown."""

from typing import Any

import jinja2

from cdnet.report.markdown import literal


def render(**facts: Any) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("cdnet.report"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters["text"] = literal
    return templates.get_template("model_card.md").render(facts)
