"""The gate: whether a candidate is shown to be no worse than the model in use."""

import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import pyarrow as pa

from cdnet.artifacts.model import ModelCard
from cdnet.artifacts.scoring import rows_for
from cdnet.errors import TooManyFailures
from cdnet.events import Event
from cdnet.executors.local import LocalExecutor
from cdnet.graph.plan import Plan, PlannedSlide
from cdnet.graph.run import Run
from cdnet.promotion.candidate import Candidate
from cdnet.promotion.known_labels import KnownLabels
from cdnet.statistics.estimate import TITLES, Estimate
from cdnet.store import tables
from cdnet.store.uris import local_path
from cdnet.tasks.base import Task
from cdnet.wording import count, examples

ANOTHER_TARGET = "If these labels are another target, give their column its own name, and set cohort.label_column."


@dataclass(frozen=True)
class GateVerdict:
    action: Literal["promoted", "refused", "unchanged"]
    reason: str
    difference: Estimate | None = None
    """The candidate's main metric minus that of the model in use."""
    final: bool = True
    """False if the comparison could not be made, and might be made another time."""


def compare(candidate: Candidate, in_use: str, known: KnownLabels) -> GateVerdict:
    """Compares the candidate with the model at `in_use`, on the test patients that neither has learnt from."""
    run = candidate.run
    rules = run.settings.retrain
    card = ModelCard.at(in_use)
    task, old_task = candidate.card.task, card.task
    if not task.asks_the_same(old_task):
        reason = f"Its classes are {examples(task.classes)}, not {examples(old_task.classes)}."
        if task.settings.kind != old_task.settings.kind:
            reason = f"Its task is {task.settings.kind}, not {old_task.settings.kind}."
        return GateVerdict("refused", f"{reason} {ANOTHER_TARGET}")
    read = {*run.settings.cohort.covariates, *run.settings.cohort.subgroups}
    if unread := [covariate.name for covariate in card.covariates if covariate.name not in read]:
        reason = f"The model in use needs {examples(unread)}. To compare with it, list them in cohort.subgroups."
        return GateVerdict("refused", reason, final=False)
    if run.plan.scheme and run.plan.scheme.outer_folds:
        reason = "With outer folds it has learnt from every patient, so none is left to compare on."
        return GateVerdict("refused", reason)
    if candidate.edits_problem:
        reason = f"It could not be scored on the test slides without the viewer's edits. {candidate.edits_problem}"
        return GateVerdict("refused", reason, final=False)

    lineages = [model.learnt_from.named_by(run.plan) for model in (candidate.card, card)]
    tested = [slide for slide in candidate.slides if slide.case and slide.case.side == "test"]
    slides = [slide for slide in tested if not any(lineage.knows(slide) for lineage in lineages)]
    if problem := _too_few(slides, task, rules.min_patients):
        return GateVerdict("refused", problem)
    old = _predict_with(run, in_use, card, slides)
    scored = set(old["slide_id"].to_pylist())
    slides = [slide for slide in slides if slide.slide_id in scored]
    if problem := _too_few(slides, task, rules.min_patients):
        return GateVerdict("refused", f"The model in use could not score every test slide. {problem}", final=False)

    title = TITLES[task.metric]
    if new_slides := [slide.slide_id for slide in slides if not known.label(slide)]:
        score = old_task.sample(rows_for(old, new_slides)).metrics([task.metric])[task.metric]
        if score.high is not None and score.high < task.CHANCE:
            reason = f"The new slides' labels look swapped: the model in use has {title} {score} on them."
            return GateVerdict("refused", reason)

    slide_ids = [slide.slide_id for slide in slides]
    new = rows_for(tables.read_table(local_path(candidate.predictions)), slide_ids)
    difference = task.sample(new).minus(old_task.sample(rows_for(old, slide_ids)), task.metric)
    passed = difference.low is not None and difference.low >= -rules.margin
    patients = count(len(new["patient_id"].unique()), "patient")
    return GateVerdict(
        "promoted" if passed else "refused",
        f"On {patients} that neither has seen, its {title} minus that of the model in use is "
        f"{difference}, which {'rules' if passed else 'does not rule'} out a loss of {rules.margin:g}.",
        difference,
    )


def _too_few(slides: Sequence[PlannedSlide], task: Task, least: int) -> str | None:
    cases = [slide.case for slide in slides if slide.case]
    number = len({case.patient for case in cases})
    if number < least:
        return (
            f"A comparison needs {least} test patients that are new to both models (retrain.min_patients), "
            f"and there are {number:,}."
        )
    for name in task.classes:
        if len({case.patient for case in cases if case.label == name}) < 2:
            return f"Fewer than two test patients that neither model has seen are of the class {name}."
    return None


def _predict_with(run: Run, model: str, card: ModelCard, slides: Sequence[PlannedSlide]) -> pa.Table:
    """Runs the graph of `cdnet predict`, since the model may have another encoder or tiling. Most of it is cached."""
    assert card.tiling
    tiling = card.tiling.model_copy(update={"mpp": run.settings.tiling.mpp})
    no_files = run.settings.predict.model_copy(update={"heatmaps": False, "report": False, "out": None})
    plan = Plan(
        run_id=f"{run.plan.run_id}/inner/{uuid.uuid4().hex[:6]}",
        goal="predict",
        store=run.plan.store,
        aside=run.plan.aside,
        settings=run.settings.model_copy(update={"tiling": tiling, "predict": no_files}),
        slides=[slide.model_copy(update={"case": card.task.spell(slide.case)}) for slide in slides if slide.case],
        model=model,
        encoders=[model],
    )

    def listener(event: Event) -> None:
        if event.kind == "progress":
            run.progress("promote", event.done, event.total, f"{event.stage}, for the model in use")
        elif event.kind == "warning":
            run.warn(f"With the model in use: {event.text}")

    prediction = Run(plan, listener)
    prediction.save()
    with suppress(TooManyFailures):  # The caller counts the slides that were scored.
        LocalExecutor(prediction).execute(plan.stages)
    return tables.read_table(local_path(prediction.output("predict")["predictions"]))
