"""The metrics and curves of survival."""

import math
from collections.abc import Callable

import numpy as np

from cdnet.statistics.intervals import Z, newcombe
from cdnet.statistics.sample import Metric, Patients, Sample


class SurvivalSample(Sample):
    """Times, whether each ended in an event, and risks. A higher risk predicts an earlier event."""

    def __init__(self, times: np.ndarray, events: np.ndarray, risks: np.ndarray, patients: Patients) -> None:
        super().__init__(patients)
        self._times = np.asarray(times, float)
        self._events = np.asarray(events, bool)
        self._risks = np.asarray(risks, float)

    def _metrics(self) -> dict[str, Callable[[], Metric | None]]:
        return {"c_index": self._c_index}

    def _c_index(self) -> Metric | None:
        """Returns Harrell's C.

        An event is compared with every later time, and with a censoring at the same time. Tied risks count half.
        """
        if not self._events.any():
            return None
        # These count the pairs between each two groups of patients, so the pairs of rows are never all in memory.
        concordant, comparable = np.zeros((2, self._groups, self._groups))
        order = 2 * np.unique(self._times, return_inverse=True)[1] + ~self._events
        for row in np.flatnonzero(self._events):
            later = np.flatnonzero(order > order[row])
            margins, groups = self._risks[row] - self._risks[later], self._group[later]
            wins = np.where(np.abs(margins) <= 1e-8, 0.5, margins > 0)
            concordant[self._group[row]] += np.bincount(groups, wins, self._groups)
            comparable[self._group[row]] += np.bincount(groups, None, self._groups)
        first_rows = np.unique(self._group, return_index=True)[1]

        def c_index(weights: np.ndarray) -> np.ndarray:
            kept = weights[:, first_rows]
            return (kept @ concordant * kept).sum(1) / (kept @ comparable * kept).sum(1)

        return Metric(c_index, newcombe(self._count_patients(self._events), self._patients))


def kaplan_meier(times: np.ndarray, events: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Returns the times, the survival from each time on, and its pointwise 95% limits. Give one row a patient.

    The curve starts at (0, 1) and has a point for each distinct time, of an event or of censoring.
    """
    distinct, at_risk, died = _life_table(times, events, np.ones(len(times), bool))
    survival = np.cumprod(1 - died / at_risk)
    with np.errstate(all="ignore"):
        greenwood = np.cumsum(died / (at_risk * (at_risk - died)))
        size = np.where((survival > 0) & (survival < 1), (1 - survival) / (survival * greenwood), at_risk)
    centre = survival + Z**2 / (2 * size)
    margin = Z * np.sqrt(survival * (1 - survival) / size + Z**2 / (4 * size**2))
    low, high = ((centre + sign * margin) / (1 + Z**2 / size) for sign in (-1, 1))
    return np.append(0, distinct), np.append(1, survival), np.append(1, low), np.append(1, high)


def log_rank(times: np.ndarray, events: np.ndarray, in_group: np.ndarray) -> float | None:
    """Returns the p-value for equal survival inside and outside the group, or None if they cannot be compared."""
    _, at_risk, died = _life_table(times, events, np.ones(len(times), bool))
    _, at_risk_in_group, died_in_group = _life_table(times, events, np.asarray(in_group, bool))
    share = at_risk_in_group / at_risk
    variance = (died * share * (1 - share) * (at_risk - died) / np.maximum(at_risk - 1, 1)).sum()
    if variance <= 0:
        return None
    return math.erfc(abs((died_in_group - died * share).sum()) / math.sqrt(2 * variance))


def _life_table(times: np.ndarray, events: np.ndarray, among: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns all the distinct times, and for the rows `among` the number at risk and the number of events at each."""
    distinct, rank = np.unique(times, return_inverse=True)
    at_risk = np.bincount(rank, among)[::-1].cumsum()[::-1]
    return distinct, at_risk, np.bincount(rank, among & np.asarray(events, bool))
