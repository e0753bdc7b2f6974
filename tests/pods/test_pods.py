"""cdnet in real pods, under the `restricted` security standard and with only the shipped Role.

Kubernetes is real. Kubeflow Pipelines, Argo, Trainer and JobSet are stand-ins. These share one file, and so one node.
"""

import json
import re
import time
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from cdnet.artifacts.model import ModelCard
from cdnet.cli.main import app
from cdnet.cluster import kubeflow, pending
from cdnet.errors import Refusal
from cdnet.operations.demo import draw_cohort
from tests.cluster.control_plane import CORE, TRAINER
from tests.ops.kubeflow_api import KubeflowApi
from tests.pods import node, trainer
from tests.pods.images import IMAGE
from tests.pods.pipeline_run import ARTIFACTS, PipelineRun

STEPS = 80
SMALL = (f"--image={IMAGE}", "--volume=data", "--gpus=0", "--memory-gib=1", "--shards=1")
COHORT = ("--slides=/data/slides", "--labels=/data/labels.csv", "--preset=tiny")
QUICK = ("pretrain.batch_size=4", "pretrain.view_px=48", f"pretrain.max_steps={STEPS}", "mil.epochs=4", "mil.folds=2")
ANOTHER_ENCODER = ("--store=/data/a store", "--set=pretrain.seed=1")
"""It uses the first test's packs, if that has run."""
POLL_SECONDS = 0.5
RUN_SECONDS = 900


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The control plane, and the folders behind its two claims."""
    with node.one_node(tmp_path_factory.mktemp("node")) as plane:
        data, artifacts = tmp_path_factory.mktemp("data"), tmp_path_factory.mktemp("artifacts")
        draw_cohort(data, patients=10)
        node.add_volume(plane, "data", data)
        node.add_volume(plane, ARTIFACTS, artifacts)
        yield SimpleNamespace(plane=plane, data=data, artifacts=artifacts)


@pytest.fixture
def plane(cluster):
    """Each test leaves the node empty and untainted."""
    yield cluster.plane
    cluster.plane.call("DELETE", f"{TRAINER}/trainjobs")
    cluster.plane.call("DELETE", f"{CORE}/pods", gracePeriodSeconds=0)
    set_taints(cluster.plane)


@pytest.fixture
def follow(cluster, plane, monkeypatch):
    """Runs `cdnet submit --follow`, and gives the run, what was said during it, and why it failed.

    Between two polls, `meanwhile(run)` is called and then the stand-ins take their turn. So `--follow` misses no state.
    """
    api = KubeflowApi()
    monkeypatch.setattr(pending, "_LOG_SECONDS", 0)

    def submit(*options, cores=1, only=None, meanwhile=lambda run: None):
        api.states, deadline, run = ["RUNNING"], time.monotonic() + RUN_SECONDS, None

        def take_turn(_):
            nonlocal run
            run = run or PipelineRun(plane, api, cluster.artifacts, only)
            assert time.monotonic() < deadline, run.logs
            meanwhile(run)
            time.sleep(POLL_SECONDS)
            trainer.reconcile(plane)
            run.advance()

        monkeypatch.setattr(kubeflow, "time", SimpleNamespace(monotonic=time.monotonic, sleep=take_turn))
        settings = [f"--set={pair}" for pair in QUICK]
        command = ["submit", f"--host={api.url}", "--follow", f"--cores={cores}", *SMALL, *COHORT, *settings, *options]
        done = CliRunner().invoke(app, command)
        if done.exception and not isinstance(done.exception, Refusal):
            raise done.exception
        return run, " ".join(done.stderr.split()), str(done.exception or "")

    yield submit
    api.shutdown()
    api.server_close()


def training_pods(plane):
    found = plane.call("GET", f"{CORE}/pods", labelSelector="jobset.sigs.k8s.io/jobset-name")["items"]
    return sorted(found, key=lambda pod: pod["metadata"]["name"])


def evict(plane, pod):
    """As `kubectl drain` does."""
    name = pod["metadata"]["name"]
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    plane.call("POST", f"{CORE}/pods/{name}/eviction", eviction)


def set_taints(plane, *keys):
    plane.call("PATCH", node.PATH, {"spec": {"taints": [{"key": key, "effect": "NoSchedule"} for key in keys]}})


@pytest.mark.slow
def test_the_pipeline_ends_with_a_model_though_pretraining_loses_one_of_its_two_pods(cluster, plane, follow):
    set_taints(plane, "dedicated")
    plane.call("POST", f"{CORE}/secrets", {"metadata": {"name": "huggingface"}, "stringData": {"HF_TOKEN": "made-up"}})
    store, first_pods = cluster.data / "a store", []

    def lose_a_pod(_):
        if not first_pods and any(store.glob("checkpoints/*/*.safetensors")):
            first_pods.extend(training_pods(plane))
            evict(plane, first_pods[1])

    options = ["--nodes=2", "--store=/data/a store", "--set=pretrain.checkpoint_seconds=0", "--env=HOOK=describe:embed"]
    options += ["--toleration=dedicated", "--node-selector=kubernetes.io/os=linux", "--secret=huggingface:HF_TOKEN"]
    run, said, failure = follow(*options, meanwhile=lose_a_pod)
    assert not failure
    assert {"tile", "pack", "pretrain", "embed", "evaluate", "finish"} <= run.outputs.keys()

    assert len(first_pods) == 2
    assert said.count("The TrainJob failed, and starts again from its checkpoint.") == 1
    assert re.search("EvictionByEvictionAPI|A pod was deleted", said)
    assert 0 < int(re.search(r"resumed from step (\d+)", run.logs["pretrain"])[1]) < STEPS
    assert f'"done": {STEPS}, "total": {STEPS}' in run.logs["pretrain"]
    assert not plane.jobs()
    assert not training_pods(plane)

    model = cluster.data / run.outputs["report"]["parameterValues"]["Output"].removeprefix("/data/")
    card = ModelCard.at(str(model))
    card.check_folder(str(model))
    assert card.classes == ["diffuse", "glandular"]
    (page,) = cluster.artifacts.rglob("page")
    assert "<html" in page.read_text()

    seen = json.loads(run.logs["embed"].splitlines()[-1])
    # A memory-backed volume is no larger than the namespace's limit on memory.
    assert seen == {"user": 1000, "token": "made-up", "shm": 1 << 30, "cores": 1, "threads": 1}


def test_a_task_that_is_killed_for_memory_says_so(follow):
    *_, failure = follow("--env=HOOK=fill_memory:check_image")
    assert "The task check-image failed: main: OOMKilled (exit code 137)" in failure
    assert "Raise --memory-gib" in failure


def test_a_task_that_is_evicted_for_its_disk_says_so(follow):
    *_, failure = follow("--scratch-gb=1", "--env=HOOK=fill_scratch:tile", only=["tile"])
    assert 'The task tile failed: Usage of EmptyDir volume "scratch" exceeds the limit "1G"' in failure
    assert "Raise --scratch-gb" in failure


def test_a_task_that_fits_no_node_says_so(follow):
    def give_up(run):
        if "tile" in run.pods and run.pods["tile"]["status"].get("conditions"):
            run.terminate()

    _, said, _ = follow(cores=node.CORES + 1, only=["tile"], meanwhile=give_up)
    assert "The task tile is pending: Unschedulable: 0/1 nodes are available: 1 Insufficient cpu." in said
    assert "lower --cores" in said


@pytest.mark.slow
def test_a_training_pod_that_waits_for_a_node_and_then_runs_out_of_memory_says_both(plane, follow):
    def keep_it_waiting(run):
        if "Unschedulable" in run.logs["pretrain"]:
            set_taints(plane)
        elif plane.jobs():
            set_taints(plane, "repair")

    hook = "--env=HOOK=fill_memory:cdnet.training_job.node"
    _, said, failure = follow(*ANOTHER_ENCODER, hook, only=["cohort", "pretrain"], meanwhile=keep_it_waiting)
    assert re.search(r"pod node-0-0-\w+ is not running: Unschedulable, .* untolerated taint.* give --toleration", said)
    assert re.search(r"failed 3 times .*\n +node-0-0-\w+: OOMKilled, exit status 137\n.*Raise --memory-gib", failure)


@pytest.mark.slow
def test_a_training_pod_that_is_evicted_while_python_starts_ends_at_once_and_says_so(plane, follow):
    """It has no handler for SIGTERM yet. If it lost the signal, it would live out its 120 seconds of grace."""
    times = {}

    def evict_the_first(run):
        if "starts again" in run.logs["pretrain"]:
            times.setdefault("replaced", time.monotonic())
            run.terminate()
        elif not times and "Python is starting." in run.logs["pretrain"]:
            times["evicted"] = time.monotonic()
            evict(plane, *training_pods(plane))

    hook = "--env=HOOK=start_slowly:cdnet.training_job.node"
    _, said, _ = follow(*ANOTHER_ENCODER, hook, only=["cohort", "pretrain"], meanwhile=evict_the_first)
    assert times["replaced"] - times["evicted"] < 60
    assert "A pod was deleted, as happens when its node is drained" in said
