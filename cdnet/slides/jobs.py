"""What goes into tiling and reading, and what comes out. All lengths are level-0 pixels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from cdnet.geometry import TILE_PX
from cdnet.slides.mask import SlideMask
from cdnet.slides.strokes import Stroke

if TYPE_CHECKING:
    import torch

MAX_TILES = 1_000_000
"""The most tiles that one slide may have."""


@dataclass(frozen=True)
class IndexJob:
    path: str
    mpp: float | None = None
    """A scale that overrides the slide's metadata."""
    regions: str | None = None
    """A file of annotations. Only tissue inside them counts."""
    mask: str | None = None
    """A file of annotations that outline the tissue, which is then not detected."""
    held_width: int | None = None
    """If the file is a partial copy, the width of the largest level whose stored tiles it holds."""
    fallback_mpp: float | None = None
    """The scale to use if the slide states none."""
    strokes: Sequence[Stroke] = ()
    """What is drawn on the mask last of all."""


@dataclass(frozen=True)
class TileIndex:
    status: Literal["ok", "empty", "failed"]
    reason: str | None = None
    """Why the slide is empty or failed."""
    mpp: float | None = None
    mpp_source: str | None = None
    """`metadata`, `objective_power` or `override`."""
    note: str | None = None
    """What a reader of the results should know, such as an objective power that disagrees with the scale."""
    width: int = 0
    height: int = 0
    size: int = 0
    """The side of a tile."""
    xy: np.ndarray = field(default_factory=lambda: np.empty((0, 2), np.int64))
    """(N, 2) top-left corners, row by row."""
    tissue: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))
    """(N,) share of each tile that is tissue."""
    patches: dict[int, np.ndarray] = field(default_factory=dict)
    """For each of `patches.GRIDS`, (N, grid²): which patches of each tile are kept. Empty if there are no tiles."""
    mask: SlideMask | None = None
    n_inked: int = 0
    """The number of tissue tiles that were dropped for pen ink."""
    preview: bytes | None = None
    """A small JPEG of the scanned area, with the kept tiles outlined."""
    bounds: tuple[int, int, int, int] = (0, 0, 0, 0)
    """x, y, width and height of the scanned area: what the preview shows, and where QuPath puts its origin."""
    wanted_width: int | None = None
    """The width of the level that a partial copy lacks, if tiling failed only for that reason."""
    corrected_levels: tuple[tuple[int, float], ...] = ()
    """The number and downsample of each level in use, if they are not what OpenSlide reports."""
    has_icc_profile: bool = False


class LevelRule(NamedTuple):
    """Which pyramid levels may be read. A step is the side of a level's pixel."""

    step: float
    """The step of the encoder's scale. Neither a level nor a decoder's own, crude reduction may go beyond it."""
    trusted_step: float
    """A level with a larger step than this is read only if it shows the same picture as a trusted one."""
    probes: tuple[tuple[int, int], ...] = ()
    """Points at which the two are compared."""


class TileSource(NamedTuple):
    """All that decides how a slide's tiles are decoded: squares of `size` become tiles of `px`."""

    path: str
    size: int
    px: int = TILE_PX
    levels: LevelRule | None = None
    """By default, the coarsest level that has `px` pixels along a tile."""
    apply_icc: bool = False


@dataclass(frozen=True)
class ReadJob:
    path: str
    xy: np.ndarray
    size: int
    levels: LevelRule | None = None
    apply_icc: bool = False
    parts: np.ndarray | None = None
    """(N, 4): the left, top, right and bottom of the part of each tile that is needed. The rest may hold anything."""

    def source(self, px: int) -> TileSource:
        return TileSource(self.path, self.size, px, self.levels, self.apply_icc)


@dataclass(frozen=True)
class TileBatch:
    job: int
    rows: np.ndarray
    """Which rows of the job's `xy` these are. Tiles come in the order that is quickest to read."""
    pixels: torch.Tensor
    """uint8 (B, 3, px, px), channels last in memory. Valid until the next item is pulled."""


@dataclass(frozen=True)
class SlideEnd:
    job: int
    damaged: int
    """The number of tiles that were left out because they touch a stored tile that cannot be decoded."""
    error: str | None
    """Why the slide could not be read to its end. Its batches so far should be thrown away."""
    reader: str
    """The readers that read the slide, joined by `+`."""
