"""The unit of reading: a compact patch of one slide's tiles, handed to one decoder."""

from __future__ import annotations

import math
import queue
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from cdnet.slides.jobs import ReadJob
from cdnet.slides.tiles import TILE_SHAPE, read_into_slot
from cdnet.slides.workers import TaskFailed, Workers

if TYPE_CHECKING:
    import torch

    from cdnet.config.tiling import ReadingSettings

_BAND_ROWS = 4
CHUNK_TILES = _BAND_ROWS**2
"""A square, so that few stored tiles lie on the seam between two workers."""


@dataclass(frozen=True)
class Chunk:
    number: int
    """Of the job."""
    job: ReadJob
    rows: np.ndarray
    is_last: bool

    @property
    def xy(self) -> np.ndarray:
        return np.asarray(self.job.xy)[self.rows]


@dataclass(frozen=True)
class Piece:
    """A chunk once read."""

    chunk: Chunk
    rows: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    """Those of the chunk's rows that were sound."""
    pixels: np.ndarray | torch.Tensor | None = None
    """(len(rows), 896, 896, 3)"""
    damaged: int = 0
    reader: str = ""
    error: str | None = None
    slot: int | None = None
    """The shared memory that `pixels` occupies."""

    def copy_to(self, out: torch.Tensor, first: int) -> None:
        assert self.pixels is not None
        some = self.pixels[first : first + len(out)]
        if isinstance(some, np.ndarray):
            out.numpy()[:] = some  # Not by torch, whose threads would spin on the decoders' cores.
        else:
            out.copy_(some)


def split(number: int, job: ReadJob, tiles: int) -> Iterator[Chunk]:
    """At least one chunk. The order of the tiles depends on their positions alone, so batches are repeatable."""
    x, y = np.asarray(job.xy).reshape(-1, 2).T
    order = np.lexsort((y, x, y // (_BAND_ROWS * job.size))) if len(x) else np.empty(0, np.int64)
    for start in range(0, max(1, len(order)), tiles):
        yield Chunk(number, job, order[start : start + tiles], start + tiles >= len(order))


class ChunkReader:
    """Reads chunks in worker processes, for `threads` threads that run `ahead` chunks before the consumer."""

    def __init__(self, reading: ReadingSettings, workers: int, chunk_tiles: int, batch_size: int, device: str) -> None:
        self._choice, self._device = reading.reader, device
        self.threads = workers
        self.ahead = workers + max(workers // 2, math.ceil(batch_size / CHUNK_TILES))
        self._slot_bytes = chunk_tiles * math.prod(TILE_SHAPE)
        self._workers = Workers(workers, reading.timeout_seconds, (self.ahead + 1) * self._slot_bytes)
        # Last in, first out: a slot that is never used never takes memory.
        self._free: queue.LifoQueue[int] = queue.LifoQueue()
        for slot in range(self.ahead + 1):
            self._free.put(slot)
        self._errors: dict[int, str] = {}

    def read(self, chunk: Chunk) -> Piece:
        if len(chunk.rows) and chunk.number not in self._errors:
            try:
                return self._on_cores(chunk)
            except TaskFailed as failure:
                self._errors.setdefault(chunk.number, str(failure))
        return Piece(chunk, error=self._errors.get(chunk.number))

    def release(self, piece: Piece) -> None:
        if piece.slot is not None:
            self._free.put(piece.slot)

    def close(self) -> None:
        self._workers.close()

    def _on_cores(self, chunk: Chunk) -> Piece:
        number = self._free.get()
        slot, memory = self._workers.slot(number * self._slot_bytes, self._slot_bytes)
        try:
            sound, name = self._workers.call(
                read_into_slot, chunk.job.path, chunk.job.size, self._choice, chunk.xy, slot
            )
        except TaskFailed:
            self._free.put(number)
            raise
        pixels = memory.reshape(-1, *TILE_SHAPE)[: sound.sum()]
        return Piece(chunk, chunk.rows[sound], pixels, int((~sound).sum()), name, slot=number)
