"""A local file as long as an object, of which only the parts that were asked for are filled in."""

import io
import itertools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from cdnet.parallel import map_concurrently
from cdnet.store import bucket, downloads

BLOCK_BYTES = 64 << 10
_BLOCKS_A_REQUEST = 64


class TooMuch(Exception):
    """So much of the object is wanted that fetching all of it is cheaper."""


class PartialFile(io.RawIOBase):
    """Reading through this object fetches what is missing. Whoever opens `path` instead sees zeros there."""

    def __init__(self, blob: bucket.Blob, path: Path, most_bytes: int) -> None:
        self._blob, self._most_bytes, self._held = blob, most_bytes, set[int]()
        self._failure: Exception | None = None
        self.name, self._file = str(path), path.open("w+b", buffering=0)
        self._file.truncate(blob.size)

    def fetch(self, spans: Iterable[tuple[int, int]] = ()) -> None:
        """Each span is a start and a length. An earlier failure is raised again, since parsers swallow them."""
        if self._failure:
            raise self._failure
        wanted = set[int]()
        for start, length in spans:
            if start < (stop := min(start + length, self._blob.size)):
                wanted.update(range(start // BLOCK_BYTES, (stop - 1) // BLOCK_BYTES + 1))
        try:
            if len(wanted | self._held) * BLOCK_BYTES > self._most_bytes:
                raise TooMuch
            missing = enumerate(sorted(wanted - self._held))
            runs = itertools.groupby(missing, lambda pair: (pair[1] - pair[0], pair[0] // _BLOCKS_A_REQUEST))
            map_concurrently(self._fill, [[block for _, block in run] for _, run in runs])
        except Exception as error:
            self._failure = error
            raise

    def readinto(self, buffer: Any) -> int:
        self.fetch([(self.tell(), memoryview(buffer).nbytes)])
        return self._file.readinto(buffer)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        self._file.close()
        super().close()

    def _fill(self, blocks: list[int]) -> None:
        start, stop = blocks[0] * BLOCK_BYTES, min((blocks[-1] + 1) * BLOCK_BYTES, self._blob.size)
        downloads.write_at(self.name, start, downloads.read_range(self._blob, start, stop))
        self._held.update(blocks)
