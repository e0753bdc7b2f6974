"""Reading the sheets that a request names, and joining them to the slides."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from cdnet.cohort import selection, slide_names
from cdnet.cohort.combining import CombinedSheets, combine
from cdnet.cohort.doubtful_classes import check_classes
from cdnet.cohort.joining import JoinedRows, join
from cdnet.cohort.sheet import Row, Sheet, read_sheet
from cdnet.cohort.survival import refuse_two_outcomes
from cdnet.cohort.text import normalize_column
from cdnet.config.cohort import DEFAULT_TARGET, CohortSettings
from cdnet.config.settings import Settings
from cdnet.errors import Refusal
from cdnet.graph.run import Run
from cdnet.store.uris import absolute, local_file
from cdnet.wording import count, examples


def read_sheets(
    uris: Sequence[str], settings: Settings, need_labels: bool, other_targets: Sequence[str] = ()
) -> CombinedSheets:
    """Reads the sheets for one target. A sheet that serves only the run's `other_targets` is not refused as unused."""
    sheets = [_read(uri, settings.cohort) for uri in dict.fromkeys(map(absolute, uris))]
    return combine(sheets, settings, need_labels, other_targets)


def label_column_for(target: str, uris: Sequence[str], settings: CohortSettings) -> str:
    """Returns the column to score a model against: that of its `target` if a sheet has it, else the label column.

    For survival, it is the time column.
    """
    for name in settings.targets:
        if settings.time_column or normalize_column(name) == normalize_column(target):
            return name
    if len(settings.targets) > 1:
        return target
    configured = settings.target
    by_target = settings.model_copy(update={"label_column": target})
    if all("label" not in _read(absolute(uri), by_target).columns for uri in uris):
        return configured
    if configured != DEFAULT_TARGET:
        raise Refusal(
            f"The model predicts {target}, which the sheet has a column for, but cohort.label_column is {configured}. "
            f"Leave that setting out, or choose a model of {configured} with --target or --model."
        )
    return target


def rows_of(run: Run, slide_ids: Collection[str], sheets: CombinedSheets | None, splits: bool) -> dict[str, Row]:
    """Returns each slide's row, and warns of the rows and slides that did not match."""
    settings = run.settings
    if sheets is None:
        if settings.cohort.filters and run.plan.trains:
            raise Refusal("cohort.filters needs a sheet that has its columns. Give one with --labels.")
        pattern = settings.cohort.patient_pattern
        return slide_names.with_named_patients({name: Row(name) for name in slide_ids}, pattern) if pattern else {}
    for note in sheets.notes:
        run.note(note)
    if splits and not settings.split.by and not settings.split.outer_folds:
        for warning in sheets.unused_splits:
            caution(run, warning)

    joined = join(slide_ids, sheets, settings.cohort.keep_frozen)
    if joined.repeats:
        run.note(f"{count(len(joined.repeats), 'slide')} in several rows that agree: {examples(joined.repeats)}")
    absent = joined.rows_without_slide
    run.plan.absent_patients = {row.slide: sheets.people.person(row.patient) for row in absent if row.patient}
    _select(run, joined, sheets, splits)
    for problem in joined.problems(splits):
        caution(run, problem)
    if splits and settings.task.kind in ("classification", "ordinal"):
        labels = {row.label for row in joined.rows.values() if row.label}
        if doubt := check_classes(labels, settings.cohort.target, settings.task):
            caution(run, doubt)
    rows = _with_final_patients(run, joined.rows, sheets.people.columns, splits)
    if settings.task.kind == "survival":
        refuse_two_outcomes(rows)
    if settings.cohort.clinical_columns:
        rows = {name: replace(row, clinical=clinical_values(row, settings.cohort)) for name, row in rows.items()}
    return rows


def clinical_values(row: Row | None, settings: CohortSettings) -> dict[str, str | None]:
    """Returns a slide's value for each covariate and subgroup. All are missing for a slide that has no row."""
    return {name: row.clinical.get(name) if row else None for name in (*settings.covariates, *settings.subgroups)}


def caution(run: Run, text: str, first: bool = False) -> None:
    """Warns now, and again in the report. A warning that the results are optimistic should go `first`."""
    for warnings in (run.plan.warnings, *(target.warnings for target in run.plan.targets)):
        warnings.insert(0 if first else len(warnings), text)
    if first:
        run.plan.grave_warnings.append(text)
    run.warn(text)


def _select(run: Run, joined: JoinedRows, sheets: CombinedSheets, splits: bool) -> None:
    """Takes the labels from the slides that the settings or a split file leave out, and says how many they are."""
    cohort, split = run.settings.cohort, run.settings.split
    for note in selection.apply_filters(joined, sheets.rows, cohort.conditions):
        run.note(note)
    for note in selection.drop_labels(joined, cohort.drop_labels):
        run.note(note)
    if splits and sheets.split_files and split.by in (None, "sheet") and not split.outer_folds:
        for warning in selection.drop_unlisted(joined, sheets.split_files):
            caution(run, warning)


def _with_final_patients(run: Run, rows: dict[str, Row], patient_columns: list[str], splits: bool) -> dict[str, Row]:
    """Takes the patients from the slides' names if the sheet does not give them, and says which source is used."""
    settings = run.settings.cohort
    pattern = settings.patient_pattern
    if not pattern and slide_names.each_is_own_patient(rows):
        pattern = slide_names.explicit_pattern(rows)
        if splits and not pattern and not settings.patient_column:
            labelled = {name: row for name, row in rows.items() if row.label}
            slide_names.refuse_shared_names(labelled, patient_columns)
    if pattern:
        rows = slide_names.with_named_patients(rows, pattern)
        slide_id, row = next(iter(rows.items()))
        run.note(f"Patients are read from the slides' names. For example, {slide_id} is from patient {row.patient}.")
    elif patient_columns:
        run.note(f"Patients are read from the column {' and '.join(map(repr, patient_columns))}.")
    return rows


def _read(uri: str, settings: CohortSettings) -> Sheet:
    path = local_file(uri)
    try:
        return read_sheet(path, settings, uri)
    except Refusal as refusal:  # The message should name the sheet in its bucket, not the downloaded copy.
        raise Refusal(str(refusal).replace(str(path), uri)) from None
