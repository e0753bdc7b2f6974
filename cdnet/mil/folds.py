"""Outer folds: which slides train, validate and test, as boolean masks over the cohort's slides."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from cdnet.cohort.splits import Case, Scheme, validation_folds
from cdnet.tasks.base import Task


class OuterFold(NamedTuple):
    """One test set, and the slides that its members learn from. A single held-out test set is one outer fold."""

    test: np.ndarray
    development: np.ndarray
    """The training and validation slides."""
    validations: list[np.ndarray]
    """The validation folds within `development`. Each has its own members, which train on the rest."""


def outer_folds(cases: Sequence[Case], scheme: Scheme, task: Task) -> list[OuterFold]:
    splits = np.array([case.side for case in cases])
    return [
        outer_fold(cases, splits == name, _fraction_of(cases, splits != name, task), scheme.by, task)
        for name in scheme.tested
    ]


def outer_fold(cases: Sequence[Case], test: np.ndarray, development: np.ndarray, by: str, task: Task) -> OuterFold:
    validations = []
    stratified = task.stratified(list(compress(cases, development)))
    for slide_ids in validation_folds(stratified, by, task.mil.folds, task.mil.seed):
        validations.append(np.array([case.slide_id in slide_ids for case in cases]))
    return OuterFold(test, development, validations)


def in_any_test(folds: Sequence[OuterFold]) -> np.ndarray:
    return np.any([fold.test for fold in folds], 0)


def in_any_development(folds: Sequence[OuterFold]) -> np.ndarray:
    return np.any([fold.development for fold in folds], 0)


def _fraction_of(cases: Sequence[Case], development: np.ndarray, task: Task) -> np.ndarray:
    """Keeps `mil.train_fraction` of each stratum's patients, and at least two. A larger fraction only adds patients.

    The slides that the sheet gives for validation are all kept.
    """
    if task.mil.train_fraction == 1:
        return development
    strata = defaultdict(set)
    for case in task.stratified(list(compress(cases, development))):
        if not case.validates:
            strata[case.label].add(case.patient)
    kept = set()
    for patients in strata.values():
        shuffled = sorted(patients, key=lambda name: hashlib.sha256(f"{task.mil.seed}:{name}".encode()).digest())
        kept.update(shuffled[: max(2, math.ceil(task.mil.train_fraction * len(patients)))])
    return development & np.array([case.validates or case.patient in kept for case in cases])
