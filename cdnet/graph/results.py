"""What each task of a run records. Tasks on different machines share nothing else."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from cdnet.compute import Compute
from cdnet.graph.plan import RunRecord

Work = dict[str, int]
"""How many outputs were `computed` and how many were `cached`, with any other counts, such as `failed`."""


class TaskResult(RunRecord):
    FORMAT = "receipt"
    work: Work = {}
    failures: dict[str, str] = {}
    """Why each slide failed, by its id. The next run tries those slides again."""
    results: Mapping[str, Any] = {}
    """The stage's output, which later stages read and `--json` prints."""
    seconds: float | None = None
    """The time since the process began, or since its previous result."""
    figures: dict[str, float] = {}
    """The figures of the task's last progress event: `done`, and any of its own, such as `loss`."""
    compute: Compute = Field(default_factory=Compute)


def tally(computed: int, cached: int, **more: int) -> Work:
    return {"computed": computed, "cached": cached, **more}


def tally_one(was_computed: bool) -> Work:
    """The work of a stage that has one output."""
    return tally(int(was_computed), int(not was_computed))


def describe_work(work: Work) -> str:
    phrases = [
        f"resumed from step {number:,}" if kind == "resumed_from_step" else f"{number:,} {kind}"
        for kind, number in work.items()
        if number
    ]
    return ", ".join(phrases)
