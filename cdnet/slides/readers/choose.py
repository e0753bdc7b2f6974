"""Picks the level, the reduction and the reader for a slide."""

import math
from contextlib import suppress

import numpy as np

from cdnet import compute
from cdnet.errors import Refusal
from cdnet.slides.readers.base import Damaged, NotApplicable, Reader, Unsupported, same_picture
from cdnet.slides.readers.cucim import CucimReader
from cdnet.slides.readers.jpeg import Jpeg
from cdnet.slides.readers.reduced import COMPRESSIONS, ReducedReader
from cdnet.slides.readers.reference import SourceReader
from cdnet.slides.resample import resample
from cdnet.slides.slide import Box, Level, Slide

_ENLARGE = 1.12
"""A picture this much too coarse is enlarged, so that every 40× scan (0.22 to 0.28 µm) is decoded at half size."""


def best_level(slide: Slide, step: float) -> Level:
    """Returns the coarsest level that can give pixels as fine as `step` level-0 pixels."""
    fine_enough = [level for level in slide.levels if level.index == 0 or level.downsample <= step * _ENLARGE]
    return fine_enough[-1]


def open_reader(slide: Slide, level: Level, step: float, choice: str = "auto") -> Reader:
    """Returns the fastest reader of a level that agrees with the source, with pixels as near to `step` as it can give.

    `choice` is the setting `reading.reader`.
    """
    reduction = 1 << max(0, math.floor(math.log2(step * _ENLARGE / level.downsample)))
    if choice != "openslide":
        # If `ReducedReader` declines a JPEG or JPEG 2000 level, the level is odd or damaged, and would crash cuCIM.
        is_reducible = level.stored and level.stored.is_rgb8 and level.stored.compression in COMPRESSIONS
        kind = ReducedReader if is_reducible and choice != "cucim" else CucimReader
        try:
            reader = kind(slide, level, reduction)
            # Below half size, a wavelet and a block mean differ too much to compare.
            _compare_with_source(reader if reduction <= 2 else kind(slide, level, 2))
            return reader
        except Unsupported as error:
            if choice == "cucim" and level.index == 0:
                raise Refusal(f"reader 'cucim' cannot read this slide: {error}. Set reading.reader=auto.") from error
            if not isinstance(error, NotApplicable):
                library = "OpenSlide" if slide.source.name == "openslide" else slide.source.name
                compute.fall_back(f"{library} reads some slides in place of a faster reader: {error}.")
    return SourceReader(slide, level, reduction)


def _compare_with_source(reader: Reader) -> None:
    """Raises `Unsupported` unless one stored tile matches, because decoders can give wrong colours with no error."""
    stored = reader.level.stored
    assert stored
    if reader.slide.source.name != "openslide":
        _require_whole_edge_tiles(reader)
    elif isinstance(reader, ReducedReader) and isinstance(reader.codec, Jpeg) and reader.slide.vendor == "aperio":
        # OpenSlide runs the same library on the same bytes, so it is enough to check the tiles' headers.
        tiles = (reader.slide.stored_bytes(stored, *cell) for cell in stored.samples())
        if all(map(reader.codec.has_right_colours, tiles)):
            return
    reduction = reader.reduction
    reference = SourceReader(reader.slide, reader.level, reduction)
    for row, column in stored.samples():
        x, y = column * stored.tile_width, row * stored.tile_height
        full_side = min(stored.tile_width, stored.tile_height, stored.width - x, stored.height - y)
        side = max(1, full_side // reduction)
        box = Box(x // reduction, y // reduction, side, side)
        with suppress(Damaged):
            ours = resample(reader.read(box), (reader.shift, reader.shift), 1, np.empty((side, side, 3), np.uint8))
            if same_picture(ours, reference.read(box)):
                return
    raise Unsupported("its pixels differ from the reference's")


def _require_whole_edge_tiles(reader: Reader) -> None:
    """Raises `Unsupported` if only the source can read the last stored tile. Some writers crop those at the edge."""
    level = reader.level
    x, y = level.width - 1, level.height - 1
    try:
        reader.read(Box(x // reader.reduction, y // reader.reduction, 1, 1))
    except Damaged as error:
        with suppress(Damaged):
            reader.slide.source.read(level, Box(x, y, 1, 1))
            raise Unsupported("the stored tiles at the edge are cropped") from error
