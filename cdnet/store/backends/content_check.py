"""Deciding whether the bytes that arrived are the object's, from whatever its service states about it."""

import hashlib
from collections.abc import Iterable
from typing import NamedTuple

import google_crc32c


class Stated(NamedTuple):
    """What a service states about an object's content."""

    crc32c: int | None = None
    etag: str | None = None
    """An S3 ETag. It is usually made of MD5 digests, but not always, so it can confirm bytes and cannot reject them."""
    part_bytes: int | None = None
    """The size of the first part, if the object was uploaded in parts."""


class ContentCheck:
    """Judges the successive readings of one object."""

    def __init__(self) -> None:
        self._earlier_readings: set[int] = set()

    def confirm(self, chunks: Iterable[bytes], stated: Stated) -> int:
        """Returns the reading's CRC32C, or raises `ConnectionError` if the object has to be read again."""
        crc32c = 0
        etag = _ETag(stated.part_bytes)
        for chunk in chunks:
            crc32c = google_crc32c.extend(crc32c, chunk)
            if stated.crc32c is None:
                etag.update(chunk)
        if stated.crc32c is not None:
            if crc32c != stated.crc32c:
                raise ConnectionError("its bytes do not match their checksum")
        elif etag.text() != stated.etag and crc32c not in self._earlier_readings:
            self._earlier_readings.add(crc32c)
            raise ConnectionError("its bytes match no checksum, and differ from one reading to the next")
        return crc32c


class _ETag:
    """Computes an ETag as S3 does: the content's MD5 or, for an upload in parts, the MD5 of the parts' MD5s."""

    def __init__(self, part_bytes: int | None) -> None:
        self._part_bytes = part_bytes
        self._parts = [hashlib.md5(usedforsecurity=False)]
        self._bytes_in_last_part = 0

    def update(self, chunk: bytes) -> None:
        rest = memoryview(chunk)
        while rest:
            if self._bytes_in_last_part == self._part_bytes:
                self._parts.append(hashlib.md5(usedforsecurity=False))
                self._bytes_in_last_part = 0
            room = self._part_bytes - self._bytes_in_last_part if self._part_bytes else len(rest)
            self._parts[-1].update(rest[:room])
            self._bytes_in_last_part += len(rest[:room])
            rest = rest[room:]

    def text(self) -> str:
        if not self._part_bytes:
            return self._parts[0].hexdigest()
        digests = b"".join(part.digest() for part in self._parts)
        return f"{hashlib.md5(digests, usedforsecurity=False).hexdigest()}-{len(self._parts)}"
