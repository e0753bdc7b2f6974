"""AUC and accuracy over slides, with 95% intervals that count patients.

An interval spans both a bootstrap over patients and a score interval. The bootstrap sees how a patient's
slides go together; the score interval stays open when a small test set is classified perfectly, where
the bootstrap would claim certainty.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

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
        return "undefined" if self.value is None else f"{self.value:.3f} (95% CI {self.low:.3f}–{self.high:.3f})"


def measure(
    labels: np.ndarray, probabilities: np.ndarray, predicted: np.ndarray, patients: Sequence[str]
) -> dict[str, Estimate]:
    """`auc`, the mean over classes of one against the rest, and `accuracy`."""
    patient = np.unique(patients, return_inverse=True)[1]
    n, correct = patient.max() + 1, labels == predicted
    accuracy = _estimate(lambda weights: weights @ correct / weights.sum(1), patient, _GRID * (1 - _GRID) / n)

    classes = probabilities.shape[1]
    if len(np.unique(labels)) < classes:
        return {"auc": Estimate(), "accuracy": accuracy}
    against = [(probabilities[:, c], labels == c) for c in range(classes == 2, classes)]
    variance = np.mean([_auc_variance(*(len(set(patient[s])) for s in (own, ~own))) for _, own in against], 0)
    auc = _estimate(lambda weights: np.mean([_auc(*pair, weights) for pair in against], 0), patient, variance)
    return {"auc": auc, "accuracy": accuracy}


def roc_curve(scores: np.ndarray, is_positive: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """False and true positive rates, from (0, 0) to (1, 1)."""
    negatives, positives = (np.append(0, c[0, ::-1].cumsum()) for c in _by_score(scores, is_positive, 1))
    return negatives / negatives[-1], positives / positives[-1]


def _by_score(scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray | int) -> list[np.ndarray]:
    """The weight of negatives and of positives at each distinct score, ascending: two of (R, S)."""
    order = np.argsort(scores)
    starts = np.unique(scores[order], return_index=True)[1]
    sides = (np.atleast_2d(weights * side)[:, order] for side in (~is_positive, is_positive))
    return [np.add.reduceat(side, starts, axis=1) for side in sides]


def _auc(scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> np.ndarray:
    negatives, positives = _by_score(scores, is_positive, weights)
    wins = (positives * (negatives.cumsum(1) - negatives / 2)).sum(1)
    with np.errstate(invalid="ignore"):  # a resample with one class has no AUC
        return wins / (negatives.sum(1) * positives.sum(1))


def _auc_variance(m: int, n: int) -> np.ndarray:
    """Hanley and McNeil's variance at each AUC of the grid, in Newcombe's symmetric form."""
    a = _GRID
    return a * (1 - a) * (1 + ((m + n) / 2 - 1) * ((1 - a) / (2 - a) + a / (1 + a))) / (m * n)


def _estimate(statistic: Callable[[np.ndarray], np.ndarray], patient: np.ndarray, variance: np.ndarray) -> Estimate:
    """`statistic` maps weights of the slides, (R, B), to (R,) values."""
    value, n = float(statistic(np.ones((1, len(patient))))[0]), patient.max() + 1
    rng, at_once = np.random.default_rng(0), max(1, min(_RESAMPLES, 2_000_000 // len(patient)))
    draws = (rng.multinomial(n, np.full(n, 1 / n), at_once)[:, patient] for _ in range(-(-_RESAMPLES // at_once)))
    resampled = np.nanquantile(np.concatenate([statistic(weights) for weights in draws]), [0.025, 0.975])
    plausible = _GRID[(value - _GRID) ** 2 <= _Z**2 * variance]
    ends = np.concatenate([[value], resampled, plausible])
    return Estimate(value, float(ends.min()), float(ends.max()))
