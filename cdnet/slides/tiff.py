"""Where the stored tiles of a TIFF slide lie in its file."""

import errno
import os
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from cdnet.errors import Refusal
from cdnet.slides.directories import Directory, Malformed, PastTheEnd, Tag, directories

JPEG, JPEG2000_YCBCR, JPEG2000_RGB = 7, 33003, 33005
_OPENSLIDE_COMPRESSIONS = (1, 5, JPEG, 8, 32773, 32946)
"""None, LZW, JPEG, deflate, PackBits and deflate's older number."""
_JP2_SIGNATURE = b"\0\0\0\x0cjP  "
_RGB, _YCBCR = 2, 6
_UNSIGNED = _INTERLEAVED = 1
_REDUCED, _MASK = 1, 4
"""Two bits of a page's subfile type."""


@dataclass(frozen=True)
class StoredTiles:
    """One level's grid of compressed tiles."""

    width: int
    height: int
    """The size of the level, in its own pixels."""
    tile_width: int
    tile_height: int
    offsets: np.ndarray
    lengths: np.ndarray
    """Where each stored tile lies in the file, in bytes. Both arrays have shape (rows, columns)."""
    compression: int
    is_rgb8: bool
    """Whether a pixel has three interleaved 8-bit samples, and no alpha."""
    is_ycbcr: bool
    jpeg_tables: bytes
    directory_offset: int
    description: str

    @property
    def has_many_gaps(self) -> bool:
        """Whether so many stored tiles have no bytes that the writer must have left them out on purpose."""
        return bool(np.mean(self.lengths == 0) > 0.05)

    def read(self, file: IO[bytes], row: int, column: int) -> bytes:
        """Returns one stored tile, still compressed. JPEG 2000 comes as a bare codestream."""
        # A corrupt table may claim gigabytes, but no codec needs twice the raw size.
        length = min(self.lengths.item(row, column), 6 * self.tile_width * self.tile_height + 65536)
        try:
            data = os.pread(file.fileno(), length, self.offsets.item(row, column))
        except OSError as error:
            raise unreadable(error) from error
        return data.partition(b"jp2c")[2] if data.startswith(_JP2_SIGNATURE) else data

    def touched(self, x: int, y: int, width: int, height: int) -> tuple[range, range]:
        """Returns the rows and the columns of the stored tiles under a box of the level's pixels."""
        rows, columns = self.lengths.shape
        return (
            range(y // self.tile_height, min(rows, ceil_div(y + height, self.tile_height))),
            range(x // self.tile_width, min(columns, ceil_div(x + width, self.tile_width))),
        )

    def samples(self) -> list[tuple[int, int]]:
        """Returns the row and column of a few stored tiles to test a decoder on, shortest first."""
        present = np.flatnonzero(self.lengths > 0) if self.lengths.any() else np.zeros(1, int)
        present = present[:: 1 + len(present) // 1024]
        by_length = present[np.argsort(self.lengths.ravel()[present])]
        picks = dict.fromkeys(by_length[int(quantile * len(by_length))] for quantile in (0.3, 0.6, 0.9, 0.99))
        return [divmod(int(pick), self.lengths.shape[1]) for pick in picks]


def ceil_div(length: int, unit: int) -> int:
    return -(-length // unit)


def unreadable(error: OSError) -> Refusal:
    """Returns the refusal for a slide that the operating system failed to read."""
    return Refusal(f"unreadable: {error.strerror}.")


def stored_levels(path: str) -> list[StoredTiles]:
    """Returns a TIFF's tiled levels, largest first. In any doubt it returns none, and OpenSlide reads the file."""
    try:
        with Path(path).open("rb") as file:
            return _levels(directories(file))
    except OSError as error:
        # A temporary disk fault must not change the reader, because that would change the pixels.
        if error.errno in (errno.EIO, errno.ESTALE):
            raise unreadable(error) from error
        return []
    except Malformed:
        return []


def full_resolution_pages(path: str) -> list[tuple[int, int]]:
    """Returns the width and height of each tiled page that is marked neither as reduced nor as a mask."""
    try:
        with Path(path).open("rb") as file:
            tiled = [page for page in directories(file) if Tag.TILE_WIDTH in page.fields]
            full = [page for page in tiled if not page.number(Tag.SUBFILE_TYPE) & (_REDUCED | _MASK)]
            return [(page.number(Tag.WIDTH), page.number(Tag.HEIGHT)) for page in full]
    except OSError as error:
        raise unreadable(error) from error
    except Malformed:
        return []


def is_cut_short(path: str) -> bool:
    """Returns whether the file is a TIFF whose directories, tiles or strips lie past its end."""
    try:
        with Path(path).open("rb") as file:
            ends = [0]
            for page in directories(file):
                ends += [field.start + field.length for field in page.fields.values()]
                ends += [page.numbers(tag).max() for tag in {Tag.TILE_OFFSETS, Tag.STRIP_OFFSETS} & page.fields.keys()]
            return max(ends) > file.seek(0, os.SEEK_END)
    except (Malformed, OSError) as error:
        return isinstance(error, PastTheEnd)


def suits_openslide(found: list[Directory]) -> bool:
    """Returns whether a TIFF is Aperio's, or else is plain 8-bit RGB in tiles, with nothing that OpenSlide misses."""
    if not found or Tag.TILE_WIDTH not in found[0].fields:
        return False
    first = found[0]
    description = first.text(Tag.DESCRIPTION).rstrip()
    compression = first.number(Tag.COMPRESSION, 1)
    if description.startswith("Aperio"):
        return compression in (*_OPENSLIDE_COMPRESSIONS, JPEG2000_YCBCR, JPEG2000_RGB)
    has_own_metadata = description.endswith("OME>") or description.startswith("ImageJ=")
    if has_own_metadata or first.text(Tag.SOFTWARE).startswith("PerkinElmer-QPI"):
        return False
    return _is_rgb8(first) and compression in _OPENSLIDE_COMPRESSIONS and Tag.SUB_DIRECTORIES not in first.fields


def _is_rgb8(page: Directory) -> bool:
    tags = Tag.SAMPLES_PER_PIXEL, Tag.BITS_PER_SAMPLE, Tag.SAMPLE_FORMAT, Tag.PLANAR_CONFIGURATION
    samples = [page.number(tag, 1) for tag in tags]
    return samples == [3, 8, _UNSIGNED, _INTERLEAVED] and page.number(Tag.PHOTOMETRIC) in (_RGB, _YCBCR)


def _levels(found: list[Directory]) -> list[StoredTiles]:
    if not found:
        raise Malformed
    first = _stored(found[0])
    is_aperio = first.description.startswith("Aperio")  # Aperio does not mark its smaller levels as reduced.
    tiled = [page for page in found[1:] if Tag.TILE_WIDTH in page.fields]
    others = [_stored(page) for page in tiled if is_aperio or page.number(Tag.SUBFILE_TYPE) & _REDUCED]
    if any(level.width > first.width or level.height > first.height for level in others):
        raise Malformed
    return [first, *sorted(others, key=lambda level: -level.width)]


def _stored(directory: Directory) -> StoredTiles:
    sides = [directory.number(tag) for tag in (Tag.WIDTH, Tag.HEIGHT, Tag.TILE_WIDTH, Tag.TILE_HEIGHT)]
    if not all(sides):
        raise Malformed
    width, height, tile_width, tile_height = sides
    rows = ceil_div(height, tile_height)
    columns = ceil_div(width, tile_width)
    offsets = directory.numbers(Tag.TILE_OFFSETS)
    lengths = directory.numbers(Tag.TILE_LENGTHS)
    if not len(offsets) == len(lengths) == rows * columns:
        raise Malformed
    return StoredTiles(
        width=width,
        height=height,
        tile_width=tile_width,
        tile_height=tile_height,
        offsets=offsets.reshape(rows, columns),
        lengths=lengths.reshape(rows, columns),
        compression=directory.number(Tag.COMPRESSION, 1),
        is_rgb8=_is_rgb8(directory),
        is_ycbcr=directory.number(Tag.PHOTOMETRIC) == _YCBCR,
        jpeg_tables=directory.raw(Tag.JPEG_TABLES),
        directory_offset=directory.offset,
        description=directory.text(Tag.DESCRIPTION),
    )
