"""Reads the chunks of many slides ahead of their consumer, on the cores and on a GPU."""

from __future__ import annotations

import math
import queue
import threading
from collections.abc import Generator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

from cdnet.geometry import TILE_PX
from cdnet.parallel import map_ahead, thread_pool, usable_cores
from cdnet.slides.chunks import CHUNK_TILES, Chunk, Piece, split
from cdnet.slides.gpu.libraries import load_libraries
from cdnet.slides.jobs import ReadJob
from cdnet.slides.readers.exchange import EXCHANGE_BYTES
from cdnet.slides.tiles import read_into_slot
from cdnet.slides.workers import TaskFailed, Workers

if TYPE_CHECKING:
    from cdnet.config.tiling import ReadingSettings
    from cdnet.slides.gpu.decoding import GpuDecoding

_MOST_LANES = 12
_LANE_BYTES = 600 << 20
"""Device memory for one lane's work and the chunks that it has finished ahead."""


def prefetch(
    jobs: Sequence[ReadJob], reading: ReadingSettings, batch_size: int, device: str, px: int
) -> Generator[Piece]:
    """Every chunk of every job, in order. A piece is valid until the next is pulled."""
    total = sum(len(job.xy) for job in jobs)
    workers = max(1, min(reading.workers or usable_cores(), total))
    chunk_tiles = max(1, min(CHUNK_TILES, total // workers))
    lanes = _lanes(device, workers) if reading.reader == "auto" and px == TILE_PX else 0
    # Enough for every decoder to be busy while the consumer works on a batch. GPU lanes outrun a core severalfold.
    ahead = workers + max(workers // 2, math.ceil(batch_size / CHUNK_TILES)) + 4 * lanes
    with ExitStack() as stack:
        gpu = _open_gpu(jobs, reading, device, lanes) if lanes else None
        if gpu:
            stack.callback(gpu.close)
        pool = stack.enter_context(thread_pool(workers + lanes))
        # These end before the pool does, so that its threads are not waited for in vain.
        if gpu:
            stack.callback(gpu.stop)
        slot_bytes = chunk_tiles * px * px * 3
        shared_bytes = (ahead + 1) * slot_bytes + EXCHANGE_BYTES
        processes = stack.enter_context(Workers(workers, reading.timeout_seconds, shared_bytes))
        reader = _ChunkReader(processes, slot_bytes, ahead + 1, reading.reader, px, device, gpu)
        chunks = (chunk for number, job in enumerate(jobs) for chunk in split(number, job, chunk_tiles))
        for piece in map_ahead(pool, reader.read, chunks, ahead):
            yield piece
            reader.release(piece)


def _lanes(device: str, workers: int) -> int:
    """As many GPU decoders as fit in a quarter of the device's free memory."""
    if not device.startswith("cuda") or load_libraries() is None:
        return 0
    import torch

    return min(_MOST_LANES, workers, torch.cuda.mem_get_info(device)[0] // 4 // _LANE_BYTES)


def _open_gpu(jobs: Sequence[ReadJob], reading: ReadingSettings, device: str, lanes: int) -> GpuDecoding:
    import torch

    from cdnet.slides.gpu.decoding import GpuDecoding

    libraries = load_libraries()
    assert libraries
    return GpuDecoding(jobs, libraries, torch.device(device), lanes, reading.timeout_seconds)


class _ChunkReader:
    def __init__(
        self, workers: Workers, slot_bytes: int, slots: int, choice: str, px: int, device: str, gpu: GpuDecoding | None
    ) -> None:
        self._workers, self._slot_bytes, self._choice, self._px = workers, slot_bytes, choice, px
        self._device, self._gpu = device, gpu
        # Last in, first out: a slot that is never used never takes memory.
        self._free: queue.LifoQueue[int] = queue.LifoQueue()
        for slot in range(slots):
            self._free.put(slot)
        self._seams = workers.slot(slots * slot_bytes, EXCHANGE_BYTES)[0]
        self._errors: dict[int, str] = {}
        self._thread = threading.local()

    def read(self, chunk: Chunk) -> Piece:
        if len(chunk.rows) == 0 or chunk.number in self._errors:
            return Piece(chunk, error=self._errors.get(chunk.number))
        if self._gpu and (decoded := self._gpu.read(chunk.number, chunk.xy)):
            return Piece(chunk, chunk.rows, decoded[0], reader=decoded[1])
        piece = self._on_cores(chunk)
        return self._uploaded(piece) if self._device.startswith("cuda") and piece.pixels is not None else piece

    def release(self, piece: Piece) -> None:
        if piece.slot is not None:
            self._free.put(piece.slot)

    def _on_cores(self, chunk: Chunk) -> Piece:
        number, job = self._free.get(), chunk.job
        slot, memory = self._workers.slot(number * self._slot_bytes, self._slot_bytes)
        try:
            sound, name = self._workers.call(
                read_into_slot, chunk.number, job.path, job.size, self._choice, self._px, chunk.xy, slot, self._seams
            )
        except TaskFailed as failure:
            return Piece(chunk, error=self._errors.setdefault(chunk.number, str(failure)), slot=number)
        pixels = memory.reshape(-1, self._px, self._px, 3)[: sound.sum()]
        return Piece(chunk, chunk.rows[sound], pixels, int((~sound).sum()), name, slot=number)

    def _uploaded(self, piece: Piece) -> Piece:
        """Here and on a stream of this thread's own, so that the copy overlaps the model."""
        import torch

        from cdnet.slides.gpu.streams import Stream

        if not hasattr(self._thread, "stream"):
            self._thread.stream = Stream(torch.device(self._device))
        with self._thread.stream.finishing():
            pixels = torch.as_tensor(piece.pixels).to(self._device)
        self.release(piece)
        return replace(piece, pixels=pixels, slot=None)
