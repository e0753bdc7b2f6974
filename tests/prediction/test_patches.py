"""Only the patches that tiling kept are stored, classified, drawn and exported."""

import json

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest

import cdnet
from tests.prediction.conftest import untrained
from tests.prediction.planting import command
from tests.slides.drawing import glass, paint, write_slide

TISSUE = {(x, y) for x in range(448, 1344, 224) for y in (0, 224)}
"""The corners of the 20× patches of tissue. They lie in two tiles, of which the second hangs over the edge."""


@pytest.fixture(scope="module")
def slide(tmp_path_factory):
    return write_slide(tmp_path_factory.mktemp("patches") / "a.svs", paint(glass(1344, 896), 448, 0, 896, 448))


def corners(xy):
    return {(x, y) for x, y in np.asarray(xy).tolist()}


def test_each_encoder_and_fusion_stores_its_own_patches_of_tissue(study, slide, tmp_path):
    coarse, regional = study.home / "encoder", untrained("cdnet-regions", tmp_path / "regional")
    result = cdnet.embed(slide, [study.vit, regional, coarse, f"{study.vit}+{coarse}"], store=tmp_path / "store")
    fine, regional, coarse, fused = (cdnet.read_features(found, "a") for found in result.json["feature_sets"])
    assert corners(fine.xy) == corners(regional.xy) == corners(fused.xy) == TISSUE
    assert coarse.xy.tolist() == [[0, 0], [896, 0]]

    [tiles] = cdnet.read_tiles(slide, coarse.xy)
    every = cdnet.load_encoder(study.vit).embed(tiles).numpy()
    tile = fine.xy[:, 0] // 896
    patch = fine.xy[:, 1] // 224 * 4 + fine.xy[:, 0] % 896 // 224
    np.testing.assert_allclose(fine.features, every[tile, patch], atol=1e-4)
    np.testing.assert_array_equal(fused.features, np.hstack([fine.features, coarse.features[tile]]))


def test_regions_that_change_the_patches_but_not_the_tiles_change_the_features(study, slide, tmp_path):
    outline = {"type": "Polygon", "coordinates": [[(448, 0), (1344, 0), (1344, 224), (448, 224), (448, 0)]]}
    (tmp_path / "a.geojson").write_text(json.dumps({"type": "Feature", "geometry": outline}))
    settings = {"tiling.min_tissue": 0.1}
    whole = cdnet.embed(slide, study.vit, store=tmp_path / "store", settings=settings)
    inside = cdnet.embed(slide, study.vit, store=tmp_path / "store", settings=settings | {"cohort.regions": tmp_path})
    assert whole.slides["n_tiles"] == inside.slides["n_tiles"]
    assert corners(cdnet.read_features(inside.feature_set, "a").xy) == {(x, y) for x, y in TISSUE if y == 0}


def test_predictions_heat_maps_and_exports_have_those_patches_alone(study, slide, tmp_path):
    store = tmp_path / "store"
    features = cdnet.embed(sorted(study.home.glob("slides/*"))[:6], study.vit, store=store).feature_set
    model = cdnet.evaluate(features, study.labels, store=store, settings={"mil.epochs": 1, "mil.folds": 2}).model
    result = cdnet.predict(model, slide, store=store, settings={"predict.top_tiles": 0})
    [row] = result.predictions.to_pylist()
    assert (row["n_patches"], row["n_tiles"]) == (8, 1)
    assert row["reason"].startswith("too little tissue: the equivalent of 1 tile, below the minimum of 3")

    drawn = pq.read_table(f"{result.heatmaps['a']}/tiles.parquet")
    assert corners(np.transpose([drawn["x"], drawn["y"]])) == TISSUE
    command(
        "export", "--features", result.feature_set, "--format", "clam", "--out", tmp_path / "clam", "--store", store
    )
    with h5py.File(tmp_path / "clam/h5_files/a.h5") as file:
        assert corners(file["coords"]) == TISSUE
