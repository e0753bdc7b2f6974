"""The statistics and the loss of survival, against scikit-survival."""

import json
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import binomtest

from cdnet.statistics.estimate import Estimate
from cdnet.statistics.survival import SurvivalSample, kaplan_meier, log_rank
from cdnet.tasks.survival import Survival


def draw(n, decimals):
    """Times, events and risks. Rounding them makes ties."""
    rng = np.random.default_rng(n)
    risks = rng.normal(size=n)
    times, ends = rng.exponential(np.exp(-0.7 * risks)), rng.exponential(2, n)
    return np.minimum(times, ends).round(decimals) + 1, times < ends, risks.round(decimals)


COHORTS = {"distinct": draw(60, 9), "tied": draw(80, 1), "mostly tied": draw(30, 0), "large": draw(1200, 2)}
each_cohort = pytest.mark.parametrize("name", COHORTS)


@pytest.fixture(scope="module")
def reference():
    folder = Path(sys.prefix, "references")
    if not (folder / "sksurv").exists():
        give_up = pytest.fail if os.environ.get("CDNET_REQUIRE_SERVERS") else pytest.skip
        give_up(f"scikit-survival is not in {folder}: `make test` installs it")
    done = subprocess.run(
        [sys.executable, "-P", Path(__file__).with_name("reference.py")],
        input=json.dumps(COHORTS, default=np.ndarray.tolist),
        env=os.environ | {"PYTHONPATH": str(folder)},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return json.loads(done.stdout)


def c_index(times, events, risks, patients=None):
    return SurvivalSample(times, events, risks, range(len(times)) if patients is None else patients).metrics()[
        "c_index"
    ]


def cox_loss(times, events, risks, weights):
    """The loss, and its gradient for each risk."""
    task, logits = Survival(), torch.tensor(risks[:, None], dtype=torch.float32, requires_grad=True)
    targets, _ = task.targets(np.column_stack([times, events]), weights > 0)
    loss = task.loss(logits, torch.tensor(targets).float(), torch.tensor(weights).float())
    loss.backward()
    return loss.item(), logits.grad[:, 0].numpy()


@each_cohort
def test_the_c_index_is_scikit_survivals(name, reference):
    patients = np.arange(len(COHORTS[name][0])) // 2
    assert c_index(*COHORTS[name], patients).value == pytest.approx(reference[name]["c_index"])


@each_cohort
def test_the_curve_and_the_log_rank_test_are_scikit_survivals(name, reference):
    times, events, risks = COHORTS[name]
    steps, survival, low, high = kaplan_meier(times, events)
    assert (steps[0], survival[0]) == (0, 1)
    np.testing.assert_allclose([steps[1:], survival[1:]], reference[name]["curve"], atol=1e-12)
    assert (np.diff([0 * low, low, survival, high, 1 + 0 * high], axis=0) >= 0).all()
    assert log_rank(times, events, risks > 0) == pytest.approx(reference[name]["log_rank"], rel=1e-6, abs=0)


def test_the_limits_of_a_large_curve_are_close_to_scikit_survivals(reference):
    _, survival, *limits = (values[1:] for values in kaplan_meier(*COHORTS["large"][:2]))
    assert np.abs(np.subtract(limits, reference["large"]["limits"]))[:, survival > 0.2].max() < 0.005


@each_cohort
def test_the_loss_is_coxs_and_ignores_rows_without_weight(name, reference):
    n = len(COHORTS[name][0])
    assert cox_loss(*COHORTS[name], np.ones(n))[0] == pytest.approx(reference[name]["loss"], rel=1e-5)

    times, events, risks = draw(40, 1)
    padded = [np.append(*pair) for pair in zip((times, events, 30 * risks), COHORTS[name], strict=True)]
    loss, gradient = cox_loss(*padded, np.repeat([0, 1], [40, n]))
    assert loss == pytest.approx(reference[name]["loss"], rel=1e-5)
    assert np.isfinite(gradient).all() and not gradient[:40].any()


@each_cohort
def test_the_loss_is_lowest_at_scikit_survivals_coefficient(name, reference):
    times, events, risks = COHORTS[name]
    truth, coefficient = np.column_stack([times, events]), reference[name]["coefficient"]
    _, gradient = cox_loss(times, events, coefficient * risks, np.ones(len(times)))
    assert gradient @ risks / len(times) == pytest.approx(0, abs=1e-5)
    assert Survival().calibrate(risks[:, None], truth, truth).scale == pytest.approx(coefficient, rel=1e-3)


@pytest.mark.parametrize("deaths", [0, 3, 10])
def test_without_censoring_the_limits_are_wilsons(deaths):
    _, _, low, high = kaplan_meier(np.ones(10), np.arange(10) < deaths)
    assert (low[1], high[1]) == pytest.approx(tuple(binomtest(10 - deaths, 10).proportion_ci(method="wilson")))


def test_copies_of_a_patients_slide_do_not_narrow_the_interval():
    often = c_index(*(column.repeat(3) for column in COHORTS["tied"]), np.arange(80).repeat(3))
    assert often.low == pytest.approx(c_index(*COHORTS["tied"]).low)


def test_a_perfect_ranking_of_few_patients_does_not_claim_certainty():
    found = c_index(np.arange(6), np.ones(6), -np.arange(6))
    assert found.low < 0.8 < found.value == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("times", "events"), [([], []), ([3], [1]), ([1, 2, 3], [0, 0, 0]), ([2, 2], [1, 1])])
def test_without_a_comparable_pair_there_is_no_result(times, events):
    risks = np.arange(len(times))
    assert c_index(times, events, risks) == Estimate()
    assert log_rank(times, events, risks > 0) is None
    assert np.isfinite(kaplan_meier(times, events)).all()


def test_the_pairs_of_many_slides_are_never_all_in_memory():
    tracemalloc.start()
    found = c_index(*draw(5000, 3))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 0.01 < found.high - found.low < 0.03
    assert peak < 60e6
