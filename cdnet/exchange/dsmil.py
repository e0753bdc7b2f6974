"""DSMIL: `CLASS/SLIDE.csv`, with a line for each patch under the heading 0,1,2,… It has no coordinates."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from cdnet.errors import Refusal
from cdnet.exchange.shapes import MAX_WIDTH, check_limits

_BYTES_PER_READ = 1 << 23


def recognises(path: Path) -> bool:
    """Tells features from the lists of slides and labels that lie beside them."""
    return bool(_columns(path))


def pieces(path: Path) -> Iterator[np.ndarray]:
    columns = _columns(path)
    check_limits(0, len(columns), path)
    reading = csv.ReadOptions(block_size=_BYTES_PER_READ)
    converting = csv.ConvertOptions(column_types=dict.fromkeys(columns, pa.float32()))
    try:
        with pa.OSFile(str(path)) as file, csv.open_csv(file, reading, convert_options=converting) as batches:
            for batch in batches:
                if batch.num_rows:
                    yield np.stack([column.to_numpy(zero_copy_only=False) for column in batch.columns], 1)
    except (pa.ArrowException, OSError) as error:
        raise Refusal(f"Cannot read features from {path}: {str(error)[:200]}. Replace or remove the file.") from None


def _columns(path: Path) -> list[str]:
    """Returns the names in the first line if they count from 0, and else none."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            names = file.readline(8 * MAX_WIDTH).strip().split(",")
    except OSError as error:
        raise Refusal(f"Cannot read features from {path}: {error.strerror}.") from None
    return names if len(names) > 1 and names == list(map(str, range(len(names)))) else []
