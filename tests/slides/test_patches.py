"""Each patch of a tile is judged for tissue, ink, regions and lying on the slide."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cdnet.slides.detection import MaskInput, Rules, select_tiles
from cdnet.slides.jobs import TileIndex
from cdnet.slides.patches import GRIDS, patch_corners
from cdnet.slides.tissue import Masks
from tests.slides.drawing import GLASS, glass

TILE = 896
RULES = Rules(min_tissue=0.15, max_ink=0.02, coloured_ink=True)


def select(tissue, ink=None, region=None, mask_px=32, origin=(0, 0)):
    """Returns the index of a slide that has these masks."""
    height, width = tissue.shape
    index = TileIndex("failed", size=TILE, bounds=(*origin, width * TILE // mask_px, height * TILE // mask_px))
    overview = glass(width, height)
    found = MaskInput(index, overview, overview, mask_px, GLASS, region)
    return select_tiles(found, Masks(tissue, np.zeros_like(tissue) if ink is None else ink), RULES)


def mask(*areas, height=32, width=32):
    drawn = np.zeros((height, width), bool)
    for area in areas:
        drawn[area] = True
    return drawn


def kept(found, grid):
    """Returns the (column, row) of each kept patch."""
    corners = patch_corners(found.xy, found.size, grid)[found.patches[grid]] - found.bounds[:2]
    return {(x, y) for x, y in (corners * grid // found.size).tolist()}


def test_glass_is_left_out_of_a_tile():
    found = select(mask(np.s_[:8, 8:]))
    assert kept(found, 4) == {(1, 0), (2, 0), (3, 0)}
    assert kept(found, 2) == {(0, 0), (1, 0)}


def test_a_spot_of_ink_that_a_tile_may_have_costs_its_patch():
    found = select(mask(np.s_[:]), ink=mask(np.s_[9:12, 25:28]))
    assert set(np.ndindex(4, 4)) - kept(found, 4) == {(3, 1)}
    assert set(np.ndindex(2, 2)) - kept(found, 2) == {(1, 0)}


def test_tissue_outside_the_regions_is_left_out():
    found = select(mask(np.s_[:]), region=mask(np.s_[16:, :16]))
    assert kept(found, 4) == {(0, 2), (1, 2), (0, 3), (1, 3)}
    assert kept(found, 2) == {(0, 1)}


@pytest.mark.parametrize(("width", "columns"), [(16, 2), (19, 2), (20, 3), (32, 4)])
def test_a_patch_may_hang_over_the_edge_by_up_to_half(width, columns):
    found = select(mask(np.s_[:], width=width), origin=(5000, 300))
    assert kept(found, 4) == set(np.ndindex(columns, 4))


def test_a_slide_whose_every_patch_is_lost_ends_empty_and_says_why():
    found = select(mask(np.s_[:8, :24]), ink=mask(np.s_[0, :24:4]))
    assert (found.status, len(found.xy)) == ("empty", 0)
    assert found.reason.startswith("every patch of its tissue touches pen ink")


@given(
    seed=st.integers(0, 1000),
    mask_px=st.sampled_from([1, 2, 4, 32]),
    tissue=st.sampled_from([0.15, 0.3, 1]),
    ink=st.sampled_from([0, 0.02]),
)
def test_every_kept_tile_has_a_patch_in_each_grid(seed, mask_px, tissue, ink):
    rng = np.random.default_rng(seed)
    shape = rng.integers(mask_px, 4 * mask_px + 1, 2)
    found = select(rng.random(shape) < tissue, rng.random(shape) < ink, mask_px=mask_px)
    assert (found.status == "ok") == (len(found.xy) > 0) == (found.reason is None)
    for grid in GRIDS if len(found.xy) else ():
        assert found.patches[grid].shape == (len(found.xy), grid**2)
        assert found.patches[grid].any(axis=1).all()
