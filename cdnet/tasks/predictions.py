"""Predictions, and the calibration that makes them from a model's logits."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

SCALES = np.geomspace(0.05, 20, 241)
"""The values that `Calibration.scale` may take. They are positive, so calibration never reverses a ranking."""


@dataclass(frozen=True)
class Calibration:
    """What is fitted on the validation slides. It is stored with the model, and each task uses some of the fields."""

    scale: float = 1.0
    """Multiplies the logits. For classes, it is one over the temperature."""
    positive: int | None = None
    """With one output for two classes, the class that it stands for."""
    threshold: float = 0.0
    """Is subtracted from a single logit before it is scaled."""
    offsets: tuple[float, ...] = ()
    """Are applied after scaling: the log of each class's prevalence, the borders between grades, or a mean."""
    cutoffs: tuple[float, ...] = ()
    """Each class's probability is divided by its cutoff before a class is chosen. Without them, all are equal."""
    spread: float = 1.0
    """In regression, the root mean square error."""
    unit: float = 1.0
    """In regression, the standard deviation of the training labels."""


@dataclass(frozen=True)
class Predictions:
    values: np.ndarray
    """(B, V): each class's probability, the predicted number, or the risk. A bag with no prediction has NaN."""
    cutoffs: np.ndarray
    """(B, V): the `Calibration.cutoffs` that apply to each bag. They differ between outer folds."""

    @classmethod
    def of(cls, values: np.ndarray, cutoffs: tuple[float, ...] = ()) -> Self:
        return cls(values, np.ones_like(values) * (cutoffs or 1))

    def blank(self, bags: int) -> Self:
        """Returns predictions of the same kind for that many bags, all still to be filled in."""
        return self.of(np.full((bags, self.values.shape[1]), np.nan))

    @property
    def is_scored(self) -> np.ndarray:
        return ~np.isnan(self.values[:, 0])

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(self.values[rows], self.cutoffs[rows])

    def __setitem__(self, rows: Any, others: "Predictions") -> None:
        self.values[rows] = others.values
        self.cutoffs[rows] = others.cutoffs
