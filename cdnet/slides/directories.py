"""The directories of a TIFF or BigTIFF file, whose values stay on disk until they are asked for.

tifffile will not do here: it follows a loop of directories for ever, and holds each table of tiles as Python
integers, which for the largest slides is 350 MB in every process.
"""

import os
import struct
from dataclasses import dataclass
from enum import IntEnum
from typing import IO, NamedTuple

import numpy as np

_KINDS = {b"II*\0": "<", b"MM\0*": ">", b"II+\0\x08\0\0\0": "<", b"MM\0+\0\x08\0\0": ">"}
"""Byte order, by how the file starts. The longer starts are BigTIFF's."""
_WIDTHS = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 6: 1, 7: 1, 8: 2, 9: 4, 10: 8, 11: 4, 12: 8, 13: 4, 16: 8, 17: 8, 18: 8}
"""Bytes in one value, by field type."""
_UNSIGNED = (1, 3, 4, 13, 16, 18)
_MOST_FIELDS = 4096
_BEYOND_ANY_FILE = 1 << 61
"""Two such numbers add up without overflow."""


class Tag(IntEnum):
    SUBFILE_TYPE = 254
    WIDTH = 256
    HEIGHT = 257
    BITS_PER_SAMPLE = 258
    COMPRESSION = 259
    PHOTOMETRIC = 262
    DESCRIPTION = 270
    SAMPLES_PER_PIXEL = 277
    TILE_WIDTH = 322
    TILE_HEIGHT = 323
    TILE_OFFSETS = 324
    TILE_LENGTHS = 325
    SAMPLE_FORMAT = 339
    JPEG_TABLES = 347


class Malformed(Exception):
    """The file is no TIFF, or its structure is damaged."""


class Field(NamedTuple):
    kind: int
    start: int
    length: int
    """Of its values, in bytes."""


@dataclass(frozen=True)
class Directory:
    """Values can be read while the file is open."""

    file: IO[bytes]
    order: str
    offset: int
    fields: dict[int, Field]

    def raw(self, tag: Tag) -> bytes:
        """Empty if there is no such field."""
        return _read(self.file, field.start, field.length) if (field := self.fields.get(tag)) else b""

    def text(self, tag: Tag) -> str:
        return self.raw(tag).partition(b"\0")[0].decode(errors="replace")

    def numbers(self, tag: Tag) -> np.ndarray:
        if not (field := self.fields.get(tag)) or field.kind not in _UNSIGNED or not field.length:
            raise Malformed
        values = np.frombuffer(self.raw(tag), f"{self.order}u{_WIDTHS[field.kind]}")
        return (np.minimum(values, _BEYOND_ANY_FILE) if values.itemsize == 8 else values).astype(np.int64)

    def number(self, tag: Tag, default: int = 0) -> int:
        """The one value of a field, or that which all of a pixel's samples have."""
        if tag not in self.fields:
            return default
        value, *others = set(self.numbers(tag).tolist())
        return default if others else value


def directories(file: IO[bytes]) -> list[Directory]:
    """The main chain, in order. Raises `Malformed` unless it is whole."""
    first = _read(file, 0, 8)
    if not (start := next((start for start in _KINDS if first.startswith(start)), None)):
        raise Malformed
    order, is_big = _KINDS[start], len(start) == 8
    counter, pointer, entry = (struct.Struct(order + s) for s in (("Q", "Q", "HHQQ") if is_big else ("H", "I", "HHII")))

    found: dict[int, Directory] = {}
    link = len(start)
    while offset := pointer.unpack(_read(file, link, pointer.size))[0]:
        (count,) = counter.unpack(_read(file, offset, counter.size))
        if offset in found or count > _MOST_FIELDS:
            raise Malformed
        link, fields = offset + counter.size, dict[int, Field]()
        for tag, kind, values, where in entry.iter_unpack(_read(file, link, count * entry.size)):
            link += entry.size
            if kind not in _WIDTHS:
                raise Malformed
            length = values * _WIDTHS[kind]
            fields.setdefault(tag, Field(kind, where if length > pointer.size else link - pointer.size, length))
        found[offset] = Directory(file, order, offset, fields)
    return list(found.values())


def _read(file: IO[bytes], start: int, length: int) -> bytes:
    if start + length > file.seek(0, os.SEEK_END):
        raise Malformed
    file.seek(start)
    return file.read(length)
