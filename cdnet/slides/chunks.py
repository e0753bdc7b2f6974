"""The unit of reading: a compact patch of one slide's tiles, handed to one decoder."""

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
"""A square, so that few stored tiles lie on the seam between two decoders."""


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


def split(number: int, job: ReadJob, tiles: int) -> Iterator[Chunk]:
    """At least one chunk. The order of the tiles depends on their positions alone, so batches are repeatable."""
    x, y = np.asarray(job.xy).reshape(-1, 2).T
    order = np.lexsort((y, x, y // (_BAND_ROWS * job.size))) if len(x) else np.empty(0, np.int64)
    for start in range(0, max(1, len(order)), tiles):
        yield Chunk(number, job, order[start : start + tiles], start + tiles >= len(order))
