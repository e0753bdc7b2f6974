"""Trains the slide classifiers, scores the test slides once, and stores the model."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import pyarrow.parquet as pq

from cdnet import compute
from cdnet.artifacts import assessment, model, model_card, scoring, without_edits
from cdnet.artifacts.assessing import Assessor, feature_map
from cdnet.artifacts.encoders import StoredEncoder
from cdnet.artifacts.feature_set import Features
from cdnet.artifacts.lineage import Lineage
from cdnet.artifacts.run_features import features_of, open_training_bags, origin_of
from cdnet.artifacts.slide_bags import Group, bag_of_each, case_of_bag, colour_of_bag, covariates_of_bag, group_slides
from cdnet.cohort.splits import Case, Scheme
from cdnet.errors import Refusal
from cdnet.graph.costs import Cost, Forecast, total
from cdnet.graph.plan import PlannedSlide
from cdnet.graph.results import TaskResult, tally_one
from cdnet.graph.run import Run
from cdnet.graph.stage import Folder, Stage
from cdnet.mil.cost import CohortSize, core_seconds, scratch_bytes
from cdnet.mil.covariates import covariates_of
from cdnet.stages import embed
from cdnet.store.keys import digest, file_digest
from cdnet.store.scratch import require_within_scratch_limit, scratch_limit
from cdnet.store.uris import is_bucket
from cdnet.tasks import TASKS, task_for
from cdnet.tasks.predictions import Predictions

VERSION = 9
MODEL = "model"
_FILES = {
    "predictions": scoring.PREDICTIONS,
    "patient_predictions": scoring.PATIENTS,
    "assessment": assessment.FILE,
    "model": MODEL,
}
_KEPT_WITH_THE_MODEL = {"time_column", "event_column", "event_values", "missing_labels", "merge_labels", "drop_labels"}
_USEFUL_CORES = 2
"""The trainer gains little from more."""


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
        if run.plan.features and scratch_limit() < math.inf and self.needs_worker(run):  # No survey has checked this.
            require_within_scratch_limit(_scratch(run, _size_of_features(run)), "The stage `evaluate`")
        slides, lineage, key = _inputs(run)
        checkpoints = f"checkpoints/{key}"
        with compute.recording() as used:
            output, computed = run.store.ensure("evaluate", key, partial(_evaluate, run, slides, lineage, checkpoints))
        if computed:
            run.store.storage.remove(checkpoints)
        uris = {name: output.uri(file) for name, file in _FILES.items()}
        return TaskResult(work=tally_one(computed), results=uris | output.facts, compute=used)

    def needs_worker(self, run: Run) -> bool:
        _, _, key = _inputs(run)
        return run.store.find("evaluate", key) is None

    def estimate(self, run: Run, forecast: Forecast) -> Cost | None:
        """Counts a training for each encoder that has new features. It refuses a split that has lost too much."""
        if run.plan.features:
            return _cost(run, forecast, _size_of_features(run)) if self.needs_worker(run) else None
        assert run.plan.scheme
        cases = [tiled.slide.case for tiled in forecast.slides if tiled.slide.case]
        TASKS[run.settings.task.kind].check_split(cases, run.plan.scheme)
        rows = embed.forecast_rows(run, forecast) if forecast.costs["embed"].seconds else []
        sizes = [CohortSize(len(forecast.slides), row.n_patches(forecast.slides), row.width) for row in rows]
        return total([_cost(run, forecast, size) for size in sizes]) if sizes else None


STAGE = EvaluateStage()


def _cost(run: Run, forecast: Forecast, size: CohortSize) -> Cost:
    cases = [slide.case for slide in run.plan.slides if slide.case]
    task = task_for(cases, run.settings)
    sites = {case.site for case in cases if case.site}
    outer_folds = run.settings.split.outer_folds or 1
    seconds = core_seconds(size, task, outer_folds, has_sites=len(sites) > 1, on_gpu=forecast.gpus > 0)
    return Cost(seconds=seconds / min(forecast.cores, _USEFUL_CORES), scratch_bytes=_scratch(run, size))


def _scratch(run: Run, size: CohortSize) -> int:
    """Returns the bytes that go under $TMPDIR. With a folder as the store, the trainer keeps its copy there."""
    is_imported = run.plan.features and not features_of(run).members
    if is_bucket(run.plan.features or run.plan.store) and not is_imported:
        return size.patches * size.width * embed.NUMBER_BYTES  # The files are fetched first.
    return scratch_bytes(size) if is_bucket(run.plan.store) else 0


def _size_of_features(run: Run) -> CohortSize:
    listed = features_of(run).bags
    bags = [listed[slide.slide_id] for slide in run.plan.slides if slide.case and slide.slide_id in listed]
    _, rows = next(bags[0].read(bags[0].file))
    return CohortSize(len(bags), sum(bag.rows for bag in bags), rows.shape[1])


def _inputs(run: Run) -> tuple[list[PlannedSlide], Lineage, str]:
    """Returns the slides to learn from or test, what their encoder learnt from, and the output's key."""
    features = features_of(run)
    scheme = run.plan.scheme
    assert scheme
    slides = [slide for slide in run.plan.slides if slide.case and slide.slide_id in features.bags]
    slides = [slide for slide in slides if not slide.excluded]
    settings = run.settings
    TASKS[settings.task.kind].check_split([slide.case for slide in slides if slide.case], scheme)
    inputs = [
        (features.bags[slide.slide_id].content, slide.content, slide.patient, slide.case, slide.clinical)
        for slide in slides
    ]
    colours = [features.colours.get(slide.slide_id) for slide in slides]
    lineage = features.lineage(run).named_by(run.plan)
    versions = VERSION, model_card.VERSION
    tiling = features.tiling, _within_regions(features, slides)
    question = (
        run.plan.target,
        settings.task,
        _sheet_settings(run),
        settings.cohort.covariates,
        settings.cohort.subgroups,
    )
    edits = without_edits.key_parts(run, _tested(run))
    key = digest(versions, inputs, colours, scheme, question, settings.mil, origin_of(run), tiling, lineage, *edits)
    return slides, lineage, key


def _tested(run: Run) -> list[PlannedSlide]:
    """Returns the test slides of the split, including those that were excluded or have no features."""
    assert run.plan.scheme
    sides = run.plan.scheme.tested
    return [slide for slide in run.plan.slides if slide.case and slide.case.side in sides]


def _sheet_settings(run: Run) -> dict[str, Any]:
    return run.settings.cohort.model_dump(mode="json", include=_KEPT_WITH_THE_MODEL, exclude_defaults=True)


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


def _evaluate(
    run: Run, slides: Sequence[PlannedSlide], lineage: Lineage, checkpoints: str, folder: Path
) -> dict[str, Any]:
    from cdnet.mil import classifier_file, ensemble, evaluation

    features = features_of(run)
    encoder = features.encoder
    scheme = run.plan.scheme
    assert scheme
    if encoder and StoredEncoder.at(encoder.uri) != encoder:
        raise Refusal(f"The encoder {encoder.uri} has changed since it made these features. Embed the slides again.")
    cases = [slide.case for slide in slides if slide.case]
    task = task_for(cases, run.settings)
    groups = group_slides(slides, task)
    covariates = covariates_of(run.settings.cohort.covariates, [slide.clinical for slide in slides])
    encoded = np.array([covariates_of_bag(group, covariates) for group in groups]) if covariates else None
    colours = np.array([colour_of_bag(group, features) for group in groups]) if features.colours else None
    bags = open_training_bags(run, groups)
    bag_cases = [case_of_bag(group, task) for group in groups]
    progress = partial(run.progress, "evaluate")
    with run.store.storage.synced(checkpoints) as kept:
        done = evaluation.evaluate(bags, bag_cases, scheme, task, encoded, progress, kept, colours)
    baselines = dict(done.model.methods)
    own = baselines.pop(ensemble.MODEL)

    (folder / MODEL).mkdir()
    classifier_file.save(done.model.ensemble, folder / MODEL / model.CLASSIFIER)
    card = model.ModelCard(
        target=run.plan.target,
        origin=origin_of(run),
        task_settings=task.settings,
        classes=list(task.classes),
        sheet_settings=_sheet_settings(run),
        covariates=[each.learnt_from([slide.clinical for slide in _training_slides(slides)]) for each in covariates],
        calibration=own.calibration,
        baselines={name: method.calibration for name, method in baselines.items()},
        mil=task.mil,
        encoder=encoder.content if encoder else None,
        tiling=features.tiling,
        within_regions=_within_regions(features, slides),
        learnt_from=Lineage.union([Lineage.of(_training_slides(slides)), lineage]),
        validation_loss=done.model.validation_loss.astype(float).round(5).tolist(),
        classifier=file_digest(folder / MODEL / model.CLASSIFIER),
    )
    card.save(folder / MODEL, encoder)
    lineage.save(folder / MODEL)

    bag_of = bag_of_each(slides, groups)
    splits = [_split_name(case, scheme) for case in cases]
    spreads = done.model.attention_spread[bag_of]
    by_patient = scoring.patient_table(task, slides, splits, own.everything[bag_of])
    pq.write_table(by_patient, folder / scoring.PATIENTS)
    pq.write_table(
        scoring.slide_table(task, slides, splits, own.everything[bag_of], spreads), folder / scoring.PREDICTIONS
    )

    assessor = Assessor(task, slides, own.test[bag_of])
    others = {name: method.test for name, method in baselines.items()} | done.by_site
    others = {name: predictions[bag_of] for name, predictions in others.items()}
    found = assessor.assess(card, others, by_patient, spreads, run.settings.cohort.subgroups)
    found.validation = assessor.sample(own.validation[bag_of]).metrics()
    found.member_folds = done.model.fold_of.tolist()
    found.site_note = done.site_plan.note
    found.feature_map = feature_map(bags.means[bag_of], slides)

    def predict(group: Group, bag: np.ndarray, values: np.ndarray) -> Predictions:
        """Only the members of the bag's own outer fold have not learnt from its patient."""
        assert group[0].case
        fold = scheme.tested.index(group[0].case.side)
        logits = done.model.ensemble.score(bag, done.model.fold_of == fold, {ensemble.COVARIATES: values}).logits
        return task.predict(own.by_fold[fold], logits[None])

    headline = {slide.slide_id: own.test[[bag]] for slide, bag in zip(slides, bag_of, strict=True)}
    found.test_edits = without_edits.assess(run, card, _tested(run), headline, predict, folder)
    (folder / assessment.FILE).write_bytes(found.dump())

    model_card.complete(folder / MODEL, run, slides, bags, bag_cases, found, partial(done.model.attended_in, bags))
    return found.results()
