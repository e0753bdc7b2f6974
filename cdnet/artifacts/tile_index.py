"""A slide's stored tile index: its key, its files, and finding it."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cdnet.graph.plan import PlannedSlide
from cdnet.graph.run import Run
from cdnet.graph.tiled_slide import INDEX, MASK, TiledSlide
from cdnet.slides.jobs import TileIndex
from cdnet.store import tables
from cdnet.store.keys import digest

VERSION = 4
PREVIEW = "preview.jpg"


def key(run: Run, slide: PlannedSlide) -> str:
    settings = run.settings.tiling.for_index()
    return digest(VERSION, slide.slide_id, slide.content, slide.mpp, slide.annotations_content, settings)


def stored(run: Run, slides: Sequence[PlannedSlide]) -> list[TiledSlide]:
    """Returns the slides whose index is in the store."""
    keys = [key(run, slide) for slide in slides]
    unknown = [name for name in keys if name not in run.indices]
    for name, output in zip(unknown, run.store.find_all("tile", unknown), strict=True):
        if output:
            run.indices[name] = output
    outputs = map(run.indices.get, keys)
    apply_icc = run.settings.tiling.apply_icc
    return [
        TiledSlide(slide, output.facts, output, apply_icc)
        for slide, output in zip(slides, outputs, strict=True)
        if output
    ]


def missing(run: Run, slides: Sequence[PlannedSlide]) -> list[PlannedSlide]:
    """Returns the slides whose index is not in the store."""
    known = {tiled.slide_id for tiled in stored(run, slides)}
    return [slide for slide in slides if slide.slide_id not in known]


def usable(run: Run, slides: Sequence[PlannedSlide]) -> list[TiledSlide]:
    """Returns the slides that are wanted, have tiles, and have not failed in any stage so far."""
    failed = run.failures()
    wanted = [slide for slide in slides if slide.wanted and slide.slide_id not in failed]
    return [tiled for tiled in stored(run, wanted) if tiled.n_tiles]


def facts_of(index: TileIndex) -> dict[str, Any]:
    """Returns what the manifest records, so that later stages can plan without reading the index."""
    names = "status", "reason", "mpp", "mpp_source", "note", "size", "n_inked", "bounds", "has_icc_profile"
    facts = {name: getattr(index, name) for name in names}
    corners = hashlib.sha256(index.xy.astype("<i8").tobytes()).hexdigest()
    # Packs are reused wherever the grid is the same, and other levels give other pixels at the same corners.
    facts["grid"] = digest(index.size, corners, *index.corrected_levels)
    facts["patches"] = digest([hashlib.sha256(kept.tobytes()).hexdigest() for kept in index.patches.values()])
    facts["mask"] = index.mask and digest(
        index.mask.step, hashlib.sha256(index.mask.grey_levels().tobytes()).hexdigest()
    )
    facts["n_tiles"] = len(index.xy)
    facts["n_patches"] = {str(grid): int(kept.sum()) for grid, kept in index.patches.items()}
    return facts


def write(folder: Path, slide_id: str, index: TileIndex) -> None:
    n_tiles = len(index.xy)
    columns = [pa.repeat(slide_id, n_tiles), *index.xy.T, np.full(n_tiles, index.size), index.tissue]
    columns += [list(index.patches.get(grid, [])) for grid in tables.PATCH_COLUMNS]
    pq.write_table(pa.table(columns, schema=tables.TILES), folder / INDEX)
    if index.mask:
        index.mask.save(folder / MASK)
    if index.preview:
        (folder / PREVIEW).write_bytes(index.preview)
