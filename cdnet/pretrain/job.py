"""What a launcher tells its workers, and what they tell it."""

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
    """JOB.json. Every node reads the packs; only rank 0 touches the other paths."""

    version: Literal[1] = 1
    packs: list[Path]
    settings: PretrainSettings
    checkpoints: Path
    out: Path
    events: Path | None = None
    """Set by a local launcher: workers append `Event` lines here, and end when their standard input closes."""


@dataclass(frozen=True)
class Progress:
    step: int
    """Steps done."""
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


class TrainingEvent(Section):
    progress: Progress | None = None
    outcome: TrainingOutcome | None = None
    refusal: str | None = None
    warning: str | None = None
    fact: compute.Fact | None = None

    def as_line(self) -> str:
        return self.model_dump_json(exclude_defaults=True) + "\n"

    def deliver(self, on_progress: Callable[[Progress], None], warn: Callable[[str], None] = warnings.warn) -> None:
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
