"""Reading the patches' coordinates from a Parquet file of features."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cdnet.errors import Refusal
from cdnet.exchange.slide import PatchGrid
from cdnet.mil.parquet_bags import by_slide, slide_column


def patch_grids(path: Path) -> dict[str, PatchGrid]:
    """Returns each slide's grid, without a scale. A file that has no `x` and `y` columns gives none."""
    with pq.ParquetFile(path) as file:
        names = {name.casefold(): name for name in file.schema_arrow.names}
        slide = slide_column(names)
        if not slide or not {"x", "y"} <= names.keys():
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
        sizes = np.unique(rows[:, 2:])
        if len(sizes) > 1:
            raise Refusal(f"Slide {name} has patches of {sizes[0]} and of {sizes[1]} px, and must have one size.")
        found[name] = PatchGrid(rows[:, :2], int(sizes[0]) if len(sizes) else None)
    return found
