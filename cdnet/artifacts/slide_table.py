"""The table that says how every slide ended."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

import pyarrow as pa
import pyarrow.parquet as pq

from cdnet.artifacts import tile_index
from cdnet.graph.run import Run
from cdnet.graph.tiled_slide import INDEX
from cdnet.store import tables
from cdnet.store.keys import digest

FILE = "slides.parquet"


class SlideTable(TypedDict):
    slides: str
    """The table's URI."""
    slide_counts: dict[str, int]
    tiles: list[str]
    """The URI of the tile index of each slide that has not failed."""


def write_slide_table(run: Run, damaged: Mapping[str, int] | None = None) -> SlideTable:
    """Stores the table as it stands after the stages so far. `damaged` counts each slide's tiles that were lost."""
    failures = run.failures()
    outputs = {tiled.slide_id: tiled.output for tiled in tile_index.stored(run, run.plan.slides)}
    rows: list[dict[str, Any]] = []
    indices = []
    for slide in run.plan.slides:
        row = {"slide_id": slide.slide_id, "path": slide.path, "n_damaged": (damaged or {}).get(slide.slide_id)}
        output = outputs.get(slide.slide_id)
        if output:
            has_preview = tile_index.PREVIEW in output.manifest.sizes
            row |= output.facts | {"preview": output.uri(tile_index.PREVIEW) if has_preview else None}
        if output and slide.slide_id not in failures:
            indices.append(output.uri(INDEX))
        else:
            reason = failures.get(slide.slide_id, "its index was removed from the store during the run")
            row |= {"status": "failed", "reason": reason, "n_tiles": 0}
        rows.append(row)

    def write(folder: Path) -> None:
        pq.write_table(pa.Table.from_pylist(rows, tables.SLIDES), folder / FILE)

    table, _ = run.store.ensure("slides", digest(tables.VERSIONS["slides"], rows), write)
    counts = dict.fromkeys(("ok", "empty", "failed"), 0) | Counter(row["status"] for row in rows)
    counts["tiles"] = sum(row["n_tiles"] for row in rows)
    return SlideTable(slides=table.uri(FILE), slide_counts=counts, tiles=indices)
