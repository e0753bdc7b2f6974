"""Finds the tissue on each slide, and stores a Parquet index of its tiles and a preview."""

import importlib
import threading
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from cdnet.artifacts import tile_index
from cdnet.graph.plan import PlannedSlide
from cdnet.graph.results import TaskResult, tally
from cdnet.graph.run import Run
from cdnet.graph.stage import Folder, ShardedStage
from cdnet.graph.tiled_slide import TiledSlide
from cdnet.parallel import map_ahead, thread_pool, usable_cores
from cdnet.slide_io.ranged import index_remote
from cdnet.slide_io.slide_cache import CHANGED, SlideCache, is_unchanged
from cdnet.slides.jobs import IndexJob, TileIndex
from cdnet.store import uris
from cdnet.store.keys import file_digest

_EXTRA_THREADS = 16
"""This many slides may wait for a bucket while the cores work on others."""


class TileStage(ShardedStage):
    resources = "gpu"
    folders = {"tile": Folder("tile indices", has_keys_ahead=True)}
    unit = "slides"
    also_unedited = True
    few_slides = 8  # A slide that always fails is left in every run, and must not cost a GPU node each time.

    def work_left(self, run: Run) -> dict[str, int]:
        missing = tile_index.missing(run, run.plan.slides)
        return {slide.slide_id: slide.size for slide in missing if not slide.unreadable}

    def process(self, run: Run, slides: Sequence[PlannedSlide]) -> TaskResult:
        def commit(slide: PlannedSlide, index: TileIndex) -> None:
            with run.store.attempt("tile", tile_index.key(run, slide)) as attempt:
                tile_index.write(attempt.folder, slide.slide_id, index)
                attempt.commit(**tile_index.facts_of(index))

        missing = tile_index.missing(run, slides)
        failures = _index_slides(run, missing, commit)
        work = tally(len(missing) - len(failures), len(slides) - len(missing), failed=len(failures))
        return TaskResult(work=work, failures=failures)

    def prepare(self, run: Run) -> None:
        """Imports torch while worker processes tile. That import is the longest part of one slide's prediction."""
        if "embedding" in run.plan.phases and self.work_left(run):
            threading.Thread(target=importlib.import_module, args=("torch",)).start()

    def keys(self, run: Run, encoders: Collection[str]) -> set[str]:
        return {f"tile/{tile_index.key(run, slide)}" for slide in run.plan.slides}


STAGE = TileStage()


def tile_in_memory(run: Run) -> tuple[list[TiledSlide], dict[str, str]]:
    """Returns the tiled slides, and why the others failed. It stores nothing."""
    tiled = tile_index.stored(run, run.plan.slides)

    def keep(slide: PlannedSlide, index: TileIndex) -> None:
        tiled.append(TiledSlide(slide, tile_index.facts_of(index), apply_icc=run.settings.tiling.apply_icc))

    failures = _index_slides(run, tile_index.missing(run, run.plan.slides), keep)
    return sorted(tiled, key=lambda found: found.slide_id), failures


def _index_slides(
    run: Run, slides: Sequence[PlannedSlide], keep: Callable[[PlannedSlide, TileIndex], None]
) -> dict[str, str]:
    """Calls `keep`, from any thread, with each slide that ends `ok` or `empty`. Returns why the others failed."""
    failures = {slide.slide_id: slide.unreadable for slide in slides if slide.unreadable}
    readable = [slide for slide in slides if not slide.unreadable]
    if not readable:
        return failures
    from cdnet.slides.tiling import indexer

    def index_one(slide: PlannedSlide) -> str | None:
        """Returns why the slide failed, if it did."""
        regions, mask = (uri and str(uris.local_path(uri)) for uri in (slide.regions, slide.mask))
        job = IndexJob(slide.path, slide.mpp, regions, mask, strokes=slide.strokes)
        found = index_remote(slide, job, index, cache) if uris.is_bucket(slide.path) else index(job)
        if found.status == "failed":
            return str(found.reason)
        if not is_unchanged(slide):
            return CHANGED
        for file, content in ((regions, slide.regions_content), (mask, slide.mask_content)):
            if file and file_digest(Path(file)) != content:
                return f"its annotations in {Path(file).name} changed during the run"
        keep(slide, found)
        return None

    settings = run.settings
    threads = (settings.reading.workers or usable_cores()) + _EXTRA_THREADS
    run.progress("tile", 0, len(readable))
    with (
        thread_pool(threads) as pool,
        indexer(settings.tiling, settings.reading, len(readable)) as index,
        SlideCache(settings.storage) as cache,
    ):
        # This looks so far ahead that one slow slide does not leave the other workers idle.
        for number, failure in enumerate(map_ahead(pool, index_one, readable, 16 * threads)):
            if failure:
                failures[readable[number].slide_id] = failure
            run.progress("tile", number + 1, len(readable))
    return failures
