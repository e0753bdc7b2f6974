"""Measures how much of a score may come from recognising the hospital, by its stain, scanner or patients."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np

from cdnet.cohort.hospitals import ADD_THE_TABLE
from cdnet.cohort.splits import Case
from cdnet.cohort.stratify import stratify
from cdnet.cohort.text import normalize_name
from cdnet.errors import Refusal
from cdnet.mil.folds import OuterFold, in_any_development, in_any_test, outer_fold
from cdnet.tasks.base import Task
from cdnet.tasks.predictions import Predictions
from cdnet.wording import count, examples

_MIN_MEMBERS = 2
_SITE_ALONE_FOLDS = 5


class SitePlan(NamedTuple):
    """How to get a score with sites held out."""

    folds: list[OuterFold]
    """The outer folds to train in addition to the project's own."""
    note: str
    """For the report: how the score was obtained, or why there is none."""
    already_held_out: bool = False
    """Whether the project's own split already holds out every test site."""


def hold_out_sites(cases: Sequence[Case], folds: Sequence[OuterFold], task: Task) -> SitePlan:
    """Plans outer folds that score the test slides of `folds` again, with classifiers that never saw their site.

    These classifiers learn only from slides that those of `folds` learn from, and there are about as many of them.
    """
    sites = _sites(cases)
    is_code = np.array([case.has_site_code for case in cases])
    sites[is_code] = ""  # The code's hospital is unknown, and may be in the training set under another code.
    known = sites != ""
    n_sites = len(set(sites[known]))
    tested = known & in_any_test(folds)
    if is_code.any() and n_sites < 2:
        return SitePlan([], f"The sites are TCGA site codes, and one hospital may have several codes. {ADD_THE_TABLE}")
    if n_sites == 0:
        return SitePlan([], "The label sheet names no sites. Add a site column to estimate performance at a new site.")
    if n_sites == 1:
        return SitePlan([], "Only one site is named, so performance at a new site could not be estimated.")
    if not tested.any():
        return SitePlan([], "No test slide has a site, so performance at a new site could not be estimated.")
    if known.all() and not _shares_sites(sites, folds):
        return SitePlan([], "Every test slide comes from a site that its classifiers were not trained on.", True)
    if not task.mil.site_folds:
        return SitePlan([], "Performance at a new site was not estimated, because mil.site_folds=0.")

    development = known & in_any_development(folds)
    members = sum(len(fold.validations) for fold in folds)
    most_groups = min(max(task.mil.site_folds, 2), n_sites)
    for n_groups in range(most_groups, 1, -1):
        groups = _grouped_folds(task.stratified(cases), sites, n_groups, task.mil.seed)
        site_folds = _site_folds(cases, groups, tested, development, task)
        if not site_folds:
            continue
        per_fold = max(_MIN_MEMBERS, math.ceil(members / len(site_folds)))
        note = (
            f"To estimate performance at a new site, the sites were divided into {n_groups} groups. Each test slide "
            "was scored again by classifiers trained without any slide from its group of sites. These extra "
            "classifiers learnt from fewer sites, and are not part of the saved model."
        )
        if not known.all():
            note += f" This leaves out {count((~known).sum(), 'slide')} with no site, or with only a TCGA site code."
        return SitePlan([fold._replace(validations=fold.validations[:per_fold]) for fold in site_folds], note)

    labels = np.array([case.label for case in cases])
    confined = [label for label in np.unique(labels) if len(set(sites[development & (labels == label)])) < 2]
    if confined and task.classes:
        cause = (
            f"the training slides of class {examples(confined)} come from one site, "
            "so the effects of site and class cannot be separated"
        )
    else:
        kind = "class" if task.classes else "outcome"
        cause = f"the remaining sites would have too few patients of some {kind} for training and validation"
    return SitePlan([], f"Sites cannot be held out: {cause}.")


def site_alone(cases: Sequence[Case], folds: Sequence[OuterFold], task: Task) -> Predictions:
    """Predicts each test slide from the outcomes of its site's training patients, such as their class frequencies.

    A slide with no site gets no prediction, and neither does any slide if there are fewer than two sites.
    """
    sites = _sites(cases)
    known = sites != ""
    patients = _patients(cases)
    truth = task.truth([case.label for case in cases])
    predictions = Predictions.of(task.ideal_values(truth, np.ones(len(cases), bool))).blank(len(cases))
    if len(set(sites[known])) < 2:
        return predictions
    if _shares_sites(sites, folds):
        splits = [(fold.test, fold.development) for fold in folds]
    else:
        # A split that keeps sites apart would hide what they reveal, so folds of patients are used instead.
        groups = _grouped_folds(task.stratified(cases), patients, _SITE_ALONE_FOLDS, task.mil.seed)
        splits = [(group & in_any_test(folds), ~group) for group in groups]
    _, site_index = np.unique(sites, return_inverse=True)
    for test, training in splits:
        # A patient's slides with the same site and label count once.
        distinct = {(patients[row], sites[row], cases[row].label): row for row in np.flatnonzero(training).tolist()}
        rows = list(distinct.values())
        values = task.ideal_values(truth, training)[rows]
        # Each site gets one pseudo-patient with the cohort's mean, in case it has no training patients.
        totals = np.tile(values.mean(0), (site_index.max() + 1, 1))
        np.add.at(totals, site_index[rows], values)
        means = totals / (np.bincount(site_index[rows], minlength=len(totals)) + 1)[:, None]
        predictions[test & known] = Predictions.of(means[site_index[test & known]])
    return predictions


def _sites(cases: Sequence[Case]) -> np.ndarray:
    """Returns each slide's site, or an empty string where it is unknown."""
    return np.array([normalize_name(case.site or "") for case in cases])


def _patients(cases: Sequence[Case]) -> np.ndarray:
    return np.array([normalize_name(case.patient) for case in cases])


def _shares_sites(sites: np.ndarray, folds: Sequence[OuterFold]) -> bool:
    """Returns whether any fold tests on a site that it also learns from."""
    return any(set(sites[fold.test]) & set(sites[fold.development]) - {""} for fold in folds)


def _grouped_folds(cases: Sequence[Case], groups: np.ndarray, n_folds: int, seed: int) -> list[np.ndarray]:
    """Returns a mask for each fold, stratified by class. Slides with the same name in `groups` stay together."""
    patients: dict[str, Counter[str]] = defaultdict(Counter)
    distinct = {(group, case.patient, case.label) for group, case in zip(groups.tolist(), cases, strict=True) if group}
    for group, _, label in distinct:
        patients[group][label] += 1
    shares = {str(number): 1 / n_folds for number in range(n_folds)}
    assignment = stratify(patients, shares, {}, seed)
    fold_of = np.array([assignment.get(group, "") for group in groups])
    return [fold_of == name for name in shares]


def _site_folds(
    cases: Sequence[Case],
    groups: Sequence[np.ndarray],
    tested: np.ndarray,
    development: np.ndarray,
    task: Task,
) -> list[OuterFold]:
    """Returns an outer fold for each group of sites that has test slides, or none if any of them cannot be trained."""
    # The sheet's own validation slides are not used as such, since all of them may be from the held-out sites.
    cases = [replace(case, validates=False) for case in cases]
    patients = _patients(cases)
    folds = []
    for group in groups:
        if not (group & tested).any():
            continue
        others = development & ~np.isin(patients, patients[group])  # A patient may have slides from two sites.
        if not {case.label for case in compress(cases, others)}.issuperset(task.classes) or not others.any():
            return []
        try:
            folds.append(outer_fold(cases, group & tested, others, "site", task))
        except Refusal:  # There are too few patients to validate on.
            return []
    return folds
