import io
import json

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from benchmarks.tissue.labels import field_pictures
from benchmarks.tissue.scoring import score
from cdnet.slides.filters import Filters
from cdnet.slides.glass import glass_colour
from cdnet.slides.tissue import cpu_backend, find_tissue
from tests.slides.drawing import GLASS, PINK, PURPLE, cells, glass, index, paint, texture, write_slide

T = 448
"""A tile's side on these slides, which are drawn at 1 µm per pixel to be quick."""


@pytest.fixture
def tiled(tmp_path):
    return lambda picture, **options: index(write_slide(tmp_path / "a.svs", picture, 1.0, levels=(1, 4)), **options)


@pytest.mark.parametrize("colour", [GLASS, (255, 255, 255), (215, 215, 215), (236, 228, 232), (238, 228, 202)])
def test_blank_glass_is_empty(tiled, colour):
    noise = np.random.default_rng(0).normal(0, 3, (2 * T, 3 * T, 3))
    found = tiled(np.clip(noise + colour, 0, 255).astype(np.uint8))
    assert (found.status, found.reason, found.xy.shape) == ("empty", "no tissue found.", (0, 2))
    assert found.preview


def test_small_pale_dark_and_blurred_pieces_are_all_kept(tiled):
    picture = glass(7 * T, 3 * T)
    paint(picture, 0, 0, 2 * T, 2 * T)  # Under a millimetre across.
    paint(picture, 3 * T, 0, T, T, (235, 220, 230), contrast=3)
    paint(picture, 4 * T, 0, T, T, (60, 35, 90))
    paint(picture, 6 * T, 2 * T, T, T, contrast=0)
    paint(picture, 3 * T + 99, 2 * T + 99, 220, 220, PURPLE)
    picture[2 * T + 50 : 2 * T + 80, 50:80] = PURPLE  # A speck.
    found = tiled(picture)
    assert cells(found) == {(0, 0), (1, 0), (0, 1), (1, 1), (3, 0), (4, 0), (6, 2), (3, 2)}
    assert found.tissue.dtype == np.float32 and found.tissue[-2] == pytest.approx((220 / T) ** 2, abs=0.05)


@pytest.mark.parametrize("colour", [PINK, PURPLE, (70, 55, 150), (150, 100, 70)])
def test_tissue_from_edge_to_edge_is_kept(tiled, colour):
    assert len(tiled(texture(2 * T, 2 * T, colour)).xy) == 4


def test_flat_pale_tissue_is_not_taken_for_the_glass(tiled):
    assert len(tiled(paint(glass(4 * T, T), 0, 0, 3 * T, T, (235, 220, 230), contrast=0)).xy) == 3
    assert len(tiled(paint(glass(4 * T, T), 0, 0, 4 * T - 180, T, (235, 220, 230), contrast=0)).xy) == 4


@pytest.mark.parametrize("opacity", [1, 0.8, "filter"])
@pytest.mark.parametrize("ink", [(30, 140, 70), (30, 60, 160), (20, 20, 200), (30, 140, 150), (25, 25, 28)])
def test_ink_is_left_out_and_dark_tissue_stays(tiled, ink, opacity):
    picture = paint(paint(glass(4 * T, 2 * T), 0, 0, 4 * T, T), 3 * T, 0, T, T, (60, 35, 100))
    stroke = picture[:, T + 100 : T + 300]
    stroke[:] = (
        stroke * (np.array(ink) / 255) if opacity == "filter" else stroke * (1 - opacity) + opacity * np.array(ink)
    )
    assert cells(tiled(picture)) == {(0, 0), (2, 0), (3, 0)}


def test_a_blue_stain_is_tissue_and_a_blue_pen_beside_it_is_not(tiled):
    picture = paint(glass(4 * T, T), 0, 0, 2 * T, T, (70, 130, 200))
    picture[:, 3 * T :] = (30, 60, 160)
    assert cells(tiled(picture)) == {(0, 0), (1, 0)}
    assert cells(tiled(picture, coloured_ink=False)) == {(0, 0), (1, 0), (3, 0)}


@pytest.mark.parametrize("ink", [(196, 22, 36), (105, 85, 108)])
def test_red_and_thin_purple_pens_on_glass_are_not_tissue(tiled, ink):
    picture = paint(glass(4 * T, T), 0, 0, T, T)
    picture[:, 2 * T : 3 * T] = ink
    assert cells(tiled(picture)) == {(0, 0)}


@pytest.mark.parametrize("colour", [(205, 55, 85), (240, 110, 160), (75, 52, 42)], ids=["blood", "eosin", "DAB"])
def test_stains_that_resemble_a_pen_are_tissue(tiled, colour):
    assert cells(tiled(paint(glass(3 * T, T), 0, 0, 2 * T, T, colour, contrast=12))) == {(0, 0), (1, 0)}


def test_a_pale_counterstain_is_tissue_and_mountant_is_not(tiled):
    picture = paint(glass(5 * T, 2 * T), 0, T, 2 * T, T, (213, 211, 217), contrast=8)
    picture[: T // 2] = (226, 225, 234)
    assert cells(tiled(picture)) == {(0, 1), (1, 1)}


def test_grey_dirt_on_a_blank_slide_is_not_tissue(tiled):
    assert tiled(paint(glass(3 * T, T), 0, 0, T, T, (213, 212, 213), contrast=8)).status == "empty"


def test_real_pens_are_left_out_and_real_stains_are_kept(shared):
    counts = {picture.name: score(picture)[0] for picture in field_pictures(shared / "data")}
    for name, found in counts.items():
        assert found["tissue tiles kept"] > 0.9 * found["tissue tiles"], name
        # The reference mask of the coverslip's edge takes in some real fat.
        assert found["inked tiles"] < (0.03 if name == "coverslip edge" else 0.01) * found["tiles"], name


@pytest.mark.parametrize("shape", [(1, 1), (3, 40), (31, 17)])
def test_the_filters_are_those_of_opencv(shape):
    image = np.random.default_rng(0).integers(0, 3000, shape, np.int16)
    filters, square = Filters(np, um_per_px=14), np.ones((5, 5), np.uint8)
    assert np.array_equal(filters.opening(image, 28), cv2.morphologyEx(image, cv2.MORPH_OPEN, square))
    assert np.array_equal(filters.closing(image, 28), cv2.morphologyEx(image, cv2.MORPH_CLOSE, square))
    mean = cv2.blur(image, (5, 5), borderType=cv2.BORDER_REPLICATE)
    assert np.abs(filters.mean(image, 28) - mean).max() <= 1


def test_real_blue_purple_lung_is_never_ink(shared):
    import pyarrow.parquet as pq

    jpegs = pq.read_table(shared / "data/lung_tiles/lc25000_lung.parquet", columns=["jpeg"])["jpeg"].to_pylist()
    pictures = [np.asarray(Image.open(io.BytesIO(jpeg)).reduce(14)) for jpeg in jpegs]
    masks = find_tissue(np.concatenate(pictures), GLASS, 14, True, cpu_backend())
    assert not masks.ink.any() and masks.tissue.mean() > 0.99


def test_black_and_transparent_margins_hold_no_tiles(tiled, tmp_path):
    picture = glass(6 * T, 4 * T, (0, 0, 0))
    picture[T : 3 * T, T : 4 * T] = paint(glass(3 * T, 2 * T), 0, 0, 2 * T, T)
    assert cells(tiled(picture)) == {(1, 1), (2, 1)}
    with_alpha = np.dstack([picture, 255 * picture.any(axis=-1).astype(np.uint8)])
    tifffile.imwrite(tmp_path / "b.tif", with_alpha, tile=(256, 256), photometric="rgb", extrasamples=["unassalpha"])
    assert cells(index(tmp_path / "b.tif", 1.0)) == {(1, 1), (2, 1)}


def test_tinted_glass_beside_white_padding_is_not_tissue(tiled):
    picture = glass(4 * T, 2 * T, (255, 255, 255))
    picture[:, : 2 * T] = (236, 226, 231)
    assert cells(tiled(paint(picture, 0, 0, T, T))) == {(0, 0)}


@pytest.mark.parametrize(
    ("background", "piece", "cause"),
    [
        ((2, 2, 6), (10, 20, 200), "not a bright-field slide"),
        ((0, 0, 0), (0, 0, 0), "not a bright-field slide"),
        ((243, 128, 128), (150, 140, 160), "wrong colours"),
        ((255, 121, 255), (255, 90, 200), "wrong colours"),
        ((90, 220, 110), PINK, "wrong colours"),
    ],
)
def test_impossible_backgrounds_are_refused(tiled, background, piece, cause):
    found = tiled(paint(glass(3 * T, 2 * T, background), 0, 0, T, T, piece))
    assert found.status == "failed" and cause in found.reason and found.preview


def test_the_glass_colour_ignores_black_margins_and_tissue():
    picture = paint(glass(300, 300, (231, 230, 233)), 0, 0, 200, 200)
    picture[250:] = 0
    assert glass_colour(picture) == (231, 230, 233)


def test_the_preview_outlines_kept_tiles(tiled):
    preview = np.asarray(Image.open(io.BytesIO(tiled(paint(glass(4 * T, 2 * T), T, 0, T, T)).preview))).astype(int)
    x, y, width, height = cv2.boundingRect((preview[..., 1] - preview[..., 0] > 20).astype(np.uint8))
    assert np.array([x, y, width, height]) / preview.shape[1] == pytest.approx([0.25, 0, 0.25, 0.25], abs=0.01)


def square(x, y, side=1):
    return [[T * (x + dx * side), T * (y + dy * side)] for dx, dy in ((0, 0), (1, 0), (1, 1), (0, 1), (0, 0))]


def feature(kind, coordinates, **properties):
    return {"type": "Feature", "geometry": {"type": kind, "coordinates": coordinates}, "properties": properties}


ALL = {(x, y) for x in range(3) for y in range(3)}
RING = feature("Polygon", [square(0, 0, 3), square(1, 1)], objectType="annotation")
CORNERS = feature("MultiPolygon", [[square(0, 0)], [square(2, 2)]], classification="Tumor")
IGNORED = feature("Polygon", [square(0, 0)], classification={"name": "Ignore*", "color": [0, 0, 0]})
OTHERS = [feature("Point", [5, 5]), feature("Polygon", [square(1, 1)], object_type="detection")]
BOW_TIE = feature("Polygon", [[[0, 0], [T, T], [T, 0], [0, T], [0, 0]]])
COLLECTION = {"type": "GeometryCollection", "geometries": [CORNERS["geometry"], OTHERS[0]["geometry"]]}


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        (RING, ALL - {(1, 1)}),
        ([CORNERS, *OTHERS], {(0, 0), (2, 2)}),
        ({"type": "FeatureCollection", "features": [CORNERS, IGNORED]}, {(2, 2)}),
        ([IGNORED], ALL - {(0, 0)}),
        (BOW_TIE, {(0, 0)}),
        (COLLECTION, {(0, 0), (2, 2)}),
        (OTHERS, "no annotation with an area"),
        (feature("Polygon", [square(9, 9)]), "lie off the slide"),
        ({"shapes": 3}, "not readable QuPath GeoJSON"),
        ("text", "not readable QuPath GeoJSON"),
    ],
)
def test_qupath_regions(tiled, tmp_path, document, expected):
    (tmp_path / "a.geojson").write_text(json.dumps(document))
    found = tiled(texture(3 * T, 3 * T), regions=tmp_path / "a.geojson")
    if isinstance(expected, str):
        assert found.status == "failed" and expected in found.reason and "a.geojson" in found.reason
    else:
        assert cells(found) == expected
