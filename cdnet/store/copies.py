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
_copies: dict[str, tuple[ObjectInfo, set[Path]]] = {}
"""For the URI of each object that was fetched, its version and the paths of its copy."""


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


def release(uri: str) -> None:
    """Deletes the copy of an object, if there is one, to free the disk. Call `restore` before it is read again."""
    if uri in _copies:
        for path in _copies[uri][1]:
            path.unlink(missing_ok=True)


def is_released(uri: str) -> bool:
    return uri in _copies and not _path_of(_copies[uri][0]).exists()


def restore(uri: str) -> None:
    """Fetches the same version of a released object again, to the same paths. Does nothing for any other URI."""
    if is_released(uri):
        info, paths = _copies[uri]
        _download_once(info)
        for path in paths:
            _link(info, path)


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
        _link(objects[0], _path_of(objects[0]))
        return _path_of(objects[0])
    versions = [(info.uri, info.stamp) for info in objects]
    folder = scratch_folder() / digest(uri, versions) / uri.rpartition("/")[2]
    for info in objects:
        _link(info, place_under(folder, uri, info.uri))
    return folder


def _link(info: ObjectInfo, path: Path) -> None:
    """Gives an object's copy this path too, and remembers that."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        path.hardlink_to(_path_of(info))
    known, paths = _copies.get(info.uri, (info, set()))
    _copies[info.uri] = info, {path, _path_of(info), *(paths if known.stamp == info.stamp else ())}
