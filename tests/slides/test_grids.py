"""Which grid an encoder gets, where that grid lies on a slide, and which pixels each patch has."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cdnet.config.layout import PatchLayout, tile_spec
from cdnet.config.tiling import TilingSettings
from cdnet.errors import Refusal
from cdnet.geometry import TileSpec
from cdnet.slides.cutting import cut
from cdnet.slides.mask import SlideMask
from cdnet.slides.placement import TooManyPatches, place
from cdnet.slides.slide import Slide
from cdnet.slides.tiles import TileReader
from tests.slides.drawing import texture, write_slide

CDNET, REGIONS = PatchLayout(2, "cdnet"), PatchLayout(2, "cdnet-regions")


def published(mpp, input_px=224):
    return PatchLayout(mpp, input_px=input_px, direct=True)


@pytest.mark.parametrize(
    ("networks", "settings", "patch_um", "grid", "px", "is_standard"),
    [
        ([CDNET], {}, 448, 1, 896, True),
        ([REGIONS], {}, 112, 4, 896, True),
        ([PatchLayout(2)], {}, 448, 1, 896, True),  # as 0.3.0 stored a published encoder at 5×
        ([published(2)], {}, 448, 1, 224, True),
        ([published(0.5)], {}, 112, 4, 896, True),
        ([published(0.5, 448)], {}, 224, 2, 896, True),
        ([published(0.5, 518)], {}, 259, 1, 518, False),
        ([published(0.5)], {"patch_px": 256}, 128, 4, 896, False),
        ([published(0.5)], {"patch_px": 128}, 64, 8, 1024, False),
        ([published(0.5)], {"overlap": 0.5}, 112, 8, 1008, False),
        ([CDNET, published(0.5)], {}, 112, 4, 896, True),
        ([published(0.5, 256), published(1, 256)], {}, 128, 4, 1024, False),
    ],
)
def test_the_grid_of_an_encoder(networks, settings, patch_um, grid, px, is_standard):
    spec = tile_spec(networks, TilingSettings(**settings))
    assert (spec.patch_um, spec.grid, spec.px, spec.is_standard) == (patch_um, grid, px, is_standard)


@pytest.mark.parametrize(
    ("networks", "settings", "cause"),
    [
        ([CDNET], {"patch_px": 256}, "for published encoders"),
        ([CDNET, published(0.25)], {}, "other half of a fusion"),
        ([published(0.5), published(0.5, 518)], {}, "112 and 259 µm"),
        ([published(0.5), published(2)], {"overlap": 0.5}, "same size"),
    ],
)
def test_a_grid_that_cannot_be_is_refused(networks, settings, cause):
    with pytest.raises(Refusal, match=cause):
        tile_spec(networks, TilingSettings(**settings))


@given(
    seed=st.integers(0, 99),
    size=st.integers(4, 40),
    overlap=st.sampled_from([0, 0.1, 0.5, 0.9]),
    grid=st.integers(1, 4),
)
def test_the_kept_patches_are_those_that_counting_pixels_finds(seed, size, overlap, grid):
    kinds = np.random.default_rng(seed).choice(3, (9, 13), p=(0.6, 0.35, 0.05))
    mask = SlideMask(kinds == 1, kinds == 2, step=5)
    spec = TileSpec(size * 0.5, 224, grid, overlap)
    placement = place(spec, mask, 0.5, (100, 7, 65, 45), min_tissue=0.3001, max_ink=0.0201)

    pixels = np.pad(kinds.repeat(5, 0).repeat(5, 1), (0, size))
    stride = max(1, round(size * (1 - overlap)))
    expected = set()
    for x in range(0, int(65 - size / 2) + 1, stride):
        for y in range(0, int(45 - size / 2) + 1, stride):
            patch = pixels[y : y + size, x : x + size]
            if np.mean(patch == 1) >= 0.3001 and np.mean(patch == 2) <= 0.0201:
                expected.add((100 + x, 7 + y))
    corners = placement.patch_corners(placement.xy, placement.kept)
    assert sorted(map(tuple, corners.tolist())) == sorted(expected)
    assert placement.patch_size == size and placement.kept.any(axis=(1, 2)).all()


def test_a_grid_of_too_many_patches_is_refused():
    mask = SlideMask(np.ones((2, 2), bool), np.zeros((2, 2), bool), 50_000)
    with pytest.raises(TooManyPatches, match="less overlap"):
        place(TileSpec(16, 32, 8, 0.9), mask, 0.5, (0, 0, 100_000, 100_000), 0.15, 0.02)


@pytest.fixture(scope="module")
def slide(tmp_path_factory):
    with Slide(write_slide(tmp_path_factory.mktemp("grids") / "a.svs", texture(700, 700), tile=64)) as opened:
        yield opened


@given(seed=st.integers(0, 99), mpp=st.floats(0.2, 0.9), overlap=st.sampled_from([0, 0.3]))
def test_decoding_only_around_the_kept_patches_changes_none_of_their_pixels(slide, seed, mpp, overlap):
    spec = TileSpec(32, 56, 4, overlap)
    tissue = np.random.default_rng(seed).random((20, 20)) < 0.03
    placement = place(spec, SlideMask(tissue, tissue & False, 35), mpp, (0, 0, 700, 700), 0.01, 0)
    reader = TileReader(slide, placement.size, px=spec.px)
    for (x, y), part, kept in zip(placement.xy.tolist(), placement.parts().tolist(), placement.kept, strict=True):
        whole, partial = tiles = np.zeros((2, spec.px, spec.px, 3), np.uint8)
        reader.read(x, y, whole)
        reader.read(x, y, partial, part)
        both = cut(torch.from_numpy(tiles).permute(0, 3, 1, 2), spec, np.argwhere([kept, kept]))
        assert torch.equal(*both.chunk(2))


def test_a_mask_is_stored_exactly(tmp_path):
    kinds = np.random.default_rng(0).integers(3, size=(5, 7))
    SlideMask(kinds == 1, kinds == 2, 1771 / 32).save(tmp_path / "mask.png")
    mask = SlideMask.load(tmp_path / "mask.png")
    assert (mask.tissue + 2 * mask.ink == kinds).all() and mask.step == 1771 / 32


def test_overlapping_patches_are_cut_from_their_own_places():
    spec = TileSpec(4, 8, grid=3, overlap=0.25)
    tiles = torch.randint(256, (2, spec.px, spec.px, 3), dtype=torch.uint8).permute(0, 3, 1, 2)
    first, second = cut(tiles, spec, np.array([(0, 1, 2), (1, 2, 0)]))
    assert torch.equal(first, tiles[0, :, 6:14, 12:20]) and torch.equal(second, tiles[1, :, 12:20, :8])
