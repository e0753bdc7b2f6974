"""A study's rows as text that reads well both in a terminal and as Markdown, and as a table of numbers."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from cdnet.report import markdown

Row = dict[str, Any]
_METRICS = ("auc", "accuracy")


def as_text(rows: Sequence[Row], notes: Sequence[str], literal: Callable[[str], str] = str) -> str:
    """`literal` makes users' text inert."""
    scores = {
        "AUC": [_estimate(row["metrics"]["auc"]) for row in rows],
        "Accuracy": [_estimate(row["metrics"]["accuracy"]) for row in rows],
        "Paper's AUC": [f"{row['paper']['auc']:.3f}" if row["paper"] else "" for row in rows],
        "Paper's accuracy": [f"{row['paper']['accuracy']:.3f}" if row["paper"] else "" for row in rows],
    }
    differences = {
        f"{title} minus the first row's": [_estimate(d[name], "+") if (d := row["difference"]) else "" for row in rows]
        for name, title in zip(_METRICS, ("AUC", "Accuracy"), strict=True)
    }
    checks = {
        title: [_estimate(row[name]["auc"]) if name in row else "" for row in rows]
        for name, title in (("floor", "AUC of mean pooling"), ("site_held_out", "AUC with sites held out"))
    }
    names = [literal(row["name"]) for row in rows]
    blocks = ("\n".join(_lines(names, columns)) for columns in (scores, differences, checks))
    return "\n\n".join(filter(None, [*blocks, "\n".join(f"- {literal(note)}" for note in notes)]))


def as_markdown(rows: Sequence[Row], notes: Sequence[str]) -> str:
    return f"{as_text(rows, notes, markdown.literal)}\n"


def as_table(rows: Sequence[Row]) -> pa.Table:
    columns: dict[str, list[Any]] = {"encoder": [row["name"] for row in rows]}
    for group in ("metrics", "difference", "floor", "site_held_out"):
        for metric in _METRICS:
            for part in ("value", "low", "high"):
                name = f"{group}_{metric}_{part}".removeprefix("metrics_").removesuffix("_value")
                columns[name] = [row[group][metric][part] if row.get(group) else None for row in rows]
    return pa.table(columns | {f"paper_{m}": [row["paper"] and row["paper"][m] for row in rows] for m in _METRICS})


def _estimate(figure: dict[str, float | None], sign: str = "") -> str:
    if figure["value"] is None:
        return "undefined"
    return f"{figure['value']:{sign}.3f} ({figure['low']:{sign}.3f} to {figure['high']:{sign}.3f})"


def _lines(names: list[str], columns: dict[str, list[str]]) -> Iterator[str]:
    """A table of the columns that hold anything; no lines if none does."""
    if not (filled := [[title, *cells] for title, cells in columns.items() if any(cells)]):
        return
    padded = []
    for title, *cells in (["Encoder", *names], *filled):
        width = max(map(len, (title, *cells)))
        padded.append([title.ljust(width), "-" * width, *(cell.ljust(width) for cell in cells)])
    yield from (f"| {' | '.join(cells)} |" for cells in zip(*padded, strict=True))
