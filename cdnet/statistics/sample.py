"""The base class of the samples, which finds each metric's variance by leaving out one patient at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cdnet.statistics.estimate import Estimate
from cdnet.statistics.intervals import Interval, Jackknife, Z

Patients = Sequence[str] | np.ndarray
_MAX_GROUPS = 400


class Metric(NamedTuple):
    compute: Callable[[np.ndarray], np.ndarray]
    """Maps R sets of weights for the rows, (R, B), each 0 or 1, to R values. A value is NaN if it is undefined."""
    interval: Interval
    step: float = 0
    """For a metric that counts patients or pairs of them, the change that one of these makes."""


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

    @np.errstate(all="ignore")
    def minus(self, other: "Sample", metric: str) -> Estimate:
        """Returns the paired difference from other predictions for the same rows, in the same order."""
        ours, theirs = self._metrics()[metric](), other._metrics()[metric]()
        if ours is None or theirs is None or not self._patients:
            return Estimate()
        our_values, their_values = ours.compute(self._weights), theirs.compute(self._weights)
        a, b, difference = map(Jackknife.of, (our_values, their_values, our_values - their_values))
        below_a, above_a = np.abs(np.subtract(ours.interval(a), a.value))
        below_b, above_b = np.abs(np.subtract(theirs.interval(b), b.value))
        if a.variance and b.variance:
            # The methods may disagree on few patients or none, so one imaginary disagreement each way is added.
            margin = np.hypot(difference.margin, Z * np.hypot(ours.step, theirs.step))
            below, above = min(margin, below_a + above_b), min(margin, above_a + below_b)
        else:
            # A perfect score shows no variance. Newcombe's square-and-add method combines the two intervals instead.
            below, above = np.hypot(below_a, above_b), np.hypot(above_a, below_b)
        return _if_defined(difference.value, difference.value - below, difference.value + above)

    def _effective_patients(self, among: np.ndarray | slice = slice(None)) -> float:
        """Returns Kish's effective number of patients with these rows. It is lower if some have more than others."""
        rows = np.bincount(self._patient[among])
        return rows.sum() ** 2 / (rows @ rows) if len(rows) else 1

    @cached_property
    def _weights(self) -> np.ndarray:
        """(1 + G, B): the whole sample, and then the sample without each of the G groups of patients."""
        return (self._group != np.arange(-1, self._groups)[:, None]).astype(float)

    @np.errstate(all="ignore")
    def _estimate(self, metric: Metric | None) -> Estimate:
        if metric is None or not self._patients:
            return Estimate()
        found = Jackknife.of(metric.compute(self._weights))
        return _if_defined(found.value, *metric.interval(found))


def mean_of(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns the mean of the rows' values for each set of weights."""
    return weights @ values / weights.sum(1)


def _if_defined(value: float, low: float, high: float) -> Estimate:
    if not np.isfinite([value, low, high]).all():
        return Estimate()
    return Estimate(float(value), float(min(low, value)), float(max(high, value)))
