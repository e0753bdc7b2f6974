"""Reading a stored array as a table with a row for each patch, whatever extra axes its writer left in."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from cdnet.errors import Refusal
from cdnet.mil.bags import MAX_INSTANCES

MAX_WIDTH = 65_536
_VALUES_PER_READ = 1 << 23


class StoredArray(Protocol):
    """An array that is read from its file only when it is indexed, which gives a NumPy array."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, index: Any, /) -> Any: ...


def feature_pieces(values: StoredArray, path: Path) -> Iterator[np.ndarray]:
    """Yields the rows in bounded float32 pieces."""
    if 0 in values.shape:
        return
    rows = row_count(values)
    if rows is None:
        raise Refusal(
            f"The features in {path} have the shape {values.shape}, and are not a table of numbers with a row for each "
            "patch. Pool them or reshape them to one vector for each patch."
        )
    width = values.shape[-1]
    check_limits(rows, width, path)
    step = _VALUES_PER_READ // width
    for start in range(0, rows, step):
        yield _read_rows(values, slice(start, start + step)).astype(np.float32, copy=False)


def corners(values: StoredArray, path: Path) -> np.ndarray:
    """Returns (N, 2) coordinates."""
    if 0 in values.shape:
        return np.empty((0, 2), np.int64)
    rows = row_count(values)
    if rows is None or rows > MAX_INSTANCES or values.shape[-1] != 2:
        raise Refusal(f"{path} has coords of the shape {values.shape}. They should be an x and a y for each patch.")
    return _read_rows(values, slice(None))


def row_count(values: StoredArray) -> int | None:
    """Returns the number of rows, or None if the array is not a table.

    Axes of length 1 do not count, such as the batch axis in (1, N, F). A single vector is one row.
    """
    longer = [length for length in values.shape[:-1] if length != 1]
    if not values.shape or len(longer) > 1:
        return None
    return longer[0] if longer else 1


def check_limits(rows: int, width: int, path: Path) -> None:
    if rows > MAX_INSTANCES or width > MAX_WIDTH:
        raise Refusal(f"{path} has {rows:,} × {width:,} features; the limit is {MAX_INSTANCES:,} × {MAX_WIDTH:,}.")


def _read_rows(values: StoredArray, rows: slice) -> np.ndarray:
    index = [0 if length == 1 else rows for length in values.shape[:-1]]
    return np.asarray(values[*index, :]).reshape(-1, values.shape[-1])
