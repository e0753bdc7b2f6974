"""Several targets in one run from slides: the pipeline, promotion, the metrics and `gc`."""

import re
import shlex
from pathlib import Path

import pytest

from cdnet.errors import TooManyFailures
from cdnet.executors.local import execute
from cdnet.graph import history
from cdnet.graph.failures import refuse_too_many
from cdnet.operations.dry_run import dry_run
from cdnet.pipelines.tcga_lung import tcga_lung
from cdnet.store.outputs import open_storage
from tests.kfp_local import kfp_session
from tests.ops.commands import refusal, result
from tests.ops.lab import CLASSES, FIRST, QUICK
from tests.ops.test_monitoring import pushed
from tests.support import computed, write_sheet

BOTH = ("mil.classifier=mean_pooling", "cohort.label_column=[ER, PR]")
SHEET = [
    ("slide_id", "patient_id", "ER", "PR"),
    *((f"S{n:02}", f"P{n:02}", CLASSES[n % 2], CLASSES[n // 2 % 2] if n >= 4 else "") for n in range(FIRST)),
]


def test_the_pipeline_promotes_a_model_for_each_target(lab, first, tmp_path):
    with kfp_session(tmp_path):
        outputs = tcga_lung(
            slides="\n".join(str(lab.slides / f"S{n:02}.svs") for n in range(FIRST)),
            labels=str(write_sheet(tmp_path / "labels.csv", SHEET)),
            store=str(lab.store),
            preset="tiny",
            settings=shlex.join([*QUICK, *BOTH]),
            encoder=first["encoder"],
        ).outputs
    in_use = {found["target"]: found["in_use"] for found in result("models", "--store", lab.store)["projects"]}
    assert outputs["model"].splitlines() == [in_use["ER"], in_use["PR"]]
    assert {"ER_auc", "PR_auc", "slides_ok"} <= outputs["metrics"].metadata.keys()
    assert Path(outputs["report"].path).read_text().count("<iframe") == 2
    assert not history.live_runs(open_storage(str(lab.store)))


def test_a_run_keeps_the_encoder_and_reports_each_target_apart(lab, first, gateway):
    run = lab.prepare(*BOTH, f"monitoring.pushgateway={gateway}", rows=SHEET)
    execute(run)
    found = run.result(*history.children(run))
    assert computed(found) == {"tile": 0, "embed": 0, "evaluate": 2, "report": 2}
    for own in found["targets"].values():
        assert (own["encoder"], own["promotion"]["action"]) == (first["encoder"], "promoted")

    def groups(gauge):
        return set(re.findall(rf'^cdnet_{gauge}.*target="([^"]*)"', pushed(gateway), re.MULTILINE))

    assert groups("test_score") == groups("promotion_refused") == {"er", "pr"}
    assert groups("last_start") == {"er,pr"} and groups("last_success") == {"er,pr", "er", "pr"}

    promote = ("models", "promote", found["run"], "--store", lab.store)
    assert "Choose one with --target" in refusal(*promote)
    assert "ER or PR, not HER2" in refusal(*promote, "--target", "HER2")
    [project] = result(*promote, "--target", "pr")["projects"]
    assert (project["target"], project["in_use"]) == ("PR", found["targets"]["PR"]["model"])


def test_gc_keeps_the_tiles_that_only_the_parent_run_names(lab, first, tmp_path):
    lab.store = tmp_path / "new"
    pairs = (*BOTH, "split.allow_pretraining_overlap=true")
    run = lab.prepare(*pairs, rows=SHEET, encoders=[first["encoder"]], dry=True)
    assert dry_run(run)["dry_run"]["stages"]["evaluate"]["hours"] > 0
    execute(run := lab.prepare(*pairs, rows=SHEET, encoders=[first["encoder"]]))
    found = run.result()
    assert computed(found) == {"tile": FIRST, "embed": FIRST}
    result("gc", "--delete", "--days", 0, "--store", lab.store)
    assert all(Path(uri).is_file() for uri in found["tiles"] + found["features"])


def test_failed_slides_count_against_each_target(lab):
    run = lab.prepare(*BOTH, "cohort.max_failed_fraction=0.13", rows=SHEET, dry=True)
    with pytest.raises(TooManyFailures, match="PR: 3 of 20 slides failed"):
        refuse_too_many(run, dict.fromkeys(["S10", "S11", "S12"], "unreadable"))


def test_a_repeated_target_is_refused_before_it_is_submitted(api, compiled):
    assert "repeats a target" in refusal("submit", *compiled, "--set", "cohort.label_column=[ER, er]")
