"""The evaluation protocol: train and calibrate without the test slides, then score the test slides once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

from cdnet import compute
from cdnet.cohort.splits import Case, Scheme, classes_of
from cdnet.config.evaluation import MilSettings
from cdnet.mil.bags import BagList, Subset
from cdnet.mil.calibration import Calibration, positive_class
from cdnet.mil.fitting import Fit, MemberSpec, fit, pooled
from cdnet.mil.folds import OuterFold, in_any_development, in_any_test, outer_folds
from cdnet.mil.sites import SitePlan, hold_out_sites, site_alone


@dataclass(frozen=True)
class ScoredEnsemble:
    """The trained classifiers of all outer folds, and their predictions for the cohort."""

    fit: Fit
    fold_of: np.ndarray
    """(K,): the outer fold that each classifier was trained for."""
    calibration: Calibration
    """The calibration of the whole ensemble, for use on new slides."""
    probabilities: np.ndarray
    """(B, C). A test slide is scored by classifiers and a calibration that never saw its patient.

    A training slide is scored by the classifiers that validated on it, or by all of them if none did.
    """
    attention_spread: np.ndarray


@dataclass(frozen=True)
class Evaluation:
    """The model, and each method's probabilities, (B, C). They are NaN for slides that the method does not test."""

    classes: list[str]
    labels: np.ndarray
    model: ScoredEnsemble
    in_distribution: np.ndarray
    """The main result: the model on the project's own test slides."""
    baseline: np.ndarray
    """Mean pooling on the same slides."""
    site_alone: np.ndarray
    site_plan: SitePlan
    site_held_out: np.ndarray
    site_held_out_baseline: np.ndarray
    means: np.ndarray
    """(B, F): each slide's mean features."""


def evaluate(
    bags: BagList, cases: Sequence[Case], scheme: Scheme, settings: MilSettings, progress: Callable[[int, int], None]
) -> Evaluation:
    """Trains and scores the model and its baselines. `progress` is called with the epochs done and their total."""
    classes = classes_of(cases)
    labels = np.array([classes.index(case.label) for case in cases])
    positive = positive_class(classes, settings)
    folds = outer_folds(cases, scheme, settings)
    site_plan = hold_out_sites(cases, folds, settings)
    means = pooled(bags)
    mean_pooling = settings.model_copy(update={"classifier": "mean_pooling"})
    epochs = count(1)
    total = settings.epochs * (2 if site_plan.folds else 1)

    def with_baseline(folds: Sequence[OuterFold]) -> tuple[ScoredEnsemble, np.ndarray, np.ndarray]:
        """Returns the trained model, its test probabilities, and those of mean pooling."""
        model = baseline = train_and_score(
            bags, labels, positive, folds, settings, lambda: progress(next(epochs), total)
        )
        if settings != mean_pooling:
            baseline = train_and_score(means, labels, positive, folds, mean_pooling)
        tested = in_any_test(folds)[:, None]
        return model, np.where(tested, model.probabilities, np.nan), np.where(tested, baseline.probabilities, np.nan)

    if settings == mean_pooling:  # The networks record their own device. As a mere baseline, this records none.
        compute.note("devices", "cpu")
    progress(0, total)
    model, in_distribution, baseline = with_baseline(folds)
    if site_plan.folds:
        _, held_out, held_out_baseline = with_baseline(site_plan.folds)
    elif site_plan.already_held_out:
        held_out, held_out_baseline = in_distribution, baseline
    else:
        held_out = held_out_baseline = np.full_like(baseline, np.nan)
    progress(total, total)
    return Evaluation(
        classes=classes,
        labels=labels,
        model=model,
        in_distribution=in_distribution,
        baseline=baseline,
        site_alone=site_alone(cases, labels, folds, settings.seed),
        site_plan=site_plan,
        site_held_out=held_out,
        site_held_out_baseline=held_out_baseline,
        means=means[:, 0],
    )


def train_and_score(
    bags: BagList,
    labels: np.ndarray,
    positive: int | None,
    folds: Sequence[OuterFold],
    settings: MilSettings,
    on_epoch: Callable[[], None] = lambda: None,
) -> ScoredEnsemble:
    """Trains the classifiers of all outer folds together, calibrates them, and scores every slide."""
    fold_of, trains, validates = _member_splits(folds, settings)
    seeds = np.random.SeedSequence(settings.seed).generate_state(len(fold_of)).tolist()
    # Slides that no classifier learns from are left out altogether, so that they cannot change the shuffling.
    used = np.flatnonzero(in_any_development(folds))
    members = list(map(MemberSpec, trains[:, used], validates[:, used], seeds))
    outputs = np.arange(labels.max() + 1) if positive is None else positive
    fitted = fit(Subset(bags, used), labels[used, None] == outputs, members, settings, on_epoch)

    validated = validates.any(0)
    validation_logits = np.zeros((*validates.shape, fitted.ensemble.network.outputs))  # (K, B, C)
    spreads = np.zeros(len(bags))
    for slide in np.flatnonzero(validated).tolist():
        score = fitted.ensemble.score(bags[slide], validates[:, slide])
        validation_logits[validates[:, slide], slide] = score.by_member
        spreads[slide] = score.attention_spread

    def mean_validation_logits(chosen: np.ndarray) -> np.ndarray:
        """Returns (B, C): each slide's mean logits from the chosen classifiers that validated on it."""
        return validation_logits[chosen].sum(0) / np.maximum(1, validates[chosen].sum(0))[:, None]

    def calibrate(chosen: np.ndarray) -> Calibration:
        slides = validates[chosen].any(0)
        return Calibration.fit(mean_validation_logits(chosen)[slides], labels[slides], positive)

    def predict(slides: np.ndarray, chosen: np.ndarray, calibration: Calibration) -> None:
        for slide in np.flatnonzero(slides).tolist():
            logits[slide], spreads[slide], *_ = fitted.ensemble.score(bags[slide], chosen)
        probabilities[slides] = calibration.probabilities(logits[slides])

    everyone = np.ones(len(members), bool)
    overall = calibrate(everyone)
    logits = mean_validation_logits(everyone)
    probabilities = overall.probabilities(logits)
    predict(~validated & ~in_any_test(folds), everyone, overall)
    for number, fold in enumerate(folds):
        predict(fold.test, fold_of == number, calibrate(fold_of == number))
    return ScoredEnsemble(fitted, fold_of, overall, probabilities, spreads)


def _member_splits(folds: Sequence[OuterFold], settings: MilSettings) -> tuple[np.ndarray, ...]:
    """Returns each classifier's outer fold, (K,), its training slides, (K, B), and its validation slides, (K, B)."""
    seeds = 1 if settings.classifier == "mean_pooling" else settings.seeds
    splits = []
    for number, fold in enumerate(folds):
        for validation in fold.validations:
            splits += [(number, fold.development & ~validation, validation)] * seeds
    return tuple(map(np.array, zip(*splits, strict=True)))
