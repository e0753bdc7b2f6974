"""The checks on a prediction, and the sheets that carry them."""

import csv

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cdnet.config.prediction import PredictionSettings
from cdnet.mil.reference import Reference, attended_patches, distance_limit
from cdnet.mil.trust import Checks
from cdnet.report.sheets import write_csv
from tests.mil.reference import as_bags


def cohort(rng, patients, width=64, rows=4):
    """Patches of one patient resemble each other, and there are fewer of them than a Gaussian of this width needs."""
    return list(rng.normal(size=(patients, 1, width)) + 0.3 * rng.normal(size=(patients, rows, width)))


def even(bag):
    """Attention that is the same on every patch."""
    return np.full((1, len(bag)), 1 / len(bag))


def to_the_largest(bag):
    """Attention that goes to patches whose first feature is large."""
    weights = np.exp(bag[None, :, 0])
    return weights / weights.sum()


def fit(bags, patients, attend=even):
    attended = [attended_patches(attend(bag)) for bag in bags]
    return Reference.fit(as_bags(bags), dict(enumerate(patients)), attended.__getitem__, unjudged=False)


def check(checks, bag, attend=even):
    return checks.apply(bag, attend(bag), np.array([[0.9, 0.1]]), 0, None)


@pytest.mark.parametrize("patients", [6, 20, 200])
def test_new_patients_of_the_same_cohort_are_rarely_flagged_and_a_shifted_one_is(patients, tmp_path):
    rng = np.random.default_rng(patients)
    bags = cohort(rng, patients)
    fit([*bags, *bags], [f"p{n}" for n in range(patients)] * 2).save(tmp_path / "reference")
    reference = Reference.load(tmp_path / "reference")
    limit = distance_limit(reference.held_out, 0.002)
    assert np.mean([reference.distance(bag) > limit for bag in cohort(rng, 300)]) <= 0.02
    assert all(reference.distance(bag + 10) > limit for bag in cohort(rng, 20))


def test_the_limit_follows_the_spread_and_the_number_of_patients():
    def limit(spread, patients):
        return distance_limit(np.exp(spread * np.resize([-1, 1], patients)), 0.001)

    assert 1 < limit(0.05, 24) < 1.25 < limit(0.2, 24) < limit(0.2, 6)
    assert 9 < distance_limit(np.array([1.0] * 99 + [9.0]), 0.001) < 12  # The next odd patient may be a little odder.


def test_a_few_strange_patches_flag_a_slide_only_if_they_are_attended(tmp_path):
    rng = np.random.default_rng(0)
    *bags, new = rng.normal(size=(31, 2000, 8))
    fit(bags, [f"p{n}" for n in range(30)], to_the_largest).save(tmp_path / "reference")
    checks = Checks.of(Reference.load(tmp_path / "reference"), 1, False, PredictionSettings())
    assert not check(checks, new, to_the_largest).reasons

    new[:3, 0] = -12
    assert not check(checks, new, to_the_largest).reasons
    new[:3, 0] = 12
    trust = check(checks, new, to_the_largest)
    assert trust.flags["unfamiliar"] and trust.distance < checks.max_distance
    assert trust.reasons[0].startswith("most-attended patches far from the training cohort")


def test_the_rate_of_false_alarms_holds_on_real_features(shared):
    folder, rng = shared / "data/tcga_lung_features", np.random.default_rng(0)
    table = pq.read_table(folder / "features.parquet")
    features = table["features"].combine_chunks().flatten().to_numpy().astype(np.float32).reshape(len(table), -1)
    names, slide = np.unique(table["slide"].to_numpy(), return_inverse=True)
    bags, patients = [features[slide == at] for at in range(len(names))], np.array([name[:12] for name in names])
    trains = np.isin(patients, rng.permutation(np.unique(patients))[:400])
    reference = fit([bags[at] for at in np.flatnonzero(trains)], patients[trains].tolist(), to_the_largest)

    def flagged(false_alarms):
        checks = Checks.of(reference, 1, False, PredictionSettings(false_alarms=false_alarms))
        return np.mean([check(checks, bags[at], to_the_largest).flags["unfamiliar"] for at in np.flatnonzero(~trains)])

    assert flagged(0.002) < 0.01
    assert 0.01 < flagged(0.05) < 0.08


def test_constant_and_very_wide_features_and_few_patients_are_handled():
    rng = np.random.default_rng(0)
    bags = [np.hstack([bag, np.ones((4, 1100))]) for bag in cohort(rng, 8)]
    assert 0.5 < fit(bags[1:], [*"abcdefg"]).distance(bags[0] + 1e-4) < 2
    assert fit([np.zeros((1, 3))] * 6, [*"abcdef"]).distance(np.zeros((2, 3))) == 1
    checks = Checks.of(fit(bags[:4], [*"abcd"]), 1, False, PredictionSettings())
    assert check(checks, bags[5]).flags == {
        "little_tissue": False,
        "unfamiliar": None,
        "disputed": None,
        "whole_slide": False,
    }
    assert len(checks.omissions(members=1)) == 2


@pytest.mark.parametrize(("spread", "weak"), [(1.1, False), (4, True)])
def test_a_limit_that_another_organ_may_pass_is_pointed_out(spread, weak):
    bags = np.random.default_rng(0).normal(size=(6, 200, 8)) * np.geomspace(1, spread, 6)[:, None, None]
    checks = Checks.of(fit(list(bags), [*"abcdef"]), 1, False, PredictionSettings())
    assert any("may miss a slide of another organ" in text for text in checks.omissions(members=5)) == weak


@pytest.mark.parametrize(
    ("own", "disputed"), [([0.99, 0.95, 0.1], True), ([0.55, 0.52, 0.48], False), ([0.999, 0.999, 0.51], False)]
)
def test_an_ensemble_is_disputed_when_its_members_are_far_apart_and_predict_different_classes(own, disputed):
    probabilities = np.stack([1 - np.array(own), own], 1)
    bag = np.zeros((4, 2))
    trust = Checks.of(None, 1, False, PredictionSettings()).apply(bag, even(bag), probabilities, 1, None)
    assert trust.flags["disputed"] is disputed
    assert [reason.startswith("the ensemble disagrees: 1 of 3") for reason in trust.reasons] == [True] * disputed


@given(st.text("=+-@ \t\r\n\";,'a1é", min_size=1))
def test_text_comes_back_from_a_sheet_and_never_starts_a_formula(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "sheet.csv"
    write_csv(pa.table({text: [text], "p": [-0.5]}), path)
    with path.open(newline="", encoding="utf-8-sig") as file:
        (name, _), (cell, number) = csv.reader(file)
    assert name == cell
    assert cell in (text, f"'{text}")
    assert not cell.lstrip().startswith(tuple("=+-@"))
    assert float(number) == -0.5
