"""The base class of the samples, which finds each metric's variance by leaving out one patient at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cdnet.statistics.estimate import Estimate
from cdnet.statistics.intervals import Interval

Patients = Sequence[str] | np.ndarray
_MAX_GROUPS = 400


class Metric(NamedTuple):
    compute: Callable[[np.ndarray], np.ndarray]
    """Maps R sets of weights for the rows, (R, B), each 0 or 1, to R values. A value is NaN if it is undefined."""
    interval: Interval


class Sample(ABC):
    """Labelled predictions. The rows of one patient may be correlated, and different patients are independent."""

    def __init__(self, patients: Patients) -> None:
        names, self._patient = np.unique(patients, return_inverse=True)
        self._patients = len(names)
        # A large sample is left out in random groups of patients, which bounds the time and memory.
        self._groups = min(self._patients, _MAX_GROUPS)
        self._group = np.random.default_rng(0).permutation(self._patients)[self._patient] % _MAX_GROUPS

    @abstractmethod
    def _metrics(self) -> dict[str, Callable[[], Metric | None]]:
        """Returns a function for each metric, which gives None if the metric does not apply."""

    def metrics(self, names: Collection[str] | None = None) -> dict[str, Estimate]:
        """Returns the metrics with these names, or all of them."""
        metrics = self._metrics()
        return {name: self._estimate(metrics[name]()) for name in (metrics if names is None else names)}

    def minus(self, other: "Sample", metric: str) -> Estimate:
        """Returns the paired difference from other predictions for the same rows, in the same order."""
        ours, theirs = self._metrics()[metric](), other._metrics()[metric]()
        if ours is None or theirs is None or not self._patients:
            return Estimate()
        a, b = self._jackknife(ours), self._jackknife(theirs)
        with np.errstate(all="ignore"):
            below_a, above_a = np.abs(np.array(ours.interval(a[0], _variance(a))) - a[0])
            below_b, above_b = np.abs(np.array(theirs.interval(b[0], _variance(b))) - b[0])
            covariance = (_variance(a) + _variance(b) - _variance(a - b)) / 2
            spread = np.sqrt(_variance(a) * _variance(b))
            correlation = covariance / spread if spread > 1e-20 else 0
            below = np.sqrt(abs(below_a**2 + above_b**2 - 2 * correlation * below_a * above_b))
            above = np.sqrt(abs(above_a**2 + below_b**2 - 2 * correlation * above_a * below_b))
            value = a[0] - b[0]
            return _finite(value, value - below, value + above)

    def _count_patients(self, among: np.ndarray) -> int:
        return max(1, len(np.unique(self._patient[among])))

    @cached_property
    def _weights(self) -> np.ndarray:
        """(1 + G, B): the whole sample, and then the sample without each of the G groups of patients."""
        return self._group != np.arange(-1, self._groups)[:, None]

    def _jackknife(self, metric: Metric) -> np.ndarray:
        with np.errstate(all="ignore"):
            return metric.compute(self._weights.astype(float))

    def _estimate(self, metric: Metric | None) -> Estimate:
        if metric is None or not self._patients:
            return Estimate()
        values = self._jackknife(metric)
        with np.errstate(all="ignore"):
            return _finite(values[0], *metric.interval(values[0], _variance(values)))


def _variance(values: np.ndarray) -> float:
    """Returns the jackknife variance, from the values for `Sample._weights`."""
    return values[1:].var() * (len(values) - 2)


def _finite(value: float, low: float, high: float) -> Estimate:
    return Estimate(float(value), float(low), float(high)) if np.isfinite([value, low, high]).all() else Estimate()
