"""Turning the texts of the label column into the labels of a task."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from cdnet.cohort.missing import missing_labels, missing_numbers
from cdnet.cohort.numbers import read_numbers
from cdnet.cohort.outcomes import number_label
from cdnet.cohort.sheet import Row, first_rows
from cdnet.cohort.text import commonest_spellings, normalize_value
from cdnet.config.cohort import CohortSettings
from cdnet.config.selection import parse_merge
from cdnet.errors import Refusal
from cdnet.wording import count, examples

_LABELS_SHOWN = 20


def with_numbers(rows: Sequence[Row], settings: CohortSettings, notes: list[str]) -> list[Row]:
    cells = first_rows(rows, (row.label for row in rows))
    missing = missing_numbers(cells, settings.missing_labels)
    _note_missing(missing, notes)
    given = {text: row for text, row in cells.items() if text not in missing}
    numbers = read_numbers(given, settings.target, "If it means missing, list it in cohort.missing_labels.")
    return _relabelled(rows, {text: number_label(number) for text, number in numbers.items()})


def with_classes(rows: Sequence[Row], settings: CohortSettings, need_labels: bool, notes: list[str]) -> list[Row]:
    """Returns the rows with merged labels, in one spelling. Labels to drop stay, until they are joined to slides."""
    if settings.merge_labels:
        rows = _merged(rows, settings, need_labels, notes)
    labels = {row.label for row in rows if row.label}
    if need_labels:
        _refuse_unmatched("drop_labels", settings.drop_labels, labels, settings.target)
    dropped = set(map(normalize_value, settings.drop_labels))
    kept = {label for label in labels if normalize_value(label) not in dropped}
    missing = missing_labels(kept, settings.missing_labels)
    _note_missing(missing, notes)
    return _relabelled(rows, commonest_spellings(row.label for row in rows if row.label not in missing))


def _merged(rows: Sequence[Row], settings: CohortSettings, need_labels: bool, notes: list[str]) -> list[Row]:
    counts = Counter(row.label for row in rows if row.label)
    merges = list(map(parse_merge, settings.merge_labels))
    if need_labels:  # Another hospital's sheet need not have every label that a model was trained with.
        _refuse_unmatched("merge_labels", [old for old, _ in merges], counts, settings.target)
    new_names: dict[str, str] = {}
    for old, new in merges:
        first = new_names.setdefault(normalize_value(old), new)
        if first != new:
            raise Refusal(f"cohort.merge_labels makes {old} both {first} and {new}. Keep one of them.")

    labels = {label: new_names.get(normalize_value(label), label) for label in sorted(counts)}
    changes = [f"{old} as {new} ({count(counts[old], 'row')})" for old, new in labels.items() if old != new]
    notes.append(f"cohort.merge_labels reads {examples(changes, _LABELS_SHOWN) or 'no label differently'}.")
    return _relabelled(rows, labels)


def _refuse_unmatched(setting: str, names: Sequence[str], labels: Collection[str], column: str) -> None:
    found = set(map(normalize_value, labels))
    if unmatched := [name for name in names if normalize_value(name) not in found]:
        raise Refusal(
            f"cohort.{setting} names {examples(unmatched)}, which is not a label in the column {column!r}. "
            f"The labels are: {examples(sorted(labels), _LABELS_SHOWN)}."
        )


def _note_missing(missing: set[str], notes: list[str]) -> None:
    if missing:
        notes.append(f"These labels are read as missing (see cohort.missing_labels): {examples(sorted(missing))}")


def _relabelled(rows: Sequence[Row], labels: Mapping[str, str]) -> list[Row]:
    """Returns the rows with the label of each text. A text that is not in `labels` is missing."""
    new = (labels.get(row.label or "") for row in rows)
    return [row if label == row.label else replace(row, label=label) for row, label in zip(rows, new, strict=True)]
