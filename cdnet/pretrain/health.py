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
from cdnet.pretrain.objective import Figures
from cdnet.pretrain.schedule import Schedule

VERSION = 1

_FIGURES = ("loss", "teacher_entropy", "kl", "feature_rank", "tiles_per_second", "data_wait_seconds", "lr")
SCHEMA = pa.schema(
    [("step", pa.int64()), *((name, pa.float64()) for name in _FIGURES)],
    metadata={"format": "cdnet-health", "version": str(VERSION)},
)

_MOST_ROWS = 1000
_LEAST_INFORMATION = 1e-4  # nats that the teacher's output says about its input
_LEAST_SPREAD = 1e-4  # of the features over a batch, relative to their length


@dataclass
class History:
    """The part of the record that is checkpointed."""

    rows: list[dict[str, float | None]] = field(default_factory=list)
    collapsed_steps: int = 0


def effective_rank(covariance: Tensor) -> float:
    """exp of the entropy of the centred features' singular values: 1 for a line, the width for a ball."""
    singular = torch.linalg.eigvalsh(covariance).clamp(min=0).sqrt()
    return torch.special.entr(singular / singular.sum().clamp(min=1e-30)).sum().exp().item()


class Monitor:
    """Reads each step's figures one step late, so the device always has a step queued while the host looks."""

    def __init__(self, schedule: Schedule, history: History) -> None:
        self.history, self._schedule = history, schedule
        self.loss: float | None = history.rows[-1]["loss"] if history.rows else None
        self.tiles_per_second = 0.0
        self._pending: tuple[int, Figures, torch.cuda.Event | None, float] | None = None
        self._row_time, self._row_steps, self._row_waited = time.perf_counter(), 0, 0.0

    def record(self, step: int, figures: Figures, waited_seconds: float) -> None:
        """`waited_seconds` is the total that this run has spent waiting for data."""
        copies = {name: value.to("cpu", non_blocking=True) for name, value in figures.items()}
        copied = torch.cuda.current_stream().record_event() if figures["loss"].is_cuda else None
        self.settle()
        self._pending = step, copies, copied, waited_seconds
        if copied is None:
            self.settle()

    def settle(self) -> None:
        """Check the last recorded step now. Call this before its weights are kept anywhere."""
        if self._pending is None:
            return
        (step, figures, copied, waited), self._pending = self._pending, None
        if copied is not None:
            copied.synchronize()
        self.loss = figures["loss"].item()
        self._check(step, figures)
        self._row_steps += 1
        self.tiles_per_second = (
            self._row_steps * self._schedule.settings.batch_size / (time.perf_counter() - self._row_time)
        )
        if step % math.ceil(self._schedule.steps / _MOST_ROWS) == 0 or step == self._schedule.steps - 1:
            self._log(step, figures, waited)

    def _check(self, step: int, figures: Figures) -> None:
        rate = "simclr_learning_rate" if self._schedule.settings.objective == "simclr" else "learning_rate"
        advice = f"No encoder was written. Try a lower pretrain.{rate}"
        if not all(value.isfinite().all() for value in figures.values()):
            raise Refusal(f"Pre-training diverged: the loss is not finite at step {step + 1}. {advice}.")
        symptom = _collapse(figures)
        self.history.collapsed_steps = self.history.collapsed_steps + 1 if symptom else 0
        # A young network may pass through a flat phase and leave it again; a finished one cannot.
        steps = self._schedule.steps
        patience = 10 if step == steps - 1 else max(20, steps // 10)
        if self.history.collapsed_steps >= patience and step >= self._schedule.warmup_steps:
            raise Refusal(
                f"Pre-training collapsed: at step {step + 1}, and for {self.history.collapsed_steps} steps running, "
                f"{symptom}. {advice}, or more varied tiles."
            )

    def _log(self, step: int, figures: Figures, waited: float) -> None:
        loss = figures["loss"].item()
        entropy = figures["teacher_entropy"].item() if "teacher_entropy" in figures else None
        self.history.rows.append(
            {
                "step": step + 1,
                "loss": loss,
                "teacher_entropy": entropy,
                "kl": None if entropy is None else loss - entropy,
                "feature_rank": effective_rank(figures["covariance"]),
                "tiles_per_second": self.tiles_per_second,
                "data_wait_seconds": waited - self._row_waited,
                "lr": self._schedule.learning_rate(step),
            }
        )
        self._row_time, self._row_steps, self._row_waited = time.perf_counter(), 0, waited


def _collapse(figures: Figures) -> str | None:
    variance = figures["covariance"].trace()
    if variance <= _LEAST_SPREAD**2 * figures["feature_mean"].square().sum():
        return "different tiles got the same features"
    if "information" in figures and figures["information"] < _LEAST_INFORMATION:
        return f"the teacher gave every tile the same output (its entropy is {figures['teacher_entropy']:.2f})"
    return None


def write_health(history: History, path: Path) -> None:
    pq.write_table(pa.Table.from_pylist(history.rows, SCHEMA), path)
