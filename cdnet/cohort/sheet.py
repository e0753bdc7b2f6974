"""Reading one sheet: a table of slides or patients, a bare list of slides, or GDC's manifest or site codes."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain, repeat
from pathlib import Path
from typing import Any

from cdnet.cohort import split_files
from cdnet.cohort.cells import Line, cell_at, read_cells
from cdnet.cohort.columns import COLUMNS_SHOWN, ColumnFinder, find_columns, unknown_ids
from cdnet.cohort.gdc import is_manifest
from cdnet.cohort.hospitals import is_site_table, read_site_table
from cdnet.cohort.missing import is_missing
from cdnet.cohort.text import SPLIT_NAMES, normalize_column, normalize_name, parse_split, split_in_file_name
from cdnet.config.cohort import CohortSettings
from cdnet.errors import Refusal
from cdnet.slides.discover import EXTENSIONS
from cdnet.wording import examples

_FORMULA_ERRORS = {"#DIV/0!", "#REF!", "#VALUE!", "#NAME?", "#NUM!", "#NULL!"}
_ROUNDED_NUMBER = re.compile(r"\d([.,]\d+)?[Ee]\+\d\d")
"""A long number as a spreadsheet saves it, such as `1.23457E+11`."""


@dataclass(frozen=True, slots=True)
class Row:
    slide: str
    """Empty in a table of patients."""
    label: str | None = None
    patient: str | None = None
    site: str | None = None
    split: str | None = None
    mpp: float | None = None
    tissue: str | None = None
    of_patient: bool = False
    """Whether the label describes the patient, so that it may be untrue of one of their slides."""
    line: int = field(default=0, compare=False)
    sheet: str = field(default="", compare=False)
    clinical: Mapping[str, str | None] = field(default_factory=dict, hash=False)
    """Its value in each clinical column that the settings name, or None where that is missing."""

    @property
    def location(self) -> str:
        return f"line {self.line} of {self.sheet}" if self.sheet else f"line {self.line}"


@dataclass(frozen=True)
class Sheet:
    name: str
    header: list[str]
    columns: dict[str, str]
    """The title of each role's column. A split file has the role `id`, if it may list slides or patients."""
    rows: list[Row]
    notes: list[str]
    split_like: str | None = None
    """The title of a column that holds both `train` and `test`."""
    hospitals: dict[str, str] = field(default_factory=dict)
    """The hospital of each TCGA site code. Only GDC's table of codes has these, and it has no `rows`."""
    person_ids: dict[str, list[Any]] = field(default_factory=dict)
    """The other columns that may identify the person, by title, with a value for each row."""
    unknown_ids: dict[str, list[Any]] = field(default_factory=dict)
    """The id columns whose titles do not say what they identify, likewise."""
    events: list[str | None] = field(default_factory=list)
    """Each row's text in `cohort.event_column`. Empty if the sheet has no such column."""


def first_rows(rows: Iterable[Row], texts: Iterable[str | None]) -> dict[str, Row]:
    """Returns the first row that has each text, given a text for each row."""
    first: dict[str, Row] = {}
    for row, text in zip(rows, texts, strict=True):
        if text:
            first.setdefault(text, row)
    return first


def read_sheet(path: Path, settings: CohortSettings, source: str = "") -> Sheet:
    """Reads a sheet. Later messages about its rows call it `source`."""
    finder = ColumnFinder(settings)
    notes: list[str] = []
    lines = read_cells(path, finder.header_score, notes.append)
    top = next(lines)
    header = top[1]
    columns = finder.columns(header, path)

    if split_files.has_column_per_split(header, allow_others=not columns):
        listed = split_files.read_column_per_split(header, lines, path)
        rows = [Row(name, split=split, line=line, sheet=source) for name, split, line in listed]
        return Sheet(path.name, header, {"id": "", "split": ""}, rows, notes)
    if "slide" not in columns and "patient" not in columns:
        if is_site_table(header):
            return Sheet(path.name, header, {}, [], notes, hospitals=read_site_table(header, lines, path))
        if columns.keys() == {"split"} and (ids_at := split_files.id_column(header)) is not None:
            return _table_of_splits(path, header, lines, (ids_at, columns["split"]), source, notes)
        if not columns and split_in_file_name(path.name):
            return Sheet(path.name, header, {"slide": header[0]}, _bare_list(top, lines, source), notes)
        if "label" not in columns:
            split_files.refuse_folds(header, path.name)
        raise Refusal(f"The sheet {path} has no 'slide_id' column. Its columns are: {examples(header, COLUMNS_SHOWN)}.")

    person_columns = finder.person_ids(header, columns)
    known = {*columns.values(), *person_columns.values()}
    unknown_columns = unknown_ids(header, known)
    clinical_names = {name: [normalize_column(name)] for name in settings.clinical_columns}
    clinical_columns = find_columns(header, clinical_names, path)
    body = _SheetBody(path, header, lines, known.union(unknown_columns.values(), clinical_columns.values()))

    titles = {role: header[index] for role, index in columns.items()}
    values = {role: body.values(index, role) for role, index in columns.items()}
    person_ids = {title: body.values(index, "patient") for title, index in person_columns.items()}
    person_ids = {title: ids for title, ids in person_ids.items() if any(ids)}
    unknown = {title: body.texts[index] for title, index in unknown_columns.items()}
    if person_ids and not any(values["patient"]):
        titles["patient"] = next(iter(person_ids))
        values["patient"] = person_ids.pop(titles["patient"])
    if "split" in titles and not _is_split_column(titles["split"], values["split"], settings):
        del values["split"], titles["split"]

    of_patient = "slide" not in columns or normalize_column(titles.get("label", "")).endswith("projectid")
    slides = values.get("slide", repeat(""))
    fields = [values.get(role, repeat(None)) for role in ("label", "patient", "site", "split", "mpp", "tissue")]
    rows = list(map(Row, slides, *fields, repeat(of_patient), body.line_numbers, repeat(source)))
    if clinical_columns:
        cells = zip(*(body.values(index, "clinical") for index in clinical_columns.values()), strict=True)
        clinical = (dict(zip(clinical_columns, texts, strict=True)) for texts in cells)
        rows = [replace(row, clinical=texts) for row, texts in zip(rows, clinical, strict=True)]
    events = values.get("event", [])
    if is_manifest(header):
        events = []
        rows = [row for row in rows if row.slide.lower().endswith(EXTENSIONS)]
        person_ids = unknown = {}
    if not rows:
        raise Refusal(f"The sheet {path} has a header, but no rows of slides or patients.")
    return Sheet(
        path.name,
        header,
        titles,
        rows,
        notes,
        body.split_like,
        person_ids=person_ids,
        unknown_ids=unknown,
        events=events,
    )


class _SheetBody:
    """The rows below the header. Only the `wanted` columns are kept in memory."""

    def __init__(self, path: Path, header: list[str], lines: Iterator[Line], wanted: set[int]) -> None:
        self.path = path
        self.line_numbers: list[int] = []
        self.texts: dict[int, list[str]] = {index: [] for index in wanted}
        splits_seen: set[tuple[int, str | None]] = set()
        for number, cells in lines:
            if _is_comment(cells):
                continue
            if any(cells[len(header) :]):
                raise Refusal(
                    f"Line {number} of {path} has more values than the header has columns. "
                    "Put quotation marks around a value that contains the separator."
                )
            if not SPLIT_NAMES.keys().isdisjoint(map(str.lower, cells)):
                splits_seen.update(enumerate(SPLIT_NAMES.get(cell.lower()) for cell in cells))
            self.line_numbers.append(number)
            for index, texts in self.texts.items():
                texts.append(cell_at(cells, index))
        split_like = (title for at, title in enumerate(header) if {(at, "train"), (at, "test")} <= splits_seen)
        self.split_like = next(split_like, None)

    def values(self, index: int, role: str) -> list[Any]:
        """Returns a column's values, with None for those that are missing. A repeated text is parsed once."""
        texts = self.texts[index]
        parsed = dict.fromkeys(texts)
        for text in parsed:
            try:
                parsed[text] = _parse_cell(text, role)
            except Refusal as problem:
                raise Refusal(f"Line {self.line_numbers[texts.index(text)]} of {self.path} {problem}") from None
        if role == "slide":
            return [text or f"(no slide id on line {n})" for text, n in zip(texts, self.line_numbers, strict=True)]
        return list(map(parsed.get, texts))


def _parse_cell(text: str, role: str) -> str | float | None:
    """Returns a cell's value. A refusal's text continues the sentence "Line N of SHEET"."""
    if "\n" in text:
        raise Refusal("has a value that runs over several lines. Is a quotation mark left open?")
    if text in _FORMULA_ERRORS:
        raise Refusal(f"holds {text}, from a formula that failed. Correct or empty the cell.")
    if role in ("slide", "label", "event", "clinical"):  # Which values mean "missing" depends on the other sheets too.
        return text or None
    if is_missing(text):
        return None
    if role == "mpp":
        return _parse_mpp(text)
    if _ROUNDED_NUMBER.fullmatch(text):
        raise Refusal(f"holds {text}, an id that a spreadsheet has rounded. Format the column as text and refill it.")
    return text


def _parse_mpp(text: str) -> float:
    try:
        mpp = float(normalize_name(text).replace(",", "."))
    except ValueError:
        mpp = math.nan
    if not math.isfinite(mpp):
        raise Refusal(f"has an mpp of {text!r}. Write a number of µm per pixel, such as 0.25.")
    return mpp


def _is_split_column(title: str, values: list[str | None], settings: CohortSettings) -> bool:
    """A column with a vague title, such as `set`, is the split only if all its values name a split."""
    if normalize_column(title) in ("split", normalize_column(settings.split_column or "")):
        return True
    return all(parse_split(value) for value in set(values) if value)


def _table_of_splits(
    path: Path, header: list[str], lines: Iterator[Line], columns: tuple[int, int], source: str, notes: list[str]
) -> Sheet:
    """Reads a table such as `id,split`, given the indices of those two columns."""
    ids_at, splits_at = columns
    body = _SheetBody(path, header, lines, set(columns))
    listed = zip(body.values(ids_at, "slide"), body.values(splits_at, "split"), body.line_numbers, strict=True)
    rows = [Row(name, split=split, line=line, sheet=source) for name, split, line in listed]
    if not any(row.split for row in rows):
        raise Refusal(f"The split file {path} gives no split. Write train, val or test beside each id.")
    return Sheet(path.name, header, {"id": header[ids_at], "split": header[splits_at]}, rows, notes)


def _bare_list(top: Line, rest: Iterator[Line], source: str) -> list[Row]:
    """Reads the first column of a list that has no header, or has the header and index that pandas or R writes."""
    lines = [line for line in chain([top], rest) if not _is_comment(line[1])]
    header = top[1]
    has_index = len(header) > 1 and not header[0]
    counts_columns = header == [str(number) for number in range(len(header))]
    if has_index or (counts_columns and not all(cells[0].isdecimal() for _, cells in lines)):
        lines = lines[1:]
    rows = (Row(cell_at(cells, int(has_index)), line=number, sheet=source) for number, cells in lines)
    return [row for row in rows if row.slide]


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("#") and not any(cells[1:])
