"""Reading the clinical columns that the settings name, such as age and stage."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from cdnet.cohort.columns import COLUMNS_SHOWN
from cdnet.cohort.missing import missing_categories, missing_numbers
from cdnet.cohort.numbers import parse_number, read_numbers
from cdnet.cohort.outcomes import number_label
from cdnet.cohort.sheet import Row, Sheet, first_rows
from cdnet.cohort.text import commonest_spellings, normalize_column
from cdnet.config.cohort import CohortSettings
from cdnet.config.selection import COMPARISONS
from cdnet.errors import Refusal
from cdnet.wording import examples

_MAX_CODES = 5
"""A column with text and no more than this many different numbers has categories, such as 1, 2, 3 and 3a."""
_BOUND = re.compile(r"[<>≤≥]=? ?[\d.,]+%?|[\d.,]+ ?(\+|or \w+)", re.IGNORECASE)
"""Such as `>89`, `90+` or `90 or older`."""


def check_columns(sheets: Sequence[Sheet], settings: CohortSettings) -> None:
    """Refuses a column that no sheet has, and a covariate that would give the answer away."""
    titles = dict.fromkeys(title for sheet in sheets for title in sheet.header if title)
    found = set(map(normalize_column, titles))
    for name, setting in settings.clinical_columns.items():
        if normalize_column(name) not in found:
            remedy = "Add the column, or a sheet that has it with another --labels. If you set that name, check it."
            raise Refusal(
                f"cohort.{setting} needs a column {name!r}, but there is none in "
                f"{examples([sheet.name for sheet in sheets])}. "
                f"The columns are: {examples(titles, COLUMNS_SHOWN)}. {remedy}"
            )

    forbidden = dict.fromkeys([settings.target, settings.event_column or ""], "is what the model predicts")
    for sheet in sheets:
        ids = [sheet.columns.get("slide", ""), sheet.columns.get("patient", ""), *sheet.person_ids]
        forbidden |= dict.fromkeys(ids, "identifies the slide or the patient")
    reasons = {normalize_column(title): reason for title, reason in forbidden.items() if title}
    for name in settings.covariates:
        if reason := reasons.get(normalize_column(name)):
            raise Refusal(
                f"The column {name!r} {reason}, so it cannot be a covariate. Remove it from cohort.covariates."
            )


def with_clean_values(rows: list[Row], settings: CohortSettings) -> list[Row]:
    """Returns the rows with one spelling of each clinical value, and with None for those that are missing."""
    if not settings.clinical_columns:
        return rows
    clean = {name: _clean_values(rows, name, settings) for name in settings.clinical_columns}
    return [
        replace(row, clinical={name: clean[name].get(text or "") for name, text in row.clinical.items()})
        for row in rows
    ]


def _clean_values(rows: Sequence[Row], name: str, settings: CohortSettings) -> Mapping[str, str]:
    """Returns the value of each text of a column, except for the texts that mean missing."""
    texts = [row.clinical.get(name) for row in rows]
    cells = first_rows(rows, texts)
    missing = missing_categories(cells)
    numbers = {text for text in cells if parse_number(text) is not None}
    words = cells.keys() - numbers - missing
    unlisted = words - missing_numbers(words, settings.missing_labels)

    # A subgroup may have codes such as 05 and 3C, but a covariate must not become categories by one stray word.
    has_strays = name in settings.covariates or all(map(_BOUND.fullmatch, unlisted))
    is_mostly_numbers = len(numbers) > max(_MAX_CODES, len(unlisted)) and has_strays
    is_compared = any(rule.column == name and rule.operator in COMPARISONS for rule in settings.conditions)
    if is_compared and not numbers:
        raise Refusal(
            f"cohort.filters compares the column {name!r} with a number, but it has none: {examples(sorted(cells))}. "
            "List the values to keep, as in stage=I|II."
        )
    if numbers and (not unlisted or is_mostly_numbers or is_compared):
        given = {text: row for text, row in cells.items() if text in numbers or text in unlisted}
        advice = (
            "If it means missing, list it in cohort.missing_labels. If the numbers are codes, start each with a letter."
        )
        return {text: number_label(number) for text, number in read_numbers(given, name, advice).items()}
    return commonest_spellings(text for text in texts if text not in missing)
