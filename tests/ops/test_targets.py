"""A project has a model in use for each target, and a prediction takes only the one that is meant."""

import json
import shutil
from pathlib import Path

import pytest

import cdnet
from cdnet.errors import Refusal
from cdnet.promotion.registry import registries
from cdnet.store.outputs import open_storage
from tests.ops.commands import refusal, result, said
from tests.ops.lab import CLASSES, FIRST, Lab
from tests.support import write_sheet

POOLING = "mil.classifier=mean_pooling"
SHEET = [
    ("slide_id", "patient_id", "ER", "PR"),
    *((f"S{n:02}", f"P{n:02}", CLASSES[n % 2], CLASSES[n // 2 % 2]) for n in range(FIRST)),
]


def full_run(lab, first, target, *pairs, **request):
    """The lab's own pre-training is a trial, but a run that is given its encoder is not."""
    request = {"rows": SHEET, "encoders": [first["encoder"]]} | request
    return lab.run(POOLING, f"cohort.label_column={target}", *pairs, **request)


def predict(lab, model=None, *, settings=(), **options):
    settings = {"predict.heatmaps": False, **dict(settings)}
    return cdnet.predict(model, lab.slides / "S01.svs", store=lab.store, settings=settings, **options)


def in_use(lab):
    return {found["target"]: found["run"] for found in result("models", "--store", lab.store)["projects"]}


@pytest.fixture(scope="module")
def two_targets(first_lab, tmp_path_factory):
    original, first = first_lab
    lab = Lab(original.slides, shutil.copytree(original.store, tmp_path_factory.mktemp("targets") / "store"))
    return lab, {target: full_run(lab, first, target) for target in ("ER", "PR")}


def test_each_target_has_its_own_model_on_one_split(two_targets, first_lab):
    lab, runs = two_targets
    assert [(run["target"], run["action"]) for run in runs.values()] == [("ER", "promoted"), ("PR", "promoted")]
    assert {run["project"] for run in runs.values()} == {first_lab[1]["project"]}
    assert in_use(lab) == {"label": first_lab[1]["run"], "ER": runs["ER"]["run"], "PR": runs["PR"]["run"]}


def test_a_prediction_asks_for_the_target_and_says_which_model_it_took(two_targets, capsys):
    lab, runs = two_targets
    with pytest.raises(Refusal, match="--target: ER, PR"):
        predict(lab)
    for chosen in (predict(lab, target="pr"), predict(lab, settings={"cohort.label_column": "PR"})):
        assert (chosen.target, chosen.model) == ("PR", runs["PR"]["model"])
    printed = capsys.readouterr().err
    assert f"model of run {runs['PR']['run']}" in printed and "It predicts PR" in printed
    with pytest.raises(Refusal, match="no model in use for HER2, only for: ER, PR"):
        predict(lab, target="HER2")
    with pytest.raises(Refusal, match="predicts ER, and --target is PR"):
        predict(lab, runs["ER"]["model"], target="PR")


def test_a_model_is_scored_against_its_own_target(two_targets, tmp_path):
    lab, runs = two_targets
    model, header = runs["PR"]["model"], ("slide_id", "label", "ER", "PR")
    sheet = write_sheet(tmp_path / "all.csv", [header, ("S01", "pale", "pale", "dark")])
    assert predict(lab, model, labels=sheet).predictions["label"].to_pylist() == ["dark"]
    with pytest.raises(Refusal, match=r"predicts PR.*label_column is ER"):
        predict(lab, model, labels=sheet, settings={"cohort.label_column": "ER"})
    renamed = write_sheet(tmp_path / "renamed.csv", [("slide_id", "PgR"), ("S01", "dark")])
    scored = predict(lab, model, labels=renamed, settings={"cohort.label_column": "PgR"})
    assert (scored.target, scored.predictions["label"].to_pylist()) == ("PR", ["dark"])


def test_a_rollback_and_gc_keep_to_each_target(two_targets, first_lab, tmp_path):
    original, runs = two_targets
    lab = Lab(original.slides, shutil.copytree(original.store, tmp_path / "store"))
    second = full_run(lab, first_lab[1], "er", "mil.seed=1", "retrain.margin=1")
    assert (second["action"], second["labels_changed"]) == ("promoted", 0)
    assert "--target" in refusal("models", "rollback", "--store", lab.store)
    assert "no model before" in refusal("models", "rollback", "--target", "PR", "--store", lab.store)
    said("models", "rollback", "--target", "ER", "--store", lab.store)
    said("gc", "--days", 0, "--delete", "--store", lab.store)
    for target, run in runs.items():
        assert in_use(lab)[target] == run["run"]
        assert predict(lab, target=target).target == target


def test_gc_keeps_the_models_of_other_labels_under_the_same_column_name(lab):
    head, *rows = SHEET
    labelled_by_pr = [(*head[:2], "unused", "label"), *rows]
    others = [lab.run(POOLING, rows=labelled_by_pr), lab.run(POOLING, swapped=range(FIRST))]
    assert all("give their column its own name" in run["reason"] for run in others)
    said("gc", "--days", 0, "--delete", "--store", lab.store)
    assert all(Path(run["model"], "model.json").is_file() for run in others)


def test_a_trials_model_is_taken_only_when_asked_for_and_gives_way_to_a_full_run(lab, first):
    with pytest.raises(Refusal, match=f"a trial's, add `--project {first['project']} --target label`"):
        predict(lab)
    assert predict(lab, project=first["project"]).model == first["model"]

    too_few = "retrain.min_patients=100"
    full = lab.run(POOLING, too_few, encoders=[first["encoder"]])
    assert (full["action"], predict(lab).model) == ("promoted", full["model"])
    trial = lab.run(POOLING, "mil.seed=1", "retrain.margin=1")
    assert (trial["action"], trial["in_use"]) == ("unchanged", full["model"])
    said("models", "promote", trial["run"], "--store", lab.store)
    assert predict(lab).model == trial["model"]


def test_the_demos_model_is_taken_only_when_asked_for(lab, first):
    demo = Lab(shutil.copytree(lab.slides, lab.store / "demo/slides"), lab.store)
    shown = demo.run(POOLING, encoders=[first["encoder"]], project="tour")
    with pytest.raises(Refusal, match=r"the demo's, add .--project tour --target label"):
        predict(lab)
    assert predict(lab, project="tour").model == shown["model"]
    said("models", "promote", first["run"], "--store", lab.store)
    assert predict(lab).model == first["model"]


def as_version_1(store):
    """Rewrites the decisions as they were before they named a target."""
    for file in store.glob("projects/*/models/*.json"):
        fields = json.loads(file.read_text()) | {"version": 1}
        new = ("target", "cut_short", "demo", "checksum")
        file.write_text(json.dumps({name: value for name, value in fields.items() if name not in new}))


def test_a_project_whose_decisions_name_no_target_keeps_its_model_in_use(two_targets, tmp_path):
    original, runs = two_targets
    lab = Lab(original.slides, shutil.copytree(original.store, tmp_path / "store"))
    as_version_1(lab.store)
    assert in_use(lab) == {"PR": runs["PR"]["run"]}
    assert predict(lab).target == "PR"
    assert f"models promote {runs['ER']['run']}" in refusal("models", "rollback", "--store", lab.store)
    said("models", "promote", runs["ER"]["run"], "--store", lab.store)
    assert [registry.target for registry in registries(open_storage(str(lab.store)))] == ["PR", "ER"]
