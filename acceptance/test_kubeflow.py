"""What a user does with cdnet on Kubeflow, from the first check to retraining. Any test can be run on its own."""

import subprocess
from datetime import UTC, datetime, timedelta

from acceptance.installation import POLL_SECONDS, RUN_SECONDS
from tests.ops.lab import FIRST
from tests.servers import wait_for
from tests.support import attempt, cdnet, computed, rows

LOOPS = {"tile", "pack", "embed", "evaluate", "promote"}


def test_doctor_accepts_the_store_the_slides_and_the_cluster(installation):
    checks = cdnet(
        *("doctor", "--store", installation.store, "--slides", f"{installation.folder}/slides"),
        *("--namespace", installation.namespace, "--account", installation.account),
    )["checks"]

    statuses = {check["name"]: check["status"] for check in checks}
    assert [statuses[name] for name in ("store", "slides", "cluster")] == ["ok"] * 3, checks


def test_a_run_pretrains_on_two_nodes_and_stores_what_a_local_run_reuses(installation, first_run):
    tasks = installation.tasks_of(first_run["kubeflow_run"])
    assert [name for name, _ in tasks].count("tile") == 2
    assert first_run["status"] == 0

    local = cdnet("run", *installation.cohort)
    assert not any(computed(local).values())
    assert local["slide_counts"]["tiles"] == FIRST
    assert local["promotion"]["action"] == "unchanged"


def test_a_cached_run_has_empty_loops(installation, first_run):
    again = installation.submit(*installation.cluster, "--nodes", 2, *installation.cohort)

    assert again["pipeline_version"] == first_run["pipeline_version"]
    tasks = installation.tasks_of(again["kubeflow_run"])
    assert "finish" in dict(tasks)
    assert not LOOPS & set(dict(tasks))
    assert {state for _, state in tasks} <= {"SUCCEEDED", "SKIPPED"}


def test_metrics_charts_and_the_report_are_artifacts(installation, first_run, tmp_path):
    pipeline = installation.compile("acceptance.artifacts", tmp_path / "artifacts.yaml")

    run = installation.submit("--pipeline", pipeline, *installation.cohort)

    assert ("inspect", "SUCCEEDED") in installation.tasks_of(run["kubeflow_run"])


def test_a_failed_run_gives_its_task_and_its_reason(installation):
    options = [*installation.cluster, *installation.cohort, "--set", "cohort.label_column=grade"]

    run = installation.submit(*options, state="FAILED")

    assert run["status"] == 1
    assert "The task cohort failed" in run["stderr"]
    assert "There is no 'grade' column" in run["stderr"]
    assert "cdnet-event" not in run["stderr"], "The raw log must not be printed."


def test_a_pending_run_says_what_it_waits_for(installation):
    options = [*installation.cluster, *installation.cohort, "--node-selector", "cdnet.io/no-such-node=true"]

    with subprocess.Popen(installation.submit_command(*options), stderr=subprocess.PIPE, text=True) as follower:
        try:
            said = next(line for line in follower.stderr if line.startswith("The task"))
        finally:
            installation.terminate_runs()
        ending = follower.communicate(timeout=RUN_SECONDS)[1]

    assert "check-image is pending: Unschedulable" in said
    assert "terminated it in Kubeflow" in ending
    assert follower.returncode == 1


def test_a_schedule_is_created_fires_changes_and_is_removed(installation, first_run):
    name = installation.name

    def schedule(verb, *options):
        return attempt("schedule", verb, name, *installation.address, *options)

    def listed():
        return [each for each in cdnet("schedule", "list", *installation.address)["schedules"] if each["name"] == name]

    def fired():
        return [run for run in installation.runs() if run.recurring_run_id]

    soon = datetime.now(UTC) + timedelta(minutes=2)
    times = ("--cron", f"{soon.minute} * * * *", "--timezone", "UTC", "--experiment", name)
    try:
        created = schedule("create", *times, *installation.cluster, *installation.cohort)
        assert created.returncode == 0, created.stderr
        (run,) = wait_for(fired, 600, POLL_SECONDS)
        assert run.scheduled_at.minute == soon.minute

        (before,) = listed()
        changed = schedule("change", "--cron", "0 2 1 1 *", "--set", "retrain.growth=0.5")
        assert changed.returncode == 0, changed.stderr
        (after,) = listed()
        assert after["cron"] == "0 2 1 1 *"
        assert after["cluster"] == before["cluster"]
        assert "retrain.growth=0.5" in after["parameters"]["settings"]

        assert schedule("pause").returncode == 0
        assert listed()[0]["paused"]
    finally:
        removed = schedule("remove")

    assert removed.returncode == 0, removed.stderr
    assert not listed()
    assert installation.final_state(run.run_id) == "SUCCEEDED", "The run that was under way must go on."


def test_the_prediction_pipeline_classifies_new_slides(installation, first_run, tmp_path):
    pipeline = installation.compile("cdnet.pipelines.predict", tmp_path / "predict.yaml")
    places = ("--slides", f"{installation.folder}/new-slides", "--store", installation.store)
    model = cdnet("run", *installation.cohort)["model"]

    installation.submit("--pipeline", pipeline, *places, "--parameter", f"model={model}")

    local = cdnet("predict", *places, "--model", model)
    assert [row["slide_id"] for row in rows(local["predictions"])] == [f"S{FIRST}", f"S{FIRST + 1}"]
    assert not any(computed(local).values())


def test_the_study_pipeline_compares_two_encoders(installation, first_run, tmp_path):
    pipeline = installation.compile("cdnet.pipelines.study", tmp_path / "study.yaml")

    installation.submit("--pipeline", pipeline, *installation.cohort, "--parameter", "encoders=cdnet\nvit@5x")

    local = cdnet("study", *installation.cohort, "--encoder", "cdnet", "--encoder", "vit@5x")
    assert [row["name"] for row in local["rows"]] == ["cdnet", "vit@5x"]
    assert not any(computed(local).values())
