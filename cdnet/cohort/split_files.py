"""Reading the files in which other tools, such as CLAM, keep a split."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from cdnet.cohort.cells import Line, cell_at
from cdnet.cohort.missing import is_missing
from cdnet.cohort.text import normalize_column, normalize_value, parse_split
from cdnet.errors import Refusal
from cdnet.wording import examples

OWN_FOLDS = "To cross-validate on cdnet's own folds instead, give no split file and use --set split.outer_folds=5."

_ID_TITLES = ("id", "ids", "sampleid", "sample", "name")
"""Titles that do not say whether the column lists slides or patients."""
_INDEX_TITLES = ("slideid", "slide", "caseid", "patientid", "patient", *_ID_TITLES, "index", "unnamed0", "")
"""What may stand beside the columns `train`, `val` and `test`, most specific first."""
_FLAGS = {"true": True, "1": True, "false": False, "0": False, "": False}
_FOLD_TITLE = re.compile(r".*fold(\d*|id|\d+(train|val|test))|(train|val|test|split|cv)\d+")


class Listed(NamedTuple):
    """A slide or a patient in a split file."""

    name: str
    split: str
    line: int


def has_column_per_split(header: list[str], allow_others: bool = False) -> bool:
    """Returns whether a header is like CLAM's `,train,val,test`. `allow_others` accepts columns such as remarks."""
    splits = [split for split in map(parse_split, header) if split]
    if "train" not in splits or not len(set(splits)) == len(splits) > 1:
        return False
    return allow_others or all(normalize_column(title) in _INDEX_TITLES for title in header if not parse_split(title))


def read_column_per_split(header: list[str], body: Iterator[Line], path: Path) -> list[Listed]:
    """Reads columns that list ids, as in `splits_0.csv`, or that mark them True or False, as in `splits_0_bool.csv`."""
    columns = {index: split for index, title in enumerate(header) if (split := parse_split(title))}
    cells = [(number, row, split, cell_at(row, index)) for number, row in body for index, split in columns.items()]
    ids_at = id_column(header, _INDEX_TITLES)
    if ids_at is not None and all(normalize_value(text) in _FLAGS for *_, text in cells):
        marked = (cell for cell in cells if _FLAGS[normalize_value(cell[-1])])
        listed = [Listed(cell_at(row, ids_at), split, number) for number, row, split, _ in marked]
    else:
        # pandas writes the id 17 as 17.0 in a column that has empty cells.
        listed = [Listed(re.sub(r"^(\d+)\.0$", r"\1", text), split, number) for number, _, split, text in cells]
    listed = [entry for entry in listed if not is_missing(entry.name)]
    if not any(entry.split == "test" for entry in listed):
        raise Refusal(
            f"The split file {path} lists no test set. "
            "If its validation set is the one to report results on, rename that column to test."
        )
    return listed


def id_column(header: list[str], names: Sequence[str] = (*_ID_TITLES, "")) -> int | None:
    """Returns the index of a column such as `id`, or of the untitled one in which pandas writes its index."""
    titles = list(map(normalize_column, header))
    return next((titles.index(title) for title in names if title in titles), None)


def refuse_folds(header: Sequence[str], name: str) -> None:
    """Refuses a file, from which no single split could be read, if that is because it has several folds."""
    if titles := [title for title in header if _FOLD_TITLE.fullmatch(normalize_column(title))]:
        raise Refusal(
            f"The sheet {name} holds several folds ({examples(titles)}), and a run takes one split. "
            "Save one fold as a table with the columns id and split (train, val or test). If each fold has such a "
            f"column, choose one with --set cohort.split_column=NAME. {OWN_FOLDS}"
        )
