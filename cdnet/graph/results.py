"""What each task of a run records."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from cdnet.compute import Compute
from cdnet.graph.plan import RunRecord


class TaskResult(RunRecord):
    FORMAT = "receipt"
    work: dict[str, int] = {}
    failures: dict[str, str] = {}
    """Reasons by slide id. They hold for this run only: the next one tries again."""
    results: dict[str, Any] = {}
    seconds: float | None = None
    """Since the task began, or since its last receipt."""
    figures: dict[str, float] = {}
    """What the step's last progress gave: `done`, and any of its own, such as `loss`."""
    compute: Compute = Field(default_factory=Compute)


def describe_work(work: Mapping[str, int]) -> str:
    return ", ".join(
        f"resumed from step {n:,}" if what == "resumed_from_step" else f"{n:,} {what}" for what, n in work.items() if n
    )


def tally(computed: int, cached: int, **more: int) -> dict[str, int]:
    return {"computed": computed, "cached": cached, **more}
