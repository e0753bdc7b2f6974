"""One sheet: a table of slides, a table of patients, a bare list of slides, or GDC's manifest or site codes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, repeat
from pathlib import Path

from cdnet.cohort.cells import Line, read_cells
from cdnet.cohort.columns import Names, unknown_ids
from cdnet.cohort.gdc import is_manifest
from cdnet.cohort.hospitals import is_site_table, read_site_table
from cdnet.cohort.text import SIDES, normalize_column, side_in_name, side_named
from cdnet.cohort.values import values_of
from cdnet.config.cohort import CohortSettings
from cdnet.errors import Refusal
from cdnet.slides.discover import EXTENSIONS
from cdnet.wording import examples

_OTHER_ID = "other id: "
_UNKNOWN_ID = "unknown id: "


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
    notes: list[str]
    split_like: str | None = None
    """A column that holds both `train` and `test`, whatever it is called."""
    hospitals: dict[str, str] = field(default_factory=dict)
    """By TCGA site code. Only GDC's table of codes has these, and it has no rows."""
    other_ids: dict[str, list[str | None]] = field(default_factory=dict)
    """By title, the values of further columns that may name the person: one for each row."""
    unknown_ids: dict[str, list[str]] = field(default_factory=dict)
    """The same for id columns whose titles do not say what they identify."""

    @property
    def side(self) -> str | None:
        return side_in_name(self.name)


def read_sheet(path: Path, settings: CohortSettings, source: str = "") -> Sheet:
    """`source` is what later messages call it."""
    names, notes = Names(settings), list[str]()
    lines = read_cells(path, names.likeness, notes.append)
    top = next(lines)
    header = top[1]
    columns = names.columns(header, path)
    if is_site_table(header) and not columns.keys() & {"slide", "patient"}:
        return Sheet(path.name, header, {}, [], notes, hospitals=read_site_table(header, lines, path))
    if not columns and side_in_name(path.name):
        return Sheet(path.name, header, {"slide": header[0]}, _listed(top, lines, source), notes)
    if not columns.keys() & {"slide", "patient"}:
        raise Refusal(f"The sheet {path} has no 'slide_id' column. Its columns are: {examples(header, 40)}.")

    titles = {meaning: header[at] for meaning, at in columns.items()}
    id_columns = {f"{_OTHER_ID}{title}": at for title, at in names.other_ids(header, columns).items()}
    read = columns | id_columns
    unknown_columns = {f"{_UNKNOWN_ID}{title}": at for title, at in unknown_ids(header, read.values()).items()}
    numbers, texts, split_like = _body(lines, header, read | unknown_columns, path)
    unknown = {key.removeprefix(_UNKNOWN_ID): texts.pop(key) for key in unknown_columns}
    values = values_of(texts, numbers, path)
    other_ids = {key.removeprefix(_OTHER_ID): values[key] for key in id_columns if any(values[key])}
    if other_ids and not any(values["patient"]):
        titles["patient"] = next(iter(other_ids))
        values["patient"] = other_ids.pop(titles["patient"])
    is_vague = normalize_column(titles.get("split", "split")) not in (
        "split",
        normalize_column(settings.split_column or ""),
    )
    if is_vague and not all(map(side_named, set(values["split"]) - {None})):
        del values["split"], titles["split"]
    of_patient = "slide" not in columns or normalize_column(titles.get("label", "")).endswith("projectid")
    given = (values.get(meaning, repeat(None)) for meaning in ("label", "patient", "site", "split", "mpp", "tissue"))
    rows = list(map(Row, values.get("slide", repeat("")), *given, repeat(of_patient), numbers, repeat(source)))
    if is_manifest(header):
        rows = [row for row in rows if row.slide.lower().endswith(EXTENSIONS)]
        other_ids, unknown = {}, {}
    if not rows:
        raise Refusal(f"The sheet {path} has a header and no rows{' of slides' if is_manifest(header) else ''}.")
    return Sheet(path.name, header, titles, rows, notes, split_like, other_ids=other_ids, unknown_ids=unknown)


def _body(
    lines: Iterator[Line], header: list[str], columns: Mapping[str, int], path: Path
) -> tuple[list[int], dict[str, list[str]], str | None]:
    """The rows' line numbers, the cells of the columns that have a meaning, and the sheet's `split_like`."""
    numbers, texts, sides = [], {meaning: list[str]() for meaning in columns}, set[tuple[int, str]]()
    for line, cells in lines:
        if _is_comment(cells):
            continue
        if any(cells[len(header) :]):
            raise Refusal(
                f"Line {line} of {path} has more values than the header has columns. "
                "Quote a value that holds a separator."
            )
        if not SIDES.keys().isdisjoint(map(str.lower, cells)):
            sides.update((at, side) for at, cell in enumerate(cells) if (side := SIDES.get(cell.lower())))
        numbers.append(line)
        for meaning, at in columns.items():
            texts[meaning].append(cells[at] if at < len(cells) else "")
    split_like = next((title for at, title in enumerate(header) if {(at, "train"), (at, "test")} <= sides), None)
    return numbers, texts, split_like


def _listed(top: Line, rest: Iterator[Line], source: str) -> list[Row]:
    """The first column of a list with no header, or with the header and index that pandas or R gives one."""
    lines = [line for line in chain([top], rest) if not _is_comment(line[1])]
    at = int(len(top[1]) > 1 and not top[1][0])
    numbered = top[1] == [str(n) for n in range(len(top[1]))] and not all(cells[0].isdecimal() for _, cells in lines)
    lines = lines[1:] if at or numbered else lines
    return [Row(cells[at], line=line, sheet=source) for line, cells in lines if any(cells[at : at + 1])]


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("#") and not any(cells[1:])
