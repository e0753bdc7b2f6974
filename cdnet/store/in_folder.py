"""Objects as the files of a folder, local or mounted."""

import errno
import os
import shutil
import uuid
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from stat import S_ISDIR

from cdnet.errors import ReadOnly, Refusal, Unwritable
from cdnet.store.room import writing
from cdnet.store.storage import ObjectInfo, Storage


class FolderObjects(Storage):
    can_be_edited = True

    def __init__(self, root: Path) -> None:
        if root.exists() and not root.is_dir():
            raise Refusal(f"The store {root} is a file; it must be a folder.")
        self.root = root

    def uri(self, name: str = "") -> str:
        return str(self.root / name)

    def read(self, name: str) -> bytes | None:
        try:
            return (self.root / name).read_bytes()
        except FileNotFoundError:
            return None

    def children(self, folder: str) -> list[str]:
        try:
            return sorted(path.name for path in (self.root / folder).iterdir() if not path.name.startswith("."))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def listing(self, *names: str) -> dict[str, ObjectInfo]:
        return {found: entry for name in names for found, entry in _walk(f"{self.root}/{name}", name)}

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
                os.link(draft, path)  # unlike a rename, this fails if the name is taken
            except FileExistsError:
                return False
            finally:
                draft.unlink(missing_ok=True)
        return True

    def workspace(self, prefix: str) -> Path:
        with self._changing(prefix):
            (self.root / prefix).mkdir(parents=True, exist_ok=True)
        return self.root / prefix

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
            with suppress(OSError):  # the first folder that is not empty
                for folder in Path(f"{name}file").parents[:-2]:
                    (self.root / folder).rmdir()

    def remove(self, prefix: str) -> None:
        shutil.rmtree(self.root / prefix, ignore_errors=True)

    def touch(self, name: str) -> None:
        with suppress(OSError):
            os.utime(self.root / name)

    def filling(self) -> AbstractContextManager[None]:
        return writing(f"the store {self.root}", "Free some space, which `cdnet gc` can do")

    @contextmanager
    def _changing(self, name: str) -> Iterator[None]:
        try:
            with self.filling():
                yield
        except OSError as error:
            if error.errno in (errno.EROFS, errno.EACCES):
                raise ReadOnly.store(self.uri(), name) from error
            raise Unwritable(f"Cannot write to the store {self.root}: {error}") from error

    def _read_each(self, names: list[str]) -> dict[str, bytes | None]:
        return {name: self.read(name) for name in names}


def _walk(path: str, name: str) -> Iterator[tuple[str, ObjectInfo]]:
    with suppress(FileNotFoundError):  # another process may be removing it
        stat = os.stat(path)  # noqa: PTH116 - `Path` would double the time of a listing
        # A link that someone put among an output's files leads to theirs, which must not go with the output.
        if not S_ISDIR(stat.st_mode) or (name.count("/") > 2 and Path(path).is_symlink()):
            yield name, ObjectInfo(stat.st_size, stat.st_mtime)
            return
        if not (children := os.listdir(path)):  # noqa: PTH208
            yield f"{name}/", ObjectInfo(0, stat.st_mtime)
        for child in children:
            yield from _walk(f"{path}/{child}", f"{name}/{child}".removeprefix("/"))


def _sync(path: Path) -> None:
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)
