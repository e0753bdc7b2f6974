"""Joining the sheets' rows into one row for each slide."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from cdnet.cohort.combining import CombinedSheets
from cdnet.cohort.matching import match, short_name
from cdnet.cohort.sheet import Row
from cdnet.cohort.tcga import as_site_code, barcode, is_site_code, site_of_patient
from cdnet.cohort.text import normalize_name, parse_split
from cdnet.errors import Refusal
from cdnet.slides.discover import OME
from cdnet.wording import count, examples


@dataclass
class JoinedRows:
    rows: dict[str, Row] = field(default_factory=dict)
    """The row of each slide, in order of slide id."""
    slides_without_row: list[str] = field(default_factory=list)
    rows_without_slide: list[Row] = field(default_factory=list)
    patients_without_slide: list[str] = field(default_factory=list)
    withheld: dict[str, str] = field(default_factory=dict)
    """The slides that did not get their patient's label, with the reason: `normal-tissue` or `frozen`."""
    repeats: list[str] = field(default_factory=list)
    """The slides that one sheet has several rows for, with their line numbers."""
    left_out: set[str] = field(default_factory=set)
    """The slides that have no label on purpose, and so need no warning."""

    def leave_out(self, slide_ids: Collection[str]) -> None:
        self.left_out.update(slide_ids)
        for slide_id in slide_ids:
            self.rows[slide_id] = replace(self.rows[slide_id], label=None)
            self.withheld.pop(slide_id, None)

    def forget_absent(self, unwanted: Sequence[Row]) -> None:
        """Stops warning that these rows of the sheets have no slide."""
        slides = {row.slide for row in unwanted if row.slide}
        patients = {row.patient for row in unwanted if not row.slide}
        self.rows_without_slide = [
            row for row in self.rows_without_slide if row.slide not in slides and row.patient not in patients
        ]
        self.patients_without_slide = [name for name in self.patients_without_slide if name not in patients]

    def problems(self, splits: bool) -> Iterator[str]:
        """Yields a warning for each kind of mismatch. The text does not depend on the order of the rows."""
        left_out = ", left out of training and testing" if splits else ""
        explained = self.left_out.union(self.withheld)
        unlabelled = [name for name, row in self.rows.items() if splits and not row.label and name not in explained]
        normal = [name for name, reason in self.withheld.items() if reason == "normal-tissue"]
        frozen = [name for name, reason in self.withheld.items() if reason == "frozen"]
        for names, noun, problem in (
            (sorted({row.slide for row in self.rows_without_slide}), "row", "of the sheet with no slide"),
            (self.patients_without_slide, "patient", "of the sheet with no slide"),
            (self.slides_without_row, "slide", f"with no row in the sheet{left_out}"),
            (unlabelled, "slide", f"with no label{left_out}"),
            (normal, "normal-tissue slide", f"not given the patient's label{left_out}"),
            (frozen, "frozen slide", f"not given the patient's label (see cohort.keep_frozen){left_out}"),
            (self._normal_labelled_as_tumour(), "normal-tissue slide", "with the label of the same patient's tumour"),
        ):
            if names:
                yield f"{count(len(names), noun)} {problem}: {examples(names)}"

    def _normal_labelled_as_tumour(self) -> list[str]:
        normal = {}
        tumours = set()
        for slide_id, row in self.rows.items():
            code = barcode(slide_id)
            if code and row.label:
                if code.is_normal:
                    normal[slide_id] = code.patient, row.label
                else:
                    tumours.add((code.patient, row.label))
        return [slide_id for slide_id in normal if normal[slide_id] in tumours]


def join(slide_ids: Collection[str], sheets: CombinedSheets, keep_frozen: bool = False) -> JoinedRows:
    slide_ids = sorted(slide_ids)
    slide_rows, unmatched = match(slide_ids, [row for row in sheets.rows if row.slide])
    patient_rows = defaultdict(list)
    for row in sheets.rows:
        if row.patient and not row.slide:
            patient_rows[_patient_key(row.patient)].append(row)

    joined = JoinedRows(rows_without_slide=unmatched)
    patients_found = set()
    for slide_id in slide_ids:
        rows = slide_rows.get(slide_id, [])
        if len(rows) > 1:
            joined.repeats += _repeats(slide_id, rows)
        patient = _find_patient(slide_id, rows, patient_rows) if patient_rows else None
        if patient:
            rows = rows + patient_rows[patient]
            patients_found.add(patient)
        if not rows:
            joined.slides_without_row.append(slide_id)
            continue

        row = rows[0]
        if len(rows) > 1 or row.of_patient:
            row, withheld = _merge(slide_id, rows, keep_frozen)
            if withheld:
                joined.withheld[slide_id] = withheld
        if sheets.others_train and not row.split:
            row = replace(row, split="train")
        if sheets.people.person_of and row.patient:
            row = replace(row, patient=sheets.people.person(row.patient))
        joined.rows[slide_id] = row

    absent = patient_rows.keys() - patients_found
    joined.patients_without_slide = sorted(str(patient_rows[key][0].patient) for key in absent)
    if patient_rows and not patients_found:
        first_row, *_ = next(iter(patient_rows.values()))
        raise Refusal(
            f"The sheet {first_row.sheet} has no 'slide_id' column, and its patients "
            f"({examples(joined.patients_without_slide)}) match none of the slides ({examples(slide_ids)}). "
            "Add the column, or a second sheet with slide_id and patient_id."
        )
    if not joined.rows:
        names = sorted({row.slide for row in unmatched})
        raise Refusal(
            f"No row of the sheet names any of the slides. The sheet has {examples(names)}; "
            f"the slides are {examples(slide_ids)}. Write each slide's file name in the slide_id column."
        )
    joined.rows = with_patients(joined.rows)
    if sheets.hospitals:
        _name_hospitals(joined.rows, sheets.hospitals)
    return joined


def unfit_for_patient(slide_id: str, tissue: str | None, keep_frozen: bool) -> str | None:
    """Returns why a slide does not represent its patient's tumour: `normal-tissue`, `frozen`, or None if it does."""
    code = barcode(slide_id)
    if (code and code.is_normal) or re.search("(?<![a-z])normal", normalize_name(tissue or "")):
        return "normal-tissue"
    return "frozen" if not keep_frozen and is_frozen(slide_id, tissue) else None


def is_frozen(slide_id: str, tissue: str | None) -> bool:
    code = barcode(slide_id)
    return bool(code and code.is_frozen) or "frozen" in normalize_name(tissue or "")


def with_patients(rows: Mapping[str, Row]) -> dict[str, Row]:
    """Returns the rows with the patients and sites that TCGA barcodes give, where the sheet gives none.

    If the sheet names any patient, every labelled slide must end up with one.
    """
    codes = {slide_id: code for slide_id in rows if (code := barcode(slide_id))}
    first_slides: dict[str, str] = {}
    sheet_patients: dict[str, str] = {}
    for slide_id, code in codes.items():
        patient = rows[slide_id].patient
        if patient:
            first_slide = first_slides.setdefault(code.patient, slide_id)
            first_patient = sheet_patients.setdefault(code.patient, patient)
            if first_patient != patient:
                raise Refusal(
                    f"Slides {first_slide} and {slide_id} are from one patient by their barcodes, "
                    f"but the sheet gives them the patients {first_patient} and {patient}. Correct the sheet."
                )

    names_patients = any(row.patient for row in rows.values())
    completed = {}
    for slide_id, row in rows.items():
        if slide_id in codes:
            code = codes[slide_id]
            row = replace(row, patient=sheet_patients.get(code.patient, code.patient), site=row.site or code.site)
        elif not row.site and (site := site_of_patient(row.patient or slide_id)):
            row = replace(row, site=site)
        if names_patients and row.label and not row.patient:
            raise Refusal(
                f"The sheet gives slide {slide_id} no patient ({row.location}), so it could be assigned "
                "to a different split from that patient's other slides. Fill in the patient."
            )
        completed[slide_id] = row
    return completed


def _merge(slide_id: str, rows: Sequence[Row], keep_frozen: bool) -> tuple[Row, str | None]:
    """Returns one row with the values of all the rows, and the reason if it was denied its patient's label."""
    tissue = " ".join(sorted({row.tissue for row in rows if row.slide and row.tissue})) or None
    unfit = None
    if any(row.of_patient and row.label for row in rows):
        unfit = unfit_for_patient(slide_id, tissue, keep_frozen)
    if unfit:
        rows = [replace(row, label=None) if row.of_patient else row for row in rows]

    values = {
        column: _agreed_value(slide_id, column, [(getattr(row, column), row) for row in rows])
        for column in ("label", "patient", "site", "split", "mpp")
    }
    clinical = {
        column: _agreed_value(slide_id, column, [(row.clinical.get(column), row) for row in rows])
        for column in dict.fromkeys(column for row in rows for column in row.clinical)
    }
    merged = replace(rows[0], tissue=tissue, clinical=clinical, **values)
    return merged, None if merged.label else unfit


def _agreed_value(slide_id: str, column: str, cells: Sequence[tuple[Any, Row]]) -> Any:
    """Returns the value that the rows have in a column. Rows that disagree are refused."""
    given = [(value, row) for value, row in cells if value is not None]
    if not given:
        return None
    value, first_row = given[0]
    for other, row in given[1:]:
        if _comparable(column, value) != _comparable(column, other):
            raise Refusal(
                f"The sheet gives slide {slide_id} two values for {column}: "
                f"{value} on {first_row.location} and {other} on {row.location}. Correct one of them."
            )
    return value


def _comparable(column: str, value: object) -> str:
    return (column == "split" and parse_split(str(value))) or normalize_name(str(value))


def _name_hospitals(rows: dict[str, Row], hospitals: Mapping[str, str]) -> None:
    """Replaces the site codes in the rows by their hospitals."""
    coded = [slide_id for slide_id, row in rows.items() if is_site_code(row.site, slide_id, row.patient)]
    # If no barcode shows which sites are codes, the table was given for the sheet's own site column.
    for slide_id in coded or rows:
        row = rows[slide_id]
        if row.site and (hospital := hospitals.get(as_site_code(row.site))):
            rows[slide_id] = replace(row, site=hospital)


def _find_patient(slide_id: str, rows: Sequence[Row], known: Collection[str]) -> str | None:
    """Returns the slide's patient among `known`: from its rows, else its barcode, else its file name."""
    names = [row.patient for row in rows if row.patient]
    if not names:
        code = barcode(slide_id)
        names = [code.patient, slide_id] if code else [slide_id, slide_id + OME]
    return next((key for key in map(_patient_key, names) if key in known), None)


def _patient_key(patient: str) -> str:
    """Drops a file extension, since some sheets, such as CAMELYON17's, have file names in the patient column."""
    stem = patient.rpartition(".")[0]
    return normalize_name(stem if stem and short_name(patient) == stem else patient)


def _repeats(slide_id: str, rows: Sequence[Row]) -> Iterator[str]:
    for sheet, repeats in Counter(row.sheet for row in rows).items():
        if repeats > 1:
            lines = [str(row.line) for row in rows if row.sheet == sheet]
            yield f"{slide_id} (lines {examples(lines)} of {sheet})"
