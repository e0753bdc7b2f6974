"""The statistics of numbers, against scikit-learn and SciPy."""

import numpy as np
import pytest
from scipy.stats import pearsonr, t
from sklearn.metrics import mean_absolute_error, r2_score

from cdnet.statistics.estimate import Estimate
from cdnet.statistics.intervals import Jackknife
from cdnet.statistics.regression import RegressionSample

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def metrics(truth, predicted):
    return RegressionSample(truth, predicted, np.arange(len(truth))).metrics()


@pytest.mark.parametrize(("unit", "offset"), [(1, 0), (1e-6, 0), (1e3, 1e9)])
def test_the_metrics_are_scipys_and_scikit_learns_in_any_unit(unit, offset):
    truth, noise = np.random.default_rng(0).normal(size=(2, 1000))
    truth, predicted = offset + unit * truth, offset + unit * (0.6 * truth + noise)
    found, correlation = metrics(truth, predicted), pearsonr(truth, predicted)
    expected = {
        "pearson_r": correlation.statistic,
        "mae": mean_absolute_error(truth, predicted),
        "r2": r2_score(truth, predicted),
        "mae_of_median": mean_absolute_error(truth, np.full(1000, np.median(truth))),
    }
    assert {name: each.value for name, each in found.items()} == pytest.approx(expected)
    limits = found["pearson_r"].low, found["pearson_r"].high
    assert limits == pytest.approx(tuple(correlation.confidence_interval()), abs=0.01)


@pytest.mark.parametrize("degrees_of_freedom", [2, 5, 30, 400])
def test_the_margin_uses_students_quantile(degrees_of_freedom):
    margin = Jackknife(0, variance=4, degrees_of_freedom=degrees_of_freedom).margin
    assert margin == pytest.approx(2 * t.ppf(0.975, degrees_of_freedom), rel=0.01)


@pytest.mark.parametrize(
    ("truth", "predicted", "defined"),
    [
        ([], [], set()),
        ([1], [2], set()),
        ([0.1, 0.1, 0.1], [1, 2, 3], {"mae"}),
        ([1, 2, 4], [0.1, 0.1, 0.1], {"mae", "r2", "mae_of_median"}),
    ],
)
def test_a_metric_that_needs_variation_is_undefined_without_it(truth, predicted, defined):
    assert {name for name, each in metrics(truth, predicted).items() if each != Estimate()} == defined


@pytest.mark.parametrize("rows", [2, 3, 6])
def test_a_small_perfect_test_set_does_not_claim_certainty(rows):
    assert all(each.high - each.low > 0.2 for each in metrics(np.arange(rows), np.arange(rows)).values())


@pytest.mark.parametrize("rows", [2, 3, 4, 5])
def test_a_tiny_sample_gives_a_real_interval_or_none(rows):
    rng = np.random.default_rng(rows)
    for _ in range(50):
        for name, each in metrics(*rng.choice([0.1, 0.3, 0.7], (2, rows))).items():
            assert each == Estimate() or each.high - each.low > 0.01, name
