"""The gate: whether a run's model is shown to be no worse than the one in use."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cdnet.artifacts.model import ModelCard
from cdnet.artifacts.scoring import probabilities_of
from cdnet.cohort.text import normalize_name
from cdnet.events import Event
from cdnet.graph.plan import PlannedSlide
from cdnet.graph.run import Run
from cdnet.mil.statistics import Estimate, ScoredSample, paired_difference
from cdnet.promotion.known_labels import KnownLabels
from cdnet.stages.collect import collect
from cdnet.stages.embed import embed
from cdnet.stages.predict import predict
from cdnet.stages.pretrain import pretrain
from cdnet.stages.tile import tile
from cdnet.store import tables
from cdnet.store.uris import local_path
from cdnet.wording import count, examples

Scores = dict[str, list[float]]

ANOTHER_TARGET = "If these labels are another target, give their column its own name, and set cohort.label_column."


@dataclass(frozen=True)
class Verdict:
    passed: bool
    reason: str
    difference: Estimate | None = None
    final: bool = True
    """False if the comparison could not be made, and might be another time."""


def compare(run: Run, candidate: ModelCard, predictions: str, in_use: str, known: KnownLabels) -> Verdict:
    """`predictions` are the candidate's, and `in_use` is the other model's URI."""
    rules, holder = run.settings.retrain, ModelCard.at(in_use)
    classes = sorted(map(normalize_name, candidate.classes))
    if classes != sorted(map(normalize_name, holder.classes)):
        return Verdict(
            False, f"Its classes are {examples(candidate.classes)}, not {examples(holder.classes)}. {ANOTHER_TARGET}"
        )
    if run.plan.scheme and run.plan.scheme.outer_folds:
        return Verdict(False, "With outer folds it has learnt from every patient, so none is left to compare on.")

    new = _scores(predictions)
    seen = [card.learnt_from.named_by(run.plan) for card in (candidate, holder)]
    tested = [s for s in run.plan.slides if s.case and s.case.side == "test" and s.slide_id in new]
    slides = [slide for slide in tested if not any(lineage.knows(slide) for lineage in seen)]
    if problem := _too_few(slides, classes, rules.min_patients):
        return Verdict(False, problem)
    old = _score_with(run, in_use, holder, slides)
    slides = [slide for slide in slides if slide.slide_id in old]
    if problem := _too_few(slides, classes, rules.min_patients):
        return Verdict(False, f"The model in use could not score every test slide. {problem}", final=False)

    if fresh := [slide for slide in slides if not known.label(slide)]:
        labels, patients = _truth(fresh, classes)
        auc = ScoredSample(labels, _rows(old, fresh), patients).headline()["auc"]
        if auc.high is not None and auc.high < 0.5:
            return Verdict(False, f"The new slides' labels look swapped: the model in use has AUC {auc} on them.")

    labels, patients = _truth(slides, classes)
    difference = paired_difference(labels, _rows(new, slides), _rows(old, slides), patients)
    passed = difference.low is not None and difference.low >= -rules.margin
    return Verdict(
        passed,
        f"On {count(len(set(patients)), 'patient')} that neither has seen, its AUC less that of the model in use is "
        f"{difference}, which {'rules' if passed else 'does not rule'} out a loss of {rules.margin:g}.",
        difference,
    )


def _too_few(slides: Sequence[PlannedSlide], classes: Sequence[str], least: int) -> str | None:
    labels, patients = _truth(slides, classes)
    if (number := len(set(patients))) < least:
        return f"The test patients that neither model has seen number {number:,}, and retrain.min_patients is {least}."
    for at, name in enumerate(classes):
        if len({patient for patient, label in zip(patients, labels, strict=True) if label == at}) < 2:
            return f"Fewer than two test patients that neither model has seen are of the class {name}."
    return None


def _truth(slides: Sequence[PlannedSlide], classes: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    cases = [slide.case for slide in slides if slide.case]
    return np.array([classes.index(normalize_name(case.label)) for case in cases]), [case.patient for case in cases]


def _rows(scores: Scores, slides: Sequence[PlannedSlide]) -> np.ndarray:
    return np.array([scores[slide.slide_id] for slide in slides])


def _scores(predictions: str) -> Scores:
    rows = tables.read_table(local_path(predictions)).to_pylist()
    return {row["slide_id"]: probabilities_of(row) for row in rows}


def _score_with(run: Run, model: str, card: ModelCard, slides: Sequence[PlannedSlide]) -> Scores:
    """As `cdnet predict` would, since the model may have another encoder or tiling. Most of it is in the store."""
    assert card.tiling
    tiling = card.tiling.model_copy(update={"mpp": run.settings.tiling.mpp})
    changes: dict[str, Any] = {
        "run_id": f"{run.plan.run_id}/inner/{uuid.uuid4().hex[:6]}",
        "goal": "predict",
        "settings": run.settings.model_copy(update={"tiling": tiling}),
        "slides": [slide.model_copy(update={"case": None}) for slide in slides],
        "model": model,
        "encoders": [model],
        "shards": 1,
    }

    def listener(event: Event) -> None:
        if event.kind == "progress":
            run.progress("promote", event.done, event.total, f"{event.stage}, for the model in use")
        elif event.kind == "warning":
            run.warn(f"With the model in use: {event.text}")

    inner = Run(run.plan.model_copy(update=changes), listener)
    inner.save()
    for step in (pretrain, tile, embed, collect, predict):
        step(inner)
    return _scores(uri) if (uri := inner.result().get("predictions")) else {}
