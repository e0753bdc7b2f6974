"""Refusing ids that may hide that two slides are from one person. Only the user can tell."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain

from cdnet.cohort.missing import is_missing
from cdnet.cohort.people import IdCells, People, gather_columns
from cdnet.cohort.sheet import Row, Sheet
from cdnet.cohort.tcga import barcode
from cdnet.cohort.text import normalize_name
from cdnet.errors import Refusal

_MIN_PEOPLE = 5
_MAX_CASES_PER_PERSON = 3
_MAX_SLIDES_PER_PERSON = 12
"""A set of prostate biopsies has this many. Larger groups are taken for batches, scanners or hospitals."""


def refuse_doubtful_ids(sheets: Sequence[Sheet], people: People) -> None:
    _refuse_lost_zeros(sheets, people)
    for title, cells in gather_columns(sheets, lambda sheet: sheet.unknown_ids).items():
        _refuse_person_sized_groups(title, cells, people)


def confirming_option(patient_columns: Sequence[str]) -> str:
    """Returns the option with which a user confirms that the patients were read correctly."""
    setting = f"cohort.patient_column={patient_columns[0]}" if patient_columns else "cohort.patient_pattern=.+"
    return f"--set {shlex.quote(setting)}"


def _refuse_lost_zeros(sheets: Sequence[Sheet], people: People) -> None:
    """Refuses `0017` beside `17`: a spreadsheet drops the zeros of a cell that it takes for a number."""
    spellings: dict[str, str] = {}
    for row in chain.from_iterable(sheet.rows for sheet in sheets):
        person = _person(row, people)
        if person and person.isdecimal() and person != row.slide:
            first = spellings.setdefault(person.lstrip("0"), person)
            if first != person:
                raise Refusal(
                    f"The patient ids {first} and {person} ({row.location}) differ only in leading zeros. "
                    "If they are one person, write them the same way. "
                    f"If they are two people, confirm it with {confirming_option(people.columns)}."
                )


def _refuse_person_sized_groups(title: str, cells: IdCells, people: People) -> None:
    """Refuses a column that puts the patients into many small groups, as an id of the person would."""
    groups = defaultdict(list)
    value_of: dict[str, str] = {}
    for row, text in cells:
        person = _person(row, people)
        if not person or is_missing(text):
            continue
        key = normalize_name(person)
        value = normalize_name(text)
        if key not in value_of:
            value_of[key] = value
            groups[value].append(person)
        elif value_of[key] != value:
            return  # The column is finer than the person, as a block number is.

    max_size = _MAX_CASES_PER_PERSON if people.columns else _MAX_SLIDES_PER_PERSON
    if _MIN_PEOPLE <= len(groups) < len(value_of) <= max_size * len(groups):
        first, second, *_ = next(group for group in groups.values() if len(group) > 1)
        raise Refusal(
            f"{first} and {second} would count as two patients, but have the same value in the column {title!r}. "
            f"If that column identifies the person, use {confirming_option([title])}. "
            f"If they are two people, confirm it with {confirming_option(people.columns)}."
        )


def _person(row: Row, people: People) -> str | None:
    """Returns the row's person, or None if another sheet gives it."""
    if row.patient:
        return people.person(row.patient)
    if code := barcode(row.slide):
        return code.patient
    return None if people.columns else row.slide
