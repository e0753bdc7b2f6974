"""The metrics of predicted numbers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from cdnet.statistics.intervals import Jackknife, fisher, logarithmic
from cdnet.statistics.sample import Metric, Patients, Sample, mean_of


class RegressionSample(Sample):
    def __init__(self, truth: np.ndarray, predicted: np.ndarray, patients: Patients) -> None:
        super().__init__(patients)
        self._truth = np.asarray(truth, float)
        self._predicted = np.asarray(predicted, float)

    def _metrics(self) -> dict[str, Callable[[], Metric | None]]:
        return {"pearson_r": self._pearson_r, "mae": self._mae, "r2": self._r2, "mae_of_median": self._mae_of_median}

    def _pearson_r(self) -> Metric | None:
        x, y = self._truth, self._predicted
        if _is_constant(x) or _is_constant(y):
            return None

        def r(weights: np.ndarray) -> np.ndarray:
            return (_scatter(x, y, weights) / np.sqrt(_scatter(x, x, weights) * _scatter(y, y, weights))).clip(-1, 1)

        return Metric(r, partial(fisher, self._patients))

    def _r2(self) -> Metric | None:
        x, y = self._truth, self._predicted
        if _is_constant(x):
            return None

        def interval(found: Jackknife) -> tuple[float, float]:
            unexplained = replace(found, value=1 - found.value)
            low, high = logarithmic(self._patients, max(1, unexplained.value), unexplained)
            return 1 - high, 1 - low

        return Metric(lambda weights: 1 - weights @ (x - y) ** 2 / _scatter(x, x, weights), interval)

    def _mae(self) -> Metric | None:
        return self._mean_distance(self._predicted)

    def _mae_of_median(self) -> Metric | None:
        """Returns the MAE of always predicting the sample's median, which is the best constant."""
        return None if _is_constant(self._truth) else self._mean_distance(np.median(self._truth))

    def _mean_distance(self, predicted: np.ndarray | float) -> Metric | None:
        errors = np.abs(self._truth - predicted)
        if self._patients < 2 or not (typical := max(self._truth.std(), errors.mean())):
            return None
        return Metric(partial(mean_of, errors), partial(logarithmic, self._patients, typical))


def _is_constant(values: np.ndarray) -> bool:
    return len(np.unique(values)) < 2


def _scatter(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns the sum of the products of the deviations from the means."""
    x, y = x - x.mean(), y - y.mean()
    return weights @ (x * y) - (weights @ x) * (weights @ y) / weights.sum(1)
