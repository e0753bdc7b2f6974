"""What classification and ordinal tasks share: each has classes, and predicts a probability for each."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from cdnet.cohort.splits import Case, Scheme, check_split
from cdnet.cohort.text import normalize_name
from cdnet.errors import Refusal
from cdnet.tasks.base import Row, Task
from cdnet.tasks.predictions import Calibration, Predictions
from cdnet.wording import examples, format_probability

_MAX_BALANCED_RATIO = 2


class TaskWithClasses(Task):
    @classmethod
    def strata(cls, labels: Sequence[str]) -> list[str]:
        return list(labels)

    @classmethod
    def stratified(cls, cases: Sequence[Case]) -> list[Case]:
        return list(cases)

    @classmethod
    def check_split(
        cls, cases: Sequence[Case], scheme: Scheme, is_drawn: bool = False, inherited: bool = False
    ) -> None:
        check_split(cases, scheme, is_drawn, inherited)

    def spell(self, case: Case) -> Case:
        for name in self.classes:
            if normalize_name(name) == normalize_name(case.label):
                return replace(case, label=name)
        raise Refusal(
            f"Slide {case.slide_id} has the label {case.label}; the model knows {examples(self.classes, 20)}. "
            "Correct the label, rename it with cohort.merge_labels, or leave it empty."
        )

    @classmethod
    def contradicts(cls, known: str, label: str) -> bool:
        return normalize_name(known) != normalize_name(label)

    def truth(self, labels: Sequence[str]) -> np.ndarray:
        return np.array([self.classes.index(label) for label in labels], int)

    def prevalence(self, truth: np.ndarray) -> tuple[float, ...]:
        """Returns each class's share if the classes are to be balanced, and nothing if they are even enough."""
        counts = np.bincount(truth, minlength=len(self.classes)).clip(1)
        if not self.mil.balance_classes or counts.max() <= _MAX_BALANCED_RATIO * counts.min():
            return ()
        return tuple((counts / counts.sum()).tolist())

    def ideal_values(self, truth: np.ndarray, known: np.ndarray) -> np.ndarray:
        return np.eye(len(self.classes))[truth]

    def predict(self, calibration: Calibration, logits: np.ndarray) -> Predictions:
        return Predictions.of(self.probabilities(calibration, logits), calibration.cutoffs)

    @abstractmethod
    def decide(self, predictions: Predictions) -> np.ndarray:
        """Returns the index of each bag's predicted class."""

    def columns(self, labels: Sequence[str | None], predictions: Predictions) -> dict[str, pa.Array]:
        return {
            "label": pa.array(labels, pa.string()),
            "predicted": pa.array([self.classes[index] for index in self.decide(predictions)], pa.string()),
            **{f"p_{name}": pa.array(column) for name, column in zip(self.classes, predictions.values.T, strict=True)},
        }

    def arrays(self, table: pa.Table) -> tuple[np.ndarray, np.ndarray, list[str], np.ndarray]:
        """Returns the rows' true classes, probabilities, patients and predicted classes."""
        probabilities = np.column_stack([table[f"p_{name}"].to_numpy() for name in self.classes])
        truth, predicted = (self.truth(table[column].to_pylist()) for column in ("label", "predicted"))
        return truth, probabilities, table["patient_id"].to_pylist(), predicted

    def describe(self, row: Row) -> str:
        name = row["predicted"]
        return f"{name} ({format_probability(row[f'p_{name}'])})"

    def errors(self, rows: Sequence[Row]) -> list[float]:
        """Ranks errors first, most confident first, and then the correct predictions, least confident first."""
        return [(row["label"] != row["predicted"]) - row[f"p_{row['label']}"] for row in rows]

    @property
    def patient_rule(self) -> str:
        return "averaging the probabilities of their slides"


def smoothed_targets(truth: np.ndarray, classes: int) -> np.ndarray:
    """Returns (B, C), smoothed as in Platt scaling: a few well-separated slides must not make the model certain."""
    smoothing = (1 / (np.bincount(truth)[truth] + 2))[:, None]
    return np.where(np.arange(classes) == truth[:, None], 1 - smoothing, smoothing / (classes - 1))
