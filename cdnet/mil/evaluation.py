"""The protocol: who trains, who validates, and the one look at the test slides."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from cdnet.cohort.splits import Case, Scheme, classes_of, validation_folds
from cdnet.config.evaluation import MilSettings
from cdnet.mil.bags import Bags
from cdnet.mil.calibration import Calibration, positive_class
from cdnet.mil.ensemble import Ensemble
from cdnet.mil.fitting import Fit, fit


@dataclass(frozen=True)
class Verdicts:
    """A row for each bag."""

    probabilities: np.ndarray
    predicted: np.ndarray
    attention_spread: np.ndarray


@dataclass(frozen=True)
class Evaluation:
    classes: list[str]
    fit: Fit
    calibration: Calibration
    """For the whole ensemble, on new slides."""
    verdicts: Verdicts
    """A test slide's comes from classifiers and a calibration that never saw its patient. A training
    slide's comes from the classifiers that validated on it, if any did."""


def evaluate(
    bags: Bags, cases: Sequence[Case], scheme: Scheme, settings: MilSettings, on_epoch: Callable[[int], None]
) -> Evaluation:
    classes = classes_of(cases)
    positive = positive_class(classes, settings)
    labels, sides = np.array([classes.index(case.label) for case in cases]), np.array([case.side for case in cases])

    tests, validations = [], []
    for side in scheme.tested:
        for held in validation_folds([c for c in cases if c.side != side], scheme.by, settings.folds, settings.seed):
            tests += [side] * settings.seeds
            validations += [[case.slide_id in held for case in cases]] * settings.seeds
    tested, validates = np.array(tests), np.array(validations)
    trains = (tested[:, None] != sides) & ~validates
    targets = labels[:, None] == (np.arange(len(classes)) if positive is None else positive)
    fitted = fit(bags, targets, trains, validates, settings, on_epoch)

    def calibrate(members: np.ndarray) -> Calibration:
        held = np.flatnonzero(validates[members].any(0))
        logits = [fitted.ensemble.score(bags[i], members & validates[:, i])[0] for i in held]
        return Calibration.fit(np.array(logits), labels[held], positive)

    by_side = {side: calibrate(tested == side) for side in scheme.tested}
    overall = calibrate(np.ones(len(tested), bool)) if scheme.outer_folds else by_side["test"]
    members = [tested == side if side in by_side else validates[:, i] for i, side in enumerate(sides)]
    calibrations = [by_side.get(side, overall) for side in sides]
    return Evaluation(classes, fitted, overall, judge(fitted.ensemble, bags, calibrations, members))


def judge(
    ensemble: Ensemble, bags: Bags, calibrations: Sequence[Calibration], members: Sequence[np.ndarray] = ()
) -> Verdicts:
    """Scores bag i by `members[i]`, or by all where none is named, under `calibrations[i]`."""
    rows = []
    for i, calibration in enumerate(calibrations):
        logits, spread = ensemble.score(bags[i], members[i] if members and members[i].any() else slice(None))
        rows.append((calibration.probabilities(logits[None])[0], calibration.predict(logits[None])[0], spread))
    return Verdicts(*map(np.array, zip(*rows, strict=True)))
