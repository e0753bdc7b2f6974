"""A sheet's file as rows of text, from its header down."""

import csv
import io
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from cdnet.errors import Refusal
from cdnet.events import some

MAX_BYTES = 512 << 20
_HEADER_WITHIN_ROWS = 50
_INVISIBLE = re.compile("[\0\u200b\u200e\u200f\u2060\ufeff]")  # else two patients could look like one

Line = tuple[int, list[str]]


def plain(name: str) -> str:
    """A column's name without case, spaces or punctuation."""
    return re.sub(r"[\W_]+", "", name).casefold()


def read_cells(
    path: Path, likeness: Callable[[list[str]], int], warn: Callable[[str], None] = lambda _: None
) -> Iterator[Line]:
    """Numbered, non-empty rows. The first is the header: the top row that `likeness` rates highest.

    Rating every separator and worksheet finds the table under a title, and leaves nothing to sniff.
    """
    try:
        if path.stat().st_size > MAX_BYTES:
            raise Refusal(f"The sheet {path} is larger than the limit of {MAX_BYTES >> 20} MB.")
        worksheets = _worksheets(path) if path.suffix.lower() in (".xlsx", ".xlsm") else {}
        readings = worksheets.values() or _separations(path)
        tops = [(list(islice(lines, _HEADER_WITHIN_ROWS)), lines) for lines in readings]
        ratings = [
            (likeness(cells), -at, len(cells), -which)
            for which, (top, _) in enumerate(tops)
            for at, (_, cells) in enumerate(top)
        ]
        if not ratings:
            raise Refusal(f"The sheet {path} is empty.")
        best, at, _, which = max(ratings)
        if worksheets and (rivals := {other for rating, *_, other in ratings if rating == best} - {which}):
            titles = list(worksheets)
            warn(
                f"Only the worksheet {titles[-which]} of {path.name} is read, not "
                f"{some([titles[-other] for other in sorted(rivals, reverse=True)])}. To use another, save it alone."
            )
        top, rest = tops[-which]
        yield from top[-at:]
        yield from rest
    except OSError as error:
        raise Refusal(f"Cannot read the sheet {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise Refusal(f'The sheet {path} is not UTF-8 text. Save it as "CSV UTF-8" or as .xlsx.') from None
    except (csv.Error, zipfile.BadZipFile, KeyError) as error:
        raise Refusal(f"Cannot read the sheet {path}: {error}.") from None


def _separations(path: Path) -> list[Iterator[Line]]:
    text = path.read_text(encoding="utf-8-sig")
    return [_lines(csv.reader(io.StringIO(text), delimiter=mark, skipinitialspace=True)) for mark in ",;\t|"]


def _worksheets(path: Path) -> dict[str, Iterator[Line]]:
    import openpyxl

    book = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # some writers declare a smaller range than they fill
    return {sheet.title: _lines(sheet.iter_rows(values_only=True)) for sheet in book.worksheets}


def _lines(rows: Iterable[Iterable[Any]]) -> Iterator[Line]:
    for number, row in enumerate(rows, 1):
        cells = ["" if cell is None else _INVISIBLE.sub("", str(cell)).strip() for cell in row]
        if any(cells):
            yield number, cells
