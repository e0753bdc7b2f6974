"""Bags of features, spooled into one file, so that they need not fit in memory."""

import hashlib
import tempfile
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from cdnet.errors import Refusal
from cdnet.slides.discover import MAX_SLIDES

MAX_INSTANCES = 16_000_000


Reader = Callable[[str], Iterator[tuple[str, np.ndarray]]]
"""A file's feature rows in bounded pieces, each a slide id and float32 (n, F)."""


class BagInfo(NamedTuple):
    file: str
    rows: int
    content: str
    read: Reader


def survey_bags(files: Sequence[str], read: Reader) -> dict[str, BagInfo]:
    """Each slide's bag. Its rows may lie anywhere in a file, but not in two: those could be two bags."""
    found: dict[str, BagInfo] = {}
    for file in files:
        counts: Counter[str] = Counter()
        hashes: dict[str, Any] = defaultdict(hashlib.sha256)
        for slide_id, rows in read(file):
            counts[slide_id] += len(rows)
            hashes[slide_id].update(np.ascontiguousarray(rows).data)
            if slide_id in found:
                raise Refusal(f"Slide {slide_id} has features in both {found[slide_id].file} and {file}.")
            if counts[slide_id] > MAX_INSTANCES:
                raise Refusal(f"Slide {slide_id} has more than the limit of {MAX_INSTANCES:,} feature rows.")
            if len(found) + len(counts) > MAX_SLIDES:
                raise Refusal(f"{file} brings the cohort above the limit of {MAX_SLIDES:,} slides.")
        found |= {name: BagInfo(file, rows, hashes[name].hexdigest()[:32], read) for name, rows in counts.items()}
    return dict(sorted(found.items()))


def evenly(total: int, most: int) -> list[int]:
    """At most so many places in a list of that length, from its first to its last."""
    return np.linspace(0, total - 1, min(most, total)).round().astype(int).tolist()


class BagList(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> np.ndarray: ...


class Subset:
    """Some of the bags, none of which is read until it is asked for."""

    def __init__(self, bags: BagList, indices: np.ndarray) -> None:
        self._bags, self._indices = bags, indices.tolist()

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> np.ndarray:
        return self._bags[self._indices[index]]


class Bags:
    """`bags[i]` is the float32 (N, F) bag of the i-th slide of `wanted`, read from disk each time."""

    def __init__(self, wanted: Mapping[str, BagInfo], scratch: Path) -> None:
        self.width = 0
        self._starts = np.cumsum([0, *(bag.rows for bag in wanted.values())])
        # It has no name, so a killed run leaves nothing. Mapping it would count every page as this process's memory.
        self._spool = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
        weakref.finalize(self, self._spool.close)
        filled = dict(zip(wanted, self._starts.tolist(), strict=False))
        ends = dict(zip(wanted, self._starts[1:].tolist(), strict=True))
        for file, read in {bag.file: bag.read for bag in wanted.values()}.items():
            for slide_id, rows in read(file):
                if slide_id not in wanted:
                    continue
                self.width = self.width or rows.shape[1]
                if rows.shape[1] != self.width:
                    raise Refusal(f"Slide {slide_id} has {rows.shape[1]} features a row; others have {self.width}.")
                if not np.isfinite(rows).all():
                    raise Refusal(f"Slide {slide_id} has missing or infinite features in {file}.")
                start, filled[slide_id] = filled[slide_id], filled[slide_id] + len(rows)
                if filled[slide_id] <= ends[slide_id]:
                    self._seek(start)
                    self._spool.write(np.ascontiguousarray(rows, np.float32).data)
        if changed := [slide_id for slide_id in wanted if filled[slide_id] != ends[slide_id]]:
            raise Refusal(f"{wanted[changed[0]].file} no longer holds the features of slide {changed[0]}.")

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: int | np.integer) -> np.ndarray:
        bag = np.empty((self._starts[index + 1] - self._starts[index], self.width), np.float32)
        self._seek(int(self._starts[index]))
        self._spool.readinto(bag.data)
        return bag

    def _seek(self, row: int) -> None:
        self._spool.seek(row * self.width * np.float32().itemsize)
