"""Child runs. A study, or a run with several targets, tiles, packs and embeds once, and its children do the rest."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from cdnet.events import Event
from cdnet.graph.plan import Plan
from cdnet.graph.run import Run

_ROW, _TARGET = "row-{}", "target-{}"
"""What a child's id adds to its parent's."""


def runs_of_stage(run: Run, stage: str) -> Iterable[Run]:
    """Returns the runs that carry out a stage: the run itself, or its children."""
    if not run.plan.leaves_to_children(stage):
        return [run]
    if run.plan.targets:
        return target_runs(run)
    return pretraining_runs(run) if stage == "pretrain" else evaluation_runs(run)


def pretraining_runs(study: Run) -> Iterator[Run]:
    """Yields a child for each encoder in `Plan.pretrainings`."""
    for number, (name, pretrain) in enumerate(study.plan.pretrainings.items()):
        settings = study.settings.model_copy(update={"pretrain": pretrain})
        yield _child(study, study.plan, f"pretrain-{number}", name, goal="pretrain", encoders=[], settings=settings)


def evaluation_runs(study: Run) -> Iterator[Run]:
    """Yields a child for each row. The study must have its features."""
    assert study.plan.study
    for number, row in enumerate(study.plan.study.crossed):
        plan = study.plan.for_variant(row.variant)
        features = _feature_set(study, row.encoder or 0)
        yield _child(study, plan, _ROW.format(number), row.name, goal="evaluate", encoders=[], features=features)


def target_runs(run: Run) -> Iterator[Run]:
    """Yields a child for each target. The run must have its features."""
    names = [target.name for target in run.plan.targets]
    for number, target in enumerate(run.plan.targets):
        plan = run.plan.for_target(target)
        yield _child(run, plan, _TARGET.format(number), target.name, features=_feature_set(run), parent_targets=names)


def evaluation_names(plan: Plan) -> dict[str, str]:
    """Returns the name of each row of a study, or of each target, by the id of the child that evaluates it."""
    if plan.study:
        return {_child_id(plan, _ROW.format(number)): row.name for number, row in enumerate(plan.study.crossed)}
    return {_child_id(plan, _TARGET.format(number)): target.name for number, target in enumerate(plan.targets)}


def study_of_row(run_id: str) -> str | None:
    """Returns the study's id, if this is the id of one of its rows."""
    return run_id.rpartition(f"-{_ROW.format('')}")[0] or None


def _child_id(parent: Plan, suffix: str) -> str:
    return f"{parent.run_id}-{suffix}"


def _feature_set(run: Run, encoder: int = 0) -> str:
    return run.plan.features or run.output("collect")["feature_sets"][encoder]


def _child(parent: Run, plan: Plan, suffix: str, name: str, **fields: Any) -> Run:
    def name_the_child(event: Event) -> None:
        if event.stage:
            event = replace(event, text=f"{event.text} ({name})".strip())
        elif parent.plan.targets:
            event = replace(event, text=f"{name}: {event.text}")
        parent.listener(event)

    fields |= {"run_id": _child_id(parent.plan, suffix), "parent": parent.plan.run_id, "study": None}
    child = Run(plan.model_copy(update=fields), name_the_child)
    if parent.plan.features:
        child.features = parent.features
    return child
