"""The cohort step: from what the user asked for to a plan, refusing all that can be refused before long work."""

from collections.abc import Mapping

from cdnet.artifacts import encoders
from cdnet.artifacts.feature_set import open_features
from cdnet.artifacts.lineage import Lineage, refuse_overlap
from cdnet.artifacts.model import ModelCard
from cdnet.cohort.sheet import Row
from cdnet.cohort.splits import classes_of
from cdnet.cohort.tcga import barcode
from cdnet.errors import Refusal
from cdnet.events import Listener
from cdnet.exchange.origin import Origin
from cdnet.graph.monitor import watched_from_the_start
from cdnet.graph.plan import TRAINING_GOALS, PlannedSlide
from cdnet.graph.run import Run
from cdnet.mil.calibration import positive_class
from cdnet.planning import split
from cdnet.planning.confounders import check_confounders
from cdnet.planning.encoder_policy import apply_encoder_policy
from cdnet.planning.model_choice import choose_model
from cdnet.planning.request import Request, new_plan
from cdnet.planning.sheets import caution, label_column_for, read_sheets, rows_of
from cdnet.slide_io import inventory
from cdnet.store.uris import absolute
from cdnet.wording import count


@watched_from_the_start
def prepare(request: Request, listener: Listener, dry: bool = False) -> Run:
    """A dry run's plan is not stored, and its patients are not entered in the project."""
    run = Run(plan := new_plan(request), listener)
    card = _take_model(run, request) if plan.goal == "predict" else None
    splits = bool(request.sheets) and plan.goal in ("pretrain", *TRAINING_GOALS)
    sheets = read_sheets(request.sheets, plan.settings.cohort, splits) if request.sheets else None
    if request.features:
        plan.features = absolute(request.features)
        run.features = source = open_features(plan.features)
        source.tell_empty(lambda text: caution(run, text))
        rows = rows_of(run, source.bags, sheets, splits)
        given = split.sheet_split(run, rows) if splits else None
        scales = {name: row.mpp for name, row in rows.items()}
        source.refuse_other_scale(scales)
        plan.origin = source.origin(request.declared, lambda name: scales.get(name) or plan.settings.tiling.mpp)
        if not plan.origin.maker:
            run.note(f"The features are by {plan.origin}.")
        plan.slides = [PlannedSlide(slide_id=name, content=source.slide_content(name)) for name in source.bags]
        lineage = source.lineage(run)
    elif request.declared != Origin():
        raise Refusal("--features-encoder and --patch-um describe --features, and slides need neither.")
    else:
        files = inventory.find(request.slides, request.settings.storage, lambda text: caution(run, text))
        rows = rows_of(run, [file.slide_id for file in files], sheets, splits)
        given = split.sheet_split(run, rows) if splits else None
        lineage = Lineage.union(encoders.lineage(run, name) for name in plan.encoders)
        # Checksums of a whole cohort take long, and a first dry run has nothing to compare them with.
        only_twins = dry and not (card or lineage.slides or run.store.storage.children(""))
        plan.slides = inventory.take(files, run, remember=not dry, only_twins=only_twins)

    describe(run, rows, splits, card)
    if card and sheets:
        _tell_of_labels(run)
    if card and card.tiling and card.tiling.mpp and not plan.settings.tiling.mpp and not request.features:
        mpp = card.tiling.mpp
        caution(run, f"The model's slides were read with tiling.mpp={mpp}; these are read at their own scale.")
    if splits:
        split.split_cohort(run, given, request.project, lambda: refuse_overlap(plan, lineage), record=not dry)
    elif plan.trains_encoder:
        split.spare_held_out(run, request.project)
    apply_encoder_policy(run)
    if not dry:
        run.save()
    return run


def describe(run: Run, rows: Mapping[str, Row], splits: bool, card: ModelCard | None = None) -> None:
    """Gives the plan's slides what their rows say, and checks the labels."""
    plan = run.plan
    for slide in plan.slides:
        row, code = rows.get(slide.slide_id), barcode(slide.slide_id)
        slide.patient = row.patient if row else code.patient if code else None
        slide.mpp, slide.case = (row.mpp, split.case_of(slide.slide_id, row)) if row else (None, None)
        slide.tissue = row.tissue if row else None
        if card and slide.case:
            slide.case = card.spell(slide.case)
        slide.wanted = bool(slide.case) or not splits
    labelled = [slide for slide in plan.slides if slide.case]
    if splits or card:
        inventory.refuse_copies(labelled)
        if nameless := sum(not slide.patient for slide in labelled):
            text = (
                f"The sheet has no patient_id column, so each of {count(nameless, 'slide')} counts as a patient "
                "of its own. If a patient has several, the figures will be too good. "
                "If another column identifies the person, name it with --set cohort.patient_column=NAME."
            )
            caution(run, text, first=True)
    if splits and plan.goal != "pretrain":
        positive_class(classes_of(slide.case for slide in labelled if slide.case), plan.settings.mil)
        check_confounders(run)


def _take_model(run: Run, request: Request) -> ModelCard:
    """Gives the plan the model to predict with, and the settings that follow from it."""
    plan = run.plan
    plan.model, card, plan.target = choose_model(run, request)
    if not request.features:
        card.check_folder(plan.model)
        plan.settings = card.settings_for_new_slides(plan.settings)
        plan.encoders = [plan.model]
    if plan.target and request.sheets:
        column = label_column_for(plan.target, request.sheets, plan.settings.cohort)
        cohort = plan.settings.cohort.model_copy(update={"label_column": column})
        plan.settings = plan.settings.model_copy(update={"cohort": cohort})
    return card


def _tell_of_labels(run: Run) -> None:
    """Says what a prediction is scored against."""
    column = run.settings.cohort.label_column
    if any(slide.case for slide in run.plan.slides):
        run.note(f"The predictions are scored against the column {column!r}.")
    else:
        names = " or ".join(map(repr, dict.fromkeys([run.plan.target or column, column])))
        caution(run, f"The sheet has no labels in a column {names}, so there are no metrics.")
