"""Classification metrics, with 95% confidence intervals that take the patient as the unit.

Each interval spans both a bootstrap over patients and a score interval. The bootstrap accounts for the correlation
between one patient's slides. The score interval stays wide when a small test set is classified perfectly, where the
bootstrap interval would shrink to a point.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

BINS = 10
_RESAMPLES = 2000
_Z = 1.959964
_GRID = np.linspace(0, 1, 10_001)


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% confidence interval. All three are None if the metric is undefined."""

    value: float | None = None
    low: float | None = None
    high: float | None = None

    def __str__(self) -> str:
        if self.value is None or self.low is None:
            return "undefined"
        separator = " to " if self.low < 0 else "–"
        return f"{self.value:.3f} (95% CI {self.low:.3f}{separator}{self.high:.3f})"


@dataclass(frozen=True)
class Bin:
    """One point of the calibration curve: the slides whose probability lies in one tenth of the range."""

    slides: int
    predicted: float
    observed: float


class _Metric(NamedTuple):
    compute: Callable[[np.ndarray], np.ndarray]
    """Maps the slides' weights in R resamples, (R, B), to R values. A value is NaN if its resample lacks a class."""
    variance: np.ndarray
    """The sampling variance for each true value in `_GRID`, counting each patient as one observation."""


class ScoredSample:
    """True class indices, (B,), and predicted probabilities, (B, C). The most probable class is the prediction."""

    def __init__(self, labels: np.ndarray, probabilities: np.ndarray, patients: Sequence[str] | np.ndarray) -> None:
        self._labels = np.asarray(labels)
        self._probabilities = np.asarray(probabilities)
        _, self._patient = np.unique(patients, return_inverse=True)
        self._predicted = self._probabilities.argmax(1)
        self._classes = self._probabilities.shape[1]

    def metrics(self, positive: int | None = None) -> dict[str, Estimate]:
        """Returns every metric.

        With two classes, sensitivity and specificity are those of `positive`, and undefined if it is None.
        With more classes, they are means over the classes.
        """
        metrics = {
            "auc": self._mean_auc(),
            "accuracy": self._accuracy(),
            "balanced_accuracy": _mean([self._sensitivity(c) for c in range(self._classes)]),
        }
        if self._classes > 2:
            metrics["sensitivity"] = metrics["balanced_accuracy"]
            metrics["specificity"] = _mean([self._specificity(c) for c in range(self._classes)])
        elif positive is not None:
            metrics["sensitivity"] = self._sensitivity(positive)
            metrics["specificity"] = self._specificity(positive)
        estimates = self._estimates(**metrics)
        for name in ("sensitivity", "specificity"):
            estimates.setdefault(name, Estimate())
        return estimates | {"calibration_error": self._calibration_error(positive)}

    def recall(self, c: int) -> Estimate:
        return self._estimates(recall=self._sensitivity(c))["recall"]

    def class_metrics(self, c: int) -> dict[str, Estimate]:
        """Returns the metrics of class `c` against the rest."""
        return self._estimates(auc=self._auc(c), sensitivity=self._sensitivity(c), specificity=self._specificity(c))

    def headline(self) -> dict[str, Estimate]:
        """Returns only the AUC and the accuracy."""
        return self._estimates(auc=self._mean_auc(), accuracy=self._accuracy())

    def minus(self, other: "ScoredSample", metric: Literal["auc", "accuracy"]) -> Estimate:
        """Returns the paired difference from other predictions for the same slides."""
        pair = [sample._mean_auc() if metric == "auc" else sample._accuracy() for sample in (self, other)]
        values, resampled = self._resample(pair)
        if np.isnan(values).any():
            return Estimate()
        value = float(values[0] - values[1])
        defined = resampled[:, ~np.isnan(resampled).any(0)]
        ends = [value, *np.quantile(np.append(defined[0] - defined[1], value), [0.025, 0.975])]
        if 2 * defined.shape[1] < resampled.shape[1] or (defined.std(1) < 1e-12).any():
            # The bootstrap is too narrow if most resamples lack a class or a score is perfect.
            # Newcombe's square-and-add method then combines the two score intervals.
            below, above = np.abs(np.transpose(list(map(_score_interval, values, pair))) - values)
            ends += [value - np.hypot(below[0], above[1]), value + np.hypot(above[0], below[1])]
        return Estimate(value, float(min(ends)), float(max(ends)))

    def bins(self, positive: int | None = None) -> list[Bin]:
        """Returns the calibration curve."""
        predicted, observed, bin_of = self._binned(positive)
        masks = (bin_of == number for number in np.unique(bin_of))
        return [Bin(int(mask.sum()), float(predicted[mask].mean()), float(observed[mask].mean())) for mask in masks]

    def _binned(self, positive: int | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns each slide's probability of one class, whether it has that class, and the probability's bin.

        The class is the positive one of two, if there is one, and otherwise the slide's predicted class.
        """
        subject = self._predicted
        if self._classes == 2 and positive is not None:
            subject = np.full_like(subject, positive)
        predicted = self._probabilities[np.arange(len(subject)), subject]
        edges = np.linspace(0, 1, BINS + 1)[1:-1]
        return predicted, self._labels == subject, np.searchsorted(edges, predicted)

    def _calibration_error(self, positive: int | None) -> Estimate:
        """Returns the expected calibration error, with a symmetric margin as its interval.

        Noise can only raise this metric, so a percentile interval would never cover a true error of 0. But it is off by
        no more than the summed errors of the bins' gaps, and resampling estimates that sum.
        """
        predicted, observed, bin_of = self._binned(positive)
        by_slide = (observed - predicted)[:, None] * (bin_of[:, None] == np.arange(BINS))
        gaps = by_slide.mean(0)
        resampled = [np.abs(w @ by_slide / w.sum(1, keepdims=True) - gaps).sum(1) for w in self._weights()]
        # If every prediction is correct the resamples hardly vary, so also simulate perfectly calibrated probabilities.
        deviations = np.sqrt(np.bincount(bin_of, predicted * (1 - predicted), BINS)) / len(predicted)
        simulated = np.abs(np.random.default_rng(0).normal(size=(_RESAMPLES, BINS))) @ deviations
        value = float(np.abs(gaps).sum())
        margin = float(max(np.quantile(np.concatenate(resampled), 0.95), np.quantile(simulated, 0.95)))
        return Estimate(value, max(0.0, value - margin), min(1.0, value + margin))

    def _count_patients(self, among: np.ndarray) -> int:
        return max(1, len(np.unique(self._patient[among])))

    def _proportion(self, hits: np.ndarray, among: np.ndarray) -> _Metric:
        variance = _GRID * (1 - _GRID) / self._count_patients(among)
        return _Metric(lambda weights: (weights @ (hits & among)) / (weights @ among), variance)

    def _accuracy(self) -> _Metric:
        return self._proportion(self._predicted == self._labels, np.ones(len(self._labels), bool))

    def _sensitivity(self, c: int) -> _Metric:
        return self._proportion(self._predicted == c, self._labels == c)

    def _specificity(self, c: int) -> _Metric:
        return self._proportion(self._predicted != c, self._labels != c)

    def _auc(self, c: int) -> _Metric:
        """Returns the AUC of class `c` against the rest. The variance is Hanley and McNeil's, in Newcombe's form."""
        is_positive = self._labels == c
        m = self._count_patients(is_positive)
        n = self._count_patients(~is_positive)
        a = _GRID
        variance = a * (1 - a) * (1 + ((m + n) / 2 - 1) * ((1 - a) / (2 - a) + a / (1 + a))) / (m * n)
        return _Metric(_weighted_auc(self._probabilities[:, c], is_positive), variance)

    def _mean_auc(self) -> _Metric:
        if self._classes == 2:
            return self._auc(1)
        parts = [self._auc(c) for c in range(self._classes)]
        # The classes' AUCs rank the same slides, so averaging them is not assumed to reduce the variance.
        return _Metric(_mean(parts).compute, np.mean([part.variance for part in parts], 0))

    def _weights(self) -> Iterator[np.ndarray]:
        """Yields (R, B): how often each slide occurs in each resample of patients, in chunks of bounded size."""
        n = self._patient.max() + 1
        rng = np.random.default_rng(0)
        chunk = max(1, min(_RESAMPLES, 2_000_000 // len(self._patient)))
        for _ in range(math.ceil(_RESAMPLES / chunk)):
            # Each resample is offset into its own range, so that one bincount serves them all.
            drawn = rng.integers(n, size=(chunk, n)) + n * np.arange(chunk)[:, None]
            counts = np.bincount(drawn.ravel(), minlength=drawn.size).reshape(-1, n)
            yield counts[:, self._patient].astype(float)

    def _resample(self, metrics: Collection[_Metric]) -> tuple[np.ndarray, np.ndarray]:
        """Returns each of M metrics on the sample itself, (M,), and on each resample, (M, R)."""

        def compute(weights: np.ndarray) -> np.ndarray:
            return np.array([metric.compute(weights) for metric in metrics])

        with np.errstate(invalid="ignore"):
            values = compute(np.ones((1, len(self._patient))))[:, 0]
            return values, np.hstack([compute(weights) for weights in self._weights()])

    def _estimates(self, **metrics: _Metric) -> dict[str, Estimate]:
        estimates = dict.fromkeys(metrics, Estimate())
        for name, value, resampled in zip(metrics, *self._resample(metrics.values()), strict=True):
            if not np.isnan(value):
                percentiles = np.nanquantile(np.append(resampled, value), [0.025, 0.975])
                ends = [*percentiles, *_score_interval(value, metrics[name])]
                estimates[name] = Estimate(float(value), float(min(ends)), float(max(ends)))
        return estimates


def paired_difference(
    labels: np.ndarray,
    probabilities_a: np.ndarray,
    probabilities_b: np.ndarray,
    patients: Sequence[str] | np.ndarray,
    metric: Literal["auc", "accuracy"] = "auc",
) -> Estimate:
    """Returns a − b on the same slides. `labels`, (B,), are column indices of the probabilities, (B, C)."""
    a = ScoredSample(labels, probabilities_a, patients)
    return a.minus(ScoredSample(labels, probabilities_b, patients), metric)


def roc_curve(scores: np.ndarray, is_positive: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the false and true positive rates, from (0, 0) to (1, 1)."""
    ranks = np.unique(-scores, return_inverse=True)[1]
    negatives, positives = (np.append(0, np.bincount(ranks, group).cumsum()) for group in (~is_positive, is_positive))
    return negatives / negatives[-1], positives / positives[-1]


def _mean(parts: Sequence[_Metric]) -> _Metric:
    variance = np.sum([part.variance for part in parts], 0) / len(parts) ** 2
    return _Metric(lambda weights: np.mean([part.compute(weights) for part in parts], 0), variance)


def _score_interval(value: float, metric: _Metric) -> np.ndarray:
    """Returns the lowest and highest true values that a z-test would not reject. For a proportion, it is Wilson's."""
    plausible = np.append(_GRID[(value - _GRID) ** 2 <= _Z**2 * metric.variance], value)
    return np.array([plausible.min(), plausible.max()])


def _weighted_auc(scores: np.ndarray, is_positive: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Returns a function from slide weights to AUCs. Slides are ranked once for all resamples, and ties count half."""
    order = np.argsort(scores)
    negatives = order[~is_positive[order]]
    positives = order[is_positive[order]]
    beaten = np.searchsorted(scores[negatives], scores[positives], "left")
    beaten_or_tied = np.searchsorted(scores[negatives], scores[positives], "right")

    def auc(weights: np.ndarray) -> np.ndarray:
        positive_weights = weights.take(positives, 1)
        cumulative = np.zeros((len(weights), len(negatives) + 1))  # the weight of the n lowest negatives
        weights.take(negatives, 1).cumsum(1, out=cumulative[:, 1:])
        wins = np.einsum("rp,rp->r", positive_weights, cumulative.take(beaten, 1) + cumulative.take(beaten_or_tied, 1))
        return wins / 2 / (cumulative[:, -1] * positive_weights.sum(1))

    return auc
