"""The interface of every reader: one level of one slide, shrunk by a power of two."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from itertools import pairwise, product

import cv2
import numpy as np

from cdnet.slides.readers.shared_cache import SharedTileCache
from cdnet.slides.slide import Box, Level, Slide
from cdnet.slides.sources.base import WHITE, Damaged
from cdnet.slides.tiff import ceil_div

_PIECE_PX = 2048
"""The side of the largest square that a `FullSizeReader` decodes at once, in pixels of the level."""


class Unsupported(Exception):
    """This reader cannot read this level, though another may."""


class NotApplicable(Unsupported):
    """An optional reader is not installed or not meant for this level, so using another is not a fallback."""


class Reader(ABC):
    """Reads one level, shrunk by the factor `reduction`. Several threads may use a reader at once."""

    name: str
    shift = 0.0
    """How far, in the reader's pixels, each sample lies before the centre of the block that it stands for."""

    def __init__(self, slide: Slide, level: Level, reduction: int) -> None:
        self.slide = slide
        self.level = level
        self.reduction = reduction

    @property
    def step(self) -> float:
        """The width of one of the reader's pixels, in level-0 pixels."""
        return self.level.downsample * self.reduction

    def read(self, box: Box, out: np.ndarray | None = None) -> np.ndarray:
        """Returns the RGB pixels of a box, which is given in the reader's pixels. Outside the slide they are white."""
        if out is None:
            out = np.empty((box.height, box.width, 3), np.uint8)
        inside = self._inside(box)
        if inside != box:
            out.fill(WHITE)
        if inside:
            self._fill(inside, out[inside.within(box)])
        return out

    def expect(self, boxes: Iterable[Box], shared: SharedTileCache | None = None) -> None:  # noqa: B027
        """Hints that these boxes will be read next. Processes that read neighbouring boxes use the cache `shared`."""

    def cuts(self, box: Box) -> range:
        """Returns the rows at which a box can be split among threads, with nothing decoded twice."""
        return range(0)

    def _inside(self, box: Box) -> Box | None:
        width, height = ceil_div(self.level.width, self.reduction), ceil_div(self.level.height, self.reduction)
        return box.overlap(Box(0, 0, width, height))

    @abstractmethod
    def _fill(self, box: Box, out: np.ndarray) -> None:
        """Writes the pixels of a box that lies inside the level."""


class FullSizeReader(Reader):
    """A reader whose library decodes every pixel of the level, which is then shrunk by block means."""

    def _fill(self, box: Box, out: np.ndarray) -> None:
        full = box.times(self.reduction)
        stored = self.level.stored
        if stored:
            for row, column in product(*stored.touched(*full)):
                # The libraries would paint such a tile blank, or from another level, without an error.
                if not stored.lengths.item(row, column) and not self.slide.is_unscanned(self.level, row, column):
                    raise Damaged("a stored tile has no bytes")
        side = max(1, _PIECE_PX // self.reduction)
        for (top, bottom), (left, right) in product(_spans(box.y, box.height, side), _spans(box.x, box.width, side)):
            piece = Box(left, top, right - left, bottom - top)
            out[piece.within(box)] = block_means(self._decode(piece.times(self.reduction)), self.reduction)

    @abstractmethod
    def _decode(self, box: Box) -> np.ndarray:
        """Returns the RGB pixels of a box, which is given in the level's pixels."""


def _spans(start: int, length: int, side: int) -> list[tuple[int, int]]:
    """Cuts a span that is longer than `side` at the multiples of `side`, where stored tiles tend to end."""
    cuts = range(start - start % side + side, start + length, side) if length > side else ()
    return list(pairwise([start, *cuts, start + length]))


def block_means(pixels: np.ndarray, factor: int) -> np.ndarray:
    if factor == 1:
        return pixels
    return cv2.resize(pixels, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA)


def same_picture(ours: np.ndarray, reference: np.ndarray) -> bool:
    """Returns whether two decodes differ only as rounding and filters explain, and not in colour, place or content."""
    if ours.shape != reference.shape:
        return False
    difference = ours.astype(np.float32) - reference
    height, width = difference.shape[:2]
    blocks = cv2.resize(difference, (ceil_div(width, 8), ceil_div(height, 8)), interpolation=cv2.INTER_AREA)
    colour_cast = np.abs(blocks.mean((0, 1))).max()
    errors = np.abs(blocks)
    return bool(colour_cast < 2 and errors.mean() < 3 and errors.max() < 48)
