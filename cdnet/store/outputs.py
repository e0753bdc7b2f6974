"""The cache: each attempt writes under a name of its own, and one create-only manifest commits it.

    STAGE/KEY/manifest-0.json    names the attempt that won, and its files
    STAGE/KEY/ATTEMPT/FILE

If someone deletes or truncates a committed file, the next attempt commits `manifest-1.json`.
"""

import re
import uuid
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from cdnet.store.in_bucket import BucketObjects
from cdnet.store.in_folder import FolderObjects
from cdnet.store.keys import file_digest
from cdnet.store.objects import Entry, Objects
from cdnet.store.records import Record
from cdnet.store.uris import absolute, is_bucket, local_path

_MANIFEST = re.compile(r"(.+)/manifest-(\d+)\.json")


class Manifest(Record):
    FORMAT = "manifest"
    attempt: str
    sizes: dict[str, int]
    digests: dict[str, str]
    facts: dict[str, Any]


@dataclass(frozen=True)
class Output:
    """A committed folder of files, with the facts that its stage recorded."""

    objects: Objects
    prefix: str
    manifest: Manifest

    @property
    def facts(self) -> dict[str, Any]:
        return self.manifest.facts

    def uri(self, name: str = "") -> str:
        return self.objects.uri(f"{self.prefix}/{self.manifest.attempt}/{name}")

    def path(self, name: str = "") -> Path:
        return local_path(self.uri(name))

    def is_whole(self, listed: Mapping[str, Entry]) -> bool:
        sizes = {f"{self.prefix}/{self.manifest.attempt}/{name}": size for name, size in self.manifest.sizes.items()}
        return all(name in listed and listed[name].size == size for name, size in sizes.items())


class Attempt:
    """A folder to fill. Unless it is committed first, leaving the `with` block removes it."""

    def __init__(self, objects: Objects, prefix: str) -> None:
        self._objects, self._prefix, self._name = objects, prefix, uuid.uuid4().hex[:12]
        self._keep = False
        self.folder = objects.workspace(f"{prefix}/{self._name}")
        self.uri = objects.uri(f"{prefix}/{self._name}")
        """Where the folder's files will be."""

    def commit(self, **facts: Any) -> Output:
        """This attempt's output or, if another was committed first, that one."""
        files = {p.relative_to(self.folder).as_posix(): p for p in sorted(self.folder.rglob("*")) if p.is_file()}
        manifest = Manifest(
            attempt=self._name,
            sizes={name: path.stat().st_size for name, path in files.items()},
            digests={name: file_digest(path) for name, path in files.items()},
            facts=facts,
        )
        self._objects.publish(f"{self._prefix}/{self._name}")
        while True:
            output, generation = _latest(self._objects, [self._prefix])[0]
            if output:
                return output
            if self._objects.create(f"{self._prefix}/manifest-{generation}.json", data := manifest.dump()):
                self._keep = True
                return Output(self._objects, self._prefix, Manifest.parse(data, self.uri))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._keep:
            self._objects.remove(f"{self._prefix}/{self._name}")


class Store:
    def __init__(self, uri: str) -> None:
        self.objects = open_objects(uri)

    def find(self, stage: str, key: str) -> Output | None:
        return self.find_all(stage, [key])[0]

    def find_all(self, stage: str, keys: Sequence[str]) -> list[Output | None]:
        """In a few requests, however many keys there are."""
        return [output for output, _ in _latest(self.objects, [f"{stage}/{key}" for key in keys])]

    def attempt(self, stage: str, key: str) -> Attempt:
        return Attempt(self.objects, f"{stage}/{key}")

    def ensure(self, stage: str, key: str, write: Callable[[Path], dict[str, Any] | None]) -> tuple[Output, bool]:
        """The output, and whether `write`, which fills a folder and returns its facts, had to be called."""
        if output := self.find(stage, key):
            return output, False
        with self.attempt(stage, key) as attempt:
            return attempt.commit(**write(attempt.folder) or {}), True


def open_objects(uri: str) -> Objects:
    return BucketObjects(absolute(uri)) if is_bucket(uri) else FolderObjects(local_path(uri))


def newest_outputs(objects: Objects, listed: Mapping[str, Entry]) -> dict[str, tuple[Output, int]]:
    """For each listed key, what its newest manifest names, whole or not, and that manifest's generation."""
    generations = defaultdict[str, int](int)
    for name in listed:
        if (found := _MANIFEST.fullmatch(name)) and name.count("/") == 2:
            generations[found[1]] = max(generations[found[1]], int(found[2]))
    prefixes = {f"{prefix}/manifest-{generation}.json": prefix for prefix, generation in generations.items()}
    return {
        prefixes[name]: (
            Output(objects, prefixes[name], Manifest.parse(data, objects.uri(name))),
            generations[prefixes[name]],
        )
        for name, data in objects.contents({name: listed[name] for name in prefixes}).items()
    }


def _latest(objects: Objects, prefixes: Sequence[str]) -> list[tuple[Output | None, int]]:
    """The newest manifest's output if it is whole, and the generation that the next manifest would have."""
    listed = objects.listing(*prefixes)
    newest = newest_outputs(objects, listed)
    # A listing takes time, and may have passed an attempt's folder just before it was filled and committed.
    listed |= objects.listing(*(prefix for prefix, (output, _) in newest.items() if not output.is_whole(listed)))
    found = (newest.get(prefix, (None, -1)) for prefix in prefixes)
    return [(output if output and output.is_whole(listed) else None, generation + 1) for output, generation in found]
