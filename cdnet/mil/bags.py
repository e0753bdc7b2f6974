"""Bags of features. They are copied into one scratch file, so they need not fit in memory."""

import hashlib
import tempfile
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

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


class Bags:
    """`bags[i]` is a float32 (N, F) bag, read from disk each time."""

    def __init__(
        self, wanted: Mapping[str, BagInfo], scratch: Path, slides_per_bag: Sequence[int] | None = None
    ) -> None:
        """Each bag is a run of consecutive slides of `wanted`, and by default one slide."""
        self.width = 0
        self.dtype: type[np.floating] = np.float32
        self._slide_starts = np.cumsum([0, *(bag.rows for bag in wanted.values())])
        self.starts = self._slide_starts[np.cumsum([0, *(slides_per_bag or [1] * len(wanted))])]
        """The first row of each bag, followed by the number of rows in all."""
        self.sizes = np.diff(self.starts)
        # The file has no name, so a killed run leaves nothing behind.
        # It is not memory-mapped, because every mapped page would count as this process's memory.
        self._spool = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
        weakref.finalize(self, self._spool.close)
        self._fill(wanted)
        self._spool.flush()

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: int | np.integer) -> np.ndarray:
        return self.rows(np.arange(self.starts[index], self.starts[index + 1]))

    @property
    def n_bytes(self) -> int:
        return int(self.starts[-1]) * self._row_bytes

    def rows(self, rows: np.ndarray) -> np.ndarray:
        """Returns rows of the whole file, in the stored precision. Consecutive rows take one read."""
        found = np.empty((len(rows), self.width), self.dtype)
        breaks = [0, *(np.flatnonzero(np.diff(rows) != 1) + 1).tolist(), len(rows)]
        for first, last in pairwise(breaks):
            self._spool.seek(int(rows[first]) * self._row_bytes)
            self._spool.readinto(found[first:last].data)
        return found

    @property
    def _row_bytes(self) -> int:
        return self.width * self.dtype().itemsize

    def _write(self, first_row: int, rows: np.ndarray) -> None:
        self._spool.seek(first_row * self._row_bytes)
        self._spool.write(np.ascontiguousarray(rows, self.dtype).data)

    def _fill(self, wanted: Mapping[str, BagInfo]) -> None:
        for first_row, rows in self._chunks(wanted):
            self._write(first_row, rows)

    def _chunks(
        self, wanted: Mapping[str, BagInfo], on_file_read: Callable[[str], None] = lambda file: None
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Reads and checks the slides' files, and yields each chunk with its place in the scratch file."""
        next_row = dict(zip(wanted, self._slide_starts.tolist(), strict=False))
        end_row = dict(zip(wanted, self._slide_starts[1:].tolist(), strict=True))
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
                next_row[slide_id] += len(rows)
                if next_row[slide_id] <= end_row[slide_id]:
                    yield next_row[slide_id] - len(rows), rows
            on_file_read(file)
        for slide_id, bag in wanted.items():
            if next_row[slide_id] != end_row[slide_id]:
                raise Refusal(f"{bag.file} no longer holds the features of slide {slide_id}. Run the command again.")
