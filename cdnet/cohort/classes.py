"""Telling from the classes' names which is the positive class, and which means that nothing was found."""

import re
from collections.abc import Sequence

from cdnet.cohort.text import normalize_label, words_in

_HEALTHY = {"normal", "benign", "healthy"}
_NOTHING_FOUND = {"negative", "neg", "absent", "none", "n0", "pn0"}
_LESION = "tumou?r(al|ous)?|cancer(ous)?|carcinoma|malignan(t|cy)|metasta(sis|ses|tic)|lesion(al)?|neoplas(m|tic)"
_NO_LESION = re.compile(f"(no|non|not)({_LESION})(tissue)?|({_LESION})(free|negative)")

_BASELINES = {
    *("0", "no", "n", "false", "control", "m0", "low", "lo", "alive", "living", "diseasefree"),
    *("mss", "msil", "mssmsil", "stable", "pmmr", "proficient", "intact", "retained"),
}
"""Names of the class that a finding is compared with, without spaces or punctuation."""
_WILD_TYPE = {"wt", "wild", "wildtype"}
_NEGATIONS = ("no", "non", "not", "un", "without")


def positive_by_name(classes: Sequence[str]) -> int | None:
    """Returns the index of the positive class, if the other of two has a negative name. Subtypes give None."""
    if len(classes) != 2:
        return None
    first, second = classes
    negatives = _is_negative(first, second), _is_negative(second, first)
    return negatives.index(False) if sum(negatives) == 1 else None


def lesion_free(classes: Sequence[str]) -> int | None:
    """Returns the index of the class that means "no lesion", if there is exactly one."""
    found = [at for at, name in enumerate(classes) if _is_lesion_free(name)]
    return found[0] if len(found) == 1 else None


def _is_lesion_free(name: str) -> bool:
    words = _words(name)
    joined = "".join(words)
    is_healthy = not _HEALTHY.isdisjoint(words) and not {"like", *_NEGATIONS} & set(words)
    return is_healthy or joined in _NOTHING_FOUND or bool(_NO_LESION.fullmatch(joined))


def _is_negative(name: str, other: str) -> bool:
    """Only the words that differ count: `HER2 negative` is negative beside `HER2 positive`, not beside `luminal`."""
    words = _words(name)
    other_words = _words(other)
    if _is_lesion_free(name) or re.match(r"0\s*:", name):  # cBioPortal writes `0:DiseaseFree`.
        return True
    if "".join(words) in {negation + "".join(other_words) for negation in _NEGATIONS}:
        return True
    distinct = [word for word in words if word not in other_words]
    if distinct and distinct[0] in _NEGATIONS and len(distinct) < len(words):
        return True
    if not _WILD_TYPE.isdisjoint(distinct):
        return True
    return "".join(distinct) in _BASELINES | _NOTHING_FOUND or "".join(words) in _BASELINES


def _words(name: str) -> list[str]:
    """Returns the words of a name. A sign at the end counts as a word: `ER-` is `er negative`."""
    text = normalize_label(name)
    text = re.sub(r"-+(ve)?\)?$", " negative", text)
    text = re.sub(r"\++(ve)?\)?$", " positive", text)
    text = re.sub(r"^0[.,]0$", "0", text)
    return words_in(text)
