"""The slides that were edited in the viewer, as they were before. They give the score without the edits."""

from cdnet.graph.run import Run


def unedited_run(run: Run) -> Run:
    """Returns a view of the run that has only those slides, without their edits. Nothing is recorded through it."""
    plan = run.plan
    slides = [slide.unedited() for slide in plan.slides if slide.is_edited]
    for slide in slides:
        # Features that are made without labels may be tested with any.
        slide.wanted = bool(slide.case) or not (plan.scheme or plan.model)
    view = Run(plan.model_copy(update={"slides": slides}), run.listener)
    view.store = run.store
    return view
