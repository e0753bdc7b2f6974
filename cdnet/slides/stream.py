"""Tiles as batches of tensors, decoded in parallel ahead of the consumer."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from cdnet import compute
from cdnet.geometry import TILE_PX
from cdnet.slides.chunks import DecodedChunk
from cdnet.slides.jobs import ReadJob, SlideEnd, TileBatch
from cdnet.slides.prefetch import Prefetcher

if TYPE_CHECKING:
    import torch

    from cdnet.config.tiling import ReadingSettings


class TileStreamer:
    """Reads slides in worker processes, so that a crash or a hang fails only one job. They live until `close`."""

    def __init__(self, reading: ReadingSettings, batch_size: int, device: str = "cpu") -> None:
        self._batch_size = batch_size
        self._device = _numbered(str(device))
        self._prefetcher = Prefetcher(reading, batch_size, self._device)

    def stream(self, jobs: Sequence[ReadJob], px: int = TILE_PX) -> Generator[TileBatch | SlideEnd]:
        """Yields each job's batches and then its `SlideEnd`, job after job. Only a job's last batch may be short.

        Every tile has `px` pixels a side. Leaving before the end closes the streamer.
        """
        batcher = _Batcher(self._batch_size, self._device, px)
        damaged, error, readers = 0, None, set()
        with closing(self._prefetcher.read(jobs, px)) as chunks:
            for decoded in chunks:
                number = decoded.chunk.job_number
                damaged += decoded.damaged
                error = error or decoded.error
                if decoded.reader:
                    readers.add(decoded.reader)
                    compute.note("decoders", decoded.reader)
                if error is None:
                    yield from batcher.add(decoded)
                if decoded.chunk.is_last:
                    rest = batcher.flush(number)
                    if error is None:
                        yield from rest
                    yield SlideEnd(number, damaged, error, "+".join(sorted(readers)))
                    damaged, error, readers = 0, None, set()

    def close(self) -> None:
        self._prefetcher.close()


def stream_tiles(
    jobs: Sequence[ReadJob], reading: ReadingSettings, batch_size: int, device: str = "cpu", px: int = TILE_PX
) -> Generator[TileBatch | SlideEnd]:
    """Does what `TileStreamer.stream` does, for a caller that has all of its jobs at once."""
    with closing(TileStreamer(reading, batch_size, device)) as streamer:
        yield from streamer.stream(jobs, px)


def _numbered(device: str) -> str:
    """Returns `cuda:N` for `cuda`, because each thread has its own current device and other threads do the decoding."""
    if device != "cuda":
        return device
    import torch

    return f"cuda:{torch.cuda.current_device()}"


class _Batcher:
    """Regroups decoded chunks into batches, which all reuse one buffer."""

    def __init__(self, size: int, device: str, px: int) -> None:
        self._size = size
        self._device = device
        self._px = px
        self._rows: list[int] = []

    @cached_property
    def _pixels(self) -> torch.Tensor:
        import torch  # This is imported late, so that the workers are already decoding while it loads.

        return torch.empty((self._size, self._px, self._px, 3), dtype=torch.uint8, device=self._device)

    def add(self, decoded: DecodedChunk) -> Iterator[TileBatch]:
        """Copies a chunk's tiles into the buffer, and yields each batch that they fill."""
        done = 0
        while decoded.pixels is not None and done < len(decoded.rows):
            held = len(self._rows)
            count = min(self._size - held, len(decoded.rows) - done)
            _copy(decoded.pixels[done : done + count], self._pixels[held : held + count])
            self._rows += decoded.rows[done : done + count].tolist()
            done += count
            if len(self._rows) == self._size:
                yield from self.flush(decoded.chunk.job_number)

    def flush(self, job: int) -> list[TileBatch]:
        """Empties the buffer. Returns its tiles as one batch, or no batch if there are none."""
        rows = np.array(self._rows, np.int64)
        self._rows.clear()
        if len(rows) == 0:
            return []
        return [TileBatch(job, rows, self._pixels[: len(rows)].permute(0, 3, 1, 2))]


def _copy(source: np.ndarray | torch.Tensor, out: torch.Tensor) -> None:
    import torch

    if out.is_cpu:
        out.numpy()[:] = np.asarray(source)  # torch's threads would spin on the decoders' cores.
        return
    tensor = torch.as_tensor(source)
    out.copy_(tensor)
    if tensor.is_cuda:
        # It came from another stream, which must not reuse its memory before this copy has run.
        tensor.record_stream(torch.cuda.current_stream(out.device))
