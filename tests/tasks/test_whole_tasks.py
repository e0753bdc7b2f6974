"""Every kind of task, from a sheet and features to a stored model and its predictions."""

from pathlib import Path

import numpy as np
import pytest

import cdnet
from cdnet.artifacts.assessment import Assessment
from cdnet.artifacts.model import ModelCard
from cdnet.store.outputs import Store
from tests.support import by_slide, write_bags, write_sheet

KINDS = {
    "classification": ("auc", {"cohort.label_column": "finding"}),
    "ordinal": ("kappa", {"task.kind": "ordinal", "cohort.label_column": "grade"}),
    "regression": ("pearson_r", {"task.kind": "regression", "cohort.label_column": "purity"}),
    "survival": ("c_index", {"task.kind": "survival", "cohort.time_column": "days", "cohort.event_column": "dead"}),
}
QUICK = {"mil.classifier": "auto", "mil.epochs": 2, "mil.folds": 2, "mil.site_folds": 0}


class Lab:
    """Every outcome follows the sum of two traits. One shows in the slides, and the other in `age`."""

    def __init__(self, folder):
        rng = np.random.default_rng(0)
        self.folder, self.rows, self.bags = folder, [], {}
        for patient in range(90):
            seen, age = rng.normal(size=2)
            score = seen + age
            outcomes = {
                "finding": "yes" if score > 0.9 else "no",
                "grade": f"G{1 + np.digitize(score, [-0.6, 0.6])}",
                "purity": round(float(50 + 10 * score), 1),
                "days": round(1000 * float(np.exp(-score))),
                "dead": int(rng.random() < 0.7),
            }
            about = {
                "age": "" if patient == 7 else round(60 + 8 * age),
                "sex": "FM"[patient % 2],
                "site": f"h{patient % 3}",
            }
            for slide in range(1 + (patient % 6 == 0)):
                name = f"s{patient}-{slide}"
                self.rows.append({"slide_id": name, "patient_id": f"p{patient}", **about, **outcomes})
                self.bags[name] = rng.normal(seen * np.eye(4)[0], 0.3, (1 + patient % 5, 4))

    def call(self, command, settings, **options):
        sheet = write_sheet(self.folder / "l.csv", [self.rows[0], *(row.values() for row in self.rows)])
        features = write_bags(self.folder / "f.parquet", self.bags)
        options = {"labels": sheet, "store": self.folder / "store", "listener": lambda event: None} | options
        return command(features=features, settings=settings, **options)

    def evaluate(self, kind, **settings):
        named = {name.replace("__", "."): value for name, value in settings.items()}
        return self.call(cdnet.evaluate, QUICK | KINDS[kind][1] | named)

    def predict(self, model, **options):
        return self.call(lambda **given: cdnet.predict(model, **given), {}, **options)


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path)


def in_split(result, split):
    return {row["slide_id"]: row for row in result.predictions.to_pylist() if row["split"] == split}


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_adds_to_its_covariates_is_blind_to_its_test_set_and_predicts_as_it_was_tested(lab, kind):
    metric = KINDS[kind][0]
    settings = {"cohort__covariates": ["age", "sex"], "cohort__subgroups": ["sex", "age"], "mil__site_folds": 2}
    result = lab.evaluate(kind, **settings)
    scores = {
        name: found[metric]["value"] for name, found in result.json.items() if name.endswith(("metrics", "alone"))
    }
    assert min(scores["metrics"], scores["validation_metrics"], scores["patient_metrics"]) > 0.75
    assert scores["metrics"] > max(scores["clinical_alone"], scores["features_alone"], scores["site_alone"])
    assert result.json["gain_over_clinical"][metric]["value"] == pytest.approx(
        scores["metrics"] - scores["clinical_alone"]
    )
    assert result.json["site_held_out"][metric]["value"] > 0.6
    tested = in_split(result, "test")
    assert [sum(group["slides"] for group in groups) for groups in result.json["subgroups"].values()] == [
        len(tested)
    ] * 2

    again = lab.predict(result.model)
    for name, row in in_split(again, "test").items():
        assert {column: row[column] for column in tested[name]} == pytest.approx(tested[name])
    for name in ("metrics", "floor", "clinical_alone", "features_alone"):
        assert again.json[name][metric] == pytest.approx(result.json[name][metric])
    assert "no value for age" in again.flagged["s7-0"]
    with pytest.raises(cdnet.Refusal, match="also uses age, sex"):
        lab.predict(result.model, labels=None)

    for row in lab.rows:
        if row["slide_id"] in tested:
            row |= {
                "age": 20,
                "finding": {"yes": "no", "no": "yes"}[row["finding"]],
                "grade": f"G{int(row['grade'][1]) % 3 + 1}",
                "purity": 900.5,
                "days": 7,
            }
            lab.bags[row["slide_id"]] += 3
    with_other_tests = lab.evaluate(kind, **settings | {"mil__site_folds": 0})
    stored = [Path(each.model, "classifier.safetensors").read_bytes() for each in (result, with_other_tests)]
    assert stored[0] == stored[1]
    assert ModelCard.at(result.model).calibration == ModelCard.at(with_other_tests.model).calibration


@pytest.mark.parametrize("classifier", ["dsmil", "transformer"])
def test_other_networks_learn_survival_from_bags_of_patients(lab, classifier):
    settings = {"mil__classifier": classifier, "mil__bag": "patient", "mil__lr": 0.01, "mil__epochs": 8}
    result = lab.evaluate("survival", **settings)
    assert result.metrics["c_index"].value > 0.55
    assert result.validation_metrics["c_index"].value > 0.65
    slides, again = by_slide(result.json["predictions"]), by_slide(lab.predict(result.model).json["predictions"])
    assert slides["s6-0"]["risk"] == slides["s6-1"]["risk"] and again["s6-0"]["risk"] == again["s6-1"]["risk"]
    assert all(again[name]["risk"] == pytest.approx(row["risk"]) for name, row in in_split(result, "test").items())


def test_a_patients_bag_needs_one_label(lab):
    lab.rows[1]["grade"] = "G1" if lab.rows[0]["grade"] != "G1" else "G2"
    with pytest.raises(cdnet.Refusal, match="slides of p0 have G"):
        lab.evaluate("ordinal", mil__bag="patient")


def test_a_stated_sensitivity_moves_the_threshold_and_a_fraction_of_the_patients_keeps_the_test_set(lab):
    usual = lab.evaluate("classification", mil__classifier="mean_pooling")
    assert usual.json["threshold"] == pytest.approx(np.mean([row["finding"] == "yes" for row in lab.rows]), abs=0.03)
    careful = lab.evaluate("classification", mil__classifier="mean_pooling", task__sensitivity=0.95)
    assert careful.json["validation_metrics"]["sensitivity"]["value"] >= 0.95
    threshold = careful.json["threshold"]
    assert all((row["predicted"] == "yes") == (row["p_yes"] > threshold) for row in careful.predictions.to_pylist())

    half = lab.evaluate("classification", mil__classifier="mean_pooling", mil__train_fraction=0.5)
    assert in_split(half, "test").keys() == in_split(usual, "test").keys()
    widths = [Assessment.at(each.json["assessment"]).validation["accuracy"] for each in (half, usual)]
    assert widths[0].high - widths[0].low > 1.15 * (widths[1].high - widths[1].low)


def test_every_setting_of_the_question_changes_the_evaluations_key(lab, monkeypatch):
    def ensure(store, stage, key, write):
        raise KeyError(key)

    def key(kind, **settings):
        with pytest.raises(KeyError) as raised:
            lab.evaluate(kind, **settings)
        return raised.value.args[0]

    monkeypatch.setattr(Store, "ensure", ensure)
    keys = [
        *(key(kind) for kind in KINDS),
        key("classification", task__sensitivity=0.9),
        key("classification", task__specificity=0.9),
        key("ordinal", task__kind="classification"),
        key("ordinal", task__order=["G3", "G2", "G1"]),
        key("ordinal", cohort__merge_labels=["G3=G2"]),
        key("ordinal", cohort__drop_labels=["G3"]),
        key("ordinal", cohort__filters=["sex=F"]),
        key("survival", cohort__event_values=[0]),
        key("survival", cohort__time_column="purity"),
    ]
    assert len(set(keys)) == len(keys) and key("survival") in keys


def test_new_slides_may_rename_the_outcome_but_not_change_a_covariates_unit(lab):
    model = lab.evaluate("survival", mil__classifier="mean_pooling", cohort__covariates=["age"]).model
    lab.rows = [{{"days": "months", "dead": "status"}.get(key, key): row[key] for key in row} for row in lab.rows]
    lab.rows[2]["age"] = 12
    renamed = {"cohort.time_column": "months", "cohort.event_column": "status"}
    result = lab.call(lambda **given: cdnet.predict(model, **given), renamed)
    assert result.metrics["c_index"].value > 0.75
    assert "age is 12, outside the training range" in result.flagged[lab.rows[2]["slide_id"]]
    lab.rows[2]["age"] = 60 * 365
    with pytest.raises(cdnet.Refusal, match="same unit as in training"):
        lab.predict(model)


def test_a_validation_set_that_is_too_small_is_named(lab):
    for row in lab.rows:
        row["split"] = {0: "test", 1: "train" if row["dead"] else "val"}.get(int(row["patient_id"][1:]) % 3, "train")
    with pytest.raises(cdnet.Refusal, match=r"validation set is too small .* have 0 events"):
        lab.evaluate("survival")
    result = lab.evaluate("classification", mil__classifier="mean_pooling", task__sensitivity=0.95)
    assert "A sensitivity of 0.95 cannot be fixed on only" in Path(result.report).read_text()
