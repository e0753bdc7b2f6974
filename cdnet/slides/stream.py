"""Tiles as batches of tensors, decoded in parallel ahead of the consumer."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from cdnet.errors import Refusal
from cdnet.slides.chunks import CHUNK_TILES, ChunkReader, Piece, split
from cdnet.slides.jobs import ReadJob, SlideEnd, TileBatch
from cdnet.slides.parallel import map_ahead, thread_pool, usable_cores
from cdnet.slides.readers.base import Damaged
from cdnet.slides.scale import find_scale
from cdnet.slides.slide import Slide
from cdnet.slides.tiles import TILE_SHAPE, TileReader

if TYPE_CHECKING:
    import torch

    from cdnet.config.tiling import ReadingSettings


def stream_tiles(
    jobs: Sequence[ReadJob], reading: ReadingSettings, batch_size: int, device: str = "cpu"
) -> Iterator[TileBatch | SlideEnd]:
    """Each job's batches and then its `SlideEnd`, job after job. Only a job's last batch may be short.

    Decoders run in worker processes, so a crash or a hang costs only that job.
    """
    _require_batch_size(batch_size)
    if not jobs:
        return
    total = sum(len(job.xy) for job in jobs)
    workers = max(1, min(reading.workers or usable_cores(), total))
    chunk_tiles = max(1, min(CHUNK_TILES, total // workers))
    with ExitStack() as stack:
        reader = ChunkReader(reading, workers, chunk_tiles, batch_size, device)
        pool = stack.enter_context(thread_pool(reader.threads))
        stack.callback(reader.close)  # Before the pool is left, so that its threads are not waited for in vain.
        chunks = (chunk for number, job in enumerate(jobs) for chunk in split(number, job, chunk_tiles))
        pieces = map_ahead(pool, reader.read, chunks, reader.ahead)
        batcher = _Batcher(min(batch_size, max(len(job.xy) for job in jobs)), device)
        damaged, error, names = 0, None, set()
        for piece in pieces:
            chunk = piece.chunk
            damaged += piece.damaged
            error = error or piece.error
            names |= {piece.reader} - {""}
            if error is None:
                yield from batcher.add(piece)
            reader.release(piece)
            if chunk.is_last:
                last = batcher.flush(chunk.number)
                if last and error is None:
                    yield last
                yield SlideEnd(chunk.number, damaged, error, "+".join(sorted(names)))
                damaged, error, names = 0, None, set()


class _Batcher:
    """Regroups pieces into batches, in one buffer that is used again and again."""

    def __init__(self, size: int, device: str) -> None:
        import torch

        self._pixels = torch.empty((size, *TILE_SHAPE), dtype=torch.uint8, device=device)
        self._rows: list[int] = []

    def add(self, piece: Piece) -> Iterator[TileBatch]:
        done = 0
        while done < len(piece.rows):
            held = len(self._rows)
            count = min(len(self._pixels) - held, len(piece.rows) - done)
            piece.copy_to(self._pixels[held : held + count], done)
            self._rows += piece.rows[done : done + count].tolist()
            done += count
            if len(self._rows) == len(self._pixels) and (batch := self.flush(piece.chunk.number)):
                yield batch

    def flush(self, job: int) -> TileBatch | None:
        rows, self._rows = np.array(self._rows, np.int64), []
        return TileBatch(job, rows, self._pixels[: len(rows)].permute(0, 3, 1, 2)) if len(rows) else None


def read_tiles(
    path: str | os.PathLike[str], xy: ArrayLike, *, mpp: float | None = None, batch_size: int = 8
) -> Iterator[torch.Tensor]:
    """The 448 µm tiles at the level-0 corners `xy` (N, 2), in order, as uint8 CPU tensors (B, 3, 896, 896).

    `mpp` overrides the slide's µm per pixel. Batches are the caller's to keep. Raises `Refusal` for an unreadable
    slide, an unknown scale, a tile that lies off the slide and a tile that touches damaged data.
    """
    import torch

    _require_batch_size(batch_size)
    corners = _corners(xy)
    try:
        # Threads, not processes: the decoders release the GIL, nothing has to start, and seams are shared.
        with Slide(os.fspath(path)) as slide, thread_pool(cores := usable_cores()) as pool:
            tiles = TileReader(slide, find_scale(slide.properties, mpp).tile_size)
            off = ((corners <= -tiles.size) | (corners >= (slide.width, slide.height))).any(axis=1)
            if off.any():
                corner = tuple(corners[off][0].tolist())
                raise Refusal(f"the tile at {corner} lies off the slide, of {slide.width} by {slide.height} px.")

            def read(task: tuple[int, int, np.ndarray, int]) -> tuple[np.ndarray, int]:
                x, y, batch, row = task
                try:
                    tiles.read(x, y, batch[row])
                except Damaged as error:
                    raise Refusal(f"the tile at ({x}, {y}) is damaged: {error}.") from error
                return batch, row

            for batch, row in map_ahead(pool, read, _tasks(corners, batch_size), batch_size + 2 * cores):
                if row == len(batch) - 1:
                    yield torch.from_numpy(batch).permute(0, 3, 1, 2)
    except Refusal as refusal:
        raise Refusal(f"{path}: {refusal}") from refusal


def _tasks(corners: np.ndarray, batch_size: int) -> Iterator[tuple[int, int, np.ndarray, int]]:
    for start in range(0, len(corners), batch_size):
        some = corners[start : start + batch_size].tolist()
        batch = np.empty((len(some), *TILE_SHAPE), np.uint8)
        yield from ((x, y, batch, row) for row, (x, y) in enumerate(some))


def _corners(xy: ArrayLike) -> np.ndarray:
    corners = np.asarray(xy)
    if corners.size == 0:
        return np.empty((0, 2), np.int64)
    if corners.ndim != 2 or corners.shape[1] != 2:
        raise Refusal(f"xy must hold (x, y) corners, in shape (N, 2), not {corners.shape}.")
    if corners.dtype.kind not in "iuf" or not np.isfinite(corners).all() or (corners % 1).any():
        raise Refusal("xy must hold whole numbers of level-0 pixels.")
    return corners.astype(np.int64)


def _require_batch_size(batch_size: int) -> None:
    if batch_size < 1:
        raise Refusal(f"batch_size must be at least 1, not {batch_size}.")
