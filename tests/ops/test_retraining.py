import re
import shlex
import shutil
import time
from pathlib import Path

import pytest
from sklearn.metrics import roc_auc_score

import cdnet
from cdnet.graph import history
from cdnet.promotion import gate
from cdnet.promotion.registry import Registry, kept_models
from cdnet.stages import promote
from cdnet.store.outputs import open_storage
from cdnet.tasks.classification import Classification
from tests.ops.commands import refusal, result, said
from tests.ops.lab import ALL, FIRST, judged, sheet_rows
from tests.support import by_slide, model_in_use

GROWN = range(FIRST + 4)
WEAK = ("mil.lr=1e-9", "mil.seed=1")


def in_use(lab, project=None):
    return model_in_use(str(lab.store), project)


def decisions(lab):
    (project,) = result("models", "--store", lab.store)["projects"]
    return [decision["action"] for decision in project["decisions"]]


def slides_in(lab, split, **cohort):
    slides = lab.prepare(dry=True, **cohort).plan.slides
    return [int(slide.slide_id[1:]) for slide in slides if slide.case.side == split]


def test_the_first_model_is_put_in_use_and_an_unchanged_cohort_decides_nothing(lab, first):
    assert (first["action"], in_use(lab)) == ("promoted", first["model"])
    again = lab.run()
    assert (again["action"], again["in_use"], decisions(lab)) == ("unchanged", first["model"], ["promoted"])
    assert not any(work["computed"] for work in again["work"].values())


def test_the_encoder_is_kept_only_as_far_as_the_policy_says(lab, first):
    def kept(*pairs, **cohort):
        return lab.prepare(*pairs, dry=True, **cohort).plan.encoders == [first["encoder"]]

    assert not kept("retrain.encoder=on_change", patients=GROWN)
    assert kept("retrain.encoder=on_growth", patients=range(FIRST + 4))
    assert not kept("retrain.encoder=on_growth", patients=range(FIRST + 8))
    assert not kept("retrain.encoder=on_growth", patients=set(range(FIRST)) - set(slides_in(lab, "train")[:4]))
    assert kept(patients=range(ALL))
    assert not kept("pretrain.max_steps=3")
    assert not kept("tiling.min_tissue=0.3")
    assert not kept(project="another")
    shutil.rmtree(first["encoder"])
    assert not kept()


def test_a_model_with_another_encoder_is_compared_on_its_own_features(lab, first):
    second = lab.run("retrain.encoder=on_change", *WEAK, "retrain.margin=0", patients=GROWN)
    assert second["encoder"] != first["encoder"]
    assert (second["action"], in_use(lab)) == ("refused", first["model"])
    assert not any("frozen model" in page.read_text() for page in Path(lab.store).glob("report/*/*/report.html"))
    assert re.search(r"Metric +Test +Reason\n.* AUC +\d\.\d{3}", said("models", "--store", lab.store))

    new = {name: row for name, row in by_slide(second["predictions"]).items() if row["split"] == "test"}
    slides = [lab.slides / f"{name}.svs" for name in new]
    old = by_slide(cdnet.predict(None, slides, store=lab.store, project=first["project"]).json["predictions"])
    truth = [row["label"] == "pale" for row in new.values()]
    aucs = [roc_auc_score(truth, [rows[name]["p_pale"] for name in new]) for rows in (new, old)]
    assert second["difference"]["value"] == pytest.approx(aucs[0] - aucs[1])
    assert aucs[0] < aucs[1]
    # Though refused, its encoder is the one to keep, or every later slide would cost a pre-training.
    later = lab.prepare("retrain.encoder=on_growth", patients=range(FIRST + 6), dry=True)
    assert later.plan.encoders == [second["encoder"]]


def test_without_a_fair_comparison_the_model_in_use_stays(lab, first):
    few = lab.run("mil.seed=1", "retrain.min_patients=13")
    assert (few["action"], in_use(lab)) == ("refused", first["model"])
    assert "there are 12" in few["reason"]
    assert lab.run("mil.seed=1", "retrain.min_patients=13")["action"] == "refused"
    assert decisions(lab) == ["promoted", "refused"]
    assert lab.run("mil.seed=1")["action"] == "promoted"

    folds = {"project": "folds", "encoders": [first["encoder"]]}
    assert lab.run("split.outer_folds=2", **folds)["action"] == "promoted"
    assert "outer folds" in lab.run("split.outer_folds=2", "mil.seed=1", **folds)["reason"]
    assert "Several projects" in refusal("models", "rollback", "--store", lab.store)


def test_patients_that_either_model_has_seen_are_not_compared_on(lab, first):
    leaky = ("split.seed=1", "split.allow_pretraining_overlap=true", "retrain.min_patients=12")
    given = {"encoders": [first["encoder"]]}
    runs = [lab.run(*leaky, f"mil.seed={seed}", **given) for seed in (0, 1)]
    tested = {int(name[1:]) for name, row in by_slide(runs[1]["predictions"]).items() if row["split"] == "test"}
    assert f"there are {len(tested - set(slides_in(lab, 'train')))}." in runs[1]["reason"]


def test_only_a_comparison_needs_a_large_task(lab):
    assert not promote.STAGE.needs_worker(lab.train())
    assert promote.STAGE.needs_worker(changed := lab.train("mil.seed=1"))
    assert "promotion" not in changed.result()
    assert decisions(lab) == ["promoted"]


def test_a_new_class_is_for_a_person_to_accept(lab):
    rows = [(*row[:2], "third") if at > FIRST else row for at, row in enumerate(sheet_rows(range(FIRST + 6)))]
    assert "Its classes are dark, pale, third" in lab.run(patients=range(FIRST + 6), rows=rows)["reason"]


def test_changed_labels_add_up_over_promoted_and_refused_runs(lab):
    limit, train = "retrain.max_label_changes=0.05", slides_in(lab, "train")
    one, two, three = (lab.run(limit, "retrain.margin=1", swapped=train[:n]) for n in (1, 2, 3))
    assert [run["action"] for run in (one, two, three)] == ["promoted", "refused", "refused"]
    assert "3 of the 24 known labels" in three["reason"]
    assert in_use(lab) == one["model"]

    said("models", "promote", three["run"][-6:], "--store", lab.store)
    accepted = lab.run(limit, swapped=train[:3])
    assert (accepted["action"], accepted["labels_changed"], in_use(lab)) == ("unchanged", 0, three["model"])
    said("models", "rollback", "--store", lab.store)
    assert lab.run(limit, swapped=train[:3])["labels_changed"] == 3 / 24
    assert in_use(lab) == one["model"]


def test_renaming_the_slides_does_not_hide_swapped_labels(lab, tmp_path):
    run = lab.train(swapped=range(FIRST))
    known = gate.KnownLabels.of(Registry(run.store.storage, run.plan.project))
    for change in ({"slide_id": "renamed"}, {"content": "scanned again"}):
        changed, among = known.changes([slide.model_copy(update=change) for slide in run.plan.slides], Classification())
        assert len(changed) == among == FIRST


def test_a_new_batch_with_its_labels_the_other_way_round_is_noticed(lab, first):
    run = lab.run("retrain.margin=1", patients=range(ALL), swapped=range(FIRST, ALL))
    assert (run["labels_changed"], in_use(lab)) == (0, first["model"])
    assert "look swapped" in run["reason"]


def test_a_rollback_holds_until_a_model_has_learnt_something_new(lab, first):
    assert "no model before" in refusal("models", "rollback", "--store", lab.store)
    second = lab.run(patients=GROWN)
    assert (second["action"], in_use(lab)) == ("promoted", second["model"])
    said("models", "rollback", "--store", lab.store)

    assert lab.run(patients=GROWN)["action"] == "unchanged"
    assert lab.run("retrain.margin=1", patients=GROWN)["action"] == "unchanged"
    shutil.rmtree(Path(second["model"]).parents[1])
    assert lab.run(patients=GROWN)["action"] == "unchanged"
    lab.prepare(patients=range(FIRST + 8))
    tested = slides_in(lab, "test", patients=range(FIRST + 8))
    assert lab.run(patients=sorted({*GROWN, *tested}))["action"] == "unchanged"
    assert in_use(lab) == first["model"]
    assert lab.run(patients=range(FIRST + 8))["action"] == "promoted"
    assert decisions(lab) == ["promoted", "promoted", "restored", "promoted"]


def test_the_loser_of_a_race_is_judged_against_the_winner(lab, first, monkeypatch):
    rival, slow = lab.train("mil.seed=1"), lab.train("mil.seed=2")
    compare, holders = gate.compare, []

    def overtaken(candidate, holder, known):
        if candidate.run is slow:
            holders.append(holder)
            if len(holders) == 1:
                assert judged(rival)["action"] == "promoted"
        return compare(candidate, holder, known)

    monkeypatch.setattr(gate, "compare", overtaken)
    assert judged(slow)["model"] == in_use(lab)
    assert holders == [first["model"], rival.result()["model"]]
    assert decisions(lab) == ["promoted"] * 3


def test_a_slow_run_does_not_replace_a_later_runs_model(lab):
    slow = lab.train("mil.seed=1")
    time.sleep(max(0, history.start_time(slow.plan.run_id) + 1.01 - time.time()))
    later = lab.run(patients=GROWN)
    assert (judged(slow)["action"], in_use(lab)) == ("unchanged", later["model"])


def test_a_lost_model_is_named_and_made_again(lab, first):
    shutil.rmtree(first["model"])
    assert "cannot be compared with" in lab.run("mil.seed=1")["reason"]
    remade = lab.run()
    assert (remade["action"], in_use(lab)) == ("promoted", remade["model"])


def test_a_comparison_that_could_not_be_made_is_tried_again(lab, first):
    (card := Path(first["model"], "model.json")).rename(aside := lab.store / "aside")
    assert [lab.run("mil.seed=1")["action"] for _ in range(2)] == ["refused"] * 2
    aside.rename(card)
    assert lab.run("mil.seed=1")["action"] == "promoted"
    assert decisions(lab) == ["promoted", "refused", "promoted"]


def test_a_corrected_scale_makes_a_new_candidate(lab, first):
    head, *rows = sheet_rows(range(FIRST))
    corrected = f"S{slides_in(lab, 'train')[0]:02}"
    run = lab.run(rows=[(*head, "mpp"), *((*row, 0.45 if row[0] == corrected else "") for row in rows)])
    assert in_use(lab) == run["model"] != first["model"]


def test_promotion_can_be_left_to_a_person(lab, first):
    run = lab.run("retrain.promote=false", patients=GROWN)
    assert "promotion" not in run
    assert in_use(lab) == first["model"]
    for _ in range(2):
        said("models", "promote", run["run"], "--store", lab.store)
    assert decisions(lab) == ["promoted", "promoted by hand"]
    assert kept_models(open_storage(str(lab.store))) == [(first["model"], first["run"]), (run["model"], run["run"])]


def test_a_split_with_patients_on_both_sides_promotes_nothing(lab, first):
    head, *rows = sheet_rows(range(FIRST))
    rows = [(slide, f"P{at % 12}", label, "test" if at >= 18 else "train") for at, (slide, _, label) in enumerate(rows)]
    leaky = ("split.allow_patient_overlap=true", "split.allow_pretraining_overlap=true")
    run = lab.run(*leaky, rows=[(*head, "split"), *rows], encoders=[first["encoder"]])
    assert "promotion" not in run
    assert f"--model {shlex.quote(run['model'])}" in refusal("models", "promote", run["run"], "--store", lab.store)
    assert in_use(lab) == first["model"]


@pytest.mark.parametrize(
    ("title", "pairs"),
    [
        ("Pearson r", ["task.kind=regression", "cohort.label_column=days"]),
        ("Quadratic kappa", ["task.kind=ordinal", "cohort.label_column=grade"]),
        ("C-index", ["task.kind=survival", "cohort.time_column=days", "cohort.event_column=dead"]),
    ],
)
def test_the_gate_compares_other_tasks_on_their_own_metric(lab, title, pairs):
    def run(patients, *more, follow_up=0):
        rows = [("slide_id", "patient_id", "days", "dead", "grade", "age")]
        for n in patients:
            is_dead = n % 8 != 1
            days = 100 + 400 * (n % 2) + n + (0 if is_dead or title != "C-index" else follow_up)
            rows.append((f"S{n:02}", f"P{n:02}", days, int(is_dead), f"G{1 + n % 2}", 50 + n % 7))
        return lab.run("mil.classifier=mean_pooling", "retrain.margin=1", *pairs, *more, patients=patients, rows=rows)

    assert run(range(FIRST), "cohort.covariates=[age]")["action"] == "promoted"
    assert "needs age" in run(range(FIRST + 4))["reason"]
    grown = run(range(FIRST + 4), "cohort.subgroups=[age]", follow_up=300)
    assert (grown["action"], grown["labels_changed"]) == ("promoted", 0)
    assert f"its {title} minus that of the model in use" in grown["reason"]
