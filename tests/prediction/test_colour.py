"""The colour-alone baseline, on slides whose classes differ in nothing but colour."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import cdnet
from cdnet.artifacts.assessment import Assessment
from cdnet.artifacts.cautions import about_chance, about_colour
from cdnet.artifacts.feature_set import FeatureSet, open_features
from cdnet.artifacts.model import ModelCard
from cdnet.artifacts.slide_bags import colour_of_bag
from cdnet.cli.summary import summary
from cdnet.graph.plan import PlannedSlide
from cdnet.statistics.estimate import Estimate
from tests.prediction.planting import CLASSES, QUICK, command, read_csv
from tests.slides.drawing import PINK, PURPLE, glass, paint, write_slide
from tests.support import computed, read_sheet, write_sheet

POOLING = {"mil.classifier": "mean_pooling", "mil.folds": 2}
FOLDS = POOLING | {"split.outer_folds": 2}


def recoloured(study, name, colour_of):
    """Returns a copy of the study's feature set, in which slide number n has the colour `colour_of(n, measured)`."""
    listed = FeatureSet.load(Path(study.feature_set))
    folder = Path(study.feature_set).parent
    listed.encoder = replace(listed.encoder, uri=str((folder / listed.encoder.uri).resolve()))
    listed.slides = str((folder / listed.slides).resolve())
    for number, member in enumerate(listed.members):
        member.file = str((folder / member.file).resolve())
        member.colour = colour_of(number, member.colour)
    path = study.home / f"{name}.json"
    path.write_bytes(listed.dump())
    return path


def evaluate(features, labels, store, settings):
    return cdnet.evaluate(features, labels, store=store, preset="tiny", settings=settings)


def predict(model, features, labels, store):
    return cdnet.predict(model, features=features, labels=labels, store=store, settings={"predict.heatmaps": False})


def colour_warnings(result):
    return [text for text in result.json["warnings"] if "than colour alone" in text]


def top_of(result):
    return Path(result.report).read_text().partition("<h2>")[0]


def terminal(result):
    return "\n".join(summary(dict(result.json)))


def test_the_measure_is_that_of_the_kept_patches_and_ignores_glass(study, tmp_path):
    """The tile's last column of patches is glass."""
    drawn = glass(1792, 896)
    paint(drawn, 0, 0, 448, 896, PINK)
    paint(drawn, 448, 0, 224, 896, PURPLE)
    write_slide(tmp_path / "s.svs", drawn, codec="deflate", levels=(1, 16))
    embedded = cdnet.embed(tmp_path / "s.svs", study.vit, store=tmp_path / "store")
    bag = cdnet.read_features(embedded.feature_set, "s")
    assert len(bag.xy) == 12
    kept = np.concatenate([drawn[y : y + bag.size, x : x + bag.size].reshape(-1, 3) for x, y in bag.xy])
    measured = open_features(embedded.feature_set).colours["s"]
    assert measured == pytest.approx([*kept.mean(0), *kept.std(0)], abs=0.6)
    assert abs(drawn[:, :896, 1].mean() - measured[1]) > 10


def test_a_patients_colour_is_that_of_all_their_patches(study):
    rng = np.random.default_rng(0)
    features = open_features(study.feature_set)
    pixels = {"s00": rng.normal(200, 5, (100, 3)), "s01": rng.normal(120, 20, (300, 3))}
    for name, own in pixels.items():
        features.members[name].colour = [*own.mean(0), *own.std(0)]
        features.bags[name] = features.bags[name]._replace(rows=len(own))
    together = np.concatenate([*pixels.values()])
    group = [PlannedSlide(slide_id=name, content="") for name in pixels]
    assert colour_of_bag(group, features) == pytest.approx([*together.mean(0), *together.std(0)])


def test_a_model_that_does_no_better_than_colour_is_pointed_out(study):
    result = study.evaluated
    assert result.json["colour_alone"]["auc"]["value"] == 1
    [warning] = colour_warnings(result)
    assert "than colour alone: AUC" in warning and "against 1.000" in warning and "stain or scanner" in warning
    assert f"<li>{warning}</li>" in top_of(result) and "AUC from colour alone" in top_of(result)
    assert warning in terminal(result) and "from colour alone" in terminal(result)
    assert "than colour alone" in Path(result.model, "MODEL_CARD.md").read_text()
    assert "<th>Colour alone</th>" in Path(result.report).read_text()


@pytest.mark.parametrize(
    ("lead", "verdict"),
    [
        (Estimate(-0.2, -0.3, -0.1), "does worse"),
        (Estimate(0.1, -0.1, 0.3), "is not significantly better"),
        (Estimate(), "is not significantly better"),
        (Estimate(0.2, 0.1, 0.3), None),
    ],
)
def test_the_paired_interval_decides_the_warning(study, lead, verdict):
    found = Assessment.at(study.evaluated.json["assessment"])
    found.colour_alone.lead = {"auc": lead}
    warnings = about_colour(ModelCard.at(study.model).task, found)
    assert [text.partition(":")[0] for text in warnings] == [f"The model {verdict} than colour alone"] * bool(verdict)


@pytest.mark.parametrize(
    ("auc", "warns"),
    [(Estimate(0.58, 0.48, 0.67), True), (Estimate(0.3, 0.2, 0.4), True), (Estimate(0.7, 0.6, 0.8), False)],
)
def test_beating_colour_does_not_excuse_a_model_that_may_be_guessing(study, auc, warns):
    found = Assessment.at(study.evaluated.json["assessment"])
    found.by_slide["auc"] = auc
    found.colour_alone.lead = {"auc": Estimate(0.13, 0.03, 0.23)}
    warnings = about_chance(ModelCard.at(study.model).task, found)
    assert ["not significantly better than chance" in text for text in warnings] == [True] * warns


def test_useless_colours_give_no_warning_and_change_nothing_but_their_baseline(study, tmp_path):
    """One slide of each class has each colour. Both runs use one store, so the keys must follow the colours."""
    useless = recoloured(study, "useless", lambda number, _: [200 + number // 2, 150, 180, 20, 20, 20])
    measured, result = (evaluate(each, study.labels, tmp_path, FOLDS) for each in (study.feature_set, useless))
    assert computed(result.json) == {"evaluate": 1, "report": 1}
    assert result.predictions.equals(measured.predictions)
    auc, colour, gain = (result.json[key]["auc"] for key in ("metrics", "colour_alone", "gain_over_colour"))
    assert colour["value"] < 0.65 and gain["low"] > 0 and gain["value"] == pytest.approx(auc["value"] - colour["value"])
    assert colour_warnings(measured) and not colour_warnings(result)
    assert "than colour alone" not in top_of(result) + terminal(result)


def test_the_baseline_is_blind_to_the_test_slides(study, tmp_path):
    tested = {row["slide_id"] for row in study.evaluated.predictions.to_pylist() if row["split"] == "test"}
    header, *table = read_sheet(study.labels)
    table = [(s, p, CLASSES[1 - CLASSES.index(label)] if s in tested else label) for s, p, label in table]
    flipped = write_sheet(tmp_path / "flipped.csv", [header, *table])
    darker = recoloured(study, "darker", lambda n, own: [value - 30 * (f"s{n:02}" in tested) for value in own])
    store = shutil.copytree(study.store, tmp_path / "store")  # It holds the split.
    result = cdnet.evaluate(darker, flipped, store=store, **QUICK)
    assert result.json["colour_alone"]["auc"]["value"] == 0
    first, second = (Path(each, "classifier.safetensors") for each in (study.model, result.model))
    assert load_file(first)["colour/weight"].any() and first.read_bytes() == second.read_bytes()
    assert ModelCard.at(result.model).baselines == ModelCard.at(study.model).baselines


def test_a_frozen_model_has_the_baseline_if_the_new_features_have_colours(study, tmp_path):
    result = predict(study.model, study.feature_set, study.labels, tmp_path)
    assert result.json["colour_alone"] == study.evaluated.json["colour_alone"]
    [warning] = colour_warnings(result)
    assert warning in top_of(result) and warning in terminal(result)
    older = predict(study.model, recoloured(study, "older", lambda *_: None), study.labels, tmp_path)
    assert "colour_alone" not in older.json and older.predictions.equals(result.predictions)
    assert "made before cdnet measured colour" in Path(older.report).read_text()


def test_exported_features_have_no_baseline_and_the_report_says_why(study, tmp_path):
    command("export", "--features", study.feature_set, "--format", "stamp", "--out", tmp_path / "out")
    result = evaluate(tmp_path / "out", study.labels, tmp_path / "store", POOLING)
    assert not [key for key in result.json if "colour" in key]
    assert "no colour-alone baseline, because these features were imported" in Path(result.report).read_text()


@pytest.mark.slow
def test_colours_leave_a_networks_predictions_unchanged(study, tmp_path):
    older = cdnet.evaluate(recoloured(study, "older", lambda *_: None), study.labels, store=tmp_path, **QUICK)
    assert "colour_alone" not in older.json and older.predictions.equals(study.evaluated.predictions)
    again = predict(older.model, study.feature_set, study.labels, tmp_path)
    assert "trained on features whose colour was not measured" in Path(again.report).read_text()


@pytest.fixture
def outcomes(tmp_path):
    """Slides n and n + 10 are one patient's, and every outcome follows the colour."""
    table = [("slide_id", "patient_id", "label", "other", "grade", "purity", "days", "dead", "age")]
    for n in range(20):
        odd, patient = n % 2, n % 10
        about = f"G{1 + odd}", 40.5 + 30 * odd + patient, 900 - 700 * odd + patient, 1, 50 + patient % 3
        table.append((f"s{n:02}", f"p{patient}", "ab"[odd], "yx"[odd], *about))
    return write_sheet(tmp_path / "outcomes.csv", table)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("metric", "settings"),
    [
        ("auc", {"mil.train_fraction": 0.8, "cohort.covariates": ["age"]}),
        ("kappa", {"task.kind": "ordinal", "cohort.label_column": "grade"}),
        ("pearson_r", {"task.kind": "regression", "cohort.label_column": "purity"}),
        ("c_index", {"task.kind": "survival", "cohort.time_column": "days", "cohort.event_column": "dead"}),
    ],
)
def test_every_kind_of_task_has_the_baseline_on_bags_of_patients(study, outcomes, tmp_path, metric, settings):
    result = evaluate(study.feature_set, outcomes, tmp_path / "store", FOLDS | {"mil.bag": "patient"} | settings)
    assert result.json["colour_alone"][metric]["value"] > 0.7
    [warning] = colour_warnings(result)
    assert warning in top_of(result)


@pytest.mark.slow
def test_each_target_has_its_own_baseline(study, outcomes, tmp_path):
    result = evaluate(
        study.feature_set, outcomes, tmp_path / "store", FOLDS | {"cohort.label_column": ["label", "other"]}
    )
    assert [own.json["colour_alone"]["auc"]["value"] > 0.9 for own in result.targets.values()] == [True, True]
    assert terminal(result).count("than colour alone") == 2


@pytest.mark.slow
def test_a_study_shows_the_baseline_and_names_the_rows_that_do_not_beat_it(study, tmp_path):
    options = {"store": tmp_path, "preset": "tiny", "settings": {"mil.classifier": "mean_pooling"}}
    result = cdnet.study(labels=study.labels, features=study.feature_set, vary={"mil.folds": [2, 3]}, **options).json
    table = Path(result["table"]).read_text()
    assert "Colour alone's AUC" in table and "Test AUC minus colour alone's" in table
    assert all(row["name"] in result["notes"][0] for row in result["rows"]) and "colour alone" in result["notes"][0]
    line = read_csv(result["table_csv"])[0]
    assert float(line["colour_alone_auc"]) == 1 and float(line["gain_over_colour_auc_low"]) <= 0
