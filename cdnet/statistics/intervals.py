"""Ways to turn a value and its variance into a 95% confidence interval that respects the metric's range."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

Z = 1.959964
GRID = np.linspace(0, 1, 10_001)

Interval = Callable[[float, float], tuple[float, float]]
"""Maps a value and its variance, which is NaN if the sample is too small to show it, to the two limits."""


@dataclass(frozen=True)
class ScoreInterval:
    """The true values between 0 and 1 that a z-test would not reject. For a proportion, this is Wilson's interval."""

    variances: np.ndarray
    """The variance that a formula gives for each true value in `GRID`, counting each patient as one observation."""

    def __call__(self, value: float, variance: float) -> tuple[float, float]:
        expected = np.interp(value, GRID, self.variances)
        design_effect = variance / expected if variance > 1e-20 and expected > 1e-20 else 1
        plausible = np.append(GRID[(value - GRID) ** 2 <= Z**2 * design_effect * self.variances], value)
        return plausible.min(), plausible.max()


def wilson(patients: float) -> ScoreInterval:
    return ScoreInterval(GRID * (1 - GRID) / patients)


def newcombe(m: int, n: int) -> ScoreInterval:
    """Returns the interval of an AUC between m and n patients. The variance is Hanley and McNeil's, made symmetric."""
    a = GRID
    return ScoreInterval(a * (1 - a) * (1 + ((m + n) / 2 - 1) * ((1 - a) / (2 - a) + a / (1 + a))) / (m * n))


def fisher(patients: int) -> Interval:
    """Returns the interval of a correlation, which is symmetric after Fisher's transformation."""

    def interval(value: float, variance: float) -> tuple[float, float]:
        if patients <= 3 or np.isnan(variance):
            return -1, 1
        r = np.clip(value, -1 + 1 / patients**2, 1 - 1 / patients**2)
        margin = Z * np.sqrt(variance / (1 - r**2) ** 2 if r == value else 1 / (patients - 3))
        return min(value, np.tanh(np.arctanh(r) - margin)), max(value, np.tanh(np.arctanh(r) + margin))

    return interval


def logarithmic(value: float, variance: float) -> tuple[float, float]:
    """Returns the interval of a positive quantity, which is symmetric on the log scale."""
    factor = np.exp(Z * np.sqrt(variance) / value)
    return value / factor, value * factor
