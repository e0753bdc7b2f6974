"""Nothing is sent that Kubeflow cannot store or pass on, and no schedule is left running where no list shows it."""

import json

import pytest

from tests.ops.commands import refusal, result, said
from tests.ops.kubeflow_api import IMAGE, PLACES, Refused

LONG_IMAGE = f"us-central1-docker.pkg.dev/your-project/cdnet/cdnet@sha256:{'a' * 64}"
NIGHTLY = ("--cron", "0 2 * * *", "--timezone", "UTC")


def test_a_schedule_keeps_any_number_of_options(api):
    options = {"image": LONG_IMAGE, "volume": "slides", "gpus": 4, "nodes": 2, "max_hours": 24.0}
    options |= {"pushgateway": "http://cdnet-pushgateway.kubeflow.svc.cluster.local:9091"}
    typed = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    zones = ("--timezone", "America/Argentina/Buenos_Aires", "--cluster-timezone", "America/Argentina/Buenos_Aires")
    result("submit", *typed, *PLACES)  # so that Kubeflow has this pipeline already, without its options
    result("schedule", "create", "lung", "--cron", "0 2 * * MON", *zones, *typed, *PLACES)
    assert result("schedule", "change", "lung", "--gpus", 8)["cluster"] == options | {"gpus": 8}
    (listed,) = result("schedule", "list")["schedules"]
    assert (listed["cluster"], listed["paused"]) == (options | {"gpus": 8}, False)
    assert not api.unrecorded


def test_a_schedule_that_has_its_options_in_its_own_description_is_managed(api, compiled):
    """cdnet 0.3.0 made such schedules, where the options were few enough."""
    options = {"image": "cdnet:1", "gpus": 2}
    result("schedule", "create", "lung", *compiled, *NIGHTLY)
    written = {"format": "cdnet schedule", "version": 1, "cron": "0 2 * * *", "timezone": "UTC"}
    written |= {"cluster_timezone": "UTC", "experiment": "cdnet", "cluster": options}
    api.kept["recurringruns"][0]["description"] = json.dumps(written)

    said("schedule", "pause", "lung")
    (listed,) = result("schedule", "list")["schedules"]
    assert (listed["cluster"], listed["paused"]) == (options, True)
    result("schedule", "change", "lung", "--cron", "@weekly")
    assert api.kept["pipeline_versions"][-1]["pipeline_spec"] == api.kept["pipeline_versions"][0]["pipeline_spec"]
    assert result("schedule", "change", "lung", "--image", LONG_IMAGE)["cluster"] == options | {"image": LONG_IMAGE}
    api.kept["pipeline_versions"].clear()
    said("schedule", "remove", "lung")
    assert not api.kept["recurringruns"]


def test_a_schedule_that_the_server_fails_to_record_starts_no_run(api, compiled):
    api.database_is_full = True
    assert "The table is full" in refusal("schedule", "create", "lung", *compiled, *NIGHTLY)
    assert [each["mode"] for each in api.unrecorded] == ["DISABLE"]


def test_a_change_that_is_not_enabled_leaves_the_schedule_running(api, compiled, monkeypatch):
    result("schedule", "create", "lung", *compiled, *NIGHTLY)
    answer = api.answer

    def fail_to_enable(request, *rest):
        if request.endswith(":enable"):
            raise Refused(500, "No answer from the database")
        return answer(request, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(api, "answer", fail_to_enable)
        assert "cdnet schedule resume lung" in refusal("schedule", "change", "lung", "--cron", "@weekly")
    assert [each["mode"] for each in api.kept["recurringruns"]] == ["ENABLE", "DISABLE"]
    assert not result("schedule", "list")["schedules"][0]["paused"]
    said("schedule", "resume", "lung")
    assert [each["mode"] for each in api.kept["recurringruns"]] == ["DISABLE", "ENABLE"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("submit", "--name", "n" * 256), "256 bytes, and Kubeflow takes at most 255"),
        (("submit", "--experiment", "é" * 65), "130 bytes, and Kubeflow takes at most 128"),
        (("submit", "--service-account", "s" * 256), "--service-account (sss"),
        (("submit", "--namespace", "n" * 64), "--namespace (nnn"),
        (("schedule", "create", "n" * 256, *NIGHTLY), "The name (nnn"),
        (("schedule", "create", "lung", *NIGHTLY, "--experiment", "e" * 128), "Shorten --experiment or --cron"),
    ],
    ids=["run", "experiment", "account", "namespace", "schedule", "description"],
)
def test_a_text_that_is_too_long_is_refused_before_anything_starts(api, compiled, words, cause):
    assert cause in refusal(*words, *compiled)
    assert not api.unrecorded + api.kept["runs"] + api.kept["recurringruns"]


def test_texts_of_the_greatest_length_are_taken(api, compiled):
    result("submit", *compiled, "--name", "n" * 255, "--experiment", "e" * 128)
    assert api.kept["runs"][0]["display_name"] == "n" * 255


def test_a_pipelines_name_and_its_images_name_have_limits(api, compiled, tmp_path):
    (renamed := tmp_path / "pipeline.yaml").write_text(compiled[1].read_text().replace("cdnet-tcga-lung", "p" * 115))
    assert "Rename the pipeline" in refusal("submit", "--pipeline", renamed, *PLACES)
    assert "at most 500" in refusal("submit", "--image", f"{'r' * 500}/{IMAGE}", *PLACES)
    assert not any(api.kept.values())


def test_parameters_must_fit_in_one_argument(api, compiled):
    slides = [f"--slides=gs://b/{number:090}.svs" for number in range(1400)]
    for command in (("submit",), ("schedule", "create", "lung", *NIGHTLY)):
        assert "The longest is `slides`" in refusal(*command, *compiled, *slides)
    assert not any(api.kept.values())
    assert result("submit", *compiled, *slides[:950], "--follow")["state"] == "SUCCEEDED"
