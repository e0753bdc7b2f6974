"""Joining the sheet's rows to the slides that exist."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from cdnet.cohort.sheet import Row
from cdnet.cohort.tcga import as_site_code, barcode, is_site_code, site_of_patient
from cdnet.cohort.text import normalize_name, side_named
from cdnet.errors import Refusal
from cdnet.slides.discover import EXTENSIONS
from cdnet.wording import examples

_EXTENSIONS = {*EXTENSIONS, ".h5", ".pt", ".parquet"}


@dataclass(frozen=True)
class Match:
    rows: dict[str, list[Row]]
    """Those that name each slide."""
    spare: list[Row]


def match(slide_ids: Collection[str], rows: Sequence[Row]) -> Match:
    """A row names the slide that fits it most exactly; if two fit equally well, it is refused."""
    exact = set(slide_ids)

    @cache
    def index(way: Callable[[str], str | None]) -> dict[str | None, list[str]]:
        fitting = defaultdict[str | None, list[str]](list)
        for slide_id in sorted(slide_ids):
            if key := way(slide_id):
                fitting[key].append(slide_id)
        return fitting

    def best_fits(name: str) -> list[str]:
        spellings = name, _file_name(name), (short := short_name(name))
        fits = next(([text] for text in spellings if text in exact), None) or next(
            filter(None, (index(way).get(way(text)) for way in (normalize_name, _barcode) for text in spellings)), []
        )
        return [slide_id for slide_id in fits if not _other_scan(short, slide_id)]

    matched, spare = defaultdict(list), []
    for row in rows:
        found = [row.slide] if row.slide in exact else best_fits(row.slide)
        if len(found) > 1:
            raise Refusal(f"{row.slide}, on {row.place}, fits several slides: {examples(found)}. Name one.")
        if found:
            matched[found[0]].append(row)
        else:
            spare.append(row)
    return Match(dict(matched), spare)


def merge(slide_id: str, rows: Sequence[Row]) -> Row:
    """One row with all that the rows say, or a refusal if they disagree."""
    if len(rows) == 1:
        return rows[0]
    merged: dict[str, Any] = {}
    for column in ("label", "patient", "site", "split", "mpp"):
        given = [(value, row) for row in rows if (value := getattr(row, column)) is not None]
        for other, row in given[1:]:
            one, first = given[0]
            if _meaning(column, one) != _meaning(column, other):
                raise Refusal(
                    f"The sheet gives slide {slide_id} two values for {column}: "
                    f"{one} on {first.place} and {other} on {row.place}."
                )
        merged[column] = given[0][0] if given else None
    return replace(rows[0], **merged)


def slides_named(rows: Sequence[Row]) -> list[str]:
    """The slides that the rows would name if all existed. A barcode stands for the full name that has it."""
    names = sorted({short_name(row.slide) for row in rows if row.slide})
    full = {_barcode(name) for name in names if "." in name} - {None}
    return list({normalize_name(name): name for name in names if "." in name or _barcode(name) not in full}.values())


def short_name(name: str) -> str:
    """What a sheet calls a slide, without folders or extension."""
    stem, dot, extension = (file := _file_name(name)).rpartition(".")
    return stem if f"{dot}{extension.lower()}" in _EXTENSIONS else file


def with_patients(rows: Mapping[str, Row]) -> dict[str, Row]:
    """Every row with its patient: the sheet's, else the barcode's. Only a sheet that names none may lack one."""
    named = any(row.patient for row in rows.values())
    codes = {slide_id: code for slide_id in rows if (code := barcode(slide_id))}
    of_barcode: dict[str, tuple[str, str]] = {}
    for slide_id, code in codes.items():
        if patient := rows[slide_id].patient:
            first_slide, first = of_barcode.setdefault(code.patient, (slide_id, patient))
            if first != patient:
                raise Refusal(
                    f"Slides {first_slide} and {slide_id} are of one patient by their barcodes, "
                    f"but the sheet gives them to {first} and {patient}."
                )
    filled = {}
    for slide_id, row in rows.items():
        if slide_id in codes:
            code = codes[slide_id]
            row = replace(row, patient=of_barcode.get(code.patient, ("", code.patient))[1], site=row.site or code.site)
        elif not row.site and (site := site_of_patient(row.patient or slide_id)):
            row = replace(row, site=site)
        if named and row.label and not row.patient:
            raise Refusal(
                f"The sheet gives slide {slide_id} no patient ({row.place}), so it could end up "
                "on the other side of the split from that patient's other slides. Fill it in."
            )
        filled[slide_id] = row
    return filled


def with_hospitals(rows: Mapping[str, Row], hospitals: Mapping[str, str]) -> dict[str, Row]:
    """The rows with a hospital in place of each site code that `hospitals` has."""
    coded = [slide_id for slide_id, row in rows.items() if is_site_code(row.site, slide_id, row.patient)]
    renamed = dict(rows)
    # If no barcode shows which sites are codes, the table was given for the sheet's own site column.
    for slide_id in coded or rows:
        row = rows[slide_id]
        if row.site and (hospital := hospitals.get(as_site_code(row.site))):
            renamed[slide_id] = replace(row, site=hospital)
    return renamed


def _meaning(column: str, value: object) -> str:
    return (column == "split" and side_named(str(value))) or normalize_name(str(value))


def _file_name(name: str) -> str:
    return name.rpartition("/")[2].rpartition("\\")[2]


def _barcode(name: str) -> str | None:
    return code.slide if (code := barcode(name)) else None


def _other_scan(name: str, slide_id: str) -> bool:
    """Two full TCGA names that share a barcode and differ in their UUID are different files."""
    return (
        "." in name
        and "." in slide_id
        and bool(barcode(name))
        and not normalize_name(slide_id).startswith(normalize_name(name))
    )
