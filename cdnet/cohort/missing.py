"""Telling missing values from classes that only look like them."""

import re
from collections.abc import Collection

from cdnet.cohort.text import normalize_label, normalize_name, normalize_value
from cdnet.errors import Refusal
from cdnet.wording import examples

_PHRASES = re.compile(
    r"na|nan|nat|null|missing|unk|unknown|unavailable|unspecified|untested|nodata|noresult|pending|tbd|qns|"
    r"(performedbut)?not(available|applicable|reported|recorded|specified|setting|known|performed|done|tested|"
    r"assessed|evaluated|evaluable|determined|allowedtocollect)"
)
_PUNCTUATION = re.compile(r"[\s\-_./?#*<>()\[\]]")
_TCGA_REMARK = re.compile(r"\[[a-z ]+\]")
"""Such as `[Discrepancy]`."""
_MINUS_SCORE = re.compile(r"\(?-+\)?")
_PLUS_SCORE = re.compile(r"\(?\d?\++\)?")
_GRADES = {"mild", "moderate", "severe", "minimal", "marked", "weak", "strong", "low", "high", "focal", "partial"}


def is_missing(text: str) -> bool:
    text = normalize_label(text)
    letters = _PUNCTUATION.sub("", text)
    return not letters or bool(_PHRASES.fullmatch(letters) or _TCGA_REMARK.fullmatch(text))


def missing_numbers(texts: Collection[str], setting: str | None) -> set[str]:
    """Returns the texts that mean "missing" among numbers: the usual ones, and those in `cohort.missing_labels`."""
    listed = set(map(normalize_value, (setting or "").split(",")))
    return {text for text in texts if is_missing(text) or normalize_value(text) in listed}


def missing_categories(texts: Collection[str]) -> set[str]:
    """Returns the texts that mean "missing". Beside `+` and `++`, a minus is the negative score."""
    missing = set(filter(is_missing, texts))
    if any(_PLUS_SCORE.fullmatch(normalize_name(text)) for text in texts):
        return {text for text in missing if not _MINUS_SCORE.fullmatch(normalize_label(text))}
    return missing


def missing_labels(labels: Collection[str], setting: str | None) -> set[str]:
    """Returns the labels that mean "missing". `setting` is the value of `cohort.missing_labels`."""
    if setting:
        listed = {normalize_name(text) for text in setting.split(",")}
        return {label for label in labels if normalize_name(label) in listed}

    missing = missing_categories(labels)
    minuses = {label for label in labels if is_missing(label)} - missing
    classes = {normalize_name(label) for label in labels if not is_missing(label)}
    if minuses and classes & {"0", "neg", "negative"}:  # The column has another negative score.
        raise _ambiguous(min(minuses), labels)
    # `None` may be the lowest grade or Python's empty value, and `ND` "not detected" or "not done".
    if len(classes) > 2 and classes.isdisjoint(_GRADES):
        for label in sorted(labels):
            if _PUNCTUATION.sub("", normalize_name(label)) in ("none", "nd"):
                raise _ambiguous(label, labels)
    return missing


def _ambiguous(label: str, labels: Collection[str]) -> Refusal:
    return Refusal(
        f"The label {label!r} may be a class or a missing value. The labels are: {examples(sorted(labels))}. "
        f"List all the labels that mean missing, separated by commas, "
        f"as in --set 'cohort.missing_labels={label},NA'. Every other label is then a class."
    )
