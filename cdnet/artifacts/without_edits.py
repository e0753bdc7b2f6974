"""Scores the test slides as they were before the viewer's edits, which may have been chosen by their errors."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from cdnet.artifacts import scoring
from cdnet.artifacts.assessment import EditedTests
from cdnet.artifacts.model import ModelCard
from cdnet.artifacts.run_features import each_bag, features_of
from cdnet.artifacts.slide_bags import Group, bag_of_each, covariates_of_bag, group_slides
from cdnet.errors import Refusal
from cdnet.graph.plan import PlannedSlide
from cdnet.graph.run import Run
from cdnet.tasks.predictions import Predictions
from cdnet.wording import count

FILE = "unedited_predictions.parquet"

Predict = Callable[[Group, np.ndarray, np.ndarray], Predictions]
"""Returns the test prediction of one group of slides, given its bag and its covariates."""


def key_parts(run: Run, tested: Sequence[PlannedSlide]) -> list[object]:
    """Returns what the score without edits adds to a cache key. Without edits, that is nothing."""
    edited = [slide for slide in tested if slide.is_edited]
    bags = features_of(run).without_edits.bags if edited else {}
    parts: list[object] = []
    for slide in edited:
        bag = bags.get(slide.slide_id)
        parts.append((slide.case, slide.clinical, bool(slide.excluded), bag.content if bag else None))
    return parts


def assess(
    run: Run,
    card: ModelCard,
    tested: Sequence[PlannedSlide],
    headline: Mapping[str, Predictions],
    predict: Predict,
    folder: Path,
) -> EditedTests | None:
    """Writes the predictions without edits, and returns their score. Returns None if no test slide was edited.

    `tested` includes the excluded slides. `headline` has the prediction of each slide that the run has scored.
    """
    edited = [slide for slide in tested if slide.is_edited]
    if not edited:
        return None
    excluded = sum(bool(slide.excluded) for slide in edited)
    found = EditedTests(edited=len(edited) - excluded, excluded=excluded)
    view = Run(run.plan, run.listener)
    view.features = features = features_of(run).without_edits
    slides = [slide for slide in tested if slide.slide_id in features.bags]
    found.unscored = sum(slide.slide_id not in features.bags for slide in edited)
    task = card.task
    try:
        _check(card, slides)
        groups = group_slides(slides, task)
        edited_patients = {scoring.patient_of(slide) for slide in edited}
        changed = [group for group in groups if _is_changed(group, edited_patients, task.mil.bag)]
        by_first_slide = dict(headline)
        for index, bag in each_bag(view, changed):
            group = changed[index]
            by_first_slide[group[0].slide_id] = predict(group, bag, covariates_of_bag(group, card.covariates))
    except Refusal as refusal:
        found.problem = str(refusal)
        return found

    rows = [by_first_slide[group[0].slide_id] for group in groups]
    by_bag = Predictions(np.vstack([row.values for row in rows]), np.vstack([row.cutoffs for row in rows]))
    no_spread = np.full(len(slides), np.nan)
    table = scoring.slide_table(task, slides, ["test"] * len(slides), by_bag[bag_of_each(slides, groups)], no_spread)
    pq.write_table(table, folder / FILE)
    found.slides = len(slides)
    found.without_edits = task.sample(table).metrics([task.metric])[task.metric]
    return found


def _is_changed(group: Group, edited_patients: set[str | None], bag: str) -> bool:
    """A patient's bag also changes by losing a slide that had no tissue before its edits."""
    return scoring.patient_of(group[0]) in edited_patients if bag == "patient" else group[0].is_edited


def _check(card: ModelCard, slides: Sequence[PlannedSlide]) -> None:
    if not slides:
        raise Refusal("No test slide has features without the edits.")
    labels = [slide.case.label for slide in slides if slide.case]
    if card.classes and (unknown := sum(label not in card.classes for label in labels)):
        raise Refusal(f"The model does not know the class of {count(unknown, 'excluded test slide')}.")
