"""Outer folds: which slides train, validate and test, as boolean masks over the cohort's slides."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from cdnet.cohort.splits import Case, Scheme, validation_folds
from cdnet.config.evaluation import MilSettings


class OuterFold(NamedTuple):
    """One test set, and the slides that its classifiers learn from. A single held-out test set is one outer fold."""

    test: np.ndarray
    development: np.ndarray
    """The training and validation slides."""
    validations: list[np.ndarray]
    """The validation folds within `development`. Each has its own classifiers, which train on the rest."""


def outer_folds(cases: Sequence[Case], scheme: Scheme, settings: MilSettings) -> list[OuterFold]:
    splits = np.array([case.side for case in cases])
    return [outer_fold(cases, splits == name, splits != name, scheme.by, settings) for name in scheme.tested]


def outer_fold(
    cases: Sequence[Case], test: np.ndarray, development: np.ndarray, by: str, settings: MilSettings
) -> OuterFold:
    validations = []
    for slide_ids in validation_folds(list(compress(cases, development)), by, settings.folds, settings.seed):
        validations.append(np.array([case.slide_id in slide_ids for case in cases]))
    return OuterFold(test, development, validations)


def in_any_test(folds: Sequence[OuterFold]) -> np.ndarray:
    return np.any([fold.test for fold in folds], 0)


def in_any_development(folds: Sequence[OuterFold]) -> np.ndarray:
    return np.any([fold.development for fold in folds], 0)
