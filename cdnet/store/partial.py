"""A sparse local copy of a remote object, in which only the parts that were asked for are filled in."""

import io
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from cdnet.parallel import map_concurrently
from cdnet.store.backends import storage_at
from cdnet.store.scratch import write_at
from cdnet.store.storage import ObjectInfo

BLOCK_BYTES = 64 << 10
_BLOCKS_PER_REQUEST = 64


class OverBudget(Exception):
    """So much of the object is wanted that fetching all of it is cheaper."""


class PartialFile(io.RawIOBase):
    """Reading through this object fetches the missing blocks. Whoever opens `path` instead sees zeros there."""

    def __init__(self, info: ObjectInfo, path: Path, budget_bytes: float = float("inf")) -> None:
        self.name = str(path)
        self._info = info
        self._budget_bytes = budget_bytes
        self._held_blocks: set[int] = set()
        self._failure: Exception | None = None
        self._file = path.open("w+b", buffering=0)
        self._file.truncate(info.size)

    def fetch(self, spans: Iterable[tuple[int, int]] = ()) -> None:
        """Fetches spans, each a start and a length. An earlier failure is raised again, since parsers swallow them."""
        if self._failure:
            raise self._failure
        wanted: set[int] = set()
        for start, length in spans:
            stop = min(start + length, self._info.size)
            if start < stop:
                wanted.update(range(start // BLOCK_BYTES, (stop - 1) // BLOCK_BYTES + 1))
        try:
            if len(wanted | self._held_blocks) * BLOCK_BYTES > self._budget_bytes:
                raise OverBudget
            map_concurrently(self._fill, _group_into_requests(wanted - self._held_blocks))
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
        start = blocks[0] * BLOCK_BYTES
        stop = min((blocks[-1] + 1) * BLOCK_BYTES, self._info.size)
        data = storage_at(self._info.uri).read_range(self._info, start, stop)
        write_at(Path(self.name), start, data)
        self._held_blocks.update(blocks)


def _group_into_requests(blocks: set[int]) -> list[list[int]]:
    """Groups block numbers into runs of neighbours, each short enough for one request."""
    requests: list[list[int]] = []
    for position, block in enumerate(sorted(blocks)):
        if position % _BLOCKS_PER_REQUEST == 0 or block - 1 not in blocks:
            requests.append([])
        requests[-1].append(block)
    return requests
