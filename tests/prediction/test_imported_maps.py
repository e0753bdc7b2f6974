"""Heat maps of imported features, drawn on the slides that are given beside them."""

import json
from pathlib import Path

import numpy as np
import pytest
import shapely

import cdnet
from cdnet.pipelines.placement import LOCAL
from cdnet.pipelines.predict import build
from cdnet.report.heatmap import overlay
from cdnet.report.scales import Scale
from tests.cohort.test_exchange import export, write_h5
from tests.kfp_local import kfp_session
from tests.prediction.planting import command, picture
from tests.prediction.test_heatmaps import PLANTED, hot_tiles
from tests.slides.drawing import write_slide
from tests.support import rows, write_bags, write_sheet

TILE, SIZE, STEP = 256, 128, 64
"""In level-0 pixels: a drawn square of tissue, a patch, and the distance between patches."""
XY = np.array([(x, y) for x in range(TILE, 5 * TILE - STEP, STEP) for y in range(0, 2 * TILE - STEP, STEP)])
PLANTED_AREA = shapely.box(3 * TILE, 0, 5 * TILE, TILE)


def bag(is_tumour, seed=0):
    """The first feature is the share of each patch that lies in the planted area."""
    features = np.random.default_rng(seed).normal(0, 0.01, (len(XY), 4)).astype("f4")
    features[:, 0] += is_tumour * shapely.area(shapely.box(*XY.T, *(XY + SIZE).T) & np.array(PLANTED_AREA)) / SIZE**2
    return features


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("imported")
    (home / "slides").mkdir()
    write_slide(home / "slides/s01.svs", picture(4, 2, PLANTED, size=TILE))
    for n in range(12):
        write_h5(home / f"features/s{n:02}.h5", features=bag(n % 2, n)[None], coords=XY[None])
    labels = [(f"s{n:02}", n, ("normal", "tumour")[n % 2], "test" if n < 4 else "train") for n in range(12)]
    write_sheet(home / "labels.csv", [("slide_id", "patient_id", "label", "split"), *labels])
    return home


@pytest.fixture(scope="module")
def trained(home):
    settings = {"mil.classifier": "mean_pooling", "mil.folds": 2}
    given = {"slides": home / "slides", "patch_um": 64, "store": home / "store", "settings": settings}
    return cdnet.evaluate(home / "features", home / "labels.csv", **given)


def predict(home, trained, features, slides="slides", **more):
    said = []
    given = {"features": features, "store": home / "store", "listener": lambda event: said.append(event.text)}
    return cdnet.predict(trained.model, home / slides, **given, **more), " ".join(said)


def test_the_report_has_a_map_of_the_slide_that_was_given(trained):
    assert Path(trained.report).read_text().count('alt="Attention over') == 1


def test_overlapping_patches_mark_the_planted_area(home, trained, tmp_path):
    given = ("--features", home / "features", "--slides", home / "slides", "--patch-um", 64, "--store", home / "store")
    done = command("predict", "--model", trained.model, *given, "--out", tmp_path, "--set", "predict.top_tiles=3")
    assert "No slide is given for 11" in done.stderr
    (folder,) = tmp_path.glob("heatmaps/*")
    assert hot_tiles((folder / "scores.jpg").read_bytes(), channel=0) == PLANTED
    assert [(row["x"], row["y"], row["size"]) for row in rows(folder / "tiles.parquet")] == [(*xy, SIZE) for xy in XY]

    corners = [[int(word[1:]) for word in file.stem.split("-")[1:]] for file in folder.glob("top*")]
    top = shapely.union_all([shapely.box(x, y, x + SIZE, y + SIZE) for x, y in corners])
    assert top.area == 3 * SIZE**2 and top.intersection(PLANTED_AREA).area > 0.8 * top.area
    objects = json.loads((folder / "qupath.geojson").read_text())["features"]
    squares = [shapely.geometry.shape(one["geometry"]) for one in objects]
    assert shapely.union_all(squares).area == sum(square.area for square in squares) == len(XY) * STEP**2
    assert [square.centroid.coords[0] for square in squares] == [tuple(xy + SIZE / 2) for xy in XY]


GREYS = ((0, (50, 50, 50, 255)), (1, (250, 250, 250, 255)))


def test_values_are_averaged_where_patches_overlap():
    blank, scale = np.zeros((10, 30, 3), np.uint8), Scale("", (0, 1), ("", ""), GREYS)
    drawn = overlay(blank, (0, 0, 30, 10), np.array([(0, 0), (5, 0)]), 10, np.array([0.0, 1.0]), scale)
    np.testing.assert_allclose(drawn[0, [2, 7, 12]], [[50] * 3, [150] * 3, [250] * 3], atol=1)
    assert not drawn[:, 15:].any()


def test_micrometres_are_placed_by_the_slides_own_scale(home, trained, tmp_path):
    write_h5(tmp_path / "s01.h5", {"tile_size_um": 64.0}, feats=bag(1), coords=XY / 2)
    result, _ = predict(home, trained, tmp_path, settings={"predict.top_tiles": 0})
    table = rows(Path(result.heatmaps["s01"], "tiles.parquet"))
    assert [(row["x"], row["y"], row["size"]) for row in table] == [(*xy, SIZE) for xy in XY]


@pytest.mark.parametrize(
    ("xy", "stated", "message"),
    [
        (XY * 4, {}, "lie outside the slide"),
        (XY[:, ::-1], {}, "x and y swapped"),
        (XY, {"level0_width": 2560, "level0_height": 1024}, "a slide of 2,560 by 1,024 px"),
        (XY, {"patch_size_level0": 256, "level0_magnification": 40}, "are 128 µm wide on this slide, and not 64"),
    ],
)
def test_coordinates_that_do_not_fit_cost_the_map_and_not_the_prediction(home, trained, tmp_path, xy, stated, message):
    attributes = {"coords": {"patch_size": SIZE, "target_magnification": 20, "level0_magnification": 20} | stated}
    write_h5(tmp_path / "s01.h5", attributes=attributes, features=bag(1), coords=xy)
    result, said = predict(home, trained, tmp_path)
    assert message in said
    assert (result.heatmaps, result.predictions["predicted"].to_pylist()) == ({}, ["tumour"])


def test_coordinates_of_a_smaller_level_are_pointed_out(home, trained, tmp_path):
    write_h5(tmp_path / "s01.h5", features=bag(1), coords=XY // 16)
    assert "100% of the patches lie on blank glass" in predict(home, trained, tmp_path, patch_um=64)[1]


def test_what_a_map_lacks_is_said_before_any_work(home, trained, tmp_path):
    with pytest.raises(cdnet.Refusal, match=r"size of the patches.*--patch-um"):
        predict(home, trained, home / "features")
    with pytest.raises(cdnet.Refusal, match="no coordinates"):
        predict(home, trained, write_bags(tmp_path / "f.parquet", {"s01": bag(1)}), patch_um=64)
    with pytest.raises(cdnet.Refusal, match="No slide has the name"):
        predict(home, trained, home / "features/s02.h5", patch_um=64)


def test_a_feature_sets_export_gives_the_maps_of_the_set(study, tmp_path):
    export(study.feature_set, "stamp", tmp_path)
    slide = study.home / "slides/s01.svs"
    tables = []
    for features in (None, next(tmp_path.glob("*/s01.h5"))):
        result = cdnet.predict(study.model, slide, features=features, store=study.store)
        tables.append(rows(Path(result.heatmaps["s01"], "tiles.parquet")))
    assert tables[0] == tables[1]


@pytest.mark.slow
def test_the_pipeline_draws_them_too(home, trained, tmp_path):
    given = {"features": str(home / "features"), "slides": str(home / "slides"), "patch_um": 64.0}
    with kfp_session(tmp_path):
        outputs = build(LOCAL)(model=trained.model, store=str(tmp_path / "store"), **given).outputs
        assert len(rows(outputs["predictions"])) == 12
    assert len(list(tmp_path.glob("store/heatmap/*/*/summary.jpg"))) == 1
