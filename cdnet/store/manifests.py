"""A manifest lists the files that an attempt committed, with their sizes and digests.

Hashing a whole store would take longer than most runs. So a file is hashed when it is read, and a lookup hashes only
the outputs that are suspect.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from cdnet.errors import Corrupt
from cdnet.store.keys import remembered_digest
from cdnet.store.records import Record
from cdnet.store.storage import ObjectInfo, Storage

KEY = r"\w+/[0-9a-f]{32}"
"""The pattern of an output's STAGE/KEY."""
ATTEMPT = r"[0-9a-f]{12}"
"""The pattern of an attempt's name."""
NAME = re.compile(r"(?P<prefix>[^/]+/[^/]+)/manifest-(?P<number>\d+)\.json")
SUSPECT_MARKER = ".doubted"
"""A reader that finds a file damaged leaves this in the attempt's folder. It removes nothing, so a user can restore."""


class StoredFile(NamedTuple):
    """The parts of the URI of a file at the top of an output."""

    store: str
    stage: str
    key: str
    attempt: str
    name: str

    @classmethod
    def at(cls, uri: str) -> Self:
        store, stage, key, attempt, name = uri.rsplit("/", 4)
        return cls(store or "/", stage, key, attempt, name)


class Manifest(Record):
    FORMAT = "manifest"
    attempt: str
    sizes: dict[str, int]
    digests: dict[str, str]
    facts: dict[str, Any]


def read_manifests(storage: Storage, listed: Mapping[str, ObjectInfo]) -> dict[str, Manifest]:
    """Reads the listed manifests. A damaged one is left out, so its output counts as missing."""
    found = {}
    for name, data in storage.contents(listed).items():
        with suppress(Corrupt):
            found[name] = Manifest.parse(data, storage.uri(name))
    return found


def has_digest(path: Path, digest: str) -> bool:
    return path.is_file() and remembered_digest(path) == digest
