"""The tile step: a Parquet index of tissue tiles, and a preview, for each slide."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cdnet import compute
from cdnet.graph.plan import PlannedSlide
from cdnet.graph.results import TaskResult, tally
from cdnet.graph.run import Run
from cdnet.graph.tiled_slide import TiledSlide
from cdnet.parallel import map_ahead, thread_pool, usable_cores
from cdnet.slide_io.slide_cache import CHANGED, SlideCache, is_unchanged
from cdnet.slides.jobs import IndexJob, TileIndex
from cdnet.store import tables, uris
from cdnet.store.keys import digest, file_digest

VERSION = 3
INDEX, PREVIEW = "tiles.parquet", "preview.jpg"
_WAITING = 16
"""Slides that may be waiting for a bucket while the cores work on others."""


def tile(run: Run, shard: int = 0) -> None:
    def commit(slide: PlannedSlide, index: TileIndex) -> None:
        with run.store.attempt("tile", key(run, slide)) as attempt:
            _write(attempt.folder, slide.slide_id, index)
            attempt.commit(**_facts(index))

    slides = run.shard(shard, "tile")
    missing = pending(run, slides)
    with compute.recording() as used:
        failures = _index(run, missing, commit)
    work = tally(len(missing) - len(failures), len(slides) - len(missing), failed=len(failures))
    run.record("tile", TaskResult(work=work, failures=failures, compute=used), shard)


def pending(run: Run, slides: Sequence[PlannedSlide]) -> list[PlannedSlide]:
    """Those of the slides whose index is not in the store."""
    known = {found.slide.slide_id for found in stored(run, slides)}
    return [slide for slide in slides if slide.slide_id not in known]


def stored(run: Run, slides: Sequence[PlannedSlide]) -> list[TiledSlide]:
    """Those of the slides whose index is in the store."""
    keys = [key(run, slide) for slide in slides]
    unknown = [name for name in keys if name not in run.indices]
    run.indices |= {name: out for name, out in zip(unknown, run.store.find_all("tile", unknown), strict=True) if out}
    outputs = map(run.indices.get, keys)
    return [TiledSlide(slide, output.facts, output) for slide, output in zip(slides, outputs, strict=True) if output]


def usable(run: Run, slides: Sequence[PlannedSlide], *steps: str) -> list[TiledSlide]:
    """Those of the slides that are wanted, have tiles, and failed neither in tiling nor in `steps`."""
    failed = run.failures("tile", *steps)
    return [t for t in stored(run, [s for s in slides if s.wanted and s.slide_id not in failed]) if t.n_tiles]


def rehearse(run: Run) -> tuple[list[TiledSlide], dict[str, str]]:
    """Every slide's outcome, with nothing written: the tiled ones, and why the others failed."""
    tiled, missing = stored(run, run.plan.slides), pending(run, run.plan.slides)
    failures = _index(run, missing, lambda slide, index: tiled.append(TiledSlide(slide, _facts(index))))
    return sorted(tiled, key=lambda found: found.slide.slide_id), failures


def key(run: Run, slide: PlannedSlide) -> str:
    return digest(VERSION, slide.slide_id, slide.content, slide.mpp, slide.regions_content, run.settings.tiling)


def _index(run: Run, slides: Sequence[PlannedSlide], keep: Callable[[PlannedSlide, TileIndex], None]) -> dict[str, str]:
    """Calls `keep`, from any thread, with each slide that ends `ok` or `empty`. Returns why the others failed."""
    failures = {slide.slide_id: slide.unreadable for slide in slides if slide.unreadable}
    if not (slides := [slide for slide in slides if not slide.unreadable]):
        return failures
    from cdnet.slide_io.ranged import index_remote
    from cdnet.slides.tiling import indexer

    def fault_of(slide: PlannedSlide) -> str | None:
        job = IndexJob(slide.path, slide.mpp, slide.regions and str(uris.local_path(slide.regions)))
        found = index_remote(slide, job, index, cache) if uris.is_bucket(slide.path) else index(job)
        if found.status == "failed":
            return str(found.reason)
        if not is_unchanged(slide):
            return CHANGED
        if job.regions and file_digest(Path(job.regions)) != slide.regions_content:
            return "its regions changed during the run"
        keep(slide, found)
        return None

    settings, threads = run.settings, (run.settings.reading.workers or usable_cores()) + _WAITING
    run.progress("tile", 0, len(slides))
    with (
        thread_pool(threads) as pool,
        indexer(settings.tiling, settings.reading, len(slides)) as index,
        SlideCache(settings.storage) as cache,
    ):
        # Far enough ahead that one slow slide does not leave the other workers idle.
        for number, fault in enumerate(map_ahead(pool, fault_of, slides, 16 * threads)):
            if fault:
                failures[slides[number].slide_id] = fault
            run.progress("tile", number + 1, len(slides))
    return failures


def _facts(index: TileIndex) -> dict[str, Any]:
    names = "status", "reason", "mpp", "mpp_source", "note", "size", "n_inked", "bounds"
    facts = {name: getattr(index, name) for name in names}
    corners = hashlib.sha256(index.xy.astype("<i8").tobytes()).hexdigest()
    # Packs are reused wherever the grid is the same, and other levels give other pixels at the same corners.
    facts["grid"] = digest(index.size, corners, *index.corrected_levels)
    facts["patches"] = digest([hashlib.sha256(kept.tobytes()).hexdigest() for kept in index.patches.values()])
    facts["n_tiles"] = len(index.xy)
    facts["n_patches"] = {str(grid): int(kept.sum()) for grid, kept in index.patches.items()}
    return facts


def _write(folder: Path, slide_id: str, index: TileIndex) -> None:
    n = len(index.xy)
    columns = [pa.repeat(slide_id, n), index.xy[:, 0], index.xy[:, 1], np.full(n, index.size), index.tissue]
    columns += [list(index.patches.get(grid, [])) for grid in tables.PATCH_COLUMNS]
    pq.write_table(pa.table(columns, schema=tables.TILES), folder / INDEX)
    if index.preview:
        (folder / PREVIEW).write_bytes(index.preview)
