"""The pixels of a slide, at any zoom."""

import math
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache, partial

import cv2
import numpy as np

from cdnet.config.settings import Settings
from cdnet.errors import Refusal
from cdnet.graph.plan import PlannedSlide
from cdnet.parallel import thread_pool, usable_cores
from cdnet.slide_io.ranged import SlideCopy
from cdnet.slide_io.slide_cache import SlideCache
from cdnet.slides.overview import Overview
from cdnet.slides.readers.base import Damaged
from cdnet.slides.readers.choose import best_level
from cdnet.slides.slide import Box, Slide
from cdnet.slides.sources.base import WHITE
from cdnet.slides.spans import spans_under
from cdnet.slides.tiles import TileReader
from cdnet.slides.workers import TaskFailed
from cdnet.viewer.once import once
from cdnet.viewer.squares import SQUARE_PX, Square

_MOST_PIXELS_DECODED = 4096**2
"""A square that needs more of the slide than this is drawn from the overview. Only a pyramid with gaps has any."""
_OVERVIEW_PX = 2048
_OPEN_READERS = 3
_DAMAGE_GREY = 200


class SlidePicture:
    """Reads with the pipeline's own readers. From a bucket it fetches only the parts that are looked at, if it can."""

    def __init__(self, planned: PlannedSlide, settings: Settings, apply_icc: bool) -> None:
        resources = ExitStack()
        weakref.finalize(self, resources.close)  # A request may still be reading when the catalogue drops the slide.
        cache = resources.enter_context(SlideCache(settings.storage))
        with _refusing_changes():
            self._copy = resources.enter_context(SlideCopy(planned, cache, max_fraction=math.inf))
        self.slide = resources.enter_context(Slide(self._copy.path, lazy=True))
        self.has_failed = False
        """Whether a request to the bucket failed. The slide must then be opened again."""
        self._reader_name = settings.reading.reader
        open_reader = partial(TileReader, self.slide, choice=self._reader_name, apply_icc=apply_icc)
        self._reader_for = lru_cache(_OPEN_READERS)(open_reader)

    def draw(self, square: Square) -> np.ndarray:
        _, _, width, height = self.slide.bounds
        downsample = best_level(self.slide, square.step).downsample
        if min(square.side, width) * min(square.side, height) / downsample**2 > _MOST_PIXELS_DECODED:
            return square.sample(self._overview, self.slide.bounds, self._overview_step, outside=WHITE)
        return self.read(square.x, square.y, square.side, SQUARE_PX)

    def read(self, x: int, y: int, side: int, px: int) -> np.ndarray:
        """Returns a level-0 square as RGB, `px` wide. A damaged square is grey, and says so."""
        self._fetch(Box(x, y, side, side), side / px)
        pixels = np.empty((px, px, 3), np.uint8)
        with suppress(Damaged):
            self._reader_for(side, px=px).read(x, y, pixels)
            return pixels
        pixels.fill(_DAMAGE_GREY)
        return cv2.putText(pixels, "damaged", (px // 8, px // 2), cv2.FONT_HERSHEY_SIMPLEX, px / 256, (0, 0, 0))

    def _fetch(self, box: Box, step: float) -> None:
        if not self._copy.is_partial:
            return
        try:
            with _refusing_changes():
                self._copy.fetch(spans_under(self.slide, step, [box]))
        except Exception:
            self.has_failed = True
            raise

    @property
    def _overview_step(self) -> float:
        return max(self.slide.bounds[2:]) / _OVERVIEW_PX

    @once
    def _overview(self) -> np.ndarray:
        self._fetch(self.slide.bounds, self._overview_step)
        with thread_pool(usable_cores()) as pool:
            return Overview(self.slide, self._overview_step, self._reader_name, pool).pixels


@contextmanager
def _refusing_changes() -> Iterator[None]:
    try:
        yield
    except TaskFailed as failure:
        raise Refusal(f"The slide cannot be shown: {failure}.") from None
