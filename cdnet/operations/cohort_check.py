"""Working out the cohort and split that a run would have, from the sheets and the slides' names alone."""

import gc
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cdnet.cohort.given import GivenSplit
from cdnet.cohort.matching import slides_named
from cdnet.cohort.splits import Case
from cdnet.errors import Refusal
from cdnet.events import Listener
from cdnet.graph.plan import Plan, PlannedSlide
from cdnet.graph.run import Run
from cdnet.planning import split
from cdnet.planning.prepare import describe
from cdnet.planning.request import Request, new_plan
from cdnet.planning.targets import read_for_each_target, rows_for_all_targets, slide_names_in
from cdnet.slide_io import inventory
from cdnet.slides.discover import MAX_SLIDES
from cdnet.tasks import task_for


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A large cohort is millions of objects with no cycles. Not searching them saves a fifth of the time."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@_without_garbage_collection()
def check_cohort(request: Request, listener: Listener) -> dict[str, Any]:
    """Returns the result of `cdnet cohort`. No slide is read or fetched, and nothing is stored."""
    plan = new_plan(request)
    run = Run(plan, listener)
    sheets = read_for_each_target(request.sheets, plan, splits=True)
    if request.slides:
        files = inventory.find(request.slides, request.settings.storage, run.warn, slide_names_in(sheets))
        slide_ids = [file.slide_id for file in files]
    else:
        slide_ids = slides_named(next(iter(sheets.values())).rows)
        if not slide_ids:
            raise Refusal("The sheets name patients and no slides. Add --slides, or a manifest or a sheet of slides.")
    if len(slide_ids) > MAX_SLIDES:
        raise Refusal(f"The sheets name {len(slide_ids):,} slides, above the limit of {MAX_SLIDES:,}.")
    rows = rows_for_all_targets(run, slide_ids, sheets, splits=True)
    given = split.sheet_split(run, rows)
    plan.slides = [PlannedSlide(slide_id=name, content=f"unread {name}") for name in slide_ids]
    describe(run, rows, splits=True)
    split.split_cohort(run, given, request.project, lambda: None, record=False)
    if not plan.targets:
        return _result(plan, given)
    targets = {target.name: _result(plan.for_target(target), given) for target in plan.targets}
    return {"project": plan.project, "split": str(plan.scheme), "targets": targets}


def _result(plan: Plan, given: GivenSplit | None) -> dict[str, Any]:
    cases = [slide.case for slide in plan.slides if slide.case]
    cohort = list(map(_cohort_row, cases))
    counts: dict[str, Counter[str]] = {}
    task = task_for(cases, plan.settings)
    strata = task.strata([case.label for case in cases])
    for name, label in sorted(zip((row["split"] for row in cohort), strata, strict=True)):
        counts.setdefault(name, Counter())[label] += 1
    return {
        "target": plan.target,
        "task": plan.settings.task.kind,
        "positive_class": task.positive_class,
        "project": plan.project,
        "split": str(plan.scheme),
        "counts": counts,
        "crossing_patients": given.crossing if given else {},
        "cohort": cohort,
        "warnings": plan.warnings,
    }


def _cohort_row(case: Case) -> dict[str, Any]:
    return {
        "slide_id": case.slide_id,
        "patient_id": case.patient,
        "site": case.site,
        "label": case.label,
        "split": "val" if case.validates else case.side,
    }
