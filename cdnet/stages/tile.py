"""The tile step: a Parquet index of tissue tiles, and a preview, for each slide."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cdnet.slides.jobs import IndexJob, TileIndex
from cdnet.stages.run import Receipt, Run, Slide, tally
from cdnet.store import tables
from cdnet.store.keys import digest
from cdnet.store.outputs import Output

VERSION = 1
INDEX, PREVIEW = "tiles.parquet", "preview.jpg"
CHANGED = "the file changed during the run"


@dataclass(frozen=True)
class Tiled:
    """A slide that ended `ok` or `empty`. A dry run's has no output."""

    slide: Slide
    facts: dict[str, Any]
    output: Output | None = None

    @property
    def n_tiles(self) -> int:
        return self.facts["n_tiles"]

    @property
    def identity(self) -> list[str]:
        """All that decides its pixels."""
        return [self.slide.slide_id, self.slide.content, self.facts["grid"]]

    def corners(self) -> np.ndarray:
        assert self.output
        index = tables.read_table(self.output.path(INDEX))
        return np.stack([index["x"].to_numpy(), index["y"].to_numpy()], 1)


def tile(run: Run, shard: int = 0) -> None:
    slides = run.shard(shard)
    missing = [slide for slide in slides if not run.store.find("tile", _key(run, slide))]
    failures = {}
    for slide, index in _index(run, missing):
        if isinstance(index, str):
            failures[slide.slide_id] = index
            continue
        with run.store.attempt("tile", _key(run, slide)) as attempt:
            _write(attempt.folder, slide.slide_id, index)
            attempt.commit(**_facts(index))
    work = tally(len(missing) - len(failures), len(slides) - len(missing), failed=len(failures))
    run.record("tile", Receipt(work=work, failures=failures), shard)


def stored(run: Run, slides: Sequence[Slide]) -> list[Tiled]:
    """Those of the slides whose index is in the store."""
    found = ((slide, run.store.find("tile", _key(run, slide))) for slide in slides)
    return [Tiled(slide, output.facts, output) for slide, output in found if output]


def usable(run: Run, slides: Sequence[Slide], *steps: str) -> list[Tiled]:
    """Those of the slides that are wanted, have tiles, and failed neither in tiling nor in `steps`."""
    failed = run.failures("tile", *steps)
    return [t for t in stored(run, [s for s in slides if s.wanted and s.slide_id not in failed]) if t.n_tiles]


def rehearse(run: Run) -> tuple[list[Tiled], dict[str, str]]:
    """Every slide's outcome, with nothing written: the tiled ones, and why the others failed."""
    tiled, failures = stored(run, run.plan.slides), {}
    known = {found.slide.slide_id for found in tiled}
    for slide, index in _index(run, [slide for slide in run.plan.slides if slide.slide_id not in known]):
        if isinstance(index, str):
            failures[slide.slide_id] = index
        else:
            tiled.append(Tiled(slide, _facts(index)))
    return tiled, failures


def _key(run: Run, slide: Slide) -> str:
    return digest(VERSION, slide.slide_id, slide.content, slide.mpp, slide.regions_content, run.settings.tiling)


def _index(run: Run, slides: Sequence[Slide]) -> Iterator[tuple[Slide, TileIndex | str]]:
    """Each slide with its index, or the reason why it has none."""
    yield from ((slide, slide.unreadable) for slide in slides if slide.unreadable)
    if not (slides := [slide for slide in slides if not slide.unreadable]):
        return
    from cdnet.slides.tiling import index_slides

    jobs = [IndexJob(slide.path, slide.mpp, slide.regions) for slide in slides]
    run.progress("tile", 0, len(jobs))
    for done, (number, index) in enumerate(index_slides(jobs, run.settings.tiling, run.settings.reading), 1):
        if index.status == "failed":
            yield slides[number], str(index.reason)
        else:
            yield slides[number], index if slides[number].is_unchanged() else CHANGED
        run.progress("tile", done, len(jobs))


def _facts(index: TileIndex) -> dict[str, Any]:
    names = "status", "reason", "mpp", "mpp_source", "note", "size", "n_inked", "bounds"
    facts = {name: getattr(index, name) for name in names}
    corners = hashlib.sha256(index.xy.astype("<i8").tobytes()).hexdigest()
    return facts | {"n_tiles": len(index.xy), "grid": digest(index.size, corners)}


def _write(folder: Path, slide_id: str, index: TileIndex) -> None:
    n = len(index.xy)
    columns = [pa.repeat(slide_id, n), index.xy[:, 0], index.xy[:, 1], np.full(n, index.size), index.tissue]
    pq.write_table(pa.table(columns, schema=tables.TILES), folder / INDEX)
    if index.preview:
        (folder / PREVIEW).write_bytes(index.preview)
