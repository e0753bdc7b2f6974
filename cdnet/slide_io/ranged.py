"""Reading a small part of a remote slide from a partial copy: its TIFF directories, and the stored tiles in use."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import IO, Self, cast

import numpy as np

from cdnet.graph.plan import PlannedSlide
from cdnet.slide_io.slide_cache import CHANGED, SlideCache, is_unchanged, planned_object, with_slide_uri
from cdnet.slides.directories import Malformed, Tag, directories
from cdnet.slides.jobs import IndexJob, TileIndex
from cdnet.slides.sources import TIFF_EXTENSIONS
from cdnet.slides.tiff import suits_openslide
from cdnet.slides.workers import TaskFailed
from cdnet.store import uris
from cdnet.store.backends.failures import ObjectGone
from cdnet.store.partial import OverBudget, PartialFile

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


class SlideCopy:
    """A context whose `path` can be opened in place of a slide, once `fetch` has been told what will be read.

    A local slide is its own copy. One in a bucket is fetched by ranges if its format allows, and otherwise whole.
    Entering and fetching raise `TaskFailed` if the slide has changed since it was listed.
    """

    path: str
    """The file to open. It changes when a partial copy gives way to a whole one."""

    def __init__(self, slide: PlannedSlide, cache: SlideCache, max_fraction: float = _MAX_FRACTION) -> None:
        """If more than `max_fraction` of the file is asked for, all of it is downloaded."""
        self._slide = slide
        self._cache = cache
        self._budget = slide.size * max_fraction
        self._held = ExitStack()
        self._file: PartialFile | None = None
        self.levels: list[_LevelBytes] = []

    @property
    def is_partial(self) -> bool:
        return self._file is not None

    def __enter__(self) -> Self:
        try:
            if uris.is_bucket(self._slide.path) and self._slide.path.lower().endswith(TIFF_EXTENSIONS):
                self._fetch_directories()
            if self.levels:
                # OpenSlide may try its decoder on each level's first tile as it opens, and hashes the smallest level.
                smallest = min(self.levels, key=lambda level: level.width)
                self.fetch(chain((next(level.spans()) for level in self.levels), smallest.spans()))
            else:
                self.fetch_all()
        except BaseException:
            self._held.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def fetch(self, spans: Iterable[tuple[int, int]]) -> None:
        """Makes sure that the copy holds these spans of bytes. `cdnet.slides.spans` finds those under a region."""
        try:
            if self._file:
                with _noticing_changes():
                    self._file.fetch(spans)
        except OverBudget:
            self.fetch_all()

    def fetch_all(self) -> None:
        self._held.close()  # This frees the room of the partial copy, which the whole one may be waiting for.
        self._file = None
        path = self._held.enter_context(self._cache.whole(self._slide))
        if not (path and is_unchanged(self._slide)):
            raise TaskFailed(CHANGED)
        self.path = path

    def _fetch_directories(self) -> None:
        with _noticing_changes(), suppress(OverBudget):
            info = planned_object(self._slide, self._slide.path)
            if not info.is_gzipped:
                folder = self._held.enter_context(self._cache.room(int(min(self._budget, info.size))))
                self._file = self._held.enter_context(PartialFile(info, folder / uris.name(info.uri), self._budget))
                self.path = self._file.name
                self.levels = _levels(self._file)


@contextmanager
def _noticing_changes() -> Iterator[None]:
    try:
        yield
    except ObjectGone:
        raise TaskFailed(CHANGED) from None


def index_remote(slide: PlannedSlide, job: IndexJob, index: Indexer, cache: SlideCache) -> TileIndex:
    """Returns the tile index that the same bytes give on disk, and fetches the whole slide only if it has to.

    The decoder is told which levels the copy holds. If it needs a larger one, it asks for that instead of reading it.
    """
    try:
        with SlideCopy(slide, cache) as copy:
            held_width = min((level.width for level in copy.levels), default=0)
            while copy.is_partial:
                found = index(replace(job, path=copy.path, held_width=held_width))
                if found.wanted_width and found.wanted_width > held_width:
                    held_width = found.wanted_width
                    copy.fetch(chain.from_iterable(one.spans() for one in copy.levels if one.width <= held_width))
                elif found.width and not found.wanted_width:
                    return found
                else:
                    copy.fetch_all()  # Only the whole file can show why it does not open.
            found = index(replace(job, path=copy.path))
            return replace(found, reason=found.reason and with_slide_uri(found.reason, copy.path, slide))
    except TaskFailed as failure:
        return TileIndex("failed", str(failure))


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
