"""Classification: each slide has one of several classes, which have no order."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np
import pyarrow as pa

from cdnet.cohort.classes import lesion_free, positive_by_name
from cdnet.cohort.splits import Case, classes_of
from cdnet.cohort.text import normalize_name
from cdnet.config.evaluation import MilSettings
from cdnet.config.task import TaskSettings
from cdnet.errors import Refusal
from cdnet.statistics.classification import ClassificationSample
from cdnet.tasks.classes import TaskWithClasses, smoothed_targets
from cdnet.tasks.predictions import SCALES, Calibration, Predictions
from cdnet.tasks.thresholds import cutoff_for_recall, youden
from cdnet.wording import examples

if TYPE_CHECKING:
    from torch import Tensor


class Classification(TaskWithClasses):
    HEADLINE = ("auc", "accuracy")
    CHANCE = 0.5

    @classmethod
    def of(cls, cases: Sequence[Case], settings: TaskSettings, mil: MilSettings) -> Self:
        task = cls(classes_of(cases), settings, mil)
        if task.positive is not None:
            return task
        needing_a_positive = {
            "mil.outputs=one": mil.outputs == "one",
            "task.sensitivity": settings.sensitivity,
            "task.specificity": settings.specificity,
        }
        for name, is_set in needing_a_positive.items():
            if is_set:
                alternative = "set mil.outputs=per_class" if name == "mil.outputs=one" else "leave that setting out"
                raise Refusal(
                    f"{name} needs exactly two classes, one of them positive, and the sheet has "
                    f"{examples(task.classes)}. Name the positive class with mil.positive_class, or {alternative}."
                )
        if mil.positive_class:
            raise Refusal(
                f"mil.positive_class is {mil.positive_class}, but the sheet has {' and '.join(task.classes)}. "
                "The setting needs exactly two classes, and must name one of them."
            )
        return task

    @cached_property
    def positive(self) -> int | None:
        """The class whose sensitivity is reported: the positive one of two, if the settings or the names show it."""
        if not self.mil.positive_class:
            return positive_by_name(self.classes)
        names = [normalize_name(name) for name in self.classes]
        wanted = normalize_name(self.mil.positive_class)
        return names.index(wanted) if len(names) == 2 and wanted in names else None

    @property
    def positive_class(self) -> str | None:
        return None if self.positive is None else self.classes[self.positive]

    @cached_property
    def clear(self) -> int | None:
        """The class of a slide with no lesion in a detection task, and None in any other task."""
        if self.outputs == 1 and self.positive is not None:
            return 1 - self.positive
        return lesion_free(self.classes)

    @property
    def is_detection(self) -> bool:
        return self.clear is not None

    @property
    def outputs(self) -> int:
        return 1 if self.mil.outputs == "one" else len(self.classes)

    @property
    def keeps_best_epoch(self) -> bool:
        """Light attention's loss rises from overconfidence, which calibration removes, while its AUC still improves."""
        if self.mil.keep_best_epoch is None:
            return self.mil.classifier not in ("auto", "light_attention")
        return self.mil.keep_best_epoch

    def targets(self, truth: np.ndarray, known: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        outputs = self.positive if self.outputs == 1 else np.arange(self.outputs)
        weights = np.ones(len(truth))
        if prevalence := self.prevalence(truth[known]):
            weights = 1 / (len(prevalence) * np.array(prevalence)[truth])
        return truth[:, None] == outputs, weights

    def loss(self, logits: Tensor, targets: Tensor, weights: Tensor, sigmoid: bool = False) -> Tensor:
        from torch.nn.functional import softplus

        if sigmoid or self.outputs == 1:
            return (softplus(logits) - logits * targets).mean(1) @ weights
        return -(logits.log_softmax(1) * targets).sum(1) @ weights

    def calibrate(self, logits: np.ndarray, truth: np.ndarray, training: np.ndarray) -> Calibration:
        if self.outputs == 1:
            start = Calibration(positive=self.positive, threshold=youden(logits[:, 0], truth == self.positive))
        else:
            # Balanced training gives logits for equally common classes. The offsets restore the real prevalence,
            # and the cutoffs take it out again for the decision.
            prevalence = self.prevalence(training)
            start = Calibration(offsets=tuple(np.log(prevalence).tolist()), cutoffs=prevalence)
        targets = smoothed_targets(truth, len(self.classes))

        def likelihood(index: int) -> float:
            return (targets * _log_probabilities(replace(start, scale=SCALES[index]), logits)).sum()

        # The log-likelihood is concave in the scale, so its peak is where it first stops rising.
        peak = bisect_left(range(len(SCALES) - 1), True, key=lambda i: bool(likelihood(i + 1) <= likelihood(i)))
        return self._with_stated_recall(replace(start, scale=float(SCALES[peak])), logits, truth)

    def _with_stated_recall(self, calibration: Calibration, logits: np.ndarray, truth: np.ndarray) -> Calibration:
        """Sets the cutoffs for `task.sensitivity` or `task.specificity`. Each is the recall of one of the classes."""
        recall = self.settings.sensitivity or self.settings.specificity
        if not recall:
            return calibration
        assert self.positive is not None
        wanted = self.positive if self.settings.sensitivity else 1 - self.positive
        own = self.probabilities(calibration, logits)[truth == wanted, wanted]
        if not len(own):
            raise Refusal(f"No validation slide is of class {self.classes[wanted]}, so no threshold can be fixed.")
        cutoff = cutoff_for_recall(own, recall)
        return replace(calibration, cutoffs=(cutoff, 1 - cutoff) if wanted == 0 else (1 - cutoff, cutoff))

    def probabilities(self, calibration: Calibration, logits: np.ndarray) -> np.ndarray:
        return np.exp(_log_probabilities(calibration, logits))

    def decide(self, predictions: Predictions) -> np.ndarray:
        return (predictions.values / predictions.cutoffs).argmax(1)

    def sample(self, table: pa.Table) -> ClassificationSample:
        return ClassificationSample(*self.arrays(table), self.positive)

    @property
    def patient_rule(self) -> str:
        return super().patient_rule if self.clear is None else "their most suspicious slide"

    def for_patient(self, slides: Predictions) -> Predictions:
        """In detection a lesion may be on one slide only, so the most suspicious slide counts."""
        if self.clear is None:
            return super().for_patient(slides)
        return slides[np.lexsort((slides.values[:, self.clear], self.decide(slides) == self.clear))[:1]]

    def patient_label(self, labels: Collection[str | None]) -> str | None:
        """A slide with a lesion overrides those without."""
        distinct = set(labels)
        if self.clear is not None and len(distinct) > 1:
            distinct.discard(self.classes[self.clear])
        return super().patient_label(distinct)


def _log_probabilities(calibration: Calibration, logits: np.ndarray) -> np.ndarray:
    if calibration.positive is not None:
        logits = (logits - calibration.threshold) * (np.arange(2) == calibration.positive)
    scaled = calibration.scale * logits + (calibration.offsets or 0)
    return scaled - np.logaddexp.reduce(scaled, axis=1, keepdims=True)
