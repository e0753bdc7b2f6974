"""Tiles as batches of tensors, decoded in parallel ahead of the consumer."""

from __future__ import annotations

import os
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cdnet.errors import Refusal
from cdnet.geometry import TILE_PX
from cdnet.parallel import map_ahead, thread_pool, usable_cores
from cdnet.slides.chunks import Piece
from cdnet.slides.jobs import MAX_TILES, ReadJob, SlideEnd, TileBatch
from cdnet.slides.prefetch import prefetch
from cdnet.slides.readers.base import Damaged
from cdnet.slides.scale import find_scale
from cdnet.slides.slide import Slide
from cdnet.slides.tiles import TILE_SHAPE, TileReader

if TYPE_CHECKING:
    import torch

    from cdnet.config.tiling import ReadingSettings


def stream_tiles(
    jobs: Sequence[ReadJob], reading: ReadingSettings, batch_size: int, device: str = "cpu", px: int = TILE_PX
) -> Generator[TileBatch | SlideEnd]:
    """Each job's batches and then its `SlideEnd`, job after job. Only a job's last batch may be short.

    Decoders run in worker processes, so a crash or a hang costs only that job. A `px` below 896 gives the same
    squares of tissue at a coarser scale, from the smallest level that has it.
    """
    _require_batch_size(batch_size)
    if not jobs:
        return
    device = _numbered(str(device))
    batcher = _Batcher(min(batch_size, max(len(job.xy) for job in jobs)), device, px)
    damaged, error, names = 0, None, set()
    with closing(prefetch(jobs, reading, batch_size, device, px)) as pieces:
        for piece in pieces:
            damaged += piece.damaged
            error = error or piece.error
            names |= {piece.reader} - {""}
            if error is None:
                yield from batcher.add(piece)
            if piece.chunk.is_last:
                last = batcher.flush(piece.chunk.number)
                if last and error is None:
                    yield last
                yield SlideEnd(piece.chunk.number, damaged, error, "+".join(sorted(names)))
                damaged, error, names = 0, None, set()


def _numbered(device: str) -> str:
    """The current CUDA device belongs to a thread, and other threads do the decoding."""
    if device != "cuda":
        return device
    import torch

    return f"cuda:{torch.cuda.current_device()}"


class _Batcher:
    """Regroups pieces into batches, in one buffer that is used again and again."""

    def __init__(self, size: int, device: str, px: int) -> None:
        self._size, self._device, self._px = size, device, px
        self._rows: list[int] = []

    @cached_property
    def _pixels(self) -> torch.Tensor:
        import torch  # Late, so that the workers are already decoding while it loads.

        return torch.empty((self._size, self._px, self._px, 3), dtype=torch.uint8, device=self._device)

    def add(self, piece: Piece) -> Iterator[TileBatch]:
        done = 0
        while piece.pixels is not None and done < len(piece.rows):
            held = len(self._rows)
            count = min(self._size - held, len(piece.rows) - done)
            _copy(piece.pixels[done : done + count], self._pixels[held : held + count])
            self._rows += piece.rows[done : done + count].tolist()
            done += count
            if len(self._rows) == self._size and (batch := self.flush(piece.chunk.number)):
                yield batch

    def flush(self, job: int) -> TileBatch | None:
        rows, self._rows = np.array(self._rows, np.int64), []
        return TileBatch(job, rows, self._pixels[: len(rows)].permute(0, 3, 1, 2)) if len(rows) else None


def _copy(source: np.ndarray | torch.Tensor, out: torch.Tensor) -> None:
    import torch

    if out.is_cpu:
        out.numpy()[:] = np.asarray(source)  # Not by torch, whose threads would spin on the decoders' cores.
        return
    tensor = torch.as_tensor(source)
    out.copy_(tensor)
    if tensor.is_cuda:
        # It came from another stream, which must not reuse its memory before this copy has run.
        tensor.record_stream(torch.cuda.current_stream(out.device))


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
        with Slide(os.fspath(path), lazy=True) as slide, thread_pool(cores := usable_cores()) as pool:
            tiles = TileReader(slide, find_scale(slide.properties, mpp).tile_size)
            off = ((corners <= -tiles.size) | (corners >= (slide.width, slide.height))).any(axis=1)
            if off.any():
                corner = tuple(corners[off][0].tolist())
                raise Refusal(f"the tile at {corner} lies off the slide, of {slide.width} by {slide.height} px.")

            tiles.expect(corners)
            tasks = _tasks(tiles, corners, batch_size, cores)
            for batch in map_ahead(pool, _Task.run, tasks, batch_size + 2 * cores):
                if batch is not None:
                    yield torch.from_numpy(batch).permute(0, 3, 1, 2)
    except Refusal as refusal:
        raise Refusal(f"{path}: {refusal}") from refusal


class _Task(NamedTuple):
    corner: tuple[int, int]
    work: Callable[[], None]
    completes: np.ndarray | None
    """The batch of which this is the last task."""

    def run(self) -> np.ndarray | None:
        try:
            self.work()
        except Damaged as error:
            raise Refusal(f"the tile at {self.corner} is damaged: {error}.") from error
        return self.completes


def _tasks(tiles: TileReader, corners: np.ndarray, batch_size: int, cores: int) -> Iterator[_Task]:
    # Fresh pages cost a tenth of a JPEG decode, so a batch's memory is used again once the caller has let go of it.
    spare: deque[np.ndarray] = deque(maxlen=2)
    for start in range(0, len(corners), batch_size):
        some = corners[start : start + batch_size].tolist()
        memory = spare.pop() if spare else np.empty((len(some), *TILE_SHAPE), np.uint8)
        batch = np.asarray(memory[: len(some)].data)  # By way of a memoryview, so that every view keeps `batch` alive.
        weakref.finalize(batch, spare.append, memory)
        for row, (x, y) in enumerate(some):
            # The last tiles are shared out, so that no core idles at the end, nor when there are few.
            is_late = cores > 1 and start + row >= len(corners) - cores
            *first, last = tiles.strips(x, y, batch[row]) if is_late else [partial(tiles.read, x, y, batch[row])]
            yield from (_Task((x, y), work, None) for work in first)
            yield _Task((x, y), last, batch if row == len(some) - 1 else None)


def _corners(xy: ArrayLike) -> np.ndarray:
    corners = np.asarray(xy)
    if corners.size == 0:
        return np.empty((0, 2), np.int64)
    if corners.ndim != 2 or corners.shape[1] != 2:
        raise Refusal(f"xy must hold (x, y) corners, in shape (N, 2), not {corners.shape}.")
    if len(corners) > MAX_TILES:
        raise Refusal(f"xy has {len(corners):,} corners, above the limit of {MAX_TILES:,} tiles a slide.")
    if corners.dtype.kind not in "iuf" or not (np.abs(corners.astype(float)) <= 2**53).all() or (corners % 1).any():
        raise Refusal("xy must hold whole numbers of level-0 pixels.")
    return corners.astype(np.int64)


def _require_batch_size(batch_size: int) -> None:
    if batch_size < 1:
        raise Refusal(f"batch_size must be at least 1, not {batch_size}.")
