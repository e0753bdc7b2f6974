"""The options that place a run's pods, from the command line to the pods that Kubeflow would make."""

import json

import pytest

from cdnet.cluster import limits, trainjob
from cdnet.errors import Refusal
from cdnet.pipelines.placement import Cluster
from cdnet.pipelines.tcga_lung import tcga_lung
from tests.ops import driver
from tests.ops.commands import result
from tests.ops.kubeflow_api import IMAGE, PLACES


def uploaded_pods(api):
    spec = api.kept["pipeline_versions"][-1]["pipeline_spec"]
    return driver.pods_of(spec["pipeline_spec"], spec["platform_spec"])


def requests(pod):
    return tuple(pod["containers"][0]["resources"]["requests"].values())


def test_by_default_a_training_node_and_its_launcher_share_a_node_of_8_vcpus(api, compiled):
    result("submit", *compiled)
    pods = uploaded_pods(api)
    assert {requests(pod) for pod in pods.values()} == {("1", "4096Mi"), ("6", "16Gi")}
    node = json.loads(driver.variables_of(pods["pretrain"])[trainjob.LAYOUT_VARIABLE])["pod"]
    assert node["cores"] + int(requests(pods["pretrain"])[0]) == 7
    assert not any(pod["tolerations"] or pod["nodeSelector"] for pod in pods.values())


def test_the_options_reach_every_task_and_a_secrets_value_goes_nowhere(api, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "made-up-token")
    options = ["--cores=3", "--cores-per-gpu=12", "--memory-gib=10", "--task-hours=0.5", "--max-hours=2"]
    options += ["--node-selector=team=lab", "--node-selector=pool=cpu", "--gpu-node-selector=pool=gpu"]
    options += ["--toleration=dedicated=lab:NoSchedule", "--gpu-toleration=nvidia.com/gpu"]
    options += ["--env=AWS_ENDPOINT_URL=http://s3.example:9000/?a=b", "--env=OPENCV_FOR_THREADS_NUM=2"]
    options += ["--secret=huggingface:HF_TOKEN", "--secret=AWS_ACCESS_KEY_ID=s3:access-key"]
    result("submit", "--image", IMAGE, *PLACES, *options)
    assert "made-up-token" not in json.dumps(api.kept)

    everywhere = {"key": "dedicated", "operator": "Equal", "value": "lab", "effect": "NoSchedule"}
    with_gpu = {"key": "nvidia.com/gpu", "operator": "Exists"}
    pods = uploaded_pods(api)
    for name, pod in pods.items():
        has_gpu = name in ("tile", "embed", "evaluate")
        assert pod["nodeSelector"] == {"team": "lab", "pool": "gpu" if has_gpu else "cpu"}
        assert pod["tolerations"] == ([everywhere, with_gpu] if has_gpu else [everywhere])
        assert pod["activeDeadlineSeconds"] == (9000 if name == "pretrain" else 1800)
        variables = driver.variables_of(pod)
        assert variables["CDNET_CORES"] == variables["OMP_NUM_THREADS"] == requests(pod)[0]
        assert variables["OPENCV_FOR_THREADS_NUM"] == "2"
        assert variables["AWS_ENDPOINT_URL"] == "http://s3.example:9000/?a=b"
        assert variables["HF_TOKEN"] == {"secretKeyRef": {"name": "huggingface", "key": "HF_TOKEN"}}
        assert variables["AWS_ACCESS_KEY_ID"] == {"secretKeyRef": {"name": "s3", "key": "access-key"}}
    sizes = [requests(pods[name]) for name in ("check-image", "pack", "embed")]
    assert sizes == [("1", "2560Mi"), ("3", "10Gi"), ("12", "10Gi")]
    assert driver.variables_of(pods["survey"])["CDNET_WORKER_CORES"] == "3"


def test_tasks_under_kfp_local_use_the_whole_machine():
    assert "_CORES" not in str(tcga_lung.pipeline_spec)


def test_a_schedule_keeps_replaces_and_clears_a_repeatable_option(api):
    longest = "A=" + '"' * (limits.POD_BYTES // 2 - 20)  # Each layer of quoting makes it longer.
    given = ["--cron=@daily", "--timezone=UTC", "--image", IMAGE, *PLACES, "--env", longest]
    result("schedule", "create", "lung", *given, "--secret=a:B", "--toleration=c", "--toleration=d")
    result("schedule", "change", "lung", "--cron=@weekly")
    assert len(api.kept["pipeline_versions"]) == 1

    result("schedule", "change", "lung", "--secret=", "--toleration=e")
    (listed,) = result("schedule", "list")["schedules"]
    assert listed["cluster"] == {"image": IMAGE, "env": [longest], "secret": [], "toleration": ["e"]}
    pod = uploaded_pods(api)["cohort"]
    assert pod["tolerations"] == [{"key": "e", "operator": "Exists"}]
    assert driver.variables_of(pod).keys() & {"A", "B"} == {"A"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"task_hours": 0}, "--task-hours must be"),
        ({"node_selector": ["pool"]}, "Write KEY=VALUE"),
        ({"node_selector": ["pool=a,b"]}, "not a node's label"),
        ({"gpu_node_selector": [f"pool={'a' * 64}"]}, "--gpu-node-selector 'pool="),
        ({"node_selector": ["pool=a", "pool=b"]}, "gives pool twice"),
        ({"gpu_toleration": ["gpu:noschedule"]}, "The effects are NoSchedule"),
        ({"toleration": ["=a"]}, "not a taint"),
        ({"toleration": [f"t{number}" for number in range(101)]}, "The most is 100"),
        ({"env": [f"A={'a' * 3000}"]}, "with 3,000 bytes"),
        ({"env": ["hidden"]}, "written NAME=VALUE"),
        ({"env": ["HF_TOKEN=hidden"]}, "give --secret HF_TOKEN=SECRET:KEY"),
        ({"env": ["AWS_SECRET_ACCESS_KEY=hidden"]}, "looks like a secret"),
        ({"env": ["HTTPS_PROXY=http://me:hidden@proxy.example"]}, "looks like a secret"),
        ({"env": ["A=$(HF_TOKEN)"]}, "the cluster rewrites"),
        ({"env": ["A={{workflow.name}}"]}, "the cluster rewrites"),
        ({"env": ["PET_NNODES=2"]}, "PET_NNODES cannot be set"),
        ({"env": ["A=1"], "secret": ["s:A"]}, "A is given twice"),
        ({"secret": ["HF_TOKEN=hidden"]}, "never holds the value"),
        ({"secret": ["Capitals:HF_TOKEN"]}, "Write SECRET:KEY"),
        ({"secret": ["s3:access-key"]}, "write NAME=SECRET:KEY"),
    ],
)
def test_what_the_cluster_would_refuse_or_reveal_is_refused_first(options, cause):
    with pytest.raises(Refusal, match=cause) as refused:
        Cluster(IMAGE, **options)
    assert "hidden" not in str(refused.value)
