"""Local copies of objects. A copy's place depends on the object's generation, so it is never out of date."""

import fcntl
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from cdnet.errors import Refusal
from cdnet.parallel import map_concurrently
from cdnet.store import bucket, downloads
from cdnet.store.bucket import Blob
from cdnet.store.keys import digest
from cdnet.store.scratch import require_room, scratch_folder

Contents = Callable[[str], Sequence[Blob]]

_origins: dict[str, str] = {}


def fetch(uris: Sequence[str], contents: Contents | None = None) -> list[Path]:
    """A copy of each file or folder. Where there is neither, a path that does not exist.

    `contents` gives the objects to take of each, if not all.
    """
    root = scratch_folder()
    found = map_concurrently(contents or _contents, uris)
    missing = {path: blob for blobs in found for blob in blobs if not (path := _place(blob, root)).exists()}
    what = uris[0] if len(uris) == 1 else f"{len(uris):,} files such as {uris[0]}"
    require_room(sum(blob.size for blob in missing.values()), what, root)
    map_concurrently(lambda path: _download_once(missing[path], path), missing)
    paths = [_arranged(uri, blobs, root) for uri, blobs in zip(uris, found, strict=True)]
    _origins.update((str(path.parent), uri.rpartition("/")[0]) for path, uri in zip(paths, uris, strict=True))
    return paths


def with_uris(message: str) -> str:
    """The message with the URI of each copy that it names in place of the copy's path."""
    for folder, origin in list(_origins.items()):
        message = message.replace(folder, origin)
    return message


def place_under(root: Path, folder: str, uri: str) -> Path:
    """Where an object of a bucket's folder goes in a local one."""
    parts = uri.removeprefix(f"{folder}/").split("/")
    if ".." in parts:
        raise Refusal(f"{uri} cannot be copied to a folder, because of the .. in its name. Rename it.")
    return root.joinpath(*parts)


def _contents(uri: str) -> list[Blob]:
    if blob := bucket.stat(uri):
        return [blob]
    return [blob for blob in bucket.listing(f"{uri}/") if not blob.uri.endswith("/")]


def _place(blob: Blob, root: Path) -> Path:
    return root / digest(blob.uri, blob.generation) / blob.uri.rpartition("/")[2]


def _download_once(blob: Blob, path: Path) -> None:
    """Other threads may want the same file."""
    path.parent.mkdir(exist_ok=True)
    handle = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX)
        if not path.exists():
            downloads.download(blob, path)
    finally:
        os.close(handle)


def _arranged(uri: str, blobs: Sequence[Blob], root: Path) -> Path:
    if blobs and blobs[0].uri == uri:
        return _place(blobs[0], root)
    folder = root / digest(uri, [(blob.uri, blob.generation) for blob in blobs]) / uri.rpartition("/")[2]
    for blob in blobs:
        path = place_under(folder, uri, blob.uri)
        path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            path.hardlink_to(_place(blob, root))
    return folder
