"""Reading a CSV file or a workbook as rows of text, from its header down."""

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
"""Excel's "CSV UTF-8", "Unicode Text" and "CSV". A sheet has too few accents to tell more encodings apart."""
_NOT_CONTENT = re.compile("[\0\u200b\u200e\u200f\u2060\ufeff]|^'(?=\\s*[-=+@])", re.MULTILINE)
"""Invisible characters, and the apostrophe that stops a spreadsheet from reading a cell as a formula."""

Line = tuple[int, list[str]]
"""A row's line number and its cells."""


class _CandidateTable(NamedTuple):
    """One way to read the file: a worksheet, or the text with one separator."""

    name: str
    header_score: int
    rows_above: int
    header: Line
    body: Iterator[Line]


def read_cells(
    path: Path,
    header_score: Callable[[list[str]], int],
    note: Callable[[str], None] = lambda _: None,
) -> Iterator[Line]:
    """Yields the header, and then the rows below it that are neither empty nor a repeat of it.

    The header is the first row with the highest `header_score`, over every separator or worksheet.
    That finds a table below a title, and needs no guess at the separator.
    """
    try:
        table = _best_candidate(path, header_score, note)
        yield table.header
        body = (line for line in table.body if line[1] != table.header[1])
        yield from islice(body, MAX_ROWS)
        if any(body):
            raise Refusal(f"The sheet {path} has more than the limit of {MAX_ROWS:,} rows.")
    except OSError as error:
        raise Refusal(f"Cannot read the sheet {path}: {error.strerror}.") from None
    except csv.Error as error:
        raise Refusal(f"Cannot read the sheet {path}: {error}.") from None


def _best_candidate(
    path: Path, header_score: Callable[[list[str]], int], note: Callable[[str], None]
) -> _CandidateTable:
    if path.stat().st_size > MAX_BYTES:
        raise Refusal(f"The sheet {path} is larger than the limit of {MAX_BYTES >> 20} MB.")
    is_workbook = path.suffix.lower() in (".xlsx", ".xlsm")
    readings = _worksheets(path) if is_workbook else _by_separator(_decode(path, note))

    candidates = []
    for name, lines in readings:
        top = list(islice(lines, _HEADER_WITHIN_ROWS))
        if top:
            scores = [header_score(cells) for _, cells in top]
            at = scores.index(max(scores))
            candidates.append(_CandidateTable(name, scores[at], at, top[at], chain(top[at + 1 :], lines)))
    if not candidates:
        raise Refusal(f"The sheet {path} is empty.")

    best = max(candidates, key=lambda table: (table.header_score, -table.rows_above, len(table.header[1])))
    tied = [table.name for table in candidates if table.header_score == best.header_score > 0]
    if is_workbook and len(tied) > 1:
        raise Refusal(
            f"Several worksheets of {path} look like label sheets: {examples(tied)}. "
            "Save each one that you want as a separate file, and give each file with --labels."
        )
    return best


def _decode(path: Path, note: Callable[[str], None]) -> str:
    # The library scores how much a text looks like prose, and ids do not. The threshold turns that test off.
    fits = from_bytes(path.read_bytes(), cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    best = min(fits, key=lambda fit: fit.encoding == "cp1252", default=None)
    if best is None:
        raise Refusal(f'The sheet {path} is not UTF-8, UTF-16 or Windows-1252 text. Save it as "CSV UTF-8" or .xlsx.')
    if best.encoding == "cp1252":
        note(f'{path.name} is read as Windows-1252 text. If its letters come out wrong, save it as "CSV UTF-8".')
    return str(best)


def _by_separator(text: str) -> Iterator[tuple[str, Iterator[Line]]]:
    data = text.encode()  # The four readers share these bytes, whereas each would copy a string.
    for separator in ",;\t|":
        file = io.TextIOWrapper(io.BytesIO(data), "utf-8")
        yield separator, _lines(csv.reader(file, delimiter=separator, skipinitialspace=True))


def _worksheets(path: Path) -> Iterator[tuple[str, Iterator[Line]]]:
    import openpyxl  # It is slow to import, and most sheets are text.

    def rows(sheet: Any) -> Iterator[list[str]]:
        with _refusing_damage(path):
            sheet.reset_dimensions()  # Some programs declare a smaller range than they fill.
            for row in sheet.iter_rows(values_only=True):
                yield ["" if cell is None else str(cell) for cell in row]

    data = io.BytesIO(path.read_bytes())
    with _refusing_damage(path):
        book = openpyxl.load_workbook(data, read_only=True, data_only=True)
    for sheet in book.worksheets:
        yield sheet.title, _lines(rows(sheet))


@contextmanager
def _refusing_damage(path: Path) -> Iterator[None]:
    """Wraps only calls into openpyxl, which passes on whatever zipfile, zlib, XML and its own checks raise."""
    try:
        yield
    except Exception as error:
        raise Refusal(f"The sheet {path} is damaged, or is not an .xlsx workbook: {error}.") from None


def _lines(rows: Iterable[list[str]]) -> Iterator[Line]:
    for number, row in enumerate(rows, 1):
        if _NOT_CONTENT.search("\n".join(row)):
            row = [_NOT_CONTENT.sub("", cell) for cell in row]
        cells = list(map(str.strip, row))
        if any(cells):
            yield number, cells


def cell_at(cells: list[str], index: int) -> str:
    """Returns a row's cell, which is empty if the row ends before it."""
    return cells[index] if index < len(cells) else ""
