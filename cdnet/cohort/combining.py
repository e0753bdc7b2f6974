"""Several sheets as one list of rows, with what their files' names add."""

import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any

from cdnet.cohort.columns import asked_columns
from cdnet.cohort.doubtful_ids import refuse_doubtful_ids
from cdnet.cohort.gdc import is_manifest
from cdnet.cohort.missing import missing_labels
from cdnet.cohort.people import People, find_people
from cdnet.cohort.sheet import Row, Sheet
from cdnet.cohort.tcga import study_in_name
from cdnet.cohort.text import normalize_column, normalize_name, with_plain_minus
from cdnet.config.cohort import CohortSettings
from cdnet.errors import Refusal
from cdnet.wording import count, examples


@dataclass(frozen=True)
class Combined:
    rows: list[Row]
    notes: list[str]
    """How the sheets were read, such as what came from a file's name, for the user to check."""
    others_train: bool = False
    """A file lists the test slides and none says which train, so all the others do."""
    unused_splits: Sequence[str] = ()
    """Warnings of columns that look like a split, when no sheet gives one."""
    hospitals: Mapping[str, str] = field(default_factory=dict)
    """By TCGA site code."""
    people: People = field(default_factory=lambda: People([], {}))


def combine(sheets: Sequence[Sheet], settings: CohortSettings, need_labels: bool = True) -> Combined:
    hospitals = {code: name for sheet in sheets for code, name in sheet.hospitals.items()}
    notes = [text for sheet in sheets for text in sheet.notes]
    sheets = [sheet for sheet in sheets if not sheet.hospitals]
    if not sheets:
        raise Refusal("A table of site codes names no slides. Add a sheet that does, with another --labels.")
    names_label = settings.label_column == CohortSettings().label_column and all(
        "label" not in sheet.columns for sheet in sheets
    )
    rows, sides = list[Row](), set()
    for sheet in sheets:
        added: dict[str, Any] = {}
        if names_label and is_manifest(sheet.header) and (study := study_in_name(sheet.name)):
            added |= {"label": study, "of_patient": True}
        elif names_label and is_manifest(sheet.header) and need_labels:
            raise Refusal(
                f"The manifest {sheet.name} holds no labels. Put its TCGA study in the file's name, as in "
                "TCGA-LUAD.txt, or add a sheet that has them, such as a clinical export."
            )
        if len(sheets) > 1 and sheet.side and "split" not in sheet.columns:
            added["split"] = sheet.side
            sides.add(sheet.side)
        if added:
            given = " and ".join(f"the {what} {added[what]}" for what in ("label", "split") if what in added)
            notes.append(f"By its name, {sheet.name} gives {count(len(sheet.rows), 'row')} {given}.")
        rows += (replace(row, **added) for row in sheet.rows) if added else sheet.rows
    labelled = not need_labels or (names_label and any(is_manifest(sheet.header) for sheet in sheets))
    _refuse_missing_columns(sheets, settings, labelled)
    others_train = "test" in sides and "train" not in sides and all("split" not in sheet.columns for sheet in sheets)
    _refuse_idle(sheets)
    unused = [] if any(row.split for row in rows) else list(_unused_splits(sheets))
    if missing := missing_labels({row.label for row in rows if row.label}, settings.missing_labels):
        notes.append(f"These labels are read as missing (see cohort.missing_labels): {examples(sorted(missing))}")
        rows = [replace(row, label=None) if row.label in missing else row for row in rows]
    people = find_people(sheets)
    if need_labels and not (settings.patient_column or settings.patient_pattern):
        refuse_doubtful_ids(sheets, people)
    return Combined(_spell_alike(rows), notes, others_train, unused, hospitals, people)


def _refuse_idle(sheets: Sequence[Sheet]) -> None:
    """A list of held-out slides under a name that does not say so would else be passed over, and trained on."""
    for sheet in sheets:
        if len(sheet.columns) > 1 or sheet.side or is_manifest(sheet.header):
            continue
        others = [other for other in sheets if other is not sheet]
        if others and ("patient" in sheet.columns or any("slide" in other.columns for other in others)):
            raise Refusal(
                f"The sheet {sheet.name} adds nothing to the others. Its columns are: {examples(sheet.header, 250)}. "
                "Name one with --set cohort.label_column=NAME (or patient_column, site_column, split_column). "
                "If it lists one side of the split, put train, val or test in its file's name."
            )


def _unused_splits(sheets: Sequence[Sheet]) -> Iterator[str]:
    for sheet in sheets:
        if title := sheet.split_like:
            yield (
                f"The column {title!r} of {sheet.name} holds train and test, but is not the split that is used. "
                f"Use it with --set {shlex.quote(f'cohort.split_column={title}')}, or confirm with "
                "--set split.by=patient."
            )


def _refuse_missing_columns(sheets: Sequence[Sheet], settings: CohortSettings, labelled: bool) -> None:
    for meaning, name in asked_columns(settings).items():
        if meaning == "label" and labelled:
            continue
        if all(normalize_column(sheet.columns.get(meaning, "")) != normalize_column(name) for sheet in sheets):
            cells = dict.fromkeys(cell for sheet in sheets for cell in sheet.header)
            named, one = ", ".join(sheet.name for sheet in sheets), len(sheets) == 1
            raise Refusal(
                f"The sheet{f' {named} has' if one else f's {named} have'} no {name!r} column. "
                f"The columns are: {examples(cells, 250)}. Name another with --set cohort.{meaning}_column=NAME."
            )


def _spell_alike(rows: list[Row]) -> list[Row]:
    """`LUAD` and `luad`, or `1` and `1.0`, are one value, spelt as most rows spell it."""

    def same(text: str) -> str:
        folded = with_plain_minus(normalize_name(text)).removesuffix(".")
        return folded[:-2] if folded.endswith((".0", ",0")) and folded[:-2].isdecimal() else folded

    for column in ("label", "patient", "site"):
        counts = Counter(filter(None, texts := list(map(attrgetter(column), rows))))
        usual: dict[str, str] = {}
        ranked = sorted(sorted(counts), key=counts.__getitem__, reverse=True)
        respelt: dict[str, Any] = {text: to for text in ranked if (to := usual.setdefault(same(text), text)) != text}
        rows = [replace(r, **{column: respelt[t]}) if t in respelt else r for r, t in zip(rows, texts, strict=True)]
    return rows
