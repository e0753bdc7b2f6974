"""What the cells of a sheet's column mean."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cdnet.cohort.missing import is_missing
from cdnet.cohort.text import normalize_name
from cdnet.errors import Refusal

_FORMULA_ERRORS = {"#DIV/0!", "#REF!", "#VALUE!", "#NAME?", "#NUM!", "#NULL!"}
_ROUNDED_NUMBER = re.compile(r"\d([.,]\d+)?[Ee]\+\d\d")
"""How a spreadsheet saves a long number, such as `1.23457E+11`."""


def values_of(columns: dict[str, list[str]], lines: Sequence[int], path: Path) -> dict[str, list[Any]]:
    """Each column's values by its meaning, with None for what is missing. A text that repeats is read once."""
    values: dict[str, list[Any]] = {}
    for meaning, texts in columns.items():
        distinct = dict.fromkeys(texts)
        for text in distinct:
            if fault := _fault(text, meaning):
                raise Refusal(f"Line {lines[texts.index(text)]} of {path} {fault}")
        if meaning == "slide":
            values[meaning] = [text or f"(no slide id on line {n})" for text, n in zip(texts, lines, strict=True)]
        elif meaning == "label":  # Which labels mean missing depends on those of the other sheets too.
            values[meaning] = [text or None for text in texts]
        else:
            present = {text: text for text in distinct if not is_missing(text)}
            values[meaning] = list(map(present.get, texts))
    for at, text in enumerate(values.get("mpp", ())):
        if text:
            values["mpp"][at] = _number(text)
            if not math.isfinite(values["mpp"][at]):
                whose = f"slide {values['slide'][at]}" if "slide" in values else "a patient's slides"
                raise Refusal(
                    f"Line {lines[at]} of {path} gives {whose} an mpp of {text!r}; write a number such as 0.25."
                )
    return values


def _fault(text: str, meaning: str) -> str | None:
    if meaning not in ("label", "mpp", "slide") and _ROUNDED_NUMBER.fullmatch(text):
        return f"holds {text}, an id that a spreadsheet has rounded. Format the column as text and fill it in again."
    if "\n" in text:
        return "has a value that runs over several lines. Is a quotation mark left open?"
    return f"holds {text}, from a formula that failed. Mend or empty the cell." if text in _FORMULA_ERRORS else None


def _number(text: str) -> float:
    try:
        return float(normalize_name(text).replace(",", "."))
    except ValueError:
        return math.nan
