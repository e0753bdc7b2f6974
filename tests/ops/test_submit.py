"""The real `kfp.Client`, against a stand-in for its API."""

import json
import subprocess
import sys
from datetime import datetime

import pytest
import tzlocal
from kfp import compiler

from cdnet.cluster import kubeflow
from cdnet.config.settings import load_settings
from cdnet.pipelines import predict, study, tcga_lung
from cdnet.pipelines.placement import Cluster
from tests.ops.commands import invoke, refusal, result, said
from tests.ops.kubeflow_api import IMAGE, PLACES, Refused, request_of
from tests.servers import free_ports


def test_a_version_is_named_by_its_content_and_uploaded_once(api, compiled):
    first = result("submit", "--image", IMAGE, *PLACES, "--shards", 3, "--slides", "gs://b/more slides")
    script = [sys.executable, tcga_lung.__file__, "--host", api.url, "--image", IMAGE, *PLACES, "--json"]
    again = json.loads(subprocess.run(script, stdout=subprocess.PIPE, check=True).stdout)
    other = result("submit", "--image", IMAGE, "--gpus", 4, *PLACES)

    assert first["pipeline_version"] == again["pipeline_version"] != other["pipeline_version"]
    versions, runs = api.kept["pipeline_versions"], api.kept["runs"]
    assert [version["display_name"] for version in versions] == [first["pipeline_version"], other["pipeline_version"]]
    assert [run["run_id"] for run in runs] == [each["kubeflow_run"] for each in (first, again, other)]
    used = [run["pipeline_version_reference"]["pipeline_version_id"] for run in runs]
    assert used == [versions[at]["pipeline_version_id"] for at in (0, 0, 1)]
    assert runs[0]["runtime_config"]["parameters"] == {
        "slides": "gs://b/slides\ngs://b/more slides",
        "labels": "gs://b/labels.csv",
        "store": "gs://b/store",
        "shards": 3,
    }
    assert len(api.kept["pipelines"]) == len(api.kept["experiments"]) == 1


def test_the_loser_of_a_race_to_upload_adopts_the_winner(api, compiled):
    name = result("submit", *compiled)["pipeline_version"]
    pipeline, version = api.kept["pipelines"].pop(), api.kept["pipeline_versions"].pop()
    api.before["POST pipelines"] = lambda: api.kept["pipelines"].append(pipeline)
    api.before["POST pipelines/upload_version"] = lambda: api.kept["pipeline_versions"].append(version)
    assert result("submit", *compiled)["pipeline_version"] == name
    assert (len(api.kept["pipeline_versions"]), len(api.kept["runs"]), api.before) == (1, 2, {})


def test_local_settings_reach_the_cluster_as_they_were_typed(api, compiled, tmp_path):
    (config := tmp_path / "study.yaml").write_text(said("settings", "--preset", "tiny", "--set", "split.by=site"))
    pairs = ['cohort.label_column=Patient\'s "grade" é', "mil.positive_class=no", "mil.lr=1e-7"]
    result("submit", *compiled, "--config", config, *(part for pair in pairs for part in ("--set", pair)))
    assert request_of(api.kept["runs"][0]).settings == load_settings("tcga-lung", config, pairs)
    assert "pushgateway" not in api.kept["runs"][0]["runtime_config"]["parameters"]["settings"]
    assert "on_growth" in said("schedule", "create", "a", *compiled, "--config", config, "--cron", "* * * * *")


def test_following_gives_the_runs_exit_status(api, compiled, monkeypatch):
    api.states = ["PENDING", 503, "RUNNING", "SUCCEEDED"]
    assert result("submit", *compiled, "--follow")["state"] == "SUCCEEDED"
    api.states = ["RUNNING", "FAILED"]
    assert "ended FAILED" in refusal("submit", *compiled, "--follow")
    api.states = ["CANCELING", "CANCELED"]
    assert "ended CANCELED" in refusal("submit", *compiled, "--follow")
    api.states = ["RUNNING", 503]
    monkeypatch.setattr(kubeflow, "_SILENCE_SECONDS", 0.05)
    lost = invoke("submit", *compiled, "--follow")
    assert (lost.exit_code, lost.stdout.strip()) == (3, api.kept["runs"][-1]["run_id"])
    assert "may still be going" in lost.stderr


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--slides", "slides/"), "cannot reach --slides slides/"),
        (("--store", "/data/store"), "a path on a --volume"),
        (("--encoder", "./encoder"), "cannot reach --encoder"),
        (("--encoder", "gs://b/a+b/encoder+./mine"), "cannot reach --encoder ./mine"),
        (("--encoder", "gs://b/a+b+resnet18@70x"), "@20x"),
        (("--encoder", "gs://b/a+b+resnet18@70x-pyramid"), "@20x"),
        (("--encoder", "vit@5x"), "no published weights"),
        (("--set", "storage.gdc_folder=/mnt/gdc"), "cannot reach storage.gdc_folder"),
        (("--set", "predict.out=results"), "cannot reach predict.out"),
        (("--set", "mil.epoch=3"), "Did you mean mil.epochs"),
        (("--store", ""), "--store is needed"),
        (("--parameter", "shard=2"), "no parameter shard"),
        (("--parameter", "shards=many"), "cannot be 'many'"),
        (("--gpus", 2), "--gpus is fixed"),
        (("--pipeline", __file__), "not a compiled Kubeflow pipeline"),
        (("--host", "localhost:8080"), "must start with http"),
    ],
)
def test_what_would_fail_on_the_cluster_fails_here(api, compiled, options, cause):
    given = dict(zip(compiled[::2], compiled[1::2], strict=True))
    kept = [word for name, value in given.items() if name not in options for word in (name, value)]
    assert cause in refusal("submit", *kept, *options)
    assert not any(api.kept.values())


@pytest.mark.parametrize(
    "encoder", ["gs://b/h+e/encoder", "gs://b/c++", "gs://b/a+b+gs://b/c+d", "gs://b/a+b+resnet18@5x"]
)
def test_an_encoders_folder_may_have_a_plus_in_its_name(api, compiled, encoder):
    result("submit", *compiled, "--encoder", encoder)
    assert api.kept["runs"][0]["runtime_config"]["parameters"]["encoder"] == encoder


def test_a_volume_makes_its_paths_reachable(api):
    options = ("submit", "--image", IMAGE, "--volume", "slides", "--labels", "/data/labels.csv")
    assert "a path under /data" in refusal(*options, "--slides", "/database/slides")
    result(*options, "--slides", "/data/slides")
    assert "store" not in api.kept["runs"][0]["runtime_config"]["parameters"]


def test_an_absent_server_or_a_missing_login_is_explained(api, compiled, monkeypatch):
    assert "port-forward" in refusal("schedule", "list", "--host", f"http://127.0.0.1:{free_ports(1)[0]}")
    assert "HTTP 404" in refusal("schedule", "list", "--host", f"{api.url}/elsewhere")
    api.login_page = True
    assert "not as the Kubeflow Pipelines API" in refusal("schedule", "list")
    api.login_page, api.token, api.multi_user = False, "made-up", True
    assert "CDNET_KUBEFLOW_TOKEN" in refusal("schedule", "list")
    monkeypatch.setenv("CDNET_KUBEFLOW_TOKEN", "made-up\n")
    assert "--namespace" in refusal("schedule", "list")
    result("schedule", "create", "a", *compiled, "--cron", "@daily", "--timezone", "UTC", "--namespace", "lab")
    assert api.kept["pipelines"][0]["namespace"] == api.kept["experiments"][0]["namespace"] == "lab"


def test_a_schedule_is_made_changed_paused_and_removed(api):
    options = ("--image", IMAGE, "--gpus", 4, *PLACES, "--set", "mil.epochs=7", "--timezone", "Asia/Tokyo")
    made = result("schedule", "create", "lung", "--cron", "0 2 * * MON", *options)
    (first,) = api.kept["recurringruns"]
    assert first["trigger"]["cron_schedule"]["cron"] == "0 0 17 * * 0"
    assert (first["no_catchup"], first["max_concurrency"], first["mode"]) == (True, 1, "ENABLE")
    assert {f"{datetime.fromisoformat(time):%a %H:%M %z}" for time in made["next"]} == {"Mon 02:00 +0900"}
    settings = request_of(first).settings
    assert (settings.retrain.encoder, settings.monitoring.every_hours) == ("on_growth", 168)
    assert "more than 25%" in made["stderr"]
    assert "already" in refusal("schedule", "create", "lung", "--cron", "@daily", *options)

    said("schedule", "pause", "lung")
    result("schedule", "change", "lung", "--cron", "30 12 * * *", "--set", "retrain.encoder=on_change", "--shards", 2)
    (second,) = api.kept["recurringruns"]
    assert (second["trigger"]["cron_schedule"]["cron"], second["mode"]) == ("0 30 3 * * *", "DISABLE")
    assert second["pipeline_version_reference"] == first["pipeline_version_reference"]
    settings = request_of(second).settings
    assert (settings.mil.epochs, settings.retrain.encoder, settings.monitoring.every_hours) == (7, "on_change", 24)

    changed = result("schedule", "change", "lung", "--image", newer := IMAGE.replace("aaa", "bbb"))
    assert changed["cluster"] == {"image": newer, "gpus": 4}
    assert changed["parameters"] == second["runtime_config"]["parameters"]
    assert newer in json.dumps(api.kept["pipeline_versions"][1])
    assert "paused" in said("schedule", "list")
    said("schedule", "resume", "lung")
    assert "'30 12 * * *' in Asia/Tokyo; next" in said("schedule", "list")

    said("schedule", "remove", "lung")
    assert api.kept["recurringruns"] == []
    assert not api.killed_runs
    assert "no schedule 'lung'" in refusal("schedule", "remove", "lung")


def test_times_are_this_machines_unless_a_zone_is_named(api, compiled, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "America/New_York")
        tzlocal.reload_localzone()
        made = result("schedule", "create", "lung", *compiled, "--cron", "0 23 * * FRI")
    tzlocal.reload_localzone()
    assert made["timezone"] == "America/New_York"
    assert made["kubeflow_cron"] in ("0 0 3 * * 6", "0 0 4 * * 6")
    assert "when the clocks change" in made["stderr"]


def test_a_change_that_is_interrupted_loses_no_schedule_and_is_repaired(api, compiled):
    for name in ("made in the UI", "another", "a third"):
        api.add("recurringruns", {"display_name": name, "description": "Not ours"})
    result("schedule", "create", "lung", *compiled, "--cron", "@daily", "--timezone", "UTC")

    def fail():
        raise Refused(500, "No answer from the database")

    api.before["POST recurringruns"] = fail
    assert "HTTP 500" in refusal("schedule", "change", "lung", "--cron", "@weekly")
    assert [found["cron"] for found in result("schedule", "list")["schedules"]] == ["@daily"]
    api.before[f"DELETE recurringruns/{api.kept['recurringruns'][-1]['recurring_run_id']}"] = fail
    assert "HTTP 500" in refusal("schedule", "change", "lung", "--cron", "@weekly")
    assert result("schedule", "change", "lung")["cron"] == "@weekly"
    assert [each["display_name"] for each in api.kept["recurringruns"]][2:] == ["a third", "lung"]


def test_only_the_newest_recurring_run_of_a_schedule_is_resumed(api, compiled):
    result("schedule", "create", "lung", *compiled, "--cron", "@daily", "--timezone", "UTC")
    api.add("recurringruns", api.kept["recurringruns"][0])  # as an interrupted change leaves it
    said("schedule", "pause", "lung")
    said("schedule", "resume", "lung")
    assert [each["mode"] for each in api.kept["recurringruns"]] == ["DISABLE", "ENABLE"]
    said("schedule", "remove", "lung")
    assert api.kept["recurringruns"] == []
    assert not api.killed_runs


def test_a_typed_setting_outlasts_a_change_of_preset(api, compiled):
    default = load_settings().mil.lr
    result(
        "schedule", "create", "lung", *compiled, "--cron", "@daily", "--timezone", "UTC", f"--set=MIL.lr = {default}"
    )
    result("schedule", "change", "lung", "--preset", "tiny")
    assert request_of(api.kept["recurringruns"][0]).settings.mil.lr == default != load_settings("tiny").mil.lr


def test_the_prediction_and_study_pipelines_are_checked_against_their_own_parameters(api, tmp_path):
    for name, module in {"predict.yaml": predict, "study.yaml": study}.items():
        compiler.Compiler().compile(module.build(Cluster(IMAGE)), str(tmp_path / name))
    unlabelled = ("--pipeline", tmp_path / "predict.yaml", "--slides", "gs://b/new", "--store", "gs://b/store")
    made = result("schedule", "create", "new", *unlabelled, "--cron", "@daily", "--timezone", "UTC")
    assert "retrain" not in made["stderr"] + made["parameters"]["settings"]

    options = ("submit", "--pipeline", tmp_path / "study.yaml", *PLACES)
    (config := tmp_path / "settings.yaml").write_text(f"mil: {{outputs: {load_settings().mil.outputs}}}")
    result(*options, "--config", config, "--parameter", "table=2")
    assert "mil.outputs=" in api.kept["runs"][0]["runtime_config"]["parameters"]["settings"]
    assert "no table '3'" in refusal(*options, "--parameter", "table=3")
    assert "cannot reach --encoder ./mine" in refusal(*options, "--parameter", "encoders=cdnet\nvit@5x+./mine")
    assert "cannot reach" in refusal(*options, "--parameter", "encoders=local-dir:/home/uni@20x")
    assert "cannot reach --encoder /home/UNI" in refusal(*options, "--parameter", "encoders=phikon+uni:/home/UNI")


def test_a_server_that_predates_retry_policies_is_named_as_too_old(api):
    said = refusal("submit", "--image", IMAGE, *PLACES, "--retry-policy", "Always")
    assert "unknown template format" in said
    assert "--retry-policy needs 2.18" in said
