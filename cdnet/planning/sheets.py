"""The sheets that a request names, read from wherever they lie and joined to the slides."""

from collections.abc import Collection, Sequence

from cdnet.cohort import slide_names
from cdnet.cohort.combining import Combined, combine
from cdnet.cohort.joining import join
from cdnet.cohort.sheet import Row, Sheet, read_sheet
from cdnet.cohort.text import normalize_column
from cdnet.config.cohort import CohortSettings
from cdnet.errors import Refusal
from cdnet.graph.plan import DEFAULT_TARGET
from cdnet.graph.run import Run
from cdnet.store.uris import absolute, local_file
from cdnet.wording import count, examples


def read_sheets(uris: Sequence[str], settings: CohortSettings, need_labels: bool) -> Combined:
    return combine([_read(uri, settings) for uri in dict.fromkeys(map(absolute, uris))], settings, need_labels)


def label_column_for(target: str, uris: Sequence[str], settings: CohortSettings) -> str:
    """The column that a model of this target is scored against: the target's own, wherever a sheet has it."""
    asked = settings.label_column
    if normalize_column(asked) == normalize_column(target):
        return asked
    by_target = settings.model_copy(update={"label_column": target})
    if all("label" not in _read(absolute(uri), by_target).columns for uri in uris):
        return asked
    if asked != DEFAULT_TARGET:
        raise Refusal(
            f"The model predicts {target}, which the sheet has a column for, but cohort.label_column is {asked}. "
            f"Leave that setting out, or choose a model of {asked} with --target or --model."
        )
    return target


def rows_of(run: Run, slide_ids: Collection[str], sheets: Combined | None, splits: bool) -> dict[str, Row]:
    """Each slide's row. The user is told of all that did not join."""
    if sheets is None:
        pattern = run.settings.cohort.patient_pattern
        return slide_names.with_named_patients({name: Row(name) for name in slide_ids}, pattern) if pattern else {}
    for note in sheets.notes:
        run.note(note)
    deals_unasked = splits and not (run.settings.split.by or run.settings.split.outer_folds)
    for text in sheets.unused_splits if deals_unasked else ():
        caution(run, text)
    joined = join(slide_ids, sheets, run.settings.cohort.keep_frozen)
    if joined.repeats:
        run.note(f"{count(len(joined.repeats), 'slide')} in several rows that agree: {examples(joined.repeats)}")
    for problem in joined.problems(splits):
        caution(run, problem)
    absent = joined.rows_without_slide
    run.plan.absent_patients = {row.slide: sheets.people.person(row.patient) for row in absent if row.patient}
    return _with_final_patients(run, joined.rows, sheets, splits)


def _with_final_patients(run: Run, rows: dict[str, Row], sheets: Combined, splits: bool) -> dict[str, Row]:
    """Takes the patients from the slides' names where the sheet does not give them, and says which source counts."""
    settings = run.settings.cohort
    pattern = settings.patient_pattern
    if not pattern and slide_names.each_is_own_patient(rows):
        pattern = slide_names.stated_pattern(rows)
        if splits and not pattern and not settings.patient_column:
            labelled = {name: row for name, row in rows.items() if row.label}
            slide_names.refuse_shared_names(labelled, sheets.people.columns)
    if pattern:
        rows = slide_names.with_named_patients(rows, pattern)
        slide_id, row = next(iter(rows.items()))
        run.note(f"Patients are read from the slides' names: {slide_id} is of {row.patient}.")
    elif sheets.people.columns:
        run.note(f"Patients are read from the column {' and '.join(map(repr, sheets.people.columns))}.")
    return rows


def caution(run: Run, text: str, first: bool = False) -> None:
    """Warns now, and again in the report. What makes its figures too good goes `first`."""
    run.plan.warnings.insert(0 if first else len(run.plan.warnings), text)
    run.warn(text)


def _read(uri: str, settings: CohortSettings) -> Sheet:
    path = local_file(uri)
    try:
        return read_sheet(path, settings, uri)
    except Refusal as refusal:
        raise Refusal(str(refusal).replace(str(path), uri)) from None
