"""A short run of benchmarks/coverage.py, with several slides a patient."""

import numpy as np
import pytest

from benchmarks.coverage import TASKS, Scenario, coverage


@pytest.mark.parametrize("task", TASKS)
def test_intervals_cover_the_truth_about_95_times_in_100(task):
    scenario = Scenario(several_slides=True, skewed=False, strong=False)
    found = coverage(TASKS[task], scenario, patients=100, repeats=200, population=50_000)
    # Each figure has a standard error of 1.5.
    assert min(found.values()) >= 90, found
    assert 92 <= np.mean(list(found.values())) <= 98, found
