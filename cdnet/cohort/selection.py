"""Leaving slides out on purpose: by `cohort.filters`, by `cohort.drop_labels`, or since a split file omits them."""

from collections import Counter
from collections.abc import Iterator, Sequence

from cdnet.cohort.joining import JoinedRows
from cdnet.cohort.numbers import parse_number
from cdnet.cohort.outcomes import number_label
from cdnet.cohort.sheet import Row
from cdnet.cohort.text import normalize_value
from cdnet.config.selection import COMPARISONS, Filter
from cdnet.errors import Refusal
from cdnet.wording import count, examples


def apply_filters(joined: JoinedRows, sheet_rows: Sequence[Row], filters: Sequence[Filter]) -> Iterator[str]:
    """Leaves out the slides that fail a filter, and yields a note for each filter. A missing value always fails."""
    for condition in filters:
        column = condition.column
        passing = _passing_values(condition, {value for row in sheet_rows if (value := row.clinical.get(column))})
        values = {name: row.clinical.get(column) for name, row in joined.rows.items() if name not in joined.left_out}
        failing = [name for name, value in values.items() if value not in passing]
        if len(failing) == len(values):
            raise Refusal(
                f"None of the {count(len(values), 'slide')} passes the filter {condition}. Change cohort.filters."
            )
        joined.leave_out(failing)
        joined.forget_absent(
            [row for row in sheet_rows if column in row.clinical and row.clinical[column] not in passing]
        )

        note = f"The filter {condition} keeps {len(values) - len(failing):,} of {count(len(values), 'slide')}."
        missing = sum(value is None for value in values.values())
        yield f"{note} Those left out include {missing:,} with no value." if missing else note


def drop_labels(joined: JoinedRows, labels: Sequence[str]) -> Iterator[str]:
    """Leaves out the slides that have these labels, and yields a note if there are any."""
    listed = set(map(normalize_value, labels))
    counts = Counter(row.label for row in joined.rows.values() if row.label)
    dropped = {label: number for label, number in sorted(counts.items()) if normalize_value(label) in listed}
    if dropped:
        joined.leave_out([name for name, row in joined.rows.items() if row.label in dropped])
        by_label = examples([f"{number:,} {label}" for label, number in dropped.items()])
        yield f"cohort.drop_labels leaves out {count(sum(dropped.values()), 'slide')}: {by_label}"


def drop_unlisted(joined: JoinedRows, split_files: Sequence[str]) -> Iterator[str]:
    """Leaves out the labelled slides that have no split, and yields a warning if there are any."""
    labelled = {name: row for name, row in joined.rows.items() if row.label}
    unlisted = [name for name, row in labelled.items() if not row.split]
    if not unlisted:
        return
    files = examples(split_files)
    if len(unlisted) == len(labelled):
        raise Refusal(
            f"The split file {files} lists none of the labelled slides ({examples(unlisted)}) or their patients. "
            "Give the split file of this cohort, or leave it out."
        )
    joined.leave_out(unlisted)
    yield (
        f"{count(len(unlisted), 'labelled slide')} with no split in {files}, "
        f"left out of training and testing: {examples(unlisted)}"
    )


def _passing_values(condition: Filter, values: set[str]) -> set[str]:
    """Returns those of a column's values that meet the condition."""
    if compare := COMPARISONS.get(condition.operator):
        return {value for value in values if compare(float(value), float(condition.values[0]))}

    found = set(map(_comparable, values))
    if unmatched := [value for value in condition.values if _comparable(value) not in found]:
        raise Refusal(
            f"The filter {condition} names {examples(unmatched)}, which the column {condition.column!r} does not have. "
            f"Apart from missing values, which pass no filter, it has: {examples(sorted(values), 20)}."
        )
    listed = set(map(_comparable, condition.values))
    equal = {value for value in values if _comparable(value) in listed}
    return equal if condition.operator == "=" else values - equal


def _comparable(text: str) -> str:
    number = parse_number(text)
    return normalize_value(text) if number is None else number_label(number)
