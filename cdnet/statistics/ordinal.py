"""The metrics of predicted grades."""

from collections.abc import Callable
from functools import partial

import numpy as np

from cdnet.statistics.classification import ClassificationSample
from cdnet.statistics.intervals import wilson
from cdnet.statistics.sample import Metric, mean_of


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
            by_chance = mean_of(x**2 + y**2, weights) - 2 * mean_of(x, weights) * mean_of(y, weights)
            return 1 - mean_of((x - y) ** 2, weights) / by_chance

        return Metric(kappa, wilson(self._effective_patients(), -1, 1), step=1 / (2 * x.var() * len(x)))

    def _mae(self) -> Metric:
        errors = np.abs(self._labels - self._predicted)
        interval = wilson(self._effective_patients(), 0, self._classes - 1)
        return Metric(partial(mean_of, errors), interval, step=1 / max(1, len(errors)))
