"""Regression: each slide has a number, such as tumour purity."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from cdnet.cohort.outcomes import number_label
from cdnet.errors import Refusal
from cdnet.statistics.regression import RegressionSample
from cdnet.tasks.base import Row, Task
from cdnet.tasks.predictions import SCALES, Calibration, Predictions

if TYPE_CHECKING:
    from torch import Tensor

_MAX_RANGES = 5
_MIN_IN_RANGE = 20


class Regression(Task):
    HEADLINE = ("pearson_r", "mae")
    CHANCE = 0.0

    @classmethod
    def strata(cls, labels: Sequence[str]) -> list[str]:
        """Divides the numbers into two to five ranges of about equal size."""
        values = np.array(labels, float)
        if len(set(labels)) < 2:
            raise Refusal("Regression needs labels that vary, but all these slides have the same number.")
        borders = _borders(values)
        between = (f"{low:g} to {high:g}" for low, high in pairwise(borders))
        names = [f"up to {borders[0]:g}", *between, f"above {borders[-1]:g}"]
        return [names[index] for index in np.searchsorted(borders, values)]

    @classmethod
    def contradicts(cls, known: str, label: str) -> bool:
        """A number that was only saved with other digits is the same label."""
        return not np.isclose(float(known), float(label), rtol=5e-3, atol=0)

    def truth(self, labels: Sequence[str]) -> np.ndarray:
        return np.array(labels, float)

    def targets(self, truth: np.ndarray, known: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return standardised(truth, known), np.ones(len(truth))

    def loss(self, logits: Tensor, targets: Tensor, weights: Tensor, sigmoid: bool = False) -> Tensor:
        return squared_error(logits, targets, weights)

    def calibrate(self, logits: np.ndarray, truth: np.ndarray, training: np.ndarray) -> Calibration:
        """Fits a line from the logits to the labels' own unit, by least squares."""
        scores = logits[:, 0] - logits.mean()
        unit = training.std()
        slope = scores @ (truth - truth.mean()) / max(scores @ scores, 1e-12)
        scale = float(np.clip(slope, SCALES[0] * unit, SCALES[-1] * unit))
        error = float((truth - scale * scores).std() or unit)
        offsets = (float(truth.mean()),)
        return Calibration(scale, threshold=float(logits.mean()), offsets=offsets, spread=error, unit=float(unit))

    def ideal_values(self, truth: np.ndarray, known: np.ndarray) -> np.ndarray:
        return truth[:, None]

    def predict(self, calibration: Calibration, logits: np.ndarray) -> Predictions:
        return Predictions.of(calibration.scale * (logits - calibration.threshold) + calibration.offsets)

    def probabilities(self, calibration: Calibration, logits: np.ndarray) -> np.ndarray:
        from scipy.special import ndtr

        above = ndtr(calibration.scale * (logits - calibration.threshold) / calibration.spread)
        return np.hstack([1 - above, above])

    def columns(self, labels: Sequence[str | None], predictions: Predictions) -> dict[str, pa.Array]:
        numbers = [None if label is None else float(label) for label in labels]
        return {"label": pa.array(numbers, pa.float64()), "predicted": pa.array(predictions.values[:, 0])}

    def sample(self, table: pa.Table) -> RegressionSample:
        truth, predicted = (table[column].to_numpy() for column in ("label", "predicted"))
        return RegressionSample(truth, predicted, table["patient_id"].to_pylist())

    def describe(self, row: Row) -> str:
        return f"{row['predicted']:.4g}"

    def errors(self, rows: Sequence[Row]) -> list[float]:
        return [abs(row["predicted"] - row["label"]) for row in rows]

    def patient_label(self, labels: Collection[str | None]) -> str | None:
        """Averages the slides' numbers, as their predictions are averaged."""
        return None if None in labels else number_label(np.array(list(labels), float).mean())


def standardised(truth: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Returns (B, 1), with a mean of 0 and a standard deviation of 1 among the `known` rows."""
    return (truth[:, None] - truth[known].mean()) / (truth[known].std() or 1)


def squared_error(logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    return (logits - targets).square()[:, 0] @ weights / 2


def _borders(values: np.ndarray) -> list[float]:
    """Returns the top of each range but the last. Ties may leave fewer ranges than were asked for."""
    distinct, counts = np.unique(values, return_counts=True)
    at_most = counts.cumsum()[:-1]
    for ranges in range(min(_MAX_RANGES, len(values) // _MIN_IN_RANGE), 2, -1):
        nearest = np.abs(at_most - len(values) * np.arange(1, ranges)[:, None] / ranges).argmin(1)
        if np.diff([0, *at_most[nearest], len(values)]).min() >= _MIN_IN_RANGE / 2:
            return distinct[nearest].tolist()
    return [distinct[np.abs(at_most - len(values) / 2).argmin()]]
