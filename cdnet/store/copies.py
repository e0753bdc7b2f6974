"""Local copies of remote objects. A copy's path depends on the object's version, so it is never out of date."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

from cdnet.parallel import map_concurrently
from cdnet.store.backends import bucket_at
from cdnet.store.backends.remote import place_under
from cdnet.store.keys import digest
from cdnet.store.scratch import locked, require_scratch_space, scratch_folder
from cdnet.store.storage import ObjectInfo

_origins: dict[str, str] = {}
"""For each local folder that holds a copy, the URI of the folder that the copy came from."""


def fetch(uris: Sequence[str]) -> list[Path]:
    """Returns a copy of each remote file or folder. For a URI that is neither, returns a path that does not exist."""
    return fetch_objects(uris, map_concurrently(_objects_at, uris))


def fetch_objects(uris: Sequence[str], objects: Sequence[Sequence[ObjectInfo]]) -> list[Path]:
    """Does the same as `fetch`, but takes only the given objects of each URI."""
    wanted = {_path_of(info): info for info in chain.from_iterable(objects)}
    missing = [info for path, info in wanted.items() if not path.exists()]
    what = uris[0] if len(uris) == 1 else f"{len(uris):,} files such as {uris[0]}"
    require_scratch_space(sum(info.size for info in missing), what)
    map_concurrently(_download_once, missing)
    paths = []
    for uri, its_objects in zip(uris, objects, strict=True):
        path = _assemble(uri, its_objects)
        _origins[str(path.parent)] = uri.rpartition("/")[0]
        paths.append(path)
    return paths


def with_uris(message: str) -> str:
    """Returns the message with the path of each local copy replaced by the URI that the user knows."""
    for folder, origin in list(_origins.items()):
        message = message.replace(folder, origin)
    return message


def _objects_at(uri: str) -> list[ObjectInfo]:
    storage = bucket_at(uri)
    info = storage.stat()
    return [info] if info else storage.files()


def _path_of(info: ObjectInfo) -> Path:
    return scratch_folder() / digest(info.uri, info.stamp) / info.uri.rpartition("/")[2]


def _download_once(info: ObjectInfo) -> None:
    path = _path_of(info)
    path.parent.mkdir(exist_ok=True)
    with locked(path.parent):  # Other threads may want the same file.
        if not path.exists():
            bucket_at(info.uri).download(info, path)


def _assemble(uri: str, objects: Sequence[ObjectInfo]) -> Path:
    """Returns the copy of a file, or links the copies of a folder's objects into a local folder and returns that."""
    if objects and objects[0].uri == uri:
        return _path_of(objects[0])
    versions = [(info.uri, info.stamp) for info in objects]
    folder = scratch_folder() / digest(uri, versions) / uri.rpartition("/")[2]
    for info in objects:
        path = place_under(folder, uri, info.uri)
        path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            path.hardlink_to(_path_of(info))
    return folder
