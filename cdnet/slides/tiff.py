"""Where the stored tiles of a TIFF slide lie in its file."""

import errno
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cdnet.errors import Refusal
from cdnet.slides.directories import Directory, Malformed, Tag, directories

JPEG, JPEG2000_YCBCR, JPEG2000_RGB = 7, 33003, 33005
_RGB, _YCBCR = 2, 6
_UNSIGNED = 1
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
    """Whether a pixel has three 8-bit samples, and no alpha."""
    is_ycbcr: bool
    jpeg_tables: bytes
    directory_offset: int
    description: str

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
    photometric = directory.number(Tag.PHOTOMETRIC)
    samples = [directory.number(tag, 1) for tag in (Tag.SAMPLES_PER_PIXEL, Tag.BITS_PER_SAMPLE, Tag.SAMPLE_FORMAT)]
    return StoredTiles(
        width=width,
        height=height,
        tile_width=tile_width,
        tile_height=tile_height,
        offsets=offsets.reshape(rows, columns),
        lengths=lengths.reshape(rows, columns),
        compression=directory.number(Tag.COMPRESSION, 1),
        is_rgb8=samples == [3, 8, _UNSIGNED] and photometric in (_RGB, _YCBCR),
        is_ycbcr=photometric == _YCBCR,
        jpeg_tables=directory.raw(Tag.JPEG_TABLES),
        directory_offset=directory.offset,
        description=directory.text(Tag.DESCRIPTION),
    )
