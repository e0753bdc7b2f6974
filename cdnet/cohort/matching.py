"""Matching the slide names in a sheet to the slides that exist."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import cache

from cdnet.cohort.sheet import Row
from cdnet.cohort.tcga import barcode
from cdnet.cohort.text import normalize_name
from cdnet.errors import Refusal
from cdnet.slides.discover import EXTENSIONS, without_ome
from cdnet.slides.sources import PICTURE_EXTENSIONS
from cdnet.wording import examples

_EXTENSIONS = {*EXTENSIONS, *PICTURE_EXTENSIONS, ".h5", ".pt", ".parquet", ".npy", ".npz", ".safetensors", ".csv"}


def match(slide_ids: Collection[str], rows: Sequence[Row]) -> tuple[dict[str, list[Row]], list[Row]]:
    """Returns the rows of each slide, and the rows that match no slide.

    An exact match beats one of normalised names, which beats one of TCGA barcodes. A tie is refused.
    """
    exact = set(slide_ids)

    @cache
    def index(key_of: Callable[[str], str | None]) -> dict[str | None, list[str]]:
        slides: dict[str | None, list[str]] = defaultdict(list)
        for slide_id in slide_ids:
            if key := key_of(slide_id):
                slides[key].append(slide_id)
        return slides

    def closest(name: str) -> list[str]:
        spellings = name, _file_name(name), short_name(name)
        for text in spellings:
            if text in exact:
                return [text]
        for key_of in (normalize_name, _name_without_ome, _slide_barcode):
            for text in spellings:
                if found := index(key_of).get(key_of(text)):
                    return found
        return []

    matched = defaultdict(list)
    unmatched = []
    for row in rows:
        found = [row.slide]
        if row.slide not in exact:
            found = [slide_id for slide_id in closest(row.slide) if not _is_other_scan(short_name(row.slide), slide_id)]
        if len(found) > 1:
            raise Refusal(
                f"The name {row.slide} on {row.location} matches several slides: {examples(found)}. "
                "Write the full name of one."
            )
        if found:
            matched[found[0]].append(row)
        else:
            unmatched.append(row)
    return matched, unmatched


def slides_named(rows: Sequence[Row]) -> list[str]:
    """Returns the slides that the rows name, if all exist. A barcode and a full name with it are one slide."""
    written = {short_name(row.slide) for row in rows if row.slide}
    names = sorted(name if without_ome(name) in written else without_ome(name) for name in written)
    in_full_names = {_slide_barcode(name) for name in names if "." in name} - {None}
    names = [name for name in names if "." in name or _slide_barcode(name) not in in_full_names]
    return list({normalize_name(name): name for name in names}.values())


def short_name(name: str) -> str:
    """Returns a slide's name without its folders or extension."""
    file_name = _file_name(name)
    stem, dot, extension = file_name.rpartition(".")
    return stem if dot + extension.lower() in _EXTENSIONS else file_name


def _file_name(name: str) -> str:
    return name.rpartition("/")[2].rpartition("\\")[2]


def _name_without_ome(name: str) -> str:
    return normalize_name(without_ome(name))


def _slide_barcode(name: str) -> str | None:
    code = barcode(name)
    return code.slide if code else None


def _is_other_scan(name: str, slide_id: str) -> bool:
    """Two full TCGA names with one barcode and different UUIDs are different files."""
    if "." not in name or "." not in slide_id or not barcode(name):
        return False
    return not normalize_name(slide_id).startswith(_name_without_ome(name))
