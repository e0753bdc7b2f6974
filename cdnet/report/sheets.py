"""Writes tables as CSV files that are safe to open in a spreadsheet."""

import csv
import io
from pathlib import Path

import pyarrow as pa

_FORMULA_MARKS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")  # noqa: RUF001 - East Asian Excel takes the wide forms too


def write_csv(table: pa.Table, path: Path) -> None:
    path.write_bytes(as_csv(table))


def as_csv(table: pa.Table) -> bytes:
    """Returns the table, with an apostrophe before any text that a spreadsheet would run as a formula."""
    buffer = io.StringIO()
    # Text is quoted, or a spreadsheet that splits at semicolons could start a new cell in the middle of it.
    sheet = csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC)
    sheet.writerow(map(_escape_formula, table.column_names))
    for batch in table.to_batches(4096):
        columns = [map(_escape_formula, column.to_pylist()) for column in batch.columns]
        sheet.writerows(zip(*columns, strict=True))
    # Excel needs a byte order mark to read non-ASCII text. Other readers trip over one, so it is added only then.
    text = buffer.getvalue()
    return text.encode("ascii" if text.isascii() else "utf-8-sig")


def _escape_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_MARKS) else cell
