"""Ordinal targets, such as grades. The network gives one score, and a proportional-odds model cuts it into grades."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

import numpy as np
import pyarrow as pa

from cdnet.cohort.splits import Case, classes_of
from cdnet.cohort.text import normalize_label
from cdnet.config.evaluation import MilSettings
from cdnet.config.task import TaskSettings
from cdnet.errors import Refusal
from cdnet.statistics.ordinal import OrdinalSample
from cdnet.tasks.base import Row
from cdnet.tasks.classes import TaskWithClasses, smoothed_targets
from cdnet.tasks.predictions import SCALES, Calibration, Predictions
from cdnet.tasks.regression import squared_error, standardised
from cdnet.wording import examples

if TYPE_CHECKING:
    from torch import Tensor

_ROMAN = {numeral: number for number, numeral in enumerate(("i", "ii", "iii", "iv", "v", "vi"), 1)}
_NUMBERED = re.compile(r"(?P<prefix>[^\W\d]*) ?(?P<number>-?\d+(?:\.\d+)?)\+?")
_ROMAN_NUMBERED = re.compile(rf"(?:(?P<prefix>\w+) )?(?P<number>{'|'.join(_ROMAN)})")


class Ordinal(TaskWithClasses):
    HEADLINE = ("kappa", "accuracy")
    CHANCE = 0.0

    @classmethod
    def of(cls, cases: Sequence[Case], settings: TaskSettings, mil: MilSettings) -> Self:
        return cls(in_order(classes_of(cases), settings.order), settings, mil)

    def targets(self, truth: np.ndarray, known: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return standardised(truth, known), np.ones(len(truth))

    def loss(self, logits: Tensor, targets: Tensor, weights: Tensor, sigmoid: bool = False) -> Tensor:
        return squared_error(logits, targets, weights)

    def calibrate(self, logits: np.ndarray, truth: np.ndarray, training: np.ndarray) -> Calibration:
        from scipy.optimize import minimize

        grades = len(self.classes)
        targets = smoothed_targets(truth, grades)

        def calibration(parameters: np.ndarray) -> Calibration:
            """The parameters are the scale, the first border, and the gaps between the borders."""
            borders = tuple(parameters[1:].cumsum().tolist())
            return Calibration(float(parameters[0]), offsets=borders, cutoffs=self.prevalence(training))

        def cross_entropy(parameters: np.ndarray) -> float:
            return -(targets * np.log(self.probabilities(calibration(parameters), logits) + 1e-12)).mean()

        start = [1, 1 - grades / 2, *[1] * (grades - 2)]
        bounds = [(SCALES[0], SCALES[-1]), (None, None), *[(1e-3, None)] * (grades - 2)]
        return calibration(minimize(cross_entropy, start, bounds=bounds).x)

    def probabilities(self, calibration: Calibration, logits: np.ndarray) -> np.ndarray:
        from scipy.special import expit

        at_most = expit(calibration.offsets - calibration.scale * logits)
        return np.diff(at_most, axis=1, prepend=0, append=1)

    def decide(self, predictions: Predictions) -> np.ndarray:
        """Returns the median grade, which has the lowest expected distance from the true one."""
        cumulative = (predictions.values / predictions.cutoffs).cumsum(1)
        return (cumulative < cumulative[:, -1:] / 2).sum(1)

    def sample(self, table: pa.Table) -> OrdinalSample:
        return OrdinalSample(*self.arrays(table))

    def errors(self, rows: Sequence[Row]) -> list[float]:
        """Ranks by how many grades the prediction is off, and then by the probability of the true grade."""
        truth, predicted = (self.truth([row[column] for row in rows]) for column in ("label", "predicted"))
        return (np.abs(truth - predicted) - [row[f"p_{row['label']}"] for row in rows]).tolist()


def in_order(grades: Sequence[str], order: Sequence[str]) -> list[str]:
    """Sorts the grades by `order`, or else by their numbers. It does not guess the order of words."""
    if order:
        ranks = {normalize_label(name): rank for rank, name in enumerate(order)}
        if unlisted := [name for name in grades if normalize_label(name) not in ranks]:
            raise Refusal(f"task.order does not list {examples(unlisted)}. List every grade, lowest first.")
        return sorted(grades, key=lambda name: ranks[normalize_label(name)])
    for pattern in (_NUMBERED, _ROMAN_NUMBERED):
        matches = {name: found for name in grades if (found := pattern.fullmatch(normalize_label(name)))}
        numbers = {name: _ROMAN.get(found["number"]) or float(found["number"]) for name, found in matches.items()}
        if len(set(numbers.values())) == len(grades) and len({found["prefix"] for found in matches.values()}) == 1:
            return sorted(grades, key=numbers.__getitem__)
    raise Refusal(
        f"The order of the grades is not clear from their names: {examples(grades, 20)}. "
        "List them from the lowest, as in --set 'task.order=[low, intermediate, high]'."
    )
