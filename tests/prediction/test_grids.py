"""Exports and models state the grid that features were made on, and a model refuses another."""

from pathlib import Path

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
import timm

import cdnet
from cdnet.artifacts.feature_set import open_features
from cdnet.artifacts.model import ModelCard
from tests.cohort.test_exchange import export, imported
from tests.prediction.planting import picture
from tests.slides.drawing import write_slide
from tests.support import write_sheet

MPP = 0.4942
OVERLAPPING = {"tiling.patch_px": 256, "tiling.overlap": 0.25}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("grids")
    sizes = {"embed_dim": 4, "depth": 1, "num_heads": 1}
    model = timm.create_model("vit_tiny_patch16_224", num_classes=0, **sizes)
    timm.models._hub.save_for_hf(model, home / "network", model_args=sizes, safe_serialization=True)
    (home / "slides").mkdir()
    for n in range(8):
        write_slide(home / f"slides/s{n}.svs", picture(2, 2, [(0, 0)] * (n % 2), size=384, seed=n), mpp=MPP)
    return home


def embed(home, scale, settings, slides="slides/s0.svs"):
    return cdnet.embed(home / slides, f"{home}/network@{scale}", store=home / "store", settings=settings)


@pytest.mark.parametrize(
    ("scale", "settings", "power", "side", "shared"),
    [
        ("20x", OVERLAPPING, 20, 256, 64),
        pytest.param("40x", {"tiling.patch_px": 512, "tiling.overlap": 0.5}, 40, 512, 256, marks=pytest.mark.slow),
        pytest.param("10x", {}, 10, 224, 0, marks=pytest.mark.slow),
        ("0.75", {"tiling.patch_px": 250}, 40 / 3, 250, 0),
    ],
)
def test_every_export_states_the_true_grid(home, tmp_path, scale, settings, power, side, shared):
    embedded = embed(home, scale, settings)
    own = cdnet.read_features(embedded.feature_set, "s0")
    assert own.size == pytest.approx(side * 10 / power / MPP, abs=1)
    assert np.diff(np.unique(own.xy[:, 0])) == pytest.approx(own.size * (1 - shared / side), abs=2)

    source = embedded.feature_set
    for format_ in ("clam", "stamp", "trident"):  # Each is made from the one before.
        source = export(source, format_, tmp_path / format_)["out"]
        slide = imported(source)["s0"]
        assert (slide.places.xy.tolist(), slide.places.size) == (own.xy.tolist(), own.size)
        assert (slide.origin.patch_um, slide.origin.mpp) == pytest.approx((side * 10 / power, 10 / power))
    export(embedded.json["features"][0], "trident", tmp_path / "loose", "--set", f"tiling.mpp={MPP}")

    with h5py.File(tmp_path / "clam/patches/s0.h5") as file:
        assert (file["coords"].attrs["patch_size"], file["coords"].attrs["patch_level"]) == (own.size, 0)
    with h5py.File(next(tmp_path.glob("stamp/*/s0.h5"))) as file:
        assert (file.attrs["tile_size_um"], file.attrs["tile_size_px"]) == (own.size * MPP, side)
    for folder in ("trident", "loose"):
        with h5py.File(tmp_path / folder / f"{power:g}x_{side}px_{shared}px_overlap/patches/s0_patches.h5") as file:
            stated = dict(file["coords"].attrs)
        assert [stated[name] for name in ("patch_size", "overlap", "patch_size_level0")] == [side, shared, own.size]
        assert stated["target_magnification"] == pytest.approx(power)
        read_by_trident = side * stated["level0_magnification"] / stated["target_magnification"]
        assert round(read_by_trident) == own.size


@pytest.fixture(scope="module")
def trained(home):
    sheet = write_sheet(home / "l.csv", [("slide_id", "patient_id", "label"), *((f"s{n}", n, n % 2) for n in range(8))])
    features = embed(home, "20x", OVERLAPPING, "slides").feature_set
    settings = {"mil.classifier": "mean_pooling", "mil.folds": 2}
    return cdnet.evaluate(features, sheet, store=home / "store", settings=settings)


def test_the_card_and_the_report_state_the_grid(trained):
    grid = "patches of 128 µm at 0.5 µm per pixel (256 px), with 25% overlap"
    assert grid in Path(trained.model, "MODEL_CARD.md").read_text()
    assert grid in Path(trained.report).read_text()
    assert ModelCard.at(trained.model).rows_per_tile(trained.model) == pytest.approx((448 / 96) ** 2)


def test_a_model_refuses_its_own_encoders_features_of_another_patch_size(home, trained, tmp_path):
    def predict(features):
        return cdnet.predict(trained.model, features=features, store=tmp_path, settings={"predict.heatmaps": False})

    assert len(predict(embed(home, "20x", OVERLAPPING).json["features"][0]).predictions) == 1
    other = embed(home, "20x", OVERLAPPING | {"tiling.patch_px": 240})
    assert open_features(other.feature_set).maker == ModelCard.at(trained.model).encoder
    loose = other.json["features"][0]
    for features in (other.feature_set, loose, export(loose, "clam", tmp_path / "clam")["out"]):
        with pytest.raises(cdnet.Refusal, match=r"trained on patches of 128 µm.*from patches of 120 µm"):
            predict(features)

    table = pq.read_table(loose)
    older = {name: value for name, value in table.schema.metadata.items() if b"patch" not in name}
    pq.write_table(table.replace_schema_metadata(older), tmp_path / "older.parquet")
    with pytest.raises(cdnet.Refusal, match="from patches of 112 µm"):
        predict(tmp_path / "older.parquet")
