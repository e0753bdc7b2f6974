"""The slides that `--slides` names: a file or a folder, local or remote, or a GDC manifest."""

import io
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TypeVar

from cdnet.cohort.gdc import MANIFEST_SUFFIXES, ManifestEntry, read_manifest
from cdnet.config.storage import StorageSettings
from cdnet.errors import Refusal
from cdnet.parallel import map_concurrently
from cdnet.slides.discover import EXTENSIONS, Disk, SlideFile, slides_at
from cdnet.store import copies, uris
from cdnet.store.backends import bucket_at, storage_at
from cdnet.store.backends.remote import split
from cdnet.store.partial import PartialFile
from cdnet.store.scratch import scratch_folder
from cdnet.store.storage import ObjectInfo

T = TypeVar("T")

TCGA_BUCKET = "gs://gdc-tcga-phs000178-open"


@dataclass(frozen=True)
class FoundSlide(SlideFile):
    objects: tuple[ObjectInfo, ...] = ()
    """For a remote slide, each of its files as the search saw it."""
    problem: str | None = None
    """Why the slide cannot be read. It then has no files."""


def slides_in(uri: str, settings: StorageSettings, seen: list[str] | None = None) -> list[FoundSlide]:
    """Returns the slides of one source. Every file that was considered, slide or not, is added to `seen`."""
    if uri.lower().endswith(MANIFEST_SUFFIXES) and uris.is_file(uri):
        return _slides_in_manifest(uri, settings.gdc_folder)
    if uris.is_bucket(uri):
        return _slides_in_bucket(uri, seen)
    return [FoundSlide(**vars(slide)) for slide in slides_at(Path(uri), Disk(), seen)]


def local_slide(uri: str) -> Path:
    """Returns where one slide can be opened on this machine. If it consists of several files, all are fetched."""
    uri = uris.absolute(uri)
    if not uris.is_bucket(uri) or not uris.is_file(uri):
        return uris.local_file(uri)
    objects: list[ObjectInfo] = []
    for slide in slides_in(uri, StorageSettings()):
        objects += slide.objects
    if len(objects) < 2:
        return uris.local_path(uri)
    [folder] = copies.fetch_objects([uris.parent(uri)], [objects])
    return folder / uris.name(uri)


def _slides_in_bucket(uri: str, seen: list[str] | None = None) -> list[FoundSlide]:
    root, key = split(uri)
    disk = _BucketAsDisk(root)
    slides = slides_at(Path("/", key), disk, seen)
    found = []
    for slide in slides:
        its_objects = tuple(disk.objects[file] for file in slide.files)
        found.append(FoundSlide(**vars(slide), objects=its_objects))
    return found


def _slides_in_manifest(uri: str, folder: str | None) -> list[FoundSlide]:
    entries = [entry for entry in read_manifest(uris.local_path(uri)) if entry.filename.lower().endswith(EXTENSIONS)]
    for entry in entries:
        if entry.id.startswith(".") or "/" in entry.id + entry.filename:
            raise Refusal(f"The manifest {uri} lists {entry.id}/{entry.filename}, which is no GDC id and file name.")
    if not folder:
        beside = uris.parent(uri)
        is_downloaded = {entry.id for entry in entries}.intersection(storage_at(beside).children())
        folder = beside if is_downloaded else TCGA_BUCKET
    elif not uris.is_folder(folder):
        raise Refusal(f"storage.gdc_folder is {folder}, and there is no such folder.")
    folder = uris.absolute(folder)
    return map_concurrently(lambda entry: _find_manifest_entry(entry, folder), entries)


def _find_manifest_entry(entry: ManifestEntry, folder: str) -> FoundSlide:
    slide_id = Path(entry.filename).stem
    uri = uris.join(folder, entry.id, entry.filename)
    info = storage_at(uri).stat()
    if info is None:
        advice = "GDC reissues its ids: get a new manifest" if folder == TCGA_BUCKET else "Run gdc-client again"
        problem = f"there is no {uri}. {advice}."
    elif info.size != entry.size:
        problem = f"{uri} has {info.size:,} bytes, and the manifest says {entry.size:,}."
    elif info.md5 and entry.md5 and info.md5 != entry.md5:
        problem = f"the MD5 of {uri} is not the manifest's."
    else:
        return FoundSlide(slide_id, uri, (uri,), objects=(info,) if uris.is_bucket(uri) else ())
    return FoundSlide(slide_id, uri, (), problem=problem)


class _BucketAsDisk(Disk):
    """Lets the search for slides walk a bucket. A folder is listed once, with all that lies under it."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._listed_folders: set[Path] = set()
        self._files: dict[Path, ObjectInfo] = {}
        self._children: dict[Path, set[Path]] = defaultdict(set)
        self.objects: dict[str, ObjectInfo] = {}
        """Every object seen so far, by URI."""

    def spell(self, path: Path) -> str:
        if path in self._files:
            return self._files[path].uri
        return f"{self._root}{path}".rstrip("/")

    def real(self, path: Path) -> Path:
        return path

    def exists(self, path: Path) -> bool:
        if self._listed_folders.isdisjoint(path.parents):
            info = bucket_at(self.spell(path)).stat()
            if info:
                self._add(info)
        return path in self._files or self.is_dir(path)

    def is_dir(self, path: Path) -> bool:
        if path not in self._files and self._listed_folders.isdisjoint((path, *path.parents)):
            self._listed_folders.add(path)
            for info in bucket_at(self.spell(path)).files():
                self._add(info)
        return path in self._children

    def listing(self, folder: Path) -> tuple[list[Path], list[Path]]:
        if not self.is_dir(folder):
            return [], []
        visible = sorted(path for path in self._children[folder] if not path.name.startswith("."))
        folders = [path for path in visible if path in self._children]
        files = [path for path in visible if path in self._files]
        return folders, files

    @contextmanager
    def open(self, path: Path) -> Iterator[IO[bytes]]:
        with tempfile.TemporaryDirectory(dir=scratch_folder()) as folder:
            file = PartialFile(self._files[path], Path(folder, "part"))
            with io.BufferedReader(file) as reader:
                try:
                    yield reader
                finally:
                    file.fetch()  # This raises a failed request again, in case the parser swallowed it.

    def each(self, function: Callable[[Path], T], paths: Sequence[Path]) -> list[T]:
        return map_concurrently(function, paths)

    def _add(self, info: ObjectInfo) -> None:
        path = Path(info.uri.removeprefix(self._root).replace("//", "/"))
        self._files[path] = info
        self.objects[info.uri] = info
        for child in (path, *path.parents[:-1]):
            self._children[child.parent].add(child)
