"""What an attempt committed, and whether its files still are that.

Hashing a whole store would take longer than most runs. So a file is hashed when it is read, and a lookup hashes only
the outputs that are in doubt.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from cdnet.errors import Corrupt
from cdnet.store.keys import file_digest
from cdnet.store.records import Record
from cdnet.store.storage import ObjectInfo, Storage

KEY, ATTEMPT = r"\w+/[0-9a-f]{32}", r"[0-9a-f]{12}"
"""Patterns for an output's STAGE/KEY, and for the name of an attempt in it."""
NAME = re.compile(r"([^/]+/[^/]+)/manifest-(\d+)\.json")
DOUBT = ".doubted"
"""Left in an attempt's folder by a reader that found a file damaged. Nothing is removed, so it can be restored."""


class Manifest(Record):
    FORMAT = "manifest"
    attempt: str
    sizes: dict[str, int]
    digests: dict[str, str]
    facts: dict[str, Any]


def read_manifests(storage: Storage, listed: Mapping[str, ObjectInfo]) -> dict[str, Manifest]:
    """One that is damaged commits nothing."""
    found = {}
    for name, data in storage.contents(listed).items():
        with suppress(Corrupt):
            found[name] = Manifest.parse(data, storage.uri(name))
    return found


def has_digest(path: Path, digest: str) -> bool:
    if not path.is_file():
        return False
    stat = path.stat()
    return _digest(path, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) == digest


@lru_cache(maxsize=4096)
def _digest(path: Path, *_state: int) -> str:
    return file_digest(path)
