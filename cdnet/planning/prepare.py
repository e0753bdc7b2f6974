"""From what the user asked for to a plan. It refuses all that can be refused before the long work begins."""

from collections.abc import Mapping
from functools import partial

from cdnet.artifacts import encoders
from cdnet.artifacts.grids import check_grids
from cdnet.artifacts.lineage import Lineage, refuse_overlap
from cdnet.artifacts.model import ModelCard
from cdnet.artifacts.run_features import features_of
from cdnet.cohort.sheet import Row
from cdnet.cohort.tcga import barcode
from cdnet.errors import Refusal
from cdnet.events import Listener
from cdnet.exchange.origin import Origin
from cdnet.graph import monitor
from cdnet.graph.plan import PlannedSlide
from cdnet.graph.run import Run
from cdnet.planning import split
from cdnet.planning.confounders import check_confounders
from cdnet.planning.edits import take_edits
from cdnet.planning.encoder_policy import apply_encoder_policy
from cdnet.planning.map_slides import match_map_slides
from cdnet.planning.model_choice import choose_model
from cdnet.planning.request import Request, new_plan, refuse_survival_columns
from cdnet.planning.sheets import caution, clinical_values, label_column_for
from cdnet.planning.targets import (
    for_each_target,
    read_for_each_target,
    require_one_target,
    rows_for_all_targets,
    slide_names_in,
)
from cdnet.planning.task_checks import check_covariates_given, check_recipe, check_task
from cdnet.slide_io import inventory
from cdnet.store.uris import absolute
from cdnet.wording import count, examples


def prepare(request: Request, listener: Listener, dry: bool = False) -> Run:
    """Makes the plan and stores it. A dry run's plan is not stored, and its patients are not entered in the project."""
    if dry:
        return _make_plan(request, listener, dry=True)
    try:
        run = _make_plan(request, listener, dry=False)
        run.save()
    except Exception:
        monitor.announce_failed_planning(request.settings, request.store, request.project, request.goal)
        raise
    monitor.announce_start(run)
    return run


def _make_plan(request: Request, listener: Listener, dry: bool) -> Run:
    plan = new_plan(request)
    run = Run(plan, listener)
    card = _take_model(run, request) if "prediction" in plan.phases else None
    splits = bool(request.sheets) and plan.trains
    sheets = read_for_each_target(request.sheets, plan, splits)
    if request.features:
        plan.features = absolute(request.features)
        features = features_of(run, remember=not dry)
        features.warn_of_empty(partial(caution, run))
        slide_ids = features.slide_ids
    elif request.declared != Origin():
        raise Refusal("--features-encoder and --patch-um describe --features, and slides need neither.")
    else:
        files = inventory.find(request.slides, request.settings.storage, partial(caution, run), slide_names_in(sheets))
        slide_ids = [file.slide_id for file in files]
    rows = rows_for_all_targets(run, slide_ids, sheets, splits)
    given_split = split.sheet_split(run, rows) if splits else None

    if request.features:
        _take_features(run, request, rows)
        if request.slides:
            plan.slide_paths = match_map_slides(run, request.slides, slide_names_in(sheets))
        lineage = features.lineage(run)
        for text in lineage.unlearnt:
            run.warn(text)
    else:
        lineage = Lineage.union(encoders.lineage(run, name) for name in plan.encoders)
        # Checksums of a whole cohort take long, and a first dry run has nothing to compare them with.
        only_same_size = dry and not (card or lineage.slides or run.store.storage.children(""))
        plan.slides = inventory.take(files, run, remember=not dry, only_same_size=only_same_size)
    take_edits(run)
    describe(run, rows, splits, card)

    if card and sheets:
        check_covariates_given(run, card)
        _tell_of_labels(run)
    if splits:
        split.split_cohort(run, given_split, request.project, lambda: refuse_overlap(plan, lineage), record=not dry)
    elif plan.pretrainings:
        split.exclude_test_slides(run, request.project)
    for slide in plan.slides:
        slide.pretrains &= not slide.excluded
    apply_encoder_policy(run)
    if plan.pretrainings and not plan.encoders:  # Other encoders are checked once they have been fetched.
        check_grids(run)
    return run


def _take_features(run: Run, request: Request, rows: Mapping[str, Row]) -> None:
    """Gives the plan the slides of the given features, and what made those."""
    plan = run.plan
    features = features_of(run)
    scales = {name: row.mpp for name, row in rows.items()}
    features.refuse_other_scale(scales)
    plan.origin = features.origin(request.declared, lambda name: scales.get(name) or plan.settings.tiling.mpp)
    if not plan.origin.maker:
        run.note(f"The features are by {plan.origin}.")
    plan.slides = [PlannedSlide(slide_id=name, content=features.slide_content(name)) for name in features.slide_ids]


def describe(run: Run, rows: Mapping[str, Row], splits: bool, card: ModelCard | None = None) -> None:
    """Gives the plan's slides what their rows say, and checks the labels."""
    plan = run.plan
    for slide in plan.slides:
        if row := rows.get(slide.slide_id):
            slide.patient = row.patient
            slide.mpp = row.mpp
            slide.tissue = row.tissue
            slide.case = split.case_of(slide.slide_id, row)
        elif code := barcode(slide.slide_id):
            slide.patient = code.patient
        if card and slide.case:
            slide.case = card.task.spell(slide.case)
        slide.clinical = clinical_values(rows.get(slide.slide_id), plan.settings.cohort)
        slide.wanted = (bool(slide.case) or not splits) and not slide.excluded
    labelled = _labelled(run)
    if splits or card:
        inventory.refuse_copies(labelled)
        if plan.targets:  # That compared only the patients.
            for_each_target(run, lambda alone: inventory.refuse_copies(_labelled(alone)))
        if nameless := sum(not slide.patient for slide in labelled):
            text = (
                f"The sheet has no patient_id column, so each of {count(nameless, 'slide')} counts as a patient "
                "of its own. If a patient has several slides, the scores will be too high. "
                "If another column identifies the person, name it with --set cohort.patient_column=NAME."
            )
            caution(run, text, first=True)
    if splits and "evaluation" in plan.phases:
        check_recipe(run)
        for_each_target(run, _check_labels)


def _labelled(run: Run) -> list[PlannedSlide]:
    return [slide for slide in run.plan.slides if slide.case]


def _check_labels(run: Run) -> None:
    """Checks one target's labels, with each variant of the settings if the run is a study."""
    plan = run.plan
    labelled = _labelled(run)
    check_task(run, labelled)
    check_confounders(run)
    for variant in plan.study.variants if plan.study else ():
        quiet = Run(plan.for_variant(variant), lambda _: None)  # Its notes would only repeat those above.
        quiet.plan.warnings = []
        check_task(quiet, labelled)


def _take_model(run: Run, request: Request) -> ModelCard:
    """Gives the plan the model to predict with, and the settings that follow from it."""
    plan = run.plan
    plan.model, card, plan.target = choose_model(run, request)
    plan.settings = card.settings_for_sheets(plan.settings)
    refuse_survival_columns(plan.settings)
    if card.covariates and not request.sheets:
        raise Refusal(
            f"The model also uses {examples(plan.settings.cohort.covariates)}. "
            "Give a sheet that has those columns with --labels. It needs no labels."
        )
    if not request.features:
        card.check_folder(plan.model)
        plan.settings = card.settings_for_new_slides(plan.settings)
        plan.encoders = [plan.model]
        if card.tiling and card.tiling.mpp and not plan.settings.tiling.mpp:
            caution(
                run,
                f"The model was trained with tiling.mpp={card.tiling.mpp}, for slides that state no scale. "
                "These slides are read at the scale that they state.",
            )
    if plan.target and request.sheets:
        column = label_column_for(plan.target, request.sheets, plan.settings.cohort)
        plan.settings = plan.settings.for_target(column)
    elif request.sheets:
        require_one_target(plan.settings, "The model does not record its target")
    return card


def _tell_of_labels(run: Run) -> None:
    """Says what a prediction is scored against."""
    column = run.settings.cohort.label_column
    if any(slide.case for slide in run.plan.slides):
        run.note(f"The predictions are scored against the column {column!r}.")
    else:
        names = " or ".join(map(repr, dict.fromkeys([run.plan.target or column, column])))
        settings = "cohort.label_column"
        if run.settings.task.kind == "survival":
            settings = "cohort.time_column and cohort.event_column"
        caution(
            run, f"The sheet has no labels in a column {names}, so there are no metrics. For others, set {settings}."
        )
