"""Named objects: the few operations that both a folder and a bucket can do safely."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from cdnet.parallel import map_concurrently
from cdnet.store.scratch import filling_scratch


@dataclass(frozen=True)
class ObjectInfo:
    size: int
    modified: float
    data: bytes | None = None
    """The content, if it came with the listing."""


class Storage(ABC):
    """Names are relative, with `/` between their parts. Nothing is ever overwritten."""

    can_be_edited = False
    """Whether someone else can change an object in place, which then shows in its time."""

    @abstractmethod
    def uri(self, name: str = "") -> str: ...

    @abstractmethod
    def read(self, name: str) -> bytes | None:
        """The whole object, or None if there is none."""

    @abstractmethod
    def children(self, folder: str) -> list[str]:
        """The sorted names of the files and folders directly in it, but for hidden ones."""

    @abstractmethod
    def listing(self, *names: str) -> dict[str, ObjectInfo]:
        """Every object that has one of these names or lies under one. An empty folder's name ends in `/`."""

    @abstractmethod
    def create(self, name: str, data: bytes) -> bool:
        """Makes the object appear whole, unless it exists. Of any number of callers, one gets True."""

    @abstractmethod
    def workspace(self, prefix: str) -> Path:
        """A local folder in which to write the objects under `prefix`."""

    @abstractmethod
    def publish(self, prefix: str) -> None:
        """Makes the files of that workspace durable. After that they are read as objects."""

    @abstractmethod
    def synced(self, prefix: str) -> AbstractContextManager[Path]:
        """A local folder that starts with the objects under `prefix`, which then follow it.

        Files must appear whole, by a rename from a name that ends in `.partial`, and never change.
        """

    @abstractmethod
    def delete(self, names: Collection[str]) -> None:
        """Those of the objects that exist."""

    @abstractmethod
    def remove(self, prefix: str) -> None:
        """A folder with all that is in it, and its workspace."""

    def touch(self, name: str) -> None:  # noqa: B027
        """Gives the object the present time, where that is possible."""

    def filling(self) -> AbstractContextManager[None]:
        """Around the writing of a workspace, to say which disk is full."""
        return filling_scratch()

    def size(self, name: str) -> int | None:
        entry = self.listing(name).get(name)
        return entry.size if entry else None

    def contents(self, entries: Mapping[str, ObjectInfo]) -> dict[str, bytes]:
        """Of those listed objects that still exist."""
        unread = [name for name, entry in entries.items() if entry.data is None and not name.endswith("/")]
        found = {name: entry.data for name, entry in entries.items()} | self._read_each(unread)
        return {name: data for name, data in sorted(found.items()) if data is not None}

    def read_under(self, folder: str) -> dict[str, bytes]:
        """Every object under a folder, by its whole name, but for hidden ones."""
        return self.contents({name: entry for name, entry in self.listing(folder).items() if "/." not in name})

    def _read_each(self, names: list[str]) -> dict[str, bytes | None]:
        return dict(zip(names, map_concurrently(self.read, names), strict=True))
