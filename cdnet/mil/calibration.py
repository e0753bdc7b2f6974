"""Turns logits into calibrated probabilities, and decides which class is the positive one."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from cdnet.cohort.classes import lesion_free, positive_by_name
from cdnet.cohort.text import normalize_name
from cdnet.config.evaluation import MilSettings
from cdnet.errors import Refusal
from cdnet.wording import examples

_SCALES = np.geomspace(0.05, 20, 241)


def positive_class(classes: Sequence[str], settings: MilSettings) -> int | None:
    """Returns the class that the single output stands for, or None if each class has its own output."""
    named = reported_class(classes, settings)
    if settings.outputs == "one" and named is None:
        raise Refusal(
            f"mil.outputs=one needs exactly two classes, one of them positive, and the sheet has {examples(classes)}. "
            "Name the positive class with mil.positive_class, or set mil.outputs=per_class."
        )
    if settings.positive_class and named is None:
        raise Refusal(
            f"mil.positive_class is {settings.positive_class}, but the sheet has {' and '.join(classes)}. "
            "The setting needs exactly two classes, and must name one of them."
        )
    return named if settings.outputs == "one" else None


def reported_class(classes: Sequence[str], settings: MilSettings) -> int | None:
    """Returns the class whose sensitivity is reported: the positive one of two, if the settings or names show it."""
    if not settings.positive_class:
        return positive_by_name(classes)
    names = [normalize_name(name) for name in classes]
    wanted = normalize_name(settings.positive_class)
    return names.index(wanted) if len(names) == 2 and wanted in names else None


def negative_class(classes: Sequence[str], settings: MilSettings) -> int | None:
    """Returns the class of a slide with no lesion in a detection task, and None in any other task."""
    positive = reported_class(classes, settings)
    if settings.outputs == "one" and positive is not None:
        return 1 - positive
    return lesion_free(classes)


@dataclass(frozen=True)
class Calibration:
    scale: float = 1.0
    """One over the temperature."""
    positive: int | None = None
    """With one output, the class that it stands for."""
    threshold: float = 0.0
    """With one output, the logit at which the positive class has a probability of 0.5."""

    @classmethod
    def fit(cls, logits: np.ndarray, labels: np.ndarray, positive: int | None) -> Self:
        """Fits a temperature to validation `logits`, (B, C). With one output, Youden's J also sets the threshold."""
        classes = 2 if positive is not None else logits.shape[1]
        # The targets are smoothed as in Platt scaling: a few well-separated slides must not make the model certain.
        smoothing = (1 / (np.bincount(labels)[labels] + 2))[:, None]
        targets = np.where(np.arange(classes) == labels[:, None], 1 - smoothing, smoothing / (classes - 1))
        threshold = 0.0 if positive is None else _youden(logits[:, 0], labels == positive)

        def likelihood(index: int) -> float:
            return (targets * cls(_SCALES[index], positive, threshold)._log_probabilities(logits)).sum()

        # The log-likelihood is concave in the scale, so its peak is where it first stops rising.
        peak = bisect_left(range(len(_SCALES) - 1), True, key=lambda i: bool(likelihood(i + 1) <= likelihood(i)))
        return cls(float(_SCALES[peak]), positive, threshold)

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return np.exp(self._log_probabilities(logits))

    def _log_probabilities(self, logits: np.ndarray) -> np.ndarray:
        if self.positive is not None:
            logits = (logits - self.threshold) * (np.arange(2) == self.positive)
        scaled = self.scale * logits
        return scaled - np.logaddexp.reduce(scaled, axis=1, keepdims=True)


def _youden(scores: np.ndarray, is_positive: np.ndarray) -> float:
    """Returns the threshold that maximises sensitivity + specificity."""
    values = np.unique(scores)
    if len(values) < 2 or is_positive.all() or not is_positive.any():
        return 0.0
    cuts = (values[1:] + values[:-1]) / 2
    miss_rate, specificity = (
        np.searchsorted(np.sort(scores[group]), cuts) / group.sum() for group in (is_positive, ~is_positive)
    )
    return float(cuts[np.argmax(specificity - miss_rate)])
