"""What the sheets, taken together, say of each slide that exists."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from cdnet.cohort.combining import Combined
from cdnet.cohort.matching import match, merge, short_name, with_hospitals, with_patients
from cdnet.cohort.sheet import Row
from cdnet.cohort.tcga import barcode
from cdnet.cohort.text import normalize_name
from cdnet.errors import Refusal
from cdnet.wording import count, examples

_MOST_LISTED = 1000


@dataclass
class Joined:
    rows: dict[str, Row] = field(default_factory=dict)
    """By slide id, in order."""
    slides_without_row: list[str] = field(default_factory=list)
    rows_without_slide: list[Row] = field(default_factory=list)
    patients_without_slide: list[str] = field(default_factory=list)
    withheld: dict[str, str] = field(default_factory=dict)
    """Slides that did not get their patient's label, as `normal-tissue` or `frozen`."""
    repeats: list[str] = field(default_factory=list)

    def problems(self, splits: bool) -> Iterator[str]:
        """Everything that did not join. The text does not depend on the order of rows."""
        left_out = ", left out of training and testing" if splits else ""
        unlabelled = [name for name, row in self.rows.items() if splits and not row.label and name not in self.withheld]
        normal, frozen = (
            [n for n, why in self.withheld.items() if why == kind] for kind in ("normal-tissue", "frozen")
        )
        for names, noun, problem in (
            (sorted({row.slide for row in self.rows_without_slide}), "row", "of the sheet with no slide"),
            (self.patients_without_slide, "patient", "of the sheet with no slide"),
            (self.slides_without_row, "slide", f"with no row in the sheet{left_out}"),
            (unlabelled, "slide", f"with no label{left_out}"),
            (normal, "normal-tissue slide", f"not given the patient's label{left_out}"),
            (frozen, "frozen slide", f"not given the patient's label (see cohort.keep_frozen){left_out}"),
            (self._normal_as_tumour(), "normal-tissue slide", "with the label of the same patient's tumour"),
        ):
            if names:
                yield f"{count(len(names), noun)} {problem}: {examples(names, _MOST_LISTED)}"

    def _normal_as_tumour(self) -> list[str]:
        codes = {name: code for name, row in self.rows.items() if row.label and (code := barcode(name))}
        tumours = {(code.patient, self.rows[name].label) for name, code in codes.items() if not code.is_normal}
        return [n for n, code in codes.items() if code.is_normal and (code.patient, self.rows[n].label) in tumours]


def join(slide_ids: Collection[str], sheets: Combined, keep_frozen: bool = False) -> Joined:
    found = match(slide_ids, [row for row in sheets.rows if row.slide])
    of_patient, used = defaultdict(list), set[str]()
    for row in sheets.rows:
        if row.patient and not row.slide:
            of_patient[normalize_name(_without_extension(row.patient))].append(row)

    joined = Joined(rows_without_slide=found.spare)
    for slide_id in sorted(slide_ids):
        rows = found.rows.get(slide_id, [])
        if len(rows) == 1 and not (of_patient or rows[0].of_patient or sheets.others_train):  # nothing to join
            joined.rows[slide_id] = rows[0]
            continue
        joined.repeats += _repeats(slide_id, rows)
        if patient := _patient_among(slide_id, rows, of_patient):
            rows = [*rows, *of_patient[patient]]
            used.add(patient)
        if not rows:
            joined.slides_without_row.append(slide_id)
            continue
        tissue = " ".join(sorted({row.tissue for row in rows if row.slide and row.tissue})) or None
        has_patients_label = any(row.of_patient and row.label for row in rows)
        if has_patients_label and (unfit := unfit_for_patient(slide_id, tissue, keep_frozen)):
            rows = [replace(row, label=None) if row.of_patient else row for row in rows]
            if not any(row.label for row in rows):
                joined.withheld[slide_id] = unfit
        row = merge(slide_id, rows)
        row = row if row.tissue == tissue else replace(row, tissue=tissue)
        joined.rows[slide_id] = replace(row, split="train") if sheets.others_train and not row.split else row

    joined.patients_without_slide = sorted(str(rows[0].patient) for key, rows in of_patient.items() if key not in used)
    if of_patient and not used:
        raise Refusal(
            f"The sheet {next(iter(of_patient.values()))[0].sheet} has no 'slide_id' column, and its patients "
            f"({examples(joined.patients_without_slide, 5)}) own none of the slides ({examples(sorted(slide_ids), 5)}). "
            "Add the column, or a second sheet with slide_id and patient_id."
        )
    if not joined.rows:
        raise Refusal(
            f"No row of the sheet names any of the slides. The sheet has "
            f"{examples(sorted({row.slide for row in found.spare}), 5)}; the slides are {examples(sorted(slide_ids), 5)}."
        )
    for slide_id, row in joined.rows.items() if sheets.people.person_of else ():
        joined.rows[slide_id] = replace(row, patient=row.patient and sheets.people.person(row.patient))
    joined.rows = with_patients(joined.rows)
    if sheets.hospitals:
        joined.rows = with_hospitals(joined.rows, sheets.hospitals)
    return joined


def _patient_among(slide_id: str, rows: Sequence[Row], known: Mapping[str, object]) -> str | None:
    """By the slide's own rows, else by its barcode, else by a file that is named after its patient."""
    if not known:
        return None
    code = barcode(slide_id)
    names = [row.patient for row in rows if row.patient] or [code.patient if code else slide_id, slide_id]
    keys = (normalize_name(_without_extension(name)) for name in names)
    return next((key for key in keys if key in known), None)


def _without_extension(patient: str) -> str:
    """Some sheets, such as CAMELYON17's, have file names in their patient column."""
    stem = patient.rpartition(".")[0]
    return stem if stem and short_name(patient) == stem else patient


def unfit_for_patient(slide_id: str, tissue: str | None, keep_frozen: bool) -> str | None:
    """Why a slide does not stand for its patient's tumour: `normal-tissue` or `frozen`."""
    code, described = barcode(slide_id), normalize_name(tissue or "")
    if (code and code.is_normal) or re.search("(?<![a-z])normal", described):
        return "normal-tissue"
    return "frozen" if not keep_frozen and is_frozen(slide_id, tissue) else None


def is_frozen(slide_id: str, tissue: str | None) -> bool:
    code = barcode(slide_id)
    return bool(code and code.is_frozen) or "frozen" in normalize_name(tissue or "")


def _repeats(slide_id: str, rows: Sequence[Row]) -> Iterator[str]:
    for sheet in dict.fromkeys(row.sheet for row in rows) if len(rows) > 1 else ():
        if len(lines := sorted({row.line for row in rows if row.sheet == sheet})) > 1:
            yield f"{slide_id} (lines {examples(list(map(str, lines)), 5)} of {sheet})"
