"""What Argo 4.0 says of a pod: `getPendingReason` and `inferFailedReason` in its workflow/controller/operator.go."""


def message_of(pod):
    """The pod has one container, and has not been deleted."""
    status = pod["status"]
    states = [container["state"] for container in status.get("containerStatuses", [])]
    if status["phase"] == "Pending":
        causes = [state["waiting"] for state in states if "waiting" in state]
        causes += [each for each in status.get("conditions", []) if each.get("reason") == "Unschedulable"]
        return _joined(causes[0]["reason"], causes[0].get("message")) if causes else ""
    if status["phase"] != "Failed":
        return ""
    if status.get("message"):
        return status["message"]
    ended = states[0]["terminated"]
    return _joined("main", f"{ended['reason']} (exit code {ended['exitCode']})", ended.get("message"))


def _joined(*parts):
    return ": ".join(filter(None, parts))
