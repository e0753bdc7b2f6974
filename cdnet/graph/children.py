"""A study's child runs. The study tiles, packs and embeds once, and its children pre-train and evaluate."""

from dataclasses import replace
from typing import Any

from cdnet.events import Event
from cdnet.graph.order import STAGES, Command, runs_in_children
from cdnet.graph.run import Run


def runs_of_stage(run: Run, stage: str) -> list[Run]:
    """Returns the runs that carry out a stage: the run itself, or the children of a study."""
    if not runs_in_children(run.plan.goal, stage):
        return [run]
    return evaluation_runs(run) if STAGES[stage] == "evaluation" else pretraining_runs(run)


def pretraining_runs(study: Run) -> list[Run]:
    """Returns a child for each encoder in `Plan.pretrainings`."""
    children = []
    for number, (name, pretrain) in enumerate(study.plan.pretrainings.items()):
        settings = study.settings.model_copy(update={"pretrain": pretrain})
        children.append(_child(study, f"pretrain-{number}", name, "pretrain", settings=settings))
    return children


def evaluation_runs(study: Run) -> list[Run]:
    """Returns a child for each row. The study must have embedded its slides."""
    assert study.plan.study
    rows = zip(study.plan.study.names, study.output("collect")["feature_sets"], strict=True)
    return [
        _child(study, f"row-{number}", name, "evaluate", features=feature_set)
        for number, (name, feature_set) in enumerate(rows)
    ]


def _child(study: Run, suffix: str, encoder: str, goal: Command, **fields: Any) -> Run:
    def name_the_encoder(event: Event) -> None:
        if event.stage:
            event = replace(event, text=f"{event.text} ({encoder})".strip())
        study.listener(event)

    study_id = study.plan.run_id
    fields |= {"run_id": f"{study_id}-{suffix}", "parent": study_id, "goal": goal, "encoders": [], "study": None}
    return Run(study.plan.model_copy(update=fields), name_the_encoder)
