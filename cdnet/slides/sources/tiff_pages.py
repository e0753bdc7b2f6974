"""The pixels of one level of a TIFF, whatever its layout, depth and colour space."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, Any

import cv2
import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from cdnet.errors import Refusal
from cdnet.slides.sources import samples
from cdnet.slides.sources.base import WHITE, Damaged, not_bright_field, refuse_cut_short, refuse_large_piece
from cdnet.slides.sources.blocks import read_bytes
from cdnet.slides.tiff import JPEG, JPEG2000_RGB, JPEG2000_YCBCR, StoredTiles, ceil_div

_UNCOMPRESSED = 1
_JPEGS = (6, 7, 33007, 34892)
_JPEG2000S = (33003, 33004, 33005, 34712)
_N_COLOURS = {
    PHOTOMETRIC.MINISWHITE: 1,
    PHOTOMETRIC.MINISBLACK: 1,
    PHOTOMETRIC.PALETTE: 1,
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.YCBCR: 3,
    PHOTOMETRIC.SEPARATED: 4,
}
_ALPHAS = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_STRIP_BLOCK_WIDTH = 8192
"""Only this much of a low strip is kept, so that the cache holds many rows however wide the slide is."""
_LOW_STRIP_ROWS = 1024
_RAW_BLOCK_ROWS = 64


class TiffPages:
    """One page, or one for each of red, green and blue. A *segment* is a tile or a strip of one plane of a page."""

    def __init__(self, file: IO[bytes], pages: Sequence[Any], significant_bits: int | None) -> None:
        self._file = file
        self._pages = pages
        self._key = key = pages[0].keyframe
        _refuse_unknown_encoding(key)
        self.width, self.height = int(key.imagewidth), int(key.imagelength)
        self.tile_size = (int(key.tilewidth), int(key.tilelength)) if key.is_tiled else (1, 1)
        self._segment_width = int(key.tilewidth if key.is_tiled else self.width)
        self._segment_height = int(key.tilelength if key.is_tiled else key.rowsperstrip)
        self._white = _white(key, significant_bits)
        self._n_colours, self._alpha = _colours_and_alpha(key, len(pages))
        self._palette = _palette(key) if key.photometric == PHOTOMETRIC.PALETTE else None

        n_planes, _, _, _, self._interleaved = key.shaped
        self._decode_segment = key.decode
        grid = ceil_div(self.height, self._segment_height), ceil_div(self.width, self._segment_width)
        shape = len(pages), n_planes, *grid
        self._offsets = np.array([page.dataoffsets for page in pages], np.int64).reshape(shape)
        self._lengths = np.array([page.databytecounts for page in pages], np.int64).reshape(shape)
        refuse_cut_short(self._offsets, self._lengths, os.fstat(file.fileno()).st_size)
        self.stored = self._stored_tiles() if key.is_tiled else None

        is_plain = key.compression == _UNCOMPRESSED and key.predictor == key.fillorder == 1
        self._is_raw = is_plain and not key.is_tiled and key.bitspersample == 8 * key.dtype.itemsize
        self.block_width, self.block_height = self._segment_width, self._segment_height
        if self._is_raw:
            self.block_height = _RAW_BLOCK_ROWS
        else:
            pixel_bytes = len(pages) * key.samplesperpixel * key.dtype.itemsize
            piece = "a stored tile" if key.is_tiled else "a compressed strip"
            refuse_large_piece(piece, self._segment_width, self._segment_height, pixel_bytes)
        if not key.is_tiled and self.block_height <= _LOW_STRIP_ROWS:
            self.block_width = min(self.width, _STRIP_BLOCK_WIDTH)

    def decode(self, row: int, column: int) -> np.ndarray:
        if self.stored and not self.stored.lengths[row, column]:  # The reader tells these from damage.
            return np.full((self.block_height, self.block_width, 3), WHITE, np.uint8)
        return np.ascontiguousarray(self._to_rgb(self._samples(row, column)))

    def check_brightness(self) -> None:
        """Refuses samples of over 8 bits if a few blocks show that their range is not the stated one."""
        if self._key.dtype.itemsize == 1 or self._palette is not None:
            return
        rows, columns = ceil_div(self.height, self.block_height), ceil_div(self.width, self.block_width)
        brightest = 0.0
        for row, column in {(rows * share // 8, columns * share // 8) for share in (0, 2, 4, 6)}:
            with suppress(Damaged):
                brightest = max(brightest, float(self._samples(row, column)[..., : self._n_colours].max()))
        samples.refuse_other_range(brightest, self._white)

    def _stored_tiles(self) -> StoredTiles:
        key = self._key
        is_ycbcr = key.photometric == PHOTOMETRIC.YCBCR
        compression = int(key.compression)
        if compression in _JPEG2000S:  # Outside Aperio's files, these numbers do not tell the colour space.
            compression = JPEG2000_YCBCR if is_ycbcr else JPEG2000_RGB
        is_rgb = key.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR) and self._interleaved == 3
        return StoredTiles(
            width=self.width,
            height=self.height,
            tile_width=self._segment_width,
            tile_height=self._segment_height,
            offsets=self._offsets[0, 0],
            lengths=self._lengths[0, 0],
            compression=compression,
            is_rgb8=is_rgb and key.dtype == np.uint8 and self._white == WHITE,
            is_ycbcr=is_ycbcr or (compression == JPEG and key.is_jfif),
            jpeg_tables=bytes(self._pages[0].jpegtables or b""),
            directory_offset=self._pages[0].offset,
            description="",
        )

    def _samples(self, row: int, column: int) -> np.ndarray:
        """Returns a block as it is stored, in shape (rows, columns, samples)."""
        read = self._raw_plane if self._is_raw else self._decoded_plane
        planes = [read(page, plane, row, column) for page, plane in np.ndindex(self._offsets.shape[:2])]
        return planes[0] if len(planes) == 1 else np.concatenate(planes, axis=2)

    def _raw_plane(self, page: int, plane: int, row: int, column: int) -> np.ndarray:
        """Reads only the block's own bytes, so an uncompressed strip may have any size."""
        dtype = self._key.dtype.newbyteorder(self._key.parent.byteorder)
        pixel_bytes = self._interleaved * dtype.itemsize
        left, top = column * self.block_width, row * self.block_height
        width = min(self.block_width, self.width - left)
        lines = []
        for y in range(top, min(top + self.block_height, self.height)):
            strip, line = divmod(y, self._segment_height)
            start = (line * self.width + left) * pixel_bytes
            if start + width * pixel_bytes > self._lengths.item(page, plane, strip, 0):
                raise Damaged("its strip has too few bytes")
            lines.append(read_bytes(self._file, self._offsets.item(page, plane, strip, 0) + start, width * pixel_bytes))
        return np.frombuffer(b"".join(lines), dtype).reshape(len(lines), width, -1)

    def _decoded_plane(self, page: int, plane: int, row: int, column: int) -> np.ndarray:
        key = self._key
        segment = plane, row, column if key.is_tiled else 0
        # A corrupt table may claim gigabytes, but no codec needs twice the raw size.
        most = 2 * self._segment_width * self._segment_height * self._interleaved * key.dtype.itemsize + 65536
        length = min(self._lengths.item(page, *segment), most)
        data = read_bytes(self._file, self._offsets.item(page, *segment), length)
        if not data:
            raise Damaged("it has no bytes")
        number = int(np.ravel_multi_index(segment, self._offsets.shape[1:]))
        try:
            [decoded], _, _ = self._decode_segment(data, number, jpegtables=self._pages[page].jpegtables)
        except Exception as error:  # Only a codec ran, and their errors have no common type.
            raise Damaged(str(error)) from error
        if key.photometric == PHOTOMETRIC.YCBCR and self._interleaved == 3 and self._stays_ycbcr(data):
            decoded = samples.from_ycbcr(decoded)
        left = 0 if key.is_tiled else column * self.block_width
        return decoded[: self.height - row * self.block_height, left : left + self.block_width]

    def _stays_ycbcr(self, data: bytes) -> bool:
        if self._key.compression in _JPEG2000S:
            return samples.jpeg2000_stays_ycbcr(data)
        return self._key.compression not in _JPEGS

    def _to_rgb(self, stored: np.ndarray) -> np.ndarray:
        if self._palette is not None:
            return self._palette.take(stored[..., 0], axis=0, mode="clip")
        pixels = samples.to_8_bit(stored, self._white)
        colours = np.ascontiguousarray(pixels[..., : self._n_colours])
        photometric = self._key.photometric
        if photometric == PHOTOMETRIC.MINISWHITE:
            colours = WHITE - colours
        if self._n_colours == 1:
            colours = cv2.cvtColor(colours, cv2.COLOR_GRAY2RGB)
        elif photometric == PHOTOMETRIC.SEPARATED:
            black = cv2.cvtColor(colours[..., 3], cv2.COLOR_GRAY2RGB)
            colours = cv2.multiply(WHITE - colours[..., :3], WHITE - black, scale=1 / WHITE)
        elif photometric == PHOTOMETRIC.YCBCR and (self._is_raw or self._interleaved != 3):
            colours = samples.from_ycbcr(colours)
        if self._alpha is None:
            return colours
        return samples.on_white(colours, pixels[..., self._n_colours], self._alpha == EXTRASAMPLE.ASSOCALPHA)


def _refuse_unknown_encoding(page: tifffile.TiffPage) -> None:
    is_ycbcr = page.photometric == PHOTOMETRIC.YCBCR
    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        problem = f"the compression {_name(page.compression)}"
    elif page.photometric not in _N_COLOURS:
        problem = f"the colour space {_name(page.photometric)}"
    elif page.dtype is None or page.dtype.kind not in "buf" or not isinstance(page.bitspersample, int):
        problem = f"samples of the type {page.dtype}, with {page.bitspersample} bits"
    elif is_ycbcr and page.is_subsampled and (page.compression not in _JPEGS or page.planarconfig != 1):
        problem = "subsampled YCbCr that is not interleaved JPEG"
    elif is_ycbcr and page.dtype != np.uint8:
        problem = f"YCbCr of {page.bitspersample} bits"
    else:
        return
    raise Refusal(f"unsupported: the TIFF has {problem}. Save it as 8-bit RGB, with JPEG or deflate compression.")


def _name(code: int) -> str:
    return getattr(code, "name", str(code))


def _white(page: Any, significant_bits: int | None) -> float:
    """Returns the value of a sample at full brightness."""
    if page.dtype.kind == "f":
        return 1
    largest = 2**page.bitspersample - 1
    if page.bitspersample <= 8:
        return largest
    if significant_bits:
        return min(largest, 2**significant_bits - 1)
    # Some writers store the picture's brightest value here, so it is taken only for its number of bits.
    stated = int(np.max(page.tags.valueof("MaxSampleValue", largest)))
    return min(largest, 2 ** max(8, stated.bit_length()) - 1)


def _colours_and_alpha(page: tifffile.TiffPage, n_pages: int) -> tuple[int, int | None]:
    """Returns how many of a pixel's samples are colours, and the kind of alpha that follows them, if any."""
    n_samples = n_pages * page.samplesperpixel
    n_colours = _N_COLOURS[PHOTOMETRIC(page.photometric)]
    alpha = page.extrasamples[0] if page.extrasamples and page.extrasamples[0] in _ALPHAS else None
    if n_colours == 1 and n_samples == 3 and not alpha:
        return 3, None
    if n_samples < n_colours:
        raise Refusal(f"unreadable: the TIFF has {n_samples} samples a pixel, too few for {_name(page.photometric)}.")
    if n_colours == 1 and n_samples > 1 + bool(alpha):
        raise not_bright_field(f"it has {n_samples} channels that are not red, green and blue")
    return n_colours, alpha if n_samples > n_colours else None


def _palette(page: tifffile.TiffPage) -> np.ndarray:
    """Returns the RGB colour of each value. TIFF asks for 16 bits a sample, but some writers give 8."""
    colours = np.asarray(page.colormap).reshape(3, -1).T
    return (colours >> 8 if colours.max() > WHITE else colours).astype(np.uint8)
