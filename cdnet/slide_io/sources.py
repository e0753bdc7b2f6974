"""What `--slides` may name: a file or a folder, on disk or in a bucket, or a GDC manifest."""

import io
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, TypeVar

from cdnet.cohort.gdc import MANIFEST_SUFFIXES, ManifestEntry, read_manifest
from cdnet.config.storage import StorageSettings
from cdnet.errors import Refusal
from cdnet.parallel import map_concurrently
from cdnet.slides.discover import EXTENSIONS, Disk, SlideFile, slides_at
from cdnet.store import bucket, copies, uris
from cdnet.store.bucket import Blob
from cdnet.store.partial import PartialFile
from cdnet.store.scratch import scratch_folder

T = TypeVar("T")

TCGA_BUCKET = "gs://gdc-tcga-phs000178-open"


@dataclass(frozen=True)
class Found(SlideFile):
    blobs: tuple[Blob, ...] = ()
    """One for each file, if they lie in a bucket."""
    fault: str | None = None
    """Why it cannot be read. It then has no files."""


def slides_in(uri: str, storage: StorageSettings, seen: list[str] | None = None) -> Iterator[Found]:
    """`seen` gains every file that was considered, whether or not it is part of a slide."""
    if uri.lower().endswith(MANIFEST_SUFFIXES) and uris.is_file(uri):
        yield from _in_manifest(uri, storage.gdc_folder)
    elif uris.is_bucket(uri):
        root, name = bucket.split(uri)
        tree = _Bucket(f"{bucket.SCHEME}{root}")
        slides = slides_at(Path("/", name), tree, seen)
        blobs = {blob.uri: blob for blob in bucket.with_checksums([tree.blobs[f] for s in slides for f in s.files])}
        yield from (Found(**vars(slide), blobs=tuple(blobs[file] for file in slide.files)) for slide in slides)
    else:
        yield from (Found(**vars(slide)) for slide in slides_at(Path(uri), Disk(), seen))


def local_slide(uri: str) -> Path:
    """Where one slide can be opened on this machine, with the other files that it may consist of beside it."""
    if not uris.is_bucket(uri) or not uris.is_file(uri := uris.absolute(uri)):
        return uris.local_file(uri)
    blobs = [blob for slide in slides_in(uri, StorageSettings()) for blob in slide.blobs]
    if len(blobs) < 2:
        return uris.local_path(uri)
    return copies.fetch([uris.parent(uri)], contents=lambda _: blobs)[0] / uris.name(uri)


def _in_manifest(uri: str, folder: str | None) -> list[Found]:
    entries = [entry for entry in read_manifest(uris.local_path(uri)) if entry.filename.lower().endswith(EXTENSIONS)]
    for entry in entries:
        if entry.id.startswith(".") or "/" in entry.id + entry.filename:
            raise Refusal(f"The manifest {uri} lists {entry.id}/{entry.filename}, which is no GDC id and file name.")
    if folder and not uris.is_folder(folder):
        raise Refusal(f"storage.gdc_folder is {folder}, and there is no such folder.")
    if not folder:
        beside = uris.parent(uri)
        names = bucket.children(beside) if uris.is_bucket(uri) else [path.name for path in Path(beside).iterdir()]
        folder = TCGA_BUCKET if {entry.id for entry in entries}.isdisjoint(names) else beside
    return map_concurrently(lambda entry: _listed(entry, uris.absolute(folder)), entries)


def _listed(entry: ManifestEntry, folder: str) -> Found:
    uri = uris.join(folder, entry.id, entry.filename)
    slide = Found(Path(entry.filename).stem, uri, (uri,))
    if uris.is_bucket(uri):
        blob = bucket.stat(uri)
        size, md5, slide = blob and blob.size, blob and blob.md5, replace(slide, blobs=(blob,) if blob else ())
    else:
        size, md5 = Path(uri).stat().st_size if Path(uri).is_file() else None, None
    if size is None:
        advice = "GDC reissues its ids: get a new manifest" if folder == TCGA_BUCKET else "Run gdc-client again"
        fault = f"there is no {uri}. {advice}."
    elif size != entry.size:
        fault = f"{uri} has {size:,} bytes, and the manifest says {entry.size:,}."
    elif md5 and entry.md5 and md5 != entry.md5:
        fault = f"the MD5 of {uri} is not the manifest's."
    else:
        return slide
    return Found(slide.slide_id, uri, (), fault=fault)


class _Bucket(Disk):
    """A bucket seen as a disk whose root it is. A folder is listed once, with all that lies under it."""

    def __init__(self, root: str) -> None:
        self._root, self._listed = root, set[Path]()
        self._files: dict[Path, Blob] = {}
        self._children: dict[Path, set[Path]] = defaultdict(set)
        self.blobs: dict[str, Blob] = {}

    def spell(self, path: Path) -> str:
        return self._files[path].uri if path in self._files else f"{self._root}{path}".rstrip("/")

    def real(self, path: Path) -> Path:
        return path

    def exists(self, path: Path) -> bool:
        if self._listed.isdisjoint(path.parents) and (blob := bucket.stat(self.spell(path))):
            self._add(blob)
        return path in self._files or self.is_dir(path)

    def is_dir(self, path: Path) -> bool:
        if path not in self._files and self._listed.isdisjoint((path, *path.parents)):
            self._listed.add(path)
            for blob in bucket.listing(f"{self.spell(path)}/"):
                if not blob.uri.endswith("/"):  # the console's mark for a folder
                    self._add(blob)
        return path in self._children

    def listing(self, folder: Path) -> tuple[list[Path], list[Path]]:
        paths = sorted(p for p in self._children[folder] if not p.name.startswith(".")) if self.is_dir(folder) else []
        return [p for p in paths if p in self._children], [p for p in paths if p in self._files]

    @contextmanager
    def open(self, path: Path) -> Iterator[IO[bytes]]:
        blob = self._files[path]
        with tempfile.TemporaryDirectory(dir=scratch_folder()) as folder:
            file = PartialFile(blob, Path(folder, "part"), 1 << 62)
            with io.BufferedReader(file) as reader:
                try:
                    yield reader
                finally:
                    file.fetch()

    def each(self, function: Callable[[Path], T], paths: Sequence[Path]) -> list[T]:
        return map_concurrently(function, paths)

    def _add(self, blob: Blob) -> None:
        path = Path(blob.uri.removeprefix(self._root).replace("//", "/"))
        self._files[path] = self.blobs[blob.uri] = blob
        for child in (path, *path.parents[:-1]):
            self._children[child.parent].add(child)
