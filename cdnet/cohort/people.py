"""Choosing the id column that identifies the person.

A sheet may have an id for each operation, such as `case_id`, and another for each person, such as `MRN`.
The split must follow the coarser of the two.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from cdnet.cohort.sheet import Row, Sheet
from cdnet.cohort.text import normalize_column, normalize_name
from cdnet.errors import Refusal
from cdnet.wording import examples

_NAME_THE_COLUMN = "Name the column that identifies the person with --set cohort.patient_column=NAME."
_YES_OR_NO = {"0", "1", "yes", "no", "y", "n", "true", "false", "case", "control"}

IdCells = list[tuple[Row, Any]]
"""Rows, each with its value in one id column."""


class People(NamedTuple):
    columns: list[str]
    """The titles of the columns that the patients are read from."""
    person_of: dict[str, str]
    """The person for each normalised patient id. Empty unless another column is coarser than the patient column."""

    def person(self, patient: str) -> str:
        return self.person_of.get(normalize_name(patient), patient)


def find_people(sheets: Sequence[Sheet]) -> People:
    """Finds the coarsest id column of all the sheets together, since one person's cases may be in several."""
    groupings = {}
    for title, cells in gather_columns(sheets, lambda sheet: sheet.person_ids).items():
        cells = [(row, value) for row, value in cells if row.patient]
        if _is_coarser(cells):
            groupings[title] = _grouping(title, cells)
    if not groupings:
        titles = {sheet.columns["patient"] for sheet in sheets if "patient" in sheet.columns}
        return People(sorted(titles), {})

    for title, grouping in groupings.items():
        if all(_contains(grouping, other) for other in groupings.values()):
            return People([title], grouping)
    raise Refusal(f"The columns {examples(groupings)} disagree on which slides are from one person. {_NAME_THE_COLUMN}")


def gather_columns(sheets: Sequence[Sheet], columns_of: Callable[[Sheet], dict[str, list[Any]]]) -> dict[str, IdCells]:
    """Returns each column's cells from all the sheets that have it, under the first spelling of its title."""
    titles: dict[str, str] = {}
    cells: dict[str, IdCells] = defaultdict(list)
    for sheet in sheets:
        for title, values in columns_of(sheet).items():
            title = titles.setdefault(normalize_column(title), title)
            cells[title] += zip(sheet.rows, values, strict=True)
    return cells


def _is_coarser(cells: IdCells) -> bool:
    """Returns whether two patient ids share a value of the column. A constant, or yes and no, are not ids."""
    patients_of = defaultdict(set)
    for row, value in cells:
        if value:
            patients_of[normalize_name(value)].add(normalize_name(str(row.patient)))
    if len(patients_of) < 2 or patients_of.keys() <= _YES_OR_NO:
        return False
    return any(len(patients) > 1 for patients in patients_of.values())


def _grouping(title: str, cells: IdCells) -> dict[str, str]:
    """Returns the column's value for each patient id, which must have exactly one."""
    spellings: dict[str, str] = {}
    person_of: dict[str, str] = {}
    for row, value in cells:
        if value:
            person = spellings.setdefault(normalize_name(value), value)
            first = person_of.setdefault(normalize_name(str(row.patient)), person)
            if first != person:
                raise Refusal(
                    f"The column {title!r} and the patient ids disagree on which slides are from one person: "
                    f"{row.patient} has both {first} and {person} ({row.location}). {_NAME_THE_COLUMN}"
                )
    for row, _ in cells:
        if normalize_name(str(row.patient)) not in person_of:
            raise Refusal(
                f"The column {title!r} shows that some patient ids belong to one person, but it is empty for "
                f"{row.patient} ({row.location}). Fill it in, or name another with --set cohort.patient_column=NAME."
            )
    return person_of


def _contains(coarse: Mapping[str, str], fine: Mapping[str, str]) -> bool:
    """Returns whether the ids that `fine` groups together are together in `coarse` too."""
    pairs = {(person, coarse.get(patient, patient)) for patient, person in fine.items()}
    return len(pairs) == len(set(fine.values()))
