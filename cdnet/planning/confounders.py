"""Checking for differences between the classes' slides that a classifier could learn instead of the tissue."""

from pathlib import PurePath

from cdnet.cohort.confounding import confounded, imbalance
from cdnet.cohort.joining import is_frozen
from cdnet.errors import Refusal
from cdnet.graph.run import Run
from cdnet.planning.sheets import caution
from cdnet.tasks import TASKS

_MAX_REGION_GAP = 0.25


def check_confounders(run: Run) -> None:
    """Refuses uneven regions, which the user can remove, and warns of differences in how the slides were made."""
    slides = [slide for slide in run.plan.slides if slide.case]
    labels = TASKS[run.settings.task.kind].strata([slide.case.label for slide in slides if slide.case])

    if run.features:
        outlined = [bool(run.features.in_regions(slide.slide_id)) for slide in slides]
    else:
        outlined = [bool(slide.regions) for slide in slides]
    regions = imbalance(labels, outlined)
    one_class_has_none = regions.least.having == 0 and regions.most.having > 1
    if one_class_has_none or regions.gap > _MAX_REGION_GAP:
        raise Refusal(
            f"Regions are drawn on {regions}. The other slides are tiled whole, so the regions reveal the label. "
            "Draw regions on the same fraction of every class, or tile all the slides without cohort.regions."
        )

    preparations = ["a frozen section" if is_frozen(slide.slide_id, slide.tissue) else None for slide in slides]
    suffixes = [PurePath(slide.path).suffix.lower() for slide in slides]
    formats = [f"the file format {suffix}" if suffix else None for suffix in suffixes]
    for traits in (preparations, formats):
        if text := confounded(labels, traits):
            caution(run, text, first=True)
