"""Tissue detection for one slide: `read_mask_input`, then `find_tissue`, then `select_tiles`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cdnet.errors import Refusal
from cdnet.geometry import TILE_UM
from cdnet.parallel import thread_pool
from cdnet.slides.glass import glass_colour
from cdnet.slides.jobs import MAX_TILES, IndexJob, TileIndex
from cdnet.slides.mask import SlideMask
from cdnet.slides.overview import LevelNotHeld, Overview
from cdnet.slides.patches import GRIDS, is_on_slide, patch_shares
from cdnet.slides.preview import draw_preview
from cdnet.slides.readers.base import block_means
from cdnet.slides.scale import find_scale
from cdnet.slides.slide import Slide
from cdnet.slides.strokes import Stroke, apply_strokes
from cdnet.slides.tissue import Masks, cpu_backend, find_tissue

_MASK_PX = 32
"""The side of a tile in mask pixels, of 14 µm each. It is halved until the mask fits in `_MOST_MASK_PIXELS`."""
_MOST_MASK_PIXELS = 8_000_000


@dataclass(frozen=True)
class Rules:
    """`TilingSettings`, in a form that spares workers the import of pydantic."""

    min_tissue: float
    max_ink: float
    coloured_ink: bool


@dataclass(frozen=True)
class MaskInput:
    """What is read from a slide in order to find its tissue."""

    index: TileIndex
    """The slide's size and scale, with no tiles yet."""
    overview: np.ndarray
    small: np.ndarray
    """The overview at the size of the mask. A small slide's overview is finer, for the sake of its preview."""
    mask_px: int
    """The side of a tile, in pixels of `small`."""
    glass: tuple[int, int, int]
    region: np.ndarray | None = None
    is_damaged: bool = False
    drawn: Masks | None = None
    """The masks from the slide's file in `cohort.masks`, which take the place of `find_tissue`."""
    strokes: Sequence[Stroke] = ()

    def tissue_arguments(self, rules: Rules) -> tuple[np.ndarray, tuple[int, int, int], float, bool]:
        """Returns the arguments of `find_tissue`, without the backend."""
        return self.small, self.glass, TILE_UM / self.mask_px, rules.coloured_ink


def index_slide(job: IndexJob, choice: str, threads: int, rules: Rules) -> TileIndex:
    """Runs all three steps on the CPU."""
    source = read_mask_input(job, choice, threads)
    if isinstance(source, TileIndex):
        return source
    masks = source.drawn or find_tissue(*source.tissue_arguments(rules), cpu_backend())
    return select_tiles(source, masks, rules)


def read_mask_input(job: IndexJob, choice: str, threads: int) -> MaskInput | TileIndex:
    """Reads a slide's overview. For a slide that is refused, returns a failed index with what is known so far."""
    index = TileIndex("failed")
    overview = None
    try:
        with Slide(job.path) as slide, thread_pool(threads) as pool:
            bounds = slide.bounds
            index = replace(index, width=slide.width, height=slide.height, bounds=(*bounds,))
            index = replace(index, has_icc_profile=bool(slide.source.icc_profile()))
            if slide.has_corrected_levels:
                in_use = tuple((level.index, level.downsample) for level in slide.levels)
                index = replace(index, corrected_levels=in_use)

            scale = find_scale(slide.properties, job.mpp, job.fallback_mpp)
            size = scale.tile_size
            index = replace(index, mpp=scale.mpp, mpp_source=scale.source, size=size)

            mask_px = _MASK_PX
            while bounds.width * bounds.height * (mask_px / size) ** 2 > _MOST_MASK_PIXELS:
                mask_px //= 2
            zoom = min(4, math.ceil(512 * size / mask_px / max(bounds.width, bounds.height)))
            overview = Overview(slide, size / mask_px / zoom, choice, pool, job.held_width)

        small = _without_zoom(overview.pixels, zoom)
        region, drawn = _read_annotations(job, size / mask_px, small, (bounds.x, bounds.y))
        index = replace(index, note="; ".join([*scale.notes, *overview.notes]) or None)
        glass = glass_colour(small)
        return MaskInput(index, overview.pixels, small, mask_px, glass, region, overview.is_damaged, drawn, job.strokes)
    except LevelNotHeld as missing:
        return replace(index, wanted_width=missing.args[0])
    except Refusal as refusal:
        preview = draw_preview(overview.pixels) if overview else None
        return replace(index, reason=str(refusal), preview=preview)


def _read_annotations(
    job: IndexJob, step: float, small: np.ndarray, origin: tuple[int, int]
) -> tuple[np.ndarray | None, Masks | None]:
    """Returns the slide's regions and its drawn masks, at the size of `small`. Either is None if it has no file."""
    if not (job.regions or job.mask):
        return None, None
    from cdnet.slides.regions import drawn_masks, region_mask  # Every worker would otherwise wait for shapely to load.

    height, width, _ = small.shape
    region = region_mask(job.regions, step, height, width, origin) if job.regions else None
    drawn = drawn_masks(job.mask, step, height, width, origin) if job.mask else None
    return region, drawn


def _without_zoom(overview: np.ndarray, zoom: int) -> np.ndarray:
    sides = overview.shape[:2]
    height, width = (max(zoom, side - side % zoom) for side in sides)
    return block_means(overview[:height, :width], zoom if min(sides) >= zoom else 1)


def select_tiles(source: MaskInput, masks: Masks, rules: Rules) -> TileIndex:
    """Returns the finished index. A kept tile has at least one patch in each grid, so no encoder's bag is empty."""
    index = source.index
    in_regions = masks.tissue if source.region is None else masks.tissue & source.region
    found = SlideMask(in_regions, masks.ink, index.size / source.mask_px, index.bounds[:2])
    mask = apply_strokes(found, source.strokes)
    tissue = _by_tile(mask.tissue, source)
    ink = _by_tile(mask.ink, source)
    tissue_share = tissue.mean(axis=(2, 3), dtype=np.float32)
    ink_share = ink.mean(axis=(2, 3), dtype=np.float32)
    enough = tissue_share >= rules.min_tissue
    inked = enough & (ink_share > rules.max_ink)
    passed = enough & ~inked
    if passed.sum() > MAX_TILES:
        return replace(index, reason=f"too large: {passed.sum():,} tiles is above the limit of {MAX_TILES:,} a slide.")

    xy = np.argwhere(passed)[:, ::-1].astype(np.int64) * index.size + index.bounds[:2]
    patches = {}
    for grid in GRIDS:
        has_tissue = patch_shares(tissue[passed], grid) >= rules.min_tissue
        is_clean = patch_shares(ink[passed], grid) <= rules.max_ink
        patches[grid] = has_tissue & is_clean & is_on_slide(xy, index.size, grid, index.bounds)
    has_patches = np.all([in_grid.any(axis=1) for in_grid in patches.values()], axis=0)
    kept = passed.copy()
    kept[passed] = has_patches

    tile_px = source.mask_px * len(source.overview) / len(source.small)
    preview = draw_preview(source.overview, tile_px, kept, inked)
    index = replace(index, preview=preview, mask=mask, n_inked=int(inked.sum()))
    if kept.any():
        patches = {grid: in_grid[has_patches] for grid, in_grid in patches.items()}
        return replace(index, status="ok", xy=xy[has_patches], tissue=tissue_share[kept], patches=patches)
    if source.is_damaged:
        return replace(index, reason="unreadable: stored tiles are damaged, and the rest holds no tissue.")

    if kept.size == 0:
        reason = f"the scanned area is narrower than half a tile of {TILE_UM:g} µm."
    elif passed.any():
        reason = "every patch of its tissue touches pen ink (tiling.max_ink) or lies mostly off the slide."
    elif inked.any():
        reason = "all of its tissue lies under pen ink or beside a black margin (tiling.max_ink)."
    elif tissue_share.any():
        most = tissue_share.max()
        reason = f"too little tissue: at most {most:.0%} of a tile (tiling.min_tissue is {rules.min_tissue:g})."
    elif found.tissue.any() and not mask.tissue.any():
        reason = "all of its tissue was removed in the viewer."
    elif source.drawn and not masks.tissue.any():
        reason = "its file in cohort.masks outlines no tissue."
    elif source.region is not None:
        reason = "no tissue found inside its regions."
    elif masks.tissue.any():
        reason = "its only tissue lies in a strip at the edge, narrower than half a tile."
    else:
        reason = "no tissue found."
    return replace(index, status="empty", reason=reason)


def _by_tile(mask: np.ndarray, source: MaskInput) -> np.ndarray:
    """Cuts a mask into tiles, with shape (rows, columns, px, px). It is false beyond the edge of the slide."""
    size = source.index.size
    px = source.mask_px
    _, _, width, height = source.index.bounds
    # A tile may hang over the edge by up to half: scans are cropped close, and the edge often holds tissue.
    rows, columns = ((side + size // 2) // size for side in (height, width))
    padded = np.pad(mask, ((0, px), (0, px)))[: rows * px, : columns * px]
    return padded.reshape(rows, px, columns, px).swapaxes(1, 2)
