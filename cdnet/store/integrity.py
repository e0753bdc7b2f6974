"""Checking a store's files against their manifests as they are read, in whichever store they lie."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cdnet.errors import Corrupt, Refusal
from cdnet.parallel import map_concurrently
from cdnet.store import manifests
from cdnet.store.backends import storage_at
from cdnet.store.manifests import ATTEMPT, KEY
from cdnet.wording import examples

# The demo's slides and sheet are left out. They are inputs, which a learner may edit.
_IN_ATTEMPT = re.compile(rf"(?s)(?P<store>.*)/(?!demo/)(?P<attempt>(?P<key>{KEY})/{ATTEMPT})(?:/.*)?")


class Expected(NamedTuple):
    """A stored file, the local path at which it can be read, and the digest that it should have."""

    uri: str
    path: Path
    digest: str


def check(copies: Iterable[tuple[str, Path]]) -> None:
    """Takes absolute URIs with their local paths, and checks the files and folders that belong to a stored output."""
    by_store = defaultdict(list)
    for uri, path in copies:
        match = _IN_ATTEMPT.fullmatch(uri)
        if match:
            by_store[match["store"]].append((match, path))
    files: list[Expected] = []
    for store, places in by_store.items():
        files += _committed_files(store, places)
    require(files)


def require(files: Sequence[Expected]) -> None:
    """Refuses damaged files, and marks their outputs so that the next run makes them again."""
    intact = map_concurrently(lambda file: manifests.has_digest(file.path, file.digest), files)
    damaged = [file for file, is_intact in zip(files, intact, strict=True) if not is_intact]
    if not damaged:
        return
    for file in damaged:
        match = _IN_ATTEMPT.fullmatch(file.uri)
        if match and file.path.exists():  # A lookup notices a missing file by itself.
            with suppress(Refusal):  # The store may be read-only.
                storage_at(match["store"] or "/").create(f"{match['attempt']}/{manifests.SUSPECT_MARKER}", b"")
    raise Corrupt(
        f"Missing, damaged or edited since it was stored: {examples([file.uri for file in damaged])}. "
        "Restore it from a backup, or repeat the command that made it, which redoes only what is needed."
    )


def _committed_files(store: str, places: list[tuple[re.Match[str], Path]]) -> Iterator[Expected]:
    """Yields the files that manifests list at or under these places."""
    storage = storage_at(store or "/")
    listed = storage.listing(*{match["key"] for match, _ in places})
    listed_manifests = {name: info for name, info in listed.items() if manifests.NAME.fullmatch(name)}
    digests_by_attempt = {}
    for name, manifest in manifests.read_manifests(storage, listed_manifests).items():
        key = name.rpartition("/")[0]
        digests_by_attempt[f"{key}/{manifest.attempt}"] = manifest.digests
    for match, path in places:
        asked = match[0]
        for name, digest in digests_by_attempt.get(match["attempt"], {}).items():
            uri = f"{store}/{match['attempt']}/{name}"
            is_model_card = name.endswith(".md")  # People add their notes to it.
            if f"{uri}/".startswith(f"{asked}/") and not is_model_card:
                yield Expected(uri, path / uri.removeprefix(asked).lstrip("/"), digest)
