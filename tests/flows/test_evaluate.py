"""Evaluating features made elsewhere: the protocol, the project's split, and the report."""

import base64
import re
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from cdnet.artifacts.assessment import Assessment
from cdnet.artifacts.model import ModelCard
from cdnet.config.settings import load_settings
from cdnet.errors import Refusal
from cdnet.executors import local
from cdnet.mil import classifier_file
from cdnet.planning.prepare import prepare
from cdnet.planning.request import Request
from tests.support import by_slide, computed, rows, write_bags, write_sheet

HEADER = ("slide_id", "patient_id", "label")


def cohort(patients, classes=("a", "b")):
    table = [(f"s{p}-{n}", f"p{p}", classes[p % len(classes)]) for p in range(patients) for n in range(1 + p % 3 // 2)]
    bags = {
        slide: np.random.default_rng(at).normal(2 * np.eye(6)[classes.index(label)], 1, (1 + at % 4, 6))
        for at, (slide, _, label) in enumerate(table)
    }
    return table, bags


def hospitals(patients=72):
    """Twelve sites of one class each, whose features show the site and nothing else."""
    table = [(f"s{p}", f"p{p}", "ab"[p % 2], f"h{p % 12}") for p in range(patients)]
    return table, {
        f"s{p}": np.random.default_rng(p).normal(3 * np.eye(12)[p % 12], 0.3, (2, 12)) for p in range(patients)
    }


@pytest.fixture
def evaluate_files(tmp_path):
    def evaluate_files(features, labels, *pairs, project=None, store="store"):
        settings = load_settings("tiny", pairs=pairs)
        sheets = list(map(str, labels)) if isinstance(labels, list) else str(labels)
        request = Request(
            "evaluate", str(tmp_path / store), settings, features=str(features), labels=sheets, project=project
        )
        run = prepare(request, lambda _: None)
        local.execute(run)
        return run.result()

    return evaluate_files


@pytest.fixture
def evaluate(evaluate_files, tmp_path):
    def evaluate(table, bags, *pairs, header=HEADER, **options):
        files = write_bags(tmp_path / "f.parquet", bags), write_sheet(tmp_path / "l.csv", [header, *table])
        return evaluate_files(*files, "mil.epochs=6", "mil.lr=5e-3", *pairs, **options)

    return evaluate


def splits(result):
    return {slide: row["split"] for slide, row in by_slide(result["predictions"]).items()}


def classifier(result):
    return Path(result["model"], "classifier.safetensors").read_bytes()


def test_test_slides_reach_no_choice(evaluate):
    table, bags = cohort(30)
    first = evaluate(table, bags, "mil.outputs=one", "mil.positive_class=b")
    tested = {slide for slide, split in splits(first).items() if split == "test"}
    flipped = [(s, p, {"a": "b", "b": "a"}[label] if s in tested else label) for s, p, label in table]
    changed = {slide: 3 * bag + 1 if slide in tested else bag for slide, bag in bags.items()}
    second = evaluate(flipped, changed, "mil.outputs=one", "mil.positive_class=b")
    assert second["model"] != first["model"]
    assert classifier(second) == classifier(first)
    assert Path(second["model"], "model.json").read_text() == Path(first["model"], "model.json").read_text()


def test_a_score_that_comes_from_sites_is_exposed_and_holding_them_out_leaves_the_model_unchanged(evaluate):
    table, bags = hospitals()
    header, pairs = (*HEADER, "site"), ("split.test_fraction=0.5", "mil.folds=2", "mil.lr=0.05")
    result = evaluate(table, bags, *pairs, header=header)
    found = Assessment.at(result["assessment"])
    assert result["metrics"]["auc"]["value"] > 0.95
    assert result["site_alone"]["auc"]["value"] > 0.95
    assert result["site_held_out"]["auc"]["value"] < 0.75
    assert found.site_held_out.lead["auc"].low > 0
    assert found.site_held_out.slides == found.test_slides == sum(site.test_slides for site in found.sites) == 36
    assert all(sorted(site.patients.values()) == [0, 6] for site in found.sites)

    fewer = [row for row in table if row[0] != next(s for s, split in splits(result).items() if split == "test")]
    skipped = evaluate(fewer, bags, *pairs, "mil.site_folds=0", header=header)
    assert "site_held_out" not in skipped
    assert classifier(skipped) == classifier(result)


@pytest.mark.parametrize("kind", ["gated_attention", "mean_pooling"])
def test_another_classifier_is_stored_and_scores_as_it_was_tested(evaluate, kind):
    table, bags = cohort(30, "abc")
    result = evaluate(table, bags, f"mil.classifier={kind}", "mil.folds=2", "mil.epochs=2")
    ensemble, card = (
        classifier_file.load(Path(result["model"], "classifier.safetensors")),
        ModelCard.at(result["model"]),
    )
    assert [stack.network.NAME for stack in ensemble.networks] == [kind][: kind != "mean_pooling"]
    assert result["metrics"]["auc"]["value"] > 0.85
    assert (result["floor"]["auc"] == result["metrics"]["auc"]) or kind != "mean_pooling"
    for row in (row for row in rows(result["predictions"]) if row["split"] == "test"):
        logits = ensemble.score(bags[row["slide_id"]].astype(np.float32)).logits
        assert card.task.probabilities(card.calibration, logits[None])[0] == pytest.approx(
            [row[f"p_{c}"] for c in "abc"]
        )


def test_a_patient_is_scored_by_the_mean_of_their_slides_unless_those_differ_in_label(evaluate):
    table, bags = cohort(24)
    table = [(slide, patient, "b" if slide == "s2-1" else label) for slide, patient, label in table]
    result = evaluate(table, bags, "split.outer_folds=2", "mil.classifier=mean_pooling")
    slides, found = by_slide(result["predictions"]), Assessment.at(result["assessment"])
    patients = {row["patient_id"]: row for row in rows(result["patient_predictions"])}
    assert patients["p5"]["p_a"] == pytest.approx((slides["s5-0"]["p_a"] + slides["s5-1"]["p_a"]) / 2)
    assert (patients.pop("p2")["label"], found.mixed_patients, found.test_patients) == (None, 1, 24)
    assert found.member_folds == sorted(found.member_folds) and set(found.member_folds) == {0, 1}
    expected = roc_auc_score(*zip(*((row["label"], row["p_b"]) for row in patients.values()), strict=True))
    assert result["patient_metrics"]["auc"]["value"] == pytest.approx(expected)


def test_a_fold_never_learns_from_its_own_patients(evaluate):
    table, bags = cohort(30)
    first = by_slide(evaluate(table, bags, "split.outer_folds=3")["predictions"])
    assert len({(row["patient_id"], row["fold"]) for row in first.values()}) == 30
    assert {row["split"] for row in first.values()} == {"test"}
    flipped = [(s, p, {"a": "b", "b": "a"}[label] if first[s]["fold"] == 0 else label) for s, p, label in table]
    second = by_slide(evaluate(flipped, bags, "split.outer_folds=3")["predictions"])
    for slide, row in first.items():
        assert (second[slide]["p_a"] == pytest.approx(row["p_a"], abs=1e-4)) or row["fold"] != 0
    assert any(abs(second[slide]["p_a"] - row["p_a"]) > 0.05 for slide, row in first.items())


def test_the_order_of_rows_changes_nothing(evaluate):
    table, bags = cohort(20)
    first = evaluate(table, bags)
    assert computed(evaluate(table[::-1], bags)) == {"evaluate": 0, "report": 0}
    elsewhere = evaluate(table[::-1], dict(reversed(bags.items())), store="other")
    assert rows(elsewhere["predictions"]) == rows(first["predictions"])


def test_a_project_keeps_its_split_as_patients_come_go_and_are_renamed(evaluate):
    table, bags = cohort(40)
    first = splits(evaluate(table[:26], bags, project="study"))
    renamed = [(slide, f"x{patient}", label) for slide, patient, label in table[4:]]
    second = splits(evaluate(renamed, bags, project="study"))
    assert all(second[slide] == split for slide, split in first.items() if slide in second)
    assert "test" in {split for slide, split in second.items() if slide not in first}
    with pytest.raises(Refusal, match="split cannot change"):
        evaluate(table, bags, "split.seed=1", project="study")
    one, other = (next(slide for slide in first if first[slide] == split) for split in ("train", "test"))
    with pytest.raises(Refusal, match="would move to another split"):
        evaluate([(s, "joined" if s in (one, other) else p, label) for s, p, label in table], bags, project="study")


def test_a_split_column_is_obeyed_and_checked(evaluate):
    table, bags = cohort(24)
    header, names = (*HEADER, "Split"), ("Train", "Train", "validation", "TEST")
    given = [(*row, names[int(row[1][1:]) // 6]) for row in table]
    with pytest.raises(Refusal, match="patient p2 has slide"):
        evaluate([(*row[:3], "test") if row[0] == "s2-1" else row for row in given], bags, header=header)
    result = evaluate(given, bags, header=header)
    assert splits(result) == {row[0]: row[3].lower().replace("idation", "") for row in given}
    one_class = evaluate([row for row in given if row[2:] != ("a", "TEST")], bags, header=header)
    assert one_class["metrics"]["auc"] == {"value": None, "low": None, "high": None}
    assert "undefined" in Path(one_class["report"]).read_text()


@pytest.mark.parametrize(
    ("bag", "message"),
    [
        (np.full((2, 6), np.nan), "s1-0 has missing or infinite"),
        (np.ones((2, 5)), "all of one length"),
        (cohort(1)[1]["s0-0"], "s0-0 and s1-0 are identical"),
    ],
)
def test_unsound_features_are_refused(evaluate, bag, message):
    table, bags = cohort(20)
    with pytest.raises(Refusal, match=message):
        evaluate(table, bags | {"s1-0": bag})


@pytest.mark.charts
def test_users_text_stays_text(evaluate):
    classes = ("<script>document.title='x'</script>", "$a_{$", "é & ü")
    result = evaluate(*cohort(45, classes))
    assert result["metrics"]["auc"]["value"] > 0.9
    assert all(sum(row[f"p_{name}"] for name in classes) == pytest.approx(1) for row in rows(result["predictions"]))
    page = Path(result["report"]).read_text()
    charts = b"".join(map(base64.b64decode, re.findall(r'svg\+xml;base64,([^"]+)', page)))
    assert b"$a_{$" in charts
    assert b"<script" not in charts + page.encode()


@pytest.mark.slow
def test_real_tcga_features_give_the_published_level_and_nearly_that_at_new_hospitals(shared, evaluate_files):
    folder = shared / "data/tcga_lung_features"
    sheets = [folder / "labels.csv", shared / "data/tcga/tcga-institution-sites.csv"]
    result = evaluate_files(folder / "features.parquet", sheets, "mil.epochs=2", "mil.folds=2", "mil.site_folds=3")
    found = Assessment.at(result["assessment"])
    assert result["metrics"]["auc"]["value"] > 0.86
    assert result["floor"]["auc"]["value"] > 0.86
    assert result["site_alone"]["auc"]["value"] < 0.9
    assert result["site_held_out"]["auc"]["value"] > 0.83
    assert found.site_count == len(found.sites) == 41
    assert len(rows(result["predictions"])) == 1008
    assert len(rows(result["patient_predictions"])) == 911
