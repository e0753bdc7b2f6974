"""From logits to probabilities and one predicted class, as fixed on validation slides."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from cdnet.cohort.classes import lesion_free, plainly_positive
from cdnet.cohort.text import normalize_name
from cdnet.config.evaluation import MilSettings
from cdnet.errors import Refusal

_SCALES = np.geomspace(0.05, 20, 241)


def positive_class(classes: Sequence[str], settings: MilSettings) -> int | None:
    """Which class the one output stands for, or None if each class has its own."""
    named = reported_class(classes, settings)
    if settings.outputs == "one" and named is None:
        raise Refusal(
            f"mil.outputs=one needs two classes and has to know which to find; the sheet has {', '.join(classes)}. "
            "Set mil.positive_class to one of two, or mil.outputs=per_class."
        )
    if settings.positive_class and named is None:
        raise Refusal(
            f"mil.positive_class is {settings.positive_class}, but the sheet has {' and '.join(classes)}. "
            "It must name one of two classes."
        )
    return named if settings.outputs == "one" else None


def reported_class(classes: Sequence[str], settings: MilSettings) -> int | None:
    """Of two classes, the one whose sensitivity is reported. None if neither the settings nor the names say which."""
    if not settings.positive_class:
        return plainly_positive(classes)
    names, wanted = [normalize_name(name) for name in classes], normalize_name(settings.positive_class)
    return names.index(wanted) if len(names) == 2 and wanted in names else None


def clear_class(classes: Sequence[str], settings: MilSettings) -> int | None:
    """In a detection task, the class of a slide in which nothing is found. None in other tasks."""
    positive = reported_class(classes, settings)
    if settings.outputs == "one" and positive is not None:
        return 1 - positive
    return lesion_free(classes)


@dataclass(frozen=True)
class Calibration:
    scale: float = 1.0
    """One over the temperature."""
    positive: int | None = None
    threshold: float = 0.0
    """With one output, the logit above which the positive class is predicted: its probability is a half there."""

    @classmethod
    def fit(cls, logits: np.ndarray, labels: np.ndarray, positive: int | None) -> Self:
        """Temperature scaling of `logits`, (B, C), and with one output the threshold of Youden's J."""
        classes = 2 if positive is not None else logits.shape[1]
        # Platt's softened targets: a few well-separated slides must not make the model certain.
        doubt = (1 / (np.bincount(labels)[labels] + 2))[:, None]
        targets = np.where(np.arange(classes) == labels[:, None], 1 - doubt, doubt / (classes - 1))
        threshold = 0.0 if positive is None else _youden(logits[:, 0], labels == positive)

        def likelihood(at: int) -> float:
            return (targets * cls(_SCALES[at], positive, threshold)._log_probabilities(logits)).sum()

        # It is concave in the scale, so its peak is where it first stops rising.
        peak = bisect_left(range(len(_SCALES) - 1), True, key=lambda at: bool(likelihood(at + 1) <= likelihood(at)))
        return cls(float(_SCALES[peak]), positive, threshold)

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return np.exp(self._log_probabilities(logits))

    def _log_probabilities(self, logits: np.ndarray) -> np.ndarray:
        if self.positive is not None:
            logits = (logits - self.threshold) * (np.arange(2) == self.positive)
        scaled = self.scale * logits
        return scaled - np.logaddexp.reduce(scaled, axis=1, keepdims=True)


def _youden(scores: np.ndarray, is_positive: np.ndarray) -> float:
    values = np.unique(scores)
    if len(values) < 2 or is_positive.all() or not is_positive.any():
        return 0.0
    cuts = (values[1:] + values[:-1]) / 2
    missed, cleared = (
        np.searchsorted(np.sort(scores[side]), cuts) / side.sum() for side in (is_positive, ~is_positive)
    )
    return float(cuts[np.argmax(cleared - missed)])
