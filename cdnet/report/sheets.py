"""Tables as CSV files that are safe to open in a spreadsheet."""

import csv
import io
from pathlib import Path

import pyarrow as pa

_FORMULA_MARKS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")  # noqa: RUF001 - East Asian Excel takes the wide forms too


def write_csv(table: pa.Table, path: Path) -> None:
    """Text that a spreadsheet would take for a formula gets an apostrophe before it."""
    # Quoted, or a spreadsheet that splits at semicolons would find the start of a cell inside a text.
    sheet = csv.writer(buffer := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
    sheet.writerow(map(_inert, table.column_names))
    for batch in table.to_batches(4096):
        sheet.writerows(zip(*(map(_inert, column.to_pylist()) for column in batch.columns), strict=True))
    # Excel garbles other letters unless a byte order mark comes first, which plain readers would keep.
    text = buffer.getvalue()
    path.write_bytes(text.encode("ascii" if text.isascii() else "utf-8-sig"))


def _inert(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_MARKS) else cell
