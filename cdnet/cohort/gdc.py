"""The manifests of the Genomic Data Commons, which list the files of a download."""

import re
from pathlib import Path
from typing import NamedTuple

from cdnet.cohort.cells import read_cells
from cdnet.cohort.text import normalize_column
from cdnet.errors import Refusal

MANIFEST_SUFFIXES = (".txt", ".tsv", ".csv", ".xlsx")
_COLUMNS = ("id", "filename", "md5", "size")
_WHOLE_NUMBER = re.compile(r"(\d{1,18}|\d{1,3}(?:[,.\s]\d{3}){1,5})(?:[.,]00?)?")


class ManifestEntry(NamedTuple):
    """`gdc-client` saves it as ID/FILENAME."""

    id: str
    filename: str
    md5: str
    size: int


def is_manifest(header: list[str]) -> bool:
    return _likeness(header) == len(_COLUMNS)


def read_manifest(path: Path) -> list[ManifestEntry]:
    """Every file that it lists, slide or not, once each."""
    lines = read_cells(path, _likeness)
    _, header = next(lines)
    if not is_manifest(header):
        raise Refusal(f"{path} is not a GDC manifest, which has the columns {', '.join(_COLUMNS)}.")
    places = [list(map(normalize_column, header)).index(name) for name in _COLUMNS]
    entries = []
    for line, cells in lines:
        id_, filename, md5, size = (cells[at] if at < len(cells) else "" for at in places)
        if not (id_ and filename):
            raise Refusal(f"Line {line} of the manifest {path} needs an id and a file name.")
        if not (whole := _WHOLE_NUMBER.fullmatch(size)):
            raise Refusal(
                f"Line {line} of the manifest {path} gives the size {size!r}, not a whole number of bytes. "
                "A spreadsheet may have rounded it: use the file as GDC gave it."
            )
        entries.append(ManifestEntry(id_, filename, md5.lower(), int(re.sub(r"\D", "", whole[1]))))
    if not entries:
        raise Refusal(f"The manifest {path} lists no files.")
    return list(dict.fromkeys(entries))


def _likeness(cells: list[str]) -> int:
    return len(set(_COLUMNS).intersection(map(normalize_column, cells)))
