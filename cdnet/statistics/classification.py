"""The metrics and curves of a classifier."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from cdnet.statistics.calibration import Bin, calibration_curve, calibration_error
from cdnet.statistics.estimate import Estimate
from cdnet.statistics.intervals import Jackknife, ScoreInterval, newcombe, wilson
from cdnet.statistics.sample import Metric, Patients, Sample


class ClassificationSample(Sample):
    """True and predicted class indices, (B,), and predicted probabilities, (B, C).

    With two classes, a metric of one class is that of `positive`, and undefined if it is None.
    With more classes, it is the mean over the classes.
    """

    def __init__(
        self,
        labels: np.ndarray,
        probabilities: np.ndarray,
        patients: Patients,
        predicted: np.ndarray,
        positive: int | None = None,
    ) -> None:
        super().__init__(patients)
        self._labels = np.asarray(labels, int)
        self._probabilities = np.asarray(probabilities, float)
        self._predicted = np.asarray(predicted, int)
        self._classes = self._probabilities.shape[1]
        self._positive = positive if self._classes == 2 else None

    def _metrics(self) -> dict[str, Callable[[], Metric | None]]:
        return {
            "auc": self._mean_auc,
            "average_precision": partial(self._overall, self._average_precision),
            "accuracy": self._accuracy,
            "balanced_accuracy": partial(self._mean, self._sensitivity),
            "sensitivity": partial(self._overall, self._sensitivity),
            "specificity": partial(self._overall, self._specificity),
            "ppv": partial(self._overall, self._ppv),
            "npv": partial(self._overall, self._npv),
            "calibration_error": lambda: calibration_error(*self._forecasts(), self._patient),
        }

    def recall(self, c: int) -> Estimate:
        return self._estimate(self._sensitivity(c))

    def class_metrics(self, c: int) -> dict[str, Estimate]:
        """Returns the metrics of class `c` against the rest."""
        metrics = {
            "auc": self._auc,
            "sensitivity": self._sensitivity,
            "specificity": self._specificity,
            "ppv": self._ppv,
        }
        return {name: self._estimate(metric(c)) for name, metric in metrics.items()}

    def bins(self) -> list[Bin]:
        """Returns the calibration curve."""
        return calibration_curve(*self._forecasts())

    def _forecasts(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns each slide's probability of one class, and whether it has that class.

        The class is the positive one of two, if there is one, and otherwise the slide's predicted class.
        """
        subject = self._predicted if self._positive is None else np.full_like(self._predicted, self._positive)
        return self._probabilities[np.arange(len(subject)), subject], self._labels == subject

    def _overall(self, of_class: Callable[[int], Metric]) -> Metric | None:
        if self._classes > 2:
            return self._mean(of_class)
        return None if self._positive is None else of_class(self._positive)

    def _mean(self, of_class: Callable[[int], Metric]) -> Metric:
        parts = [of_class(c) for c in range(self._classes)]
        variances = np.sum([cast(ScoreInterval, part.interval).variances for part in parts], 0) / len(parts) ** 2
        steps = np.array([part.step for part in parts]) / len(parts)

        def by_class(weights: np.ndarray) -> np.ndarray:
            return np.array([part.compute(weights) for part in parts])

        def interval(found: Jackknife) -> tuple[float, float]:
            # The jackknife sees no variance in a class with a perfect score, so that of one mistake is added.
            unseen = steps**2 @ np.isin(by_class(self._weights[:1])[:, 0], (0, 1))
            return ScoreInterval(variances)(replace(found, variance=found.variance + unseen))

        return Metric(lambda weights: by_class(weights).mean(0), interval, step=float(np.linalg.norm(steps)))

    def _proportion(self, hits: np.ndarray, among: np.ndarray) -> Metric:
        return Metric(
            lambda weights: (weights @ (hits & among)) / (weights @ among),
            wilson(self._effective_patients(among)),
            step=1 / max(1, among.sum()),
        )

    def _accuracy(self) -> Metric:
        return self._proportion(self._predicted == self._labels, np.ones(len(self._labels), bool))

    def _sensitivity(self, c: int) -> Metric:
        return self._proportion(self._predicted == c, self._labels == c)

    def _specificity(self, c: int) -> Metric:
        return self._proportion(self._predicted != c, self._labels != c)

    def _ppv(self, c: int) -> Metric:
        return self._proportion(self._labels == c, self._predicted == c)

    def _npv(self, c: int) -> Metric:
        return self._proportion(self._labels != c, self._predicted != c)

    def _auc(self, c: int) -> Metric:
        """Returns the AUC of class `c` against the rest."""
        is_positive = self._labels == c
        m, n = self._effective_patients(is_positive), self._effective_patients(~is_positive)
        return Metric(partial(_auc, self._probabilities[:, c], is_positive), newcombe(m, n), step=1 / (m * n))

    def _mean_auc(self) -> Metric:
        return self._auc(1) if self._classes == 2 else self._mean(self._auc)

    def _average_precision(self, c: int) -> Metric:
        is_positive = self._labels == c
        m = self._effective_patients(is_positive)
        return Metric(partial(_average_precision, self._probabilities[:, c], is_positive), wilson(m), step=1 / m**2)


def roc_curve(scores: np.ndarray, is_positive: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the false and true positive rates, from (0, 0) to (1, 1)."""
    negatives, positives = _counts_from_the_top(scores, is_positive)
    return np.append(0, negatives / negatives[-1]), np.append(0, positives / positives[-1])


def precision_recall_curve(scores: np.ndarray, is_positive: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the recall and the precision, from a recall of 0 and a precision of 1 to a recall of 1."""
    negatives, positives = _counts_from_the_top(scores, is_positive)
    return np.append(0, positives / positives[-1]), np.append(1, positives / (negatives + positives))


def _counts_from_the_top(scores: np.ndarray, is_positive: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the numbers of negatives and positives that reach each distinct score, from the highest."""
    ranks = np.unique(-scores, return_inverse=True)[1]
    return np.bincount(ranks, ~is_positive).cumsum(), np.bincount(ranks, is_positive).cumsum()


def _weight_below(scores: np.ndarray, among: np.ndarray, weights: np.ndarray) -> Callable[..., np.ndarray]:
    """Returns a function from P limits and a `searchsorted` side to the weight `among` below each limit, (R, P)."""
    rows = np.flatnonzero(among)[np.argsort(scores[among])]
    cumulative = np.zeros((len(weights), len(rows) + 1))
    weights.take(rows, 1).cumsum(1, out=cumulative[:, 1:])
    return lambda limits, side: cumulative[:, np.searchsorted(scores[rows], limits, side)]


def _auc(scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Ties count half."""
    below = _weight_below(scores, ~is_positive, weights)
    beaten = (below(scores[is_positive], "left") + below(scores[is_positive], "right")) / 2
    return (weights[:, is_positive] * beaten).sum(1) / ((weights @ is_positive) * (weights @ ~is_positive))


def _average_precision(scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> np.ndarray:
    hits, false_alarms = (
        _weight_below(-scores, among, weights)(-scores[is_positive], "right") for among in (is_positive, ~is_positive)
    )
    precision = hits / np.maximum(hits + false_alarms, 1)
    return (weights[:, is_positive] * precision).sum(1) / (weights @ is_positive)
