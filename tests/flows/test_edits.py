"""What the viewer's edits do to later runs, and the score without them."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from cdnet.artifacts import tile_index, without_edits
from cdnet.graph.history import find_run
from cdnet.promotion.candidate import Candidate
from cdnet.slides.strokes import Stroke
from cdnet.stages import embed
from cdnet.store.backends import storage_at
from cdnet.store.edits import Edits, load_edits, save_edits
from tests.ops.commands import result
from tests.prediction.conftest import untrained
from tests.slides.drawing import glass, paint, write_leica
from tests.support import by_slide, read_sheet, write_bags, write_sheet

T = 896
QUICK = "--set=reading.workers=1", "--set=mil.classifier=mean_pooling", "--set=mil.folds=2"


def run_of(store, done):
    return find_run(storage_at(str(store)), done["run"])


def edit(store, done, slide_id, **fields):
    storage = storage_at(str(store))
    [slide] = [slide for slide in run_of(store, done).plan.slides if slide.slide_id == slide_id]
    save_edits(storage, slide, replace(load_edits(storage, [slide]).get(slide_id, Edits()), **fields), done["run"])


def box(action, left, top, right, bottom):
    return Stroke(action, [(left, top), (right, top), (right, bottom), (left, bottom)])


def scored(done):
    return {name: row for name, row in by_slide(done["predictions"]).items() if row["split"] == "test"}


def unedited(done):
    return by_slide(Path(done["predictions"]).with_name(without_edits.FILE))


def scores(rows):
    return {name: value for name, row in rows.items() for key, value in row.items() if key.startswith("p_")}


@pytest.fixture
def evaluate(tmp_path):
    """Evaluates the noisy features of 30 patients with two slides each."""
    rng = np.random.default_rng(0)
    bags = {f"s{n:02}": rng.normal(n // 2 % 2 * 0.3, 1, (3, 4)).astype("f4") for n in range(60)}
    sheet = [(name, f"p{n // 2}", "ab"[n // 2 % 2], "xy"[n // 4 % 2]) for n, name in enumerate(bags)]
    labels = write_sheet(tmp_path / "labels.csv", [("slide_id", "patient_id", "label", "other"), *sheet])
    given = "--features", write_bags(tmp_path / "bags.parquet", bags), "--labels", labels, "--store", tmp_path / "store"
    return lambda *options, command="evaluate": result(command, *given, *QUICK, *options)


def test_excluding_the_errors_raises_the_headline_and_not_the_score_without_edits(evaluate, tmp_path):
    store, half = tmp_path / "store", "--set=split.test_fraction=0.5"
    before = evaluate(half)
    wrong = [name for name, row in scored(before).items() if row["predicted"] != row["label"]]
    for name in wrong:
        edit(store, before, name, excluded=True, reason="looks odd")
    after = evaluate(half)

    assert scored(after).keys() == scored(before).keys() - set(wrong)
    assert after["metrics"]["auc"]["value"] == 1 > before["metrics"]["auc"]["value"]
    assert after["test_edits"]["without_edits"] == pytest.approx(before["metrics"]["auc"])
    counts = f"0 edited and {len(wrong)} excluded"
    assert counts in after["warnings"][0] and f"{wrong[0]} is excluded: looks odd" in after["stderr"]
    assert counts in Path(after["report"]).read_text() and counts in Path(after["model"], "MODEL_CARD.md").read_text()

    old, new = (Candidate.of(run_of(store, done)) for done in (before, after))
    assert new.test_fingerprint == old.test_fingerprint and new.predictions.endswith(without_edits.FILE)

    frozen = result("predict", "--features", tmp_path / "bags.parquet", "--labels", tmp_path / "labels.csv",
                    "--store", store, "--model", after["model"])  # fmt: skip
    assert frozen["test_edits"]["without_edits"] == pytest.approx(before["metrics"]["auc"])
    assert frozen["flagged"][wrong[0]] == "not scored: excluded in the viewer: looks odd"
    assert evaluate(half, "--set=cohort.edits=false")["model"] == before["model"]


def test_in_cross_validation_a_patients_bag_is_put_back_and_scored_by_its_own_fold(evaluate, tmp_path):
    options = "--set=split.outer_folds=2", "--set=mil.bag=patient"
    before = evaluate(*options)
    edit(tmp_path / "store", before, "s00", excluded=True)
    after = evaluate(*options)
    own_fold = {name: row for name, row in scored(before).items() if row["fold"] == scored(before)["s00"]["fold"]}
    assert scores({name: unedited(after)[name] for name in own_fold}) == pytest.approx(scores(own_fold), abs=1e-3)
    assert scores(scored(after))["s01"] != pytest.approx(scores(own_fold)["s01"], abs=1e-3)


@pytest.mark.slow
def test_each_target_and_each_row_of_a_study_has_a_score_without_edits(evaluate, tmp_path):
    before = evaluate()
    edit(tmp_path / "store", before, min(scored(before)), excluded=True)
    targets = evaluate("--set=cohort.label_column=[label,other]")["targets"]
    study = evaluate("--vary=mil.seed=0,1", command="study")
    assert [each["test_edits"]["excluded"] for each in (*targets.values(), *study["rows"])] == [1] * 4
    assert Path(study["table"]).read_text().count("Without the edits") == 2


def test_strokes_land_on_a_slide_with_offset_bounds_and_can_be_undone(tmp_path):
    write_leica(tmp_path / "a.scn", paint(glass(3 * T, T), 0, 0, T, T), x=700, y=300, side=4 * T)
    store = tmp_path / "store"
    given = "--slides", tmp_path / "a.scn", "--store", store, *QUICK
    before = result("tile", *given)
    strokes = [box("remove", 700, 300, 700 + T + 50, 300 + T), box("add", 700 + 2 * T, 300, 700 + 3 * T, 300 + T)]
    edit(store, before, "a", strokes=strokes)
    after = result("tile", *given)
    run = run_of(store, after)
    [tiled] = tile_index.stored(run, run.plan.slides)
    assert tiled.corners().tolist() == [[700 + 2 * T, 300]] and "edited in the viewer: a" in after["stderr"]
    assert result("outlines", *given, "--out", tmp_path / "outlines")["tiles"] == before["tiles"]
    edit(store, before, "a", strokes=[])
    assert result("tile", *given)["tiles"] == before["tiles"]


@pytest.mark.slow
def test_a_run_and_its_feature_set_score_the_test_slides_with_their_unedited_masks(drawn, tmp_path):
    store = tmp_path / "store"
    common = "--labels", drawn / "labels.csv", "--store", store, *QUICK, "--set=split.test_fraction=0.5"
    slides = "--slides", drawn / "slides"
    before = result("run", *slides, *common, "--encoder", untrained("vit@5x", tmp_path / "encoder"))
    by_size = sorted(scored(before), key=lambda name: scored(before)[name]["label"])
    halved, erased, excluded = by_size[1], by_size[0], by_size[-1]
    edit(store, before, halved, strokes=[box("remove", 0, 0, 2 * T, 9 * T)])
    edit(store, before, erased, strokes=[box("remove", 0, 0, 9 * T, 9 * T)])
    edit(store, before, excluded, excluded=True, reason="folded")
    outdated = result("evaluate", "--features", before["feature_set"], *common)
    assert "The features of 2 slides were made with other edits" in outdated["stderr"]

    run = run_of(store, before)
    [encoder] = embed.encoders_of(run)
    [tiled] = tile_index.stored(run, [slide for slide in run.plan.slides if slide.slide_id == halved])
    # This slide's unedited tiles and features have to be made again.
    shutil.rmtree(store / "tile" / tile_index.key(run, tiled.slide))
    shutil.rmtree(store / "embed" / embed.key(run, tiled, encoder.content))
    after = result("run", *slides, *common, "--encoder", tmp_path / "encoder")

    assert after["work"]["tile"]["computed"] == 2 and after["work"]["embed"]["computed"] == 1
    table = by_slide(after["slides"])
    assert (table[erased]["status"], table[excluded]["status"]) == ("empty", "excluded")
    assert scores(scored(after))[halved] != scores(scored(before))[halved]
    assert scores(unedited(after)) == pytest.approx(scores(scored(before)), abs=1e-3)
    assert (after["test_edits"]["edited"], after["test_edits"]["excluded"]) == (2, 1)

    other_store = [tmp_path / "other" if option == store else option for option in common]
    elsewhere = result("evaluate", "--features", after["feature_set"], *other_store)
    assert elsewhere["test_edits"] == after["test_edits"]

    frozen = result("predict", *slides, *common[:4], "--model", after["model"], "--set=predict.heatmaps=false")
    assert frozen["test_edits"]["slides"] == len(scored(before))
    assert excluded in [row[0] for row in read_sheet(Path(frozen["predictions_csv"]))]
