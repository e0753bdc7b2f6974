"""What a user sees for each kind of task: the report, the model card, the terminal and the metrics."""

import base64
import re
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from kfp import dsl

import cdnet
from cdnet.cli.summary import summary
from cdnet.components import display
from cdnet.graph.history import find_run
from cdnet.graph.metrics import result_gauges
from cdnet.statistics.estimate import TITLES, Estimate
from cdnet.statistics.survival import log_rank
from cdnet.store.outputs import open_storage
from cdnet.tasks import TASKS
from tests.prediction.planting import command, read_csv
from tests.support import rows, write_bags, write_sheet

pytestmark = pytest.mark.charts

SETTINGS = {
    "classification": ["cohort.label_column=status", "task.sensitivity=0.9"],
    "ordinal": ["cohort.label_column=grade", "task.order=[low, mid, high]", "mil.train_fraction=0.5"],
    "regression": ["cohort.label_column=purity", "mil.bag=patient"],
    "survival": ["cohort.time_column=days", "cohort.event_column=died", "cohort.covariates=[<i>age, sex]"],
}
OWN_FIGURE = {
    "classification": "roc-curve.pdf",
    "ordinal": "confusion-matrix.pdf",
    "regression": "predicted-against-true.pdf",
    "survival": "kaplan-meier.pdf",
}
COLUMNS = ("slide_id", "patient_id", "status", "grade", "purity", "days", "died", "<i>age", "sex")


def write_cohort(folder, numbers):
    """The features show the status, grade and purity. Age alone shows survival. Slides 0 to 9 share patients."""
    bags, table = {}, [COLUMNS]
    for number in numbers:
        patient = number // 2 if number < 10 else number
        rng = np.random.default_rng(patient)
        level, age = rng.normal(), int(rng.integers(40, 90))
        days = round(1000 * np.exp((65 - age) / 10 + 0.3 * rng.normal()))
        grade = ("low", "mid", "high")[np.searchsorted([-0.5, 0.5], level)]
        labels = "tumour" if level > 0 else "normal", grade, round(50 + 15 * level, 1), days, int(patient % 4 > 0)
        table.append((f"s{number}", f"p{patient}", *labels, age, ("<b>f", "m")[patient % 3 == 0]))
        bags[f"s{number}"] = np.random.default_rng([1, number]).normal(size=(4, 6)) + level * np.eye(6)[0]
    folder.mkdir()
    return write_bags(folder / "bags.parquet", bags), write_sheet(folder / "labels.csv", table)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    home = tmp_path_factory.mktemp("kinds")
    features, sheet = write_cohort(home / "own", range(150))
    options = {"store": home / "store", "listener": lambda _: None}

    @cache
    def trained(kind):
        quick = ["mil.classifier=mean_pooling", "mil.folds=2", "cohort.subgroups=[sex]", f"task.kind={kind}"]
        return cdnet.evaluate(features, sheet, project=kind, settings=[*quick, *SETTINGS[kind]], **options).json

    def validate(kind, folder, numbers, *settings):
        features, sheet = write_cohort(folder, numbers)
        return cdnet.predict(trained(kind)["model"], features=features, labels=sheet, settings=settings, **options).json

    return SimpleNamespace(store=str(home / "store"), trained=trained, validate=validate)


def opened(browser, result, width=1280):
    page = browser.new_page(viewport={"width": width, "height": 800})
    page.goto(Path(result["report"]).as_uri())
    return page


def charts_of(result):
    page = Path(result["report"]).read_text()
    return [base64.b64decode(svg).decode() for svg in re.findall(r'svg\+xml;base64,([^"]+)', page)]


def figure(estimate):
    return str(Estimate(**estimate)).split()[0]


@pytest.mark.parametrize("kind", SETTINGS)
def test_the_page_shows_the_tasks_own_scores_and_fits_a_phone(browser, lab, kind):
    result, main = lab.trained(kind), TASKS[kind].HEADLINE[0]
    page = opened(browser, result, 360)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.evaluate("[...document.images].every(one => one.naturalWidth)")
    assert page.inner_text(f"#{main} b") == figure(result["metrics"][main])
    cells = page.locator("#metrics tbody tr").first.locator("td").all_inner_texts()
    scores = [figure(result[key][main]) for key in ("metrics", "patient_metrics", "validation_metrics")]
    assert [cell.split()[0] for cell in cells] == scores
    assert page.locator(".subgroups tbody th").all_inner_texts() == ["<b>f", "m"]
    assert figure(result["subgroups"]["sex"][1]["metrics"][main]) in page.inner_text(".subgroups tbody tr:last-child")
    protocol = page.inner_text("#protocol")
    assert ("only 50% of the training" in protocol) == (kind == "ordinal")
    assert ("mil.bag=patient" in protocol) == (kind == "regression")
    page.close()


@pytest.mark.parametrize("kind", SETTINGS)
def test_the_card_the_terminal_and_the_metrics_show_the_tasks_own_scores(lab, kind):
    result, headline = lab.trained(kind), TASKS[kind].HEADLINE
    test, validation = (result[key][headline[0]] for key in ("metrics", "validation_metrics"))
    shown = command("runs", "show", result["run"], "--store", lab.store).output
    for text in (Path(result["model"], "MODEL_CARD.md").read_text(), "\n".join(summary(result)), shown):
        assert str(Estimate(**test)) in text and str(Estimate(**validation)) in text
    listed = command("runs", "--store", lab.store, "--project", kind).output
    assert re.search(rf"{TITLES[headline[0]]} +{figure(validation)} +{figure(test)}", listed)
    compared = command("runs", "compare", result["run"], result["run"], "--store", lab.store).output
    assert re.search(rf"^{TITLES[headline[0]]} +0.000", compared, re.MULTILINE)

    gauges = {gauge.name: gauge.samples for gauge in result_gauges(find_run(open_storage(lab.store), result["run"]))}
    for name, key in (("cdnet_test_score", "metrics"), ("cdnet_validation_score", "validation_metrics")):
        values = {each.labels["metric"]: each.value for each in gauges[name] if each.labels["part"] == "value"}
        assert values == {metric: result[key][metric]["value"] for metric in headline}
    display.show_charts(result["predictions"], charts := dsl.ClassificationMetrics())
    assert bool(charts.metadata) == (kind in ("classification", "ordinal"))


def test_classes_show_precision_and_how_the_threshold_was_chosen(browser, lab):
    result = lab.trained("classification")
    page = opened(browser, result)
    assert f"above {result['threshold']:.3g}" in page.inner_text("#decision")
    assert "for a sensitivity of 0.9" in page.inner_text("#decision")
    assert figure(result["metrics"]["npv"]) in page.inner_text("#metrics tr:has-text('NPV for tumour')")
    assert page.get_by_alt_text("Precision-recall curve").count() == 1


def test_grades_are_in_their_order_and_numbers_stand_beside_the_trivial_baseline(browser, lab):
    page = opened(browser, lab.trained("ordinal"))
    assert page.locator("#confusion tbody th").all_inner_texts() == ["low", "mid", "high"]

    result = lab.trained("regression")
    page = opened(browser, result)
    assert page.inner_text("#mae-of-median b") == figure(result["metrics"]["mae_of_median"])
    assert "True purity" in charts_of(result)[0]
    tested = [row for row in rows(result["predictions"]) if row["split"] == "test"]
    worst = max(tested, key=lambda row: abs(row["label"] - row["predicted"]))
    assert page.locator("#tested td").first.inner_text() == worst["slide_id"]


def test_survival_is_drawn_by_patient(browser, lab):
    result = lab.trained("survival")
    page = opened(browser, result)
    patients = [row for row in rows(result["patient_predictions"]) if row["split"] == "test"]
    times, events, risks = np.array([(row["time"], row["event"], row["risk"]) for row in patients]).T
    counts = [f"{number:.0f}" for group in (risks <= 0, risks > 0) for number in (group.sum(), events[group].sum())]
    assert page.locator("#risk-groups td").all_inner_texts() == counts
    p = log_rank(times, events, risks > 0)
    assert page.inner_text("#log-rank").endswith("p < 0.0001" if p < 1e-4 else f"p = {p:.2g}")
    at_risk = re.findall(r">([^<]+)</text>", charts_of(result)[0].partition("Patients at risk")[2])
    assert at_risk[:2] == ["low risk", counts[0]]


def test_covariates_that_beat_the_features_are_the_first_caution(browser, lab):
    result = lab.trained("survival")
    page = opened(browser, result)
    first, second = page.locator(".cautions li").all_inner_texts()[:2]
    assert first.startswith("The covariates alone (<i>age, sex) score above the image features alone")
    assert second.startswith("The image features") and "add" in second
    for title, key in (("Covariates alone", "clinical_alone"), ("Features alone", "features_alone")):
        assert figure(result[key]["c_index"]) in page.inner_text(f"#comparisons tr:has(th:text-is('{title}'))")
    card = Path(result["model"], "MODEL_CARD.md").read_text()
    assert "--features FEATURES --labels SHEET" in card and r"| sex | \<b\>f, m |" in card
    assert "score above the image features" in card


@pytest.mark.parametrize("kind", SETTINGS)
def test_a_frozen_model_gets_a_report_without_the_training_parts(browser, lab, kind, tmp_path):
    settings = f"predict.out={tmp_path}/out", "predict.min_tiles=5"
    result = lab.validate(kind, tmp_path / "new", range(140, 180), *settings)
    assert (tmp_path / "out/report.html").read_bytes() == Path(result["report"]).read_bytes()
    page, main = opened(browser, result), TASKS[kind].HEADLINE[0]
    assert page.inner_text(f"#{main} b") == figure(result["metrics"][main])
    assert "were frozen" in page.inner_text("#protocol")
    assert not {"Training", "Feature space"} & set(page.locator("h2").all_inner_texts())
    seen = [row["slide_id"] for row in rows(result["predictions"]) if row["split"] == "train"]
    assert seen and page.inner_text("#seen") == ", ".join(seen)
    assert page.locator("#tested tbody tr").count() == 40 - len(seen)
    assert page.locator("#flagged tbody tr").count() == len(result["flagged"]) == 40
    assert ("Covariates alone" in page.inner_text("#comparisons")) == (kind == "survival")
    assert f"Report       {tmp_path}/out/report.html" in summary(result)
    assert float(read_csv(tmp_path / "out/metrics.csv")[0]["value"]) == result["metrics"][main]["value"]
    assert (tmp_path / "out/figures" / OWN_FIGURE[kind]).read_bytes().startswith(b"%PDF")
    page.close()


@pytest.mark.parametrize("kind", SETTINGS)
def test_one_new_slide_still_gets_a_report(lab, kind, tmp_path):
    result = lab.validate(kind, tmp_path / "new", [200])
    assert "<b>undefined</b>" in Path(result["report"]).read_text()
    assert any(line.startswith("s200  ") for line in summary(result))


def test_the_report_of_a_frozen_model_can_be_left_out(lab, tmp_path):
    result = lab.validate("regression", tmp_path / "new", range(200, 204), "predict.report=false")
    assert "metrics" in result and "report" not in result
