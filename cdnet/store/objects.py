"""Named objects: the few operations that both a folder and a bucket can do safely."""

import os
import shutil
import uuid
from pathlib import Path
from typing import Protocol

from cdnet.errors import Refusal
from cdnet.store.uris import local_path


class Objects(Protocol):
    """Names are relative, with `/` between their parts. Nothing is ever overwritten."""

    def uri(self, name: str = "") -> str: ...

    def read(self, name: str) -> bytes | None:
        """The whole object, or None if there is none."""

    def size(self, name: str) -> int | None: ...

    def create(self, name: str, data: bytes) -> bool:
        """Makes the object appear whole, unless it exists. Of any number of callers, one gets True."""

    def workspace(self, prefix: str) -> Path:
        """A local folder in which to write the objects under `prefix`."""

    def publish(self, prefix: str) -> None:
        """Makes the files of that workspace durable."""

    def remove(self, prefix: str) -> None: ...


class LocalObjects:
    def __init__(self, root: Path) -> None:
        self.root = root

    def uri(self, name: str = "") -> str:
        return str(self.root / name)

    def read(self, name: str) -> bytes | None:
        try:
            return (self.root / name).read_bytes()
        except FileNotFoundError:
            return None

    def size(self, name: str) -> int | None:
        try:
            return (self.root / name).stat().st_size
        except FileNotFoundError:
            return None

    def create(self, name: str, data: bytes) -> bool:
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{uuid.uuid4().hex}")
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
        (self.root / prefix).mkdir(parents=True, exist_ok=True)
        return self.root / prefix

    def publish(self, prefix: str) -> None:
        for path in (self.root / prefix).rglob("*"):
            _sync(path)

    def remove(self, prefix: str) -> None:
        shutil.rmtree(self.root / prefix, ignore_errors=True)


def open_objects(uri: str) -> Objects:
    root = local_path(uri)
    if root.exists() and not root.is_dir():
        raise Refusal(f"The store {root} is a file; it must be a folder.")
    return LocalObjects(root)


def _sync(path: Path) -> None:
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)
