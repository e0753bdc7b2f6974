"""Ways to turn a metric's jackknife into a 95% confidence interval that respects the metric's range."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

Z = 1.959964
_GRID = np.sin(np.linspace(0, np.pi / 2, 1001)[1:-1]) ** 2
"""Candidate true values. They are closest together near 0 and 1, where intervals are shortest."""
_FORMULA_WEIGHT = 2
"""A formula for a variance counts as much as this many patients' evidence about it."""
_ROUNDING_ERROR = 1e-12


@dataclass(frozen=True)
class Jackknife:
    value: float
    variance: float = 0
    """It is 0 if the sample cannot show it: the value never changes, or it is undefined without some patient."""
    evidence: float = 0
    """The effective number of patients on which the variance rests. It is 3 if only 3 patients are misclassified."""
    degrees_of_freedom: float = 1

    @classmethod
    def of(cls, values: np.ndarray) -> Self:
        """Takes the value for the whole sample, followed by its value without each patient."""
        value, left_out, n = values[0], values[1:], len(values) - 1
        if not np.isfinite(values).all() or np.ptp(left_out) <= _ROUNDING_ERROR * np.abs(values).max():
            return cls(value)
        squares = (left_out - left_out.mean()) ** 2
        evidence = 1 / ((squares / squares.sum()) ** 2).sum()
        satterthwaite = 2 / max(1 / evidence - 1 / n, 2 / (n - 1))
        return cls(value, squares.mean() * (n - 1), evidence, satterthwaite)

    @property
    def margin(self) -> float:
        """The standard error times Student's 97.5% quantile, which a short series gives without importing SciPy."""
        quantile = np.polyval([1.59, 2.556, 2.822, 2.372, Z], 1 / self.degrees_of_freedom)
        return quantile * np.sqrt(self.variance)


Interval = Callable[[Jackknife], tuple[float, float]]


@dataclass(frozen=True)
class ScoreInterval:
    """The true values that a z-test would not reject. For a proportion, this is Wilson's interval.

    A formula says how the variance changes with the true value, so a perfect score still gets a wide interval.
    The jackknife corrects the formula's scale, for example for patients with several slides.
    """

    variances: np.ndarray
    """The formula's variance for each value in `_GRID`, on a scale from 0 at `lowest` to 1 at `highest`."""
    lowest: float = 0
    highest: float = 1

    def __call__(self, found: Jackknife) -> tuple[float, float]:
        span = self.highest - self.lowest
        value = (found.value - self.lowest) / span
        observed = found.variance / span**2 / np.interp(value, _GRID, self.variances)
        design_effect = (found.evidence * observed + _FORMULA_WEIGHT) / (found.evidence + _FORMULA_WEIGHT)
        z_scores = (_GRID - value) / np.sqrt(design_effect * self.variances)
        low, high = self.lowest + span * np.interp([-Z, Z], z_scores, _GRID, left=0, right=1)
        return low, high


def wilson(patients: float, lowest: float = 0, highest: float = 1) -> ScoreInterval:
    """Returns the interval of a proportion, or of any mean between two bounds."""
    return ScoreInterval(_GRID * (1 - _GRID) / patients, lowest, highest)


def newcombe(m: float, n: float) -> ScoreInterval:
    """Returns the interval of an AUC between m and n patients. The variance is Hanley and McNeil's, made symmetric."""
    a = _GRID
    return ScoreInterval(a * (1 - a) * (1 + ((m + n) / 2 - 1) * ((1 - a) / (2 - a) + a / (1 + a))) / (m * n))


def unseen_share(patients: float) -> float:
    """Returns Wilson's upper limit for the share of a kind of patient that a sample does not contain."""
    return Z**2 / (patients + Z**2)


def fisher(patients: float, found: Jackknife) -> tuple[float, float]:
    """Returns the interval of a correlation, which is symmetric after Fisher's transformation."""
    if patients <= 3:
        return -1, 1
    if not found.variance:
        return wilson(patients, -1, 1)(found)
    centre, margin = np.arctanh(found.value), found.margin / (1 - found.value**2)
    return np.tanh(centre - margin), np.tanh(centre + margin)


def logarithmic(patients: float, typical: float, found: Jackknife) -> tuple[float, float]:
    """Returns the interval of a mean error, which is symmetric on the log scale.

    If all the errors are equal, it allows for unseen patients with no error, or with an error larger by `typical`.
    """
    if not found.variance:
        return found.value * (1 - unseen_share(patients)), found.value + typical * unseen_share(patients)
    factor = np.exp(found.margin / found.value)
    return found.value / factor, found.value * factor
