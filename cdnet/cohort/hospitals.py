"""Finding the hospitals behind TCGA's site codes.

A site code stands for one hospital in one TCGA project. A hospital that contributed to two projects has two codes,
so holding out a code does not hold out the hospital. GDC publishes a table that names each code's hospital.
"""

from collections.abc import Collection, Iterable
from itertools import combinations
from pathlib import Path

from cdnet.cohort.cells import Line, cell_at
from cdnet.cohort.tcga import as_site_code
from cdnet.cohort.text import normalize_column, normalize_name, words_in
from cdnet.errors import Refusal

SITE_TABLE_COLUMNS = ("tsscode", "sourcesite")
ADD_THE_TABLE = "To hold out hospitals, add GDC's table of tissue source site codes as one more --labels sheet."

_MAX_NAMES_COMPARED = 500
_SMALL_WORDS = {"of", "the", "at", "for", "and"}
_GENERIC_WORDS = {"university", "hospital", "clinic", "medical", "cancer", "center", "centre", "institute"}
_GENERIC_WORDS |= {"health", "care", "healthcare", "system", "systems"}


def is_site_table(header: list[str]) -> bool:
    return set(SITE_TABLE_COLUMNS) <= set(map(normalize_column, header))


def read_site_table(header: list[str], lines: Iterable[Line], path: Path) -> dict[str, str]:
    """Returns each code's hospital. Names that differ only in case or punctuation get one spelling."""
    titles = [normalize_column(cell) for cell in header]
    code_at, name_at = (titles.index(title) for title in SITE_TABLE_COLUMNS)
    names: dict[str, str] = {}
    for line, cells in lines:
        code = cell_at(cells, code_at)
        name = cell_at(cells, name_at)
        if not (code and name):
            continue
        code = as_site_code(code)
        first = names.setdefault(code, name)
        if normalize_column(first) != normalize_column(name):
            raise Refusal(f"Line {line} of {path} gives the code {code} to {name}, but {first} has it. Remove one.")
    if not names:
        raise Refusal(f"The table of site codes {path} has a header and no rows.")
    spelling = {normalize_column(name): name for name in sorted(names.values())}
    return {code: spelling[normalize_column(name)] for code, name in names.items()}


def similar_names(names: Collection[str]) -> list[tuple[str, str]]:
    """Returns the pairs of names that may be two spellings of one hospital."""
    if len(names) > _MAX_NAMES_COMPARED:
        return []
    words = {name: _words(name) for name in sorted(names)}
    return [
        (one, other)
        for one, other in combinations(words, 2)
        if _may_stand_for(words[one], words[other]) or _may_stand_for(words[other], words[one])
    ]


def _may_stand_for(short: list[str], long: list[str]) -> bool:
    """Matches `Duke` to `Duke University`, `UNC` to its full name, and a word to one with swapped letters."""
    initials = "".join(word[0] for word in long)
    if len(initials) > 2 and short == [initials]:
        return True
    distinctive = {_letters(word) for word in short if word not in _GENERIC_WORDS}
    return bool(distinctive) and distinctive <= set(map(_letters, long))


def _letters(word: str) -> str:
    """Sorts a long word's letters, so that a typo that swaps two of them still matches."""
    return "".join(sorted(word)) if word.isalpha() and len(word) > 6 else word


def _words(name: str) -> list[str]:
    return [word for word in words_in(normalize_name(name)) if word not in _SMALL_WORDS]
