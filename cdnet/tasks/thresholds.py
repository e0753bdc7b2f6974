"""Decision thresholds for two classes. A score above the threshold is positive."""

import math

import numpy as np


def youden(scores: np.ndarray, is_positive: np.ndarray) -> float:
    """Returns the threshold that maximises sensitivity + specificity."""
    values = np.unique(scores)
    if len(values) < 2 or is_positive.all() or not is_positive.any():
        return 0.0
    cuts = (values[1:] + values[:-1]) / 2
    miss_rate, specificity = (
        np.searchsorted(np.sort(scores[group]), cuts) / group.sum() for group in (is_positive, ~is_positive)
    )
    return float(cuts[np.argmax(specificity - miss_rate)])


def cutoff_for_recall(probabilities: np.ndarray, recall: float) -> float:
    """Returns the highest cutoff that at least the fraction `recall` of a class's new slides are expected to exceed.

    `probabilities` are those of that class, for its own validation slides.
    A new slide is equally likely to fall in each of the n + 1 gaps that n sorted scores leave.
    """
    lost_gaps = math.floor(round((1 - recall) * (len(probabilities) + 1), 9))
    return float(np.sort(probabilities)[max(0, lost_gaps - 1)] * (1 - 1e-9))
