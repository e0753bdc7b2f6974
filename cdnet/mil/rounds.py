"""Who trains, who validates and who is tested, as masks over the cohort's slides."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from cdnet.cohort.splits import Case, Scheme, validation_folds
from cdnet.config.evaluation import MilSettings


class Round(NamedTuple):
    """One set of test slides, and the slides from which their classifiers learn."""

    tests: np.ndarray
    learns: np.ndarray
    validations: list[np.ndarray]
    """Parts of `learns`. Each has its own classifiers, which train on the rest."""


def rounds_of(cases: Sequence[Case], scheme: Scheme, settings: MilSettings) -> list[Round]:
    sides = np.array([case.side for case in cases])
    return [new_round(cases, sides == side, sides != side, scheme.by, settings) for side in scheme.tested]


def new_round(cases: Sequence[Case], tests: np.ndarray, learns: np.ndarray, by: str, settings: MilSettings) -> Round:
    folds = validation_folds(list(compress(cases, learns)), by, settings.folds, settings.seed)
    return Round(tests, learns, [np.array([case.slide_id in held for case in cases]) for held in folds])


def tested_by_any(rounds: Sequence[Round]) -> np.ndarray:
    return np.logical_or.reduce([each.tests for each in rounds])


def learnt_by_any(rounds: Sequence[Round]) -> np.ndarray:
    return np.logical_or.reduce([each.learns for each in rounds])
