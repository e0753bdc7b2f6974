"""The report, as a browser shows it."""

import base64
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cdnet.artifacts import cautions
from cdnet.artifacts.lineage import Lineage
from cdnet.cohort.splits import Case
from cdnet.config.settings import load_settings
from cdnet.executors import local
from cdnet.graph.plan import PlannedSlide
from cdnet.mil.projection import project
from cdnet.planning.prepare import prepare
from cdnet.planning.request import Request
from tests.support import write_bags, write_sheet

pytestmark = pytest.mark.charts

CLASSES = ("<script>document.title='x'</script>", "$a_{$", "é & ü")
SITES = ("<img src=http://127.0.0.1:9/x>", "_b", "=1+1")


def evaluated(folder, bags, table, *pairs):
    features = write_bags(folder / "bags.parquet", bags)
    sheet = write_sheet(folder / "labels.csv", [("slide_id", "patient_id", "label", "site"), *table])
    settings = load_settings("tiny", pairs=["mil.folds=2", *pairs])
    request = Request("evaluate", str(folder / "store"), settings, labels=str(sheet), features=str(features))
    local.execute(run := prepare(request, lambda _: None))
    return run.result()


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    """Every site has every class. Two slides have no label."""
    rng = np.random.default_rng(0)
    bags = {f"<b>{n}": rng.normal(size=(5, 8)) + 3 * np.eye(8)[n % 3] for n in range(56)}
    table = [(f"<b>{n}", f"p{n}", CLASSES[n % 3], SITES[n // 3 % 3]) for n in range(54)]
    return evaluated(tmp_path_factory.mktemp("report"), bags, table, "mil.epochs=8")


@pytest.mark.parametrize("width", [1280, 360])
def test_it_opens_offline_fits_the_screen_and_keeps_text_as_text(browser, result, width):
    page, address = browser.new_page(viewport={"width": width, "height": 800}), Path(result["report"]).as_uri()
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", complaints.append)
    page.on("pageerror", complaints.append)
    page.goto(address)
    assert [url for url in requests if not url.startswith("data:")] == [address] and not complaints
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate("document.images.length > 4 && [...document.images].every(one => one.naturalWidth)")
    assert page.title().endswith("cdnet report") and page.locator("script, #tested b").count() == 0
    assert all(name in page.inner_text("h1") for name in CLASSES)
    assert sorted(page.locator("#sites tbody th").all_inner_texts()) == sorted(SITES)

    assert page.inner_text("#auc b") == f"{result['metrics']['auc']['value']:.3f}"
    assert page.inner_text("#auc-by-site b") == f"{result['site_held_out']['auc']['value']:.3f}"
    assert f"{result['floor']['auc']['value']:.3f}" in page.inner_text(
        "#comparisons tr:has(th:text-is('Mean-pooling baseline'))"
    )
    flow = dict(zip(*(page.locator(f"#flow {c}").all_inner_texts() for c in ("th", ".number")), strict=True))
    assert flow["No label, or excluded"] == "2" and sum(map(int, flow.values())) == 56
    assert "site alone predicts" not in page.inner_text(".cautions")


def test_names_stay_text_in_the_charts(result):
    page = Path(result["report"]).read_text()
    charts = b"".join(map(base64.b64decode, re.findall(r'svg\+xml;base64,([^"]+)', page))).decode()
    assert all(text in charts for text in ("$a_{$", "_b", "&lt;img")) and "<script" not in charts


def test_a_score_that_comes_from_the_site_is_pointed_out(tmp_path):
    """The features show the site and nothing else, and each site has one class."""
    rng = np.random.default_rng(0)
    bags = {f"s{n}": rng.normal(size=(3, 20)) + 6 * np.eye(20)[n % 20] for n in range(160)}
    table = [(f"s{n}", f"p{n}", "ab"[n % 2], f"site{n % 20}") for n in range(160)]
    result = evaluated(tmp_path, bags, table, "mil.classifier=mean_pooling", "split.outer_folds=4")
    top = Path(result["report"]).read_text().partition("<h2>")[0]
    assert result["metrics"]["auc"]["value"] > 0.95
    assert "The site alone predicts the label" in top and "the AUC falls to" in top


def test_scores_on_fewer_slides_and_a_loss_to_the_baseline_are_pointed_out(tmp_path):
    rng = np.random.default_rng(0)
    bags = {f"s{n}": rng.normal(size=(3, 24)) + 3 * np.eye(24)[n % 2] for n in range(48)}
    table = [(f"s{n}", f"p{n}", "ab"[n % 2], f"site{n % 3}" if n < 36 else "") for n in range(48)]
    result = evaluated(tmp_path, bags, table, "mil.epochs=1", "mil.lr=1e-9", "split.outer_folds=2")
    page = Path(result["report"]).read_text()
    assert "Site alone (the 36 slides with a site)" in page and "does worse than the mean-pooling baseline" in page


@pytest.mark.parametrize(
    ("learnt", "tested", "doubt"),
    [("p1", "p2", None), (None, "p2", "1 slide in its pre-training data"), ("p1", None, "test slides with no named")],
)
def test_an_encoder_is_cleared_only_if_pretraining_and_test_slides_name_their_patients(learnt, tested, doubt):
    lineage = Lineage.of([PlannedSlide(slide_id="a", content="1", patient=learnt)])
    slides = [PlannedSlide(slide_id="b", content="2", patient=tested, case=Case("b", tested or "b", "x", side="test"))]
    said = cautions.about_pretraining(lineage, slides)
    assert doubt in said[0] if doubt else not said


@given(st.integers(2, 30), st.integers(1, 5), st.sampled_from([0, 1e-9, 1, 1e9]))
def test_any_features_can_be_mapped(slides, width, spread):
    points, _ = project(spread * np.random.default_rng(0).normal(size=(slides, width)))
    assert points.shape == (slides, 2) and np.isfinite(points).all()
