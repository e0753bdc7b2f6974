"""Formats a study's results: as text that works both in a terminal and as Markdown, and as a table of numbers."""

from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa

from cdnet.report import markdown

Row = dict[str, Any]
_METRICS = ("auc", "accuracy")


def as_text(rows: Sequence[Row], notes: Sequence[str], escape: Callable[[str], str] = str) -> str:
    """Returns up to three tables and then the notes. `escape` is applied to users' text."""

    def column(group: str, metric: str, sign: str = "") -> list[str]:
        return [_cell(row[group][metric], sign) if row.get(group) else "" for row in rows]

    tables = [
        {
            "AUC": column("metrics", "auc"),
            "Accuracy": column("metrics", "accuracy"),
            "Paper's AUC": column("paper", "auc"),
            "Paper's accuracy": column("paper", "accuracy"),
        },
        {
            "AUC difference from first row": column("difference", "auc", "+"),
            "Accuracy difference from first row": column("difference", "accuracy", "+"),
        },
        {
            "AUC of mean-pooling baseline": column("floor", "auc"),
            "AUC with sites held out": column("site_held_out", "auc"),
        },
    ]
    names = [escape(row["name"]) for row in rows]
    blocks = [_table(names, columns) for columns in tables]
    blocks.append("\n".join(f"- {escape(note)}" for note in notes))
    return "\n\n".join(filter(None, blocks))


def as_markdown(rows: Sequence[Row], notes: Sequence[str]) -> str:
    return as_text(rows, notes, markdown.escape) + "\n"


def as_table(rows: Sequence[Row]) -> pa.Table:
    columns = {"encoder": [row["name"] for row in rows]}
    for group in ("metrics", "difference", "floor", "site_held_out"):
        for metric in _METRICS:
            for part in ("value", "low", "high"):
                name = f"{group}_{metric}_{part}".removeprefix("metrics_").removesuffix("_value")
                columns[name] = [row[group][metric][part] if row.get(group) else None for row in rows]
    for metric in _METRICS:
        columns[f"paper_{metric}"] = [row["paper"] and row["paper"][metric] for row in rows]
    return pa.table(columns)


def _cell(figure: float | dict[str, float | None], sign: str) -> str:
    """Formats a published number, or an estimate with its interval."""
    if not isinstance(figure, dict):
        return f"{figure:.3f}"
    if figure["value"] is None:
        return "undefined"
    return "{value:{sign}.3f} ({low:{sign}.3f} to {high:{sign}.3f})".format(**figure, sign=sign)


def _table(names: list[str], columns: dict[str, list[str]]) -> str:
    """Returns a table of the columns that are not empty, or an empty string if all of them are."""
    filled = {title: cells for title, cells in columns.items() if any(cells)}
    if not filled:
        return ""
    padded = []
    for title, cells in {"Encoder": names, **filled}.items():
        width = max(map(len, [title, *cells]))
        padded.append([cell.ljust(width) for cell in (title, "-" * width, *cells)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*padded, strict=True))
