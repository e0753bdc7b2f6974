"""Turning the texts of the label column into the labels of a task."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from cdnet.cohort.missing import missing_labels, missing_numbers
from cdnet.cohort.numbers import read_numbers
from cdnet.cohort.outcomes import number_label
from cdnet.cohort.sheet import Row, first_rows
from cdnet.cohort.text import commonest_spellings
from cdnet.config.cohort import CohortSettings
from cdnet.wording import examples


def with_numbers(rows: Sequence[Row], settings: CohortSettings, notes: list[str]) -> list[Row]:
    cells = first_rows(rows, (row.label for row in rows))
    missing = missing_numbers(cells, settings.missing_labels)
    _note_missing(missing, notes)
    given = {text: row for text, row in cells.items() if text not in missing}
    numbers = read_numbers(given, settings.target, "If it means missing, list it in cohort.missing_labels.")
    return _relabelled(rows, {text: number_label(number) for text, number in numbers.items()})


def with_classes(rows: Sequence[Row], settings: CohortSettings, notes: list[str]) -> list[Row]:
    missing = missing_labels({row.label for row in rows if row.label}, settings.missing_labels)
    _note_missing(missing, notes)
    return _relabelled(rows, commonest_spellings(row.label for row in rows if row.label not in missing))


def _note_missing(missing: set[str], notes: list[str]) -> None:
    if missing:
        notes.append(f"These labels are read as missing (see cohort.missing_labels): {examples(sorted(missing))}")


def _relabelled(rows: Sequence[Row], labels: Mapping[str, str]) -> list[Row]:
    """Returns the rows with the label of each text. A text that is not in `labels` is missing."""
    new = (labels.get(row.label or "") for row in rows)
    return [row if label == row.label else replace(row, label=label) for row, label in zip(rows, new, strict=True)]
