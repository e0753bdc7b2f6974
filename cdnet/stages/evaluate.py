"""Trains the slide classifiers, scores the test slides once, and stores the model."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

import pyarrow.parquet as pq

from cdnet import compute
from cdnet.artifacts import assessment, model, model_card, scoring
from cdnet.artifacts.encoders import StoredEncoder
from cdnet.artifacts.feature_set import Features
from cdnet.artifacts.lineage import Lineage
from cdnet.artifacts.run_features import features_of, open_bags, origin_of
from cdnet.cohort.splits import Case, Scheme, check_split
from cdnet.errors import Refusal
from cdnet.graph.costs import START_SECONDS, Cost, Forecast
from cdnet.graph.plan import PlannedSlide
from cdnet.graph.results import TaskResult, tally_one
from cdnet.graph.run import Run
from cdnet.graph.stage import Folder, Stage
from cdnet.mil.calibration import negative_class
from cdnet.stages import embed
from cdnet.store.keys import digest, file_digest

VERSION = 6
MODEL = "model"
_FILES = {
    "predictions": scoring.PREDICTIONS,
    "patient_predictions": scoring.PATIENTS,
    "assessment": assessment.FILE,
    "model": MODEL,
}
_STEP_SECONDS = 1.5e-3
_PATCH_CORE_SECONDS = 5e-6


class Evaluated(TypedDict):
    """The URIs of the stored files. The output also has the figures of `Assessment.results`."""

    predictions: str
    patient_predictions: str
    assessment: str
    model: str


class EvaluateStage(Stage[Evaluated]):
    resources = "gpu"
    on_demand = True
    folders = {"evaluate": Folder("models that were refused or replaced, and are not kept")}
    unit = "epochs"

    def run(self, run: Run) -> TaskResult:
        slides, lineage, key = _inputs(run)
        with compute.recording() as used:
            output, computed = run.store.ensure("evaluate", key, partial(_evaluate, run, slides, lineage))
        uris = {name: output.uri(file) for name, file in _FILES.items()}
        return TaskResult(work=tally_one(computed), results=uris | output.facts, compute=used)

    def needs_worker(self, run: Run) -> bool:
        _, _, key = _inputs(run)
        return run.store.find("evaluate", key) is None

    def estimate(self, run: Run, forecast: Forecast) -> Cost | None:
        """Counts a training for each encoder that has new features. It refuses a split that has lost too much."""
        assert run.plan.scheme
        check_split([tiled.slide.case for tiled in forecast.slides if tiled.slide.case], run.plan.scheme, False)
        if not forecast.costs["embed"].seconds:
            return None
        mil = run.settings.mil
        classifiers = mil.folds * mil.seeds * (run.settings.split.outer_folds or 1)
        seconds = 0.0
        for row in embed.forecast_rows(run, forecast.slides):
            if row.missing:
                epoch = len(forecast.slides) * _STEP_SECONDS
                if not forecast.gpus:
                    epoch += classifiers * row.n_patches(forecast.slides) * _PATCH_CORE_SECONDS / forecast.cores
                seconds += START_SECONDS + mil.epochs * epoch
        return Cost(seconds=seconds)


STAGE = EvaluateStage()


def _inputs(run: Run) -> tuple[list[PlannedSlide], Lineage, str]:
    """Returns the slides to learn from or test, what their encoder learnt from, and the output's key."""
    features = features_of(run)
    scheme = run.plan.scheme
    assert scheme
    slides = [slide for slide in run.plan.slides if slide.case and slide.slide_id in features.bags]
    check_split([slide.case for slide in slides if slide.case], scheme, False)
    inputs = [(features.bags[slide.slide_id].content, slide.content, slide.patient, slide.case) for slide in slides]
    lineage = features.lineage(run).named_by(run.plan)
    versions = VERSION, model_card.VERSION
    tiling = features.tiling, _within_regions(features, slides)
    key = digest(versions, inputs, scheme, run.plan.target, run.settings.mil, origin_of(run), tiling, lineage)
    return slides, lineage, key


def _training_slides(slides: Sequence[PlannedSlide]) -> list[PlannedSlide]:
    return [slide for slide in slides if slide.case and slide.case.side != "test"]


def _within_regions(features: Features, slides: Sequence[PlannedSlide]) -> bool:
    """Whether most training slides were tiled only within drawn regions."""
    inside = [bool(features.in_regions(slide.slide_id)) for slide in _training_slides(slides)]
    return 2 * sum(inside) > len(inside)


def _split_name(case: Case, scheme: Scheme) -> str:
    if case.side in scheme.tested:
        return "test"
    return "val" if case.validates else "train"


def _evaluate(run: Run, slides: Sequence[PlannedSlide], lineage: Lineage, folder: Path) -> dict[str, Any]:
    from cdnet.mil import evaluation

    features = features_of(run)
    encoder = features.encoder
    scheme = run.plan.scheme
    mil = run.settings.mil
    assert scheme
    if encoder and StoredEncoder.at(encoder.uri) != encoder:
        raise Refusal(f"The encoder {encoder.uri} has changed since it made these features. Embed the slides again.")
    cases = [slide.case for slide in slides if slide.case]
    bags = open_bags(run, slides)
    done = evaluation.evaluate(bags, cases, scheme, mil, partial(run.progress, "evaluate"))

    splits = [_split_name(case, scheme) for case in cases]
    by_slide = scoring.slide_table(slides, splits, done.classes, done.model.probabilities, done.model.attention_spread)
    by_patient = scoring.patient_table(by_slide, done.classes, negative_class(done.classes, mil))
    pq.write_table(by_slide, folder / scoring.PREDICTIONS)
    pq.write_table(by_patient, folder / scoring.PATIENTS)
    found = assessment.assess(done, cases, by_patient, mil)
    (folder / assessment.FILE).write_bytes(found.dump())

    (folder / MODEL).mkdir()
    done.model.fit.ensemble.save(folder / MODEL / model.CLASSIFIER)
    model.ModelCard(
        target=run.plan.target,
        origin=origin_of(run),
        classes=done.classes,
        calibration=done.model.calibration,
        mil=mil,
        encoder=encoder.content if encoder else None,
        tiling=features.tiling,
        within_regions=_within_regions(features, slides),
        learnt_from=Lineage.union([Lineage.of(_training_slides(slides)), lineage]),
        validation_loss=done.model.fit.validation_loss.round(5).tolist(),
        classifier=file_digest(folder / MODEL / model.CLASSIFIER),
    ).save(folder / MODEL, encoder)
    lineage.save(folder / MODEL)
    results = found.results()
    score = done.model.fit.ensemble.score
    model_card.complete(folder / MODEL, run, slides, bags, results, lambda bag: score(bag).attention)
    return results
