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

Row = dict[str, Any]


class SlideTable(TypedDict):
    slides: str
    """The table's URI."""
    slide_counts: dict[str, int]
    tiles: list[str]
    """The URI of the tile index of each slide that has not failed."""


def write_slide_table(run: Run, embedded: Mapping[str, Row] | None = None) -> SlideTable:
    """Stores the table as it stands after the stages so far. `embedded` has the columns that embedding found out."""
    failures = run.failures()
    outputs = {tiled.slide_id: tiled.output for tiled in tile_index.stored(run, run.plan.slides)}
    rows: list[Row] = []
    indices = []
    for slide in run.plan.slides:
        row: Row = {"slide_id": slide.slide_id, "path": slide.path}
        output = outputs.get(slide.slide_id)
        if output:
            has_preview = tile_index.PREVIEW in output.manifest.sizes
            row |= output.facts | {"preview": output.uri(tile_index.PREVIEW) if has_preview else None}
            row["n_patches"] = None  # The index counts them for every standard grid, and the encoder has one grid.
        if output and slide.slide_id not in failures:
            indices.append(output.uri(INDEX))
            row |= (embedded or {}).get(slide.slide_id, {})
        else:
            reason = failures.get(slide.slide_id, "its index was removed from the store during the run")
            row |= {"status": "failed", "reason": reason, "n_tiles": 0}
        if slide.excluded:
            row |= excluded_columns(slide.excluded)
        rows.append(row)

    def write(folder: Path) -> None:
        pq.write_table(pa.Table.from_pylist(rows, tables.SLIDES), folder / FILE)

    table, _ = run.store.ensure("slides", digest(tables.VERSIONS["slides"], rows), write)
    counts = dict.fromkeys(("ok", "empty", "failed"), 0) | Counter(row["status"] for row in rows)
    counts["tiles"] = sum(row["n_tiles"] for row in rows)
    return SlideTable(slides=table.uri(FILE), slide_counts=counts, tiles=indices)


def excluded_columns(reason: str) -> Row:
    return {"status": "excluded", "reason": f"excluded in the viewer: {reason}"}


def focus_columns(n_patches: int, n_sharp: int, n_blurred: int) -> Row:
    """Returns the columns on focus. A slide is flagged by the patches that could be judged, if there are any."""
    is_judged = n_sharp + n_blurred > 0
    return {
        "n_patches": n_patches,
        "n_sharp": n_sharp,
        "n_blurred": n_blurred,
        "blurred_share": n_blurred / n_patches if is_judged else None,
        "blurred": n_blurred > n_sharp if is_judged else None,
    }


def describe_blur(row: Row) -> str:
    """Returns how much of a slide is blurred, from its row."""
    text = f"{row['n_blurred']:,} of {row['n_patches']:,} tissue patches ({row['blurred_share']:.0%}) are out of focus"
    unjudged = row["n_patches"] - row["n_sharp"] - row["n_blurred"]
    return f"{text}, and {unjudged:,} more have too little contrast to judge" if unjudged else text
