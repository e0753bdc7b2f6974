"""A view of a read-only store, for a run that finds all its work there and only has to record itself."""

from contextlib import AbstractContextManager

from cdnet.errors import ReadOnly
from cdnet.store.backends import storage_at
from cdnet.store.backends.folder import FolderStorage
from cdnet.store.scratch import filling_scratch
from cdnet.store.storage import ObjectInfo, Storage

_WRITABLE = ("runs/", "scratch")


class ReadOnlyStorage(FolderStorage):
    """A local folder laid over the store. It takes the run's plan and task results, and refuses any other write."""

    def __init__(self, store: Storage, folder: str) -> None:
        super().__init__(folder)
        self._store = store
        self.is_local = store.is_local

    def uri(self, name: str = "") -> str:
        is_in_overlay = name.startswith(_WRITABLE) and super().listing(name)
        return super().uri(name) if is_in_overlay else self._store.uri(name)

    def stat(self, name: str = "") -> ObjectInfo | None:
        return super().stat(name) or self._store.stat(name)

    def children(self, folder: str = "") -> list[str]:
        return sorted({*self._store.children(folder), *super().children(folder)})

    def listing(self, *names: str) -> dict[str, ObjectInfo]:
        writable = [name for name in names if name.startswith(_WRITABLE)]
        return self._store.listing(*names) | super().listing(*writable)

    def read(self, name: str) -> bytes | None:
        data = super().read(name)
        return self._store.read(name) if data is None else data

    def read_range(self, info: ObjectInfo, start: int, stop: int) -> bytes:
        return storage_at(info.uri).read_range(info, start, stop)

    def checksum(self, info: ObjectInfo) -> int:
        return storage_at(info.uri).checksum(info)

    def create(self, name: str, data: bytes) -> bool:
        if not name.startswith(_WRITABLE) and self._store.size(name) is not None:
            return False
        return super().create(name, data)

    def filling(self) -> AbstractContextManager[None]:
        return filling_scratch()

    def _changing(self, name: str) -> AbstractContextManager[None]:  # type: ignore[override]
        if not name.startswith(_WRITABLE):
            raise ReadOnly.store(self._store.uri(), name)
        return super()._changing(name)
