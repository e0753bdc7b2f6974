"""The CPU's part of GPU decoding. It runs in a worker process, and checks all data before the GPU sees it."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, product
from typing import Literal

import numpy as np

from cdnet import compute
from cdnet.slides import tiff
from cdnet.slides.jobs import TileSource
from cdnet.slides.readers.base import Damaged
from cdnet.slides.readers.codestream import ZERO_RUN, Codestream, Irregular, MainHeader, join
from cdnet.slides.readers.jpeg2000 import Jpeg2000
from cdnet.slides.readers.reduced import ReducedReader
from cdnet.slides.resample import window
from cdnet.slides.slide import Box
from cdnet.slides.tiles import TileReader, current_reader

Method = Literal["joined-reduced", "joined", "nvtiff"]
"""nvJPEG2000 on joined codestreams, at reduced or at full size, or nvTIFF on the file."""

_JOINED_TILES = 128
_LARGEST_TILE_PX = 2400
"""A chunk of tiles that are larger on their level would take more GPU memory than a decoder stream may have."""
_START_OF_SCAN = b"\xff\xda"
_LONGEST_JPEG_HEADER = 4096
_JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")


@dataclass(frozen=True)
class JoinedTiles:
    """Stored JPEG 2000 tiles as a few tall codestreams."""

    codestreams: list[tuple[bytes, int]]
    """Each codestream, with the number of stored tiles in it."""
    tile_size: tuple[int, int]
    subsampling: tuple[int, int]
    grids: list[np.ndarray]
    """For each box, the (rows, columns) numbers of its stored tiles, counted through all the codestreams."""


@dataclass(frozen=True)
class DecodePlan:
    """How to make a chunk's tiles: decode `boxes`, take block means by `pooling`, and resample."""

    path: str
    px: int
    """The side of a finished tile."""
    directory_offset: int
    boxes: list[Box]
    """The box under each tile, in decoded pixels."""
    pooling: int
    starts: list[tuple[float, float]]
    ratio: float
    is_ycbcr: bool = False
    joined: JoinedTiles | None = None


@dataclass(frozen=True)
class TrialTile:
    """One tile as OpenSlide reads it, and a plan to read it by each method that may suit the slide, best first."""

    expected: np.ndarray
    plans: dict[Method, DecodePlan]


@dataclass(frozen=True)
class Encoding:
    """All that a GPU decoder learns of a slide beyond its pixels. One trial serves every slide that has the same."""

    vendor: str
    compression: int
    is_ycbcr: bool
    tile_size: tuple[int, int]
    reduction: int
    jpeg_tables: bytes
    tile_header: MainHeader | bytes


def encoding_of(source: TileSource) -> Encoding | None:
    """Returns a slide's encoding, or None if no GPU decoder reads the slide."""
    tiles = current_reader(source)
    reader = tiles.reader
    if tiles.to_srgb:
        return None
    if not isinstance(reader, ReducedReader) or source.size / reader.level.downsample > _LARGEST_TILE_PX:
        return None
    stored = reader.stored
    header: MainHeader | bytes
    if isinstance(reader.codec, Jpeg2000):
        header = reader.codec.sample_header
    else:
        sample = reader.slide.stored_bytes(stored, *stored.samples()[0])
        header = sample[:_LONGEST_JPEG_HEADER].partition(_START_OF_SCAN)[0]
    return Encoding(
        vendor=reader.slide.vendor,
        compression=stored.compression,
        is_ycbcr=stored.is_ycbcr,
        tile_size=(stored.tile_width, stored.tile_height),
        reduction=reader.reduction,
        jpeg_tables=stored.jpeg_tables,
        tile_header=header,
    )


def plan_trial(source: TileSource, xy: np.ndarray, methods: Sequence[Method]) -> TrialTile | None:
    """Plans a trial on the first of these tiles that a GPU could decode."""
    for corner in xy:
        plans = {}
        for method in methods:
            with suppress(Damaged, Irregular):
                plan = _plan(source, corner[None], method)
                if plan:
                    plans[method] = plan
        if plans:
            slide = current_reader(source).reader.slide
            expected = np.empty((source.px, source.px, 3), np.uint8)
            reference = TileReader(slide, source.size, "openslide", source.px, source.levels)
            with suppress(Damaged):
                reference.read(int(corner[0]), int(corner[1]), expected)
                return TrialTile(expected, plans)
    return None


def plan_chunk(source: TileSource, xy: np.ndarray, method: Method) -> DecodePlan | None:
    """Returns None for a chunk that hangs over the edge, may be damaged or does not suit the method."""
    try:
        return _plan(source, xy, method)
    except (Damaged, Irregular):
        compute.fall_back("The CPU reads some tiles, because their data is missing, damaged or laid out unusually.")
        return None


def _plan(source: TileSource, xy: np.ndarray, method: Method) -> DecodePlan | None:
    """Returns None at the slide's edge. Raises `Damaged`, or `Irregular` if the method does not suit the data."""
    tiles = current_reader(source)
    reader = tiles.reader
    assert isinstance(reader, ReducedReader)
    stored = reader.stored
    # The decoder shrinks by `reduction`, and block means do the rest.
    reduction = reader.reduction if method == "joined-reduced" else 1
    pooling = reader.reduction // reduction
    shift = reader.shift if reduction > 1 else 0
    boxes, starts = zip(*(window(x, y, source.size, reader.step, shift) for x, y in xy.tolist()), strict=True)
    full_boxes = [box.times(reader.reduction) for box in boxes]
    if not all(box.is_inside(stored.width, stored.height) for box in full_boxes):
        return None

    spans = [stored.touched(*box) for box in full_boxes]
    cells = sorted(set(chain.from_iterable(product(rows, columns) for rows, columns in spans)))
    data = [reader.slide.stored_bytes(stored, row, column) for row, column in cells]
    # A GPU decoder writes what the tile's header declares, so that must be exactly what is allocated for it.
    if not all(map(reader.codec.is_as_declared, data)):
        raise Damaged("a stored tile has the wrong size")
    joined = None
    if stored.compression == tiff.JPEG:
        if not all(map(_is_whole_jpeg, data)):
            raise Damaged("a stored tile is corrupt")
    else:
        streams = [Codestream.parse(one).reduced(reduction.bit_length() - 1) for one in data]
        if method != "nvtiff":
            tile_size = stored.tile_width // reduction, stored.tile_height // reduction
            joined = _join(streams, tile_size, _grids(cells, spans))
    return DecodePlan(
        path=source.path,
        px=source.px,
        directory_offset=stored.directory_offset,
        boxes=[box.times(pooling) for box in boxes],
        pooling=pooling,
        starts=list(starts),
        ratio=tiles.ratio,
        is_ycbcr=joined is not None and stored.compression == tiff.JPEG2000_YCBCR,
        joined=joined,
    )


def _grids(cells: list[tuple[int, int]], spans: list[tuple[range, range]]) -> list[np.ndarray]:
    """Returns, for the rows and columns of each span, the position of each of its stored tiles in `cells`."""
    positions = {cell: position for position, cell in enumerate(cells)}
    grids = []
    for rows, columns in spans:
        flat = [positions[cell] for cell in product(rows, columns)]
        grids.append(np.reshape(flat, (len(rows), -1)))
    return grids


def _join(streams: list[Codestream], tile_size: tuple[int, int], grids: list[np.ndarray]) -> JoinedTiles:
    if not streams[0].is_ordinary_8_bit or len({one.siz for one in streams}) > 1:
        raise Irregular
    groups = [streams[start : start + _JOINED_TILES] for start in range(0, len(streams), _JOINED_TILES)]
    codestreams = [(join(group), len(group)) for group in groups]
    return JoinedTiles(codestreams, tile_size, streams[0].subsampling, grids)


def _is_whole_jpeg(data: bytes) -> bool:
    """Returns whether the first marker inside the scan is its end, since nvJPEG does not report corrupt data."""
    if ZERO_RUN in data:
        return False
    scan = data.find(_START_OF_SCAN)
    marker = _JPEG_MARKER.search(data, scan + 2)
    return data.startswith(b"\xff\xd8") and scan > 0 and marker is not None and marker.group() == b"\xff\xd9"
