"""Against a real API server, which validates strictly. The launcher has only the shipped Role.

These share one file so that they share one server.
"""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace

import pytest
import yaml

import cdnet
from cdnet.artifacts.lineage import Lineage
from cdnet.cluster import api, launcher, trainjob
from cdnet.components.task import encode
from cdnet.config.settings import load_settings
from cdnet.errors import Refusal
from cdnet.executors import heartbeat
from cdnet.operations.demo import draw_cohort
from cdnet.operations.doctor import access
from cdnet.pipelines.placement import Cluster
from cdnet.pipelines.submission import package_of
from cdnet.pipelines.tcga_lung import build
from cdnet.planning.prepare import prepare
from cdnet.planning.request import Request
from cdnet.pretrain.job import Preempted
from cdnet.training_job import node
from cdnet.training_job.training import Training
from tests.cluster.control_plane import CORE, MANIFESTS, NAMESPACE, control_plane
from tests.cluster.controller import controlling
from tests.ops import driver
from tests.servers import wait_for
from tests.support import run_stages

IMAGE = "example.org/cdnet@sha256:" + "0" * 64
FIRST_OF_TWO = {
    "PET_NNODES": "2",
    "PET_NODE_RANK": "0",
    "PET_NPROC_PER_NODE": "1",
    "PET_MASTER_ADDR": "127.0.0.1",
    "PET_MASTER_PORT": "0",
}
PLACEMENT = {
    "node_selector": ["example.org/team=lab"],
    "gpu_node_selector": ["pool=h100"],
    "toleration": ["dedicated=lab:NoSchedule", "empty="],
    "gpu_toleration": ["nvidia.com/gpu"],
    "env": ["AWS_ENDPOINT_URL=http://s3.example:9000", "EMPTY="],
    "secret": ["huggingface:HF_TOKEN", "AWS_ACCESS_KEY_ID=s3.keys:access-key"],
}


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("kubernetes")) as started:
        started.call("PATCH", CORE, {"metadata": {"labels": {"pod-security.kubernetes.io/warn": "restricted"}}})
        yield started


@pytest.fixture(scope="module")
def slides(tmp_path_factory):
    draw_cohort(folder := tmp_path_factory.mktemp("cohort"), patients=2)
    return sorted(map(str, folder.glob("slides/*.svs")))[:2]


@pytest.fixture(scope="module")
def volume(tmp_path_factory):
    return str(tmp_path_factory.mktemp("volume") / "a $(HOME) store")


@pytest.fixture
def packed(slides, volume):
    """Makes a run that is ready to pre-train. Each seed is another encoder on the same packs."""

    def make(*pairs, store=volume):
        events, quick = [], ["pretrain.batch_size=4", "pretrain.view_px=48", "pretrain.max_steps=4"]
        run = prepare(Request("pretrain", store, load_settings("tiny", pairs=[*quick, *pairs]), slides), events.append)
        run_stages(run, "tile", "survey", "pack")
        return run, events

    return make


@pytest.fixture
def become_pod(plane, monkeypatch):
    """Gives this process the environment of the compiled pipeline's pretrain task. Returns the pod's name."""
    monkeypatch.setenv("KUBECONFIG", plane.account("pipeline-runner"))
    monkeypatch.setattr(launcher, "POLL_SECONDS", 0.2)

    def become(**options):
        pipeline = build(Cluster(IMAGE, **{"cores": 1} | options))
        pod = {"metadata": {"generateName": "task-"}, "spec": {"containers": [{"name": "main", "image": IMAGE}]}}
        metadata = plane.call("POST", f"{CORE}/pods", pod)["metadata"]
        for variable in pipeline.pipeline_spec.deployment_spec["executors"]["exec-pretrain"]["container"]["env"]:
            monkeypatch.setenv(variable["name"], dict(variable).get("value", ""))
        executors = pipeline.platform_spec.platforms["kubernetes"].deployment_spec.executors
        for field in executors["exec-pretrain"]["fieldPathAsEnv"]:
            monkeypatch.setenv(field["name"], metadata[field["fieldPath"].removeprefix("metadata.")])
        return metadata["name"]

    return become


def said(events, kind="note"):
    return "\n".join(event.text for event in events if event.kind == kind)


@contextmanager
def task(run):
    code = "import sys; from cdnet.components import steps; steps.pretrain.python_func(sys.argv[1])"
    with subprocess.Popen([sys.executable, "-c", code, encode(run.uri)], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def test_every_manifest_applies(plane):
    kustomizations, listed = sorted(MANIFESTS.rglob("kustomization.yaml")), ""
    for file in kustomizations:
        assert not plane.kubectl("apply", "--validate=strict", "--kustomize", file.parent).stderr
        listed += file.read_text()
    resources = [file for file in MANIFESTS.rglob("*.yaml") if re.search("^kind:", file.read_text(), re.MULTILINE)]
    assert sorted(file for file in resources if file.name not in listed) == kustomizations


def test_the_role_grants_what_the_launcher_needs_and_no_more(plane, monkeypatch):
    rules = next(yaml.safe_load_all((MANIFESTS / "rights.yaml").read_text()))["rules"]
    assert {(*rule["apiGroups"], *rule["resources"]): tuple(rule["verbs"]) for rule in rules} == api.RIGHTS
    for account, missing in (("pipeline-runner", 0), ("cdnet-trainer", 6)):
        monkeypatch.setenv("KUBECONFIG", plane.account(account))
        assert len(api.KubernetesApi(NAMESPACE).missing_rights()) == missing


def test_the_job_has_the_layout_that_was_compiled(plane, become_pod, packed, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "made-up-token")  # as the kubelet gives it to the launching task
    owner = become_pod(nodes=2, gpus=4, volume="slides", max_hours=2, cores_per_gpu=12, memory_gib=20, **PLACEMENT)
    (run, _), seen = packed(), {}

    def play(job):
        seen.update(plane.call("GET", job.path), pod=job.pod_spec())
        checked = plane.request("POST", f"{CORE}/pods", {"metadata": {"name": "p"}, "spec": seen["pod"]}, dryRun="All")
        assert checked.ok and "Warning" not in checked.headers  # under the `restricted` security standard
        plane.call("DELETE", job.path)

    with controlling(plane, play), pytest.raises(Refusal, match="was deleted while it ran"):
        run_stages(run, "pretrain")
    trainer, (container,) = seen["spec"]["trainer"], seen["pod"]["containers"]
    assert (trainer["numNodes"], trainer["numProcPerNode"], container["image"]) == (2, 4, IMAGE)
    assert container["resources"]["limits"] == {"nvidia.com/gpu": "4"}
    assert {mount["mountPath"] for mount in container["volumeMounts"]} == {"/dev/shm", "/tmp", "/data"}
    assert 7000 < seen["spec"]["activeDeadlineSeconds"] <= 7200
    assert [reference["name"] for reference in seen["metadata"]["ownerReferences"]] == [owner]
    assert "$(" not in json.dumps(seen["spec"])  # Kubernetes would expand it

    assert container["resources"]["requests"].items() >= {"cpu": "48", "memory": "80Gi"}.items()
    assert seen["pod"]["shareProcessNamespace"]
    assert seen["pod"]["nodeSelector"] == {"example.org/team": "lab", "pool": "h100"}
    assert [toleration["key"] for toleration in seen["pod"]["tolerations"]] == ["dedicated", "empty", "nvidia.com/gpu"]
    variables = driver.variables_of(seen["pod"])
    assert (variables["CDNET_CORES"], variables["OMP_NUM_THREADS"]) == ("48", "12")
    assert variables["AWS_ENDPOINT_URL"] == "http://s3.example:9000"
    assert variables["HF_TOKEN"] == {"secretKeyRef": {"name": "huggingface", "key": "HF_TOKEN"}}
    assert "made-up-token" not in json.dumps(seen)


def test_kubernetes_accepts_the_pod_of_every_task(plane):
    package = package_of(None, {"image": IMAGE, "volume": "slides", **PLACEMENT}, print)
    pods = driver.pods_of(*yaml.load_all(package.text, yaml.CSafeLoader))
    for name, pod in pods.items():
        reply = plane.request("POST", f"{CORE}/pods", {"metadata": {"name": name}, "spec": pod}, dryRun="All")
        assert reply.ok, reply.text
    assert len(pods) > 10


def test_a_node_trains_from_a_bucket_and_a_cached_encoder_starts_no_job(plane, become_pod, packed, gcs, tmp_path):
    become_pod(gpus=0)
    store = gcs.bucket()
    (run, events), (again, _) = (packed("pretrain.checkpoint_seconds=0", store=store) for _ in range(2))
    with controlling(plane, lambda job: job.execute(tmp_path)):
        run_stages(run, "pretrain")
    assert re.search(r"node-0-0-\w+: Opening 2 packs", said(events))
    assert run.recorded("pretrain").figures["loss"] > 0
    assert all(value.isfinite().all() for value in cdnet.load_encoder(run.result()["encoder"]).parameters())
    assert len(Lineage.at(run.result()["encoder"]).slides) == 2
    assert not run.store.storage.children(Training(run).checkpoints)
    with controlling(plane):
        run_stages(again, "pretrain")
    assert again.result()["work"]["pretrain"]["cached"] == 1
    assert again.result()["encoder"] == run.result()["encoder"]


def test_a_nodes_refusal_is_the_tasks_and_is_not_tried_again(plane, become_pod, packed):
    become_pod()
    lines = ['{"warning": "nvJPEG gave way"}', '{"refusal": "Pre-training diverged."}']
    run, events = packed()
    with controlling(plane, lambda job: job.make_pods().say(0, *lines)), pytest.raises(Refusal, match="diverged"):
        run_stages(run, "pretrain")
    assert "nvJPEG gave way" in said(events, "warning")


def test_jobs_that_reach_no_new_checkpoint_end_the_task_with_their_reason_and_log(plane, become_pod, packed):
    become_pod(nodes=2)
    run, events = packed("pretrain.seed=2")

    def crash(job):
        job.make_pods().say(1, "first words")
        wait_for(lambda: f"{job.pods[1][-5:]}: first words" in said(events))
        job.say(1, "last words")
        job.exit(1, 137, "OOMKilled")
        job.end("Failed", "FailedJobs")

    def crash_after_a_checkpoint(job):
        run.store.storage.create(f"{Training(run).checkpoints}/run-000000002.safetensors", b"")
        crash(job)

    with controlling(plane, crash, crash_after_a_checkpoint, crash, crash, crash), pytest.raises(Refusal) as refused:
        run_stages(run, "pretrain")
    assert re.fullmatch(
        r"The TrainJob failed 3 times .* FailedJobs: as the controller says\n"
        r"node-0-1-\w+: OOMKilled, exit status 137\n  first words\n  last words",
        str(refused.value),
    )
    assert said(events).count("first words") == 5


def test_preemptions_that_leave_no_time_for_a_checkpoint_do_not_end_the_task(plane, become_pod, packed):
    """Evictions do, since the next job would use as much."""
    become_pod()
    run, events = packed("pretrain.seed=3")

    def drain(job):
        job.make_pods().say(0, "running")
        wait_for(lambda: f"{job.pods[0][-5:]}: running" in said(events))
        job.collect()
        job.end("Failed", "FailedJobs")

    def preempt(job):
        job.make_pods().disrupt(0, "Terminated", "Pod was terminated in response to imminent node shutdown.")

    def evict(job):
        job.make_pods().disrupt(0, "Evicted", "The node was low on resource: memory.")

    plays = [preempt, preempt, preempt, evict, evict, drain, preempt, evict]
    with controlling(plane, *plays), pytest.raises(Refusal, match=r"failed 3 times .*\n.*low on resource"):
        run_stages(run, "pretrain")


def test_a_job_waits_for_its_turn_but_not_while_it_holds_gpus(plane, become_pod, packed, monkeypatch):
    become_pod(nodes=2)
    run, events = packed()
    monkeypatch.setattr(launcher, "_REMINDER_SECONDS", 0)

    def play(job):
        job.end("Suspended", "Suspended")
        wait_for(lambda: said(events).count("is suspended") > 1)
        plane.call("PATCH", f"{job.path}/status", {"status": {"conditions": None}})
        job.make_pods("Pending")
        why = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "Insufficient gpu"}
        for rank in (0, 1):
            job.set_status(rank, conditions=[why])
        wait_for(lambda: said(events).count("Unschedulable") == 2 and "waits for nodes" in said(events))
        monkeypatch.setattr(launcher, "START_SECONDS", 0)
        assert said(events).count(trainjob.NEWS + "'s pod node-0-") == 2  # which `--follow` passes on
        for poll in ("one more look", "and another"):
            job.say(0, poll)
            wait_for(lambda poll=poll: poll in said(events))
        job.set_status(0, phase="Running", conditions=[])

    with controlling(plane, play), pytest.raises(Refusal, match=r"Only 1 of its 2 pods.*\n.*Insufficient gpu"):
        run_stages(run, "pretrain")


def test_a_job_whose_pods_are_refused_says_where_to_look(plane, become_pod, packed, monkeypatch):
    become_pod()
    run, events = packed()
    monkeypatch.setattr(launcher, "_FIRST_POD_SECONDS", 0)

    def play(job):
        wait_for(lambda: f"has no pods. `kubectl -n {NAMESPACE} describe job {job.name}-node-0`" in said(events))
        monkeypatch.setattr(launcher, "START_SECONDS", 0)

    with controlling(plane, play), pytest.raises(Refusal, match=r"Only 0 of its 1 pods started.*describe job"):
        run_stages(run, "pretrain")


def test_a_failed_jobs_name_is_not_used_again_at_once(plane, become_pod, packed, monkeypatch):
    """Trainer 2.3 was seen to create a deleted job's JobSet again, which left the next job without pods."""
    become_pod()
    run, _ = packed()
    calls = []
    for name in ("create_job", "delete_job"):

        def timed(*arguments, name=name, call=getattr(launcher.KubernetesApi, name)):  # noqa: B008
            calls.append((name, time.monotonic()))
            call(*arguments)

        monkeypatch.setattr(launcher.KubernetesApi, name, timed)

    plays = [lambda job, reason=reason: job.end("Failed", reason) for reason in ("FailedJobs", "DeadlineExceeded")]
    with controlling(plane, *plays), pytest.raises(Refusal):
        run_stages(run, "pretrain")
    deleted = next(when for name, when in calls if name == "delete_job")
    _, created = (when for name, when in calls if name == "create_job")
    assert created - deleted > 2 * launcher.POLL_SECONDS


def test_the_time_limit_ends_the_job_and_holds_for_a_retry(plane, become_pod, packed, monkeypatch):
    become_pod()
    run, _ = packed()
    with controlling(plane, lambda job: job.end("Failed", "DeadlineExceeded")), pytest.raises(Refusal, match="hours"):
        run_stages(run, "pretrain")
    (run, _), layout = packed(), json.loads(os.environ[trainjob.LAYOUT_VARIABLE])
    monkeypatch.setenv(trainjob.LAYOUT_VARIABLE, json.dumps(layout | {"max_hours": 3 / 3600}))
    for plays in ([lambda job: job.make_pods()], []):
        with controlling(plane, *plays), pytest.raises(Refusal, match="reached --max-hours"):
            run_stages(run, "pretrain")


def test_a_retry_adopts_the_job_of_a_killed_task_and_sigterm_deletes_it(plane, become_pod, packed):
    run, _ = packed()
    become_pod(volume="slides")
    with controlling(plane, lambda job: job.make_pods().say(0, "still training")) as jobs:
        with task(run) as first:
            assert "Started the TrainJob" in first.stdout.readline()
        wait_for(lambda: jobs and jobs[0].pods and plane.logs[jobs[0].pods[0]])
        owner = become_pod()
        with task(run) as second:
            assert "Adopted the TrainJob" in second.stdout.readline()
            assert "still training" in second.stdout.readline()
            (found,) = plane.jobs()
            assert (found["metadata"]["uid"], found["metadata"]["ownerReferences"][0]["name"]) == (jobs[0].uid, owner)
            second.terminate()
            assert second.wait(60) == 128 + signal.SIGTERM
        assert not plane.jobs()


def test_the_nodes_of_a_job_that_no_task_waits_for_stop(packed):
    """This node waits for a second that never comes. It has nothing to save, so it needs none of its grace."""
    quick = "heartbeat.BEAT_SECONDS, heartbeat.PATIENCE_SECONDS, heartbeat.GRACE_SECONDS = 0.1, 1, 600"
    imports = "import sys; from cdnet.executors import heartbeat; from cdnet.training_job import node"
    code = f"{imports}; {quick}; node.main(sys.argv[1])"
    options = {"env": os.environ | FIRST_OF_TWO}
    command = [sys.executable, "-c", code, encode(packed()[0].uri)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True, **options) as first:
        try:
            assert first.wait(120) == 128 + signal.SIGTERM
        finally:
            with suppress(ProcessLookupError):
                os.killpg(first.pid, signal.SIGKILL)  # as the end of a container would
        assert "No task waits for this job" in first.stdout.read()


def test_a_sigterm_while_a_node_fetches_its_checkpoint_is_not_lost(packed, monkeypatch):
    """torchrun would then wait for a second node, and ignore a SIGTERM of its own."""
    training = Training(packed()[0])
    synced = training.run.store.storage.synced

    def signalled(*arguments):
        signal.raise_signal(signal.SIGTERM)
        return synced(*arguments)

    monkeypatch.setattr(training.run.store.storage, "synced", signalled)
    for name, value in FIRST_OF_TWO.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(Preempted):
        node.train_as_node(training, print)


def test_a_waiting_task_keeps_its_nodes_going(packed, monkeypatch):
    (run, _), now = packed(), [0]
    monkeypatch.setattr(heartbeat, "BEAT_SECONDS", 0.01)

    def sleep(_):
        """Ten minutes pass for the node. The task is there for the first hour."""
        before = run.store.storage.children(folder := f"runs/{run.plan.run_id}/heartbeat")
        now[0] += 600
        if now[0] < 3600:
            wait_for(lambda: set(run.store.storage.children(folder)) - set(before))
        else:
            waiting.close()

    monkeypatch.setattr(heartbeat, "time", SimpleNamespace(monotonic=lambda: now[0], sleep=sleep))
    with ExitStack() as waiting:
        waiting.enter_context(heartbeat.beating(run))
        heartbeat.wait_for_silence(run)
    assert now[0] == 3600 + 1200


def test_doctor_checks_an_accounts_rights_and_the_job(plane, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", plane.admin)
    assert "may run TrainJobs" in access.cluster(NAMESPACE, "pipeline-runner")
    assert not plane.jobs()
    with pytest.raises(Refusal, match=r"default may not create trainjobs, .* get pods/log"):
        access.cluster(NAMESPACE, "default")


def test_missing_rights_are_named(plane, become_pod, packed, monkeypatch):
    become_pod()
    monkeypatch.setenv("KUBECONFIG", plane.account("default"))
    with pytest.raises(Refusal, match=r"Cannot .* TrainJob: .*forbidden.* Apply cdnet's manifests"):
        run_stages(packed()[0], "pretrain")
