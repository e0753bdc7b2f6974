"""Parsing the entries of `cohort.filters` and `cohort.merge_labels`."""

import math
import operator
import re
from typing import NamedTuple

COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class Filter(NamedTuple):
    column: str
    operator: str
    """`=`, `!=` or one of `COMPARISONS`."""
    values: tuple[str, ...]
    """The alternatives. A comparison has one, which is a number."""

    def __str__(self) -> str:
        return f"{self.column}{self.operator}{'|'.join(self.values)}"


def parse_filter(text: str) -> Filter:
    """Parses a condition such as `project=LUAD|LUSC`, `stage!=IV` or `age>=50`."""
    found = re.fullmatch(r"([^<>=!]+)(<=|>=|!=|==|<|>|=)(.+)", text.strip())
    values = tuple(map(str.strip, found[3].split("|"))) if found else ()
    if not found or not all(values):
        raise ValueError(f"{text!r} is not a condition such as project=LUAD|LUSC, stage!=IV or age>=50")
    if found[2] in COMPARISONS and not is_number(found[3]):
        raise ValueError(f"{found[2]} needs one number, which {text!r} does not give. List texts, as in stage=I|II")
    return Filter(found[1].strip(), found[2].replace("==", "="), values)


def parse_merge(text: str) -> tuple[str, str]:
    """Parses `OLD=NEW`. Either label may hold `<=` or `>=`."""
    found = re.fullmatch(r"(.+?)(?<![<>])=(.+)", text.strip())
    if not found:
        raise ValueError(f"{text!r} is not a label and its new name, such as MSI-L=stable")
    return found[1].strip(), found[2].strip()


def is_number(text: str) -> bool:
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False
