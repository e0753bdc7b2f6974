"""What `cdnet submit --follow` says of a run that waits or has failed."""

import pytest

from cdnet.cluster import pending
from cdnet.events import Event
from tests.ops.commands import refusal, result

LAUNCHER_LINE = "I0101 00:00:00.000000      31 launcher_v2.go:188] publish success.\n"


@pytest.fixture
def reason(api, compiled):
    """Follows a run to its failure, and gives the lines between the state and the link."""
    api.states = ["FAILED"]
    return lambda: refusal("submit", *compiled, "--follow").splitlines()[1:-1]


def shard(number):
    return f"for-loop-3.iteration-iterations({number}:{number}).iteration-item.embed"


@pytest.mark.parametrize("is_ui", [True, False], ids=["through the UI", "from the API server"])
def test_each_failed_task_is_given_with_its_reason(api, reason, monkeypatch, is_ui):
    api.is_ui, api.token = is_ui, "made-up"
    monkeypatch.setenv("CDNET_KUBEFLOW_TOKEN", api.token)
    refused = Event("refusal", "The disk is full.\nRaise --scratch-gb.").as_line()
    progress = Event("progress", stage="embed").as_line()
    api.workflow.attempt("cohort", "Error", "pod deleted")
    api.workflow.attempt("cohort", "Succeeded", log="")
    api.workflow.attempt(shard(0), "Failed", "main: OOMKilled (exit code 137)", "")
    api.workflow.attempt(shard(0), "Failed", "main: Error (exit code 1)", f"A line.\n{refused}\n{LAUNCHER_LINE}")
    api.workflow.attempt(shard(1), "Failed", "main: Error (exit code 1)", f"{progress}\nKeyError: 3\n{LAUNCHER_LINE}")
    api.workflow.attempt(shard(2), "Error", "pod deleted")
    api.workflow.attempt(shard(3), "Error", "pod deleted")
    assert reason() == [
        "The task embed failed: main: Error (exit code 1)",
        "  The disk is full.",
        "  Raise --scratch-gb.",
        "The task embed failed: main: Error (exit code 1)",
        "  KeyError: 3",
        "The task embed failed: pod deleted",
        "  Its pod was taken away. Submit the run again, and it skips what is done.",
        "1 more task failed.",
    ]


def test_a_large_workflow_is_explained_by_the_end_of_its_log(api, reason):
    api.workflow.is_compressed = True
    log = "".join(f"line {number}\n" for number in range(1000)) + Event("note").as_line()[:20]
    api.workflow.attempt("pretrain", "Failed", "main: OOMKilled (exit code 137)", log)
    first, *last_lines, remedy = reason()
    assert first == "The task pretrain failed: main: OOMKilled (exit code 137)"
    assert len(last_lines) == 12
    assert "  line 999" in last_lines
    assert "Raise --memory-gib" in remedy


@pytest.mark.parametrize(
    ("message", "logged", "option"),
    [
        ("The node was low on resource: memory. Threshold quantity: 100Mi, available: 9Mi.", "", "--memory-gib"),
        ('Usage of EmptyDir volume "scratch" exceeds the limit "100G". ', "", "Raise --scratch-gb"),
        ("Pod was active on the node longer than the specified deadline", "", "--task-hours"),
        ("main: Error (exit code 1)", "node-0-1-abcde: OOMKilled, exit status 137", "--memory-gib"),
        ("main: Error (exit code 1)", "Cannot read s3://b/labels.csv without credentials.", "--secret"),
    ],
    ids=["evicted for memory", "evicted for disk", "out of time", "a TrainJob's pod", "no credentials"],
)
def test_a_failed_pod_is_given_with_the_option_to_change(api, reason, message, logged, option):
    api.workflow.attempt("pretrain", "Failed", message, Event("refusal", logged).as_line())
    first, *_, remedy = reason()
    assert first == f"The task pretrain failed: {message}"
    assert option in remedy


def around(lines):
    """Returns a failed task's log, with what Kubeflow and Argo write before and after its command's lines."""
    return (
        'time=2027-01-01T00:00:00.000Z level=INFO msg="capturing logs" argo=true\n'
        'time="2027-01-01T00:00:00.000Z" level=info msg="capturing logs" argo=true\n'
        "[KFP Executor 2027-01-01 00:00:00,000 INFO]: Got executor_input:\n"
        '{\n    "inputs": {}\n}\n'
        f"{lines}"
        "E0101 00:00:00.000000      15 launcher_v2.go:449] Component failed to execute successfully: exit status 1\n"
        f"{LAUNCHER_LINE}"
        "F0101 00:00:00.000000      15 main.go:59] failed to execute component: exit status 1\n"
        'time=2027-01-01T00:00:00.000Z level=INFO msg="sub-process exited" argo=true error="exit status 1"\n'
        "Error: exit status 1\n"
    )


@pytest.mark.parametrize(
    "lines",
    [
        [],
        ["Traceback (most recent call last):", '  File "x.py", line 1', "KeyError: 3"],
        ["F0101 00:00:00.000000      15 main.go:59] failed to execute component: failed to upload output artifact"],
    ],
    ids=["silence", "a traceback", "a fault of the launcher"],
)
def test_a_crash_is_given_without_kubeflows_routine_lines(api, reason, lines):
    api.workflow.attempt("survey", "Failed", "main: Error (exit code 1)", around("".join(f"{x}\n" for x in lines)))
    assert reason()[1:] == [f"  {line}" for line in lines]


def test_the_logs_end_that_kubeflow_2_18_adds_to_a_pods_message_is_not_repeated(api, reason):
    log = around(Event("refusal", "There is no 'grade' column.").as_line() + "\n")
    api.workflow.attempt("cohort", "Failed", f"main: Error (exit code 1): {log[30:]}", log)
    assert reason() == ["The task cohort failed: main: Error (exit code 1)", "  There is no 'grade' column."]


def test_a_terminated_run_is_not_blamed_on_its_task(api, reason):
    api.workflow.terminate("pretrain")
    assert reason() == ["Someone terminated it in Kubeflow."]


def test_a_workflow_that_started_no_pod_gives_its_own_message(api, reason):
    api.workflow.message = "invalid spec: templates.root sorting failed"
    assert reason() == [api.workflow.message]


def test_a_server_that_does_not_give_the_workflow_still_names_the_task(api, reason):
    api.has_v1beta1 = False
    api.workflow.attempt("cohort", "Failed")
    (line,) = reason()
    assert line == "Failed tasks: cohort."


@pytest.fixture
def while_running(api, compiled):
    """Follows a run that succeeds after three polls, and gives what was said during them, without line breaks."""
    api.states = ["RUNNING", "RUNNING", "RUNNING", "SUCCEEDED"]

    def follow():
        text = " ".join(result("submit", *compiled, "--follow")["stderr"].split())
        return text.partition("The run is running.")[2].partition("The run succeeded.")[0].strip()

    return follow


def test_each_reason_to_wait_is_given_once(api, while_running):
    no_node = "Unschedulable: 0/3 nodes are available: 3 Insufficient cpu."
    no_image = 'ImagePullBackOff: Back-off pulling image "cdnet:1"'
    no_secret = 'CreateContainerConfigError: secret "huggingface" not found'
    api.workflow.attempt("cohort", "Succeeded")
    api.workflow.attempt(shard(0), "Pending", no_node)
    api.workflow.attempt(shard(1), "Pending", no_node)
    api.workflow.attempt(shard(2), "Pending", "PodInitializing")
    api.workflow.attempt(shard(3), "Pending", no_image)
    api.workflow.attempt(shard(4), "Failed", "main: Error (exit code 1)")
    api.workflow.attempt(shard(4), "Pending", no_secret)
    assert while_running() == (
        "The task cohort has started. "
        f"The task embed is pending: {no_node} If no node is that large, lower --cores, --cores-per-gpu or "
        f"--memory-gib. The task embed is pending: {no_image} Check --image, and that the cluster may pull it. "
        f"The task embed is pending: {no_secret} Check --secret, or create it in the run's namespace."
    )


def test_a_run_that_succeeds_says_where_its_results_are(api, compiled):
    said = " ".join(result("submit", *compiled, "--follow")["stderr"].split())
    assert "`cdnet runs show RUN --store gs://b/store` gives its results" in said


def test_a_pod_that_is_slow_to_start_is_named(api, while_running, monkeypatch):
    monkeypatch.setattr(pending, "_SLOW_START_SECONDS", 0)
    api.workflow.attempt("cohort", "Pending", "PodInitializing", log="")
    (pod,) = api.workflow.logs
    assert f"kubectl-nkubeflowdescribepod{pod}`" in while_running().replace(" ", "")


@pytest.mark.parametrize("is_ui", [True, False], ids=["through the UI", "from the API server"])
def test_a_train_job_that_waits_is_reported_from_its_tasks_log(api, while_running, is_ui):
    api.is_ui = is_ui
    waits = "The TrainJob's pod node-0-1-abcde is not running: Unschedulable, 1 Insufficient nvidia.com/gpu."
    notes = ["The TrainJob's pod node-0-0-abcde is not running: ContainerCreating", waits, "node-0-0-abcde: A line."]
    log = LAUNCHER_LINE + "".join(f"{Event('note', text).as_line()}\n" for text in notes)
    api.workflow.attempt("pretrain", "Running", log=log)
    assert while_running() == f"The task pretrain has started. {waits} If no node has that many GPUs, lower --gpus."


def test_a_server_that_does_not_give_the_workflow_is_still_followed(api, while_running):
    api.has_v1beta1 = False
    api.workflow.attempt("cohort", "Pending", "Unschedulable")
    assert while_running() == ""
