"""The rough time and disk that training and testing the slide classifiers takes."""

from typing import NamedTuple

import numpy as np

from cdnet.mil.recipes import recipes_for
from cdnet.tasks.base import Task

_WIDTH = 1536
_PATCH_SECONDS = {"light_attention": 10e-6, "dsmil": 14e-6, "gated_attention": 50e-6}
"""A core's time for one patch of `_WIDTH` features, forward only."""
_OTHER_PATCH_SECONDS = 25e-6
_STEP_OVER_FORWARD = 2.6
_LOADING_SECONDS = 50e-6
_STEP_SECONDS = 3e-4
_START_SECONDS = 20


class CohortSize(NamedTuple):
    slides: int
    patches: int
    """In all the slides."""
    width: int


def core_seconds(size: CohortSize, task: Task, outer_folds: int, has_sites: bool, on_gpu: bool) -> float:
    """With a GPU, the arithmetic is taken to be free."""
    mil = task.mil
    members = mil.folds * mil.seeds * outer_folds
    holds_out_sites = has_sites and mil.site_folds > 0
    # These count how often each slide is trained on in one epoch, and how often it is scored whole.
    trained = members * (1.7 if holds_out_sites else 0.64)
    scored = members * (0.7 if holds_out_sites else 0.36)

    bag = size.patches / max(1, size.slides)
    per_slide = bag * _LOADING_SECONDS * size.width / _WIDTH
    for recipe in recipes_for(task, np.full(max(1, size.slides), bag)):
        per_patch = 0 if on_gpu else _PATCH_SECONDS.get(recipe.network, _OTHER_PATCH_SECONDS) * size.width / _WIDTH
        in_a_step = min(bag, recipe.sub_bag or bag)
        per_slide += recipe.epochs * trained * (_STEP_OVER_FORWARD * in_a_step * per_patch + _STEP_SECONDS)
        per_slide += scored * bag * per_patch
    return _START_SECONDS + size.slides * per_slide


def scratch_bytes(size: CohortSize) -> int:
    """The size of the trainer's copy of the features, which is in half precision for a large cohort."""
    numbers = size.patches * size.width
    return numbers * (2 if numbers > 2**28 else 4)
