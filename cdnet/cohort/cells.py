"""A sheet's file as rows of text, from its header down."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from charset_normalizer import from_bytes

from cdnet.errors import Refusal
from cdnet.wording import examples

MAX_BYTES = 512 << 20
MAX_ROWS = 1_000_000
_HEADER_WITHIN_ROWS = 50
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
"""What Excel's "CSV UTF-8", "Unicode Text" and "CSV" are saved in. A sheet has too few accents to tell more apart."""
_NOT_CONTENT = re.compile("[\0\u200b\u200e\u200f\u2060\ufeff]|^'(?=\\s*[-=+@])", re.MULTILINE)
"""Invisible marks, by which two patients could look alike, and the apostrophe that marks text as no formula."""

Line = tuple[int, list[str]]


class _Table(NamedTuple):
    """One way of reading the file: a worksheet, or a separator."""

    name: str
    likeness: int
    rows_above: int
    header: Line
    body: Iterator[Line]


def read_cells(
    path: Path,
    likeness: Callable[[list[str]], int],
    note: Callable[[str], None] = lambda _: None,
) -> Iterator[Line]:
    """Numbered, non-empty rows. The first is the header: the top row that `likeness` rates highest. It is given once.

    Rating every separator and worksheet finds the table under a title, and leaves nothing to sniff.
    """
    try:
        if path.stat().st_size > MAX_BYTES:
            raise Refusal(f"The sheet {path} is larger than the limit of {MAX_BYTES >> 20} MB.")
        is_workbook = path.suffix.lower() in (".xlsx", ".xlsm")
        readings = _worksheets(path) if is_workbook else _separations(_text(path, note))
        if not (tables := [table for name, lines in readings.items() if (table := _table(name, lines, likeness))]):
            raise Refusal(f"The sheet {path} is empty.")
        best = max(tables, key=lambda table: (table.likeness, -table.rows_above, len(table.header[1])))
        rivals = [table.name for table in tables if table.likeness == best.likeness > 0]
        if is_workbook and len(rivals) > 1:
            raise Refusal(
                f"Several worksheets of {path} could be the sheet: {examples(rivals)}. Save the one to use as a file of "
                "its own. To use several, save each and give it with its own --labels."
            )
        yield best.header
        body = (line for line in best.body if line[1] != best.header[1])
        yield from islice(body, MAX_ROWS)
        if any(body):
            raise Refusal(f"The sheet {path} has more than the limit of {MAX_ROWS:,} rows.")
    except OSError as error:
        raise Refusal(f"Cannot read the sheet {path}: {error.strerror}.") from None
    except csv.Error as error:
        raise Refusal(f"Cannot read the sheet {path}: {error}.") from None


def _table(name: str, lines: Iterator[Line], likeness: Callable[[list[str]], int]) -> _Table | None:
    if not (top := list(islice(lines, _HEADER_WITHIN_ROWS))):
        return None
    ratings = [likeness(cells) for _, cells in top]
    at = ratings.index(max(ratings))
    return _Table(name, ratings[at], at, top[at], chain(top[at + 1 :], lines))


def _text(path: Path, note: Callable[[str], None]) -> str:
    # The library rates how much a text is like prose, and ids are not. So nothing is ruled out by its rating.
    fits = from_bytes(path.read_bytes(), cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    best = min(fits, key=lambda fit: fit.encoding == "cp1252", default=None)
    if best is None:
        raise Refusal(f'The sheet {path} is not UTF-8, UTF-16 or Windows-1252 text. Save it as "CSV UTF-8" or .xlsx.')
    if best.encoding == "cp1252":
        note(f'{path.name} is read as Windows-1252 text. If its letters come out wrong, save it as "CSV UTF-8".')
    return str(best)


def _separations(text: str) -> dict[str, Iterator[Line]]:
    data = text.encode()  # The four readers share these bytes, where each would copy the text.
    files = {mark: io.TextIOWrapper(io.BytesIO(data), "utf-8") for mark in ",;\t|"}
    return {mark: _lines(csv.reader(file, delimiter=mark, skipinitialspace=True)) for mark, file in files.items()}


def _worksheets(path: Path) -> dict[str, Iterator[Line]]:
    import openpyxl

    def rows(sheet: Any) -> Iterator[list[str]]:
        with _as_workbook(path):
            sheet.reset_dimensions()  # some writers declare a smaller range than they fill
            yield from (
                ["" if cell is None else str(cell) for cell in row] for row in sheet.iter_rows(values_only=True)
            )

    data = io.BytesIO(path.read_bytes())
    with _as_workbook(path):
        book = openpyxl.load_workbook(data, read_only=True, data_only=True)
    return {sheet.title: _lines(rows(sheet)) for sheet in book.worksheets}


@contextmanager
def _as_workbook(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # openpyxl passes on whatever zipfile, zlib, XML and its own checks raise.
        raise Refusal(f"The sheet {path} is damaged, or is no .xlsx workbook: {error}.") from None


def _lines(rows: Iterable[list[str]]) -> Iterator[Line]:
    for number, row in enumerate(rows, 1):
        visible = [_NOT_CONTENT.sub("", cell) for cell in row] if _NOT_CONTENT.search("\n".join(row)) else row
        if any(cells := list(map(str.strip, visible))):
            yield number, cells
