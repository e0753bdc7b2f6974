"""How well predicted probabilities match observed frequencies: the calibration curve and its mean gap."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from cdnet.statistics.intervals import Jackknife, unseen_share
from cdnet.statistics.sample import Metric

BINS = 10
_DRAWS = 1000
_CANDIDATES = 30


@dataclass(frozen=True)
class Bin:
    """One point of the calibration curve: the slides whose probability lies in one tenth of the range."""

    slides: int
    predicted: float
    observed: float


def calibration_curve(predicted: np.ndarray, observed: np.ndarray) -> list[Bin]:
    """Takes each slide's probability of a class, and whether it has that class."""
    masks = (mask for mask in _in_bin(predicted).T if mask.any())
    return [Bin(int(mask.sum()), float(predicted[mask].mean()), float(observed[mask].mean())) for mask in masks]


def calibration_error(predicted: np.ndarray, observed: np.ndarray, patient: np.ndarray) -> Metric:
    """Returns the expected calibration error. `patient` numbers the slides' patients from 0."""
    in_bin = _in_bin(predicted)
    by_slide = (observed - predicted)[:, None] * in_bin

    def interval(found: Jackknife) -> tuple[float, float]:
        """Noise raises this metric. So noise is simulated, to see which true errors could give the one found."""
        gaps = by_slide.mean(0)
        by_patient = np.column_stack([np.bincount(patient, column) for column in (by_slide - gaps).T])
        covariance = by_patient.T @ by_patient
        # A bin without a mistake hardly varies, so its variance is raised towards that which its probabilities imply.
        covariance += np.diag((predicted * (1 - predicted) @ in_bin - covariance.diagonal()).clip(0) / 2)
        variances, axes = np.linalg.eigh(covariance / len(patient) ** 2)
        noise = axes * np.sqrt(variances.clip(0)) @ _normal_draws()

        reach = np.abs(noise).sum(0).max()
        candidates = np.linspace(max(0, found.value - reach), min(1, found.value + reach), _CANDIDATES)
        true_gaps = candidates[:, None] * gaps / (found.value or 1)
        exceeding = (np.abs(true_gaps[:, :, None] + noise).sum(1) >= found.value).mean(1)
        low, high = np.interp([0.025, 0.975], np.maximum.accumulate(exceeding), candidates)
        unseen = unseen_share(len(by_patient))
        return min(low, found.value * (1 - unseen)), max(high, unseen)

    def error(weights: np.ndarray) -> np.ndarray:
        return np.abs(weights @ by_slide).sum(1) / weights.sum(1)

    return Metric(error, interval, step=1 / max(1, len(patient)))


def _in_bin(predicted: np.ndarray) -> np.ndarray:
    """Returns (B, BINS), which is true once in each row."""
    return np.searchsorted(np.linspace(0, 1, BINS + 1)[1:-1], predicted)[:, None] == np.arange(BINS)


@cache
def _normal_draws() -> np.ndarray:
    return np.random.default_rng(0).normal(size=(BINS, _DRAWS))
