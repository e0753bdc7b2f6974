"""Reads bags from a Parquet file, written by cdnet or by another tool."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cdnet.errors import Refusal

_SLIDE_COLUMNS = ("slide_id", "slide", "bag")
_MAX_ROWS_PER_READ = 8192
_VALUES_PER_READ = 1 << 21
_BUFFER_BYTES = 1 << 20


def parquet_parts(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the file's feature rows in chunks of bounded size, each with the id of its slide."""
    try:
        # By default pyarrow reads the whole file ahead, and without a buffer it reads a whole row group.
        with pq.ParquetFile(path, pre_buffer=False, buffer_size=_BUFFER_BYTES) as file:
            names = {name.casefold(): name for name in file.schema_arrow.names}
            slide = slide_column(names)
            if not slide or "features" not in names:
                raise Refusal(f"{path} needs the columns slide_id and features; it has: {', '.join(names.values())}.")
            columns = [slide, names["features"]]
            for batch in file.iter_batches(_rows_per_read(file.metadata), columns=columns, use_threads=False):
                if batch[slide].null_count:
                    raise Refusal(f"{path} has rows with no {slide}.")
                yield from by_slide(batch[slide], _matrix(batch[names["features"]], path))
    except (pa.ArrowException, OSError) as error:
        raise Refusal(f"Cannot read features from {path}: {error}") from None


def slide_column(names: Mapping[str, str]) -> str | None:
    """Returns the column that holds slide ids. `names` maps each column's lower-case name to its real one."""
    return next((names[name] for name in _SLIDE_COLUMNS if name in names), None)


def by_slide(slide_ids: pa.Array, rows: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Groups the rows by slide, keeping their order within each slide."""
    coded = slide_ids.cast(pa.string()).dictionary_encode()
    if len(coded.dictionary) == 1:
        return iter([(coded.dictionary[0].as_py(), rows)])
    codes = coded.indices.to_numpy()
    groups = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    return zip(coded.dictionary.to_pylist(), (rows[group] for group in groups), strict=True)


def _rows_per_read(metadata: pq.FileMetaData) -> int:
    """Returns a number of rows that takes little memory, however wide they are."""
    if not (metadata.num_row_groups and metadata.row_group(0).num_rows):
        return _MAX_ROWS_PER_READ
    group = metadata.row_group(0)
    values = max(group.column(number).num_values for number in range(group.num_columns))
    return int(np.clip(_VALUES_PER_READ * group.num_rows // values, 1, _MAX_ROWS_PER_READ))


def _matrix(column: pa.Array, path: Path) -> np.ndarray:
    with suppress(pa.ArrowException):  # The column does not hold lists of numbers.
        lengths = pc.list_value_length(column).unique().to_pylist()
        if len(lengths) == 1 and lengths[0]:
            values = column.flatten().cast(pa.float32(), safe=False)
            return values.to_numpy(zero_copy_only=False).reshape(len(column), -1)
    raise Refusal(f"Every row of {path} needs a list of numbers in `features`, all of one length.")
