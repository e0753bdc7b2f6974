"""Blurred patches and slides, from embedding to the report and to prediction."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import cv2
import pytest

import cdnet
from cdnet.artifacts.feature_set import FeatureSet
from cdnet.artifacts.model import ModelCard
from cdnet.models.encoder import Encoder
from tests.models.helpers import publish
from tests.prediction.planting import command, read_csv
from tests.slides.drawing import PINK, PURPLE, glass, paint, write_slide
from tests.support import by_slide, write_sheet

QUICK = {"mil.classifier": "mean_pooling", "mil.folds": 2, "cohort.split_column": "side", "predict.heatmaps": False}
BLURRED_COLUMNS = {"s00": 1, "s01": 3, "s02": 4}
"""How many of a slide's four columns of patches are blurred."""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    home = tmp_path_factory.mktemp("quality")
    (home / "slides").mkdir()
    names = [f"s{n:02}" for n in range(14)]
    for n, name in enumerate(names):
        picture = paint(glass(1344, 896), 0, 0, 896, 448, ((PINK, PURPLE)[n % 2]), contrast=14 + n)
        if width := 224 * BLURRED_COLUMNS.get(name, 0):
            width += 100 * (width == 896)
            picture[:, :width] = cv2.GaussianBlur(picture, (0, 0), 4)[:, :width]
        write_slide(home / f"slides/{name}.svs", picture)
    rows = [(name, f"p{n}", "ab"[n % 2], "test" if 1 <= n <= 6 else "train") for n, name in enumerate(names)]
    labels = write_sheet(home / "labels.csv", [("slide_id", "patient_id", "label", "side"), *rows])
    publish(home / "model", "test_resnet")
    lab = SimpleNamespace(home=home, slides=home / "slides", labels=labels, store=home / "store")
    lab.encoder = f"{home}/model@20x"
    lab.settings = [part for name, value in QUICK.items() for part in ("--set", f"{name}={value}")]
    lab.inputs = ["--slides", lab.slides, "--labels", labels, *lab.settings]
    lab.run = as_json(
        "run", *lab.inputs, "--store", lab.store, "--encoder", lab.encoder, "--set", "tiling.patch_px=224"
    )
    return lab


def as_json(*arguments):
    done = command(*arguments, "--json")
    return json.loads(done.stdout) | {"stderr": " ".join(done.stderr.split())}


def members(feature_set):
    return {member.slide_id: member.rows for member in FeatureSet.load(Path(feature_set)).members}


def test_blurred_patches_get_no_row_and_a_slide_with_no_other_is_empty(lab):
    table = by_slide(lab.run["slides"])
    columns = "status", "n_patches", "n_blurred", "blurred_share", "blurred"
    assert [[table[f"s0{n}"][column] for column in columns] for n in range(4)] == [
        ["ok", 8, 2, 0.25, False],
        ["ok", 8, 6, 0.75, True],
        ["empty", 8, 8, 1, True],
        ["ok", 8, 0, 0, False],
    ]
    assert set(cdnet.read_features(lab.run["feature_set"], "s01").xy[:, 0]) == {672}
    assert "s02" not in members(lab.run["feature_set"]) | by_slide(lab.run["predictions"])
    assert (lab.run["slide_counts"]["ok"], lab.run["slide_counts"]["empty"]) == (13, 1)
    assert "s01 is mostly blurred: 6 of 8 tissue patches (75%) are out of focus" in lab.run["stderr"]
    assert "s02 is empty: blurred throughout" in lab.run["stderr"]


def test_the_report_lists_the_most_blurred_slides_first(lab):
    page = Path(lab.run["report"]).read_text()
    table = page.partition('id="quality"')[2].partition("</table>")[0]
    assert re.findall(r"<td>(.*?)</td>", table)[:6] == [
        *("s02", "Mostly blurred, left out"),
        *("s01", "Mostly blurred"),
        *("s00", "Passed"),
    ]
    assert "The results include 1 mostly blurred slide: s01." in page
    assert "leave out 1 slide that had no usable tissue" in page


@pytest.mark.parametrize("source", ["--slides", "--features"])
def test_prediction_flags_them_without_embedding_again(lab, source):
    given = lab.slides if source == "--slides" else lab.run["feature_set"]
    result = as_json("predict", source, given, "--store", lab.store, "--set", "predict.heatmaps=false")
    assert not result["work"].get("embed", {}).get("computed")
    assert result["flagged"]["s01"].startswith("mostly blurred: 6 of 8 tissue patches")
    assert result["flagged"]["s02"].startswith("not scored: blurred throughout")
    rows = read_csv(result["predictions_csv"])
    assert [row["slide_id"] for row in rows if row["blurred"] == "True"] == ["s01", "s02"]
    assert rows[2]["little_tissue"] == ""


def test_a_slide_that_is_all_blurred_is_not_encoded_and_can_be_predicted_alone(lab, tmp_path, monkeypatch):
    monkeypatch.setattr(Encoder, "embed_images", None)
    options = "--model", lab.run["model"], "--store", tmp_path
    result = as_json("predict", "--slides", lab.slides / "s02.svs", *options)
    again = as_json("predict", "--features", result["feature_set"], *options)
    assert members(result["feature_set"]) == {}
    assert result["flagged"] == again["flagged"] and "blurred throughout" in again["flagged"]["s02"]


def test_a_limit_of_zero_keeps_every_patch_and_still_flags_the_slide(lab):
    settings = {"tiling.min_focus": 0, "tiling.patch_px": 224}
    result = cdnet.embed(lab.slides / "s02.svs", lab.encoder, store=lab.store, settings=settings).json
    assert members(result["feature_set"]) == {"s02": 8}
    assert by_slide(result["slides"])["s02"]["blurred"]
    options = "--store", lab.store, "--set", "predict.heatmaps=false"
    predicted = as_json("predict", "--features", result["feature_set"], *options)
    assert predicted["flagged"]["s02"].startswith("mostly blurred")
    assert "so they may include blurred patches" in predicted["stderr"]


def test_a_model_from_before_the_check_keeps_every_patch(lab):
    stored = ModelCard.at(lab.run["model"]).model_dump()
    assert stored["tiling"].pop("min_focus") == 0.1
    assert ModelCard.model_validate(stored).tiling.min_focus == 0


@pytest.mark.slow
def test_the_promotion_gate_passes_on_the_flags_of_the_model_in_use(lab, tmp_path):
    store = shutil.copytree(lab.store, tmp_path / "store")  # A promotion would change the other tests' model.
    options = "--encoder", f"{lab.home}/model@10x", "--set", "tiling.patch_px=224", "--set", "retrain.min_patients=2"
    result = as_json("run", *lab.inputs, *options, "--store", store)
    assert "With the model in use: s01 is flagged: mostly blurred: 6 of 8" in result["stderr"]


@pytest.mark.slow
def test_a_study_compares_its_encoders_on_the_same_slides(lab):
    """At 2.5×, focus cannot be judged, so that encoder alone would keep the blurred slide."""
    encoders = "--encoder", f"{lab.home}/model@4", "--encoder", lab.encoder
    result = as_json("study", *lab.inputs, "--store", lab.store, *encoders, "--set", "tiling.patch_px=96")
    coarse, fine = map(members, result["feature_sets"])
    assert coarse.keys() == fine.keys() and "s02" not in coarse
    assert by_slide(result["slides"])["s02"]["reason"].startswith("with another encoder of the study, blurred")
    assert "Focus is not checked on 14 slides, because the encoder's pixels are coarser" in result["stderr"]
    assert "1 labelled slide ended empty or failed, and so no row includes them." in result["notes"]


def test_a_slide_on_which_the_grid_finds_too_little_tissue_is_empty_and_cached(lab):
    slide = write_slide(lab.home / "small.svs", paint(glass(1792), 100, 100, 450, 450))
    arguments = "--slides", slide, "--encoder", f"{lab.home}/model@10x", "--store", lab.store
    first, second = (as_json("embed", *arguments, "--set", "tiling.patch_px=1024") for _ in range(2))
    assert "small is empty: no patch of the encoder's grid has enough tissue" in second["stderr"]
    assert (members(first["feature_set"]), second["work"]["embed"]["cached"]) == ({}, 1)
