"""`RemoteStorage`: what is the same for every object store. A subclass adds only its service's requests."""

import gzip
import os
import re
import shutil
import threading
import uuid
import warnings
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path

from cdnet.errors import Refusal
from cdnet.parallel import REQUESTS, map_ahead, map_concurrently, thread_pool
from cdnet.store.backends.content_check import ContentCheck, Stated
from cdnet.store.backends.failures import BucketError, ObjectGone, gone, retrying
from cdnet.store.keys import digest, file_chunks
from cdnet.store.scratch import scratch_folder, write_at
from cdnet.store.storage import ObjectInfo, Storage

WRITER_FIELD = "cdnet-writer"
"""The metadata field by which a writer recognises an object as its own."""

_SYNC_SECONDS = 0.5
_SLICE_BYTES = 8 << 20
_SLICES_AHEAD = 3
_slice_requests = threading.Semaphore(REQUESTS)
"""Limits the slices in flight over all the downloads of this process."""


def split(uri: str) -> tuple[str, str]:
    """Splits a remote URI into SCHEME://BUCKET and the object's key."""
    scheme, _, rest = uri.partition("://")
    bucket, _, key = rest.partition("/")
    if not re.fullmatch(r"[a-z0-9][a-z0-9._-]*[a-z0-9]", bucket):
        raise Refusal(f"{uri} names no bucket. Write {scheme}://BUCKET/PATH, with the bucket's name in lower case.")
    return f"{scheme}://{bucket}", key


def bucket_and_key(uri: str) -> tuple[str, str]:
    """Does the same as `split`, but gives only the bucket's name."""
    root, key = split(uri)
    return root.partition("://")[2], key


def place_under(local_folder: Path, remote_folder: str, uri: str) -> Path:
    """Returns the path that an object of a remote folder has in a local copy of that folder."""
    parts = uri.removeprefix(f"{remote_folder}/").split("/")
    if ".." in parts:
        raise Refusal(f"{uri} cannot be copied to a folder, because of the .. in its name. Rename it.")
    return local_folder.joinpath(*parts)


class RemoteStorage(Storage):
    """The objects under a prefix of a bucket.

    A subclass implements `stat` and `read` of `Storage`, and the abstract methods below.
    Each of them retries a passing failure, and raises `BucketError` for a lasting one.
    """

    is_local = False

    def __init__(self, root: str) -> None:
        self.root = root

    @abstractmethod
    def create(self, name: str, data: bytes | Path) -> bool:
        """As `Storage.create`, and the content may also be a local file. Raises `ReadOnly` if writing is denied."""

    @abstractmethod
    def scan(self, prefix: str, limit: int | None = None) -> list[ObjectInfo]:
        """Returns the objects whose names start with `prefix`, which need not end where a folder's name does."""

    @abstractmethod
    def _get_range(self, info: ObjectInfo, start: int, stop: int) -> bytes:
        """Fetches a range of the stored bytes of this version, unchecked. Raises `ObjectGone` if it was replaced."""

    @abstractmethod
    def _delete_object(self, name: str) -> None:
        """Deletes one object, if it exists."""

    @abstractmethod
    def _keys_directly_under(self, prefix: str) -> Iterable[str]:
        """Lists a URI prefix with `/` as the delimiter, and returns the keys of its objects and folders."""

    def _stated(self, info: ObjectInfo) -> Stated:
        """Returns what a reading of the whole object is checked against."""
        return Stated(info.crc32c)

    def uri(self, name: str = "") -> str:
        return f"{self.root}/{name}".rstrip("/")

    def children(self, folder: str = "") -> list[str]:
        prefix = f"{self.uri(folder)}/"
        _, parent = split(prefix)
        names = {key.removeprefix(parent).rstrip("/") for key in self._keys_directly_under(prefix)}
        return sorted(name for name in names if name and not name.startswith("."))

    def files(self, prefix: str = "") -> list[ObjectInfo]:
        """Returns the objects of `scan`, without the empty ones that a cloud console makes to mark folders."""
        return [info for info in self.scan(prefix) if not info.uri.endswith("/")]

    def listing(self, *names: str) -> dict[str, ObjectInfo]:
        """Scans once for all the names that start alike, so any number of a stage's keys take sixteen requests."""
        groups = defaultdict(list)
        for name in names:
            folder, _, last = name.rpartition("/")
            groups[folder, last[:1]].append(name)
        prefixes = set()
        for group in groups.values():
            common = os.path.commonprefix(group)  # noqa: RUF071 - a prefix may end within a name
            # If a page ends in the folder that the prefix names, SeaweedFS omits the longer names beside that folder.
            prefixes.update(group if common in group else [common])
        wanted = set(names)
        found = {}
        for info in chain.from_iterable(map_concurrently(self.scan, prefixes)):
            name = info.uri.removeprefix(f"{self.root}/")
            parts = name.split("/")
            if any("/".join(parts[:depth]) in wanted for depth in range(len(parts) + 1)):
                found[name] = info
        return found

    def read_range(self, info: ObjectInfo, start: int, stop: int) -> bytes:
        """Reads the range until two readings agree, because a service has no checksum for part of an object."""
        readings = []

        def read_twice() -> bytes:
            for _ in range(2):
                data = self._get_range(info, start, stop)
                if data in readings:
                    return data
                readings.append(data)
            raise ConnectionError("its bytes differ from one reading to the next")

        return retrying("read", info.uri, read_twice)

    def checksum(self, info: ObjectInfo) -> int:
        """If the service states no checksum, reads the whole object, and keeps none of it."""
        info = self._looked_up(info)
        if info.crc32c is not None:
            return info.crc32c
        check, stated = ContentCheck(), self._stated(info)

        def read_through() -> int:
            with thread_pool(_SLICES_AHEAD) as pool:
                starts = range(0, info.size, _SLICE_BYTES)
                slices = map_ahead(pool, lambda start: self._get_slice(info, start), starts, _SLICES_AHEAD)
                return check.confirm(slices, stated)

        return retrying("read", info.uri, read_through)

    def download(self, info: ObjectInfo, path: Path, cancelled: threading.Event | None = None) -> None:
        """Fetches an object in concurrent slices. The file appears whole and checked, or not at all."""
        info = self._looked_up(info)
        check, stated = ContentCheck(), self._stated(info)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{uuid.uuid4().hex}")

        def fetch_slice(start: int) -> None:
            with _slice_requests:
                if cancelled and cancelled.is_set():
                    raise CancelledError
                write_at(draft, start, self._get_slice(info, start))

        def fetch() -> None:
            draft.touch()
            map_concurrently(fetch_slice, range(0, info.size, _SLICE_BYTES))
            check.confirm(file_chunks(draft), stated)

        try:
            retrying("read", info.uri, fetch)
            if info.is_gzipped:
                _unpack_in_place(draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    def workspace(self, prefix: str) -> Path:
        folder = self._workspace_path(prefix)
        folder.mkdir(exist_ok=True)
        return folder

    def publish(self, prefix: str) -> None:
        folder = self._workspace_path(prefix)
        map_concurrently(lambda name: self.create(f"{prefix}/{name}", folder / name), _file_names(folder))
        shutil.rmtree(folder)

    @contextmanager
    def synced(self, prefix: str) -> Iterator[Path]:
        mirror = _Mirror(self, prefix)
        stop = threading.Event()

        def keep_pushing() -> None:
            while not stop.wait(_SYNC_SECONDS):
                try:
                    mirror.push()
                except BucketError as error:
                    warnings.warn(f"{error} The work goes on, but will be lost if this machine fails.", stacklevel=1)

        thread = threading.Thread(target=keep_pushing, daemon=True)
        thread.start()
        try:
            yield mirror.folder
        finally:
            stop.set()
            thread.join()
            mirror.push()
            shutil.rmtree(mirror.folder)

    def delete(self, names: Collection[str]) -> None:
        map_concurrently(self._delete_object, names)

    def remove(self, prefix: str) -> None:
        shutil.rmtree(self._workspace_path(prefix), ignore_errors=True)
        with suppress(BucketError):  # `cdnet gc` finds what stays.
            self.delete(self.listing(prefix))

    def _looked_up(self, info: ObjectInfo) -> ObjectInfo:
        """Looks the object up if it has no checksum yet, since a lookup may give one that a listing leaves out."""
        current = type(self)(info.uri).stat() if info.crc32c is None else info
        if current is None or current.stamp != info.stamp:
            raise gone(info.uri)
        return current

    def _get_slice(self, info: ObjectInfo, start: int) -> bytes:
        return self._get_range(info, start, min(start + _SLICE_BYTES, info.size))

    def _workspace_path(self, prefix: str) -> Path:
        return scratch_folder() / digest("workspace", self.uri(prefix))


class _Mirror:
    """A local folder that starts as a copy of a remote one, and whose changes can be pushed back."""

    def __init__(self, storage: RemoteStorage, prefix: str) -> None:
        self._storage = storage
        self._prefix = prefix
        self.folder = scratch_folder() / uuid.uuid4().hex
        self.folder.mkdir()
        map_concurrently(self._pull, storage.files(f"{prefix}/"))
        self._uploaded = self._finished_files()

    def push(self) -> None:
        """Uploads the new files, and only then deletes the objects that they replace."""
        files = self._finished_files()
        with suppress(FileNotFoundError):  # A newer file has replaced this one, and the next push uploads that.
            for name in sorted(files - self._uploaded, reverse=True):  # Of numbered files, the newest goes first.
                self._storage.create(f"{self._prefix}/{name}", self.folder / name)
                self._uploaded.add(name)
            for name in self._uploaded - files:
                self._storage.delete([f"{self._prefix}/{name}"])
                self._uploaded.remove(name)

    def _pull(self, info: ObjectInfo) -> None:
        with suppress(ObjectGone):
            self._storage.download(info, place_under(self.folder, self._storage.uri(self._prefix), info.uri))

    def _finished_files(self) -> set[str]:
        return {name for name in _file_names(self.folder) if not name.endswith(".partial")}


def _file_names(folder: Path) -> list[str]:
    return [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]


def _unpack_in_place(path: Path) -> None:
    with gzip.open(path) as packed:
        path.unlink()
        with path.open("wb") as unpacked:
            shutil.copyfileobj(packed, unpacked)
