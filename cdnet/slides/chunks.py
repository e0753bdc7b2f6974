"""The unit of reading, a chunk: a compact block of one slide's tiles that one decoder reads."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from cdnet.slides.jobs import ReadJob

if TYPE_CHECKING:
    import torch

_BAND_ROWS = 4
CHUNK_TILES = _BAND_ROWS**2
"""A chunk is a square, so that few stored tiles lie on the border between two chunks."""


@dataclass(frozen=True)
class Chunk:
    job_number: int
    job: ReadJob
    rows: np.ndarray
    """The rows of the job's `xy` that belong to this chunk."""
    is_last: bool

    @property
    def xy(self) -> np.ndarray:
        return np.asarray(self.job.xy)[self.rows]

    @property
    def parts(self) -> np.ndarray | None:
        return None if self.job.parts is None else self.job.parts[self.rows]


@dataclass(frozen=True)
class DecodedChunk:
    chunk: Chunk
    rows: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    """The chunk's rows whose tiles are not damaged."""
    pixels: np.ndarray | torch.Tensor | None = None
    """uint8 (len(rows), px, px, 3)."""
    damaged: int = 0
    reader: str = ""
    error: str | None = None
    slot: int | None = None
    """The slot of shared memory that `pixels` occupies."""


def split_into_chunks(job_number: int, job: ReadJob, chunk_tiles: int) -> Iterator[Chunk]:
    """Yields at least one chunk. The order of the tiles depends only on their positions, so batches are repeatable."""
    x, y = np.asarray(job.xy).reshape(-1, 2).T
    order = np.lexsort((y, x, y // (_BAND_ROWS * job.size))) if len(x) else np.empty(0, np.int64)
    for start in range(0, max(1, len(order)), chunk_tiles):
        end = start + chunk_tiles
        yield Chunk(job_number, job, order[start:end], is_last=end >= len(order))
