"""Reading patients from the slides' names, where the sheet gives none or a different one for every slide."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace

from cdnet.cohort.doubtful_ids import confirming_option
from cdnet.cohort.matching import short_name
from cdnet.cohort.sheet import Row
from cdnet.cohort.tcga import barcode
from cdnet.cohort.text import normalize_name
from cdnet.errors import Refusal
from cdnet.slides.discover import without_ome

_EXPLICIT_PATIENT = r"(?<![a-z])(?:patient|subject|participant|donor|case)[-_ ]?\d+(?![^-_. ])"
"""Finds `patient_007` in `patient_007_node_2`."""
_PART = "[^-_. ]+"
_PATIENT_PARTS = (
    _EXPLICIT_PATIENT,
    f"^{_PART}",
    *(f"^(?:{_PART}[-_. ]+){{{parts}}}{_PART}" for parts in range(1, 5)),
    r"^.*\d(?=[a-z]?$)",
)
"""Parts of a name that may be the patient, such as `S24-17` in `S24-17-A1`, or `17` in `17b`."""
_MIN_PATIENTS = 3
_MAX_SLIDES_PER_PATIENT = 3


def each_is_own_patient(rows: Mapping[str, Row]) -> bool:
    """Returns whether nothing says that two of these slides are from one person."""
    patients = {row.patient or slide_id for slide_id, row in rows.items()}
    return len(patients) == len(rows) and not any(map(barcode, rows))


def explicit_pattern(rows: Mapping[str, Row]) -> str | None:
    """Returns a pattern for the patient, if the sheet has no ids of its own and the names spell the patients out."""
    prefixes = set()
    patients = set()
    for slide_id, row in rows.items():
        found = re.search(_EXPLICIT_PATIENT, normalize_name(slide_id))
        patient = without_ome(short_name(row.patient or slide_id))
        if not found or normalize_name(patient) != normalize_name(without_ome(slide_id)):
            return None
        prefixes.add(found.string[: found.start()])
        patients.add(found[0])
    # `leeds_case1` and `oslo_case1` may be two people.
    return _EXPLICIT_PATIENT if len(prefixes) == 1 and len(patients) < len(rows) else None


def with_named_patients(rows: Mapping[str, Row], pattern: str) -> dict[str, Row]:
    """Returns the rows with the patient that the pattern finds in each name. It may not divide a sheet's patient."""
    named: dict[str, Row] = {}
    spelling: dict[str, str] = {}
    first_slide: dict[str, str] = {}
    for slide_id, row in rows.items():
        patient = _find(pattern, slide_id)
        if not patient:
            raise Refusal(
                f"cohort.patient_pattern is {pattern}, which finds no patient in the slide name {slide_id}. "
                "Change the pattern, or unset it."
            )
        patient = spelling.setdefault(normalize_name(patient), patient)
        named[slide_id] = replace(row, patient=patient)
        other = first_slide.setdefault(row.patient, slide_id) if row.patient else slide_id
        if named[other].patient != patient:
            raise Refusal(
                f"cohort.patient_pattern is {pattern}, which gives {other} and {slide_id} different patients. "
                f"Both are slides of {row.patient}. Change the pattern, or unset it."
            )
    return named


def refuse_shared_names(rows: Mapping[str, Row], patient_columns: Sequence[str]) -> None:
    """Refuses names such as `S24-17-A1` and `S24-17-B1`. Only the user knows if they are blocks of one specimen."""
    for pattern in _PATIENT_PARTS:
        groups: dict[str, list[str]] = {}
        for slide_id in rows:
            part = _find(pattern, slide_id) or ""
            key = part if re.search(r"\d", part) else slide_id
            groups.setdefault(key, []).append(slide_id)
        if not _look_like_patients(groups):
            continue
        part, slides = next(group for group in groups.items() if len(group[1]) > 1)
        raise Refusal(
            f"The sheet gives no two slides the same patient, but {slides[0]} and {slides[1]} share "
            f"{part}, and the {len(rows):,} names form {len(groups):,} such groups. If each group is one person, "
            f"give its slides one patient id, or use --set {shlex.quote(f'cohort.patient_pattern={pattern}')}. "
            f"If every slide is from a different person, confirm it with {confirming_option(patient_columns)}."
        )


def _look_like_patients(groups: Mapping[str, list[str]]) -> bool:
    """Patients make many small groups, or repeat a few endings such as `A1`. Years and batches do neither."""
    slides = sum(map(len, groups.values()))
    if not _MIN_PATIENTS <= len(groups) < slides:
        return False
    endings = {name.replace(part, "", 1) for part, names in groups.items() for name in names}
    return slides <= _MAX_SLIDES_PER_PATIENT * len(groups) or len(endings) <= len(groups)


def _find(pattern: str, slide_id: str) -> str | None:
    """Returns the pattern's first group, or its whole match if it has no group."""
    found = re.search(pattern, slide_id, re.IGNORECASE)
    if not found:
        return None
    return found[1] if found.re.groups else found[0]
