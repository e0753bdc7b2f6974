from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cdnet.cohort.splits import Case, Scheme, assign, check_split, validation_folds
from cdnet.errors import Refusal

HELD_OUT, FOLDS = Scheme("patient", 0.2, None, 0), Scheme("patient", None, 5, 0)


def cohort(sizes, slides=2):
    return [
        Case(f"{label}{patient}-{n}", f"{label}{patient}", label, f"site{patient % 7}")
        for label, size in zip("abc", sizes, strict=False)
        for patient in range(size)
        for n in range(1 + patient % slides)
    ]


def assigned(cases, scheme):
    splits = assign(cases, scheme, {})
    return [replace(case, side=splits[case.slide_id]) for case in cases]


@given(st.lists(st.integers(5, 60), min_size=2, max_size=3), st.sampled_from([HELD_OUT, FOLDS]), st.randoms())
def test_each_split_gets_its_share_of_whole_patients_in_any_order(sizes, scheme, random):
    cases = cohort(sizes)
    splits = assign(cases, scheme, {})
    assert assign(random.sample(cases, len(cases)), scheme, {}) == splits
    patients = {(case.patient, case.label, splits[case.slide_id]) for case in cases}
    assert len(patients) == sum(sizes)
    counts = Counter((label, split) for _, label, split in patients)
    for label, size in zip("abc", sizes, strict=False):
        assert all(abs(counts[label, split] - size * share) < 1 for split, share in scheme.shares.items())


@given(st.integers(3, 30), st.integers(1, 30))
def test_new_patients_keep_the_shares_and_move_no_one(first, more):
    before = {case.patient: case.side for case in assigned(cohort([first, first], 1), HELD_OUT)}
    cases = cohort([first + more] * 2, 1)
    splits = assign(cases, HELD_OUT, before)
    assert all(splits[f"{patient}-0"] == split for patient, split in before.items())
    assert abs(Counter(splits.values())["test"] - 0.2 * len(cases)) <= 1


def test_the_seed_changes_the_split():
    assert assign(cohort([20, 20]), HELD_OUT, {}) != assign(cohort([20, 20]), replace(HELD_OUT, seed=1), {})


def test_sites_stay_whole():
    cases = assigned(cohort([40, 30]), Scheme("site", None, 3, 0))
    assert len({(case.site, case.side) for case in cases}) == 7
    assert len({case.side for case in cases}) == 3
    with pytest.raises(Refusal, match="cannot be split by site"):
        assign([Case("a", "p", "x", "s1"), Case("b", "p", "x", "s2")], Scheme("site", 0.2, None, 0), {})


@pytest.mark.parametrize("scheme", [HELD_OUT, FOLDS])
def test_two_patients_in_a_class_are_refused(scheme):
    with pytest.raises(Refusal, match="Class b has too few patients"):
        check_split(assigned(cohort([20, 2]), scheme), scheme, True)


@given(st.lists(st.integers(2, 25), min_size=2, max_size=3), st.sampled_from(["patient", "site"]))
def test_validation_folds_partition_patients_and_leave_every_class_to_train_on(sizes, by):
    cases = cohort(sizes)
    folds = validation_folds(cases, by, 5, 0)
    assert sorted(name for fold in folds for name in fold) == sorted(case.slide_id for case in cases)
    for fold in folds:
        rest = [case for case in cases if case.slide_id not in fold]
        assert len({case.label for case in rest}) == len(sizes)
        assert not {case.patient for case in rest} & {case.patient for case in cases if case.slide_id in fold}
