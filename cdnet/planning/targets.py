"""Planning a run with several targets. Each is read and checked as if it were the only one."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from cdnet.cohort.combining import CombinedSheets
from cdnet.cohort.sheet import Row
from cdnet.cohort.text import normalize_column
from cdnet.config.settings import Settings
from cdnet.errors import Refusal
from cdnet.events import Event
from cdnet.graph.plan import Plan
from cdnet.graph.run import Run
from cdnet.planning.sheets import read_sheets, rows_of
from cdnet.wording import examples

MAX_TARGETS = 50
ANY_LABEL = "labelled"
"""With several targets, the label of a slide that has one for any of them."""

SheetsByTarget = Mapping[str, CombinedSheets]


def slide_names_in(sheets: SheetsByTarget) -> list[str]:
    """Returns the slides' names as the sheets write them."""
    return [row.slide for combined in sheets.values() for row in combined.rows]


def check_targets(settings: Settings) -> None:
    names = settings.cohort.label_column
    if isinstance(names, str):
        return
    if settings.task.kind == "survival":
        raise Refusal("A survival run has one target, cohort.time_column. Leave out cohort.label_column.")
    if len(names) > MAX_TARGETS:
        raise Refusal(
            f"cohort.label_column names {len(names):,} targets, above the limit of {MAX_TARGETS}. "
            "Divide them among several runs in one project."
        )
    times_named = Counter(map(normalize_column, names))
    if repeated := [name for name in names if times_named[normalize_column(name)] > 1]:
        raise Refusal(
            f"cohort.label_column repeats a target: {examples(repeated)}. Name each once. "
            "Case and punctuation do not tell columns apart."
        )


def require_one_target(settings: Settings, reason: str) -> None:
    names = settings.cohort.targets
    if len(names) > 1:
        raise Refusal(f"{reason}, and cohort.label_column names {len(names)}: {examples(names)}. Choose one.")


def for_each_target(run: Run, step: Callable[[Run], object]) -> None:
    """Calls `step` with a single-target run for each target. With only one target, that is the run itself.

    A message that all the targets share is passed on once. Any other, and any refusal, names its targets.
    """
    if not run.plan.targets:
        step(run)
        return
    said_by = defaultdict[Event, list[str]](list)
    try:
        for target in run.plan.targets:
            heard: list[Event] = []
            alone = Run(run.plan.for_target(target), heard.append)
            alone.features = run.features
            try:
                step(alone)
            except Refusal as refusal:
                raise Refusal(f"{target.name}: {refusal}") from None
            finally:
                for event in dict.fromkeys(heard):
                    said_by[event].append(target.name)
    finally:
        for event, names in said_by.items():
            prefix = "" if len(names) == len(run.plan.targets) else f"{', '.join(names)}: "
            run.listener(replace(event, text=prefix + event.text))


def read_for_each_target(uris: Sequence[str], plan: Plan, splits: bool) -> SheetsByTarget:
    """A run that does not train needs no labels, so it reads the sheets only once."""
    names = plan.settings.cohort.targets
    if not uris:
        return {}
    if len(names) == 1:
        return {names[0]: read_sheets(uris, plan.settings, splits)}
    wanted = names if plan.targets else names[:1]
    return {name: read_sheets(uris, plan.settings.for_target(name), splits, names) for name in wanted}


def rows_for_all_targets(run: Run, slide_ids: Collection[str], sheets: SheetsByTarget, splits: bool) -> dict[str, Row]:
    """Returns each slide's row. With several targets, their labels go to the plan, and the rows get `ANY_LABEL`."""
    if not run.plan.targets:
        return rows_of(run, slide_ids, next(iter(sheets.values()), None), splits)
    targets = {target.name: target for target in run.plan.targets}
    merged: dict[str, Row] = {}

    def join(alone: Run) -> None:
        name = alone.settings.cohort.target
        for slide_id, row in rows_of(alone, slide_ids, sheets[name], splits).items():
            known = merged.setdefault(slide_id, row)
            if row.label:
                targets[name].labels[slide_id] = row.label
                if known is row or not known.label:
                    merged[slide_id] = replace(row, label=ANY_LABEL)
        run.plan.absent_patients |= alone.plan.absent_patients

    for_each_target(run, join)
    return merged
