"""The base class of the tasks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from cdnet.cohort.splits import Case, Scheme, validation_folds
from cdnet.cohort.text import normalize_name
from cdnet.config.evaluation import MilSettings
from cdnet.config.task import TaskSettings
from cdnet.errors import Refusal
from cdnet.tasks.predictions import Calibration, Predictions
from cdnet.wording import count

if TYPE_CHECKING:
    from torch import Tensor

    from cdnet.statistics.sample import Sample

_MIN_TRAINING_PATIENTS = 4

Row = Mapping[str, Any]
"""A row of a table of predictions, for a slide or a patient."""


@dataclass(frozen=True)
class Task(ABC):
    HEADLINE: ClassVar[tuple[str, ...]]
    """The metrics on which methods are compared. The first is the main one, which also decides promotion."""
    CHANCE: ClassVar[float]
    """The main metric of a model that knows nothing."""
    COMPARES_BAGS: ClassVar[bool] = False
    """Whether the loss compares bags with each other, so that a step needs several."""

    classes: Sequence[str] = ()
    """The classes, or the grades from the lowest. Regression and survival have none."""
    settings: TaskSettings = field(default_factory=TaskSettings)
    mil: MilSettings = field(default_factory=MilSettings)

    @classmethod
    def of(cls, cases: Sequence[Case], settings: TaskSettings, mil: MilSettings) -> Self:
        cls.strata([case.label for case in cases])  # This refuses labels that are all the same.
        return cls((), settings, mil)

    @property
    def metric(self) -> str:
        return self.HEADLINE[0]

    @property
    def positive_class(self) -> str | None:
        return None

    @property
    def is_detection(self) -> bool:
        """Whether a few patches, on any one of a patient's slides, may decide the label."""
        return False

    # Labels and splits.

    @classmethod
    @abstractmethod
    def strata(cls, labels: Sequence[str]) -> list[str]:
        """Returns a group for each label. Every split gets its share of each group."""

    @classmethod
    def stratified(cls, cases: Sequence[Case]) -> list[Case]:
        """Returns the cases with their strata in place of their labels, for the functions of `cdnet.cohort.splits`."""
        strata = cls.strata([case.label for case in cases])
        return [replace(case, label=stratum) for case, stratum in zip(cases, strata, strict=True)]

    @classmethod
    def check_split(
        cls, cases: Sequence[Case], scheme: Scheme, is_drawn: bool = False, inherited: bool = False
    ) -> None:
        """Refuses a split with too few patients. `is_drawn` says that cdnet has just assigned them."""
        for split in scheme.tested:
            # Only the training labels set the strata, since a test set may have any outcomes.
            training = [case for case in cases if case.side != split]
            if len({case.patient for case in training}) < _MIN_TRAINING_PATIENTS or len(training) == len(cases):
                raise Refusal(
                    f"There are too few patients to split {scheme}: {count(len(training), 'slide')} for training and "
                    f"{len(cases) - len(training):,} for testing. Add patients."
                )
            for name, validates in (("training", False), ("validation", True)):
                labels = [case.label for case in training if case.validates == validates]
                try:
                    if labels:
                        cls.strata(labels)
                except Refusal as refusal:
                    raise Refusal(f"The {name} set is too small when the cohort is split {scheme}. {refusal}") from None
            validation_folds(cls.stratified(training), scheme.by, max_folds=2, seed=0)

    def asks_the_same(self, other: Task) -> bool:
        """Whether the two tasks' predictions can be compared. Their classes may differ in spelling."""
        names = [[normalize_name(name) for name in task.classes] for task in (self, other)]
        ours, theirs = names if self.settings.kind == "ordinal" else map(sorted, names)
        return type(self) is type(other) and ours == theirs

    def spell(self, case: Case) -> Case:
        """Returns the case with its label as this task writes it, and refuses a label that it does not know."""
        return case

    @classmethod
    def contradicts(cls, known: str, label: str) -> bool:
        """Whether a slide's label conflicts with the one that it had in an earlier run."""
        return known != label

    # Training.

    @property
    def outputs(self) -> int:
        """The number of the network's outputs, C."""
        return 1

    @property
    def keeps_best_epoch(self) -> bool:
        return self.mil.keep_best_epoch is not False

    @abstractmethod
    def truth(self, labels: Sequence[str]) -> np.ndarray:
        """Returns the labels as numbers, with a row for each."""

    @abstractmethod
    def targets(self, truth: np.ndarray, known: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns what `loss` takes: targets, (B, T), and weights, (B,). Only the `known` rows may set their scale."""

    @abstractmethod
    def loss(self, logits: Tensor, targets: Tensor, weights: Tensor, sigmoid: bool = False) -> Tensor:
        """Returns the weighted sum of the bags' losses. A bag with a weight of 0 has no effect.

        `sigmoid` asks for a sigmoid on each class's output, in place of a softmax over them.
        """

    @abstractmethod
    def calibrate(self, logits: np.ndarray, truth: np.ndarray, training: np.ndarray) -> Calibration:
        """Fits the calibration to validation `logits` and their `truth`. `training` is that of all training bags."""

    @abstractmethod
    def ideal_values(self, truth: np.ndarray, known: np.ndarray) -> np.ndarray:
        """Returns the `Predictions.values` that each bag's own outcome suggests. A group's mean predicts the group.

        Only the `known` rows may set their scale.
        """

    # Predictions.

    @abstractmethod
    def predict(self, calibration: Calibration, logits: np.ndarray) -> Predictions: ...

    @abstractmethod
    def probabilities(self, calibration: Calibration, logits: np.ndarray) -> np.ndarray:
        """Returns each class's probability or, without classes, those of being below and above a typical patient."""

    @abstractmethod
    def columns(self, labels: Sequence[str | None], predictions: Predictions) -> dict[str, pa.Array]:
        """Returns a table's columns `label` and `predicted`, followed by those of this kind of task."""

    @abstractmethod
    def sample(self, table: pa.Table) -> Sample:
        """Returns what computes the metrics of labelled rows, which have `columns` and a `patient_id`."""

    @abstractmethod
    def describe(self, row: Row) -> str:
        """Returns a row's prediction in a few words."""

    @abstractmethod
    def errors(self, rows: Sequence[Row]) -> list[float]:
        """Returns a number for each labelled row that is higher for a worse prediction."""

    def worst_first(self, rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        errors = self.errors(rows)
        return [rows[index] for index in sorted(range(len(rows)), key=lambda index: -errors[index])]

    # From slides to patients.

    @property
    def patient_rule(self) -> str:
        """The end of the sentence "A patient is scored by ..."."""
        return "averaging the predictions for their slides"

    def for_patient(self, slides: Predictions) -> Predictions:
        """Returns the one prediction for a patient with these slides."""
        return Predictions(slides.values.mean(0, keepdims=True), slides.cutoffs[:1])

    def patient_label(self, labels: Collection[str | None]) -> str | None:
        """Returns the label of a patient whose slides have these labels, or None if they conflict."""
        return next(iter(labels)) if len(set(labels)) == 1 else None
