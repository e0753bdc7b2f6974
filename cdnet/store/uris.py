"""A URI is a plain path or a place in a bucket. These functions are the only ones that tell which."""

import os
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path

from cdnet.errors import Corrupt, Refusal
from cdnet.store import bucket, copies, integrity


def is_bucket(uri: str) -> bool:
    if uri.startswith(bucket.SCHEME):
        return True
    if re.match(r"\w+://|gs:/", uri, re.IGNORECASE):
        raise Refusal(f"{uri} is not a local path, nor a bucket's gs://BUCKET/PATH. Other services are not supported.")
    return False


def absolute(uri: str) -> str:
    """The spelling to store, which means the same in any working folder. Nothing is fetched."""
    if is_bucket(uri):
        return join(uri)
    return os.path.abspath(Path(uri).expanduser())  # noqa: PTH100 - a link keeps its own name


def require_text(uri: str) -> str:
    """Tables and records hold only UTF-8, and pyarrow opens no other path."""
    if re.search("[\udc80-\udcff]", uri):
        raise Refusal(f"The path {os.fsencode(uri).decode(errors='backslashreplace')} is not UTF-8 text. Rename it.")
    return uri


def join(uri: str, *names: str) -> str:
    """As for paths: `..` goes up, and a name that is absolute starts afresh."""
    for at, part in enumerate(names):
        if part.startswith(("/", bucket.SCHEME)):
            return join(*names[at:])
    if not is_bucket(uri):
        return os.path.normpath(Path(uri, *names))
    root, path = bucket.split(uri)
    return f"{bucket.SCHEME}{root}/{posixpath.normpath('/'.join(['/', path, *names, ''])).lstrip('/')}".rstrip("/")


def parent(uri: str) -> str:
    return join(uri, "..")


def name(uri: str) -> str:
    return posixpath.basename(uri.rstrip("/"))


def is_under(uri: str, folder: str) -> bool:
    return f"{absolute(uri)}/".startswith(f"{absolute(folder).rstrip('/')}/")


def relative(uri: str, start: str) -> str:
    """What to `join` to `start` to get `uri`: itself, if they are not on one disk or in one bucket."""
    (root, path), (other, origin) = (bucket.split(u) if is_bucket(u) else ("", absolute(u)) for u in (uri, start))
    return posixpath.relpath(f"/{path}", f"/{origin}") if root == other else absolute(uri)


def is_file(uri: str) -> bool:
    return bucket.stat(absolute(uri)) is not None if is_bucket(uri) else Path(absolute(uri)).is_file()


def is_folder(uri: str) -> bool:
    return bool(bucket.listing(f"{absolute(uri)}/", most=1)) if is_bucket(uri) else Path(absolute(uri)).is_dir()


def local_path(uri: str) -> Path:
    """Where the file or folder at `uri` can be read on this machine. Never write there.

    Of a bucket's folder, everything is fetched. A copy lasts as long as this process.
    What belongs to a store's output is checked against its manifest, and raises `Corrupt` if it has changed.
    """
    return local_paths([uri])[0]


def local_file(uri: str) -> Path:
    """`local_path` for what a user gives as a file, so that a bucket's folder given by mistake is not fetched."""
    if is_bucket(uri) and not is_file(uri) and is_folder(uri):
        raise Refusal(f"{uri} is a folder, where a file is needed.")
    return local_path(uri)


def is_intact(uri: str) -> bool:
    """False for a file or folder of a store's output that has changed."""
    try:
        local_path(uri)
    except Corrupt:
        return False
    return True


def local_paths(uris: Sequence[str]) -> list[Path]:
    """`local_path` of each, fetched side by side."""
    paths = unchecked_paths(uris)
    integrity.check(zip(map(absolute, uris), paths, strict=True))
    return paths


def unchecked_paths(uris: Sequence[str]) -> list[Path]:
    """For a reader that knows the files' digests, and gives each to `integrity.require` before it reads it."""
    uris = [require_text(absolute(uri)) for uri in uris]
    remote = [uri for uri in uris if is_bucket(uri)]
    fetched = dict(zip(remote, copies.fetch(remote), strict=True)) if remote else {}
    return [fetched.get(uri) or Path(uri) for uri in uris]
