"""Objects under a prefix of a bucket."""

import os
import shutil
import threading
import uuid
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cdnet.parallel import map_concurrently
from cdnet.store import bucket, downloads
from cdnet.store.copies import place_under
from cdnet.store.keys import digest
from cdnet.store.scratch import scratch_folder
from cdnet.store.storage import ObjectInfo, Storage

_SYNC_SECONDS = 0.5


class BucketObjects(Storage):
    def __init__(self, root: str) -> None:
        self.root = root

    def uri(self, name: str = "") -> str:
        return f"{self.root}/{name}".rstrip("/")

    def read(self, name: str) -> bytes | None:
        return bucket.read(self.uri(name))

    def children(self, folder: str) -> list[str]:
        return [name for name in bucket.children(self.uri(folder)) if not name.startswith(".")]

    def listing(self, *names: str) -> dict[str, ObjectInfo]:
        """Names that start alike share a listing, so any number of a stage's keys take sixteen, side by side."""
        alike = defaultdict(list)
        for name in names:
            folder, _, last = name.rpartition("/")
            alike[folder, last[:1]].append(name)
        prefixes = [f"{self.root}/{os.path.commonprefix(group)}" for group in alike.values()]  # noqa: RUF071
        wanted, found = set(names), {}
        for blob in (blob for blobs in map_concurrently(bucket.listing, prefixes) for blob in blobs):
            parts = (name := blob.uri.removeprefix(f"{self.root}/")).split("/")
            if any("/".join(parts[:depth]) in wanted for depth in range(len(parts) + 1)):
                found[name] = ObjectInfo(blob.size, blob.modified, blob.data)
        return found

    def create(self, name: str, data: bytes) -> bool:
        return bucket.create(self.uri(name), data)

    def workspace(self, prefix: str) -> Path:
        (folder := self._local(prefix)).mkdir(exist_ok=True)
        return folder

    def publish(self, prefix: str) -> None:
        folder = self._local(prefix)
        files = [path for path in folder.rglob("*") if path.is_file()]
        map_concurrently(lambda path: bucket.create(self.uri(f"{prefix}/{path.relative_to(folder)}"), path), files)
        shutil.rmtree(folder)

    @contextmanager
    def synced(self, prefix: str) -> Iterator[Path]:
        mirror, stop = _Mirror(self.uri(prefix)), threading.Event()

        def follow() -> None:
            while not stop.wait(_SYNC_SECONDS):
                try:
                    mirror.push()
                except bucket.BucketError as error:
                    warnings.warn(f"{error} The work goes on, but is lost if this machine is.", stacklevel=1)

        (thread := threading.Thread(target=follow, daemon=True)).start()
        try:
            yield mirror.folder
        finally:
            stop.set()
            thread.join()
            mirror.push()
            shutil.rmtree(mirror.folder)

    def delete(self, names: Collection[str]) -> None:
        map_concurrently(bucket.delete, [f"{self.root}/{name}" for name in names])

    def remove(self, prefix: str) -> None:
        shutil.rmtree(self._local(prefix), ignore_errors=True)
        with suppress(bucket.BucketError):  # `cdnet gc` finds what stays
            self.delete(self.listing(prefix))

    def _local(self, prefix: str) -> Path:
        return scratch_folder() / digest("workspace", self.uri(prefix))


class _Mirror:
    """A local folder whose files are copied to a bucket's."""

    def __init__(self, uri: str) -> None:
        self._uri, self.folder = uri, scratch_folder() / uuid.uuid4().hex
        self.folder.mkdir()
        map_concurrently(self._pull, [blob for blob in bucket.listing(f"{uri}/") if not blob.uri.endswith("/")])
        self._stored = self._files()

    def push(self) -> None:
        """What was deleted here goes only when all that replaces it has arrived."""
        files = self._files()
        with suppress(FileNotFoundError):  # already replaced; the next push sees by what
            for name in sorted(files - self._stored, reverse=True):  # numbered files: the newest first
                bucket.create(f"{self._uri}/{name}", self.folder / name)
                self._stored.add(name)
            for name in self._stored - files:
                bucket.delete(f"{self._uri}/{name}")
                self._stored.remove(name)

    def _pull(self, blob: bucket.Blob) -> None:
        with suppress(bucket.Gone):
            downloads.download(blob, place_under(self.folder, self._uri, blob.uri))

    def _files(self) -> set[str]:
        files = (path for path in self.folder.rglob("*") if path.is_file() and path.suffix != ".partial")
        return {str(path.relative_to(self.folder)) for path in files}
