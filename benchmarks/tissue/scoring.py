"""The detector's masks and tiles for one picture, counted against the reference masks."""

from collections import Counter

import cv2
import numpy as np

from benchmarks.tissue.labels import Labelled
from cdnet.config.tiling import TilingSettings
from cdnet.geometry import TILE_PX, TILE_UM
from cdnet.slides.detection import MaskInput, Rules, select_tiles
from cdnet.slides.glass import glass_colour
from cdnet.slides.jobs import TileIndex
from cdnet.slides.patches import patch_corners
from cdnet.slides.tissue import Masks, cpu_backend, find_tissue

_MASK_PX = 32
"""The side of a tile in mask pixels, as in tiling."""
_INKED_TILE, _TISSUE_TILE = 0.1, 0.5
"""The shares of a tile or a patch above which it counts as ink, and as tissue."""
_GRIDS = {"tiles": 1, "patches": 4}


def score(picture: Labelled) -> tuple[Counter[str], np.ndarray]:
    """Returns counts of pixels, tiles and 20× patches, and an overlay to look at."""
    zoom = picture.um_per_px * _MASK_PX / TILE_UM
    overview = cv2.resize(picture.pixels, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_CUBIC)
    ink, tissue = (_resized(mask, overview) for mask in (picture.ink, picture.tissue))
    masks, index = _detect(overview)

    counted = {
        "ink": ink,
        "ink as tissue": ink & masks.tissue,
        "tissue": tissue,
        "tissue kept": tissue & masks.tissue,
    }
    for name, grid in _GRIDS.items():
        kept = _kept(index, grid)
        ink_share, tissue_share = (_share(mask, kept.shape, _MASK_PX // grid) for mask in (ink, tissue))
        is_tissue = (tissue_share > _TISSUE_TILE) & (ink_share == 0)
        counted[name] = kept
        counted[f"inked {name}"] = kept & (ink_share > _INKED_TILE)
        counted[f"tissue {name}"] = is_tissue
        counted[f"tissue {name} kept"] = is_tissue & kept
    counts = Counter({name: int(mask.sum()) for name, mask in counted.items()})

    overlay = overview.copy()
    overlay[masks.ink] = (255, 200, 0)
    overlay[ink & masks.tissue] = (255, 0, 0)
    overlay[tissue & ~masks.tissue] = (0, 200, 255)
    for y, x in (np.argwhere(counted["tiles"]) * _MASK_PX).tolist():
        cv2.rectangle(overlay, (x, y), (x + _MASK_PX, y + _MASK_PX), (0, 120, 40))
    return counts, overlay


def _detect(overview: np.ndarray) -> tuple[Masks, TileIndex]:
    """Returns the masks and the tiles under the default settings."""
    settings = TilingSettings()
    rules = Rules(settings.min_tissue, settings.max_ink, settings.coloured_ink)
    height, width = (side * TILE_PX // _MASK_PX for side in overview.shape[:2])
    index = TileIndex("failed", size=TILE_PX, bounds=(0, 0, width, height))
    source = MaskInput(index, overview, overview, _MASK_PX, glass_colour(overview))
    masks = find_tissue(*source.tissue_arguments(rules), cpu_backend())
    return masks, select_tiles(source, masks, rules)


def _kept(index: TileIndex, grid: int) -> np.ndarray:
    """Returns which cells are kept, where a tile is `grid` cells wide."""
    _, _, width, height = index.bounds
    kept = np.zeros(((height // TILE_PX + 1) * grid, (width // TILE_PX + 1) * grid), bool)
    xy = patch_corners(index.xy, TILE_PX, grid)[index.patches[grid]] if grid in index.patches else index.xy
    columns, rows = (xy * grid // TILE_PX).T
    kept[rows, columns] = True
    return kept


def _resized(mask: np.ndarray, like: np.ndarray) -> np.ndarray:
    return cv2.resize(mask.astype(np.uint8), like.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT) > 0


def _share(mask: np.ndarray, cells: tuple[int, ...], cell_px: int) -> np.ndarray:
    rows, columns = cells
    whole = np.pad(mask, ((0, _MASK_PX), (0, _MASK_PX)))[: rows * cell_px, : columns * cell_px]
    return whole.reshape(rows, cell_px, columns, cell_px).mean(axis=(1, 3))
