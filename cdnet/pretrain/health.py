"""The record of a run's health, and the checks that stop a run that has gone wrong."""

import math
import time
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor

from cdnet.errors import Refusal
from cdnet.pretrain.objective import StepMetrics
from cdnet.pretrain.schedule import TrainingSchedule
from cdnet.pretrain.verdict import uniform_loss

VERSION = 2
"""Version 1 has no `chance`."""

_COLUMNS = ("loss", "chance", "teacher_entropy", "kl", "feature_rank", "tiles_per_second", "data_wait_seconds", "lr")
SCHEMA = pa.schema(
    [("step", pa.int64()), *((name, pa.float64()) for name in _COLUMNS)],
    metadata={"format": "cdnet-health", "version": str(VERSION)},
)

_MAX_ROWS = 1000
_MIN_INFORMATION = 1e-4
"""Training has collapsed if the teacher's output holds fewer nats than this about its input."""
_MIN_SPREAD = 1e-4
"""Training has collapsed if a batch's features vary by less than this share of their length."""


@dataclass
class History:
    """The part of the record that is checkpointed."""

    rows: list[dict[str, float | None]] = field(default_factory=list)
    collapsed_steps: int = 0


def effective_rank(covariance: Tensor) -> float:
    """Returns exp of the entropy of the centred features' singular values: 1 for a line, the width for a ball."""
    singular = torch.linalg.eigvalsh(covariance).clamp(min=0).sqrt()
    shares = singular / singular.sum().clamp(min=1e-30)
    return torch.special.entr(shares).sum().exp().item()


class Monitor:
    """Checks and logs each step's metrics. On a GPU it reads them one step late, so that a step is always queued."""

    def __init__(self, schedule: TrainingSchedule, history: History) -> None:
        self.history = history
        self.loss: float | None = history.rows[-1]["loss"] if history.rows else None
        self.tiles_per_second = 0.0
        self._schedule = schedule
        self._pending: tuple[int, StepMetrics, torch.cuda.Event | None, float] | None = None
        self._start_row(0.0)

    def _start_row(self, waited: float) -> None:
        self._row_started = time.perf_counter()
        self._row_steps = 0
        self._waited_before_row = waited

    def record(self, step: int, metrics: StepMetrics, waited_seconds: float) -> None:
        """Takes one step's metrics. `waited_seconds` is the total that this run has spent waiting for data."""
        copies = {name: value.to("cpu", non_blocking=True) for name, value in metrics.items()}
        loss = metrics["loss"]
        copied = torch.cuda.current_stream(loss.device).record_event() if loss.is_cuda else None
        self.flush()
        self._pending = step, copies, copied, waited_seconds
        if copied is None:
            self.flush()

    def flush(self) -> None:
        """Checks the last recorded step now. Call it before that step's weights are saved."""
        if self._pending is None:
            return
        step, metrics, copied, waited = self._pending
        self._pending = None
        if copied is not None:
            copied.synchronize()
        self.loss = metrics["loss"].item()
        self._check(step, metrics)
        self._row_steps += 1
        tiles = self._row_steps * self._schedule.settings.batch_size
        self.tiles_per_second = tiles / (time.perf_counter() - self._row_started)
        steps = self._schedule.steps
        if step % math.ceil(steps / _MAX_ROWS) == 0 or step == steps - 1:
            self._log(step, metrics, waited)

    def _check(self, step: int, metrics: StepMetrics) -> None:
        advice = f"No encoder was written. Try a lower pretrain.{self._schedule.settings.rate_setting}"
        if not all(value.isfinite().all() for value in metrics.values()):
            raise Refusal(f"Pre-training diverged: the loss is not finite at step {step + 1}. {advice}.")
        symptom = _collapse_symptom(metrics)
        self.history.collapsed_steps = self.history.collapsed_steps + 1 if symptom else 0
        # A network may recover from a short collapse, but not from one at the last step.
        steps = self._schedule.steps
        patience = 10 if step == steps - 1 else max(20, steps // 10)
        if self.history.collapsed_steps >= patience and step >= self._schedule.warmup_steps:
            raise Refusal(
                f"Pre-training collapsed: at step {step + 1}, and for {self.history.collapsed_steps} steps in a row, "
                f"{symptom}. {advice}, or more varied tiles."
            )

    def _log(self, step: int, metrics: StepMetrics, waited: float) -> None:
        loss = metrics["loss"].item()
        entropy = metrics["teacher_entropy"].item() if "teacher_entropy" in metrics else None
        # No output that is the same for all views has a lower loss than the entropy of the batch's mean target.
        chance = uniform_loss(self._schedule.settings) if entropy is None else entropy + metrics["information"].item()
        self.history.rows.append(
            {
                "step": step + 1,
                "loss": loss,
                "chance": chance,
                "teacher_entropy": entropy,
                "kl": None if entropy is None else loss - entropy,
                "feature_rank": effective_rank(metrics["covariance"]),
                "tiles_per_second": self.tiles_per_second,
                "data_wait_seconds": waited - self._waited_before_row,
                "lr": self._schedule.learning_rate(step),
            }
        )
        self._start_row(waited)


def _collapse_symptom(metrics: StepMetrics) -> str | None:
    variance = metrics["covariance"].trace()
    if variance <= _MIN_SPREAD**2 * metrics["feature_mean"].square().sum():
        return "different tiles got the same features"
    if "information" in metrics and metrics["information"] < _MIN_INFORMATION:
        return f"the teacher gave every tile the same output (its entropy is {metrics['teacher_entropy']:.2f})"
    return None


def write_health(history: History, path: Path) -> None:
    pq.write_table(pa.Table.from_pylist(history.rows, SCHEMA), path)
