"""Recognising labels that are probably not classes: measurements, and whether a patient has died."""

import re
import shlex
from collections.abc import Collection

from cdnet.cohort.numbers import parse_number
from cdnet.cohort.survival import ALIVE, DEAD
from cdnet.cohort.text import normalize_column, normalize_name, words_in
from cdnet.config.task import TaskSettings
from cdnet.errors import Refusal
from cdnet.wording import examples

_MAX_CODES = 5
"""Up to this many whole numbers of any size may be codes for classes."""
_MAX_SMALL_CODES = 10
_SMALL_CODES = range(-1, 21)
_STATUS_TITLE = re.compile(
    r"(vital|(overall)?survival|os|dss|dfs|dfi|pfs|pfi|rfs|death)(status|event)|"
    r"os|dss|event|(is)?(dead|alive|deceased)|death|died|censor(ed|ship|ing)?"
)
_INSIST = "If they really are classes, confirm it with --set task.kind=classification."


def check_classes(labels: Collection[str], column: str, task: TaskSettings) -> str | None:
    """Refuses such labels, unless the user chose the kind of task. Returns a warning for the report, if one is due."""
    is_chosen = "kind" in task.model_fields_set
    if _is_vital_status(labels, column):
        what = f"The column {column!r} ({examples(sorted(labels))}) says whether an event such as death has happened"
        problem = "As classes, these labels ignore how long each patient was followed up"
        event = shlex.quote(f"cohort.event_column={column}")
        remedy = f"For survival, use --set task.kind=survival --set cohort.time_column=NAME --set {event}."
        if is_chosen:
            return f"{what}. {problem}, so the scores may mislead. {remedy}"
        raise Refusal(f"{what}. {problem}. {remedy} {_INSIST}")
    if not is_chosen and _are_measurements(labels):
        raise Refusal(
            f"The column {column!r} has {len(labels):,} different values that look like measurements "
            f"({examples(sorted(labels))}). To predict the number, use --set task.kind=regression. "
            "For ordered grades, use --set task.kind=ordinal. For times to an event, use --set task.kind=survival "
            f"with cohort.time_column and cohort.event_column. {_INSIST}"
        )
    return None


def _is_vital_status(labels: Collection[str], column: str) -> bool:
    words = {word for label in labels for word in words_in(normalize_name(label))}
    if words & DEAD and words & ALIVE:
        return True
    return 2 <= len(labels) <= 3 and bool(_STATUS_TITLE.fullmatch(normalize_column(column)))


def _are_measurements(labels: Collection[str]) -> bool:
    numbers = [number for number in map(parse_number, labels) if number is not None]
    if len(numbers) <= max(2, len(labels) / 2):
        return False
    if all(number in _SMALL_CODES for number in numbers):
        return len(numbers) > _MAX_SMALL_CODES
    return len(numbers) > _MAX_CODES or not all(number.is_integer() for number in numbers)
