"""Patients that the slides' names reveal, where the sheet gives each slide a patient of its own, or none."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace

from cdnet.cohort.doubtful_ids import confirmation
from cdnet.cohort.matching import short_name
from cdnet.cohort.sheet import Row
from cdnet.cohort.tcga import barcode
from cdnet.cohort.text import normalize_name
from cdnet.errors import Refusal

_SAYS_PATIENT = r"(?<![a-z])(?:patient|subject|participant|donor|case)[-_ ]?\d+(?![^-_. ])"
"""Finds `patient_007` in `patient_007_node_2`."""
_PART = "[^-_. ]+"
_PATIENT_PARTS = (
    _SAYS_PATIENT,
    f"^{_PART}",
    *(f"^(?:{_PART}[-_. ]+){{{parts}}}{_PART}" for parts in range(1, 5)),
    r"^.*\d(?=[a-z]?$)",
)
"""What may be the patient in a name: also its first parts, as in `S24-17-A1`, or all but a last letter, as in `17b`."""
_FEWEST_PATIENTS = 3
_USUAL_MOST_SLIDES = 3


def each_is_own_patient(rows: Mapping[str, Row]) -> bool:
    """Whether nothing says that two of these slides are from one person."""
    patients = {row.patient or slide_id for slide_id, row in rows.items()}
    return len(patients) == len(rows) and not any(map(barcode, rows))


def stated_pattern(rows: Mapping[str, Row]) -> str | None:
    """A pattern for the patient, if the sheet has no ids of its own and some names plainly share one."""
    beginnings, patients = set(), set()
    for slide_id, row in rows.items():
        found = re.search(_SAYS_PATIENT, normalize_name(slide_id))
        if not found or normalize_name(short_name(row.patient or slide_id)) != normalize_name(slide_id):
            return None
        beginnings.add(found.string[: found.start()])
        patients.add(found[0])
    # `leeds_case1` and `oslo_case1` may be two people.
    return _SAYS_PATIENT if len(beginnings) == 1 and len(patients) < len(rows) else None


def with_named_patients(rows: Mapping[str, Row], pattern: str) -> dict[str, Row]:
    """The rows with the patient that the pattern finds in each slide's name. It may not part a sheet's patient."""
    named: dict[str, Row] = {}
    spelling: dict[str, str] = {}
    first_slide: dict[str, str] = {}
    for slide_id, row in rows.items():
        patient = _find(pattern, slide_id)
        if not patient:
            raise Refusal(f"cohort.patient_pattern is {pattern}, which finds no patient in the slide name {slide_id}.")
        named[slide_id] = replace(row, patient=spelling.setdefault(normalize_name(patient), patient))
        other = first_slide.setdefault(row.patient, slide_id) if row.patient else slide_id
        if named[other].patient != named[slide_id].patient:
            raise Refusal(
                f"cohort.patient_pattern is {pattern}, which gives {other} and {slide_id} different patients. "
                f"Both are slides of {row.patient}. Change the pattern, or unset it."
            )
    return named


def refuse_shared_names(rows: Mapping[str, Row], patient_columns: Sequence[str]) -> None:
    """`S24-17-A1` and `S24-17-B1` may be two blocks of one specimen, and only the user knows."""
    for pattern in _PATIENT_PARTS:
        groups: dict[str, list[str]] = {}
        for slide_id in rows:
            part = _find(pattern, slide_id) or ""
            groups.setdefault(part if re.search(r"\d", part) else slide_id, []).append(slide_id)
        if not _look_like_patients(groups):
            continue
        part, slides = next(group for group in groups.items() if len(group[1]) > 1)
        raise Refusal(
            f"The sheet gives no two slides the same patient, but {slides[0]} and {slides[1]} share "
            f"{part}, and the {len(rows):,} names form {len(groups):,} such groups. If each group is one person, "
            f"give its slides one patient id, or use --set {shlex.quote(f'cohort.patient_pattern={pattern}')}. "
            f"If every slide is from another person, confirm it with {confirmation(patient_columns)}."
        )


def _look_like_patients(groups: Mapping[str, list[str]]) -> bool:
    """Patients make many small groups, or repeat a few endings such as `A1`. Years and batches do neither."""
    slides = sum(map(len, groups.values()))
    if not _FEWEST_PATIENTS <= len(groups) < slides:
        return False
    endings = {name.replace(part, "", 1) for part, names in groups.items() for name in names}
    return slides <= _USUAL_MOST_SLIDES * len(groups) or len(endings) <= len(groups)


def _find(pattern: str, slide_id: str) -> str | None:
    """The pattern's first group, or all that it matches if it has none."""
    found = re.search(pattern, slide_id, re.IGNORECASE)
    return found[1 if found.re.groups else 0] if found else None
