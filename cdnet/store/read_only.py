"""A store that cannot be written, as a run sees it that finds all that it needs there."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from pathlib import Path

from cdnet.errors import ReadOnly
from cdnet.store.in_folder import FolderObjects
from cdnet.store.storage import ObjectInfo, Storage

_ASIDE = ("runs/", "scratch")


class ReadOnlyObjects(Storage):
    """The run's plan and receipts go to the folder `aside`. To add anything else is refused."""

    def __init__(self, store: Storage, aside: Path) -> None:
        self._store, self._aside = store, FolderObjects(aside)
        self.can_be_edited = store.can_be_edited

    def uri(self, name: str = "") -> str:
        return (self._aside if name.startswith(_ASIDE) and self._aside.listing(name) else self._store).uri(name)

    def read(self, name: str) -> bytes | None:
        data = self._aside.read(name)
        return self._store.read(name) if data is None else data

    def children(self, folder: str) -> list[str]:
        return sorted({*self._store.children(folder), *self._aside.children(folder)})

    def listing(self, *names: str) -> dict[str, ObjectInfo]:
        return self._store.listing(*names) | self._aside.listing(*(name for name in names if name.startswith(_ASIDE)))

    def create(self, name: str, data: bytes) -> bool:
        if not name.startswith(_ASIDE) and self._store.size(name) is not None:
            return False
        return self._writable(name).create(name, data)

    def workspace(self, prefix: str) -> Path:
        return self._writable(prefix).workspace(prefix)

    def publish(self, prefix: str) -> None:
        self._writable(prefix).publish(prefix)

    def synced(self, prefix: str) -> AbstractContextManager[Path]:
        return self._writable(prefix).synced(prefix)

    def delete(self, names: Collection[str]) -> None:
        for name in names:
            self._writable(name).delete([name])

    def remove(self, prefix: str) -> None:
        self._aside.remove(prefix)

    def _writable(self, name: str) -> Storage:
        if not name.startswith(_ASIDE):
            raise ReadOnly.store(self._store.uri(), name)
        return self._aside
