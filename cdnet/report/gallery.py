"""The pages that show every slide's tissue mask. They have no scripts, and a browser loads only what is in view."""

from collections.abc import Iterator, Mapping
from typing import Any

from cdnet.report.findings import Rows
from cdnet.report.html import render_template

FIRST_PAGE = "index.html"
_SLIDES_PER_PAGE = 200


def gallery_pages(slides: Rows, pictures: Mapping[str, str]) -> Iterator[tuple[str, bytes]]:
    """Yields each page's name and content. `pictures` has the name of each slide's file, by its id."""
    shown = [row | {"file": pictures.get(row["slide_id"]), "problem": _problem(row)} for row in slides]
    shown.sort(key=lambda row: (not row["problem"], row["slide_id"]))
    pages = [shown[first : first + _SLIDES_PER_PAGE] for first in range(0, len(shown), _SLIDES_PER_PAGE)]
    names = [f"page-{number + 1}.html" if number else FIRST_PAGE for number in range(len(pages))]
    totals = {"total": len(shown), "n_problems": sum(bool(row["problem"]) for row in shown)}
    for name, rows in zip(names, pages, strict=True):
        yield name, render_template("gallery.html", slides=rows, page_name=name, page_names=names, **totals).encode()


def _problem(row: dict[str, Any]) -> str:
    if row["status"] != "ok":
        return f"{row['status'].capitalize()}: {row['reason']}"
    if row.get("blurred"):
        return "Mostly blurred"
    return row["note"] or ""
