"""`cdnet.read_tiles`, which decodes one slide's tiles in threads of the caller's process."""

from __future__ import annotations

import os
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cdnet.errors import Refusal
from cdnet.parallel import map_ahead, thread_pool, usable_cores
from cdnet.slides.jobs import MAX_TILES
from cdnet.slides.readers.base import Damaged
from cdnet.slides.scale import find_scale
from cdnet.slides.slide import Slide
from cdnet.slides.tiles import TILE_SHAPE, TileReader

if TYPE_CHECKING:
    import torch


def read_tiles(
    path: str | os.PathLike[str],
    xy: ArrayLike,
    *,
    mpp: float | None = None,
    batch_size: int = 8,
    apply_icc: bool = False,
) -> Iterator[torch.Tensor]:
    """Yields the 448 µm tiles at the level-0 corners `xy` (N, 2), in order, as uint8 CPU tensors (B, 3, 896, 896).

    `mpp` overrides the slide's µm per pixel, and `apply_icc` converts from its ICC profile, if it has one, to sRGB.
    The caller may keep the batches. Raises `Refusal` for an unreadable slide, an unknown scale, a tile that lies
    off the slide and a tile that touches damaged data.
    """
    import torch

    if batch_size < 1:
        raise Refusal(f"batch_size must be at least 1, not {batch_size}.")
    corners = _corners(xy)
    cores = usable_cores()
    try:
        # Threads suffice, since the decoders release the GIL. They start at once, and share one cache.
        with Slide(os.fspath(path), lazy=True) as slide, thread_pool(cores) as pool:
            tiles = TileReader(slide, find_scale(slide.properties, mpp).tile_size, apply_icc=apply_icc)
            off = ((corners <= -tiles.size) | (corners >= (slide.width, slide.height))).any(axis=1)
            if off.any():
                corner = tuple(corners[off][0].tolist())
                raise Refusal(f"the tile at {corner} lies off the slide, which is {slide.width} by {slide.height} px.")

            tiles.expect(corners)
            steps = _steps(tiles, corners, batch_size, cores)
            for batch in map_ahead(pool, _ReadStep.run, steps, batch_size + 2 * cores):
                if batch is not None:
                    yield torch.from_numpy(batch).permute(0, 3, 1, 2)
    except Refusal as refusal:
        raise Refusal(f"{path}: {refusal}") from refusal


class _ReadStep(NamedTuple):
    """The work of one thread on one tile, or on a strip of it."""

    corner: tuple[int, int]
    work: Callable[[], None]
    completes: np.ndarray | None
    """The batch, if this is its last step."""

    def run(self) -> np.ndarray | None:
        try:
            self.work()
        except Damaged as error:
            raise Refusal(f"the tile at {self.corner} is damaged: {error}.") from error
        return self.completes


def _steps(tiles: TileReader, corners: np.ndarray, batch_size: int, cores: int) -> Iterator[_ReadStep]:
    # Fresh pages cost a tenth of a JPEG decode, so a batch's memory is reused once the caller has let go of it.
    spare: deque[np.ndarray] = deque(maxlen=2)
    for start in range(0, len(corners), batch_size):
        xy = corners[start : start + batch_size].tolist()
        memory = spare.pop() if spare else np.empty((len(xy), *TILE_SHAPE), np.uint8)
        batch = np.asarray(memory[: len(xy)].data)  # The memoryview makes every view of `batch` keep it alive.
        weakref.finalize(batch, spare.append, memory)
        for row, (x, y) in enumerate(xy):
            # The last few tiles are split among the threads, so that no core idles at the end.
            if cores > 1 and start + row >= len(corners) - cores:
                *strips, last = tiles.strips(x, y, batch[row])
                yield from (_ReadStep((x, y), strip, None) for strip in strips)
            else:
                last = partial(tiles.read, x, y, batch[row])
            yield _ReadStep((x, y), last, batch if row == len(xy) - 1 else None)


def _corners(xy: ArrayLike) -> np.ndarray:
    corners = np.asarray(xy)
    if corners.size == 0:
        return np.empty((0, 2), np.int64)
    if corners.ndim != 2 or corners.shape[1] != 2:
        raise Refusal(f"xy must hold (x, y) corners, in shape (N, 2), not {corners.shape}.")
    if len(corners) > MAX_TILES:
        raise Refusal(f"xy has {len(corners):,} corners, above the limit of {MAX_TILES:,} tiles a slide.")
    in_range = corners.dtype.kind in "iuf" and (np.abs(corners.astype(float)) <= 2**53).all()
    if not in_range or (corners % 1).any():
        raise Refusal("xy must hold whole numbers of level-0 pixels.")
    return corners.astype(np.int64)
