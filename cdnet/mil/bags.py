"""Bags of features. They are copied into one scratch file, so they need not fit in memory."""

import hashlib
import tempfile
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from cdnet.errors import Refusal
from cdnet.slides.discover import MAX_SLIDES

MAX_INSTANCES = 16_000_000
_MAX_NUMBERS_IN_SINGLE_PRECISION = 2**28
_ROWS_CHECKED = 64
_MAX_ROUNDING = 0.02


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
    """`bags[i]` is the float32 (N, F) bag of the i-th slide of `wanted`, read from disk each time.

    A large cohort is stored in half precision, unless that would distort its features.
    """

    def __init__(self, wanted: Mapping[str, BagInfo], scratch: Path, may_round: bool = False) -> None:
        self.width = 0
        self.dtype: type[np.floating] = np.float32
        self.starts = np.cumsum([0, *(bag.rows for bag in wanted.values())])
        """The first row of each bag, followed by the number of rows in all."""
        # The file has no name, so a killed run leaves nothing behind.
        # It is not memory-mapped, because every mapped page would count as this process's memory.
        self._spool = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
        weakref.finalize(self, self._spool.close)
        if not self._fill(wanted, may_round):
            self._fill(wanted, may_round=False)
        self._spool.flush()

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, index: int | np.integer) -> np.ndarray:
        return self.rows(np.arange(self.starts[index], self.starts[index + 1])).astype(np.float32, copy=False)

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.diff(self.starts)

    @property
    def n_bytes(self) -> int:
        return int(self.starts[-1]) * self._row_bytes

    @cached_property
    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Each bag's own means and variances, both (B, F)."""
        means, variances = np.zeros((2, len(self), self.width))
        for index in range(len(self)):
            bag = self[index]
            means[index] = bag.mean(0, np.float64)
            bag -= means[index].astype(np.float32)
            variances[index] = np.einsum("nf,nf->f", bag, bag, dtype=np.float64) / len(bag)
        return means, variances

    def merge(self, slides_per_bag: Sequence[int]) -> None:
        """Makes one bag of each run of that many consecutive slides. Call it before any bag is read."""
        self.starts = self.starts[np.cumsum([0, *slides_per_bag])]

    def rows(self, rows: np.ndarray) -> np.ndarray:
        """Returns rows of the whole cohort, in the stored precision. Consecutive rows take one read."""
        found = np.empty((len(rows), self.width), self.dtype)
        breaks = [0, *(np.flatnonzero(np.diff(rows) != 1) + 1).tolist(), len(rows)]
        for first, last in pairwise(breaks):
            self._spool.seek(int(rows[first]) * self._row_bytes)
            self._spool.readinto(found[first:last].data)
        return found

    @property
    def _row_bytes(self) -> int:
        return self.width * self.dtype().itemsize

    def _fill(self, wanted: Mapping[str, BagInfo], may_round: bool) -> bool:
        """Copies the bags into the file. It gives up, and returns False, if half precision would distort one."""
        next_row = dict(zip(wanted, self.starts.tolist(), strict=False))
        end_row = dict(zip(wanted, self.starts[1:].tolist(), strict=True))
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
                rounds = may_round and self.starts[-1] * self.width > _MAX_NUMBERS_IN_SINGLE_PRECISION
                self.dtype = np.float16 if rounds else np.float32
                if rounds and not _survives_rounding(rows):
                    return False
                self._spool.seek(next_row[slide_id] * self._row_bytes)
                next_row[slide_id] += len(rows)
                if next_row[slide_id] <= end_row[slide_id]:
                    self._spool.write(np.ascontiguousarray(rows, self.dtype).data)
        for slide_id, bag in wanted.items():
            if next_row[slide_id] != end_row[slide_id]:
                raise Refusal(f"{bag.file} no longer holds the features of slide {slide_id}. Run the command again.")
        return True


def _survives_rounding(rows: np.ndarray) -> bool:
    """Whether the values fit in half precision, and its error is far below each feature's own variation."""
    if max(rows.max(), -rows.min()) > np.finfo(np.float16).max:
        return False
    sample = rows[evenly_spaced(len(rows), _ROWS_CHECKED)]
    spread = np.ptp(sample, axis=0)
    error = np.abs(sample.astype(np.float16) - sample).max(0)
    return len(sample) < _ROWS_CHECKED or bool(((error <= _MAX_ROUNDING * spread) | (spread == 0)).all())
