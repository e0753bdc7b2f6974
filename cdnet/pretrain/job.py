"""The job that a launcher gives its training processes, and the events that they send back."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from cdnet import compute
from cdnet.config.pretrain import PretrainSettings
from cdnet.config.section import Section
from cdnet.errors import Refusal

HEALTH_FILE = "health.parquet"


class Job(Section):
    """The content of JOB.json. Every node reads the packs, and only rank 0 uses the other paths."""

    version: Literal[1] = 1
    packs: list[Path]
    settings: PretrainSettings
    checkpoints: Path
    out: Path
    events: Path | None = None
    """If a launcher sets this, workers append their events here, and end when their standard input closes."""


@dataclass(frozen=True)
class Progress:
    step: int
    """The number of steps done."""
    steps: int
    loss: float | None
    """Unknown until the first step ends."""
    tiles_per_second: float
    resumed_from_step: int
    """0 for a fresh start."""


@dataclass(frozen=True)
class TrainingOutcome:
    steps: int
    resumed_from_step: int


class UnreadablePack(Refusal):
    """A pack is damaged, or is not one that this release reads."""

    def __init__(self, message: str, path: Path) -> None:
        super().__init__(message)
        self.path = path


class TrainingEvent(Section):
    """One line of a worker's output."""

    progress: Progress | None = None
    outcome: TrainingOutcome | None = None
    refusal: str | None = None
    unreadable_pack: Path | None = None
    """The pack that caused the refusal, if one did."""
    warning: str | None = None
    fact: compute.Fact | None = None

    def as_line(self) -> str:
        return self.model_dump_json(exclude_defaults=True) + "\n"

    def deliver(self, on_progress: Callable[[Progress], None], warn: Callable[[str], None] = warnings.warn) -> None:
        """Repeats in this process what happened in the worker."""
        if self.unreadable_pack is not None:
            raise UnreadablePack(str(self.refusal), self.unreadable_pack)
        if self.refusal is not None:
            raise Refusal(self.refusal)
        if self.warning is not None:
            warn(self.warning)
        if self.fact is not None:
            compute.note(*self.fact)
        if self.progress is not None:
            on_progress(self.progress)


class Preempted(SystemExit):
    """SIGTERM came, and the run stopped at a checkpoint. Uncaught, it exits as SIGTERM would have."""

    STATUS = 143

    def __init__(self) -> None:
        super().__init__(self.STATUS)
