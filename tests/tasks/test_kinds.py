"""What each task makes of labels and logits."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy.special import expit

from cdnet.cohort.outcomes import number_label, survival_label
from cdnet.cohort.splits import Case
from cdnet.config.evaluation import MilSettings
from cdnet.config.task import TaskSettings
from cdnet.errors import Refusal
from cdnet.tasks.classification import Classification
from cdnet.tasks.ordinal import Ordinal, in_order
from cdnet.tasks.regression import Regression
from cdnet.tasks.survival import Survival


def classification(names, sensitivity=None, **mil):
    cases = [Case(name, name, name) for name in names]
    return Classification.of(cases, TaskSettings(sensitivity=sensitivity), MilSettings(**mil))


def two_classes(n, prevalence, seed=0):
    """Returns the logits of a model that was trained on balanced classes, and the truth."""
    rng = np.random.default_rng(seed)
    truth = (rng.random(n) < prevalence).astype(int)
    return np.outer(rng.normal(2 * truth - 1), [-1, 1]), truth


def test_calibration_recovers_the_temperature():
    logits, truth = two_classes(4000, 0.5)
    assert Classification("ab").calibrate(4 * logits, truth, truth).scale == pytest.approx(0.25, rel=0.1)


def test_a_rare_class_is_found_as_often_as_the_other_and_keeps_its_real_probability():
    task, (logits, truth) = Classification("ab"), two_classes(8000, 0.05)
    predictions = task.predict(task.calibrate(logits, truth, truth), logits)
    correct = task.decide(predictions) == truth
    assert correct[truth == 1].mean() == pytest.approx(correct[truth == 0].mean(), abs=0.05)
    assert predictions.values[:, 1].mean() == pytest.approx(truth.mean(), abs=0.005)
    _, weights = task.targets(truth, np.ones(len(truth), bool))
    assert weights[truth == 1].sum() == pytest.approx(weights[truth == 0].sum())


@pytest.mark.parametrize(("setting", "of_class"), [("sensitivity", 1), ("specificity", 0)])
def test_a_threshold_from_validation_gives_the_stated_recall_on_new_slides(setting, of_class):
    task = Classification(["normal", "tumour"], TaskSettings(**{setting: 0.9}))
    new_logits, new_truth = two_classes(5000, 0.3, seed=999)
    recalls = []
    for seed in range(60):
        logits, truth = two_classes(150, 0.3, seed)
        predicted = task.decide(task.predict(task.calibrate(logits, truth, truth), new_logits))
        recalls.append((predicted[new_truth == of_class] == of_class).mean())
    assert 0.89 < np.mean(recalls) < 0.93


@pytest.mark.parametrize("positive", ["a", "b"])
def test_one_output_gets_a_threshold_and_probabilities_that_agree_with_it(positive):
    task = classification("ab", outputs="one", positive_class=positive)
    logits, truth = np.array([[-9.0], [-8], [-7], [-4], [-3]]), np.array([1 - task.positive] * 3 + [task.positive] * 2)
    assert task.probabilities(task.calibrate(logits, truth, truth), logits).argmax(1).tolist() == truth.tolist()


def test_the_class_to_find_is_never_guessed():
    assert classification(["Metastasis", "Normal"], outputs="one").positive_class == "Metastasis"
    assert classification(["LUAD", "LUSC"], positive_class="luad").positive_class == "LUAD"
    assert classification(["LUAD", "LUSC"]).positive_class is None
    for needing in ({"outputs": "one"}, {"sensitivity": 0.9}):
        with pytest.raises(Refusal, match="positive_class"):
            classification(["LUAD", "LUSC"], **needing)
    with pytest.raises(Refusal, match="is LUDA, but the sheet has LUAD and LUSC"):
        classification(["LUAD", "LUSC"], positive_class="LUDA")


@pytest.mark.parametrize(
    "grades", ["2 9 10", "G1,G2,G3", "I II III IV", "Stage I,stage II,Stage IV", "0 1+ 2+ 3+", "-1 0 0.5", "pT1 pT2"]
)
def test_numbered_grades_are_put_in_order(grades):
    grades = grades.split("," if "," in grades else " ")
    assert in_order(grades[::-1], ()) == grades


@pytest.mark.parametrize("grades", ["low high", "G1 G2 GX", "3+4 4+3", "T1 N2", "1 1+", "I IIA IIB"])
def test_the_order_of_other_grades_is_asked_for(grades):
    grades = grades.split()
    with pytest.raises(Refusal, match=r"task\.order"):
        in_order(grades, ())
    assert in_order(grades, [name.upper() for name in grades[::-1]]) == grades[::-1]
    with pytest.raises(Refusal, match="does not list"):
        in_order(grades, grades[1:])


def test_ordinal_calibration_recovers_proportional_odds():
    rng, borders = np.random.default_rng(0), np.array([-1.0, 0.2, 1.5])
    logits = rng.normal(size=(6000, 1))
    truth = (rng.random((6000, 1)) > expit(borders - 2 * logits)).sum(1)
    calibration = Ordinal("0123").calibrate(logits, truth, truth)
    assert [calibration.scale, *calibration.offsets] == pytest.approx([2, *borders], abs=0.12)


def test_a_number_is_predicted_in_its_own_unit_and_a_risk_as_a_log_hazard_ratio():
    rng = np.random.default_rng(0)
    logits = rng.normal(3, 1, (3000, 1))
    truth = 5e6 + 4e4 * (logits[:, 0] + rng.normal(size=3000))
    predicted = Regression().predict(Regression().calibrate(logits, truth, truth), logits).values
    np.testing.assert_allclose(predicted, 5e6 + 4e4 * logits, atol=5e3)

    deaths, follow_up = rng.exponential(np.exp(-0.7 * (logits[:, 0] - 3))), rng.exponential(2, 3000)
    truth = np.column_stack([np.minimum(deaths, follow_up), deaths < follow_up])
    calibration = Survival().calibrate(logits, truth, truth)
    assert (calibration.scale, calibration.threshold) == pytest.approx((0.7, 3), abs=0.07)


@given(
    st.lists(st.sampled_from([0, 0, 0, 0, 0, -1.5, 1, 2, 1e9]) | st.floats(-5, 5, width=16), min_size=2, max_size=300)
)
def test_numbers_fall_into_two_to_five_ordered_strata_whatever_their_ties(values):
    assume(len(set(values)) > 1)
    strata = Regression.strata([number_label(value) for value in sorted(values)])
    assert 2 <= len(set(strata)) == 1 + np.sum(np.array(strata[1:]) != strata[:-1]) <= 5


def test_survival_needs_events_and_copes_without_censoring():
    assert set(Survival.strata([survival_label(time, True) for time in range(9)])) == {
        "early event",
        "late or censored",
    }
    assert Survival.strata(["1", "2", "3", *["4+"] * 4]).count("event") == 3
    with pytest.raises(Refusal, match="an event is 1"):
        Survival.strata([survival_label(time, False) for time in range(9)])


@pytest.mark.parametrize(
    ("known", "now", "conflict"),
    [
        ("100+", "250+", False),
        ("100+", "250", False),
        ("100+", "50+", True),
        ("100", "100+", True),
        ("100", "101", True),
    ],
)
def test_a_longer_follow_up_is_no_change_of_label(known, now, conflict):
    assert Survival.contradicts(known, now) == conflict
