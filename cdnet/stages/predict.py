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
        uri, features = run.plan.model, features_of(run)
        card = model.ModelCard.at(uri)
        if run.plan.features:
            card.check_features(origin_of(run), features.tiling, run.warn)
            card.check_classifier(uri)
        slides = [slide for slide in run.plan.slides if slide.slide_id in features.bags]
        learnt_from = card.learnt_from.named_by(run.plan)
        splits = ["train" if learnt_from.knows(s) else "test" if s.case else "new" for s in slides]
        if seen := [slide.slide_id for slide, split in zip(slides, splits, strict=True) if split == "train"]:
            run.warn(
                "The model learnt from these slides, or from patients with the same ids, so they are left out of the "
                f"metrics (if those are other people, give the ids a prefix): {examples(seen)}"
            )
        unscored = _unscored(run, features)
        if set_aside := _set_aside(run, slides, unscored):
            run.note(
                f"{count(len(set_aside), 'normal-tissue or frozen slide')} left out of the figures by patient "
                f"(see cohort.keep_frozen): {examples(sorted(set_aside))}"
            )
        classifier, reference = local_paths([join(uri, model.CLASSIFIER), join(uri, model.REFERENCE)])

        def write(folder: Path) -> dict[str, Any]:
            known = Reference.load(reference) if reference.is_file() else None
            checks = Checks.of(known, card.rows_per_tile(uri), card.within_regions, run.settings.predict)
            if known and not known.unjudged and has_unjudged_patches(features, checks.rows_per_tile):
                raise Refusal(
                    f"The model learnt from tissue only, but these features {UNJUDGED}. Give the slides instead."
                )
            table = _score(run, features, slides, splits, card, classifier, checks)
            prediction_tables.write(folder, table, unscored, set_aside, card)
            scores = scoring.scores(table, card.classes, card.positive)
            unsaid = any(features.in_regions(slide.slide_id) is None for slide in slides)
            return {"scores": scores, "omissions": checks.omissions(card.members, regions_known=not unsaid)}

        inputs = [
            (s.slide_id, features.bags[s.slide_id].content, features.in_regions(s.slide_id), s.patient, s.case)
            for s in slides
        ]
        parts = [file_digest(file) for file in (classifier, reference) if file.is_file()]
        limits = run.settings.predict.model_dump(include={"min_tiles", "false_alarms", "max_disagreement"})
        key = digest(VERSION, inputs, splits, unscored, set_aside, card, parts, limits)
        output, computed = run.store.ensure("predict", key, write)

        rows = tables.read_table(output.path(scoring.PREDICTIONS)).select(["slide_id", "flagged", "reason"]).to_pylist()
        flagged = {row["slide_id"]: row["reason"] for row in rows if row["flagged"]}
        for omission in output.facts["omissions"]:
            run.warn(omission)
        warn_of_slides(run, flagged, "is flagged", "predictions")
        results: dict[str, Any] = {name: output.uri(file) for name, file in FILES.items()}
        results |= {"model": uri, "flagged": flagged | {row["slide_id"]: row["reason"] for row in unscored}}
        results["unchecked"] = output.facts["omissions"]
        results["positive_class"] = card.positive_class
        results |= output.facts["scores"]
        return TaskResult(work=tally_one(computed), results=results)


STAGE = PredictStage()


def _unscored(run: Run, features: Features) -> list[Row]:
    """A row for each slide that ended empty or failed."""
    lost = [row for row in slide_rows(features).values() if row["status"] != "ok"]
    lost += [{"slide_id": name, "status": "empty", "reason": "its features have no tiles."} for name in features.empty]
    planned = {slide.slide_id: slide.patient for slide in run.plan.slides}
    # A plan for stored features lists only the slides that have some.
    absent = {normalize_name(short_name(name)): patient for name, patient in run.plan.absent_patients.items()}

    def patient_of(slide_id: str) -> str | None:
        code, named = barcode(slide_id), planned.get(slide_id) or absent.get(normalize_name(slide_id))
        return absent.get(normalize_name(code.slide), code.patient) if code and not named else named

    return [unscored_row(row["slide_id"], patient_of(row["slide_id"]), row["status"], row["reason"]) for row in lost]


def _set_aside(run: Run, scored: Sequence[PlannedSlide], unscored: Sequence[Row]) -> dict[str, str]:
    """The slides that do not speak for their patient, as `normal-tissue` or `frozen`.

    They are those that a patient's label would not reach in training. One with a label of its own counts, as it does
    there, and so do the frozen sections of a patient who has nothing better.
    """
    planned, keep_frozen = {slide.slide_id: slide for slide in run.plan.slides}, run.settings.cohort.keep_frozen
    lost = [
        planned.get(row["slide_id"]) or PlannedSlide(slide_id=row["slide_id"], content="", patient=row["patient_id"])
        for row in unscored
    ]
    unfit = {
        slide.slide_id: (slide.patient, kind)
        for slide in (*scored, *lost)
        if slide.patient and not slide.case and (kind := unfit_for_patient(slide.slide_id, slide.tissue, keep_frozen))
    }
    served = {slide.patient for slide in scored if slide.slide_id not in unfit}
    return {name: kind for name, (patient, kind) in unfit.items() if kind != "frozen" or patient in served}


def _score(
    run: Run,
    features: Features,
    slides: Sequence[PlannedSlide],
    splits: Sequence[str],
    card: model.ModelCard,
    classifier: Path,
    checks: Checks,
) -> pa.Table:
    probabilities, spreads = np.zeros((len(slides), len(card.classes))), np.zeros(len(slides))
    trusts: dict[int, Trust] = {}
    if slides:
        from cdnet.mil.ensemble import Ensemble

        ensemble = Ensemble.load(classifier)
        for at, bag in each_bag(run, slides):
            if bag.shape[1] != (width := ensemble.network.width):
                raise Refusal(f"The model takes {width} features for each tile, and these have {bag.shape[1]}.")
            logits, spreads[at], by_member, attention = ensemble.score(bag)
            probabilities[at] = card.calibration.probabilities(logits[None])
            members, predicted = card.calibration.probabilities(by_member), probabilities[at].argmax()
            trusts[at] = checks.apply(bag, attention, members, predicted, features.in_regions(slides[at].slide_id))
            run.progress("predict", len(trusts), len(slides))
    table = scoring.slide_table(slides, splits, card.classes, probabilities, spreads)
    return prediction_tables.with_trust(table, [trusts[at] for at in range(len(slides))])
