"""Which of a sheet's columns mean what."""

import re
from collections.abc import Collection
from pathlib import Path

from cdnet.cohort.hospitals import is_site_table
from cdnet.cohort.text import normalize_column
from cdnet.config.cohort import CohortSettings
from cdnet.errors import Refusal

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
_ANY_ID = re.compile(r".*(id|identifier|key|num|number|no|nr|accession|specimen|sample)")
# Most specific first: a sheet with both `slide` and `file_name` is read by `slide`.
_USUAL = {
    "slide": ("slideid", "slide", "slidename", "slidesubmitterid", "filename", "file", "imageid", "image", "wsi"),
    "patient": (*(person + id_ for person in _PERSONS for id_ in _IDS), *_ABBREVIATIONS, *_RECORD_NUMBERS),
    "label": (),
    # Beside a hospital, a `site` is a part of that hospital, a TCGA code or a place in the body.
    "site": ("hospital", "institution", "site", "siteid", "center", "centre"),
    "split": ("split", "set", "subset", "partition", "dataset"),
    "mpp": ("mpp",),
    "tissue": ("sampletype", "tissuetype", "specimentype"),
}


def asked_columns(settings: CohortSettings) -> dict[str, str]:
    """The columns that the settings name, by meaning."""
    named = {meaning: getattr(settings, f"{meaning}_column") for meaning in ("label", "patient", "site", "split")}
    return {meaning: name for meaning, name in named.items() if name}


class Names:
    def __init__(self, settings: CohortSettings) -> None:
        asked = {meaning: (normalize_column(name),) for meaning, name in asked_columns(settings).items()}
        self._asked = asked
        self._names = {meaning: (*asked.get(meaning, ()), *usual) for meaning, usual in _USUAL.items()}

    def likeness(self, cells: list[str]) -> int:
        """How many meanings a row would have as the header."""
        found = set(map(normalize_column, cells))
        return sum(not found.isdisjoint(names) for names in self._names.values()) + is_site_table(cells)

    def columns(self, header: list[str], path: Path) -> dict[str, int]:
        found, columns = [normalize_column(cell) for cell in header], {}
        for meaning, names in self._names.items():
            if name := next((name for name in names if name in found), None):
                if found.count(name) > 1:
                    raise Refusal(f"The sheet {path} has two columns called {header[found.index(name)]!r}. Rename one.")
                columns[meaning] = found.index(name)
        alike = [cell for cell in header if re.search("(patient|subject|case).*(id|key|num)", normalize_column(cell))]
        if alike and "patient" not in columns and "label" in columns:
            raise Refusal(
                f"The column {alike[0]!r} of {path} may name the patients, who must not cross the split. If it does, "
                "use --set cohort.patient_column=NAME; if not, add a patient_id column or rename it."
            )
        return columns

    def other_ids(self, header: list[str], columns: dict[str, int]) -> dict[str, int]:
        """The columns that may name the person as well as the patient column does, unless the user chose that one."""
        if "patient" not in columns or normalize_column(header[columns["patient"]]) in self._asked.get("patient", ()):
            return {}
        others = {}
        for at, title in enumerate(header):
            name = normalize_column(title)
            is_id = name in _USUAL["patient"] or _PERSON_ID.fullmatch(name)
            # Two people may have one name, and a name must not reach the reports in place of an id.
            if is_id and not name.endswith("name") and at not in columns.values():
                others[title] = at
        return others


def unknown_ids(header: list[str], known: Collection[int]) -> dict[str, int]:
    """The further columns that are named as ids are, such as `Hospital No`. What they identify is not known."""
    return {
        title: at
        for at, title in enumerate(header)
        if at not in known and (_ANY_ID.fullmatch(normalize_column(title)) or title.endswith("#"))
    }
