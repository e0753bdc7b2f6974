"""The gate: whether a candidate is shown to be no worse than the model in use."""

import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import numpy as np

from cdnet.artifacts.model import ModelCard
from cdnet.artifacts.scoring import probabilities_of
from cdnet.cohort.text import normalize_name
from cdnet.errors import TooManyFailures
from cdnet.events import Event
from cdnet.executors.local import LocalExecutor
from cdnet.graph.plan import Plan, PlannedSlide
from cdnet.graph.run import Run
from cdnet.promotion.candidate import Candidate
from cdnet.promotion.known_labels import KnownLabels
from cdnet.statistics.classification import ScoredSample, paired_difference
from cdnet.statistics.estimate import Estimate
from cdnet.store import tables
from cdnet.store.uris import local_path
from cdnet.wording import count, examples

Scores = dict[str, list[float]]
"""Each class's probability, by slide id."""

ANOTHER_TARGET = "If these labels are another target, give their column its own name, and set cohort.label_column."


@dataclass(frozen=True)
class GateVerdict:
    action: Literal["promoted", "refused", "unchanged"]
    reason: str
    difference: Estimate | None = None
    """The candidate's AUC minus that of the model in use."""
    final: bool = True
    """False if the comparison could not be made, and might be made another time."""


def compare(candidate: Candidate, in_use: str, known: KnownLabels) -> GateVerdict:
    """Compares the candidate with the model at `in_use`, on the test patients that neither has learnt from."""
    run = candidate.run
    rules = run.settings.retrain
    card = ModelCard.at(in_use)
    classes = sorted(map(normalize_name, candidate.card.classes))
    if classes != sorted(map(normalize_name, card.classes)):
        reason = f"Its classes are {examples(candidate.card.classes)}, not {examples(card.classes)}."
        return GateVerdict("refused", f"{reason} {ANOTHER_TARGET}")
    if run.plan.scheme and run.plan.scheme.outer_folds:
        reason = "With outer folds it has learnt from every patient, so none is left to compare on."
        return GateVerdict("refused", reason)

    lineages = [model.learnt_from.named_by(run.plan) for model in (candidate.card, card)]
    tested = [slide for slide in candidate.slides if slide.case and slide.case.side == "test"]
    slides = [slide for slide in tested if not any(lineage.knows(slide) for lineage in lineages)]
    if problem := _too_few(slides, classes, rules.min_patients):
        return GateVerdict("refused", problem)
    old = _predict_with(run, in_use, card, slides)
    slides = [slide for slide in slides if slide.slide_id in old]
    if problem := _too_few(slides, classes, rules.min_patients):
        return GateVerdict("refused", f"The model in use could not score every test slide. {problem}", final=False)

    if new_slides := [slide for slide in slides if not known.label(slide)]:
        labels, patients = _labels_and_patients(new_slides, classes)
        auc = ScoredSample(labels, _matrix(old, new_slides), patients).headline()["auc"]
        if auc.high is not None and auc.high < 0.5:
            reason = f"The new slides' labels look swapped: the model in use has AUC {auc} on them."
            return GateVerdict("refused", reason)

    labels, patients = _labels_and_patients(slides, classes)
    new = _read_scores(candidate.predictions)
    difference = paired_difference(labels, _matrix(new, slides), _matrix(old, slides), patients)
    passed = difference.low is not None and difference.low >= -rules.margin
    return GateVerdict(
        "promoted" if passed else "refused",
        f"On {count(len(set(patients)), 'patient')} that neither has seen, its AUC minus that of the model in use is "
        f"{difference}, which {'rules' if passed else 'does not rule'} out a loss of {rules.margin:g}.",
        difference,
    )


def _too_few(slides: Sequence[PlannedSlide], classes: Sequence[str], least: int) -> str | None:
    labels, patients = _labels_and_patients(slides, classes)
    number = len(set(patients))
    if number < least:
        return (
            f"A comparison needs {least} test patients that are new to both models (retrain.min_patients), "
            f"and there are {number:,}."
        )
    for index, name in enumerate(classes):
        if len({patient for patient, label in zip(patients, labels, strict=True) if label == index}) < 2:
            return f"Fewer than two test patients that neither model has seen are of the class {name}."
    return None


def _labels_and_patients(slides: Sequence[PlannedSlide], classes: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    cases = [slide.case for slide in slides if slide.case]
    labels = np.array([classes.index(normalize_name(case.label)) for case in cases])
    return labels, [case.patient for case in cases]


def _matrix(scores: Scores, slides: Sequence[PlannedSlide]) -> np.ndarray:
    return np.array([scores[slide.slide_id] for slide in slides])


def _read_scores(predictions: str) -> Scores:
    rows = tables.read_table(local_path(predictions)).to_pylist()
    return {row["slide_id"]: probabilities_of(row) for row in rows}


def _predict_with(run: Run, model: str, card: ModelCard, slides: Sequence[PlannedSlide]) -> Scores:
    """Runs the graph of `cdnet predict`, since the model may have another encoder or tiling. Most of it is cached."""
    assert card.tiling
    tiling = card.tiling.model_copy(update={"mpp": run.settings.tiling.mpp})
    no_files = run.settings.predict.model_copy(update={"heatmaps": False, "out": None})
    plan = Plan(
        run_id=f"{run.plan.run_id}/inner/{uuid.uuid4().hex[:6]}",
        goal="predict",
        store=run.plan.store,
        aside=run.plan.aside,
        settings=run.settings.model_copy(update={"tiling": tiling, "predict": no_files}),
        slides=[slide.model_copy(update={"case": None}) for slide in slides],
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
    return _read_scores(prediction.output("predict")["predictions"])
