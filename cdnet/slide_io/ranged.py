"""Tiling a remote slide from a partial copy: its TIFF directories, and the small level that tiling reads.

The decoder is told which levels the copy holds. If it needs a larger one, it asks for that instead of reading it.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import IO, cast

import numpy as np

from cdnet.graph.plan import PlannedSlide
from cdnet.slide_io.slide_cache import CHANGED, SlideCache, planned_object, with_slide_uri
from cdnet.slides.directories import Malformed, Tag, directories
from cdnet.slides.jobs import IndexJob, TileIndex
from cdnet.slides.sources import TIFF_EXTENSIONS
from cdnet.slides.tiff import suits_openslide
from cdnet.store import uris
from cdnet.store.backends.failures import ObjectGone
from cdnet.store.partial import OverBudget, PartialFile
from cdnet.store.storage import ObjectInfo

_MAX_FRACTION = 1 / 3
"""The most of a file to fetch by ranges. Each range is read twice, so beyond this a whole download is as cheap."""

Indexer = Callable[[IndexJob], TileIndex]


@dataclass(frozen=True)
class _LevelBytes:
    """Where in the file a pyramid level's stored tiles are."""

    width: int
    offsets: np.ndarray
    lengths: np.ndarray

    def spans(self) -> Iterator[tuple[int, int]]:
        return zip(map(int, self.offsets), map(int, self.lengths), strict=False)


def index_remote(slide: PlannedSlide, job: IndexJob, index: Indexer, cache: SlideCache) -> TileIndex:
    """Returns the tile index that the same bytes give on disk, and fetches the whole slide only if it has to."""
    if slide.path.lower().endswith(TIFF_EXTENSIONS):
        try:
            with suppress(OverBudget):
                found = _index_by_ranges(planned_object(slide, slide.path), job, index, cache)
                if found:
                    return found
        except ObjectGone:
            return TileIndex("failed", CHANGED)
    with cache.whole(slide) as path:
        if not path:
            return TileIndex("failed", CHANGED)
        found = index(replace(job, path=path))
    return replace(found, reason=found.reason and with_slide_uri(found.reason, path, slide))


def _index_by_ranges(info: ObjectInfo, job: IndexJob, index: Indexer, cache: SlideCache) -> TileIndex | None:
    """Returns None if the whole file is needed."""
    if info.is_gzipped:
        return None
    budget = int(info.size * _MAX_FRACTION)
    with cache.room(budget) as folder, PartialFile(info, folder / uris.name(info.uri), budget) as file:
        levels = _levels(file)
        # OpenSlide may try its decoder on a level's first tile as it opens a slide, and hashes the smallest level.
        file.fetch(next(level.spans()) for level in levels)
        held_width = 0
        wanted_width = min((level.width for level in levels), default=0)
        while wanted_width > held_width:
            held_width = wanted_width
            file.fetch(chain.from_iterable(level.spans() for level in levels if level.width <= held_width))
            found = index(replace(job, path=file.name, held_width=held_width))
            if found.wanted_width is None:
                return found if found.width else None  # Only the whole file can show why it does not open.
            wanted_width = found.wanted_width
    return None


def _levels(file: PartialFile) -> list[_LevelBytes]:
    """Fetches every TIFF directory with its values. Returns no levels unless each can certainly be read alone."""
    levels = []
    try:
        found = directories(cast(IO[bytes], file))
        fields = chain.from_iterable(directory.fields.values() for directory in found)
        file.fetch((field.start, field.length) for field in fields)
        if not suits_openslide(found):
            return []
        for directory in found:
            if Tag.TILE_WIDTH in directory.fields:
                width = directory.number(Tag.WIDTH)
                offsets = directory.numbers(Tag.TILE_OFFSETS)
                levels.append(_LevelBytes(width, offsets, directory.numbers(Tag.TILE_LENGTHS)))
        is_aperio = found[0].text(Tag.DESCRIPTION).startswith("Aperio")
    except Malformed:
        return []
    # Where an Aperio file has a tile of no bytes, OpenSlide paints every smaller level from the larger ones.
    has_empty_tile = not all(level.lengths.all() for level in levels)
    return [] if is_aperio and has_empty_tile else levels
