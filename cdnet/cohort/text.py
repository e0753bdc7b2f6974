"""When two spellings mean the same."""

import re
import unicodedata

SIDES = {"train": "train", "training": "train", "test": "test", "testing": "test"} | dict.fromkeys(
    ("val", "valid", "validation"), "val"
)


def normalize_name(text: str) -> str:
    """What is left of a name when case, spacing and Unicode form are set aside."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def normalize_column(name: str) -> str:
    """A column's name, folded and without spaces or punctuation."""
    return re.sub(r"[\W_]+", "", normalize_name(name))


def with_plain_minus(text: str) -> str:
    """Word processors turn a hyphen into a dash."""
    return re.sub("[\u2010-\u2015\u2212]", "-", text)


def side_named(text: str) -> str | None:
    """`train`, `val` or `test`, if that is what a split cell means."""
    return SIDES.get(normalize_name(text).removesuffix("."))


def side_in_name(name: str) -> str | None:
    """The side that a file's name speaks of, as `TEST_ID.csv` does."""
    sides = set(map(side_named, re.findall("[A-Z]?[a-z]+|[A-Z]+", name))) - {None}
    return sides.pop() if len(sides) == 1 else None
