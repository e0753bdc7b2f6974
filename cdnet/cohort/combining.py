"""Combining several sheets into one list of rows, with the labels and splits that their file names give."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any

from cdnet.cohort import clinical, split_files
from cdnet.cohort.columns import COLUMNS_SHOWN, configured_columns
from cdnet.cohort.doubtful_ids import refuse_doubtful_ids
from cdnet.cohort.gdc import is_manifest
from cdnet.cohort.labels import with_classes, with_numbers
from cdnet.cohort.matching import short_name
from cdnet.cohort.people import People, find_people
from cdnet.cohort.sheet import Row, Sheet
from cdnet.cohort.survival import with_outcomes
from cdnet.cohort.tcga import barcode, study_in_name
from cdnet.cohort.text import commonest_spellings, normalize_column, normalize_name, parse_split, split_in_file_name
from cdnet.config.cohort import CohortSettings
from cdnet.config.settings import Settings
from cdnet.errors import Refusal
from cdnet.wording import count, examples


@dataclass(frozen=True)
class CombinedSheets:
    rows: list[Row]
    notes: list[str]
    """How the sheets were read, for the user to check."""
    others_train: bool = False
    """Whether a file lists the test slides and none lists the training slides, so that all other slides train."""
    unused_splits: Sequence[str] = ()
    """Warnings about columns that look like a split, when no sheet gives one."""
    hospitals: Mapping[str, str] = field(default_factory=dict)
    """The hospital of each TCGA site code."""
    people: People = field(default_factory=lambda: People([], {}))
    split_files: Sequence[str] = ()
    """The names of the sheets that give a split and no labels."""


def combine(
    sheets: Sequence[Sheet], settings: Settings, need_labels: bool = True, other_targets: Sequence[str] = ()
) -> CombinedSheets:
    cohort = settings.cohort
    hospitals: dict[str, str] = {}
    notes = []
    for sheet in sheets:
        hospitals |= sheet.hospitals
        notes += sheet.notes
    sheets = [sheet for sheet in sheets if not sheet.hospitals]
    if not sheets:
        raise Refusal("A table of site codes names no slides. Add a sheet that does, with another --labels.")

    roles = {role for sheet in sheets for role in sheet.columns}
    manifests_may_label = "label" not in roles and cohort.target == CohortSettings().target
    required = configured_columns(cohort)
    if not need_labels or (manifests_may_label and any(is_manifest(sheet.header) for sheet in sheets)):
        required.pop("label", None)
        required.pop("event", None)

    rows: list[Row] = []
    listed_splits = set()
    _refuse_several_folds(sheets)
    for sheet in sheets:
        if "id" in sheet.columns:
            sheet = _of_slides_or_patients(sheet, sheets, notes)
        if manifests_may_label and is_manifest(sheet.header):
            sheet = _labelled_by_name(sheet, need_labels, notes)
        split = split_in_file_name(sheet.name)
        if split and len(sheets) > 1 and "split" not in sheet.columns:
            sheet = _with_values_from_name(sheet, f"the split {split}", notes, split=split)
            listed_splits.add(split)
        rows += sheet.rows
    _refuse_missing_columns(sheets, required)
    clinical.check_columns(sheets, cohort)
    _refuse_unused_sheets(sheets, [*cohort.clinical_columns, *other_targets])

    if settings.task.kind == "survival":
        rows = with_outcomes(rows, _events(sheets, cohort, need_labels), cohort, notes)
    elif settings.task.kind == "regression":
        rows = with_numbers(rows, cohort, notes)
    else:
        rows = with_classes(rows, cohort, need_labels, notes)
    rows = clinical.with_clean_values(rows, cohort)
    for column in ("patient", "site"):
        rows = _unify_spellings(rows, column)

    people = find_people(sheets)
    if need_labels and not (cohort.patient_column or cohort.patient_pattern):
        refuse_doubtful_ids(sheets, people)

    others_train = "test" in listed_splits and "train" not in listed_splits and "split" not in roles
    unused_splits = []
    if not any(row.split for row in rows):
        unused_splits = [_unused_split_warning(sheet) for sheet in sheets if sheet.split_like]
    only_splits = [sheet.name for sheet in sheets if _is_split_file(sheet)]
    return CombinedSheets(rows, notes, others_train, unused_splits, hospitals, people, only_splits)


def _is_split_file(sheet: Sheet) -> bool:
    return "label" not in sheet.columns and any(row.split for row in sheet.rows)


def _refuse_several_folds(sheets: Sequence[Sheet]) -> None:
    """Refuses rows that give one id several splits, if the cause is a column of folds or a file for each fold."""
    first: dict[str | None, tuple[str | None, Sheet]] = {}
    for sheet in sheets:
        for row in filter(attrgetter("split"), sheet.rows):
            name = row.slide or row.patient
            split = parse_split(str(row.split))
            first_split, first_sheet = first.setdefault(name, (split, sheet))
            if split == first_split:
                continue
            if first_sheet is sheet:
                split_files.refuse_folds(sheet.header, sheet.name)
            elif _is_split_file(first_sheet) and _is_split_file(sheet):
                raise Refusal(
                    f"{first_sheet.name} puts {name} in {first_split}, but {sheet.name} in {split}. "
                    f"If they are folds, give one to each run. {split_files.OWN_FOLDS}"
                )
            return  # Joining the rows refuses any other cause, and names both lines.


def _of_slides_or_patients(split_file: Sheet, sheets: Sequence[Sheet], notes: list[str]) -> Sheet:
    """Makes a split file a table of patients, if more of its ids are patients than slides of the other sheets."""
    known = [row for sheet in sheets if "id" not in sheet.columns for row in sheet.rows]
    slides = {normalize_name(short_name(row.slide)) for row in known}
    patients = {normalize_name(row.patient) for row in known if row.patient}
    patients |= {normalize_name(code.patient) for row in known if (code := barcode(short_name(row.slide)))}
    ids = {normalize_name(short_name(row.slide)) for row in split_file.rows}

    of_patients = len(ids & patients) > len(ids & slides)
    notes.append(f"{split_file.name} gives the split of {count(len(ids), 'patient' if of_patients else 'slide')}.")
    if of_patients:
        return replace(split_file, rows=[replace(row, slide="", patient=row.slide) for row in split_file.rows])
    return split_file


def _events(sheets: Sequence[Sheet], settings: CohortSettings, need_labels: bool) -> list[str | None]:
    """Returns the event of each row of the sheets. Only a sheet that has times gives events."""
    complete = [bool(sheet.events) and "label" in sheet.columns for sheet in sheets]
    if need_labels and not any(complete):
        raise Refusal(
            f"The columns {settings.time_column!r} and {settings.event_column!r} are in different sheets. "
            "Put the times and the events in one sheet."
        )
    events: list[str | None] = []
    for sheet, has_both in zip(sheets, complete, strict=True):
        events += sheet.events if has_both else [None] * len(sheet.rows)
    return events


def _labelled_by_name(manifest: Sheet, need_labels: bool, notes: list[str]) -> Sheet:
    study = study_in_name(manifest.name)
    if study:
        return _with_values_from_name(manifest, f"the label {study}", notes, label=study, of_patient=True)
    if need_labels:
        raise Refusal(
            f"The manifest {manifest.name} holds no labels. Put its TCGA study in the file's name, as in "
            "TCGA-LUAD.txt, or add a sheet that has labels, such as a clinical export."
        )
    return manifest


def _with_values_from_name(sheet: Sheet, description: str, notes: list[str], **values: Any) -> Sheet:
    notes.append(f"The file name {sheet.name} gives its {count(len(sheet.rows), 'row')} {description}.")
    return replace(sheet, rows=[replace(row, **values) for row in sheet.rows])


def _refuse_missing_columns(sheets: Sequence[Sheet], required: Mapping[str, str]) -> None:
    for role, name in required.items():
        found = {normalize_column(sheet.columns.get(role, "")) for sheet in sheets}
        if normalize_column(name) not in found:
            titles = dict.fromkeys(title for sheet in sheets for title in sheet.header)
            setting = "time" if role == "label" and "event" in required else role
            raise Refusal(
                f"There is no {name!r} column in {examples([sheet.name for sheet in sheets])}. The columns are: "
                f"{examples(titles, COLUMNS_SHOWN)}. Choose one with --set cohort.{setting}_column=NAME."
            )


def _refuse_unused_sheets(sheets: Sequence[Sheet], other_columns: Sequence[str]) -> None:
    """Refuses a sheet that adds nothing. It may list held-out slides, which would otherwise be trained on."""
    wanted = set(map(normalize_column, other_columns))
    for sheet in sheets:
        if len(sheet.columns) > 1 or split_in_file_name(sheet.name) or is_manifest(sheet.header):
            continue
        if not wanted.isdisjoint(map(normalize_column, sheet.header)):
            continue
        others = [other for other in sheets if other is not sheet]
        if others and ("patient" in sheet.columns or any("slide" in other.columns for other in others)):
            split_files.refuse_folds(sheet.header, sheet.name)
            raise Refusal(
                f"The sheet {sheet.name} adds nothing to the other sheets. "
                f"Its columns are: {examples(sheet.header, COLUMNS_SHOWN)}. "
                "Choose one with --set cohort.label_column=NAME (or patient_column, site_column, split_column). "
                "If it lists the training, validation or test set, put train, val or test in the file's name."
            )


def _unused_split_warning(sheet: Sheet) -> str:
    setting = shlex.quote(f"cohort.split_column={sheet.split_like}")
    return (
        f"The column {sheet.split_like!r} of {sheet.name} holds train and test, but is not used as the split. "
        f"Use it with --set {setting}, or silence this warning with --set split.by=patient."
    )


def _unify_spellings(rows: list[Row], column: str) -> list[Row]:
    """Gives equal values, such as `Leeds` and `LEEDS` or `1` and `1.0`, the spelling that most rows have."""
    texts = [getattr(row, column) for row in rows]
    spellings = commonest_spellings(texts)
    corrections: dict[str, Any] = {text: {column: spelling} for text, spelling in spellings.items() if spelling != text}
    return [
        replace(row, **corrections[text]) if text in corrections else row for row, text in zip(rows, texts, strict=True)
    ]
