"""Finds the slides under the given paths, and gives each its id."""

import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import IO, TypeVar

from cdnet.errors import Refusal
from cdnet.slides.sources import FORMATS, PICTURE_EXTENSIONS

MAX_SLIDES = 1_000_000
EXTENSIONS = tuple(one for one in chain.from_iterable(FORMATS.values()) if one not in PICTURE_EXTENSIONS)
"""The extensions of files that are always slides."""
OME = ".ome"
STORE_MARKER = ".cdnet-store"
"""A file that marks a folder as a store. Such a folder is searched only when it is itself the source."""

_WHOLE_SLIDE_IMAGE = "1.2.840.10008.5.1.4.1.1.77.1.6"
_MOST_VMS_BYTES = 1 << 20


@dataclass(frozen=True)
class SlideFile:
    slide_id: str
    path: str
    """The file to open."""
    files: tuple[str, ...]
    """Every file that the slide consists of."""

    @property
    def is_picture(self) -> bool:
        return self.path.lower().endswith(PICTURE_EXTENSIONS)


S = TypeVar("S", bound=SlideFile)
T = TypeVar("T")


class Disk:
    """The file system operations that the search needs. A subclass provides them for a bucket."""

    def spell(self, path: Path) -> str:
        return str(path)

    def real(self, path: Path) -> Path:
        return path.resolve()

    def exists(self, path: Path) -> bool:
        return path.exists()

    def is_dir(self, path: Path) -> bool:
        return path.is_dir()

    def listing(self, folder: Path) -> tuple[list[Path], list[Path]]:
        """Returns the visible folders and files. A broken link counts as a file, so that it is reported as failed."""
        try:
            with os.scandir(folder) as found:
                entries = [entry for entry in found if not entry.name.startswith(".")]
        except OSError as error:
            raise Refusal(f"Cannot list {folder}: {error.strerror}.") from error
        folders, files = [], []
        for entry in sorted(entries, key=attrgetter("name")):
            # The first test needs no system call, and settles most entries.
            if entry.is_file(follow_symlinks=False) or os.path.isfile(entry) or not os.path.exists(entry):  # noqa: PTH110, PTH113
                files.append(folder / entry.name)
            elif entry.is_dir():
                folders.append(folder / entry.name)
        return folders, files

    def open(self, path: Path) -> AbstractContextManager[IO[bytes]]:
        return path.open("rb")

    def each(self, function: Callable[[Path], T], paths: Sequence[Path]) -> list[T]:
        return [function(path) for path in paths]


def find_slides(sources: Sequence[str]) -> list[SlideFile]:
    """Returns the slides in these files and folders, sorted by id."""
    return gather(sources, lambda source: slides_at(Path(source).expanduser().absolute(), Disk()))


def gather(sources: Sequence[str], slides_in: Callable[[str], Iterable[S]], named: Collection[str] = ()) -> list[S]:
    """Returns the slides of all the sources, once each, sorted by id.

    Beside other slides, plain pictures are mostly thumbnails. So there they count only if their files are `named`.
    """
    found: dict[str, S] = {}
    pictures = []
    for source in sources:
        for slide in slides_in(source):
            if slide.is_picture:
                pictures.append(slide)
            else:
                _add(slide, found, source)
    if found and pictures:
        wanted = {_file_name(name) for name in named}
        pictures = [picture for picture in pictures if _file_name(picture.path) in wanted]
    for picture in pictures:
        _add(picture, found, picture.path)
    if not found:
        extensions = " ".join((*EXTENSIONS, *PICTURE_EXTENSIONS))
        raise Refusal(f"No slides in {', '.join(map(str, sources))}. Looked for {extensions} files.")
    for slide_id in list(found):
        # Beside `a.svs`, the file `a.ome.tif` keeps the id `a.ome`.
        if (short := without_ome(slide_id)) not in found:
            found[short] = replace(found.pop(slide_id), slide_id=short)
    return [found[slide_id] for slide_id in sorted(found)]


def without_ome(name: str) -> str:
    """Returns a name without the first half of the extension `.ome.tif`."""
    return name[: -len(OME)] if name[1:].lower().endswith(OME) else name


def _add(slide: S, found: dict[str, S], source: str) -> None:
    known = found.setdefault(slide.slide_id, slide)
    if known is not slide and os.path.realpath(known.path) != os.path.realpath(slide.path):
        raise Refusal(f"Two slides have the id '{slide.slide_id}': {known.path} and {slide.path}. Rename one.")
    if len(found) > MAX_SLIDES:
        raise Refusal(f"{source} brings the cohort above the limit of {MAX_SLIDES:,} slides.")


def _file_name(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[2].casefold()


def slides_at(source: Path, disk: Disk, seen: list[str] | None = None) -> list[SlideFile]:
    """Returns the slides and pictures in one file or folder. Appends to `seen` every file that it finds."""
    if not disk.exists(source):
        raise Refusal(f"There is no file or folder at {disk.spell(source)}.")
    is_folder = disk.is_dir(source)
    folders = list(_walk(source, disk, set())) if is_folder else [[source]]
    if seen is not None:
        seen += [disk.spell(file) for files in folders for file in files]
    if not is_folder and source.suffix.lower() == ".dcm":
        _, siblings = disk.listing(source.parent)  # The rest of its series lies beside it.
        return [slide for slide in _slides_among([siblings], disk) if disk.spell(source) in slide.files]
    return _slides_among(folders, disk)


def _walk(folder: Path, disk: Disk, visited: set[Path]) -> Iterator[list[Path]]:
    """Yields the list of files in this folder, and in each folder below it."""
    real = disk.real(folder)
    if real in visited:
        return
    visited.add(real)
    folders, files = disk.listing(folder)
    yield files
    for child in folders:
        if child.name != "cdnet-store" and not _is_store(child, disk):
            yield from _walk(child, disk, visited)


def _is_store(folder: Path, disk: Disk) -> bool:
    try:
        return disk.exists(folder / STORE_MARKER)
    except OSError:
        return False  # Listing the folder will report the error.


def _slides_among(folders: list[list[Path]], disk: Disk) -> list[SlideFile]:
    dicom = [file for file in chain.from_iterable(folders) if file.suffix.lower() == ".dcm"]
    series_of = {}
    if dicom:
        with warnings.catch_warnings(action="ignore"):
            uids = disk.each(lambda file: _dicom_series(file, disk), dicom)
        series_of = dict(zip(dicom, uids, strict=True))
    return [slide for files in folders for slide in _slides_in_folder(files, series_of, disk)]


def _slides_in_folder(files: list[Path], series_of: dict[Path, str | None], disk: Disk) -> Iterator[SlideFile]:
    series: dict[str, list[Path]] = defaultdict(list)
    others = 0
    for file in files:
        if series_of and file in series_of:
            uid = series_of[file]
            if uid:
                series[uid].append(file)
        elif file.suffix.lower() in PICTURE_EXTENSIONS:
            yield _slide_file(file.stem, [file], disk)
        elif file.suffix.lower() in EXTENSIONS:
            others += 1
            yield _slide_file(file.stem, [file, *_companions(file, disk)], disk)
    for members in series.values():
        first = members[0]
        # The files of a series are named after levels or UIDs; people name the folder.
        has_own_folder = len(members) > 1 and len(series) == 1 and not others
        name = Path(os.path.normpath(first.parent)).name if has_own_folder else ""
        yield _slide_file(name or first.stem, members, disk)


def _slide_file(slide_id: str, files: list[Path], disk: Disk) -> SlideFile:
    paths = tuple(map(disk.spell, files))
    return SlideFile(slide_id, paths[0], paths)


def _companions(file: Path, disk: Disk) -> list[Path]:
    """Returns the other files that a MIRAX or Hamamatsu slide consists of."""
    suffix = file.suffix.lower()
    if suffix == ".mrxs" and disk.is_dir(file.with_suffix("")):
        return disk.listing(file.with_suffix(""))[1]
    if suffix in (".vms", ".vmu") and disk.exists(file):
        with suppress(OSError), disk.open(file) as text:  # The error is reported when the slide is read.
            lines = text.read(_MOST_VMS_BYTES).decode(errors="replace").splitlines()
            values = {line.partition("=")[2].strip() for line in lines}
            return [other for other in disk.listing(file.parent)[1] if other.name in values and other != file]
    return []


def _dicom_series(file: Path, disk: Disk) -> str | None:
    """Returns the series of a whole-slide image, or None for another kind of DICOM object.

    An unreadable file gets a series of its own, so that it is reported as a failed slide.
    """
    import pydicom  # It is slow to import, and few cohorts need it.

    with suppress(OSError), disk.open(file) as data:
        try:
            tags = pydicom.dcmread(data, stop_before_pixels=True, specific_tags=["SOPClassUID", "SeriesInstanceUID"])
            return str(tags.SeriesInstanceUID) if tags.SOPClassUID == _WHOLE_SLIDE_IMAGE else None
        except Refusal:
            raise  # The bucket failed, which is not the file's fault.
        except Exception:  # pydicom raises many types of error for a damaged file.
            pass
    return str(file)
