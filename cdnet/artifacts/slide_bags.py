"""Which slides form one bag, and each bag's label, covariates and colour."""

import warnings
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from cdnet.artifacts.feature_set import Features
from cdnet.artifacts.scoring import patient_of
from cdnet.cohort.splits import Case
from cdnet.errors import Refusal
from cdnet.graph.plan import PlannedSlide
from cdnet.mil.covariates import Covariate, encode
from cdnet.tasks.base import Task
from cdnet.wording import examples

Group = list[PlannedSlide]
"""The slides of one bag."""


def group_slides(slides: Sequence[PlannedSlide], task: Task, apart: Collection[str] = ()) -> list[Group]:
    """With `mil.bag=patient`, a patient's slides in one split form a bag. A slide in `apart` is a bag of its own."""
    groups = defaultdict(list)
    for slide in slides:
        patient = patient_of(slide)
        is_shared = task.mil.bag == "patient" and patient and slide.slide_id not in apart
        split = (slide.case.side, slide.case.validates) if slide.case else ("", False)
        groups[(patient, split) if is_shared else slide.slide_id].append(slide)
    return list(groups.values())


def bag_of_each(slides: Sequence[PlannedSlide], groups: Sequence[Group]) -> np.ndarray:
    """Returns the index of each slide's bag."""
    numbers = {slide.slide_id: number for number, group in enumerate(groups) for slide in group}
    return np.array([numbers[slide.slide_id] for slide in slides], int)


def case_of_bag(group: Group, task: Task) -> Case:
    cases = [slide.case for slide in group if slide.case]
    label = task.patient_label([case.label for case in cases])
    if label is None:
        raise Refusal(
            f"mil.bag=patient needs one label for each patient, but the slides of {cases[0].patient} have "
            f"{examples(sorted({case.label for case in cases}))}. Correct the sheet, or set mil.bag=slide."
        )
    return replace(cases[0], label=label)


def covariates_of_bag(group: Group, covariates: Sequence[Covariate]) -> np.ndarray:
    """Returns (D,): the mean over the slides that have each value, or NaN if none has."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return np.nanmean([encode(covariates, slide.clinical, slide.slide_id) for slide in group], 0)


def colour_of_bag(group: Group, features: Features) -> np.ndarray:
    """Returns (6,): the means and standard deviations of red, green and blue over all the patches of these slides."""
    means, deviations = np.hsplit(np.array([features.colours[slide.slide_id] for slide in group]), 2)
    patches = [features.bags[slide.slide_id].rows for slide in group]
    mean = np.average(means, 0, patches)
    variance = np.average(deviations**2 + (means - mean) ** 2, 0, patches)
    return np.concatenate([mean, np.sqrt(variance)])
