"""Ids that may hide that two slides are from one person. Only the user can say, so each is refused."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence

from cdnet.cohort.missing import is_missing
from cdnet.cohort.people import People
from cdnet.cohort.sheet import Row, Sheet
from cdnet.cohort.tcga import barcode
from cdnet.cohort.text import normalize_column, normalize_name
from cdnet.errors import Refusal

_FEWEST_PEOPLE = 5
_USUAL_MOST_CASES = 3
_USUAL_MOST_SLIDES = 12
"""A set of prostate biopsies has that many. Larger groups are taken for batches, scanners or hospitals."""


def refuse_doubtful_ids(sheets: Sequence[Sheet], people: People) -> None:
    _refuse_lost_zeros([row for sheet in sheets for row in sheet.rows], people)
    titles = {normalize_column(title): title for sheet in sheets for title in sheet.unknown_ids}
    for name, title in titles.items():
        cells = [
            (person, value)
            for sheet in sheets
            for own_title, values in sheet.unknown_ids.items()
            if normalize_column(own_title) == name
            for row, value in zip(sheet.rows, values, strict=True)
            if (person := _person(row, people)) and not is_missing(value)
        ]
        _refuse_grouping(title, cells, people)


def confirmation(patient_columns: Sequence[str]) -> str:
    """The option by which a user says that the patients are right as they were read."""
    setting = f"cohort.patient_column={patient_columns[0]}" if patient_columns else "cohort.patient_pattern=.+"
    return f"--set {shlex.quote(setting)}"


def _refuse_lost_zeros(rows: Iterable[Row], people: People) -> None:
    """A spreadsheet turns `0017` into `17` in a cell that is typed or pasted as a number."""
    spelling: dict[str, str] = {}
    for row in rows:
        person = _person(row, people)
        if person and person.isdecimal() and person != row.slide:
            first = spelling.setdefault(person.lstrip("0"), person)
            if first != person:
                raise Refusal(
                    f"The patient ids {first} and {person} ({row.place}) differ only in leading zeros. "
                    f"If they are one person, write them alike. If not, confirm it with {confirmation(people.columns)}."
                )


def _refuse_grouping(title: str, cells: Sequence[tuple[str, str]], people: People) -> None:
    """`cells` holds each row's person, and its value in the column. People make many small groups."""
    groups, value_of = defaultdict[str, list[str]](list), dict[str, str]()
    for person, value in cells:
        if normalize_name(person) not in value_of:
            value_of[normalize_name(person)] = normalize_name(value)
            groups[normalize_name(value)].append(person)
        elif value_of[normalize_name(person)] != normalize_name(value):
            return  # It is finer than the person, as a block's number is.
    most = _USUAL_MOST_CASES if people.columns else _USUAL_MOST_SLIDES
    if _FEWEST_PEOPLE <= len(groups) < len(value_of) <= most * len(groups):
        first, second, *_ = next(group for group in groups.values() if len(group) > 1)
        raise Refusal(
            f"{first} and {second} would count as two patients, but have the same value in the column {title!r}. "
            f"If that column identifies the person, use --set {shlex.quote(f'cohort.patient_column={title}')}. "
            f"If they are two people, confirm it with {confirmation(people.columns)}."
        )


def _person(row: Row, people: People) -> str | None:
    """None if another sheet gives the row's patient."""
    if row.patient:
        return people.person(row.patient)
    if code := barcode(row.slide):
        return code.patient
    return None if people.columns else row.slide
