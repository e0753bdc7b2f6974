"""Where the rows of a Parquet file of features lie, if it says."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cdnet.errors import Refusal
from cdnet.exchange.slide import Places
from cdnet.mil.parquet_bags import by_slide, slide_column


def places(path: Path) -> dict[str, Places]:
    """By slide id, with no scale."""
    with pq.ParquetFile(path) as file:
        names = {name.casefold(): name for name in file.schema_arrow.names}
        if not (slide := slide_column(names)) or not {"x", "y"} <= names.keys():
            return {}
        wanted = [names[name] for name in ("x", "y", "size") if name in names]
        table = file.read([slide, *wanted])
    try:
        numbers = np.stack([pc.round(table[name]).cast(pa.int64()).to_numpy() for name in wanted], 1)
    except pa.ArrowException:
        numbers = None
    if numbers is None or numbers.dtype != np.int64:
        raise Refusal(f"Every row of {path} needs numbers in {', '.join(wanted)}.")
    found = {}
    for name, rows in by_slide(table[slide].combine_chunks(), numbers):
        if len(sizes := np.unique(rows[:, 2:])) > 1:
            raise Refusal(f"Slide {name} has tiles of {sizes[0]} and of {sizes[1]} px; these layouts hold one size.")
        found[name] = Places(rows[:, :2], int(sizes[0]) if len(sizes) else None)
    return found
