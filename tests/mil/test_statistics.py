import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm
from sklearn.metrics import auc, roc_auc_score

from cdnet.config.evaluation import MilSettings
from cdnet.errors import Refusal
from cdnet.mil.calibration import Calibration, positive_class
from cdnet.mil.statistics import Estimate, Sample, roc_curve


def binary(labels, scores, patients=None):
    patients = np.arange(len(labels)) if patients is None else patients
    return Sample(labels, np.stack([-scores, scores], 1), patients).headline()


@given(st.integers(0, 999), st.integers(2, 4))
def test_auc_is_scikit_learns_ties_included(seed, classes):
    rng, labels = np.random.default_rng(seed), np.arange(24) % classes
    weights = rng.integers(1, 4, (24, classes))
    p = weights / weights.sum(1, keepdims=True)
    found = Sample(labels, p, np.arange(24) // 2).metrics()
    expected = roc_auc_score(labels, p[:, 1] if classes == 2 else p, multi_class="ovr")
    assert found["auc"].value == pytest.approx(expected)
    assert found["accuracy"].value == pytest.approx(np.mean(p.argmax(1) == labels))
    assert all(0 <= each.low <= each.value <= each.high <= 1 for each in found.values())
    assert auc(*roc_curve(p[:, 1], labels == 1)) == pytest.approx(roc_auc_score(labels == 1, p[:, 1]))


def test_one_class_has_no_auc():
    found = binary(np.ones(5, int), np.arange(5.0))
    assert found["auc"] == Estimate()
    assert found["accuracy"].value == 0.8


def test_a_small_perfect_test_set_does_not_claim_certainty():
    found = binary(np.arange(6) % 2, np.arange(6) % 2 - 0.5)
    assert found["auc"].low < 0.7
    assert found["accuracy"].low == pytest.approx(0.61, abs=0.005)  # Wilson's, for 6 of 6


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
    assert calibration.predict(logits).tolist() == labels.tolist()
    assert calibration.probabilities(logits).argmax(1).tolist() == labels.tolist()


def test_the_class_to_find_is_never_guessed():
    one = MilSettings(outputs="one")
    assert positive_class(["Metastasis", "Normal"], one) == 0
    with pytest.raises(Refusal, match="positive_class"):
        positive_class(["LUAD", "LUSC"], one)
