"""Which cells say that a value is missing, and which are classes that only look so."""

import re
from collections.abc import Collection

from cdnet.cohort.text import normalize_name, with_plain_minus
from cdnet.errors import Refusal
from cdnet.wording import examples

_PHRASES = re.compile(
    r"na|nan|nat|null|missing|unk|unknown|unavailable|unspecified|untested|nodata|noresult|pending|tbd|qns|"
    r"(performedbut)?not(available|applicable|reported|recorded|specified|stated|known|performed|done|tested|"
    r"assessed|evaluated|evaluable|determined|allowedtocollect)"
)
_PUNCTUATION = re.compile(r"[\s\-_./?#*<>()\[\]]")
_TCGA_REMARK = re.compile(r"\[[a-z ]+\]")
"""Such as `[Discrepancy]`."""
_MINUS_SCORE = re.compile(r"\(?-+\)?")
_PLUS_SCORE = re.compile(r"\(?\d?\++\)?")
_GRADES = {"mild", "moderate", "severe", "minimal", "marked", "weak", "strong", "low", "high", "focal", "partial"}


def is_missing(text: str) -> bool:
    folded = normalize_name(text)
    letters = _PUNCTUATION.sub("", with_plain_minus(folded))
    return not letters or bool(_PHRASES.fullmatch(letters) or _TCGA_REMARK.fullmatch(folded))


def missing_labels(labels: Collection[str], stated: str | None) -> set[str]:
    """Those of a column's values that are no class. `stated` is the setting `cohort.missing_labels`."""
    if stated:
        listed = {normalize_name(text) for text in stated.split(",")}
        return {label for label in labels if normalize_name(label) in listed}

    missing = {label for label in labels if is_missing(label)}
    classes = {normalize_name(label) for label in labels if label not in missing}
    minuses = {label for label in missing if _MINUS_SCORE.fullmatch(with_plain_minus(normalize_name(label)))}
    if minuses and any(map(_PLUS_SCORE.fullmatch, classes)):
        # Beside `+` and `++`, a minus is the negative score, unless the column has another.
        if classes & {"0", "neg", "negative"}:
            raise _ambiguous(min(minuses), labels)
        missing -= minuses
    # `None` may be the lowest grade or Python's empty value, and `ND` "not detected" or "not done".
    if len(classes) > 2 and classes.isdisjoint(_GRADES):
        for label in sorted(labels):
            if _PUNCTUATION.sub("", normalize_name(label)) in ("none", "nd"):
                raise _ambiguous(label, labels)
    return missing


def _ambiguous(label: str, labels: Collection[str]) -> Refusal:
    return Refusal(
        f"The label {label!r} may be a class or a missing value. The labels are: {examples(sorted(labels))}. "
        f"List all that mean missing, with commas between them, as in --set 'cohort.missing_labels={label},NA'. "
        "Every other label is then a class."
    )
