"""Figures of merit, with 95% intervals that count patients.

An interval spans both a bootstrap over patients and a score interval. The bootstrap sees how a patient's
slides go together; the score interval stays open when a small test set is classified perfectly, where
the bootstrap would claim certainty.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

BINS = 10
_RESAMPLES = 2000
_Z = 1.959964
_GRID = np.linspace(0, 1, 10_001)


@dataclass(frozen=True)
class Estimate:
    """All None where the figure is undefined."""

    value: float | None = None
    low: float | None = None
    high: float | None = None

    def __str__(self) -> str:
        if self.value is None or self.low is None:
            return "undefined"
        return f"{self.value:.3f} (95% CI {self.low:.3f}{' to ' if self.low < 0 else '–'}{self.high:.3f})"


@dataclass(frozen=True)
class Bin:
    """The slides whose probability lies in one tenth of the scale."""

    slides: int
    predicted: float
    observed: float


class _Figure(NamedTuple):
    of: Callable[[np.ndarray], np.ndarray]
    """Maps weights of the slides, (R, B), to (R,) values: NaN where a resample lacks a class."""
    variance: np.ndarray
    """At each true value of the grid, were each patient one slide."""


class ScoredSample:
    """Labels, (B,), as class numbers, with their probabilities, (B, C). The most probable class is the prediction."""

    def __init__(self, labels: np.ndarray, probabilities: np.ndarray, patients: Sequence[str] | np.ndarray) -> None:
        self._labels, self._probabilities = np.asarray(labels), np.asarray(probabilities)
        self._patient = np.unique(patients, return_inverse=True)[1]
        self._predicted, self._classes = self._probabilities.argmax(1), self._probabilities.shape[1]

    def metrics(self, positive: int | None = None) -> dict[str, Estimate]:
        """Sensitivity and specificity are for `positive`, and undefined without one.

        With more than two classes, they are means over the classes.
        """
        figures = {
            "auc": self._mean_auc(),
            "accuracy": self._accuracy(),
            "balanced_accuracy": _mean([self._sensitivity(c) for c in range(self._classes)]),
        }
        if self._classes > 2:
            figures["sensitivity"] = figures["balanced_accuracy"]
            figures["specificity"] = _mean([self._specificity(c) for c in range(self._classes)])
        elif positive is not None:
            figures["sensitivity"] = self._sensitivity(positive)
            figures["specificity"] = self._specificity(positive)
        found = self._estimates(figures)
        for name in ("sensitivity", "specificity"):
            found.setdefault(name, Estimate())
        return found | {"calibration_error": self._calibration_error(positive)}

    def recall(self, c: int) -> Estimate:
        return self._estimates({"recall": self._sensitivity(c)})["recall"]

    def class_metrics(self, c: int) -> dict[str, Estimate]:
        """Of one class against the rest."""
        figures = {"auc": self._auc(c), "sensitivity": self._sensitivity(c), "specificity": self._specificity(c)}
        return self._estimates(figures)

    def headline(self) -> dict[str, Estimate]:
        return self._estimates({"auc": self._mean_auc(), "accuracy": self._accuracy()})

    def minus(self, other: "ScoredSample", metric: Literal["auc", "accuracy"]) -> Estimate:
        """The difference from other predictions of the same slides, which each resample takes together."""
        a, b = (each._mean_auc() if metric == "auc" else each._accuracy() for each in (self, other))
        values, resampled = self._resample([a, b])
        if np.isnan(values).any():
            return Estimate()
        value = float(values[0] - values[1])
        whole = resampled[:, ~np.isnan(resampled).any(0)]
        ends = [value, *np.quantile(np.append(whole[0] - whole[1], value), [0.025, 0.975])]
        if 2 * whole.shape[1] < resampled.shape[1] or (whole.std(1) < 1e-12).any():
            # The bootstrap is blind if most resamples lack a class, or a score is perfect: Newcombe's square-and-add.
            reach = np.array([np.abs(_score_interval(v, f) - v) for v, f in zip(values, (a, b), strict=True)])
            ends += [value - np.hypot(reach[0, 0], reach[1, 1]), value + np.hypot(reach[0, 1], reach[1, 0])]
        return Estimate(value, float(min(ends)), float(max(ends)))

    def bins(self, positive: int | None = None) -> list[Bin]:
        """The reliability curve: of the positive class of two, and otherwise of the predicted class."""
        claimed, happened, places = self._claims(positive)
        members = (places == place for place in np.unique(places))
        return [Bin(int(own.sum()), float(claimed[own].mean()), float(happened[own].mean())) for own in members]

    def _claims(self, positive: int | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        has_positive = self._classes == 2 and positive is not None
        about = np.full_like(self._predicted, positive) if has_positive else self._predicted
        claimed = self._probabilities[np.arange(len(about)), about]
        return claimed, self._labels == about, np.searchsorted(np.linspace(0, 1, BINS + 1)[1:-1], claimed)

    def _calibration_error(self, positive: int | None) -> Estimate:
        """Noise can only raise this figure, so percentiles of it would miss a true error of 0. Instead: it cannot be
        further from the truth than the bins' gaps are from theirs, in sum, and resampling shows how far that is."""
        claimed, happened, places = self._claims(positive)
        gaps = (happened - claimed)[:, None] * (places[:, None] == np.arange(BINS))
        own = gaps.mean(0)
        strays = np.concatenate([np.abs(w @ gaps / w.sum(1, keepdims=True) - own).sum(1) for w in self._weights()])
        # Slides that are all right show no spread in resamples, though sound probabilities would stray this far.
        deviations = np.sqrt(np.bincount(places, claimed * (1 - claimed), BINS)) / len(claimed)
        luck = np.abs(np.random.default_rng(0).normal(size=(_RESAMPLES, BINS))) @ deviations
        value, reach = float(np.abs(own).sum()), float(max(np.quantile(strays, 0.95), np.quantile(luck, 0.95)))
        return Estimate(value, max(0.0, value - reach), min(1.0, value + reach))

    def _count(self, among: np.ndarray) -> int:
        return max(1, len(np.unique(self._patient[among])))

    def _share(self, hits: np.ndarray, among: np.ndarray) -> _Figure:
        return _Figure(lambda w: (w @ (hits & among)) / (w @ among), _GRID * (1 - _GRID) / self._count(among))

    def _accuracy(self) -> _Figure:
        return self._share(self._predicted == self._labels, np.ones(len(self._labels), bool))

    def _sensitivity(self, c: int) -> _Figure:
        return self._share(self._predicted == c, self._labels == c)

    def _specificity(self, c: int) -> _Figure:
        return self._share(self._predicted != c, self._labels != c)

    def _auc(self, c: int) -> _Figure:
        """The variance is Hanley and McNeil's, in Newcombe's symmetric form."""
        own, a = self._labels == c, _GRID
        m, n = self._count(own), self._count(~own)
        variance = a * (1 - a) * (1 + ((m + n) / 2 - 1) * ((1 - a) / (2 - a) + a / (1 + a))) / (m * n)
        return _Figure(_weighted_auc(self._probabilities[:, c], own), variance)

    def _mean_auc(self) -> _Figure:
        parts = [self._auc(c) for c in range(self._classes == 2, self._classes)]
        # The classes' AUCs rank the same slides, so their mean is no surer than one of them.
        return _Figure(_mean(parts).of, np.mean([part.variance for part in parts], 0))

    def _weights(self) -> Iterator[np.ndarray]:
        """How often each slide is in each resample of patients, in pieces of bounded size."""
        n, rng = self._patient.max() + 1, np.random.default_rng(0)
        at_once = max(1, min(_RESAMPLES, 2_000_000 // len(self._patient)))
        for _ in range(-(-_RESAMPLES // at_once)):
            drawn = rng.integers(n, size=(at_once, n)) + n * np.arange(at_once)[:, None]
            yield np.bincount(drawn.ravel(), minlength=drawn.size).reshape(-1, n)[:, self._patient].astype(float)

    def _resample(self, figures: Sequence[_Figure]) -> tuple[np.ndarray, np.ndarray]:
        """Each figure's value, (F,), and its values over the resamples, (F, R)."""
        with np.errstate(invalid="ignore"):
            values = np.array([figure.of(np.ones((1, len(self._patient))))[0] for figure in figures])
            return values, np.hstack([[figure.of(weights) for figure in figures] for weights in self._weights()])

    def _estimates(self, figures: dict[str, _Figure]) -> dict[str, Estimate]:
        found = dict.fromkeys(figures, Estimate())
        for (name, figure), value, resampled in zip(figures.items(), *self._resample([*figures.values()]), strict=True):
            if not np.isnan(value):
                ends = [*np.nanquantile(np.append(resampled, value), [0.025, 0.975]), *_score_interval(value, figure)]
                found[name] = Estimate(float(value), float(min(ends)), float(max(ends)))
        return found


def paired_difference(
    labels: np.ndarray,
    probabilities_a: np.ndarray,
    probabilities_b: np.ndarray,
    patients: Sequence[str] | np.ndarray,
    metric: Literal["auc", "accuracy"] = "auc",
) -> Estimate:
    """a − b on the same slides. `labels`, (B,), are column numbers of the probabilities, (B, C)."""
    return ScoredSample(labels, probabilities_a, patients).minus(
        ScoredSample(labels, probabilities_b, patients), metric
    )


def roc_curve(scores: np.ndarray, is_positive: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """False and true positive rates, from (0, 0) to (1, 1)."""
    ranks = np.unique(-scores, return_inverse=True)[1]
    negatives, positives = (np.append(0, np.bincount(ranks, side).cumsum()) for side in (~is_positive, is_positive))
    return negatives / negatives[-1], positives / positives[-1]


def _mean(parts: Sequence[_Figure]) -> _Figure:
    variance = np.sum([part.variance for part in parts], 0) / len(parts) ** 2
    return _Figure(lambda weights: np.mean([part.of(weights) for part in parts], 0), variance)


def _score_interval(value: float, figure: _Figure) -> np.ndarray:
    plausible = np.append(_GRID[(value - _GRID) ** 2 <= _Z**2 * figure.variance], value)
    return np.array([plausible.min(), plausible.max()])


def _weighted_auc(scores: np.ndarray, is_positive: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """The slides are ranked once, for all resamples. A tie is half a win."""
    order = np.argsort(scores)
    negatives, positives = order[~is_positive[order]], order[is_positive[order]]
    beaten = np.searchsorted(scores[negatives], scores[positives], "left")
    beaten_or_tied = np.searchsorted(scores[negatives], scores[positives], "right")

    def auc(weights: np.ndarray) -> np.ndarray:
        lowest, own = np.zeros((len(weights), len(negatives) + 1)), weights.take(positives, 1)
        weights.take(negatives, 1).cumsum(1, out=lowest[:, 1:])
        wins = np.einsum("rp,rp->r", own, lowest.take(beaten, 1) + lowest.take(beaten_or_tied, 1)) / 2
        return wins / (lowest[:, -1] * own.sum(1))

    return auc
