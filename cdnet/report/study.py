"""Formats a study's results: as text that works both in a terminal and as Markdown, and as a table of numbers."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import pyarrow as pa

from cdnet.report import markdown
from cdnet.statistics.estimate import TITLES, Estimate
from cdnet.tasks import TASKS

Row = dict[str, Any]
_PAPER_METRICS = ("auc", "accuracy")


def as_text(rows: Sequence[Row], notes: Sequence[str], escape: Callable[[str], str] = str) -> str:
    """Returns up to four tables and then the notes. `escape` is applied to users' text."""

    def columns(title: str, group: str, metrics: Sequence[str], sign: str = "") -> dict[str, list[str]]:
        return {
            title.format(_title(metric)): [_cell(row[group][metric], sign) if row.get(group) else "" for row in rows]
            for metric in metrics
        }

    headline = TASKS[rows[0]["task"]].HEADLINE
    main = headline[:1]
    tables = [
        columns("Validation {}", "validation_metrics", main)
        | columns("Test {}", "metrics", headline)
        | columns("Paper's {}", "paper", _PAPER_METRICS),
        columns("Test {} minus first row's", "difference", headline, "+"),
        columns("Mean pooling's {}", "floor", main)
        | columns("Covariates' {}", "clinical_alone", main)
        | columns("Site-held-out {}", "site_held_out", main),
        columns("Colour alone's {}", "colour_alone", main)
        | columns("Test {} minus colour alone's", "gain_over_colour", main, "+"),
    ]
    names = [escape(row["name"]) for row in rows]
    blocks = [_table(names, table) for table in tables]
    blocks.append("\n".join(f"- {escape(note)}" for note in notes))
    return "\n\n".join(filter(None, blocks))


def as_markdown(rows: Sequence[Row], notes: Sequence[str]) -> str:
    return as_text(rows, notes, markdown.escape) + "\n"


def as_table(rows: Sequence[Row], chosen: str | None) -> pa.Table:
    def figures(*groups: str) -> dict[str, list[Any]]:
        found = {}
        for group, metric, part in product(groups, TASKS[rows[0]["task"]].HEADLINE, ("value", "low", "high")):
            name = f"{group}_{metric}_{part}".replace("metrics_", "").removesuffix("_value")
            found[name] = [row[group][metric][part] if row.get(group) else None for row in rows]
        return found

    columns = {"encoder": [row["encoder_name"] for row in rows]}
    columns |= figures("metrics", "difference", "floor", "site_held_out")
    for metric in _PAPER_METRICS:
        columns[f"paper_{metric}"] = [row["paper"] and row["paper"][metric] for row in rows]
    columns |= figures("validation_metrics", "clinical_alone", "colour_alone", "gain_over_colour")
    columns["name"] = [row["name"] for row in rows]
    for key in rows[0]["settings"]:
        columns[key] = [row["settings"][key] for row in rows]
    columns["chosen"] = [row["name"] == chosen for row in rows]
    return pa.table(columns)


def _title(metric: str) -> str:
    """Returns the metric's title as it is written within a phrase."""
    return TITLES[metric].lower() if metric in ("accuracy", "kappa") else TITLES[metric]


def _cell(figure: float | dict[str, float | None], sign: str) -> str:
    """Formats a published number, or an estimate with its interval."""
    if not isinstance(figure, dict):
        return f"{figure:.3f}"
    if figure["value"] is None:
        return "undefined"
    style = f"{sign}.{Estimate(**figure).decimals}f"
    return "{value:{style}} ({low:{style}} to {high:{style}})".format(**figure, style=style)


def _table(names: list[str], columns: dict[str, list[str]]) -> str:
    """Returns a table of the columns that are not empty, or an empty string if all of them are."""
    filled = {title: cells for title, cells in columns.items() if any(cells)}
    if not filled:
        return ""
    padded = []
    for title, cells in {"Row": names, **filled}.items():
        width = max(map(len, [title, *cells]))
        padded.append([cell.ljust(width) for cell in (title, "-" * width, *cells)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*padded, strict=True))
