"""Heat maps and QuPath files mark a planted region, wherever and however finely the slide was scanned."""

import base64
import json
import re
import shutil
from pathlib import Path

import cv2
import numpy as np
import pyarrow.parquet as pq
import pytest
import shapely
import simplejpeg
from hypothesis import given
from hypothesis import strategies as st

import cdnet
from cdnet.artifacts.feature_set import open_features
from cdnet.artifacts.maps import Maps, slide_rows
from cdnet.config.settings import load_settings
from cdnet.planning.prepare import prepare
from cdnet.planning.request import Request
from cdnet.report.heatmap import overlay
from cdnet.report.scales import Scale
from cdnet.slides.regions import region_mask
from cdnet.stages import report
from cdnet.store import tables
from tests.prediction.planting import CLASSES, QUICK, picture
from tests.slides.drawing import PURPLE, write_leica, write_slide
from tests.support import rows, run_stages, write_sheet

TUMOUR, PLANTED = CLASSES[1], [(2, 0), (3, 0)]
SCANS = {"20x": (896, 0, 0), "40x": (1792, 0, 0), "offset": (896, 3000, 1111)}
"""A tile's side, and the corner of the scanned area."""


def maps_of(model, uri):
    features = open_features(str(uri))
    return Maps(model, features, slide_rows(features))


@pytest.fixture(scope="module")
def found(study, tmp_path_factory):
    home = tmp_path_factory.mktemp("planted")
    (home / "slides").mkdir()
    drawn = picture(4, 2, PLANTED)
    write_slide(home / "slides/20x.svs", drawn, levels=(1, 4))
    write_slide(home / "slides/40x.svs", cv2.resize(drawn, None, fx=2, fy=2), mpp=0.25, levels=(1, 8))
    write_leica(home / "slides/offset.scn", drawn, *SCANS["offset"][1:], side=9000)
    return cdnet.predict(study.model, home / "slides", store=home / "store", settings={"predict.top_tiles": 2})


def hot_tiles(jpeg, columns=5, rows=2, channel=1):
    """The tissue's tiles in which one channel is above its middle value. The legend lies under them."""
    pixels = simplejpeg.decode_jpeg(jpeg)
    tiles = pixels[: pixels.shape[1] * rows // columns]
    cells = cv2.resize(tiles, (columns, rows), interpolation=cv2.INTER_AREA).astype(int)[:, 1:]
    warmth = cells[..., channel] - cells[..., 2]
    return sorted(map(tuple, np.argwhere((warmth.max() + warmth.min()) / 2 < warmth.T).tolist()))


def check_marks(folder, size):
    region = shapely.box(3 * size, 0, 5 * size, size)
    annotation, *tiles = json.loads(Path(folder, "qupath.geojson").read_text())["features"]
    assert annotation["properties"]["objectType"] == "annotation"
    assert shapely.geometry.shape(annotation["geometry"]).equals(region)
    called = [tile for tile in tiles if tile["properties"]["classification"]["name"] == TUMOUR]
    assert shapely.union_all([shapely.geometry.shape(tile["geometry"]) for tile in called]).equals(region)
    assert len(tiles) == 8
    assert all(len(tile["properties"]["classification"]["color"]) == 3 for tile in tiles)
    assert all(tile["properties"]["measurements"][f"attention_{TUMOUR}"] > 2 for tile in called)
    assert hot_tiles(Path(folder, "attention.jpg").read_bytes()) == PLANTED
    assert hot_tiles(Path(folder, "scores.jpg").read_bytes(), channel=0) == PLANTED


@pytest.mark.parametrize("scan", SCANS)
def test_the_planted_region_is_marked(found, scan):
    (size, x, y), folder = SCANS[scan], Path(found.heatmaps[scan])
    check_marks(folder, size)
    corners = {(x + (column + 1) * size, y + row * size) for column, row in PLANTED}
    table = sorted(rows(folder / "tiles.parquet"), key=lambda row: -row[f"attention_{TUMOUR}"])
    assert {(row["x"], row["y"]) for row in table[:2]} == corners
    top = sorted(folder.glob("top*"))
    assert {file.stem.partition("-")[2] for file in top} == {f"x{x}-y{y}" for x, y in corners}
    for file in top:
        np.testing.assert_allclose(simplejpeg.decode_jpeg(file.read_bytes()).mean((0, 1)), PURPLE, atol=12)
    assert np.argwhere(region_mask(folder / "qupath.geojson", size, 2, 5)).tolist() == [[0, 3], [0, 4]]


def test_stored_features_are_enough_even_in_a_moved_store(study, found, tmp_path):
    store = Path(found.feature_set).parents[3]
    features = shutil.copytree(store, tmp_path / "store") / Path(found.feature_set).relative_to(store)
    slides = store.parent / "slides"
    (slides / "40x.svs").rename(tmp_path / "40x.svs")
    (slides / "offset.scn").rename(tmp_path / "offset.scn")
    shutil.copy(slides / "20x.svs", slides / "40x.svs")
    try:
        again = cdnet.predict(study.model, features=features, store=tmp_path / "other")
    finally:
        (tmp_path / "40x.svs").replace(slides / "40x.svs")
        (tmp_path / "offset.scn").rename(slides / "offset.scn")
    assert again.predictions == found.predictions
    assert {scan for scan in SCANS if any(Path(again.heatmaps[scan]).glob("top*"))} == {"20x"}
    maps = maps_of(study.model, features)
    for scan, (size, _, _) in SCANS.items():
        check_marks(again.heatmaps[scan], size)
        assert hot_tiles(maps.thumbnail(scan, TUMOUR)) == PLANTED


def test_a_report_shows_the_attention_of_each_slides_own_fold_even_from_a_moved_store(study, tmp_path):
    features = tmp_path / "moved" / Path(study.feature_set).relative_to(study.store)
    settings = {"mil.epochs": 2, "mil.folds": 2, "mil.outputs": "one", "split.outer_folds": 2}
    study.store.rename(tmp_path / "moved")
    try:
        result = cdnet.evaluate(features, study.labels, store=tmp_path / "store", preset="tiny", settings=settings)
        page, maps = Path(result.report).read_text(), maps_of(result.model, features)
        shown = dict(re.findall(r'alt="Attention over (\w+)" src="data:image/jpeg;base64,([^"]+)', page))
        for row in (row for row in result.predictions.to_pylist() if row["slide_id"] in shown):
            own = maps.thumbnail(row["slide_id"], TUMOUR, members=np.arange(4) // 2 == row["fold"])
            assert base64.b64decode(shown[row["slide_id"]]) == own
    finally:
        (tmp_path / "moved").rename(study.store)
    assert page.count('alt="Tiles of') == len(shown) == 8
    assert "attention for =1+1" in page


def test_a_report_fetches_only_the_bags_that_it_draws_and_reads_the_slides_table_once(study, gcs, monkeypatch):
    root = gcs.bucket()
    gcs.upload(study.store, f"{root}/store")
    features = study.feature_set.replace(str(study.store), f"{root}/store")
    settings = load_settings(QUICK["preset"], pairs=[f"{key}={value}" for key, value in QUICK["settings"].items()])
    run = prepare(Request("evaluate", f"{root}/store", settings, features=features, labels=str(study.labels)), print)
    run_stages(run, "evaluate")
    read, read_table = [], tables.read_table
    monkeypatch.setattr(tables, "read_table", lambda path: read.append(path.name) or read_table(path))
    monkeypatch.setattr(report, "VERSION", "another")
    run_stages(run, "report")
    assert run.result()["work"]["evaluate"]["cached"] == run.result()["work"]["report"]["computed"] == 1
    fetched = {request.uri for request in gcs.requests if request.kind == "download" and "/embed/" in request.uri}
    assert sum(uri.endswith(".parquet") for uri in fetched) == 4  # the test slides, of 20
    assert read.count("slides.parquet") == 1


def test_a_slides_table_of_the_first_release_takes_the_scanned_area_from_the_slide(study, found, tmp_path):
    store = Path(found.feature_set).parents[3]
    shutil.copytree(store, tmp_path / "store")
    table = tmp_path / "store" / Path(found.json["slides"]).relative_to(store)
    pq.write_table(pq.read_table(table).drop_columns("bounds"), table)
    (table.parents[1] / "manifest-0.json").unlink()  # which would show that the table was edited
    features = tmp_path / "store" / Path(found.feature_set).relative_to(store)
    again = cdnet.predict(study.model, features=features, store=tmp_path / "store", settings={"predict.top_tiles": 0})
    check_marks(again.heatmaps["offset"], 896)


def test_a_20x_encoder_with_one_output_scores_each_of_its_instances(study, found):
    embedded = cdnet.embed(sorted(study.home.glob("slides/s0*")), study.vit, store=study.store)
    settings = QUICK["settings"] | {"mil.outputs": "one", "mil.epochs": 30}
    model = cdnet.evaluate(
        embedded.feature_set, study.labels, store=study.store, preset="tiny", settings=settings
    ).model
    result = cdnet.predict(model, found.slides["path"][2].as_py(), store=study.store)
    table = pq.read_table(Path(result.heatmaps["offset"], "tiles.parquet"))
    assert (len(table), result.predictions["n_tiles"].to_pylist()) == (128, [8])
    assert [name for name in table.column_names if name.startswith("attention")] == [f"attention_{TUMOUR}"]
    assert hot_tiles(Path(result.heatmaps["offset"], "scores.jpg").read_bytes(), channel=0) == PLANTED


OTHER_KINDS = {
    "ordinal": ({"cohort.label_column": "grade"}, ["expected_grade", "p_G1", "p_G2"], "G2"),
    "regression": ({"cohort.label_column": "purity"}, ["predicted"], None),
    "survival": ({"cohort.time_column": "days", "cohort.event_column": "died"}, ["risk"], "high risk"),
}
"""The settings, the columns of the patches' table, and a planted patch's class in QuPath."""


def mean_pooling(study, labels, project, settings):
    settings = settings | {"mil.classifier": "mean_pooling", "mil.folds": 2}
    return cdnet.evaluate(study.feature_set, labels, store=study.store, project=project, settings=settings).model


@pytest.mark.parametrize("kind", OTHER_KINDS)
def test_a_grade_a_number_or_a_risk_is_highest_on_the_planted_patch(study, tmp_path, kind):
    settings, columns, planted_class = OTHER_KINDS[kind]
    table = [(f"s{n:02}", f"p{n:02}", f"G{1 + n % 2}", n % 2 + n / 100, 900 - 800 * (n % 2) + n, 1) for n in range(20)]
    sheet = write_sheet(tmp_path / "l.csv", [("slide_id", "patient_id", "grade", "purity", "days", "died"), *table])
    model = mean_pooling(study, sheet, kind, settings | {"task.kind": kind})
    result = cdnet.predict(model, study.home / "slides/s01.svs", store=study.store, settings={"predict.top_tiles": 1})
    folder = Path(result.heatmaps["s01"])
    patches = rows(folder / "tiles.parquet")
    assert list(patches[0]) == ["slide_id", "x", "y", "size", "attention", *columns]
    highest = max(patches, key=lambda row: row[columns[0]])
    assert (highest["x"], highest["y"]) == (896, 0) and (folder / "top1-x896-y0.jpg").is_file()
    assert hot_tiles((folder / "scores.jpg").read_bytes(), columns=4, channel=0) == [(0, 0)]
    shown = json.loads((folder / "qupath.geojson").read_text())["features"][patches.index(highest)]["properties"]
    assert shown["measurements"][columns[0]] == pytest.approx(highest[columns[0]], abs=1e-4)
    assert shown.get("classification", {}).get("name") == planted_class


def test_a_slide_is_mapped_for_the_class_of_its_patients_bag(study, tmp_path):
    """Alone, s01 is a tumour. Its one planted patch is lost in the mean over this patient's slides."""
    model = mean_pooling(study, study.labels, "bags", {"mil.bag": "patient"})
    names = ["s00", "s01", "s02", "s04"]
    sheet = write_sheet(tmp_path / "l.csv", [("slide_id", "patient_id"), *((name, "one") for name in names)])
    slides = [study.home / f"slides/{name}.svs" for name in names]
    result = cdnet.predict(model, slides, labels=sheet, store=study.store, settings={"predict.top_tiles": 0})
    assert set(result.predictions["predicted"].to_pylist()) == {"normal"}
    hot = hot_tiles(Path(result.heatmaps["s01"], "scores.jpg").read_bytes(), columns=4, channel=0)
    assert len(hot) == 5 and (0, 0) not in hot


@given(st.integers(1, 400), st.integers(1, 400), st.integers(0, 10**5), st.data())
def test_a_hot_tile_shows_where_it_lies_however_small_it_is_drawn(columns, rows, origin, data):
    column, row = data.draw(st.integers(0, columns - 1)), data.draw(st.integers(0, rows - 1))
    cells = np.array([(column, row), (max(0, column - 1), row), (min(columns - 1, column + 1), row)])
    values, bounds = np.array([3.0, 0, 0]), (origin, 2 * origin, columns * 900, rows * 900)
    blank = np.zeros((max(1, rows // 3), max(1, columns // 3), 3), np.uint8)
    scale = Scale("", (0, 3), ("", ""), ((0, (0, 0, 0, 0)), (1, (0, 255, 0, 255))))
    drawn = overlay(blank, bounds, cells * 900 + bounds[:2], 900, values, scale)
    hot = np.argwhere(drawn[..., 1] > 100)
    assert len(hot) == 1
    assert np.abs(hot[0] - np.multiply((row / rows, column / columns), blank.shape[:2])).max() <= 1
