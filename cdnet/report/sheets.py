"""Tables as CSV files that are safe to open in a spreadsheet."""

import csv
from pathlib import Path

import pyarrow as pa

_FORMULA_MARKS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")  # noqa: RUF001 - East Asian Excel takes the wide forms too


def write_csv(table: pa.Table, path: Path) -> None:
    """UTF-8 with the mark that Excel needs to read it so. Text that would be a formula gets an apostrophe before it."""
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        # Quoted, or a spreadsheet that splits at semicolons would find the start of a cell inside a text.
        sheet = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        sheet.writerow(map(_inert, table.column_names))
        for batch in table.to_batches(4096):
            sheet.writerows(zip(*(map(_inert, column.to_pylist()) for column in batch.columns), strict=True))


def _inert(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_MARKS) else cell
