"""Survival: each patient has a time, at which either an event happened or the follow-up ended (censoring)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

import numpy as np
import pyarrow as pa

from cdnet.cohort.outcomes import time_and_event
from cdnet.cohort.splits import Case
from cdnet.config.evaluation import MilSettings
from cdnet.config.task import TaskSettings
from cdnet.errors import Refusal
from cdnet.statistics.survival import SurvivalSample
from cdnet.tasks.base import Row, Task
from cdnet.tasks.predictions import SCALES, Calibration, Predictions
from cdnet.wording import count

if TYPE_CHECKING:
    from torch import Tensor

HIGH_RISK, LOW_RISK = "high risk", "low risk"
_MIN_IN_STRATUM = 5
_MIN_BATCH = 4
_OUT_OF_RISK_SET = -1e4
"""Stands for the logarithm of 0, which would make gradients undefined."""


class Survival(Task):
    """A Cox model. Its prediction, the risk, is the log of the hazard ratio against the median validation slide."""

    HEADLINE = ("c_index",)
    CHANCE = 0.5
    COMPARES_BAGS = True

    @classmethod
    def of(cls, cases: Sequence[Case], settings: TaskSettings, mil: MilSettings) -> Self:
        if mil.batch_size and mil.batch_size < _MIN_BATCH:
            raise Refusal(
                f"Survival is learnt by comparing the patients of a batch, so mil.batch_size={mil.batch_size} is too "
                f"small. Set it to at least {_MIN_BATCH}, or leave it out."
            )
        return super().of(cases, settings, mil)

    @classmethod
    def strata(cls, labels: Sequence[str]) -> list[str]:
        """Separates events from censoring. If hardly anyone is censored, it separates early from late times."""
        times, events = _times_and_events(labels).T
        if len(set(times[events == 1])) < 2:
            raise Refusal(
                f"Survival needs events at two or more times. These slides have {count(int(events.sum()), 'event')}. "
                "Add patients, or check cohort.event_column: an event is 1, and censoring 0."
            )
        if (events == 0).sum() >= min(_MIN_IN_STRATUM, events.sum()):
            return ["event" if event else "censored" for event in events]
        middle = np.median(np.unique(times[events == 1]))
        return ["early event" if is_early else "late or censored" for is_early in (times <= middle) & (events == 1)]

    @classmethod
    def contradicts(cls, known: str, label: str) -> bool:
        """A longer follow-up of a censored patient is news, and no conflict."""
        time, event = time_and_event(known)
        return known != label if event else time_and_event(label)[0] < time

    def truth(self, labels: Sequence[str]) -> np.ndarray:
        return _times_and_events(labels)

    def targets(self, truth: np.ndarray, known: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Gives ranks for times, since only their order matters, and single precision could make two of them equal."""
        ranks = np.unique(truth[:, 0], return_inverse=True)[1]
        event_rate = max(truth[known, 1].mean(), 1 / known.sum())
        return np.column_stack([ranks, truth[:, 1]]), np.full(len(truth), 1 / event_rate)

    def loss(self, logits: Tensor, targets: Tensor, weights: Tensor, sigmoid: bool = False) -> Tensor:
        """Returns Cox's negative partial log-likelihood, with Breslow's treatment of ties."""
        import torch

        times, events = targets.unbind(1)
        risks = logits[:, 0].masked_fill(weights == 0, _OUT_OF_RISK_SET)
        latest_first, order = (-times).sort(stable=True)
        last_at_risk = torch.searchsorted(latest_first, -times, right=True) - 1
        at_risk = risks.gather(0, order).logcumsumexp(0).gather(0, last_at_risk)
        return ((at_risk - risks) * events) @ weights

    def calibrate(self, logits: np.ndarray, truth: np.ndarray, training: np.ndarray) -> Calibration:
        """Fits the scale by Cox's likelihood, so that the exponential of a risk is a hazard ratio."""
        import torch
        from scipy.optimize import minimize_scalar

        scores, targets = torch.from_numpy(logits), torch.from_numpy(truth)
        weights = torch.ones_like(scores[:, 0])
        best = minimize_scalar(lambda scale: self.loss(scale * scores, targets, weights).item(), bounds=SCALES[[0, -1]])
        return Calibration(float(best.x), threshold=float(np.median(logits)))

    def ideal_values(self, truth: np.ndarray, known: np.ndarray) -> np.ndarray:
        return _excess_events(truth, truth[known])[:, None]

    def predict(self, calibration: Calibration, logits: np.ndarray) -> Predictions:
        return Predictions.of(calibration.scale * (logits - calibration.threshold))

    def probabilities(self, calibration: Calibration, logits: np.ndarray) -> np.ndarray:
        from scipy.special import expit

        sooner = expit(self.predict(calibration, logits).values)
        return np.hstack([1 - sooner, sooner])

    def columns(self, labels: Sequence[str | None], predictions: Predictions) -> dict[str, pa.Array]:
        outcomes = [time_and_event(label) if label else None for label in labels]
        risks = predictions.values[:, 0]
        return {
            "label": pa.array(labels, pa.string()),
            "predicted": pa.array([HIGH_RISK if risk > 0 else LOW_RISK for risk in risks], pa.string()),
            "risk": pa.array(risks),
            "time": pa.array([outcome and outcome[0] for outcome in outcomes], pa.float64()),
            "event": pa.array([outcome and int(outcome[1]) for outcome in outcomes], pa.int32()),
        }

    def sample(self, table: pa.Table) -> SurvivalSample:
        times, events, risks = (table[column].to_numpy() for column in ("time", "event", "risk"))
        return SurvivalSample(times, events.astype(bool), risks, table["patient_id"].to_pylist())

    def describe(self, row: Row) -> str:
        return f"{row['predicted']} (hazard ratio {np.exp(min(row['risk'], 700)):.3g})"

    def errors(self, rows: Sequence[Row]) -> list[float]:
        """Ranks early events with a low risk first, together with long survival despite a high risk."""
        truth = self.truth([row["label"] for row in rows])
        return (-_excess_events(truth, truth) * [row["risk"] for row in rows]).tolist()


def _times_and_events(labels: Sequence[str]) -> np.ndarray:
    return np.array([time_and_event(label) for label in labels], float).reshape(-1, 2)


def _excess_events(truth: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Returns martingale residuals: each row's events, minus those that the `reference` rows had by its time."""
    times = np.sort(reference[:, 0])
    event_times = np.sort(reference[reference[:, 1] == 1, 0])
    hazard = np.append(0, np.cumsum(1 / (len(times) - np.searchsorted(times, event_times))))  # Nelson–Aalen
    return truth[:, 1] - hazard[np.searchsorted(event_times, truth[:, 0], "right")]
