"""The cohort step: from what the user asked for to a plan, refusing all that can be refused before long work."""

import time
import uuid
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from cdnet.cohort.matching import match, with_patients
from cdnet.cohort.sheet import Row, read_sheet
from cdnet.cohort.splits import classes_of
from cdnet.cohort.tcga import barcode
from cdnet.config.settings import Settings
from cdnet.errors import Refusal
from cdnet.events import Listener, count, some
from cdnet.mil.calibration import positive_class
from cdnet.stages import encoders, inventory, split
from cdnet.stages.feature_set import open_features
from cdnet.stages.lineage import Lineage, refuse_overlap
from cdnet.stages.model import ModelCard
from cdnet.stages.run import Goal, Plan, Run, Slide
from cdnet.store.uris import absolute, local_path


@dataclass(frozen=True)
class Request:
    goal: Goal
    store: str
    settings: Settings
    slides: Sequence[str] = ()
    labels: str | None = None
    encoders: Sequence[str] = ()
    features: str | None = None
    model: str | None = None
    project: str | None = None
    shards: int = 1
    gpus: int | None = None


def prepare(request: Request, listener: Listener, dry: bool = False) -> Run:
    """A dry run's plan is not stored, and its patients are not entered in the project."""
    if request.shards < 1:
        raise Refusal(f"A run needs at least one shard, not {request.shards}.")
    plan = Plan(
        run_id=f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{uuid.uuid4().hex[:6]}",
        goal=request.goal,
        store=absolute(request.store),
        settings=request.settings,
        slides=[],
        encoders=list(dict.fromkeys(map(encoders.check, request.encoders))),
        shards=request.shards,
        gpus=request.gpus,
    )
    run = Run(plan, listener)
    card = ModelCard.at(request.model) if request.model else None
    if request.model and card:
        card.check_folder(request.model)
        plan.model = absolute(request.model)
        plan.settings = card.settings_for_new_slides(plan.settings)
        plan.encoders = [plan.model]

    def warn(text: str) -> None:
        plan.warnings.append(text)
        run.warn(text)

    splits = bool(request.labels) and plan.goal in ("pretrain", "run", "evaluate")
    sheet = read_sheet(local_path(request.labels), plan.settings.cohort, splits) if request.labels else None
    if request.features:
        plan.features = absolute(request.features)
        run.features = source = open_features(plan.features)
        rows = _join(source.bags, sheet, splits, plan, warn)
        source.refuse_other_scale({name: row.mpp or plan.settings.tiling.mpp for name, row in rows.items()})
        plan.slides = [Slide(slide_id=name, content=source.slide_content(name)) for name in source.bags]
        lineage = source.lineage(run)
    else:
        files = inventory.find(request.slides)
        rows = _join([file.slide_id for file in files], sheet, splits, plan, warn)
        plan.slides = inventory.take(files, run, remember=not dry)
        lineage = Lineage.union(encoders.lineage(run, name) for name in plan.encoders)

    for slide in plan.slides:
        row, code = rows.get(slide.slide_id), barcode(slide.slide_id)
        slide.patient = row.patient if row else code.patient if code else None
        slide.mpp, slide.case = (row.mpp, split.case_of(slide.slide_id, row)) if row else (None, None)
        if card and slide.case:
            slide.case = card.spell(slide.case)
        slide.wanted = bool(slide.case) or not splits
    labelled = [slide for slide in plan.slides if slide.case]
    if splits or card:
        inventory.refuse_copies(labelled)
        if nameless := [slide.slide_id for slide in labelled if not slide.patient]:
            warn(
                f"The sheet has no patient_id column, so each of {count(len(nameless), 'slide')} counts as a patient "
                "of its own. If a patient has several, the figures will be too good."
            )
    if card and sheet and not labelled:
        warn(f"The sheet has no labels in a column {plan.settings.cohort.label_column!r}, so there are no metrics.")
    if card and card.tiling and card.tiling.mpp and not plan.settings.tiling.mpp:
        warn(f"The model's slides were read with tiling.mpp={card.tiling.mpp}; these are read at their own scale.")
    if splits:
        if plan.goal != "pretrain":
            positive_class(classes_of(slide.case for slide in labelled if slide.case), plan.settings.mil)
        split.split_cohort(run, rows, request.project, lambda: refuse_overlap(plan, lineage), record=not dry)
    elif plan.trains_encoder:
        split.spare_held_out(run, request.project)
    if not dry:
        run.save()
    return run


def _join(
    slide_ids: Collection[str], sheet: Sequence[Row] | None, splits: bool, plan: Plan, warn: Callable[[str], None]
) -> dict[str, Row]:
    if sheet is None:
        return {}
    found = match(slide_ids, sheet)
    left_out = ", left out of training and testing" if splits else ""
    unlabelled = [slide_id for slide_id, row in found.rows.items() if splits and not row.label]
    for names, noun, problem in (
        (found.rows_without_slide, "row", "of the sheet with no slide"),
        (found.slides_without_row, "slide", f"with no row in the sheet{left_out}"),
        (unlabelled, "slide", f"with no label{left_out}"),
    ):
        if names:
            warn(f"{count(len(names), noun)} {problem}: {some(names, 1000)}")
    absent = set(found.rows_without_slide)
    plan.absent_patients = {row.slide: row.patient for row in sheet if row.patient and row.slide in absent}
    return with_patients(found.rows)
