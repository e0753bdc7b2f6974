"""Which of a sheet's id columns names the person.

A sheet may hold an id for each operation, such as `case_id`, beside one for each person, such as `MRN`.
The split must follow the coarser of the two.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cdnet.cohort.sheet import Row, Sheet
from cdnet.cohort.text import normalize_column, normalize_name
from cdnet.errors import Refusal
from cdnet.wording import examples

_NAME_THE_COLUMN = "Name the column that identifies the person with --set cohort.patient_column=NAME."
_YES_OR_NO = {"0", "1", "yes", "no", "y", "n", "true", "false", "case", "control"}


class People(NamedTuple):
    columns: list[str]
    """Those that the patients are read from."""
    person_of: dict[str, str]
    """By the folded id in a row. Empty unless another column is coarser than the rows' own."""

    def person(self, patient: str) -> str:
        return self.person_of.get(normalize_name(patient), patient)


class _Column(NamedTuple):
    title: str
    cells: list[tuple[Row, str | None]]


def find_people(sheets: Sequence[Sheet]) -> People:
    """The sheets are judged together, since a person's two cases may be in two of them."""
    coarser = [column for column in _other_id_columns(sheets) if _joins_patients(column)]
    if not coarser:
        return People(sorted({sheet.columns["patient"] for sheet in sheets if "patient" in sheet.columns}), {})

    groupings = {column.title: _grouping(column) for column in coarser}
    for title, grouping in groupings.items():
        if all(_contains(grouping, other) for other in groupings.values()):
            return People([title], grouping)
    raise Refusal(f"The columns {examples(groupings)} group the slides into different people. {_NAME_THE_COLUMN}")


def _other_id_columns(sheets: Sequence[Sheet]) -> list[_Column]:
    columns: dict[str, _Column] = {}
    for sheet in sheets:
        for title, values in sheet.other_ids.items():
            column = columns.setdefault(normalize_column(title), _Column(title, []))
            column.cells.extend((row, value) for row, value in zip(sheet.rows, values, strict=True) if row.patient)
    return list(columns.values())


def _joins_patients(column: _Column) -> bool:
    """Whether one of its values stands beside two patient ids. A constant, or yes and no, are not ids."""
    patients_of = defaultdict(set)
    for row, value in column.cells:
        if value:
            patients_of[normalize_name(value)].add(normalize_name(str(row.patient)))
    if len(patients_of) < 2 or patients_of.keys() <= _YES_OR_NO:
        return False
    return any(len(patients) > 1 for patients in patients_of.values())


def _grouping(column: _Column) -> dict[str, str]:
    """The column's value for each patient id, which must have exactly one."""
    spelling: dict[str, str] = {}
    person_of: dict[str, str] = {}
    for row, value in column.cells:
        if value:
            person = spelling.setdefault(normalize_name(value), value)
            first = person_of.setdefault(normalize_name(str(row.patient)), person)
            if first != person:
                raise Refusal(
                    f"The column {column.title!r} groups the slides into other people than the patient ids do: "
                    f"{row.patient} has both {first} and {person} ({row.place}). {_NAME_THE_COLUMN}"
                )
    for row, _ in column.cells:
        if normalize_name(str(row.patient)) not in person_of:
            raise Refusal(
                f"The column {column.title!r} shows that some patient ids are one person, but is empty for "
                f"{row.patient} ({row.place}). Fill it in, or name another with --set cohort.patient_column=NAME."
            )
    return person_of


def _contains(coarse: Mapping[str, str], fine: Mapping[str, str]) -> bool:
    """Whether all the ids that `fine` puts together are together in `coarse` too."""
    pairs = {(person, coarse.get(patient, patient)) for patient, person in fine.items()}
    return len(pairs) == len(set(fine.values()))
