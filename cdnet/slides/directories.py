"""The directories of a TIFF or BigTIFF file, whose values stay on disk until they are asked for.

tifffile is kept for the files that need it. It follows a loop of directories for ever, and holds each table of tiles
as Python integers, which for the largest slides is 350 MB in every process.
"""

import os
import struct
from dataclasses import dataclass
from enum import IntEnum
from typing import IO, NamedTuple

import numpy as np

_BYTE_ORDERS = {b"II*\0": "<", b"MM\0*": ">", b"II+\0\x08\0\0\0": "<", b"MM\0+\0\x08\0\0": ">"}
"""The byte order for each signature that a file can start with. The longer signatures are BigTIFF's."""
_BYTES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 6: 1, 7: 1, 8: 2, 9: 4, 10: 8, 11: 4, 12: 8, 13: 4, 16: 8, 17: 8, 18: 8}
"""The size of one value of each field type."""
_UNSIGNED_TYPES = (1, 3, 4, 13, 16, 18)
_MOST_FIELDS = 4096
_BEYOND_ANY_FILE = 1 << 61
"""Larger values are clamped to this, so that an offset plus a length cannot overflow."""


class Tag(IntEnum):
    SUBFILE_TYPE = 254
    WIDTH = 256
    HEIGHT = 257
    BITS_PER_SAMPLE = 258
    COMPRESSION = 259
    PHOTOMETRIC = 262
    DESCRIPTION = 270
    STRIP_OFFSETS = 273
    SAMPLES_PER_PIXEL = 277
    PLANAR_CONFIGURATION = 284
    SOFTWARE = 305
    TILE_WIDTH = 322
    TILE_HEIGHT = 323
    TILE_OFFSETS = 324
    TILE_LENGTHS = 325
    SUB_DIRECTORIES = 330
    SAMPLE_FORMAT = 339
    JPEG_TABLES = 347


class Malformed(Exception):
    """The file is not a TIFF, or its structure is damaged."""


class PastTheEnd(Malformed):
    """The structure points past the end of the file."""


class TiffField(NamedTuple):
    """The type of a field's values, and the range of bytes that they occupy in the file."""

    kind: int
    start: int
    length: int


@dataclass(frozen=True)
class Directory:
    """The fields of one page. Their values can be read only while the file is open."""

    file: IO[bytes]
    order: str
    offset: int
    fields: dict[int, TiffField]

    def raw(self, tag: Tag) -> bytes:
        """Returns a field's bytes, which are empty if there is no such field."""
        field = self.fields.get(tag)
        return _read(self.file, field.start, field.length) if field else b""

    def text(self, tag: Tag) -> str:
        return self.raw(tag).partition(b"\0")[0].decode(errors="replace")

    def numbers(self, tag: Tag) -> np.ndarray:
        field = self.fields.get(tag)
        if not field or field.kind not in _UNSIGNED_TYPES or not field.length:
            raise Malformed
        values = np.frombuffer(self.raw(tag), f"{self.order}u{_BYTES[field.kind]}")
        if values.itemsize == 8:
            values = np.minimum(values, _BEYOND_ANY_FILE)
        return values.astype(np.int64)

    def number(self, tag: Tag, default: int = 0) -> int:
        """Returns the value that all of a field's entries share, or `default` if they differ or it is absent."""
        if tag not in self.fields:
            return default
        value, *others = set(self.numbers(tag).tolist())
        return default if others else value


def directories(file: IO[bytes]) -> list[Directory]:
    """Returns the main chain of directories, in order. Raises `Malformed` if any part of it is damaged."""
    file.seek(0)
    start = file.read(8)
    signature = next(filter(start.startswith, _BYTE_ORDERS), None)
    if not signature:
        raise Malformed
    order = _BYTE_ORDERS[signature]
    formats = ("Q", "Q", "HHQQ") if len(signature) == 8 else ("H", "I", "HHII")
    counter, pointer, entry = (struct.Struct(order + one) for one in formats)

    found: dict[int, Directory] = {}
    position = len(signature)
    while True:
        (offset,) = pointer.unpack(_read(file, position, pointer.size))
        if not offset:
            return list(found.values())
        (count,) = counter.unpack(_read(file, offset, counter.size))
        if offset in found or count > _MOST_FIELDS:
            raise Malformed
        position = offset + counter.size
        fields: dict[int, TiffField] = {}
        for tag, kind, n_values, address in entry.iter_unpack(_read(file, position, count * entry.size)):
            position += entry.size
            if kind not in _BYTES:
                raise Malformed
            length = n_values * _BYTES[kind]
            if length <= pointer.size:  # Values that fit are stored in place of their address.
                address = position - pointer.size
            fields.setdefault(tag, TiffField(kind, address, length))
        found[offset] = Directory(file, order, offset, fields)


def _read(file: IO[bytes], start: int, length: int) -> bytes:
    if start + length > file.seek(0, os.SEEK_END):
        raise PastTheEnd
    file.seek(start)
    return file.read(length)
