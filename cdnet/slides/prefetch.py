"""Reads the chunks of many slides ahead of their consumer, on the CPU and on a GPU."""

from __future__ import annotations

import math
import queue
from collections.abc import Generator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from cdnet import compute
from cdnet.geometry import TILE_PX
from cdnet.hardware import free_memory
from cdnet.parallel import map_ahead, thread_pool, usable_cores
from cdnet.slides.chunks import CHUNK_TILES, Chunk, DecodedChunk, split_into_chunks
from cdnet.slides.gpu.libraries import load_libraries
from cdnet.slides.jobs import ReadJob
from cdnet.slides.readers.shared_cache import SHARED_CACHE_BYTES
from cdnet.slides.tiles import as_tiles, close_reader, read_into_slot
from cdnet.slides.workers import TaskFailed, Workers

if TYPE_CHECKING:
    from cdnet.config.tiling import ReadingSettings
    from cdnet.slides.gpu.decoding import GpuDecoding

_MOST_GPU_STREAMS = 12
_GPU_STREAM_BYTES = 600 << 20
"""The GPU memory for one decoder stream's work, and for the chunks that it has finished ahead."""
_SLOT_BYTES = CHUNK_TILES * TILE_PX * TILE_PX * 3


class Prefetcher:
    """Owns the processes, threads and GPU decoders, which read one list of jobs after another until it is closed."""

    def __init__(self, reading: ReadingSettings, batch_size: int, device: str) -> None:
        self._choice = reading.reader
        self._device = device
        self._n_workers = n_workers = reading.workers or usable_cores()
        n_streams = _count_gpu_streams(device, n_workers) if reading.reader == "auto" else 0
        # Every decoder stays busy while the consumer works on a batch. A GPU stream is as fast as several workers.
        batch_chunks = math.ceil(batch_size / CHUNK_TILES)
        self._ahead = n_workers + max(n_workers // 2, batch_chunks) + 4 * n_streams
        n_slots = self._ahead + 1

        # The stack unwinds in reverse. So the decoders stop before the pool waits for its threads, which call them.
        self._stack = ExitStack()
        self._gpu = _open_gpu(reading, device, n_streams) if n_streams else None
        if self._gpu:
            self._stack.callback(self._gpu.close)
        self._pool = self._stack.enter_context(thread_pool(n_workers + n_streams))
        if self._gpu:
            self._stack.callback(self._gpu.stop)
        slots_end = n_slots * _SLOT_BYTES
        self._workers = Workers(n_workers, reading.timeout_seconds, slots_end + SHARED_CACHE_BYTES)
        self._stack.enter_context(self._workers)
        self._shared_cache, _ = self._workers.slot(slots_end, SHARED_CACHE_BYTES)

        # The slot that was freed last is used first, because a slot that is never used takes no memory.
        self._free_slots: queue.LifoQueue[int] = queue.LifoQueue()
        for slot in range(n_slots):
            self._free_slots.put(slot)
        self._errors: dict[int, str] = {}
        self._earlier_jobs = 0

    def read(self, jobs: Sequence[ReadJob], px: int) -> Generator[DecodedChunk]:
        """Yields every chunk of every job, in order. Each is valid until the next is requested.

        Leaving before the end closes the prefetcher, since only that stops the work in progress.
        """
        total = sum(len(job.xy) for job in jobs)
        chunk_tiles = max(1, min(CHUNK_TILES, _SLOT_BYTES // (px * px * 3), total // self._n_workers))
        chunks = (chunk for number, job in enumerate(jobs) for chunk in split_into_chunks(number, job, chunk_tiles))
        try:
            for decoded in map_ahead(self._pool, partial(self._decode, px), chunks, self._ahead):
                yield decoded
                self._release(decoded)
        except BaseException:
            self.close()
            raise
        self._earlier_jobs += len(jobs)
        self._errors.clear()
        # An open slide would keep a deleted download on the disk.
        self._workers.call_each(close_reader)
        if self._gpu:
            self._gpu.close_slides()

    def close(self) -> None:
        self._stack.close()

    def _decode(self, px: int, chunk: Chunk) -> DecodedChunk:
        if len(chunk.rows) == 0 or chunk.job_number in self._errors:
            return DecodedChunk(chunk, error=self._errors.get(chunk.job_number))
        decoded = self._gpu.read(chunk, px) if self._gpu else None
        if decoded:
            return decoded
        decoded = self._decode_on_cpu(chunk, px)
        if self._device.startswith("cuda") and decoded.pixels is not None:
            return self._upload(decoded)
        return decoded

    def _release(self, decoded: DecodedChunk) -> None:
        if decoded.slot is not None:
            self._free_slots.put(decoded.slot)

    def _decode_on_cpu(self, chunk: Chunk, px: int) -> DecodedChunk:
        job = chunk.job
        slot_number = self._free_slots.get()
        slot, memory = self._workers.slot(slot_number * _SLOT_BYTES, _SLOT_BYTES)
        # The shared cache still holds stored tiles of earlier jobs, so a job's number there is never used again.
        cache_number = self._earlier_jobs + chunk.job_number
        tiles = job.source(px), self._choice, chunk.xy, chunk.parts
        try:
            intact, reader = self._workers.call(read_into_slot, cache_number, *tiles, slot, self._shared_cache)
        except TaskFailed as failure:
            first_error = self._errors.setdefault(chunk.job_number, str(failure))
            return DecodedChunk(chunk, error=first_error, slot=slot_number)
        rows = chunk.rows[intact]
        pixels = as_tiles(memory, len(rows), px)
        return DecodedChunk(chunk, rows, pixels, damaged=len(intact) - len(rows), reader=reader, slot=slot_number)

    def _upload(self, decoded: DecodedChunk) -> DecodedChunk:
        """Copies the pixels to the GPU on a stream of their own, so that the copy overlaps the model's work."""
        import torch

        from cdnet.slides.gpu.streams import stream_for

        with stream_for(torch.device(self._device), "upload").finishing():
            pixels = torch.as_tensor(decoded.pixels).to(self._device)
        self._release(decoded)
        return replace(decoded, pixels=pixels, slot=None)


def _count_gpu_streams(device: str, n_workers: int) -> int:
    """Returns how many decoder streams to run. They may take a quarter of the GPU's free memory."""
    if not device.startswith("cuda"):
        return 0
    if load_libraries() is None:
        compute.fall_back("The CPU decodes the slides, because nvTIFF 0.8 does not load. Install the cuda13 extra.")
        return 0
    fitting = free_memory(device) // 4 // _GPU_STREAM_BYTES
    if fitting == 0:
        compute.fall_back("The CPU decodes the slides, because too little of the GPU's memory is free.")
    return min(_MOST_GPU_STREAMS, n_workers, fitting)


def _open_gpu(reading: ReadingSettings, device: str, n_streams: int) -> GpuDecoding:
    import torch

    from cdnet.slides.gpu.decoding import GpuDecoding

    libraries = load_libraries()
    assert libraries
    return GpuDecoding(libraries, torch.device(device), n_streams, reading.timeout_seconds)
