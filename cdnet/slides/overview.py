"""Reads a small picture of a slide's whole scanned area, in bounded memory."""

import math
from concurrent.futures import Executor
from contextlib import suppress
from itertools import chain, product

import cv2
import numpy as np

from cdnet import compute
from cdnet.errors import Refusal
from cdnet.slides.readers.base import WHITE, Damaged, Reader
from cdnet.slides.readers.choose import best_level, open_reader
from cdnet.slides.slide import Box, Level, Slide

_PIECE_PX = 2048
"""The side of the square that is decoded at once, in pixels of the level."""
_MOST_DECODES = 4096
"""A level with more stored tiles than this is sampled."""
_WIDEST_BLOCK_PX = 48
"""Samples are never further apart than this many pixels of the overview, whatever that costs."""


class LevelNotHeld(Exception):
    """The file is a partial copy, and lacks the level whose width is this exception's argument."""


class Overview:
    """A picture of `slide.bounds`, in `pixels`. Each of its pixels is `step` level-0 pixels wide."""

    def __init__(self, slide: Slide, step: float, choice: str, pool: Executor, held_width: int | None = None) -> None:
        self._slide = slide
        self._step = step
        self._choice = choice
        self._held_width = held_width
        self._readers: dict[Level, Reader] = {}
        self._losses: list[int] = []
        self.notes: list[str] = []

        width = max(1, int(slide.bounds.width / step + 1e-6))
        height = max(1, int(slide.bounds.height / step + 1e-6))
        level = best_level(slide, step)
        reader = self._reader(level)
        if level.stored and level.stored.lengths.size > _MOST_DECODES:
            self.pixels = _shrink(self._sampled(reader, pool), width, height)
            self.notes.append("no small pyramid level, so tissue was found from a sample of the stored tiles")
        else:
            self.pixels = np.full((height, width, 3), WHITE, np.uint8)
            side = max(1, int(_PIECE_PX * level.downsample / step))
            corners = product(range(0, height, side), range(0, width, side))  # A row of boxes shares its strips.
            boxes = [Box(x, y, min(side, width - x), min(side, height - y)) for y, x in corners]
            list(pool.map(lambda box: self._paint(box, level), boxes))
        self.is_damaged = bool(self._losses)
        if self.is_damaged:
            self.notes.append("some stored tiles are damaged")

    def _reader(self, level: Level) -> Reader:
        """Returns a level's reader, unless the file is a partial copy that lacks the level."""
        if level not in self._readers:
            stored = level.stored
            if self._held_width is not None and not (stored and stored.width <= self._held_width):
                raise LevelNotHeld(stored.width if stored else self._slide.width)
            self._readers[level] = open_reader(self._slide, level, self._step, self._choice)
            compute.note("decoders", self._readers[level].name)
        return self._readers[level]

    def _paint(self, box: Box, level: Level) -> None:
        """Fills a box of the overview. Around damage it tries smaller boxes and then finer levels."""
        reader = self._reader(level)
        bounds = self._slide.bounds
        left, right = (round((bounds.x + x * self._step) / reader.step) for x in (box.x, box.x + box.width))
        top, bottom = (round((bounds.y + y * self._step) / reader.step) for y in (box.y, box.y + box.height))
        with suppress(Damaged):
            piece = reader.read(Box(left, top, max(1, right - left), max(1, bottom - top)))
            self.pixels[box.y : box.y + box.height, box.x : box.x + box.width] = _shrink(piece, box.width, box.height)
            return
        levels = self._slide.levels
        if max(box.width, box.height) > max(1, 256 * level.downsample / self._step):
            for half in _halves(box):
                self._paint(half, level)
        elif level is not levels[0]:
            self._paint(box, levels[levels.index(level) - 1])
        else:
            self._record_loss(box.width * box.height, self.pixels.size // 3)

    def _sampled(self, reader: Reader, pool: Executor) -> np.ndarray:
        """Returns a picture of the level, for which only two stored tiles in each block of them are decoded."""
        stored = reader.level.stored
        assert stored
        width = stored.tile_width // reader.reduction
        height = stored.tile_height // reader.reduction
        if not (width and height):
            raise Refusal(
                f"unreadable: it has no small pyramid level, and its stored tiles of {stored.tile_width} by "
                f"{stored.tile_height} px are too small to sample. Convert it to a pyramidal TIFF."
            )
        cell_px = math.ceil(width * reader.step / self._step)
        affordable_block = math.ceil(math.sqrt(2 * stored.lengths.size / _MOST_DECODES))
        block = min(affordable_block, max(1, _WIDEST_BLOCK_PX // cell_px))
        representatives = _representatives(stored.lengths, block)
        chosen, which = np.unique(representatives, return_inverse=True)

        def decode(number: int) -> np.ndarray:
            row, column = divmod(number, stored.lengths.shape[1])
            try:
                return _shrink(reader.read(Box(column * width, row * height, width, height)), cell_px, cell_px)
            except Damaged:
                self._record_loss(1, len(chosen))
                return np.full((cell_px, cell_px, 3), WHITE, np.uint8)

        groups = pool.map(lambda numbers: list(map(decode, numbers.tolist())), np.array_split(chosen, 64))
        decoded = np.stack(list(chain.from_iterable(groups)))
        cells = decoded[which.reshape(representatives.shape)]
        mosaic = cells.swapaxes(1, 2).reshape(len(cells) * cell_px, -1, 3)
        # The last stored tiles hang over the edge of the slide.
        rows = round(self._slide.height * (cell_px / (height * reader.step)))
        columns = round(self._slide.width * (cell_px / (width * reader.step)))
        return mosaic[: max(1, rows), : max(1, columns)]

    def _record_loss(self, amount: int, total: int) -> None:
        self._losses.append(amount)
        if sum(self._losses) > total / 2:
            raise Refusal("unreadable: most of its stored tiles are damaged.")


def _representatives(lengths: np.ndarray, block: int) -> np.ndarray:
    """Returns, for each stored tile, the flat index of the tile that is decoded in its place.

    That is the shortest or the longest tile of its block, whichever is nearer in length. Glass compresses far better
    than tissue, so the lengths trace the outline of the tissue, and a small fragment is not missed.
    """
    rows, columns = lengths.shape
    indices = np.arange(lengths.size).reshape(rows, columns)
    indices = np.pad(indices, ((0, -rows % block), (0, -columns % block)), "edge")
    members = indices.reshape(len(indices) // block, block, -1, block).swapaxes(1, 2).reshape(-1, block * block)
    member_lengths = lengths.ravel()[members]
    present = member_lengths > 0
    # The ramp settles ties by position. In an uncompressed file, all the lengths are equal.
    size = np.log1p(member_lengths) + np.linspace(0, 1e-6, block * block)
    shortest = np.where(present, size, np.inf).argmin(1, keepdims=True)
    longest = size.argmax(1, keepdims=True)
    midpoint = (np.take_along_axis(size, shortest, 1) + np.take_along_axis(size, longest, 1)) / 2
    picks = np.take_along_axis(members, np.where(size > midpoint, longest, shortest), 1)
    representatives = np.empty(lengths.size, np.int64)
    representatives[members] = np.where(present, picks, lengths.argmin())
    return representatives.reshape(rows, columns)


def _halves(box: Box) -> tuple[Box, Box]:
    if box.width >= box.height:
        half = box.width // 2
        return box._replace(width=half), box._replace(x=box.x + half, width=box.width - half)
    half = box.height // 2
    return box._replace(height=half), box._replace(y=box.y + half, height=box.height - half)


def _shrink(pixels: np.ndarray, width: int, height: int) -> np.ndarray:
    return cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)
