"""Scores slides with a stored model, and flags those on which it should not be trusted."""

from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np
import pyarrow as pa

from cdnet.artifacts import assessment, model, prediction_tables, scoring, without_edits
from cdnet.artifacts.assessing import Assessor
from cdnet.artifacts.feature_set import Features
from cdnet.artifacts.maps import slide_rows
from cdnet.artifacts.prediction_tables import FILES, focus_check, unscored_row
from cdnet.artifacts.run_features import each_bag, features_of, origin_of
from cdnet.artifacts.slide_bags import Group, bag_of_each, colour_of_bag, covariates_of_bag, group_slides
from cdnet.artifacts.slide_table import Row, excluded_columns
from cdnet.artifacts.unjudged import UNJUDGED, has_unjudged_patches
from cdnet.cohort.joining import unfit_for_patient
from cdnet.cohort.matching import short_name
from cdnet.cohort.tcga import barcode
from cdnet.cohort.text import normalize_name
from cdnet.errors import Refusal
from cdnet.graph.failures import warn_of_slides
from cdnet.graph.plan import PlannedSlide
from cdnet.graph.results import TaskResult, tally_one
from cdnet.graph.run import Run
from cdnet.graph.stage import Folder, Stage
from cdnet.mil.reference import Reference
from cdnet.mil.trust import Checks, Trust
from cdnet.store import tables
from cdnet.store.keys import digest, file_digest
from cdnet.store.uris import join, local_paths
from cdnet.tasks.base import Task
from cdnet.tasks.predictions import Predictions
from cdnet.wording import count, examples

VERSION = 8


class Predicted(TypedDict):
    """The output also has the other `prediction_tables.FILES` and, with labels, `assessment` and the metrics."""

    predictions: str
    model: str
    flagged: dict[str, str]
    """Why not to trust each flagged slide."""
    unchecked: list[str]
    """The checks that could not be made."""
    task: str
    positive_class: str | None


class _Scored(NamedTuple):
    """What the model and its baselines say of each slide."""

    model: Predictions
    baselines: dict[str, Predictions]
    attention_spread: np.ndarray
    trusts: list[Trust]
    predict: without_edits.Predict


class _Job(NamedTuple):
    """The output's key, and the function that writes it if the store lacks it."""

    key: str
    write: Callable[[Path], dict[str, Any]]
    task: Task
    unscored: list[Row]


class PredictStage(Stage[Predicted]):
    resources = "cpu"
    folders = {"predict": Folder("predictions", keep="always")}
    unit = "slides"

    def run(self, run: Run) -> TaskResult:
        job = _job(run)
        output, computed = run.store.ensure("predict", job.key, job.write)

        verdicts = tables.read_table(output.path(scoring.PREDICTIONS)).select(["slide_id", "flagged", "reason"])
        flagged = {row["slide_id"]: row["reason"] for row in verdicts.to_pylist() if row["flagged"]}
        for omission in output.facts["omissions"]:
            run.warn(omission)
        warn_of_slides(run, flagged, "is flagged", "predictions")
        results: dict[str, Any] = {name: output.uri(file) for name, file in FILES.items()}
        results["model"] = run.plan.model
        results["flagged"] = flagged | {row["slide_id"]: row["reason"] for row in job.unscored}
        results["unchecked"] = output.facts["omissions"]
        results |= {"task": job.task.settings.kind, "positive_class": job.task.positive_class}
        if output.facts["scores"]:
            results["assessment"] = output.uri(assessment.FILE)
        return TaskResult(work=tally_one(computed), results=results | output.facts["scores"])

    def needs_worker(self, run: Run) -> bool:
        return run.store.find("predict", _job(run.quiet()).key) is None


STAGE = PredictStage()


def _job(run: Run) -> _Job:
    """Checks that the model fits the features, and scores nothing yet."""
    assert run.plan.model
    uri = run.plan.model
    features = features_of(run)
    card = model.ModelCard.at(uri)
    task = card.task
    if run.plan.features:
        card.check_features(uri, origin_of(run), features.tiling, run.warn)
        card.check_classifier(uri)
    slides = [slide for slide in run.plan.slides if slide.slide_id in features.bags and not slide.excluded]
    splits = _splits(run, card, slides)
    rows = slide_rows(features)
    focus = [focus_check(rows.get(slide.slide_id, {})) for slide in slides]
    unscored = _unscored(run, features, rows.values())
    set_aside = _set_aside(run, slides, unscored)
    classifier, reference_file = local_paths([join(uri, model.CLASSIFIER), join(uri, model.REFERENCE)])

    def write(folder: Path) -> dict[str, Any]:
        reference = Reference.load(reference_file) if reference_file.is_file() else None
        checks = Checks.of(reference, card.rows_per_tile(uri), card.within_regions, run.settings.predict)
        if reference and not reference.unjudged and has_unjudged_patches(features, checks.rows_per_tile):
            raise Refusal(f"The model learnt from tissue only, but these features {UNJUDGED}. Give the slides instead.")
        scored = _score(run, slides, set_aside, card, classifier, checks)
        table = scoring.slide_table(task, slides, splits, scored.model, scored.attention_spread)
        table = prediction_tables.with_trust(table, scored.trusts, focus)
        counts = [slide.slide_id not in set_aside for slide in slides]
        counted = list(compress(slides, counts)), list(compress(splits, counts))
        patients = scoring.patient_table(task, *counted, scored.model[np.array(counts, bool)])
        prediction_tables.write(folder, table, patients, unscored, set_aside, task.positive_class)
        regions_known = all(features.in_regions(slide.slide_id) is not None for slide in slides)
        return {
            "scores": _assess(run, slides, splits, card, scored, patients, folder),
            "omissions": checks.omissions(card.members, regions_known=regions_known),
        }

    inputs = []
    for slide in slides:
        name = slide.slide_id
        about = slide.patient, slide.case, slide.clinical, features.colours.get(name)
        inputs.append((name, features.bags[name].content, features.in_regions(name), *about))
    model_files = [file_digest(file) for file in (classifier, reference_file) if file.is_file()]
    limits = run.settings.predict.model_dump(include={"min_tiles", "false_alarms", "max_disagreement"})
    subgroups = run.settings.cohort.subgroups
    edits = without_edits.key_parts(run, _tested(run, card))
    key = digest(VERSION, inputs, focus, splits, unscored, set_aside, card, model_files, limits, subgroups, *edits)
    return _Job(key, write, task, unscored)


def _splits(run: Run, card: model.ModelCard, slides: Sequence[PlannedSlide]) -> list[str]:
    """Returns `train` for each slide that the model learnt from, `test` for any other with a label, and else `new`."""
    learnt_from = card.learnt_from.named_by(run.plan)
    splits = []
    seen = []
    for slide in slides:
        if learnt_from.knows(slide):
            splits.append("train")
            seen.append(slide.slide_id)
        else:
            splits.append("test" if slide.case else "new")
    if seen:
        run.warn(
            f"The model learnt from {len(seen):,} of these slides, or from patients with the same ids: "
            f"{examples(seen)}. They are left out of the metrics. If those are other people, give the ids a prefix."
        )
    return splits


def _tested(run: Run, card: model.ModelCard) -> list[PlannedSlide]:
    """Returns the labelled slides that are new to the model, including those that were excluded or have no features."""
    learnt_from = card.learnt_from.named_by(run.plan)
    return [slide for slide in run.plan.slides if slide.case and not learnt_from.knows(slide)]


def _unscored(run: Run, features: Features, slides: Iterable[Row]) -> list[Row]:
    """Returns a row for each slide that ended empty or failed, or was excluded."""
    lost = [row for row in slides if row["status"] != "ok"]
    lost += [{"slide_id": name, "status": "empty", "reason": "its features have no tiles."} for name in features.empty]
    listed = {row["slide_id"] for row in lost}
    for slide in run.plan.slides:
        if slide.excluded and slide.slide_id not in listed:  # It was excluded after its features were made.
            lost.append({"slide_id": slide.slide_id, **excluded_columns(slide.excluded)})
    planned = {slide.slide_id: slide.patient for slide in run.plan.slides}
    # A plan for stored features lists only the slides that have some.
    absent = {normalize_name(short_name(name)): patient for name, patient in run.plan.absent_patients.items()}

    def patient_of(slide_id: str) -> str | None:
        named = planned.get(slide_id) or absent.get(normalize_name(slide_id))
        code = barcode(slide_id)
        if named or not code:
            return named
        return absent.get(normalize_name(code.slide), code.patient)

    return [unscored_row(row, patient_of(row["slide_id"])) for row in lost]


def _set_aside(run: Run, scored: Sequence[PlannedSlide], unscored: Sequence[Row]) -> dict[str, str]:
    """Returns `normal-tissue` or `frozen` for each slide that does not count towards its patient's prediction.

    These are the slides that would not get their patient's label in training. A slide with a label of its own counts,
    and so do the frozen sections of a patient who has no other slide.
    """
    slides = {slide.slide_id: slide for slide in run.plan.slides}
    for row in unscored:
        name = row["slide_id"]
        slides.setdefault(name, PlannedSlide(slide_id=name, content="", patient=row["patient_id"]))
    unfit = {}
    for name in [slide.slide_id for slide in scored] + [row["slide_id"] for row in unscored]:
        slide = slides[name]
        kind = unfit_for_patient(name, slide.tissue, run.settings.cohort.keep_frozen)
        if kind and slide.patient and not slide.case:
            unfit[name] = kind
    with_fit_slide = {slide.patient for slide in scored if slide.slide_id not in unfit}
    set_aside = {
        name: kind for name, kind in unfit.items() if kind != "frozen" or slides[name].patient in with_fit_slide
    }
    if set_aside:
        run.note(
            f"{count(len(set_aside), 'normal-tissue or frozen slide')} left out of the figures by patient "
            f"(see cohort.keep_frozen): {examples(sorted(set_aside))}"
        )
    return set_aside


def _score(
    run: Run,
    slides: Sequence[PlannedSlide],
    set_aside: Collection[str],
    card: model.ModelCard,
    classifier: Path,
    checks: Checks,
) -> _Scored:
    from cdnet.mil import classifier_file
    from cdnet.mil.ensemble import BASELINES, COLOUR, COVARIATES, MODEL

    task = card.task
    features = features_of(run)
    ensemble = classifier_file.load(classifier)
    groups = group_slides(slides, task, set_aside)
    calibrations = card.baselines | {MODEL: card.calibration}
    if not features.colours:
        calibrations.pop(BASELINES[COLOUR], None)
    logits = {name: np.zeros((len(groups), task.outputs)) for name in calibrations}
    spreads = np.zeros(len(groups))
    trusts: dict[int, Trust] = {}
    for index, bag in each_bag(run, groups):
        if bag.shape[1] != ensemble.width:
            raise Refusal(f"The model takes {ensemble.width} features for each patch, and these have {bag.shape[1]}.")
        group = groups[index]
        inputs = {COVARIATES: covariates_of_bag(group, card.covariates)}
        if features.colours:
            inputs[COLOUR] = colour_of_bag(group, features)
        score = ensemble.score(bag, inputs=inputs)
        for name in calibrations:
            logits[name][index] = score.by_member[name].mean(0)
        spreads[index] = score.attention_spread
        # With these weights, the most probable class is also the one that the decision threshold gives.
        votes = task.probabilities(card.calibration, np.vstack([score.logits, score.by_member[MODEL]]))
        votes /= card.calibration.cutoffs or 1
        votes /= votes.sum(1, keepdims=True)
        in_regions = features.in_regions(group[0].slide_id)
        trusts[index] = checks.apply(bag, score.attention, votes[1:], votes[0].argmax(), in_regions)
        for covariate in card.covariates:
            value = next(filter(None, (slide.clinical.get(covariate.name) for slide in group)), None)
            trusts[index].reasons.extend(filter(None, [covariate.doubt(value)]))
        run.progress("predict", len(trusts), len(groups))
    bag_of = bag_of_each(slides, groups)
    methods = {name: task.predict(calibration, logits[name][bag_of]) for name, calibration in calibrations.items()}

    def predict(_: Group, bag: np.ndarray, covariates: np.ndarray) -> Predictions:
        return task.predict(card.calibration, ensemble.score(bag, inputs={COVARIATES: covariates}).logits[None])

    return _Scored(methods.pop(MODEL), methods, spreads[bag_of], [trusts[index] for index in bag_of], predict)


def _assess(
    run: Run,
    slides: Sequence[PlannedSlide],
    splits: Sequence[str],
    card: model.ModelCard,
    scored: _Scored,
    patients: pa.Table,
    folder: Path,
) -> dict[str, Any]:
    """Writes the assessment of the test slides, and returns its metrics. Without test slides there are none."""
    rows = [row for row, split in enumerate(splits) if split == "test"]
    if not rows:
        return {}
    assessor = Assessor(card.task, [slides[row] for row in rows], scored.model[rows])
    others = {name: predictions[rows] for name, predictions in scored.baselines.items()}
    found = assessor.assess(card, others, patients, scored.attention_spread[rows], run.settings.cohort.subgroups)
    headline = {slides[row].slide_id: scored.model[[row]] for row in rows}
    found.test_edits = without_edits.assess(run, card, _tested(run, card), headline, scored.predict, folder)
    (folder / assessment.FILE).write_bytes(found.dump())
    return found.results()
