import numpy as np
import pytest
from cdnet.mil.calibration import Calibration, positive_class, reported_class
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from scipy.stats import binomtest, bootstrap, mannwhitneyu, norm
from sklearn.calibration import calibration_curve
from sklearn.metrics import auc, balanced_accuracy_score, recall_score, roc_auc_score

from cdnet.config.evaluation import MilSettings
from cdnet.errors import Refusal
from cdnet.statistics.classification import Estimate, ScoredSample, paired_difference, roc_curve


def two(scores):
    return expit(np.stack([-scores, scores], 1))


def binary(labels, scores, patients=None):
    return ScoredSample(labels, two(scores), np.arange(len(labels)) if patients is None else patients).headline()


@given(st.integers(0, 999), st.integers(2, 4), st.integers(0, 1))
def test_the_figures_are_scikit_learns_ties_included(seed, classes, positive):
    rng, labels = np.random.default_rng(seed), np.arange(25) % classes
    weights = rng.integers(1, 4, (25, classes))
    p = weights / weights.sum(1, keepdims=True)
    found, predicted = ScoredSample(labels, p, np.arange(25) // 2).metrics(positive), p.argmax(1)
    of = [positive] if classes == 2 else range(classes)
    expected = {
        "auc": roc_auc_score(labels, p[:, 1] if classes == 2 else p, multi_class="ovr"),
        "accuracy": np.mean(predicted == labels),
        "balanced_accuracy": balanced_accuracy_score(labels, predicted),
        "sensitivity": recall_score(labels, predicted, labels=of, average="macro"),
        "specificity": np.mean([recall_score(labels != c, predicted != c) for c in of]),
    }
    assert {name: found[name].value for name in expected} == pytest.approx(expected)
    assert all(0 <= each.low <= each.value <= each.high <= 1 for each in found.values())
    assert auc(*roc_curve(p[:, 1], labels == 1)) == pytest.approx(roc_auc_score(labels == 1, p[:, 1]))


def test_the_reliability_curve_is_scikit_learns_and_the_error_is_its_mean_gap():
    rng = np.random.default_rng(0)
    scores = rng.normal(0, 2, 2000)
    labels = (rng.random(2000) < expit(scores)).astype(int)
    sound, overconfident = (ScoredSample(labels, two(scale * scores), np.arange(2000)) for scale in (1, 4))
    observed, predicted = calibration_curve(labels, expit(4 * scores), n_bins=10)
    bins = overconfident.bins(1)
    np.testing.assert_allclose([(each.observed, each.predicted) for each in bins], np.c_[observed, predicted])
    error = overconfident.metrics(1)["calibration_error"]
    assert error.value == pytest.approx(np.average(abs(observed - predicted), weights=[each.slides for each in bins]))
    assert error.low > 0.05
    assert sound.metrics(1)["calibration_error"].low == 0


@pytest.mark.parametrize("metric", ["auc", "accuracy"])
def test_a_paired_difference_is_scipys_bootstrap_of_patients(metric):
    rng, labels = np.random.default_rng(0), np.arange(120).repeat(2).reshape(120, 2) % 2
    a = rng.normal(2 * labels[:, :1] - 1.0) + rng.normal(0, 0.3, labels.shape)
    b = a + rng.normal(0, 1.5, (120, 1))

    def figure(y, scores):
        if metric == "accuracy":
            return np.mean(y == (scores > 0))
        return mannwhitneyu(scores[y == 1], scores[y == 0]).statistic / (y.sum() * (1 - y).sum())

    def difference(at):
        return figure(labels[at], a[at]) - figure(labels[at], b[at])

    expected = bootstrap([np.arange(120)], difference, n_resamples=1000, method="percentile", rng=rng)
    found = paired_difference(labels.ravel(), two(a.ravel()), two(b.ravel()), np.arange(120).repeat(2), metric)
    assert found.value == pytest.approx(difference(np.arange(120)))
    assert (found.low, found.high) == pytest.approx(tuple(expected.confidence_interval), abs=0.01)


def test_two_perfect_scores_on_few_patients_are_not_shown_to_be_equal():
    labels = np.arange(6) % 2
    found = paired_difference(labels, two(labels - 0.5), two(labels - 0.4), np.arange(6))
    assert found.low < -0.2 < found.value == 0 < 0.2 < found.high
    assert paired_difference(0 * labels, two(labels - 0.5), two(labels - 0.4), np.arange(6)) == Estimate()


def test_one_class_has_no_auc():
    found = binary(np.ones(5, int), np.arange(5.0))
    assert found["auc"] == Estimate()
    assert found["accuracy"].value == 0.8


def test_a_small_perfect_test_set_does_not_claim_certainty():
    found = binary(np.arange(6) % 2, np.arange(6) % 2 - 0.5)
    assert found["auc"].low < 0.7
    assert found["accuracy"].low == pytest.approx(binomtest(6, 6).proportion_ci(method="wilson").low, abs=1e-3)


def test_copies_of_a_patients_slide_do_not_narrow_the_interval():
    labels = np.arange(40) % 2
    scores = np.random.default_rng(0).normal(labels - 0.5)
    once, often = binary(labels, scores), binary(labels.repeat(5), scores.repeat(5), np.arange(40).repeat(5))
    assert often["auc"].low == pytest.approx(once["auc"].low)


def test_intervals_cover_the_truth():
    rng, labels, truth = np.random.default_rng(0), np.arange(30) % 2, norm.cdf(2 / 2**0.5)
    found = [binary(labels, rng.normal(2 * labels - 1.0))["auc"] for _ in range(150)]
    assert np.mean([each.low <= truth <= each.high for each in found]) >= 0.93
    assert np.mean([each.high - each.low for each in found]) < 0.3


def test_calibration_recovers_the_temperature():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (4000, 1))
    labels = (rng.random(4000) < 1 / (1 + np.exp(-logits[:, 0]))).astype(int)
    assert Calibration.fit(np.hstack([0 * logits, 4 * logits]), labels, None).scale == pytest.approx(0.25, rel=0.1)


@pytest.mark.parametrize("positive", [0, 1])
def test_one_output_gets_a_threshold_and_probabilities_that_agree_with_it(positive):
    logits, labels = np.array([[-9.0], [-8], [-7], [-4], [-3]]), np.array([1 - positive] * 3 + [positive] * 2)
    calibration = Calibration.fit(logits, labels, positive)
    assert calibration.probabilities(logits).argmax(1).tolist() == labels.tolist()
    assert calibration.probabilities(logits).argmax(1).tolist() == labels.tolist()


def test_the_class_to_find_is_never_guessed():
    one = MilSettings(outputs="one")
    assert positive_class(["Metastasis", "Normal"], one) == 0
    with pytest.raises(Refusal, match="positive_class"):
        positive_class(["LUAD", "LUSC"], one)
    with pytest.raises(Refusal, match="is LUDA, but the sheet has LUAD and LUSC"):
        positive_class(["LUAD", "LUSC"], MilSettings(positive_class="LUDA"))


def test_sensitivity_is_that_of_the_class_to_find():
    assert reported_class(["Metastasis", "Normal"], MilSettings()) == 0
    assert reported_class(["LUAD", "LUSC"], MilSettings(positive_class="luad")) == 0
    assert reported_class(["LUAD", "LUSC"], MilSettings()) is None


def test_a_difference_stays_open_when_resamples_lack_a_class():
    rng, labels = np.random.default_rng(0), np.arange(24)
    found = paired_difference(labels, *rng.dirichlet(np.ones(24), (2, 24)), labels)
    assert found.low < -0.1 < 0.1 < found.high


def test_a_few_right_answers_do_not_prove_probabilities_unsound():
    found = ScoredSample(np.ones(10, int), np.tile([0.1, 0.9], (10, 1)), np.arange(10)).metrics()["calibration_error"]
    assert (found.low, found.value) == pytest.approx((0, 0.1))
