from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from cdnet.cohort.splits import Case, Scheme, assign, check_split
from cdnet.config.evaluation import MilSettings
from cdnet.errors import Refusal
from cdnet.mil.folds import outer_folds
from cdnet.mil.sites import hold_out_sites, site_alone
from cdnet.tasks.classification import Classification

TASK = Classification(["a", "b"])
HELD_OUT, FOLDS, BY_SITE = Scheme("patient", 0.3, None, 0), Scheme("patient", None, 3, 0), Scheme("site", None, 2, 0)


def split(rows, scheme):
    """`rows` are (patient, label, site)."""
    cases = [Case(f"s{at}", f"p{patient}", label, site) for at, (patient, label, site) in enumerate(rows)]
    splits = assign(cases, scheme, {})
    cases = [replace(case, side=splits[case.slide_id]) for case in cases]
    check_split(cases, scheme, False)
    return cases, outer_folds(cases, scheme, TASK)


def cohort(site_of, patients=48):
    return [(n, "ab"[n % 2], site_of(n)) for n in range(patients)]


slides = st.tuples(st.integers(0, 40), st.sampled_from("ab"), st.sampled_from(["x", "X", "y", "z", "w", None]))


@given(st.lists(slides, min_size=25, max_size=60), st.sampled_from([HELD_OUT, FOLDS]))
def test_no_site_fold_learns_from_its_test_sites_or_patients_or_from_the_held_out_set(rows, scheme):
    try:
        cases, folds = split(rows, scheme)
    except Refusal:
        assume(False)
    plan = hold_out_sites(cases, folds, TASK)
    assume(plan.folds)
    for fold in plan.folds:
        tests, learns = ([case for case, own in zip(cases, mask, strict=True) if own] for mask in fold[:2])
        assert not {case.site.lower() for case in tests} & {case.site.lower() for case in learns}
        assert not {case.patient for case in tests} & {case.patient for case in learns}
        assert "test" not in {case.side for case in learns}
        for held in fold.validations:
            assert held.any()
            assert not (held & ~fold.development).any()
    scored = [int(case.side in scheme.tested and case.site is not None) for case in cases]
    assert np.sum([fold.test for fold in plan.folds], 0).tolist() == scored


@pytest.mark.parametrize(("scheme", "members"), [(HELD_OUT, 10), (Scheme("patient", None, 5, 0), 25)])
def test_holding_sites_out_costs_about_as_much_as_the_main_evaluation(scheme, members):
    plan = hold_out_sites(*split(cohort(lambda n: f"h{n // 4}", 200), scheme), TASK)
    assert sum(len(fold.validations) for fold in plan.folds) == members


@pytest.mark.parametrize(
    ("site_of", "scheme", "folds", "note"),
    [
        (lambda n: None, FOLDS, 5, "names no sites"),
        (lambda n: "Leeds" if n % 3 else "LEEDS", FOLDS, 5, "Only one site"),
        (lambda n: "xy"[n % 2], FOLDS, 5, "class a, b come from one site"),
        (lambda n: "xyxz"[n % 4], HELD_OUT, 5, "class a come from one site"),
        (lambda n: "x" if n > 1 else "y", FOLDS, 5, "too few patients"),
        (lambda n: "xyz"[n % 3], FOLDS, 0, "mil.site_folds=0"),
        (lambda n: "xyz"[n % 3], BY_SITE, 5, "a site that its classifiers were not trained on"),
    ],
)
def test_where_no_site_folds_are_trained_the_note_says_why(site_of, scheme, folds, note):
    plan = hold_out_sites(*split(cohort(site_of), scheme), replace(TASK, mil=MilSettings(site_folds=folds)))
    assert not plan.folds
    assert note in plan.note
    assert plan.already_held_out == (scheme == BY_SITE)


@pytest.mark.parametrize("scheme", [HELD_OUT, FOLDS, BY_SITE])
def test_sites_of_one_class_give_the_label_away_under_any_split(scheme):
    cases, folds = split(cohort(lambda n: "wxyz"[n % 4]), scheme)
    labels, tested = np.arange(48) % 2, np.array([case.side in scheme.tested for case in cases])
    shares = site_alone(cases, folds, TASK).values
    assert (shares[tested, labels[tested]] > 0.9).all()
    assert np.isnan(shares[~tested]).all()


def test_a_site_alone_cannot_use_the_test_slides_own_label():
    cases, folds = split(cohort(lambda n: f"own{n}"), FOLDS)
    np.testing.assert_allclose(site_alone(cases, folds, TASK).values, 0.5, atol=0.02)
