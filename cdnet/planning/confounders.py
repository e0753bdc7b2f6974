"""Checking for differences between the classes' slides that a classifier could learn instead of the tissue."""

from collections.abc import Sequence
from pathlib import PurePath

from cdnet.cohort.confounding import Imbalance, confounded, imbalance
from cdnet.cohort.joining import is_frozen
from cdnet.errors import Refusal
from cdnet.graph.run import Run
from cdnet.planning.sheets import caution
from cdnet.tasks import TASKS

_MAX_ANNOTATION_GAP = 0.25


def check_confounders(run: Run) -> None:
    """Refuses uneven regions or masks, and warns of differences in how the slides were made."""
    slides = [slide for slide in run.plan.slides if slide.case]
    labels = TASKS[run.settings.task.kind].strata([slide.case.label for slide in slides if slide.case])

    if run.features:
        has_regions = [bool(run.features.in_regions(slide.slide_id)) for slide in slides]
        has_edited_mask = [run.features.mask_is_edited(slide.slide_id) for slide in slides]
    else:
        has_regions = [bool(slide.regions) for slide in slides]
        has_edited_mask = [slide.mask_is_edited for slide in slides]
    if uneven := _uneven(labels, has_regions):
        raise Refusal(
            f"Regions are drawn on {uneven}. The other slides are tiled whole, so the regions reveal the label. "
            "Draw regions on the same fraction of every class, or tile all the slides without cohort.regions."
        )
    if uneven := _uneven(labels, has_edited_mask):
        raise Refusal(
            f"Masks are drawn or corrected on {uneven}. The other slides have the detected tissue, so the masks may "
            "reveal the label. Correct the same fraction of every class, or tile all the slides without cohort.masks."
        )

    # A refusal would stop a user who is part of the way through a cohort, so the viewer's edits only bring a warning.
    drawn_on = imbalance(labels, [bool(slide.strokes_content) and not slide.excluded for slide in slides])
    if drawn_on.gap > _MAX_ANNOTATION_GAP and drawn_on.most.having > 1:
        text = f"The tissue was edited in the viewer on {drawn_on}, so the edits may reveal the label."
        caution(run, f"{text} Correct every class by the same rule, or set cohort.edits=false.", first=True)

    preparations = ["a frozen section" if is_frozen(slide.slide_id, slide.tissue) else None for slide in slides]
    suffixes = [PurePath(slide.path).suffix.lower() for slide in slides]
    formats = [f"the file format {suffix}" if suffix else None for suffix in suffixes]
    for traits in (preparations, formats):
        if text := confounded(labels, traits):
            caution(run, text, first=True)


def _uneven(labels: Sequence[str], is_annotated: Sequence[bool]) -> Imbalance | None:
    """Returns the classes with the most and the fewest annotated slides, if they differ enough to reveal the label."""
    found = imbalance(labels, is_annotated)
    one_class_has_none = found.least.having == 0 and found.most.having > 1
    return found if one_class_has_none or found.gap > _MAX_ANNOTATION_GAP else None
