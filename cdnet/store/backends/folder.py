"""Storage in a folder, local or mounted."""

import errno
import os
import shutil
import uuid
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from stat import S_ISDIR, S_ISREG

from cdnet.errors import ReadOnly, Unwritable
from cdnet.store.full_disk import naming_full_disk
from cdnet.store.keys import file_crc32c
from cdnet.store.storage import ObjectInfo, Storage


class FolderStorage(Storage):
    is_local = True

    def __init__(self, root: str) -> None:
        self.root = Path(root)

    def uri(self, name: str = "") -> str:
        return str(self.root / name)

    def stat(self, name: str = "") -> ObjectInfo | None:
        path = self.root / name
        try:
            status = path.stat()
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                return None
            raise
        return _describe(str(path), status) if S_ISREG(status.st_mode) else None

    def children(self, folder: str = "") -> list[str]:
        try:
            return sorted(path.name for path in (self.root / folder).iterdir() if not path.name.startswith("."))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def listing(self, *names: str) -> dict[str, ObjectInfo]:
        found: dict[str, ObjectInfo] = {}
        for name in names:
            found.update(_walk(f"{self.root}/{name}", name))
        return found

    def read(self, name: str) -> bytes | None:
        try:
            return (self.root / name).read_bytes()
        except FileNotFoundError:
            return None

    def read_range(self, info: ObjectInfo, start: int, stop: int) -> bytes:
        with Path(info.uri).open("rb") as file:
            file.seek(start)
            return file.read(stop - start)

    def checksum(self, info: ObjectInfo) -> int:
        return file_crc32c(Path(info.uri))

    def create(self, name: str, data: bytes) -> bool:
        path = self.root / name
        draft = path.with_name(f".{uuid.uuid4().hex}")
        with self._changing(name):
            if path.exists():
                return False
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                draft.write_bytes(data)
                _sync(draft)
                os.link(draft, path)  # Unlike a rename, this fails if the name is taken.
            except FileExistsError:
                return False
            finally:
                draft.unlink(missing_ok=True)
        return True

    def workspace(self, prefix: str) -> Path:
        folder = self.root / prefix
        with self._changing(prefix):
            folder.mkdir(parents=True, exist_ok=True)
        return folder

    def publish(self, prefix: str) -> None:
        for path in (self.root / prefix).rglob("*"):
            _sync(path)

    @contextmanager
    def synced(self, prefix: str) -> Iterator[Path]:
        yield self.workspace(prefix)

    def delete(self, names: Collection[str]) -> None:
        for name in names:
            if not name.endswith("/"):
                with self._changing(name):
                    (self.root / name).unlink(missing_ok=True)
            # Remove the folders that this leaves empty, except for the top-level one.
            parent = Path(name.rpartition("/")[0])
            with suppress(OSError):
                for folder in (parent, *parent.parents)[:-2]:
                    (self.root / folder).rmdir()

    def remove(self, prefix: str) -> None:
        shutil.rmtree(self.root / prefix, ignore_errors=True)

    def touch(self, name: str) -> None:
        with suppress(OSError):
            os.utime(self.root / name)

    def filling(self) -> AbstractContextManager[None]:
        return naming_full_disk(f"the store {self.root}", "Free some space, which `cdnet gc` can do")

    @contextmanager
    def _changing(self, name: str) -> Iterator[None]:
        """Wraps every change to the folder, and turns the system's errors into refusals."""
        try:
            with self.filling():
                yield
        except OSError as error:
            if error.errno in (errno.EROFS, errno.EACCES):
                raise ReadOnly.store(self.uri(), name) from error
            raise Unwritable(f"Cannot write to the store {self.root}: {error}") from error


def _describe(path: str, status: os.stat_result) -> ObjectInfo:
    # The change time cannot be set back, so it also catches a file rewritten with its old modification time.
    stamp = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return ObjectInfo(path, status.st_size, status.st_mtime, stamp, status.st_ino, status.st_ctime_ns)


def _walk(path: str, name: str) -> Iterator[tuple[str, ObjectInfo]]:
    with suppress(FileNotFoundError):  # Another process may be removing it.
        status = os.stat(path)  # noqa: PTH116 - `Path` would double the time of a listing
        # A link among an output's files is not followed, or `gc` would delete the user's files that it leads to.
        is_in_output = name.count("/") > 2
        if not S_ISDIR(status.st_mode) or (is_in_output and Path(path).is_symlink()):
            yield name, _describe(path, status)
            return
        children = os.listdir(path)  # noqa: PTH208
        if not children:
            yield f"{name}/", _describe(path, status)._replace(size=0)
        for child in children:
            yield from _walk(f"{path}/{child}", f"{name}/{child}".removeprefix("/"))


def _sync(path: Path) -> None:
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)
