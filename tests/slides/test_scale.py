import cv2
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from cdnet.errors import Refusal
from cdnet.slides import overview, slide
from cdnet.slides.readers.choose import best_level
from cdnet.slides.resample import resample, resampling_matrix, window
from cdnet.slides.scale import find_scale
from tests.slides.drawing import cells, error, glass, index, paint, read, reference, texture, write_leica, write_slide


@pytest.mark.parametrize(
    ("tags", "override", "expected"),
    [
        ({"mpp": 0.5, "power": 20}, None, (0.5, "metadata", None)),
        ({"mpp": None, "power": 20}, None, (0.5, "objective_power", None)),
        ({"mpp": None}, 0.5, (0.5, "override", None)),
        ({"mpp": 0.5, "power": 40}, None, (0.5, "metadata", "objective power 40× disagrees with 0.5 µm per pixel")),
        ({"mpp": 352.8}, 0.5, (0.5, "override", "the metadata's 352.8 µm per pixel was overridden")),
        ({"mpp": 0.5, "aperio": False}, None, (0.5, "metadata", None)),
    ],
)
def test_the_source_of_the_scale_is_recorded(tmp_path, tags, override, expected):
    found = index(write_slide(tmp_path / "a.tif", texture(900, 900), **tags), override)
    assert (found.status, found.size) == ("ok", 896)
    assert (found.mpp, found.mpp_source, found.note) == expected


@pytest.mark.parametrize("mpp", [None, 0, -0.25, 0.025, 352.8])
def test_a_missing_or_implausible_scale_fails_the_slide(tmp_path, mpp):
    path = write_slide(tmp_path / "a.svs", texture(300, 300), mpp, power=None if mpp is None else 20)
    cause = "no scale" if mpp is None else f"gives {mpp:g} µm"
    found = index(path)
    assert found.status == "failed" and cause in found.reason and "tiling.mpp" in found.reason
    with pytest.raises(Refusal, match=rf"a\.svs.*{cause}"):
        read(path, [(0, 0)])


def test_overrides_and_pixel_shapes_are_checked_too():
    for override in (40, float("nan")):
        with pytest.raises(Refusal, match="the override gives"):
            find_scale({}, override)
    with pytest.raises(Refusal, match="not square"):
        find_scale({"openslide.mpp-x": "0.25", "openslide.mpp-y": "0.5"})


@pytest.mark.parametrize(("mpp", "power"), [(0.25, 40), (0.25, 20), (0.2528, 40), (0.265, 40), (0.37, 20), (0.526, 20)])
def test_the_same_tissue_gives_the_same_tile_at_any_scale(tmp_path, mpp, power):
    at_20x, size = paint(glass(1792, 896), 896, 0, 896, 896), round(448 / mpp)
    scan = cv2.resize(at_20x, (2 * size, size), interpolation=cv2.INTER_CUBIC)
    path = write_slide(tmp_path / "a.svs", scan, mpp, power, tile=240)
    found = index(path)
    assert (found.size, found.xy.tolist()) == (size, [[size, 0]])
    assert error(read(path, found.xy)[0], at_20x[:, 896:]) < 1


@pytest.mark.parametrize(("levels", "mpp"), [((1, 4, 16), 0.125), ((1, 4, 8), 0.125), ((1, 2, 8), 0.25)])
def test_a_far_mark_keeps_its_place_on_levels_of_uneven_size(tmp_path, levels, mpp):
    picture, size = glass(4099), round(448 / mpp)
    picture[4000:4048, 3960:4008] = 0
    path = write_slide(tmp_path / "a.svs", picture, mpp, levels=levels)
    with slide.Slide(path) as opened:
        assert best_level(opened, size / 896).index == 1
    corner = 4099 - size
    darkness = np.clip(230.0 - read(path, [(corner, corner)])[0, ..., 1], 0, None)
    centre = [np.average(np.arange(896) + 0.5, weights=darkness.sum(axis)) * size / 896 + corner for axis in (0, 1)]
    assert centre == pytest.approx([3984, 4024], abs=0.5)


def test_bounds_anchor_the_grid_and_margins_are_white(tmp_path):
    path = write_leica(tmp_path / "a.scn", paint(glass(1792), 896, 0, 896, 896), 1000, 1500, 4096)
    found = index(path)
    assert (found.bounds, found.xy.tolist()) == ((1000, 1500, 1792, 1792), [[1896, 1500]])
    [tile] = read(path, [(2300, 1100)])
    assert (tile[:399] == 255).all() and (tile[:, 493:] == 255).all()
    assert error(tile, reference(path, 2300, 1100, 896)) < 0.1


def test_a_tile_may_hang_over_the_edge_by_half(tmp_path):
    path = write_slide(tmp_path / "a.svs", texture(896 + 500, 896 + 400))
    found = index(path)
    assert cells(found) == {(0, 0), (1, 0)}
    assert found.tissue == pytest.approx([1, 500 / 896], abs=0.04)
    assert (read(path, found.xy)[1, :, 500:] == 255).all()
    assert "narrower than half a tile" in index(write_slide(tmp_path / "b.svs", texture(2000, 9))).reason


@pytest.mark.parametrize("codec", ["jpeg", "33005", "deflate"])
def test_sampling_a_lone_level_finds_the_same_tiles(tmp_path, monkeypatch, codec):
    picture = paint(paint(glass(3584, 1792), 100, 60, 1500, 1000), 2900, 1100, 500, 500)
    path = write_slide(tmp_path / "a.tif", picture, codec=codec, tile=128)
    exact = index(path)
    monkeypatch.setattr(overview, "_MOST_DECODES", 16)
    sampled = index(path)
    assert "sample" in sampled.note and exact.note is None
    assert cells(exact) >= {(0, 0), (1, 0), (3, 1)} and len(cells(sampled) ^ cells(exact)) <= 1
    assert cells(sampled) >= {(0, 0), (1, 0), (3, 1)}


def test_a_slide_above_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(slide, "MAX_SIDE", 500)
    assert "above the limit of 500" in index(write_slide(tmp_path / "a.svs", glass(600, 100))).reason


@given(st.integers(-99, 9999), st.integers(0, 9999), st.floats(0.45, 1.8), st.sampled_from([1, 2, 2.0005, 4]))
@example(0, 0, 0.99609375, 4)
def test_resampling_puts_each_pixel_where_it_belongs(x, y, ratio, step):
    size = round(64 * ratio * step)
    box, start = window(x, y, size, step)
    across, down = np.meshgrid(np.arange(box.width) + 0.5, np.arange(box.height) + 0.5)
    ramps = np.stack([across, down], axis=-1).astype(np.float32)
    positions = (resample(ramps, start, size / 64 / step, np.empty((64, 64, 2), np.float32)) + np.array(box[:2])) * step
    centres = (np.arange(64) + 0.5) * size / 64
    assert np.abs(positions[32, :, 0] - x - centres)[6:-6].max() < 0.1 * step
    assert np.abs(positions[:, 32, 1] - y - centres)[6:-6].max() < 0.1 * step


@pytest.mark.parametrize("size", [1591, 1772, 1773, 1790, 1791, 1792, 1793, 1794, 1817, 2422])
@pytest.mark.parametrize("x", [0, 7])
def test_matrices_resample_as_filters_do(x, size):
    box, start = window(x, 0, size, 2)
    pixels = np.random.default_rng(x).random((box.height, box.width), np.float32)
    across, down = (resampling_matrix(n, offset, size / 1792, 896) for n, offset in zip(box[2:], start, strict=True))
    assert (
        np.abs(down @ pixels @ across.T - resample(pixels, start, size / 1792, np.empty((896, 896), np.float32)))[
            4:-4, 4:-4
        ].max()
        < 2e-3
    )
