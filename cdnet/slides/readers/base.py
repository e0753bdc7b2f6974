"""The interface of every reader: one level of one slide, shrunk by a power of two."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

import cv2
import numpy as np

from cdnet.slides.readers.exchange import Exchange
from cdnet.slides.slide import Box, Level, Slide

WHITE = 255


class Damaged(Exception):
    """A stored tile under the requested box cannot be decoded. The rest of the slide may be sound."""


class Unsupported(Exception):
    """This reader cannot serve this level. Another may."""


class Reader(ABC):
    """Safe to use from several threads."""

    name: str
    shift = 0.0
    """How far, in the reader's pixels, each sample lies before the centre of the block that it stands for."""

    def __init__(self, slide: Slide, level: Level, reduction: int) -> None:
        self.slide, self.level, self.reduction = slide, level, reduction

    @property
    def step(self) -> float:
        """Level-0 pixels to one of the reader's."""
        return self.level.downsample * self.reduction

    def read(self, box: Box, out: np.ndarray | None = None) -> np.ndarray:
        """RGB pixels of a box, both in the reader's own pixels. What lies outside the slide is white."""
        if out is None:
            out = np.empty((box.height, box.width, 3), np.uint8)
        if (inside := self._inside(box)) != box:
            out.fill(WHITE)
        if inside:
            self._fill(inside, out[inside.y - box.y :, inside.x - box.x :][: inside.height, : inside.width])
        return out

    def expect(self, boxes: Iterable[Box], exchange: Exchange | None = None) -> None:  # noqa: B027
        """A hint that these are the boxes to come, and that other processes read the rest and meet at `exchange`."""

    def cuts(self, box: Box) -> range:
        """The rows of a box at which it can be split for several threads, with nothing decoded twice."""
        return range(0)

    def _inside(self, box: Box) -> Box | None:
        left, top = max(box.x, 0), max(box.y, 0)
        right = min(box.x + box.width, -(-self.level.width // self.reduction))
        bottom = min(box.y + box.height, -(-self.level.height // self.reduction))
        return Box(left, top, right - left, bottom - top) if right > left and bottom > top else None

    @abstractmethod
    def _fill(self, box: Box, out: np.ndarray) -> None:
        """Write the pixels of a box that lies inside the level."""


class FullSizeReader(Reader):
    """A reader whose library decodes every pixel of the level, which is then shrunk by block means."""

    def _fill(self, box: Box, out: np.ndarray) -> None:
        full = box.times(self.reduction)
        stored = self.level.stored
        # The libraries paint such a tile blank, or from another level, without an error.
        if stored:
            rows, columns = stored.touched(*full)
            missing = np.argwhere(stored.lengths[rows, columns] == 0) + np.array([rows.start, columns.start])
            if not all(self.slide.is_unscanned(self.level, *at) for at in missing.tolist()):
                raise Damaged("a stored tile has no bytes")
        out[:] = block_means(self._decode(full), self.reduction)

    @abstractmethod
    def _decode(self, box: Box) -> np.ndarray:
        """RGB pixels of a box of the level."""


def block_means(pixels: np.ndarray, factor: int) -> np.ndarray:
    return (
        pixels if factor == 1 else cv2.resize(pixels, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA)
    )


def same_picture(ours: np.ndarray, plain: np.ndarray) -> bool:
    """Whether two decodes differ by no more than rounding and filters explain: not in colour, place or content."""
    if ours.shape != plain.shape:
        return False
    difference = ours.astype(np.float32) - plain
    height, width = difference.shape[:2]
    blocks = cv2.resize(difference, (-(-width // 8), -(-height // 8)), interpolation=cv2.INTER_AREA)
    return bool(np.abs(blocks.mean((0, 1))).max() < 2 and np.abs(blocks).mean() < 3 and np.abs(blocks).max() < 48)
