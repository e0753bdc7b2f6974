"""`Storage`: the one interface to the files of a folder or the objects of a bucket, for slides and outputs alike."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from cdnet.parallel import map_concurrently
from cdnet.store.scratch import filling_scratch


class ObjectInfo(NamedTuple):
    """One version of a file or object, as a listing or a lookup describes it."""

    uri: str
    size: int
    modified: float
    stamp: tuple[int, ...]
    """The size, followed by numbers that change whenever the object does. Plans store it to notice a changed slide."""
    version: int | str
    """The back end's own identifier, such as an inode, a generation or an ETag. No other code interprets it."""
    changed_ns: int = 0
    """A local file's change time."""
    crc32c: int | None = None
    """The checksum, if the back end stated it. `Storage.checksum` gives it in any case."""
    md5: str | None = None
    is_gzipped: bool = False
    """Whether the object is stored compressed, and has to be unpacked after its download."""
    data: bytes | None = None
    """The content, if it came with the listing."""


class Storage(ABC):
    """The objects under one root URI. Nothing is ever overwritten.

    Names are relative to the root, with `/` between their parts. The empty name is the root itself.
    """

    is_local: bool
    """Whether the objects are files on this machine. A file can be edited in place, which shows in its time."""

    @abstractmethod
    def uri(self, name: str = "") -> str: ...

    # Listing

    @abstractmethod
    def stat(self, name: str = "") -> ObjectInfo | None:
        """Describes one object. Returns None if there is none, or if the name is a folder's."""

    @abstractmethod
    def children(self, folder: str = "") -> list[str]:
        """Returns the sorted names of the files and folders directly in a folder, except for hidden ones."""

    @abstractmethod
    def listing(self, *names: str) -> dict[str, ObjectInfo]:
        """Returns every object that has one of these names or lies under one. An empty folder's name ends in `/`."""

    def size(self, name: str) -> int | None:
        info = self.listing(name).get(name)
        return info.size if info else None

    # Reading

    @abstractmethod
    def read(self, name: str) -> bytes | None:
        """Returns the whole object, or None if there is none."""

    @abstractmethod
    def read_range(self, info: ObjectInfo, start: int, stop: int) -> bytes:
        """Returns the object's bytes from `start` up to, but not including, `stop`."""

    @abstractmethod
    def checksum(self, info: ObjectInfo) -> int:
        """Returns the object's CRC32C. With the size, it identifies the content on every back end."""

    def contents(self, listed: Mapping[str, ObjectInfo]) -> dict[str, bytes]:
        """Returns the content of each listed object that still exists, in the order of their names."""
        found = {name: info.data for name, info in listed.items()}
        unread = [name for name, data in found.items() if data is None and not name.endswith("/")]
        map_each = map if self.is_local else map_concurrently
        found.update(zip(unread, map_each(self.read, unread), strict=True))
        return {name: data for name, data in sorted(found.items()) if data is not None}

    def read_under(self, folder: str) -> dict[str, bytes]:
        """Returns the content of every object under a folder, except for hidden ones."""
        visible = {name: info for name, info in self.listing(folder).items() if "/." not in name}
        return self.contents(visible)

    # Writing

    @abstractmethod
    def create(self, name: str, data: bytes) -> bool:
        """Makes the object appear whole, unless it exists. Of any number of callers, exactly one gets True."""

    @abstractmethod
    def workspace(self, prefix: str) -> Path:
        """Returns a local folder in which to write the objects under `prefix`."""

    @abstractmethod
    def publish(self, prefix: str) -> None:
        """Makes the files of that workspace durable. After that they are read as objects."""

    @abstractmethod
    def synced(self, prefix: str) -> AbstractContextManager[Path]:
        """Gives a local folder that holds the objects under `prefix`. Changes to it reach the storage as they happen.

        Files must appear whole, by a rename from a name that ends in `.partial`, and never change.
        """

    @abstractmethod
    def delete(self, names: Collection[str]) -> None:
        """Deletes these objects, if they exist."""

    @abstractmethod
    def remove(self, prefix: str) -> None:
        """Deletes a folder, all that is in it, and its workspace."""

    def touch(self, name: str) -> None:  # noqa: B027
        """Sets the object's time to the present, if the back end can."""

    def filling(self) -> AbstractContextManager[None]:
        """Wraps the writing of a workspace, so that the error of a full disk names that disk."""
        return filling_scratch()
