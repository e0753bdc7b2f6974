"""The benchmark's labels show only where it says that they do."""

import cv2
import numpy as np
import pytest

from benchmarks.detail_tasks import COHORTS, FOCUS_PX, TASKS, mark


@pytest.mark.parametrize("name", COHORTS)
def test_each_label_shows_at_its_own_scale_or_place(name):
    tissue = np.random.default_rng(0).integers(140, 160, (896, 896, 3), np.uint8)
    unchanged, *others = (
        mark(tissue, {task: int(task == changed) for task in TASKS}, COHORTS[name], np.random.default_rng(1))
        for changed in (None, *TASKS)
    )
    context, detail, focus = (other.astype(np.float32) - unchanged for other in others)

    def coarse_share(change):
        return np.square(cv2.resize(change, (224, 224), interpolation=cv2.INTER_AREA)).mean() / np.square(change).mean()

    assert coarse_share(context) > 0.99
    assert coarse_share(detail) < 0.01
    assert 0 < focus.any(2).sum() < FOCUS_PX**2
