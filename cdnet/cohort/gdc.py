"""The manifests of the Genomic Data Commons, which list the files of a download."""

import re
from pathlib import Path
from typing import NamedTuple

from cdnet.cohort.cells import cell_at, read_cells
from cdnet.cohort.text import normalize_column
from cdnet.errors import Refusal

MANIFEST_SUFFIXES = (".txt", ".tsv", ".csv", ".xlsx")
_COLUMNS = ("id", "filename", "md5", "size")
_WHOLE_NUMBER = re.compile(r"(\d{1,18}|\d{1,3}(?:[,.\s]\d{3}){1,5})(?:[.,]00?)?")


class ManifestEntry(NamedTuple):
    """A file in a manifest, which `gdc-client` saves as ID/FILENAME."""

    id: str
    filename: str
    md5: str
    size: int


def is_manifest(header: list[str]) -> bool:
    return _header_score(header) == len(_COLUMNS)


def read_manifest(path: Path) -> list[ManifestEntry]:
    """Returns every file that the manifest lists, slide or not, once each."""
    lines = read_cells(path, _header_score)
    _, header = next(lines)
    if not is_manifest(header):
        raise Refusal(f"{path} is not a GDC manifest, which has the columns {', '.join(_COLUMNS)}.")
    titles = list(map(normalize_column, header))
    indices = [titles.index(name) for name in _COLUMNS]
    entries = []
    for line, cells in lines:
        id_, filename, md5, size = (cell_at(cells, index) for index in indices)
        if not (id_ and filename):
            raise Refusal(f"Line {line} of the manifest {path} needs an id and a file name.")
        whole = _WHOLE_NUMBER.fullmatch(size)
        if not whole:
            raise Refusal(
                f"Line {line} of the manifest {path} gives the size {size!r}, not a whole number of bytes. "
                "A spreadsheet may have rounded it: use the file as GDC gave it."
            )
        digits = re.sub(r"\D", "", whole[1])
        entries.append(ManifestEntry(id_, filename, md5.lower(), int(digits)))
    if not entries:
        raise Refusal(f"The manifest {path} lists no files.")
    return list(dict.fromkeys(entries))


def _header_score(cells: list[str]) -> int:
    return len(set(_COLUMNS).intersection(map(normalize_column, cells)))
