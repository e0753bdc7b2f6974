"""Reading survival outcomes from a column of times and a column of events."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from cdnet.cohort.missing import missing_numbers
from cdnet.cohort.numbers import parse_number, read_numbers
from cdnet.cohort.outcomes import survival_label, time_and_event
from cdnet.cohort.sheet import Row, first_rows
from cdnet.cohort.text import normalize_column, normalize_name, normalize_value
from cdnet.config.cohort import CohortSettings
from cdnet.errors import Refusal
from cdnet.wording import count, examples

DEAD = {"dead", "deceased", "died", "death", "expired"}
ALIVE = {"alive", "living"}
_RECURRED = {"recurred", "recurrence", "progressed", "progression", "recurredprogressed", "relapse", "relapsed"}
_NOT_RECURRED = {"diseasefree", "progressionfree", "norecurrence", "noprogression", "norelapse"}
_EVENT_WORDS = {"event", *DEAD, *_RECURRED}
_CENSORED_WORDS = {"censored", "censor", "noevent", *ALIVE, *_NOT_RECURRED}
_FLAGS = dict.fromkeys(("1", "true", "t", "yes", "y"), True) | dict.fromkeys(("0", "false", "f", "no", "n"), False)
_OPPOSITE_TITLE = re.compile(r"cens|cnsr|alive|living|surviv(ed|or)|^survival$|free$")
"""In a column with such a title, 1 or `yes` may mean that there was no event."""
_DATE = re.compile(r"\d{1,4}([-/.])\w{1,9}\1 ?\d{1,4}([ T].*)?|.*[a-z]{3}.* \d{4}", re.IGNORECASE)
_DATE_TITLE = re.compile(r"(?<![a-z])date(?![a-z])|(?<=[a-z])Date|^Date|DATE(?![A-Z])")


def with_outcomes(
    rows: Sequence[Row], events: Sequence[str | None], settings: CohortSettings, notes: list[str]
) -> list[Row]:
    """Returns the rows with outcomes as their labels. The given rows have times as labels, and one event each."""
    times = _read_times(first_rows(rows, (row.label for row in rows)), settings)
    happened = _read_events(first_rows(rows, events), settings, notes)

    labelled = []
    unusable: dict[str, list[str]] = {"an event status but no time": [], "a time but no event status": []}
    has_time: Counter[tuple[bool, bool]] = Counter()
    for row, text in zip(rows, events, strict=True):
        time = times.get(row.label or "")
        event = happened.get(text or "")
        label = problem = None
        if event is None:
            problem = None if time is None else "a time but no event status"
        elif time is None:
            problem = "an event status but no time"
        elif time < 0:
            problem = "a negative time"
        else:
            label = survival_label(time, event)
        if problem:
            unusable.setdefault(problem, []).append(row.slide or str(row.patient))
        if event is not None:
            has_time[event, time is not None] += 1
        labelled.append(replace(row, label=label))

    _refuse_times_of_one_outcome(has_time, settings)
    for problem, names in unusable.items():
        if names:
            notes.append(f"No outcome is read from {count(len(names), 'row')} with {problem}: {examples(names)}")
    return labelled


def refuse_two_outcomes(rows: Mapping[str, Row]) -> None:
    """Refuses slides of one patient that differ in their outcome."""
    first_slides: dict[str, str] = {}
    for slide_id, row in rows.items():
        if row.label and row.patient:
            first = first_slides.setdefault(normalize_name(row.patient), slide_id)
            if rows[first].label != row.label:
                raise Refusal(
                    f"Patient {row.patient} has two outcomes: {_describe(first, rows[first])}, but "
                    f"{_describe(slide_id, row)}. Survival describes the patient, so give all their slides "
                    "the same time and event, or empty those of the slides to leave out."
                )


def _describe(slide_id: str, row: Row) -> str:
    time, event = time_and_event(str(row.label))
    return f"{'an event' if event else 'censoring'} at {time:g} for slide {slide_id} ({row.location})"


def _read_times(cells: dict[str, Row], settings: CohortSettings) -> dict[str, float]:
    column = settings.target
    missing = missing_numbers(cells, settings.missing_labels)
    cells = {text: row for text, row in cells.items() if text not in missing}
    for text, row in cells.items():
        number = parse_number(text)
        # A spreadsheet counts dates in days from 1900, and nobody is followed up for 70 years.
        is_date = _DATE.fullmatch(text) if number is None else number > 25_000 and _DATE_TITLE.search(column)
        if is_date:
            raise Refusal(
                f"The column {column!r} has the date {text!r} on {row.location}, but survival needs a length of time. "
                "Add a column with the days from the start, such as diagnosis, to the event or the last follow-up. "
                "Name it with --set cohort.time_column=NAME."
            )
    return read_numbers(cells, column, "If it means missing, list it in cohort.missing_labels.")


def _read_events(cells: dict[str, Row], settings: CohortSettings, notes: list[str]) -> dict[str, bool]:
    """Returns whether each text means that the event happened. Missing values are left out."""
    column = str(settings.event_column)
    missing = missing_numbers(cells, settings.missing_labels)
    texts = sorted(cells.keys() - missing)
    if not texts:
        return {}
    if settings.event_values:
        happened = _listed_events(texts, settings)
    else:
        happened = {text: _is_event(text, cells[text], column, texts) for text in texts}
    meanings = []
    for meaning, is_event in (("an event", True), ("censored", False)):
        if values := [text for text in texts if happened[text] == is_event]:
            meanings.append(f"{examples(values)} means {meaning}")
    if meanings:
        notes.append(f"In the column {column!r}, {' and '.join(meanings)}.")
    return happened


def _listed_events(texts: Sequence[str], settings: CohortSettings) -> dict[str, bool]:
    found = set(map(normalize_value, texts))
    listed = {normalize_value(text): text for text in settings.event_values}
    if unmatched := [text for key, text in listed.items() if key not in found]:
        raise Refusal(
            f"cohort.event_values lists {examples(unmatched)}, which the column {settings.event_column!r} does not "
            f"have. Its values are: {examples(texts, 20)}. List those that mean the event."
        )
    return {text: normalize_value(text) in listed for text in texts}


def _is_event(text: str, row: Row, column: str, texts: Sequence[str]) -> bool:
    code, _, name = normalize_value(text).partition(":")  # cBioPortal writes `1:DECEASED`.
    word = normalize_column(name or code)
    if word in _EVENT_WORDS | _CENSORED_WORDS and not name:
        return word in _EVENT_WORDS
    flag = _FLAGS.get(code.strip())
    if flag is None or word in (_CENSORED_WORDS if flag else _EVENT_WORDS):
        problem = f"It is not clear whether {text!r} on {row.location} means an event or censoring."
    elif not name and _OPPOSITE_TITLE.search(normalize_column(column)):
        problem = "Under that title, 1 or yes may mean either the event or that the patient was censored."
    else:
        return flag
    raise Refusal(
        f"The event column {column!r} has the values {examples(texts, 20)}. {problem} "
        "List the values that mean the event, as in --set 'cohort.event_values=[VALUE]'. "
        "Every other value then means censored."
    )


def _refuse_times_of_one_outcome(has_time: Counter[tuple[bool, bool]], settings: CohortSettings) -> None:
    """Refuses a column such as GDC's `days_to_death`, with which the censored patients would all be left out."""
    for event, name in ((True, "with an event"), (False, "that are censored")):
        lacking = has_time[event, False]
        others_have_times = has_time[not event, True] > 4 * has_time[not event, False]
        if lacking >= 5 and lacking > has_time[event, True] and others_have_times:
            raise Refusal(
                f"The column {settings.target!r} has no time in {lacking:,} of the "
                f"{lacking + has_time[event, True]:,} rows {name}. Leaving those out would bias the results. "
                "Make one column that has the time to the event, or else to the last follow-up, "
                "and name it with --set cohort.time_column=NAME."
            )
