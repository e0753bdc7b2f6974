"""The cache: each attempt writes under a name of its own, and one create-only manifest commits it.

    STAGE/KEY/manifest-0.json    names the attempt that won, and its files
    STAGE/KEY/ATTEMPT/FILE

If someone deletes or truncates a committed file, the next attempt commits `manifest-1.json`.
"""

import itertools
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from cdnet.store.keys import file_digest
from cdnet.store.objects import Objects, open_objects
from cdnet.store.records import Record
from cdnet.store.uris import local_path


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

    def is_whole(self) -> bool:
        folder = f"{self.prefix}/{self.manifest.attempt}"
        return all(self.objects.size(f"{folder}/{name}") == size for name, size in self.manifest.sizes.items())


class Attempt:
    """A folder to fill. Unless it is committed first, leaving the `with` block removes it."""

    def __init__(self, objects: Objects, prefix: str) -> None:
        self._objects, self._prefix, self._name = objects, prefix, uuid.uuid4().hex[:12]
        self._keep = False
        self.folder = objects.workspace(f"{prefix}/{self._name}")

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
            output, free_name = _latest(self._objects, self._prefix)
            if output:
                self._keep = output.manifest.attempt == self._name
                return output
            self._objects.create(free_name, manifest.dump())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._keep:
            self._objects.remove(f"{self._prefix}/{self._name}")


class Store:
    def __init__(self, uri: str) -> None:
        self.objects = open_objects(uri)

    def find(self, stage: str, key: str) -> Output | None:
        return _latest(self.objects, f"{stage}/{key}")[0]

    def attempt(self, stage: str, key: str) -> Attempt:
        return Attempt(self.objects, f"{stage}/{key}")

    def ensure(self, stage: str, key: str, write: Callable[[Path], dict[str, Any] | None]) -> tuple[Output, bool]:
        """The output, and whether `write`, which fills a folder and returns its facts, had to be called."""
        if output := self.find(stage, key):
            return output, False
        with self.attempt(stage, key) as attempt:
            return attempt.commit(**write(attempt.folder) or {}), True


def _latest(objects: Objects, prefix: str) -> tuple[Output | None, str]:
    """The newest manifest's output if it is whole, and the name that the next manifest would have."""
    newest = None
    for generation in itertools.count():
        name = f"{prefix}/manifest-{generation}.json"
        if (data := objects.read(name)) is None:
            break
        newest = Output(objects, prefix, Manifest.parse(data, objects.uri(name)))
    return (newest if newest and newest.is_whole() else None), name
