"""Checking a store's files as they are read, whoever names them and in whichever store."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cdnet.errors import Corrupt, Refusal
from cdnet.parallel import map_concurrently
from cdnet.store import bucket, manifests
from cdnet.store.in_bucket import BucketObjects
from cdnet.store.in_folder import FolderObjects
from cdnet.store.manifests import ATTEMPT, KEY
from cdnet.store.storage import Storage
from cdnet.wording import examples

# The demo's slides and sheet are inputs, which a learner may edit.
_IN_ATTEMPT = re.compile(rf"(?s)(?P<store>.*)/(?!demo/)(?P<attempt>(?P<key>{KEY})/{ATTEMPT})(?:/.*)?")


class Expected(NamedTuple):
    uri: str
    path: Path
    """Where it can be read."""
    digest: str


def objects_at(uri: str) -> Storage:
    """`uri` is absolute."""
    return BucketObjects(uri) if uri.startswith(bucket.SCHEME) else FolderObjects(Path(uri))


def check(copies: Iterable[tuple[str, Path]]) -> None:
    """Of these absolute URIs and their copies, checks the files and folders that belong to a store's outputs."""
    by_store = defaultdict(list)
    for uri, path in copies:
        if place := _IN_ATTEMPT.fullmatch(uri):
            by_store[place["store"]].append((place, path))
    require([file for store, places in by_store.items() for file in _committed(objects_at(store or "/"), places)])


def require(files: Sequence[Expected]) -> None:
    """Refuses damaged files, and marks their outputs so that the next run makes them again."""
    sound = map_concurrently(lambda file: manifests.has_digest(file.path, file.digest), files)
    if not (damaged := [file for file, is_sound in zip(files, sound, strict=True) if not is_sound]):
        return
    for place in filter(None, (_IN_ATTEMPT.fullmatch(file.uri) for file in damaged if file.path.exists())):
        with suppress(Refusal):  # the store may be read-only
            objects_at(place["store"] or "/").create(f"{place['attempt']}/{manifests.DOUBT}", b"")
    raise Corrupt(
        f"Missing, damaged or edited since it was stored: {examples([file.uri for file in damaged], 5)}. "
        "Restore it from a backup, or repeat the command that made it, which redoes only what is needed."
    )


def _committed(storage: Storage, places: list[tuple[re.Match[str], Path]]) -> Iterator[Expected]:
    listed = storage.listing(*{place["key"] for place, _ in places})
    found = manifests.read_manifests(storage, {name: listed[name] for name in listed if manifests.NAME.fullmatch(name)})
    digests = {f"{name.rpartition('/')[0]}/{manifest.attempt}": manifest.digests for name, manifest in found.items()}
    for place, path in places:
        for name, digest in digests.get(place["attempt"], {}).items():
            uri = f"{place['store']}/{place['attempt']}/{name}"
            if f"{uri}/".startswith(f"{place[0]}/") and not name.endswith(".md"):  # people add notes to a model's card
                yield Expected(uri, path / uri.removeprefix(place[0]).lstrip("/"), digest)
