"""Several targets in one run, on given features. tests/ops/test_several_targets.py has those that need slides."""

from collections import Counter

import pytest

import cdnet
from tests.ops.commands import refusal, result, said
from tests.support import by_slide, computed, read_sheet, write_sheet

BOTH = "--set=cohort.label_column=[TP53, KRAS]"
QUICK = ["mil.classifier=mean_pooling", "mil.folds=2"]


def inputs(small, store):
    given = ["--features", small / "features.parquet", "--labels", small / "labels.csv", "--store", store]
    return [*given, *(f"--set={pair}" for pair in QUICK)]


@pytest.fixture(scope="module")
def done(small, tmp_path_factory):
    store = tmp_path_factory.mktemp("several")
    return store, result("evaluate", *inputs(small, store), BOTH)


def test_the_targets_share_one_split_that_is_stratified_for_each(done):
    tp53, kras = (by_slide(own["predictions"]) for own in done[1]["targets"].values())
    assert (len(tp53), len(kras)) == (60, 45)
    assert all((row["split"] == "test") == (tp53[name]["split"] == "test") for name, row in kras.items())
    for rows in (tp53.values(), kras.values()):
        tested = Counter(row["label"] for row in rows if row["split"] == "test")
        for label, total in Counter(row["label"] for row in rows).items():
            assert abs(tested[label] - 0.2 * total) <= 1


def test_a_later_run_of_one_target_finds_its_model_and_report(small, done):
    store, both = done
    assert computed(both) == {"evaluate": 2, "report": 2}
    for name, own in both["targets"].items():
        alone = result("evaluate", *inputs(small, store), f"--set=cohort.label_column={name}")
        assert computed(alone) == {"evaluate": 0, "report": 0}
        assert all(own[key] == alone[key] for key in alone.keys() - {"run", "work", "compute", "stderr"})


def test_a_shared_note_is_said_once_and_another_names_its_target(done):
    stderr = done[1]["stderr"]
    assert stderr.count("Patients are read from the column") == 1
    assert "KRAS: 15 slides with no label" in stderr and stderr.count("with no label") == 1


def test_python_and_the_terminal_give_each_targets_result(small, done):
    store, both = done
    settings = [*QUICK, "cohort.label_column=[TP53, KRAS]"]
    found = cdnet.evaluate(small / "features.parquet", small / "labels.csv", store=store, settings=settings)
    kras = found.targets["KRAS"]
    assert (list(found.targets), kras.target, kras.targets) == (["TP53", "KRAS"], "KRAS", {"KRAS": kras})
    assert kras.validation_metrics["auc"].value == both["targets"]["KRAS"]["validation_metrics"]["auc"]["value"]
    with pytest.raises(AttributeError, match="Each target has its own result"):
        found.metrics  # noqa: B018
    text = said("evaluate", *inputs(small, store), BOTH)
    assert all(own["report"] in text for own in both["targets"].values())


def test_the_history_leads_to_each_targets_run(done):
    store, both = done
    shown = result("runs", "show", both["run"], "--store", store)
    assert (shown["state"], shown["targets"]["TP53"]["report"]) == ("finished", both["targets"]["TP53"]["report"])
    assert "several targets" in refusal("runs", "compare", both["run"], both["run"], "--store", store)


def test_settings_that_list_several_targets_still_predict_with_the_named_model(small, done):
    store, both = done
    scored = result("predict", *inputs(small, store), BOTH, "--model", both["targets"]["KRAS"]["model"])
    assert scored["target"] == "KRAS" and scored["metrics"]["auc"]["value"] is not None


def test_the_cohort_check_takes_a_sheet_for_each_target_and_shows_the_runs_split(small, done, tmp_path):
    table = read_sheet(small / "labels.csv")
    first = write_sheet(tmp_path / "first.csv", [row[:3] for row in table])
    second = write_sheet(tmp_path / "second.csv", [(row[0], row[3]) for row in table])
    options = ("cohort", "--labels", first, "--labels", second, "--store", tmp_path / "store", BOTH)
    for name, own in result(*options)["targets"].items():
        trained = by_slide(done[1]["targets"][name]["predictions"])
        assert {row["slide_id"]: row["split"] for row in own["cohort"]} == {n: r["split"] for n, r in trained.items()}
    assert "Target KRAS\n  test" in said(*options)


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        (["cohort.label_column=[TP53, KRAS, tp-53]"], "repeats a target: TP53, tp-53"),
        ([f"cohort.label_column={list(range(51))}"], "51 targets, above the limit of 50"),
        (["cohort.label_column=[TP53, EGFR]"], "no 'EGFR' column"),
        (["cohort.label_column=[TP53, purity]"], "purity: "),
        (
            ["cohort.label_column=[a, b]", "task.kind=survival", "cohort.time_column=t", "cohort.event_column=e"],
            "survival run has one target",
        ),
    ],
)
def test_a_wrong_list_is_refused_by_name_and_starts_no_project(small, tmp_path, pairs, message):
    assert message in refusal("evaluate", *inputs(small, tmp_path), *(f"--set={pair}" for pair in pairs))
    assert not list(tmp_path.glob("projects/*"))


def test_an_export_asks_for_one_target(small, tmp_path):
    given = ("--features", small / "features.parquet", "--labels", small / "labels.csv", "--out", tmp_path)
    assert "holds one target" in refusal("export", *given, "--format", "clam", BOTH)
