"""One sheet: a table of slides, a table of patients, a GDC manifest, or a bare list of slides."""

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from cdnet.cohort.cells import Line, plain, read_cells
from cdnet.cohort.columns import Names
from cdnet.cohort.gdc import is_manifest
from cdnet.config.cohort import CohortSettings
from cdnet.errors import Refusal
from cdnet.events import some
from cdnet.slides.discover import EXTENSIONS

MAX_ROWS = 1_000_000

_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "<na>", "-", "--", "'--", "?"}
_FORMULA_ERRORS = {"#DIV/0!", "#REF!", "#VALUE!", "#NAME?", "#NUM!", "#NULL!"}
_GDC_MISSING = re.compile(r"\[.*\]|not reported|unknown|not allowed to collect")
_GDC_PATIENT = ("casesubmitterid", "casessubmitterid", "bcrpatientbarcode")
_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"} | dict.fromkeys(
    ("val", "valid", "validation"), "val"
)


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
    """The label describes the patient, so it may be untrue of one of their slides."""
    line: int = field(default=0, compare=False)
    sheet: str = field(default="", compare=False)

    @property
    def place(self) -> str:
        return f"line {self.line} of {self.sheet}" if self.sheet else f"line {self.line}"


@dataclass(frozen=True)
class Sheet:
    name: str
    header: list[str]
    columns: dict[str, str]
    """The header's cells, by meaning."""
    rows: list[Row]
    warnings: list[str]
    split_like: str | None = None
    """A column that holds both `train` and `test`, whatever it is called."""

    @property
    def side(self) -> str | None:
        return side_in_name(self.name)


def fold(text: str) -> str:
    """What is left of a name when case, spacing and Unicode form are set aside."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def side_named(text: str) -> str | None:
    """`train`, `val` or `test`, if that is what a split cell means."""
    return _SPLITS.get(fold(text).removesuffix("."))


def side_in_name(name: str) -> str | None:
    """The side that a file's name speaks of, as `TEST_ID.csv` does."""
    sides = set(map(side_named, re.findall("[A-Z]?[a-z]+|[A-Z]+", name))) - {None}
    return sides.pop() if len(sides) == 1 else None


def read_sheet(path: Path, settings: CohortSettings, source: str = "") -> Sheet:
    """`source` is what later messages call it."""
    names, warnings = Names(settings), list[str]()
    lines: Iterator[Line] = read_cells(path, names.likeness, warnings.append)
    top = next(lines)
    header = top[1]
    columns = names.columns(header, path)
    if not columns and side_in_name(path.name):
        return Sheet(path.name, header, {"slide": header[0]}, _listed(top, lines, path, source), warnings)
    if not columns.keys() & {"slide", "patient"}:
        raise Refusal(f"The sheet {path} has no 'slide_id' column. Its columns are: {some(header, 40)}.")

    titles = {meaning: header[at] for meaning, at in columns.items()}
    from_gdc = plain(titles.get("patient", "")) in _GDC_PATIENT
    of_patient = "slide" not in columns or plain(titles.get("label", "")).endswith("projectid")
    rows, sides = list[Row](), set[tuple[int, str]]()
    for line, cells in _at_most(lines, path):
        if cells == header or _is_comment(cells):
            continue
        if any(cells[len(header) :]):
            raise Refusal(
                f"Line {line} of {path} has more values than the header has columns. "
                "Quote a value that holds a separator."
            )
        sides.update((at, side) for at, cell in enumerate(cells) if (side := _SPLITS.get(cell.lower())))
        texts = {meaning: cells[at] if at < len(cells) else "" for meaning, at in columns.items()}
        rows.append(Row(**_values(texts, from_gdc, line, path), of_patient=of_patient, line=line, sheet=source))
    if is_manifest(header):
        rows = [row for row in rows if row.slide.lower().endswith(EXTENSIONS)]
    if not rows:
        raise Refusal(f"The sheet {path} has a header and no rows{' of slides' if is_manifest(header) else ''}.")
    is_vague = plain(titles.get("split", "split")) not in ("split", plain(settings.split_column or ""))
    if is_vague and not all(side_named(row.split) for row in rows if row.split):
        rows = [replace(row, split=None) for row in rows]
        del titles["split"]
    split_like = next((title for at, title in enumerate(header) if {(at, "train"), (at, "test")} <= sides), None)
    return Sheet(path.name, header, titles, rows, warnings, split_like)


def _listed(top: Line, rest: Iterator[Line], path: Path, source: str) -> list[Row]:
    """The first column of a list with no header, or with the header and index that pandas or R gives one."""
    lines = [line for line in _at_most(chain([top], rest), path) if not _is_comment(line[1])]
    at = int(len(top[1]) > 1 and not top[1][0])
    numbered = top[1] == [str(n) for n in range(len(top[1]))] and not all(cells[0].isdecimal() for _, cells in lines)
    lines = lines[1:] if at or numbered else lines
    return [Row(cells[at], line=line, sheet=source) for line, cells in lines if any(cells[at : at + 1])]


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("#") and not any(cells[1:])


def _at_most(lines: Iterable[Line], path: Path) -> Iterator[Line]:
    yield from islice(lines, MAX_ROWS)
    if any(lines):
        raise Refusal(f"The sheet {path} has more than the limit of {MAX_ROWS:,} rows.")


def _values(cells: dict[str, str], from_gdc: bool, line: int, path: Path) -> dict[str, Any]:
    if any("\n" in text for text in cells.values()):
        raise Refusal(f"Line {line} of {path} has a value that runs over several lines. Is a quotation mark left open?")
    if failed := _FORMULA_ERRORS.intersection(cells.values()):
        raise Refusal(f"Line {line} of {path} holds {min(failed)}, from a formula that failed. Mend or empty the cell.")
    values: dict[str, Any] = {
        meaning: text
        for meaning, text in cells.items()
        if (folded := fold(text)) not in _MISSING and not (from_gdc and _GDC_MISSING.fullmatch(folded))
    }
    values["slide"] = (cells["slide"] or f"(no slide id on line {line})") if "slide" in cells else ""
    if text := values.get("mpp"):
        try:
            values["mpp"] = float(fold(text).replace(",", "."))
        except ValueError:
            values["mpp"] = math.nan
        if not math.isfinite(values["mpp"]):
            raise Refusal(
                f"Line {line} of {path} gives slide {values['slide']} an mpp of {text!r}; write a number such as 0.25."
            )
    return values
