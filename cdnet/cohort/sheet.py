"""The label sheet: which columns mean what, and what each row says."""

import math
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from cdnet.cohort.cells import plain, read_cells
from cdnet.config.cohort import CohortSettings
from cdnet.errors import Refusal

MAX_ROWS = 1_000_000

_PERSONS = ("patient", "bcrpatient", "casesubmitter", "case", "subject", "participant", "donor")
_IDS = ("id", "", "barcode", "number", "no", "nr", "code", "name")
# Most specific first: a sheet with both `slide` and `file_name` is read by `slide`.
_NAMES = {
    "slide": ("slideid", "slide", "slidename", "slidesubmitterid", "filename", "file", "imageid", "image", "wsi"),
    "patient": (*(person + id_ for person in _PERSONS for id_ in _IDS), "pid", "patid", "mrn"),
    "site": ("site", "siteid", "center", "centre", "hospital", "institution"),
    "split": ("split", "set", "subset", "partition", "dataset"),
    "mpp": ("mpp",),
}
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "<na>", "-", "--", "'--", "?"}
_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"} | dict.fromkeys(
    ("val", "valid", "validation"), "val"
)


@dataclass(frozen=True)
class Row:
    slide: str
    label: str | None = None
    patient: str | None = None
    site: str | None = None
    split: str | None = None
    mpp: float | None = None
    line: int = field(default=0, compare=False)


def fold(text: str) -> str:
    """What is left of a name when case, spacing and Unicode form are set aside."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def read_sheet(path: Path, settings: CohortSettings, need_labels: bool = True) -> list[Row]:
    names = _NAMES | {"label": (plain(settings.label_column),)}
    needed = ["slide", "label"] if need_labels else ["slide"]
    if settings.patient_column:
        names["patient"] = (plain(settings.patient_column),)
        needed.append("patient")

    lines = read_cells(path, lambda cells: sum(any(plain(c) in usual for c in cells) for usual in names.values()))
    _, header = next(lines)
    columns = _columns(header, names, path)
    for meaning in needed:
        if meaning not in columns:
            wanted = {"slide": "slide_id", "label": settings.label_column, "patient": settings.patient_column}[meaning]
            hint = " Name another with --set cohort.label_column=NAME." if meaning == "label" else ""
            raise Refusal(f"The sheet {path} has no {wanted!r} column. Its columns are: {', '.join(header)}.{hint}")

    alike = [cell for cell in header if re.search("(patient|subject|case).*(id|key|num)", plain(cell))]
    if alike and "patient" not in columns and "label" in columns:
        raise Refusal(
            f"The column {alike[0]!r} of {path} may name the patients, who must not cross the split. If it does, use "
            "--set cohort.patient_column=NAME; if not, add a patient_id column or rename it."
        )

    rows: list[Row] = []
    for line, cells in lines:
        where = f"Line {line} of {path}"
        if cells == header or (cells[0].startswith("#") and not any(cells[1:])):
            continue
        if any(cells[len(header) :]):
            raise Refusal(f"{where} has more values than the header has columns. Quote a value that holds a separator.")
        if len(rows) == MAX_ROWS:
            raise Refusal(f"The sheet {path} has more than the limit of {MAX_ROWS:,} rows.")
        values = {meaning: cells[at] for meaning, at in columns.items() if at < len(cells)}
        rows.append(_row(values, line, where))
    if not rows:
        raise Refusal(f"The sheet {path} has a header and no rows.")
    is_vague = "split" in columns and plain(header[columns["split"]]) != "split"
    if is_vague and not all(side_named(row.split) for row in rows if row.split):
        rows = [replace(row, split=None) for row in rows]
    return _spell_alike(rows)


def side_named(text: str) -> str | None:
    """`train`, `val` or `test`, if that is what a split cell means."""
    return _SPLITS.get(fold(text))


def _columns(header: list[str], names: dict[str, tuple[str, ...]], path: Path) -> dict[str, int]:
    found, columns = [plain(cell) for cell in header], {}
    for meaning, usual in names.items():
        if name := next((name for name in usual if name in found), None):
            if found.count(name) > 1:
                raise Refusal(f"The sheet {path} has two columns called {header[found.index(name)]!r}. Rename one.")
            columns[meaning] = found.index(name)
    return columns


def _row(cells: dict[str, str], line: int, where: str) -> Row:
    if any("\n" in text for text in cells.values()):
        raise Refusal(f"{where} has a value that runs over several lines. Is a quotation mark left open?")
    values: dict[str, Any] = {meaning: text for meaning, text in cells.items() if fold(text) not in _MISSING}
    values["slide"] = cells.get("slide") or f"(no slide id on line {line})"
    if text := values.get("mpp"):
        try:
            values["mpp"] = float(fold(text).replace(",", "."))
        except ValueError:
            values["mpp"] = math.nan
        if not math.isfinite(values["mpp"]):
            raise Refusal(f"{where} gives slide {values['slide']} an mpp of {text!r}; write a number such as 0.25.")
    return Row(**values, line=line)


def _spell_alike(rows: list[Row]) -> list[Row]:
    """`LUAD` and `luad`, or `1` and `1.0`, are one value, spelt as most rows spell it."""

    def same(text: str) -> str:
        return re.sub(r"^(\d+)[.,]0$", r"\1", fold(text).removesuffix("."))

    spellings: dict[str, dict[str | None, str]] = {}
    for column in ("label", "patient", "site"):
        counts = Counter(text for row in rows if (text := getattr(row, column)))
        usual: dict[str, str] = {}
        spellings[column] = {t: usual.setdefault(same(t), t) for t in sorted(counts, key=lambda t: (-counts[t], t))}
    changes: Any = ({column: to.get(getattr(row, column)) for column, to in spellings.items()} for row in rows)
    return [replace(row, **change) for row, change in zip(rows, changes, strict=True)]
