import json
import time

import pytest

from cdnet.errors import Refusal
from cdnet.graph import history
from cdnet.graph.monitor import monitored
from tests.ops.commands import refusal, result, said
from tests.ops.lab import FIRST


def states(lab):
    return {run["run"]: run["state"] for run in result("runs", "--store", lab.store)["runs"]}


def test_runs_are_listed_with_their_states(lab, first, monkeypatch):
    going, broken = lab.prepare(), lab.prepare()
    with pytest.raises(Refusal), monitored(broken):
        raise Refusal("The disk is \x1b[31mfull.")
    going, name = going.plan.run_id, broken.plan.run_id
    assert states(lab) == {first["run"]: "finished", going: "unfinished", name: "failed"}
    assert "The disk is \\x1b[31mfull." in said("runs", "show", name, "--store", lab.store)
    with monitored(broken):
        assert states(lab)[name] == "unfinished"
    assert "The disk is" in said("runs", "show", name, "--store", lab.store)  # another shard must not hide it

    shown = result("runs", "show", first["run"][-6:], "--store", lab.store)
    assert (shown["model"], shown["metrics"]) == (first["model"], first["metrics"])
    assert list(shown["seconds"])[:2] == ["cohort", "tile"]
    assert len(result("runs", "--last", 2, "--store", lab.store)["runs"]) == 2
    assert result("runs", "--project", "another", "--store", lab.store)["runs"] == []

    assert set(history.live_runs(broken.store.storage)) == {going, name}
    days_later = time.time() + 3.1 * 86_400
    monkeypatch.setattr(time, "time", lambda: days_later)
    assert history.live_runs(broken.store.storage) == []


def test_a_finished_run_is_listed_without_its_plan_being_read(lab):
    name, store = lab.run()["run"], ("--store", lab.store)
    shown = result("runs", "show", name, *store)
    (lab.store / "runs" / name / "plan.json").write_text("not read")
    assert shown in [run | {"stderr": ""} for run in result("runs", *store)["runs"]]


def test_two_runs_are_compared_on_the_test_slides_that_they_share(lab, first):
    second = lab.run("mil.lr=1e-9", "mil.seed=1", patients=range(FIRST + 2))
    compared = result("runs", "compare", first["run"], second["run"], "--store", lab.store)
    assert compared["settings"] == {"mil.lr": [0.01, 1e-9], "mil.seed": [0, 1]}
    assert (compared["slides_added"], compared["shared_test_patients"]) == (["S24", "S25"], 12)
    assert compared["differences"]["auc"]["value"] < 0

    swapped = lab.run(swapped=range(FIRST))
    text = said("runs", "compare", first["run"], swapped["run"], "--store", lab.store)
    assert "24 labels changed" in text
    assert "cannot be paired" in text


def test_a_run_of_the_first_release_is_listed_and_can_be_promoted(lab, first):
    folder = lab.store / "runs" / first["run"]
    for name in ("cohort", "promote", "end"):
        (folder / f"{name}-0.json").unlink()
    (folder / "report-0.json").write_text(json.dumps({"format": "receipt", "version": 1}))
    for file in (lab.store / "projects").glob("*/models/*"):
        file.unlink()
    assert states(lab) == {first["run"]: "finished"}
    assert "No model is in use" in said("models", "--store", lab.store)
    assert result("models", "promote", first["run"], "--store", lab.store)["projects"][0]["in_use"] == first["model"]


def test_a_whole_id_names_its_run_though_another_starts_with_it(lab):
    run = lab.prepare(dry=True)
    stem = run.plan.run_id
    for name in ("row-1", "row-10"):
        run.plan.run_id = f"{stem}-{name}"
        run.save()
    assert history.find_run(run.store.storage, f"{stem}-row-1").plan.run_id == f"{stem}-row-1"


def test_mistakes_are_named(lab, tmp_path):
    store, unfinished = ("--store", lab.store), lab.prepare().plan.run_id
    assert "no run 'nonesuch'" in refusal("models", "promote", "nonesuch", *store)
    assert "fits several runs" in refusal("runs", "show", "2", *store)
    assert "trained no model" in refusal("models", "promote", unfinished, *store)
    assert "no predictions" in refusal("runs", "compare", unfinished, unfinished, *store)
    assert "cdnet models rollback" in refusal("models", "undo", *store)
    assert "There are no runs" in said("runs", "--store", tmp_path / "nowhere")
    assert not (tmp_path / "nowhere").exists()
