"""Studies of the slide classifier's settings, on given features."""

import csv
from pathlib import Path

import pytest
import yaml

import cdnet
from cdnet.graph.history import live_runs
from cdnet.operations.commands import make_request
from cdnet.pipelines.study import study
from cdnet.pipelines.submission import _as_pairs
from cdnet.stages.compare import _best_on_validation
from cdnet.store.outputs import open_storage
from tests.kfp_local import kfp_session
from tests.ops.commands import refusal, result, said
from tests.support import computed

QUICK = ["mil.classifier=mean_pooling", "mil.folds=2"]
FRACTIONS = "mil.train_fraction=0.25,1"


def inputs(small, store, *pairs):
    given = ["--features", small / "features.parquet", "--labels", small / "labels.csv", "--store", store]
    return [*given, *(f"--set={pair}" for pair in (*QUICK, "cohort.label_column=TP53", *pairs))]


def test_the_pipeline_compares_variants_that_a_plain_evaluation_then_finds(small, tmp_path):
    store = tmp_path / "store"
    with kfp_session(tmp_path):
        study(
            features=str(small / "features.parquet"),
            labels=str(small / "labels.csv"),
            store=str(store),
            settings=" ".join([*QUICK, "cohort.label_column=TP53"]),
            vary=FRACTIONS,
        )
    assert not live_runs(open_storage(str(store)))
    found = result("study", *inputs(small, store), "--vary", FRACTIONS)
    assert computed(found) == {"evaluate": 0, "report": 0}
    part, whole = found["rows"]
    assert (part["name"], whole["settings"]) == ("train_fraction=0.25", {"mil.train_fraction": 1})
    assert part["model"] != whole["model"] == result("evaluate", *inputs(small, store))["model"]
    test_scores = [row["metrics"]["auc"]["value"] for row in (part, whole)]
    assert whole["difference"]["auc"]["value"] == pytest.approx(test_scores[1] - test_scores[0])

    sheet = list(csv.DictReader(Path(found["table_csv"]).read_text("utf-8-sig").splitlines()))
    [line] = [line for line in sheet if line["chosen"].lower() == "true"]
    assert found["chosen"] == whole["name"] == line["name"]
    assert float(line["validation_auc"]) == pytest.approx(whole["validation_metrics"]["auc"]["value"])
    assert {"encoder", "auc_low", "difference_accuracy", "floor_auc", "paper_auc", "mil.train_fraction"} <= set(line)
    text = said("study", *inputs(small, store), "--vary", FRACTIONS)
    assert "Validation AUC" in text and "test column would bias it" in text and "outer folds" not in text
    left = result("study", *inputs(small, store), "--vary=mil.train_fraction=0.25,0.5,1", "--dry-run")["dry_run"]
    assert left["work"] == {"evaluate": {"computed": 1, "cached": 2}}


@pytest.mark.parametrize(
    ("pairs", "metric", "title"),
    [
        (["task.kind=regression", "cohort.label_column=purity"], "pearson_r", "Pearson r"),
        (["task.kind=survival", "cohort.time_column=months", "cohort.event_column=died"], "c_index", "C-index"),
    ],
)
def test_each_task_is_compared_on_its_own_metric(small, tmp_path, pairs, metric, title):
    found = cdnet.study(
        features=small / "features.parquet",
        labels=small / "labels.csv",
        vary={"mil.seed": range(2)},
        settings=[*QUICK, "split.outer_folds=2", *pairs],
        store=tmp_path,
    ).json
    assert found["rows"][1]["difference"][metric]["value"] is not None
    assert found["chosen"] == max(found["rows"], key=lambda row: row["validation_metrics"][metric]["value"])["name"]
    text = Path(found["table"]).read_text()
    assert f"Validation {title}" in text and "AUC" not in text
    assert "validation patients of one fold are the test patients of another" in text


def test_the_choice_ignores_the_test_scores():
    def row(name, validation, test, fraction=1):
        scores = {"validation_metrics": {"auc": {"value": validation}}, "metrics": {"auc": {"value": test}}}
        return {"name": name, "settings": {"mil.train_fraction": fraction}, **scores}

    rows = [row("undefined", None, 1), row("lucky", 0.7, 0.99), row("best", 0.8, 0.5), row("tied", 0.8, 0.9)]
    rows.append(row("validated on other patients", 1, 1, fraction=0.5))
    assert _best_on_validation(rows, "auc") == "best"
    assert _best_on_validation(rows[:1], "auc") is None


def test_each_classifier_keeps_its_own_defaults_unless_they_were_set():
    def rates(**options):
        request = make_request("study", vary=["mil.classifier=dsmil,gated_attention"], **options)
        return [variant.mil.lr for variant in request.variants]

    assert rates() == rates(settings=["mil.classifier=transformer"]) == [2e-4, 1e-4]
    assert rates(settings=["mil.lr=2e-4"]) == [2e-4, 2e-4]
    assert rates(preset="tiny") == [1e-3, 1e-3]
    assert len(make_request("study", vary=["mil.lr=1e-3,0.001"]).variants) == 1


def test_a_cluster_is_sent_only_the_classifier_settings_that_were_set(tmp_path):
    config = tmp_path / "settings.yaml"
    config.write_text(yaml.safe_dump({"mil": {"classifier": "gated_attention", "lr": 2e-4}}))
    settings = make_request("run", config=config).settings
    assert _as_pairs(settings, "tcga-lung", config, []) == "mil.classifier=gated_attention mil.lr=0.0002"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--vary=split.seed=1,2"], "'split.seed' is not one"),
        (["--vary=mil.lr"], "gives mil.lr no values"),
        (["--vary=mil.lr=[1"], "is written as in"),
        (["--vary=mil.epoch=1,2"], "Did you mean mil.epochs"),
        (["--vary=mil.lr=1,fast"], "mil.lr cannot be 'fast'"),
        (["--vary=mil.lr=1", "--vary=MIL.lr=2"], "names mil.lr twice"),
        (["--vary=mil.positive_class=WT,other"], "other"),
        ([f"--vary=mil.{key}=2,3,4,5,6" for key in ("seed", "folds", "epochs")], "125 combinations"),
        (["--encoder=cdnet"], "need --slides"),
        (["--slides=slides"], "either slides"),
        (["--set=cohort.label_column=[TP53, KRAS]"], "A study takes one target"),
    ],
)
def test_a_wrong_design_is_refused_before_any_work(small, tmp_path, options, message):
    assert message in refusal("study", *inputs(small, tmp_path / "store"), *options)
    assert not list(tmp_path.glob("store/runs/*"))


def test_the_limit_counts_each_encoder_with_each_variant(tmp_path):
    with pytest.raises(cdnet.Refusal, match="110 rows"):
        cdnet.study("slides", "labels.csv", table="1", vary={"mil.seed": range(11)}, store=tmp_path)
