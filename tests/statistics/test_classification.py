"""The statistics of classes and grades, against scikit-learn and SciPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit
from scipy.stats import binomtest, bootstrap, mannwhitneyu
from sklearn import metrics
from sklearn.calibration import calibration_curve

from cdnet.statistics.classification import ClassificationSample, precision_recall_curve, roc_curve
from cdnet.statistics.estimate import TITLES, Estimate
from cdnet.statistics.ordinal import OrdinalSample

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def binary(labels, scores, patients=None, positive=1):
    patients = np.arange(len(labels)) if patients is None else patients
    return ClassificationSample(labels, expit(np.stack([-scores, scores], 1)), patients, scores > 0, positive)


def tied(seed, classes):
    """Labels, probabilities with many ties, patients, and predictions that are not the most probable classes."""
    rng, labels = np.random.default_rng(seed), np.arange(25) % classes
    weights = rng.integers(1, 4, (25, classes))
    return labels, weights / weights.sum(1, keepdims=True), np.arange(25) // 2, rng.permutation(labels)


@settings(max_examples=20)
@given(st.integers(0, 999), st.integers(2, 4), st.integers(0, 1))
def test_the_metrics_are_scikit_learns(seed, classes, positive):
    labels, p, patients, predicted = tied(seed, classes)
    sample = ClassificationSample(labels, p, patients, predicted, positive)
    by_class = [
        {
            "auc": metrics.roc_auc_score(labels == c, p[:, c]),
            "average_precision": metrics.average_precision_score(labels == c, p[:, c]),
            "sensitivity": metrics.recall_score(labels == c, predicted == c),
            "specificity": metrics.recall_score(labels != c, predicted != c),
            "ppv": metrics.precision_score(labels == c, predicted == c),
            "npv": metrics.precision_score(labels != c, predicted != c),
        }
        for c in ([positive] if classes == 2 else range(classes))
    ]
    expected = {name: np.mean([each[name] for each in by_class]) for name in by_class[0]} | {
        "accuracy": metrics.accuracy_score(labels, predicted),
        "balanced_accuracy": metrics.balanced_accuracy_score(labels, predicted),
    }
    found = sample.metrics()
    assert {name: found[name].value for name in expected} == pytest.approx(expected)
    assert all(0 <= each.low <= each.value <= each.high <= 1 for each in found.values())
    for name, each in sample.class_metrics(positive if classes == 2 else 0).items():
        assert each.value == pytest.approx(by_class[0][name])


def test_the_curves_are_scikit_learns():
    labels, p, _, _ = tied(0, 3)
    is_positive, scores = labels == 1, p[:, 1]
    expected = metrics.roc_curve(is_positive, scores, drop_intermediate=False)[:2]
    np.testing.assert_allclose(roc_curve(scores, is_positive), expected)
    precision, recall, _ = metrics.precision_recall_curve(is_positive, scores)
    np.testing.assert_allclose(precision_recall_curve(scores, is_positive), [recall[::-1], precision[::-1]])


def test_kappa_and_the_error_in_grades_are_scikit_learns_even_if_a_grade_is_absent():
    labels, p, patients, predicted = tied(0, 5)
    labels[labels == 2], predicted[predicted == 2] = 1, 4
    found = OrdinalSample(labels, p, patients, predicted).metrics()
    assert list(found)[:2] == ["kappa", "mae"] and found.keys() <= TITLES.keys()
    kappa = metrics.cohen_kappa_score(labels, predicted, labels=range(5), weights="quadratic")
    assert found["kappa"].value == pytest.approx(kappa)
    assert found["mae"].value == pytest.approx(metrics.mean_absolute_error(labels, predicted))


def test_the_calibration_curve_is_scikit_learns_and_the_error_is_its_mean_gap():
    rng = np.random.default_rng(0)
    scores = rng.normal(0, 2, 2000)
    labels = rng.random(2000) < expit(scores)
    sound, overconfident = (binary(labels, scale * scores) for scale in (1, 4))
    observed, predicted = calibration_curve(labels, expit(4 * scores), n_bins=10)
    bins = overconfident.bins()
    np.testing.assert_allclose([(each.observed, each.predicted) for each in bins], np.c_[observed, predicted])
    error = overconfident.metrics()["calibration_error"]
    assert error.value == pytest.approx(np.average(abs(observed - predicted), weights=[each.slides for each in bins]))
    assert error.low > 0.05
    assert sound.metrics()["calibration_error"].low == 0


def test_a_few_right_answers_prove_probabilities_neither_sound_nor_unsound():
    for confidence in (0.9, 0.9999):
        found = binary(np.ones(10), np.full(10, np.log(confidence / (1 - confidence)))).metrics()["calibration_error"]
        assert (found.low, found.value) == pytest.approx((0, 1 - confidence))
        assert found.high > 0.25


@pytest.mark.parametrize("metric", ["auc", "accuracy"])
def test_a_paired_difference_is_close_to_scipys_bootstrap_of_patients(metric):
    rng, labels = np.random.default_rng(0), np.arange(120).repeat(2).reshape(120, 2) % 2
    a = rng.normal(2 * labels[:, :1] - 1.0) + rng.normal(0, 0.3, labels.shape)
    b = a + rng.normal(0, 1.5, (120, 1))

    def figure(y, scores):
        if metric == "accuracy":
            return np.mean(y == (scores > 0))
        return mannwhitneyu(scores[y == 1], scores[y == 0]).statistic / (y.sum() * (1 - y).sum())

    def difference(at):
        return figure(labels[at], a[at]) - figure(labels[at], b[at])

    expected = bootstrap([np.arange(120)], difference, n_resamples=500, method="percentile", rng=rng)
    first, second = (binary(labels.ravel(), scores.ravel(), np.arange(120).repeat(2)) for scores in (a, b))
    found = first.minus(second, metric)
    assert found.value == pytest.approx(difference(np.arange(120)))
    assert (found.low, found.high) == pytest.approx(tuple(expected.confidence_interval), abs=0.015)


@pytest.mark.parametrize("metric", ["auc", "accuracy", "ppv"])
def test_the_other_sample_may_list_its_classes_in_another_order(metric):
    labels, p, patients, predicted = tied(0, 3)
    ours, theirs = ClassificationSample(*tied(1, 3)), ClassificationSample(labels, p, patients, predicted)
    reordered = ClassificationSample(2 - labels, p[:, ::-1], patients, 2 - predicted)
    assert vars(ours.minus(reordered, metric)) == pytest.approx(vars(ours.minus(theirs, metric)))


def test_equal_scores_on_few_patients_are_not_shown_to_be_equal():
    labels = np.arange(6) % 2
    perfect, one_wrong = binary(labels, labels - 0.5), binary(labels, np.append(1, labels[1:] - 0.5))
    for found in (perfect.minus(perfect, "auc"), one_wrong.minus(one_wrong, "accuracy")):
        assert found.low < -0.2 < found.value == 0 < 0.2 < found.high


def test_a_difference_stays_open_when_a_class_has_one_patient():
    labels, both = np.arange(24), np.random.default_rng(0).dirichlet(np.ones(24), (2, 24))
    first, second = (ClassificationSample(labels, p, labels, p.argmax(1)) for p in both)
    found = first.minus(second, "auc")
    assert found.low < -0.1 < 0.1 < found.high


def test_a_metric_that_needs_a_missing_class_is_undefined():
    sample = binary(np.ones(5), np.arange(5.0))
    found = sample.metrics()
    assert found["auc"] == found["specificity"] == sample.recall(0) == sample.minus(sample, "auc") == Estimate()
    assert found["accuracy"].value == sample.recall(1).value == 0.8


def test_without_a_positive_class_its_metrics_are_undefined():
    found = binary(np.arange(6) % 2, np.arange(6) - 2.5, positive=None).metrics()
    undefined = {name for name, each in found.items() if each == Estimate()}
    assert undefined == {"average_precision", "sensitivity", "specificity", "ppv", "npv"}


def test_a_small_perfect_test_set_does_not_claim_certainty():
    grades = np.arange(6) % 3
    found = OrdinalSample(grades, np.eye(3)[grades], np.arange(6), grades).metrics()
    assert all(each.high - each.low > 0.2 for each in found.values())
    assert found["accuracy"].low == pytest.approx(binomtest(6, 6).proportion_ci(method="wilson").low, abs=1e-3)
    assert binary(np.arange(6) % 2, np.arange(6) % 2 - 0.5).metrics()["auc"].low < 0.7


def test_copies_of_a_patients_slide_do_not_narrow_the_interval():
    labels = np.arange(40) % 2
    scores = np.random.default_rng(0).normal(labels - 0.5)
    once, often = binary(labels, scores), binary(labels.repeat(5), scores.repeat(5), np.arange(40).repeat(5))
    for name in ("auc", "accuracy", "average_precision"):
        assert often.metrics()[name].low == pytest.approx(once.metrics()[name].low)


@pytest.mark.parametrize("rows", range(6))
def test_a_tiny_sample_gives_a_real_interval_or_none(rows):
    rng = np.random.default_rng(rows)
    for _ in range(10):
        labels, predicted, patients = rng.integers(3, size=(3, rows))
        sample = OrdinalSample(labels, np.eye(3)[predicted], patients, predicted)
        for name, each in sample.metrics().items():
            for found in (each, sample.minus(sample, name)):
                assert found == Estimate() or (found.low <= found.value <= found.high and found.low < found.high), name
