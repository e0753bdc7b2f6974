"""Bags of features. They are copied into one scratch file, so they need not fit in memory."""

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
"""Reads a file in chunks of bounded size. Each chunk is a slide id and some of its rows, as float32 (n, F)."""


class BagInfo(NamedTuple):
    """Where a slide's bag is stored, its size, and a digest of its content."""

    file: str
    rows: int
    content: str
    read: Reader


def index_bags(files: Sequence[str], read: Reader) -> dict[str, BagInfo]:
    """Finds each slide's bag. A slide with rows in two files is refused, since they could be two different bags."""
    found: dict[str, BagInfo] = {}
    for file in files:
        counts: Counter[str] = Counter()
        hashes: dict[str, Any] = defaultdict(hashlib.sha256)
        for slide_id, rows in read(file):
            counts[slide_id] += len(rows)
            hashes[slide_id].update(np.ascontiguousarray(rows).data)
            if slide_id in found:
                raise Refusal(f"Slide {slide_id} has features in both {found[slide_id].file} and {file}. Remove one.")
            if counts[slide_id] > MAX_INSTANCES:
                raise Refusal(f"Slide {slide_id} has more than the limit of {MAX_INSTANCES:,} feature rows.")
            if len(found) + len(counts) > MAX_SLIDES:
                raise Refusal(f"{file} brings the cohort above the limit of {MAX_SLIDES:,} slides.")
        for slide_id, size in counts.items():
            found[slide_id] = BagInfo(file, size, hashes[slide_id].hexdigest()[:32], read)
    return dict(sorted(found.items()))


def evenly_spaced(total: int, most: int) -> list[int]:
    """Returns up to `most` evenly spaced indices into a list of length `total`, from its first item to its last."""
    return np.linspace(0, total - 1, min(most, total)).round().astype(int).tolist()


class BagList(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> np.ndarray: ...


class Subset:
    """A lazy view of some of the bags."""

    def __init__(self, bags: BagList, indices: np.ndarray) -> None:
        self._bags = bags
        self._indices = indices.tolist()

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> np.ndarray:
        return self._bags[self._indices[index]]


class Bags:
    """`bags[i]` is the float32 (N, F) bag of the i-th slide of `wanted`, read from disk each time."""

    def __init__(self, wanted: Mapping[str, BagInfo], scratch: Path) -> None:
        self.width = 0
        self._starts = np.cumsum([0, *(bag.rows for bag in wanted.values())])
        # The file has no name, so a killed run leaves nothing behind.
        # It is not memory-mapped, because every mapped page would count as this process's memory.
        self._spool = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
        weakref.finalize(self, self._spool.close)
        next_row = dict(zip(wanted, self._starts.tolist(), strict=False))
        end_row = dict(zip(wanted, self._starts[1:].tolist(), strict=True))
        readers = {bag.file: bag.read for bag in wanted.values()}
        for file, read in readers.items():
            for slide_id, rows in read(file):
                if slide_id not in wanted:
                    continue
                self.width = self.width or rows.shape[1]
                if rows.shape[1] != self.width:
                    raise Refusal(
                        f"Slide {slide_id} has {rows.shape[1]} features per patch, but other slides have {self.width}. "
                        "Use features from one encoder."
                    )
                if not np.isfinite(rows).all():
                    raise Refusal(f"Slide {slide_id} has missing or infinite features in {file}. Embed it again.")
                self._seek(next_row[slide_id])
                next_row[slide_id] += len(rows)
                if next_row[slide_id] <= end_row[slide_id]:
                    self._spool.write(np.ascontiguousarray(rows, np.float32).data)
        for slide_id, bag in wanted.items():
            if next_row[slide_id] != end_row[slide_id]:
                raise Refusal(f"{bag.file} no longer holds the features of slide {slide_id}. Run the command again.")

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: int | np.integer) -> np.ndarray:
        bag = np.empty((self._starts[index + 1] - self._starts[index], self.width), np.float32)
        self._seek(int(self._starts[index]))
        self._spool.readinto(bag.data)
        return bag

    def _seek(self, row: int) -> None:
        self._spool.seek(row * self.width * np.float32().itemsize)
