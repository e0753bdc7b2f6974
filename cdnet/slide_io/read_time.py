"""How long slides take to decode. That varies tenfold with their codec and pyramid, so a few tiles are timed."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import TypeVar

from cdnet.geometry import TileSpec
from cdnet.graph.run import Run
from cdnet.graph.tiled_slide import TiledSlide
from cdnet.slide_io.ranged import SlideCopy
from cdnet.slide_io.slide_cache import SlideCache
from cdnet.slides.jobs import ReadJob
from cdnet.slides.placement import TooManyPatches
from cdnet.slides.workers import TaskFailed, Workers
from cdnet.store.uris import is_bucket

T = TypeVar("T")

_USUAL_SECONDS = 0.04
"""The time that a recent x86 core takes for a tile, in a cohort that mixes JPEG and JPEG 2000."""
_FEWEST_TILES = 500
"""Fewer tiles are read in little more time than it takes to measure that."""
_SLIDES = 6
_TILES_PER_SLIDE = 4


class _NeverDownloaded(SlideCopy):
    def fetch_all(self) -> None:
        if is_bucket(self.slide.path):
            raise TaskFailed("an estimate is not worth a download")
        super().fetch_all()


def sample_of(slides: Sequence[T]) -> Sequence[T]:
    """Returns the few slides that stand for all of them."""
    return slides[:: max(1, math.ceil(len(slides) / _SLIDES))]


def reading_core_seconds(run: Run, slides: Sequence[TiledSlide], spec: TileSpec) -> float:
    """Returns the CPU time that it takes to decode this grid's tiles of all the slides."""
    n_tiles = sum(tiled.n_tiles for tiled in slides)
    if n_tiles < _FEWEST_TILES:
        return n_tiles * _USUAL_SECONDS
    seconds = sampled_tiles = 0.0
    with SlideCache(run.settings.storage) as cache, Workers(1, run.settings.reading.timeout_seconds) as workers:
        for tiled in sample_of([tiled for tiled in slides if tiled.output or tiled.unstored]):
            with suppress(TaskFailed, TooManyPatches), _NeverDownloaded(tiled.slide, cache) as copy:
                seconds += _slide_seconds(run, tiled, spec, copy, workers)
                sampled_tiles += tiled.n_tiles
    return n_tiles * (seconds / sampled_tiles if sampled_tiles else _USUAL_SECONDS)


def _slide_seconds(run: Run, tiled: TiledSlide, spec: TileSpec, copy: SlideCopy, workers: Workers) -> float:
    from cdnet.slides.levels import level_rule
    from cdnet.slides.spans import job_spans
    from cdnet.slides.timing import time_reading

    placement = tiled.placement(spec, run.settings.tiling)
    xy = placement.xy[len(placement.xy) // 2 :][:_TILES_PER_SLIDE]  # Neighbours share stored tiles, as in a run.
    levels = level_rule(spec, tiled.mask(), tiled.facts["mpp"], tiled.facts["bounds"][:2])
    job = ReadJob(copy.path, xy, placement.size, levels, tiled.apply_icc)
    if copy.is_partial:
        copy.fetch(workers.call(job_spans, job))
    opening, per_tile = workers.call(time_reading, job, spec.px, run.settings.reading.reader)
    return opening + per_tile * len(placement.xy)
