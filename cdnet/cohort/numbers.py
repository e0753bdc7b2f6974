"""Reading a column of numbers, however a spreadsheet wrote them."""

import math
import re
from collections.abc import Mapping

from cdnet.cohort.sheet import Row
from cdnet.cohort.text import normalize_label
from cdnet.errors import Refusal

_MAX_SIZE = 1e15

# Each notation's pattern, thousands separators and decimal mark. The first that matches is used.
_PLAIN = r"(\d+\{0}?\d*|\{0}\d+)(e[-+]?\d+)?"
_GROUPED = r"[1-9]\d{{0,2}}([{0}]\d{{3}})+(\{1}\d+)?"
_NOTATIONS = (
    (re.compile(_PLAIN.format(".")), "", "."),
    (re.compile(_PLAIN.format(",")), "", ","),
    (re.compile(_GROUPED.format(", '\u2019", ".")), ", '\u2019", "."),
    (re.compile(_GROUPED.format(". '\u2019", ",")), ". '\u2019", ","),
)
_ONE_GROUP = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
"""Such as `1,234`, in which the mark may separate thousands or decimals."""


def parse_number(text: str) -> float | None:
    """Returns the number in a text, or None. A single comma or point is a decimal mark, and `45%` is 45."""
    text = normalize_label(text).removesuffix("%").rstrip()
    sign = -1 if text.startswith("-") else 1
    digits = re.sub(r"^[-+] ?", "", text)
    for pattern, separators, mark in _NOTATIONS:
        if pattern.fullmatch(digits):
            plain = "".join(character for character in digits if character not in separators)
            value = float(plain.replace(mark, "."))
            return sign * value or 0.0 if math.isfinite(value) and value < _MAX_SIZE else None
    return None


def read_numbers(cells: Mapping[str, Row], column: str, advice: str) -> dict[str, float]:
    """Returns the number in each text of a column. `cells` has a row for each text, to name in messages.

    `advice` says what else to do about a text that is not a number.
    """

    def refusal(text: str, problem: str) -> Refusal:
        return Refusal(f"The column {column!r} has {text!r} on {cells[text].location}, {problem}")

    numbers = {}
    for text in cells:
        number = parse_number(text)
        if number is None:
            raise refusal(text, f"which is not a number. Write a number there, or empty the cell. {advice}".rstrip())
        numbers[text] = number

    if doubtful := _doubtful_mark(numbers):
        thousands = re.sub("[.,]", "", doubtful)
        raise refusal(
            doubtful,
            f"which may mean {thousands} or {numbers[doubtful]:g}. "
            "Save the column with a decimal point, and without thousands separators.",
        )
    if percentage := next((text for text in numbers if "%" in text), None):
        for text, number in numbers.items():
            if "%" not in text and 0 < number <= 1:
                raise refusal(text, f"which may be a fraction or a percentage like {percentage!r}. Write all alike.")
    return numbers


def _doubtful_mark(numbers: Mapping[str, float]) -> str | None:
    """Returns a text such as `1,234` or `1.234` whose meaning the rest of the column leaves in doubt."""
    doubtful = [text for text in numbers if _ONE_GROUP.fullmatch(normalize_label(text))]
    clear = numbers.keys() - doubtful
    marks = {found[1] for text in clear if (found := re.fullmatch(r"[^.,]*([.,])[^.,]*", text))}
    # In a column of days, `1.234` beside `412` is more than a thousand.
    has_hundreds = not marks and any(100 <= numbers[text] < 1000 for text in clear)
    for text in doubtful:
        if "," in text:
            if marks != {","}:
                return text
        elif marks == {","} or has_hundreds:
            return text
    return None
