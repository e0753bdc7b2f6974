"""The base class of the views."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from cdnet.report.tile_map import PatchScores
from cdnet.statistics.estimate import TITLES
from cdnet.tasks.base import Row, Task
from cdnet.tasks.predictions import Calibration


@dataclass(frozen=True)
class View(ABC):
    """The wording and the chart data for one model. All text is plain: whoever shows it must escape it."""

    WORST_FIRST: ClassVar[str]
    """Says how `Task.errors` orders the slides."""
    WHY_UNDEFINED: ClassVar[str]
    """Says why the main metric may be undefined."""

    task: Task
    calibration: Calibration
    target: str

    @property
    @abstractmethod
    def title(self) -> str: ...

    @property
    @abstractmethod
    def purpose(self) -> str:
        """The end of the sentence "This model ..."."""

    @property
    @abstractmethod
    def calibration_method(self) -> str: ...

    @property
    @abstractmethod
    def decision_rule(self) -> str:
        """Says what the column `predicted` holds, and how any threshold was chosen."""

    @property
    def patient_rule(self) -> str:
        if self.task.mil.bag == "patient":
            return "A patient's slides form one bag (mil.bag=patient), so each slide has its patient's prediction."
        return f"A patient is scored by {self.task.patient_rule}."

    @property
    def metric_titles(self) -> dict[str, str]:
        """The metrics to list, in order."""
        return {name: TITLES[name] for name in self.task.HEADLINE}

    def label(self, row: Row) -> str:
        return row["label"]

    def caption(self, row: Row) -> str:
        """Returns the prediction, for a picture that has no other heading."""
        return self.task.describe(row)

    def is_wrong(self, row: Row) -> bool:
        """Only a class can be simply right or wrong."""
        return bool(self.task.classes) and row["label"] != row["predicted"]

    @abstractmethod
    def patch_scores(self, logits: np.ndarray, predicted: str | float) -> PatchScores:
        """`logits` are those of a slide's patches, (N, C). `predicted` is the slide's cell in the predictions table."""

    @property
    def output_names(self) -> list[str | None]:
        """The class that each of the network's outputs stands for, if any."""
        return [None]
