"""Normalising names, so that two spellings of one thing compare equal."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


def normalize_name(text: str) -> str:
    """Returns the name with its case, spacing and Unicode form normalised."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def normalize_column(name: str) -> str:
    """Returns the normalised name without spaces or punctuation."""
    return re.sub(r"[\W_]+", "", normalize_name(name))


def normalize_label(text: str) -> str:
    """Returns the normalised name with hyphens for dashes, which word processors substitute."""
    return re.sub("[\u2010-\u2015\u2212]", "-", normalize_name(text))


def normalize_value(text: str) -> str:
    """Returns what the spellings of one value share: `LUAD` and `luad.`, or `1` and `1.0`."""
    text = normalize_label(text).removesuffix(".")
    return text[:-2] if text.endswith((".0", ",0")) and text[:-2].removeprefix("-").isdecimal() else text


def commonest_spellings(texts: Iterable[str | None]) -> dict[str, str]:
    """Returns, for each text, the commonest spelling of its value."""
    counts = Counter(filter(None, texts))
    commonest: dict[str, str] = {}
    by_count = sorted(sorted(counts), key=counts.__getitem__, reverse=True)
    return {text: commonest.setdefault(normalize_value(text), text) for text in by_count}


def words_in(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text)


def parse_split(text: str) -> str | None:
    """Returns `train`, `val` or `test`, if the text means one of them."""
    return SPLIT_NAMES.get(normalize_name(text).removesuffix("."))


def split_in_file_name(name: str) -> str | None:
    """Returns the one split that a file's name mentions: `test` for `TEST_ID.csv`."""
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+", name)
    splits = set(map(parse_split, words)) - {None}
    return splits.pop() if len(splits) == 1 else None
