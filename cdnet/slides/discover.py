"""Which files under the given paths are slides, and what each is called."""

import os
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from cdnet.errors import Refusal

MAX_SLIDES = 1_000_000
EXTENSIONS = (".svs", ".tif", ".tiff", ".ndpi", ".mrxs", ".dcm", ".scn", ".bif", ".czi", ".svslide", ".vms", ".vmu")
STORE_MARKER = ".cdnet-store"
"""A file that marks a folder as a store. Such a folder is searched only when it is itself the source."""

_WHOLE_SLIDE_IMAGE = "1.2.840.10008.5.1.4.1.1.77.1.6"


@dataclass(frozen=True)
class SlideFile:
    slide_id: str
    path: str
    """The file to open."""
    files: tuple[str, ...]
    """Every file that the slide consists of."""


def find_slides(sources: Sequence[str]) -> list[SlideFile]:
    """The slides in these files and folders, sorted by id."""
    found: dict[str, SlideFile] = {}
    for source in sources:
        for slide in _in_source(Path(source).expanduser().absolute()):
            known = found.setdefault(slide.slide_id, slide)
            if known is not slide and os.path.realpath(known.path) != os.path.realpath(slide.path):
                raise Refusal(f"Two slides have the id '{slide.slide_id}': {known.path} and {slide.path}. Rename one.")
            if len(found) > MAX_SLIDES:
                raise Refusal(f"{source} brings the cohort above the limit of {MAX_SLIDES:,} slides.")
    if not found:
        raise Refusal(f"No slides in {', '.join(map(str, sources))}. Looked for {' '.join(EXTENSIONS)} files.")
    return [found[slide_id] for slide_id in sorted(found)]


def _in_source(source: Path) -> Iterator[SlideFile]:
    if source.is_dir():
        yield from _under(source, set())
    elif not source.exists():
        raise Refusal(f"There is no file or folder at {source}.")
    elif source.suffix.lower() == ".dcm":
        yield from (slide for slide in _among(_listing(source.parent)[1]) if str(source) in slide.files)
    else:
        yield from _among([source])


def _under(folder: Path, visited: set[Path]) -> Iterator[SlideFile]:
    if (real := folder.resolve()) in visited:
        return
    visited.add(real)
    folders, files = _listing(folder)
    yield from _among(files)
    for child in folders:
        if child.name != "cdnet-store" and not os.path.lexists(child / STORE_MARKER):
            yield from _under(child, visited)


def _listing(folder: Path) -> tuple[list[Path], list[Path]]:
    """Visible folders and files. A broken link counts as a file, so that it fails by name rather than vanishes."""
    folders, files = [], []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.name.startswith("."):
                    continue
                path = Path(entry.path)
                if path.is_dir():
                    folders.append(path)
                elif path.is_file() or not path.exists():
                    files.append(path)
    except OSError as error:
        raise Refusal(f"Cannot list {folder}: {error.strerror}.") from error
    return sorted(folders), sorted(files)


def _among(files: list[Path]) -> Iterator[SlideFile]:
    """The slides among files of one folder."""
    series: dict[str, list[Path]] = defaultdict(list)
    others = 0
    for file in files:
        if (suffix := file.suffix.lower()) == ".dcm":
            if uid := _dicom_series(file):
                series[uid].append(file)
        elif suffix in EXTENSIONS:
            others += 1
            yield SlideFile(file.stem, str(file), tuple(map(str, [file, *_companions(file)])))
    for members in series.values():
        first = members[0]
        # The files of a series are named after levels or UIDs; people name the folder.
        has_own_folder = len(members) > 1 and len(series) == 1 and not others
        name = Path(os.path.normpath(first.parent)).name if has_own_folder else first.stem
        yield SlideFile(name, str(first), tuple(map(str, members)))


def _companions(file: Path) -> list[Path]:
    suffix = file.suffix.lower()
    if suffix == ".mrxs" and file.with_suffix("").is_dir():
        return _listing(file.with_suffix(""))[1]
    if suffix in (".vms", ".vmu") and file.is_file():
        values = {line.partition("=")[2].strip() for line in file.read_text(errors="replace").splitlines()}
        return [other for other in _listing(file.parent)[1] if other.name in values and other != file]
    return []


def _dicom_series(file: Path) -> str | None:
    """The series of a slide image; None for other DICOM objects. An unreadable file is its own series, to fail."""
    import pydicom  # Slow to import, and few cohorts need it.

    try:
        with warnings.catch_warnings(action="ignore"):
            tags = pydicom.dcmread(file, stop_before_pixels=True, specific_tags=["SOPClassUID", "SeriesInstanceUID"])
            return str(tags.SeriesInstanceUID) if tags.SOPClassUID == _WHOLE_SLIDE_IMAGE else None
    except Exception:
        return str(file)
