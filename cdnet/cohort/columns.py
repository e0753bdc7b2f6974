"""Finding the slide, patient, label and other columns in a sheet's header."""

import re
from collections.abc import Collection, Mapping, Sequence
from itertools import product
from pathlib import Path

from cdnet.cohort.hospitals import is_site_table
from cdnet.cohort.split_files import has_column_per_split
from cdnet.cohort.text import normalize_column
from cdnet.config.cohort import CohortSettings
from cdnet.errors import Refusal

COLUMNS_SHOWN = 40
"""How many of a sheet's column names a message lists."""

_PERSONS = (
    "patient",
    "bcrpatient",
    "casesubmitter",
    "casessubmitter",
    "case",
    "subject",
    "participant",
    "donor",
    "person",
    "individual",
)
_IDS = ("id", "", "barcode", "number", "no", "nr", "code", "name")
_ABBREVIATIONS = ("pid", "patid", "ptid", "ptno", "ptnumber")
_RECORD_NUMBERS = ("mrn", "medicalrecordnumber", "medicalrecordno", "nhsnumber", "nhsno")
_PERSON_ID = re.compile(f".*(({'|'.join(_PERSONS)})(u{{0,2}}id|identifier|key|num|number|no)|mrn)")
"""Also matches names such as `anon_patient_uid`."""
_POSSIBLE_PERSON_ID = re.compile("(patient|subject|case).*(id|key|num)")
_ANY_ID = re.compile(r".*(id|identifier|key|num|number|no|nr|accession|specimen|sample)")

# The column names for each role, most specific first: of `slide` and `file_name`, `slide` is read.
_STANDARD_NAMES = {
    "slide": ("slideid", "slide", "slidename", "slidesubmitterid", "filename", "file", "imageid", "image", "wsi"),
    "patient": (*map("".join, product(_PERSONS, _IDS)), *_ABBREVIATIONS, *_RECORD_NUMBERS),
    "label": (),
    "event": (),
    # Beside a `hospital` column, `site` is a part of that hospital, a TCGA code or a place in the body.
    "site": ("hospital", "institution", "site", "siteid", "center", "centre"),
    "split": ("split", "set", "subset", "partition", "dataset"),
    "mpp": ("mpp",),
    "tissue": ("sampletype", "tissuetype", "specimentype"),
}


def configured_columns(settings: CohortSettings) -> dict[str, str]:
    """Returns the column names that the settings give, by role."""
    names = {"label": settings.target}  # For survival, this is the column of times.
    names |= {role: getattr(settings, f"{role}_column") for role in ("event", "patient", "site", "split")}
    return {role: name for role, name in names.items() if name}


class ColumnFinder:
    """Gives columns their roles, such as `slide` or `label`. A name in the settings beats the standard names."""

    def __init__(self, settings: CohortSettings) -> None:
        self._configured = {role: (normalize_column(name),) for role, name in configured_columns(settings).items()}
        self._names = {role: self._configured.get(role, ()) + names for role, names in _STANDARD_NAMES.items()}

    def header_score(self, cells: list[str]) -> int:
        """Returns the number of roles that would have a column, if this row were the header."""
        titles = set(map(normalize_column, cells))
        roles = sum(not titles.isdisjoint(names) for names in self._names.values())
        return roles + is_site_table(cells) + has_column_per_split(cells)

    def columns(self, header: list[str], path: Path) -> dict[str, int]:
        """Returns the index of each role's column."""
        columns = find_columns(header, self._names, path)
        if "label" in columns and "patient" not in columns:
            for title in header:
                if _POSSIBLE_PERSON_ID.search(normalize_column(title)):
                    raise Refusal(
                        f"The sheet {path} has no patient_id column, but its column {title!r} may identify patients. "
                        "If it does, use --set cohort.patient_column=NAME, so that each patient stays in one split. "
                        "If it does not, rename it or add a patient_id column."
                    )
        return columns

    def person_ids(self, header: list[str], columns: dict[str, int]) -> dict[str, int]:
        """Returns the other columns that may identify the person, by title, unless the user chose the column."""
        if "patient" not in columns:
            return {}
        if normalize_column(header[columns["patient"]]) in self._configured.get("patient", ()):
            return {}
        others = {}
        for index, title in enumerate(header):
            name = normalize_column(title)
            is_id = name in _STANDARD_NAMES["patient"] or _PERSON_ID.fullmatch(name)
            # Two people may have the same name, and a name must not appear in reports in place of an id.
            if is_id and not name.endswith("name") and index not in columns.values():
                others[title] = index
        return others


def find_columns(header: list[str], names: Mapping[str, Sequence[str]], path: Path) -> dict[str, int]:
    """Returns, for each key, the index of the first of its normalised names that the header has."""
    titles = list(map(normalize_column, header))
    columns = {}
    for key, candidates in names.items():
        name = next((name for name in candidates if name in titles), None)
        if name:
            columns[key] = titles.index(name)
            if titles.count(name) > 1:
                raise Refusal(f"The sheet {path} has two columns called {header[columns[key]]!r}. Rename one.")
    return columns


def unknown_ids(header: list[str], known: Collection[int]) -> dict[str, int]:
    """Returns the columns, by title, that look like ids but do not say what they identify, such as `Hospital No`."""
    return {
        title: index
        for index, title in enumerate(header)
        if index not in known and (_ANY_ID.fullmatch(normalize_column(title)) or title.endswith("#"))
    }
