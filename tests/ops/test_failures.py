"""What `cdnet submit --follow` says of a run that failed."""

import pytest

from cdnet.events import Event
from tests.ops.commands import refusal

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
        "1 more task failed.",
    ]


def test_a_large_workflow_is_explained_by_the_end_of_its_log(api, reason):
    api.workflow.is_compressed = True
    log = "".join(f"line {number}\n" for number in range(1000)) + Event("note").as_line()[:20]
    api.workflow.attempt("pretrain", "Failed", "main: OOMKilled (exit code 137)", log)
    first, *last_lines = reason()
    assert first == "The task pretrain failed: main: OOMKilled (exit code 137)"
    assert len(last_lines) == 12
    assert "  line 999" in last_lines


def test_a_workflow_that_started_no_pod_gives_its_own_message(api, reason):
    api.workflow.message = "invalid spec: templates.root sorting failed"
    assert reason() == [api.workflow.message]


def test_a_server_that_does_not_give_the_workflow_still_names_the_task(api, reason):
    api.has_v1beta1 = False
    api.workflow.attempt("cohort", "Failed")
    (line,) = reason()
    assert line == "Failed tasks: cohort."
