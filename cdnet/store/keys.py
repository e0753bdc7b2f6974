"""Digests, which name everything in the store."""

import hashlib
import json
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import google_crc32c
from pydantic_core import to_jsonable_python

_LENGTH = 32
_CHUNK_BYTES = 4 << 20


def digest(*parts: Any) -> str:
    """Returns a digest of JSON-like values, settings and dataclasses. The order of a mapping's keys is ignored."""
    text = json.dumps(parts, sort_keys=True, default=to_jsonable_python)
    return hashlib.sha256(text.encode()).hexdigest()[:_LENGTH]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:_LENGTH]


def remembered_digest(path: Path) -> str:
    """Returns `file_digest`, but reads the file again only if its inode, size or times have changed."""
    stat = path.stat()
    return _digest_in_state(path, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


@lru_cache(maxsize=4096)
def _digest_in_state(path: Path, *_file_state: int) -> str:
    return file_digest(path)


def file_crc32c(path: Path) -> int:
    checksum = 0
    for chunk in file_chunks(path):
        checksum = google_crc32c.extend(checksum, chunk)
    return checksum


def file_chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk
