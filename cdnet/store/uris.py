"""Functions on URIs, which work alike for a local path and for a place in a bucket."""

import os
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path

from cdnet.errors import Corrupt, Refusal
from cdnet.store import copies, integrity
from cdnet.store.backends import PREFIXES, bucket_at, is_bucket, storage_at
from cdnet.store.backends.remote import split


def absolute(uri: str) -> str:
    """Returns the spelling to store, which means the same in any working folder. Nothing is fetched."""
    if is_bucket(uri):
        return join(uri)
    return os.path.abspath(Path(uri).expanduser())  # noqa: PTH100 - a link keeps its own name


def require_text(uri: str) -> str:
    """Refuses a path that is not UTF-8. Tables and records cannot hold one, and pyarrow cannot open one."""
    if not is_text(uri):
        raise Refusal(f"The path {escaped(uri)} is not UTF-8 text. Rename it.")
    return uri


def is_text(path: str) -> bool:
    return not re.search("[\udc80-\udcff]", path)


def escaped(path: str) -> str:
    """Returns a path in which the bytes that are not UTF-8 are written as backslash escapes."""
    return os.fsencode(path).decode(errors="backslashreplace")


def join(uri: str, *names: str) -> str:
    """Joins names as for paths: `..` goes up, and an absolute name discards what came before it."""
    for position, part in enumerate(names):
        if part.startswith(("/", *PREFIXES)):
            return join(*names[position:])
    if not is_bucket(uri):
        return os.path.normpath(Path(uri, *names))
    root, key = split(uri)
    key = posixpath.normpath("/".join(["/", key, *names])).lstrip("/")
    return f"{root}/{key}".rstrip("/")


def parent(uri: str) -> str:
    return join(uri, "..")


def name(uri: str) -> str:
    return posixpath.basename(uri.rstrip("/"))


def is_under(uri: str, folder: str) -> bool:
    return f"{absolute(uri)}/".startswith(f"{absolute(folder).rstrip('/')}/")


def relative(uri: str, start: str) -> str:
    """Returns what to `join` to `start` to get `uri`. That is `uri` itself unless both are local or in one bucket."""
    root, path = _root_and_path(uri)
    start_root, start_path = _root_and_path(start)
    if root != start_root:
        return absolute(uri)
    return posixpath.relpath(f"/{path}", f"/{start_path}")


def is_file(uri: str) -> bool:
    return storage_at(absolute(uri)).stat() is not None


def is_folder(uri: str) -> bool:
    uri = absolute(uri)
    return bool(bucket_at(uri).scan("", limit=1)) if is_bucket(uri) else Path(uri).is_dir()


def local_path(uri: str) -> Path:
    """Returns where the file or folder at `uri` can be read on this machine. Never write there.

    A remote folder is fetched whole, and its copy lasts as long as this process.
    A file of a stored output is checked against its manifest, and raises `Corrupt` if it has changed.
    """
    return local_paths([uri])[0]


def local_paths(uris: Sequence[str]) -> list[Path]:
    """Returns the `local_path` of each URI, and fetches them concurrently."""
    paths = unchecked_paths(uris)
    integrity.check(zip(map(absolute, uris), paths, strict=True))
    return paths


def local_file(uri: str) -> Path:
    """Returns the `local_path` of what should be a file. A remote folder given by mistake is refused, not fetched."""
    if is_bucket(uri) and not is_file(uri) and is_folder(uri):
        raise Refusal(f"{uri} is a folder, where a file is needed.")
    return local_path(uri)


def unchecked_paths(uris: Sequence[str]) -> list[Path]:
    """Returns local paths without checking them. The caller passes each to `integrity.require` before it reads it."""
    uris = [require_text(absolute(uri)) for uri in uris]
    remote = [uri for uri in uris if is_bucket(uri)]
    fetched = dict(zip(remote, copies.fetch(remote), strict=True)) if remote else {}
    return [fetched.get(uri) or Path(uri) for uri in uris]


def is_intact(uri: str) -> bool:
    """Returns False for a file or folder of a stored output that has changed since it was committed."""
    try:
        local_path(uri)
    except Corrupt:
        return False
    return True


def _root_and_path(uri: str) -> tuple[str, str]:
    return split(uri) if is_bucket(uri) else ("", absolute(uri))
