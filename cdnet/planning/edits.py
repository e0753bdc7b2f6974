"""Gives a plan's slides the edits that were saved in the viewer, and tells the user of them."""

from collections.abc import Mapping

from cdnet.graph.failures import warn_of_slides
from cdnet.graph.run import Run
from cdnet.planning.sheets import caution
from cdnet.store.edits import Edits, load_edits
from cdnet.store.keys import digest
from cdnet.wording import count, examples


def take_edits(run: Run) -> None:
    """An excluded slide keeps its label, so that the patients are split as they would be with it."""
    plan = run.plan
    saved = load_edits(run.store.storage, plan.slides) if run.settings.cohort.edits else {}
    if plan.features:
        _take_edits_of_features(run, saved)
    for slide in plan.slides:
        edits = saved.get(slide.slide_id, Edits())
        if edits.excluded:
            slide.excluded = edits.reason.strip() or "no reason was given"
        if not plan.features:
            slide.strokes = edits.strokes
            slide.strokes_content = _content(edits)

    drawn_on = [slide.slide_id for slide in plan.slides if slide.strokes_content and not slide.excluded]
    excluded = {slide.slide_id: slide.excluded for slide in plan.slides if slide.excluded}
    if drawn_on:
        run.note(f"The tissue of {count(len(drawn_on), 'slide')} was edited in the viewer: {examples(drawn_on)}")
    warn_of_slides(run, excluded, "is excluded", table=None if plan.features else "slides")
    if (drawn_on or excluded) and not plan.features:
        run.note("To run without the viewer's edits, set cohort.edits=false.")


def _take_edits_of_features(run: Run, saved: Mapping[str, Edits]) -> None:
    """Features keep the edits that they were made with. Of later edits, only an exclusion can apply to them."""
    outdated = []
    for slide in run.plan.slides:
        if made_with := run.features.edited.get(slide.slide_id):
            slide.strokes_content = made_with.strokes
            slide.excluded = made_with.excluded
        edits = saved.get(slide.slide_id, Edits())
        # A store that knows nothing of the slide has no say, since the features may come from another store.
        is_decided = edits.number or not run.settings.cohort.edits
        if is_decided and not edits.excluded and (slide.excluded or slide.strokes_content != _content(edits)):
            outdated.append(slide.slide_id)
    if outdated:
        caution(
            run,
            f"The features of {count(len(outdated), 'slide')} were made with other edits than this run asks for, and "
            f"are used as they are: {examples(outdated)}. Give the slides in place of --features.",
        )


def _content(edits: Edits) -> str | None:
    return digest(edits.strokes) if edits.strokes else None
