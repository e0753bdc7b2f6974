"""The metrics of predicted grades."""

from collections.abc import Callable

import numpy as np

from cdnet.statistics.classification import ClassificationSample
from cdnet.statistics.intervals import ScoreInterval, fisher, wilson
from cdnet.statistics.sample import Metric


class OrdinalSample(ClassificationSample):
    """The classes are grades, from the lowest."""

    def _metrics(self) -> dict[str, Callable[[], Metric | None]]:
        return {"kappa": self._kappa, "mae": self._mae, **super()._metrics()}

    def _kappa(self) -> Metric | None:
        """Returns Cohen's kappa with quadratic weights, which says nothing if all the true grades are the same."""
        x, y = self._labels, self._predicted
        if len(np.unique(x)) < 2:
            return None

        def kappa(weights: np.ndarray) -> np.ndarray:
            by_chance = weights @ (x**2 + y**2) - 2 * (weights @ x) * (weights @ y) / weights.sum(1)
            return 1 - weights @ (x - y) ** 2 / by_chance

        return Metric(kappa, fisher(self._patients))

    def _mae(self) -> Metric:
        errors = np.abs(self._labels - self._predicted)
        span = self._classes - 1

        def interval(value: float, variance: float) -> tuple[float, float]:
            low, high = ScoreInterval(wilson(self._patients).variances)(value / span, variance / span**2)
            return low * span, high * span

        return Metric(lambda weights: weights @ errors / weights.sum(1), interval)
