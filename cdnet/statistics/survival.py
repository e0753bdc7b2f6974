"""The metrics and curves of survival."""

import math
from collections.abc import Callable

import numpy as np

from cdnet.statistics.intervals import Z, newcombe
from cdnet.statistics.sample import Metric, Patients, Sample

_TIED_RISKS = 1e-8
_PAIRS_AT_ONCE = 500_000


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
        concordant, comparable = self._pairs_between_groups()
        first_rows = np.unique(self._group, return_index=True)[1]

        def c_index(weights: np.ndarray) -> np.ndarray:
            kept = weights[:, first_rows]
            return (kept @ concordant * kept).sum(1) / (kept @ comparable * kept).sum(1)

        interval = newcombe(self._effective_patients(self._events), self._effective_patients())
        return Metric(c_index, interval, step=1 / max(1, comparable.sum()))

    def _pairs_between_groups(self) -> np.ndarray:
        """Returns (2, G, G): the concordant and the comparable pairs between each two groups of patients."""
        order = 2 * np.unique(self._times, return_inverse=True)[1] + ~self._events
        counts = np.zeros((2, self._groups**2))
        events = np.flatnonzero(self._events)
        for rows in np.array_split(events, math.ceil(len(events) * len(order) / _PAIRS_AT_ONCE)):
            is_later = order > order[rows, None]
            margins = (self._risks[rows, None] - self._risks)[is_later]
            cells = (self._group[rows, None] * self._groups + self._group)[is_later]
            counts[0] += np.bincount(cells, np.where(np.abs(margins) <= _TIED_RISKS, 0.5, margins > 0), self._groups**2)
            counts[1] += np.bincount(cells, None, self._groups**2)
        return counts.reshape(2, self._groups, self._groups)


def kaplan_meier(times: np.ndarray, events: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Returns the times, the survival from each time on, and its pointwise 95% limits. Give one row a patient.

    The curve starts at (0, 1) and has a point for each distinct time, of an event or of censoring.
    """
    distinct, at_risk, died = _life_table(times, events, np.ones(len(times), bool))
    survival = np.cumprod(1 - died / at_risk)
    # The limits are Wilson's, for the number of uncensored patients that would give Greenwood's variance.
    # That variance is 0 at a survival of 0 or 1, where Peto's effective number stands in.
    peto = at_risk / np.append(1, survival)[:-1]
    with np.errstate(all="ignore"):
        greenwood = np.cumsum(died / (at_risk * (at_risk - died)))
        size = np.where((survival > 0) & (survival < 1), (1 - survival) / (survival * greenwood), peto)
    # Dorey and Korn's modification lets the lower limit fall as patients are censored between two events.
    at_last_event = np.minimum.accumulate(np.where(died > 0, at_risk, np.inf))
    remaining = np.where(np.isfinite(at_last_event), at_risk / at_last_event, 1)
    low = _wilson_limit(survival, size * remaining, -Z).clip(0, survival)
    high = _wilson_limit(survival, size, Z).clip(survival, 1)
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


def _wilson_limit(share: np.ndarray, size: np.ndarray, z: float) -> np.ndarray:
    return (size * share + z**2 / 2 + z * np.sqrt(size * share * (1 - share) + z**2 / 4)) / (size + z**2)


def _life_table(times: np.ndarray, events: np.ndarray, among: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns all the distinct times, and for the rows `among` the number at risk and the number of events at each."""
    distinct, rank = np.unique(times, return_inverse=True)
    at_risk = np.bincount(rank, among)[::-1].cumsum()[::-1]
    return distinct, at_risk, np.bincount(rank, among & np.asarray(events, bool))
