"""Bags of features, spooled into one file, so that they need not fit in memory."""

import hashlib
import tempfile
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cdnet.errors import Refusal
from cdnet.slides.discover import MAX_SLIDES

MAX_INSTANCES = 16_000_000
_SLIDE_COLUMNS = ("slide_id", "slide", "bag")
_ROWS_A_READ = 8192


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


def parquet_parts(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    """The file's feature rows in bounded pieces, each of one slide."""
    try:
        with pq.ParquetFile(path) as file:
            names = {name.casefold(): name for name in file.schema_arrow.names}
            if not (slide := slide_column(names)) or "features" not in names:
                raise Refusal(f"{path} needs the columns slide_id and features; it has: {', '.join(names.values())}.")
            for batch in file.iter_batches(_ROWS_A_READ, columns=[slide, names["features"]]):
                if batch[slide].null_count:
                    raise Refusal(f"{path} has rows with no {slide}.")
                yield from by_slide(batch[slide], _matrix(batch[names["features"]], path))
    except (pa.ArrowException, OSError) as error:
        raise Refusal(f"Cannot read features from {path}: {error}") from None


def slide_column(names: Mapping[str, str]) -> str | None:
    """Of a file's columns, which are given by their names in lower case."""
    return next((names[name] for name in _SLIDE_COLUMNS if name in names), None)


def by_slide(slide_ids: pa.Array, rows: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Each slide's rows, in their order."""
    coded = slide_ids.cast(pa.string()).dictionary_encode()
    codes = coded.indices.to_numpy()
    places = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    return zip(coded.dictionary.to_pylist(), (rows[at] for at in places), strict=True)


def _matrix(column: pa.Array, path: Path) -> np.ndarray:
    try:
        lengths = pc.list_value_length(column).unique().to_pylist()
        if len(lengths) == 1 and lengths[0]:
            values = column.flatten().cast(pa.float32(), safe=False)
            return values.to_numpy(zero_copy_only=False).reshape(len(column), -1)
    except pa.ArrowException:
        pass
    raise Refusal(f"Every row of {path} needs a list of numbers in `features`, all of one length.")
