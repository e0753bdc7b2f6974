"""Where the stored tiles of a TIFF slide lie in its file."""

import logging
from dataclasses import dataclass

import numpy as np
import tifffile

JPEG, JPEG2000_YCBCR, JPEG2000_RGB = 7, 33003, 33005


@dataclass(frozen=True)
class StoredTiles:
    """One level's grid of compressed tiles."""

    width: int
    height: int
    """Of the level, in its own pixels."""
    tile_width: int
    tile_height: int
    offsets: np.ndarray
    lengths: np.ndarray
    """(rows, columns), in bytes."""
    compression: int
    is_rgb8: bool
    """Three interleaved 8-bit samples, with no alpha."""
    is_ycbcr: bool
    jpeg_tables: bytes | None
    directory_offset: int
    description: str

    def touched(self, x: int, y: int, width: int, height: int) -> tuple[slice, slice]:
        """Rows and columns of the stored tiles under a box of the level's pixels."""
        rows, columns = self.lengths.shape
        return (
            slice(y // self.tile_height, min(rows, -(-(y + height) // self.tile_height))),
            slice(x // self.tile_width, min(columns, -(-(x + width) // self.tile_width))),
        )

    def samples(self) -> list[tuple[int, int]]:
        """Row and column of a few stored tiles to try a decoder on, the quickest to decode first."""
        some = np.flatnonzero(self.lengths) if self.lengths.any() else np.zeros(1, int)
        some = some[:: 1 + len(some) // 1024]
        order = some[np.argsort(self.lengths.ravel()[some])]
        picks = dict.fromkeys(order[int(share * len(order))] for share in (0.3, 0.6, 0.9, 0.99))
        return [divmod(int(pick), self.lengths.shape[1]) for pick in picks]


def stored_levels(path: str) -> list[StoredTiles]:
    """The tiled pages of a TIFF, largest first. Empty if they cannot be parsed, which leaves the file to OpenSlide."""
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)
    try:
        with tifffile.TiffFile(path) as tiff:
            pages = (page.aspage() for page in tiff.pages)
            levels = [_stored(page) for page in pages if page.is_tiled and (page.index == 0 or _is_level(page))]
    except Exception:
        return []
    return sorted(levels, key=lambda level: -level.width)


def _is_level(page: tifffile.TiffPage) -> bool:
    return page.is_reduced or page.parent.is_svs


def _stored(page: tifffile.TiffPage) -> StoredTiles:
    grid = -(-page.imagelength // page.tilelength), -(-page.imagewidth // page.tilewidth)
    return StoredTiles(
        width=page.imagewidth,
        height=page.imagelength,
        tile_width=page.tilewidth,
        tile_height=page.tilelength,
        offsets=np.fromiter(page.dataoffsets, np.int64).reshape(grid),
        lengths=np.fromiter(page.databytecounts, np.int64).reshape(grid),
        compression=int(page.compression),
        is_rgb8=page.samplesperpixel == 3 and page.dtype == np.uint8 and page.photometric in (2, 6),
        is_ycbcr=page.photometric == 6,
        jpeg_tables=page.jpegtables,
        directory_offset=page.offset,
        description=page.description,
    )
