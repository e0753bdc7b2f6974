"""Classifies slides with a stored model, and flags those on which it should not be trusted."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import pyarrow as pa

from cdnet.artifacts import model, prediction_tables, scoring
from cdnet.artifacts.feature_set import Features
from cdnet.artifacts.maps import slide_rows
from cdnet.artifacts.prediction_tables import FILES, Row, unscored_row
from cdnet.artifacts.run_features import each_bag, features_of, origin_of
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
from cdnet.wording import count, examples

VERSION = 5


class Predicted(TypedDict):
    """The output also has the other `prediction_tables.FILES`, and the metrics if slides have labels."""

    predictions: str
    model: str
    flagged: dict[str, str]
    """Why not to trust each flagged slide."""
    unchecked: list[str]
    """The checks that could not be made."""
    positive_class: str | None


class PredictStage(Stage[Predicted]):
    resources = "cpu"
    folders = {"predict": Folder("predictions", keep="always")}
    unit = "slides"

    def run(self, run: Run) -> TaskResult:
        assert run.plan.model
        uri = run.plan.model
        features = features_of(run)
        card = model.ModelCard.at(uri)
        if run.plan.features:
            card.check_features(origin_of(run), features.tiling, run.warn)
            card.check_classifier(uri)
        slides = [slide for slide in run.plan.slides if slide.slide_id in features.bags]
        splits = _splits(run, card, slides)
        unscored = _unscored(run, features)
        set_aside = _set_aside(run, slides, unscored)
        classifier, reference_file = local_paths([join(uri, model.CLASSIFIER), join(uri, model.REFERENCE)])

        def write(folder: Path) -> dict[str, Any]:
            reference = Reference.load(reference_file) if reference_file.is_file() else None
            checks = Checks.of(reference, card.rows_per_tile(uri), card.within_regions, run.settings.predict)
            if reference and not reference.unjudged and has_unjudged_patches(features, checks.rows_per_tile):
                raise Refusal(
                    f"The model learnt from tissue only, but these features {UNJUDGED}. Give the slides instead."
                )
            table = _score(run, slides, splits, card, classifier, checks)
            prediction_tables.write(folder, table, unscored, set_aside, card)
            regions_known = all(features.in_regions(slide.slide_id) is not None for slide in slides)
            return {
                "scores": scoring.scores(table, card.classes, card.positive),
                "omissions": checks.omissions(card.members, regions_known=regions_known),
            }

        inputs = []
        for slide in slides:
            name = slide.slide_id
            inputs.append((name, features.bags[name].content, features.in_regions(name), slide.patient, slide.case))
        model_files = [file_digest(file) for file in (classifier, reference_file) if file.is_file()]
        limits = run.settings.predict.model_dump(include={"min_tiles", "false_alarms", "max_disagreement"})
        key = digest(VERSION, inputs, splits, unscored, set_aside, card, model_files, limits)
        output, computed = run.store.ensure("predict", key, write)

        verdicts = tables.read_table(output.path(scoring.PREDICTIONS)).select(["slide_id", "flagged", "reason"])
        flagged = {row["slide_id"]: row["reason"] for row in verdicts.to_pylist() if row["flagged"]}
        for omission in output.facts["omissions"]:
            run.warn(omission)
        warn_of_slides(run, flagged, "is flagged", "predictions")
        results: dict[str, Any] = {name: output.uri(file) for name, file in FILES.items()}
        results["model"] = uri
        results["flagged"] = flagged | {row["slide_id"]: row["reason"] for row in unscored}
        results["unchecked"] = output.facts["omissions"]
        results["positive_class"] = card.positive_class
        return TaskResult(work=tally_one(computed), results=results | output.facts["scores"])


STAGE = PredictStage()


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


def _unscored(run: Run, features: Features) -> list[Row]:
    """Returns a row for each slide that ended empty or failed."""
    lost = [row for row in slide_rows(features).values() if row["status"] != "ok"]
    lost += [{"slide_id": name, "status": "empty", "reason": "its features have no tiles."} for name in features.empty]
    planned = {slide.slide_id: slide.patient for slide in run.plan.slides}
    # A plan for stored features lists only the slides that have some.
    absent = {normalize_name(short_name(name)): patient for name, patient in run.plan.absent_patients.items()}

    def patient_of(slide_id: str) -> str | None:
        named = planned.get(slide_id) or absent.get(normalize_name(slide_id))
        code = barcode(slide_id)
        if named or not code:
            return named
        return absent.get(normalize_name(code.slide), code.patient)

    return [unscored_row(row["slide_id"], patient_of(row["slide_id"]), row["status"], row["reason"]) for row in lost]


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
    splits: Sequence[str],
    card: model.ModelCard,
    classifier: Path,
    checks: Checks,
) -> pa.Table:
    probabilities = np.zeros((len(slides), len(card.classes)))
    spreads = np.zeros(len(slides))
    trusts: dict[int, Trust] = {}
    if slides:
        from cdnet.mil.ensemble import Ensemble

        ensemble = Ensemble.load(classifier)
        width = ensemble.network.width
        for index, bag in each_bag(run, slides):
            if bag.shape[1] != width:
                raise Refusal(f"The model takes {width} features for each patch, and these have {bag.shape[1]}.")
            logits, spreads[index], member_logits, attention = ensemble.score(bag)
            probabilities[index] = card.calibration.probabilities(logits[None])
            by_member = card.calibration.probabilities(member_logits)
            in_regions = features_of(run).in_regions(slides[index].slide_id)
            trusts[index] = checks.apply(bag, attention, by_member, probabilities[index].argmax(), in_regions)
            run.progress("predict", len(trusts), len(slides))
    table = scoring.slide_table(slides, splits, card.classes, probabilities, spreads)
    return prediction_tables.with_trust(table, [trusts[index] for index in range(len(slides))])
