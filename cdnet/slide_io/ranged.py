"""Tiling a bucket's slide from a partial copy: its TIFF directories, and the small level that tiling reads.

The decoder is told which levels the copy holds, and asks for a larger one rather than read it.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import IO, cast

import numpy as np

from cdnet.graph.plan import PlannedSlide
from cdnet.slide_io.slide_cache import CHANGED, SlideCache, planned_blob, renamed
from cdnet.slides.directories import Malformed, Tag, directories
from cdnet.slides.discover import TIFF_EXTENSIONS
from cdnet.slides.jobs import IndexJob, TileIndex
from cdnet.store import bucket, uris
from cdnet.store.partial import PartialFile, TooMuch

_MOST_SHARE = 1 / 3
"""Of a file. Ranges are read twice, so beyond this a checked download of the whole is about as cheap."""

Indexer = Callable[[IndexJob], TileIndex]


@dataclass(frozen=True)
class _Level:
    width: int
    offsets: np.ndarray
    lengths: np.ndarray

    def spans(self) -> Iterator[tuple[int, int]]:
        return zip(map(int, self.offsets), map(int, self.lengths), strict=False)


def index_remote(slide: PlannedSlide, job: IndexJob, index: Indexer, cache: SlideCache) -> TileIndex:
    """The index that the same bytes give on disk."""
    try:
        if slide.path.lower().endswith(TIFF_EXTENSIONS):
            with suppress(TooMuch):
                if found := _by_ranges(planned_blob(slide, slide.path), job, index, cache):
                    return found
    except bucket.Gone:
        return TileIndex("failed", CHANGED)
    with cache.whole(slide) as path:
        if not path:
            return TileIndex("failed", CHANGED)
        found = index(replace(job, path=path))
    return replace(found, reason=found.reason and renamed(found.reason, path, slide))


def _by_ranges(blob: bucket.Blob, job: IndexJob, index: Indexer, cache: SlideCache) -> TileIndex | None:
    if blob.gzipped:
        return None
    most = int(blob.size * _MOST_SHARE)
    with cache.room(most) as folder, PartialFile(blob, path := folder / uris.name(blob.uri), most) as file:
        levels = _levels(file)
        # OpenSlide may try its decoder on a level's first tile as it opens a slide, and hashes the smallest level.
        file.fetch(next(level.spans()) for level in levels)
        held, wanted = 0, min((level.width for level in levels), default=0)
        while wanted > held:
            held = wanted
            file.fetch(span for level in levels if level.width <= held for span in level.spans())
            found = index(replace(job, path=str(path), held_width=held))
            if found.wanted_width is None:
                return found if found.width else None  # Only the whole file can show why it does not open.
            wanted = found.wanted_width
    return None


def _levels(file: PartialFile) -> list[_Level]:
    """Fetches every directory with all its values. Gives no levels unless each can certainly be read alone."""
    try:
        found = directories(cast(IO[bytes], file))
        file.fetch((field.start, field.length) for directory in found for field in directory.fields.values())
        tiled = [directory for directory in found if Tag.TILE_WIDTH in directory.fields]
        levels = [_Level(d.number(Tag.WIDTH), d.numbers(Tag.TILE_OFFSETS), d.numbers(Tag.TILE_LENGTHS)) for d in tiled]
        is_aperio = bool(found) and found[0].text(Tag.DESCRIPTION).startswith("Aperio")
    except Malformed:
        return []
    # Over a tile of no bytes, OpenSlide paints every smaller level of an Aperio file from the larger ones.
    return [] if is_aperio and not all(level.lengths.all() for level in levels) else levels
