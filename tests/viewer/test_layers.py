"""A layer's squares agree with the simplest way to draw them."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from cdnet.viewer.layers import TISSUE, MaskLayer, PatchLayer
from cdnet.viewer.squares import SQUARE_PX, Square, finest_zoom

seeds = st.integers(0, 2**16)


def as_grey(values):
    return np.repeat(np.rint(values).astype(np.uint8)[:, None], 4, axis=1)


@given(seeds, st.sampled_from([1, 2, 8, 256]), st.integers(1, 900))
def test_each_pixel_shows_the_mean_of_the_patches_over_it(seed, step, size):
    rng = np.random.default_rng(seed)
    square = Square(3000, 1111, step)
    xy = rng.integers(-size, square.side + size, (12, 2)) + np.array([square.x, square.y])
    values = rng.uniform(10, 250, len(xy))
    sums, counts = np.zeros((2, SQUARE_PX, SQUARE_PX))
    for corner, value in zip(xy - (square.x, square.y), values, strict=True):
        start = np.floor(corner / step + 0.5).astype(int)
        end = np.maximum(start + 1, np.floor((corner + size) / step + 0.5).astype(int))
        (left, top), (right, bottom) = start.clip(0), end.clip(0)
        sums[top:bottom, left:right] += value
        counts[top:bottom, left:right] += 1
    drawn = PatchLayer(xy, size, values, as_grey).draw(square)
    assert np.abs(drawn[..., 3] - sums / counts.clip(1)).max() <= 0.501


@given(st.integers(1, 500_000), st.integers(1, 500_000), st.integers(0, 10))
def test_the_squares_of_a_zoom_cover_the_scanned_area_and_no_more(width, height, zoom):
    bounds = 70, 30, width, height
    zoom = min(zoom, finest_zoom(bounds))
    side = Square.at(bounds, zoom, 0, 0).side
    columns, rows = -(-width // side), -(-height // side)
    last = Square.at(bounds, zoom, columns - 1, rows - 1)
    assert max(columns, rows) <= 2**zoom
    assert last.x + side >= 70 + width and last.y + side >= 30 + height
    assert Square.at(bounds, zoom, columns, 0) is None and Square.at(bounds, zoom, 0, rows) is None
    assert Square.at(bounds, finest_zoom(bounds), 0, 0).step == 1
    assert Square.at(bounds, finest_zoom(bounds) + 1, 0, 0) is None


def test_an_outline_does_not_follow_the_edge_of_a_square():
    layer = MaskLayer(np.ones((30, 30), bool), 50, (100, 200, 1500, 1500), TISSUE)
    inner, corner = (layer.draw(Square(100 + at, 200 + at, 1))[..., 3] for at in (SQUARE_PX, 0))
    assert 0 < inner.min() == inner.max() < 255
    assert (corner[0] == 255).all() and corner[-1, -1] == inner[0, 0]
